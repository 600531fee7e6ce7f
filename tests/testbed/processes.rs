//! Child processes, ports and a scratch folder that cannot outlive their owner.

use std::{
    fs::{self, File},
    net::{TcpListener, UdpSocket},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use parking_lot::Mutex;

use super::slots::{Slot, Slots};

/// Every child joins the process group of a keeper: a shell that waits for its standard input to
/// close, then removes the folder and kills the group. The kernel closes that pipe however the
/// owner ends, SIGKILL included.
pub struct Processes {
    folder: PathBuf,
    keeper: Child,
    children: Mutex<Vec<Child>>,
    ports: Mutex<Vec<UdpSocket>>,
    _slot: Slot,
}

/// A control plane takes half a gigabyte, and a machine may run many tests at once.
static CLUSTERS: Slots = Slots::new(6);

impl Processes {
    pub(super) fn new() -> Self {
        let _slot = CLUSTERS.take();

        let folder = tempfile::Builder::new().prefix("plimsoll-").tempdir().unwrap().keep();
        let keeper = Command::new("sh")
            .args(["-c", r#"read -r _; rm -rf "$1"; kill -s KILL 0"#, "keeper"])
            .arg(&folder)
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn();
        Self { folder, keeper: keeper.unwrap(), children: Mutex::default(), ports: Mutex::default(), _slot }
    }

    pub(super) fn folder(&self) -> &Path {
        &self.folder
    }

    /// Starts a child whose output goes to `log` in the folder. The caller must reap it.
    pub(super) fn spawn(&self, command: &mut Command, log: &str) -> Child {
        let log = File::create(self.folder.join(log)).unwrap();
        command
            .process_group(self.keeper.id() as i32)
            .stdin(Stdio::null())
            .stdout(log.try_clone().unwrap())
            .stderr(log);
        command.spawn().unwrap_or_else(|error| panic!("cannot start {:?}: {error}", command.get_program()))
    }

    /// Starts a child that runs until `end` is called or `self` is dropped, and returns its process id.
    pub(super) fn keep(&self, command: &mut Command, log: &str) -> u32 {
        let child = self.spawn(command, log);
        let id = child.id();
        self.children.lock().push(child);
        id
    }

    pub(super) fn end(&self, id: u32) {
        for mut child in self.children.lock().extract_if(.., |child| child.id() == id) {
            child.kill().and_then(|()| child.wait()).unwrap();
        }
    }

    pub(super) fn renice(&self) {
        let group = self.children.lock();
        let threads =
            group.iter().flat_map(|child| fs::read_dir(format!("/proc/{}/task", child.id())).unwrap());
        let threads = threads.map(|thread| thread.unwrap().file_name());
        Command::new("renice").args(["-n", "19", "-p"]).args(threads).output().unwrap();
    }

    pub(super) fn assert_all_running(&self) {
        let died = self.children.lock().iter_mut().any(|child| child.try_wait().unwrap().is_some());
        let logs = || fs::read_dir(&self.folder).unwrap().map(|entry| entry.unwrap().path());
        let tails =
            || logs().filter(|path| path.extension() == Some("log".as_ref())).map(|path| tail(&path, 8));
        assert!(!died, "a process of the control plane ended:\n{}", tails().collect::<String>());
    }

    /// Reserves a free TCP port below the ephemeral range of outgoing connections. The UDP port of the same number
    /// stays bound, as a lock against other test processes.
    pub(super) fn port(&self) -> u16 {
        let reserve = |port| {
            UdpSocket::bind(("127.0.0.1", port))
                .ok()
                .filter(|_| TcpListener::bind(("127.0.0.1", port)).is_ok())
        };
        let lock = (0..1000).find_map(|_| reserve(fastrand::u16(20_000..32_000))).expect("a free port");
        let port = lock.local_addr().unwrap().port();
        self.ports.lock().push(lock);
        port
    }
}

impl Drop for Processes {
    fn drop(&mut self) {
        for mut child in self.children.get_mut().drain(..) {
            // Use SIGKILL, because an API server with open watches is slow to exit on SIGTERM.
            let _ = child.kill();
            let _ = child.wait();
        }
        // `wait` closes the keeper's standard input, which makes the keeper clean up.
        let _ = self.keeper.wait();
    }
}

pub(super) fn signal(id: u32, name: &str) {
    assert!(Command::new("sh").args(["-c", &format!("kill -s {name} {id}")]).status().unwrap().success());
}

pub fn tail(log: &Path, lines: usize) -> String {
    let text = fs::read_to_string(log).unwrap_or_default();
    let all: Vec<_> = text.lines().collect();
    format!("--- {}\n{}\n", log.display(), all[all.len().saturating_sub(lines)..].join("\n"))
}
