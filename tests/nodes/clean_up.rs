//! Checks that a test with real nodes leaves nothing behind on the machine.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    thread,
};

use crate::cluster::{Cluster, cgroups, isolation, node::Node, pods::workload, wait_for};

#[test]
#[ignore = "needs root, to run real nodes"]
fn a_killed_test_leaves_nothing_behind() {
    leaves_nothing_behind(|victim, _| victim.kill().unwrap());
}

#[test]
#[ignore = "needs root, to run real nodes"]
fn a_failed_test_leaves_nothing_behind() {
    leaves_nothing_behind(|_, marker| fs::remove_file(marker).unwrap());
}

/// The environment variable with the path of a marker, which the victim creates as a link to its folder. The victim
/// fails once the marker is removed.
const MARKER_VARIABLE: &str = "PLIMSOLL_TEST_VICTIM";

/// Runs the calling test again in a child process, the victim, and calls `end` once the victim has a running pod.
fn leaves_nothing_behind(end: fn(&mut Child, &Path)) {
    if let Some(marker) = env::var_os(MARKER_VARIABLE) {
        return Cluster::test(|cluster| be_the_victim(cluster, marker.as_ref()));
    }
    let scratch = tempfile::tempdir().unwrap();
    let marker = scratch.path().join("note");
    let mut victim = Command::new(env::current_exe().unwrap())
        .args(["--exact", thread::current().name().unwrap(), "--ignored"])
        .env(MARKER_VARIABLE, &marker)
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    // The victim may have programs to install first, so only its own timeouts limit this wait.
    while !marker.exists() {
        assert_eq!(
            victim.try_wait().unwrap(),
            None,
            "the victim's cluster did not start; any other test shows why"
        );
        thread::sleep(std::time::Duration::from_millis(200));
    }
    let folder = fs::read_link(&marker).unwrap();
    let name = folder.file_name().unwrap().to_str().unwrap();
    let running = processes_in(name);
    for program in ["etcd", "kubelet", "kube-proxy", "containerd", "workload"] {
        assert!(running.iter().any(|it| it == program), "{program} is not among {running:?}");
    }
    assert!(
        !fs::read_to_string("/proc/self/mounts").unwrap().contains(name),
        "a mount has left its namespace"
    );
    let places: Vec<PathBuf> = cgroups::below_own(name).into_iter().chain([folder.clone()]).collect();
    assert!(places.iter().all(|it| it.exists()), "{places:?}");

    end(&mut victim, &marker);
    assert!(!victim.wait().unwrap().success());
    wait_for("its cgroups and its folder to go", || places.iter().find(|it| it.exists()).map_or(Ok(()), Err));
    assert_eq!(processes_in(name), [""; 0]);
}

fn be_the_victim(cluster: &Cluster, marker: &Path) {
    cluster.add_nodes(&[Node::named("node-1")]);
    cluster.start(&workload("web", 1, "{}", "listen"));
    let routes = fs::read_to_string("/proc/net/route").unwrap();
    assert!(
        routes.lines().skip(1).all(|it| it.starts_with("nodes\t") && !it.starts_with("nodes\t00000000")),
        "{routes}"
    );
    std::os::unix::fs::symlink(isolation::folder().unwrap(), marker).unwrap();
    wait_for("the order to fail", || if marker.exists() { Err(()) } else { Ok(()) });
    panic!("as ordered");
}

/// The names of the live processes in a test's cgroups. A process that has ended has no executable, and is left out.
fn processes_in(cgroup: &str) -> Vec<String> {
    let processes = fs::read_dir("/proc").unwrap().map(|entry| entry.unwrap().path());
    let inside =
        processes.filter(|it| fs::read_to_string(it.join("cgroup")).is_ok_and(|it| it.contains(cgroup)));
    inside
        .filter_map(|it| Some(fs::read_link(it.join("exe")).ok()?.file_name()?.to_str()?.to_owned()))
        .collect()
}
