//! Runs a test in namespaces and cgroups of its own, which cannot outlive it.

use std::{
    env,
    fs::{self, File},
    os::unix::{fs::MetadataExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    thread,
};

use super::{cgroups, script, tools};
use crate::testbed::{programs, slots::Slots};

/// The environment variable with the test's folder. It is set only in the isolated process.
const FOLDER_VARIABLE: &str = "PLIMSOLL_TEST_ISOLATED_IN";
const MEMORY_LIMIT: &str = "8G";
const TIMEOUT_SECONDS: &str = "420";
/// Real containers use real CPU, and some of the tests measure it.
static TESTS: Slots = Slots::new(4);

/// Starts the calling test again in a new process, with no route out, and runs `test` only there.
pub fn isolated(test: impl FnOnce()) {
    if let Some(folder) = folder() {
        test();
        return fs::write(folder.join("passed"), "").unwrap();
    }
    assert!(fs::metadata("/proc/self").unwrap().uid() == 0, "real nodes need root");
    for needed in ["memory", "cpu", "cpuset"] {
        cgroups::own(needed);
    }
    // Install the programs first, because the isolated process has no network.
    programs::locate();
    tools::node_programs();
    tools::java_runtime();

    let _slot = TESTS.take();
    let keeper = Keeper::start();
    let log = File::create(keeper.folder.join("output")).unwrap();
    let status = cgroups::command_in(&keeper.cgroups)
        .args(["timeout", "--signal=KILL", TIMEOUT_SECONDS])
        .args("unshare --net --mount --pid --ipc --uts --kill-child --mount-proc".split(' '))
        .arg(env::current_exe().unwrap())
        .args(["--exact", thread::current().name().unwrap(), "--ignored", "--nocapture"])
        .envs([(FOLDER_VARIABLE, &keeper.folder), ("TMPDIR", &keeper.folder)])
        .stdin(Stdio::null())
        .stdout(log.try_clone().unwrap())
        .stderr(log)
        .status()
        .unwrap();
    let output = fs::read_to_string(keeper.folder.join("output")).unwrap();
    // The prefix keeps tools that parse test output from counting this test twice.
    output.lines().for_each(|line| println!("| {line}"));
    assert!(
        status.success() && keeper.folder.join("passed").exists(),
        "the test failed as shown above ({status})"
    );
}

/// The test's folder, in the isolated process only. Its cgroups have the same name.
pub fn folder() -> Option<PathBuf> {
    env::var_os(FOLDER_VARIABLE).map(PathBuf::from)
}

/// A folder and a cgroup in each hierarchy, with the `keeper.sh` that removes them.
struct Keeper {
    folder: PathBuf,
    cgroups: Vec<PathBuf>,
    shell: Child,
}

impl Keeper {
    fn start() -> Self {
        let name = format!("plimsoll-nodes-{:08x}", fastrand::u32(..));
        // Not in /tmp, which may be a tmpfs: the nodes need a real page cache.
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(&name);
        let cgroups = cgroups::below_own(&name);
        let shell = Command::new("sh")
            .arg(script("keeper.sh"))
            .arg(&folder)
            .args(&cgroups)
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn();
        let keeper = Self { folder, cgroups, shell: shell.unwrap() };
        fs::create_dir_all(&keeper.folder).unwrap();
        cgroups::create(&keeper.cgroups);
        fs::write(cgroups::own("memory").join(&name).join("memory.limit_in_bytes"), MEMORY_LIMIT).unwrap();
        keeper
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        // `wait` closes the shell's standard input, which makes the shell clean up.
        let is_clean = self.shell.wait().is_ok_and(|status| status.success());
        assert!(
            is_clean || thread::panicking(),
            "{} or its cgroups could not be removed",
            self.folder.display()
        );
    }
}
