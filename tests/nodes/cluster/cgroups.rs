//! Makes cgroups for a test and its nodes, and reads those that a kubelet made for a pod.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::Value;

use crate::testbed::text;

/// The controllers of each v1 hierarchy, and this process's cgroup in it.
fn hierarchies() -> Vec<(String, PathBuf)> {
    let list = fs::read_to_string("/proc/self/cgroup").unwrap();
    let entries = list.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    let folder =
        |controllers: &str, path| format!("/sys/fs/cgroup/{}{path}", controllers.trim_start_matches("name="));
    entries
        .filter(|(controllers, _)| !controllers.is_empty())
        .map(|(controllers, path)| (controllers.into(), folder(controllers, path).into()))
        .collect()
}

/// This process's cgroup for a v1 controller. Panics with an explanation on a machine that has only cgroup v2.
pub fn own(controller: &str) -> PathBuf {
    let found =
        hierarchies().into_iter().find(|(controllers, _)| controllers.split(',').any(|it| it == controller));
    let (_, folder) = found.unwrap_or_else(|| {
        panic!("real nodes need cgroup v1, and this machine has no v1 hierarchy for {controller}; see docs/testing.md")
    });
    folder
}

/// Where a child of this process's cgroup would be, in each hierarchy.
pub fn below_own(name: &str) -> Vec<PathBuf> {
    hierarchies().into_iter().map(|(_, folder)| folder.join(name)).collect()
}

pub fn create(cgroups: &[PathBuf]) {
    for cgroup in cgroups {
        fs::create_dir(cgroup)
            .unwrap_or_else(|error| panic!("real nodes need to make {}: {error}", cgroup.display()));
        // A new cpuset has no CPUs, and accepts no process until it is given some.
        if cgroup.join("cpuset.cpus").exists() {
            for file in ["cpuset.cpus", "cpuset.mems"] {
                fs::write(cgroup.join(file), fs::read(cgroup.with_file_name(file)).unwrap()).unwrap();
            }
            fs::write(cgroup.join("cgroup.clone_children"), "1").unwrap();
        }
    }
}

/// A command that joins these cgroups, and then executes the program named by the arguments that the caller adds.
pub fn command_in(cgroups: &[PathBuf]) -> Command {
    let join = r#"until [ "$1" = -- ]; do echo $$ >"$1/cgroup.procs"; shift; done; shift; exec "$@""#;
    let mut command = Command::new("sh");
    command.args(["-ec", join, "join"]).args(cgroups).arg("--");
    command
}

/// The cgroup of a pod or of a container, as a path below the test's own.
pub struct Cgroup(PathBuf);

/// The limits that the kernel enforces.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Limits {
    pub millicores: Option<u64>,
    pub mebibytes: Option<u64>,
}

impl Cgroup {
    pub fn of_pod(pod: &Value) -> Self {
        let class = text(&pod["status"]["qosClass"]).to_lowercase().replace("guaranteed", "");
        let node = Path::new(text(&pod["spec"]["nodeName"]));
        Self(node.join("kubepods").join(class).join(format!("pod{}", text(&pod["metadata"]["uid"]))))
    }

    /// The cgroup of the pod's first container, which exists only while the container runs.
    pub fn of_container(pod: &Value) -> Self {
        let id = pod["status"]["containerStatuses"][0]["containerID"].as_str().unwrap_or("none");
        Self(Self::of_pod(pod).0.join(id.trim_start_matches("containerd://")))
    }

    pub fn read(&self, controller: &str, file: &str) -> Result<String, String> {
        let path = own(controller).join(&self.0).join(file);
        fs::read_to_string(&path)
            .map(|it| it.trim().to_owned())
            .map_err(|error| format!("{}: {error}", path.display()))
    }

    pub fn number(&self, file: &str) -> Result<i64, String> {
        Ok(self.read(file.split('.').next().unwrap(), file)?.parse().unwrap())
    }

    /// Reads the counter `name` from a file such as `memory.stat`.
    pub fn memory_counter(&self, file: &str, name: &str) -> u64 {
        let lines = self.read("memory", file).unwrap();
        lines.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok()).expect(name)
    }

    pub fn limits(&self) -> Result<Limits, String> {
        let (quota, period) = (self.number("cpu.cfs_quota_us")?, self.number("cpu.cfs_period_us")?);
        let bytes = self.number("memory.limit_in_bytes")?;
        Ok(Limits {
            millicores: (quota > 0).then(|| (quota * 1000 / period) as u64),
            mebibytes: (bytes < 1 << 60).then_some(bytes as u64 >> 20),
        })
    }
}

/// The limits of a pod's only container, or an error if the pod's own cgroup has different limits. The kernel enforces
/// the lower of the two, but the pod's status shows only the container's.
pub fn enforced_limits(pod: &Value) -> Result<Limits, String> {
    match (Cgroup::of_container(pod).limits()?, Cgroup::of_pod(pod).limits()?) {
        (container, pod) if container == pod => Ok(container),
        (container, pod) => Err(format!("the container's cgroup has {container:?}, and its pod's {pod:?}")),
    }
}
