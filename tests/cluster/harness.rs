//! The testbed's own promises.

use std::{
    env, fs,
    io::{BufRead, BufReader, Read},
    path::Path,
    process::{Command, Stdio},
};

use crate::testbed::{
    Testbed,
    programs::{self, ETCD_FROM_RELEASES, KUBERNETES, KUBERNETES_PROGRAMS},
    wait_until,
};

/// Runs itself as a victim, which starts a cluster and is then killed.
#[test]
fn a_killed_test_leaves_nothing_behind() {
    if env::var_os("PLIMSOLL_TEST_VICTIM").is_some() {
        let bed = Testbed::new();
        let _daemon = bed.start_daemon();
        println!("\nscratch {}", bed.scratch().display());
        std::io::stdin().read_to_end(&mut Vec::new()).unwrap();
        return;
    }
    let mut victim = Command::new(env::current_exe().unwrap())
        .args(["--exact", "harness::a_killed_test_leaves_nothing_behind", "--nocapture"])
        .env("PLIMSOLL_TEST_VICTIM", "1")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(victim.stdout.take().unwrap()).lines();
    let scratch = lines.find_map(|line| Some(line.ok()?.strip_prefix("scratch ")?.to_owned())).unwrap();
    // A process that has ended has no output file, even before it is reaped.
    let logging_there = || {
        let outputs = fs::read_dir("/proc")
            .unwrap()
            .filter_map(|entry| fs::read_link(entry.ok()?.path().join("fd/1")).ok());
        outputs.filter(|output| output.starts_with(&scratch)).count()
    };
    assert_eq!(logging_there(), 5, "etcd, three Kubernetes servers and the daemon");

    victim.kill().unwrap();
    victim.wait().unwrap();
    wait_until("the processes left", 0, logging_there);
    assert!(!Path::new(&scratch).exists());
}

#[test]
fn releases_are_installed_only_if_their_checksums_hold() {
    let folder = tempfile::tempdir().unwrap();
    let platform = programs::release_platform().unwrap();
    let kubernetes = folder.path().join(format!("v{KUBERNETES}/bin/linux/{platform}"));
    let etcd = folder.path().join(format!("v{ETCD_FROM_RELEASES}"));
    let name = format!("etcd-v{ETCD_FROM_RELEASES}-linux-{platform}");
    fs::create_dir_all(&kubernetes).unwrap();
    fs::create_dir_all(etcd.join(&name)).unwrap();
    for program in KUBERNETES_PROGRAMS {
        fs::write(kubernetes.join(program), program).unwrap();
        fs::write(kubernetes.join(format!("{program}.sha256")), programs::sha256(program.as_bytes()))
            .unwrap();
    }
    fs::write(etcd.join(&name).join("etcd"), "etcd").unwrap();
    let archive = format!("{name}.tar.gz");
    assert!(
        Command::new("tar").current_dir(&etcd).args(["-czf", &archive, &name]).status().unwrap().success()
    );
    let digest = programs::sha256(&fs::read(etcd.join(&archive)).unwrap());
    fs::write(etcd.join("SHA256SUMS"), format!("00  another.zip\n{digest}  {archive}\n")).unwrap();

    let (mirror, prefix) = (format!("file://{}", folder.path().display()), folder.path().join("prefix"));
    programs::download(&prefix, &mirror, &mirror).unwrap();
    for program in ["etcd", "kube-scheduler"] {
        assert_eq!(fs::read_to_string(prefix.join("bin").join(program)).unwrap(), program);
    }
    fs::write(kubernetes.join("kubectl"), "tampered").unwrap();
    assert!(programs::download(&prefix, &mirror, &mirror).unwrap_err().contains("kubectl has the checksum"));
}
