#!/bin/sh
# Usage: boot.sh NAME ROOT KUBELET_FLAG...
# The first process of a node. ROOT holds etc/kubeconfig; $TOOLS, $KUBERNETES and $IMAGES name folders of the machine.
set -eu
name=$1 root=$2
shift 2
cp "$(dirname "$0")"/etc/* "$root/etc/"
mount --bind "$root" "$root"
cd "$root"

borrow() { mkdir -p "$2" && mount --bind -o ro "$1" "$2"; }
fresh() { mkdir -p "$2" && mount -t "$1" -o "${3:-rw}" "$1" "$2"; }

borrow /usr usr
borrow "$TOOLS" tools
borrow "$KUBERNETES" kubernetes
borrow "$IMAGES" images
ln -s usr/bin usr/sbin usr/lib usr/lib64 .
mkdir -p tmp var/log machine
fresh tmpfs run
ln -s ../run var/run
echo 'root:x:0:0::/tmp:/bin/sh' >etc/passwd
echo "$name" | md5sum | cut -c-32 >etc/machine-id
touch etc/resolv.conf etc/hosts

# The kubelet must be able to open kmsg, but gets an empty file so that it sees no OOM kill of another node.
fresh tmpfs dev
cp -a /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty dev/
touch dev/kmsg

# The kubelet requires these kernel settings, but they apply to the whole machine, so plain files are mounted over them.
# The rest of /proc/sys is read-only, except for the node's own network settings.
fresh proc proc
echo "$name" >proc/sys/kernel/hostname
echo 1 >proc/sys/net/ipv4/ip_forward
for folder in proc/sys/*; do
    [ "$folder" = proc/sys/net ] || borrow "$folder" "$folder"
done
pretend() { echo "$2" >"run/${1##*/}" && mount --bind "run/${1##*/}" "proc/sys/$1"; }
pretend vm/overcommit_memory 1
pretend vm/panic_on_oom 0
pretend kernel/panic 10
pretend kernel/panic_on_oops 1
pretend kernel/keys/root_maxkeys 1000000
pretend kernel/keys/root_maxbytes 25000000

# The cgroup namespace makes the node's cgroup the root of each hierarchy.
fresh sysfs sys ro
fresh tmpfs sys/fs/cgroup
while IFS=: read -r _ controllers _; do
    [ "$controllers" ] || continue
    hierarchy=sys/fs/cgroup/${controllers#name=}
    fresh cgroup "$hierarchy" "$controllers"
    mkdir "$hierarchy/daemons"
    echo $$ >"$hierarchy/daemons/cgroup.procs"
done </proc/self/cgroup

pivot_root . machine
cd /
export PATH=/tools/bin:/kubernetes:/usr/sbin:/usr/bin HOME=/tmp TMPDIR=/tmp
unset LD_LIBRARY_PATH
hash -r
umount --lazy /machine
mount --make-rshared /
# runc starts containers from a copy of itself, with no environment, and that copy must find its libraries too.
ldconfig -X /tools/lib

containerd --config /etc/containerd.toml >/var/log/containerd.log 2>&1 &
for _ in $(seq 600); do [ -S /run/containerd/containerd.sock ] || sleep 0.1; done
for image in /images/*.tar; do ctr --namespace k8s.io images import "$image"; done
kube-proxy --config /etc/kube-proxy.yaml &
# This shell stays as process 1, to reap the orphans of containerd's shims.
kubelet --config /etc/kubelet.yaml --kubeconfig /etc/kubeconfig "$@" &
wait $!
