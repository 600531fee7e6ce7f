//! Finds the control plane's programs, and installs them on first use.

use std::{
    env,
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
    sync::OnceLock,
};

pub const KUBERNETES: &str = "1.34.3";
/// The newest version on conda-forge.
const ETCD_FROM_CONDA: &str = "3.4.16";
pub const ETCD_FROM_RELEASES: &str = "3.6.4";
/// The newest version on conda-forge.
const PROMETHEUS: &str = "2.34.0";
const HELM: &str = "4.2.0";
const ACTIONLINT: &str = "1.7.12";
const PYTHON_PACKAGES: [&str; 3] = ["moto[server]==5.2.7", "grpcio==1.86.1", "grpcio-tools==1.86.0"];
pub const KUBERNETES_PROGRAMS: [&str; 4] =
    ["kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl"];

/// The folder named by `PLIMSOLL_TEST_BIN_DIR`, or else the one in the user's cache.
pub fn locate() -> &'static Path {
    static FOLDER: OnceLock<Result<PathBuf, String>> = OnceLock::new();
    let found = FOLDER.get_or_init(|| {
        let folder = match env::var_os("PLIMSOLL_TEST_BIN_DIR") {
            Some(folder) => {
                std::path::absolute(folder).map_err(|error| format!("PLIMSOLL_TEST_BIN_DIR: {error}"))?
            }
            None => cached(&format!("kubernetes-{KUBERNETES}"), install)?,
        };
        match KUBERNETES_PROGRAMS.iter().chain(&["etcd"]).find(|program| !folder.join(program).is_file()) {
            Some(missing) => Err(format!("{} holds no {missing}", folder.display())),
            None => Ok(folder),
        }
    });
    found.as_deref().unwrap_or_else(|error| panic!("the test cluster's programs are not available: {error}"))
}

/// Returns the `bin` folder of the cache entry `name`. Calls `install` to fill the entry, unless an
/// earlier run completed it.
pub fn cached(name: &str, install: impl Fn(&Path) -> Result<(), String>) -> Result<PathBuf, String> {
    let cache =
        env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or(env::home_dir().map(|home| home.join(".cache")));
    let cache = cache.ok_or("neither XDG_CACHE_HOME nor HOME is set")?.join("plimsoll");
    let in_cache = |error: io::Error| format!("{}: {error}", cache.display());
    fs::create_dir_all(&cache).map_err(in_cache)?;
    let lock = File::create(cache.join("lock")).map_err(in_cache)?;
    lock.lock().map_err(in_cache)?;

    let prefix = cache.join(name);
    if !prefix.join("complete").exists() {
        // Write to stderr directly, bypassing the test harness's capture, so that the user
        // sees the reason for the wait.
        let _ = writeln!(io::stderr(), "installing {name} into {}, once", cache.display());
        let _ = fs::remove_dir_all(&prefix);
        install(&prefix)?;
        fs::write(prefix.join("complete"), "").map_err(in_cache)?;
    }
    Ok(prefix.join("bin"))
}

pub fn prometheus() -> PathBuf {
    tool("prometheus", "prometheus", PROMETHEUS, |prefix, platform| {
        let release = format!("https://github.com/prometheus/prometheus/releases/download/v{PROMETHEUS}");
        let name = format!("prometheus-{PROMETHEUS}.linux-{platform}");
        unpack(prefix, &release, "sha256sums.txt", &name, &format!("{name}/prometheus"))
    })
}

pub fn helm() -> PathBuf {
    tool("helm", "kubernetes-helm", HELM, |prefix, platform| {
        let name = format!("helm-v{HELM}-linux-{platform}");
        unpack(
            prefix,
            "https://get.helm.sh",
            &format!("{name}.tar.gz.sha256sum"),
            &name,
            &format!("linux-{platform}/helm"),
        )
    })
}

pub fn actionlint() -> PathBuf {
    tool("actionlint", "actionlint", ACTIONLINT, |prefix, platform| {
        let release = format!("https://github.com/rhysd/actionlint/releases/download/v{ACTIONLINT}");
        let checksums = format!("actionlint_{ACTIONLINT}_checksums.txt");
        unpack(
            prefix,
            &release,
            &checksums,
            &format!("actionlint_{ACTIONLINT}_linux_{platform}"),
            "actionlint",
        )
    })
}

/// A program from `PLIMSOLL_TEST_BIN_DIR`, from this package of conda-forge, or else from its makers' release.
fn tool(
    program: &str,
    package: &str,
    version: &str,
    download: impl Fn(&Path, &str) -> Result<(), String>,
) -> PathBuf {
    let folder = match env::var_os("PLIMSOLL_TEST_BIN_DIR") {
        Some(_) => Ok(locate().into()),
        None => cached(&format!("{program}-{version}"), |prefix| {
            from_conda(prefix, &[format!("{package}={version}")])
                .unwrap_or_else(|| download(prefix, release_platform()?))
        }),
    };
    folder.unwrap_or_else(|error| panic!("{program} is not available: {error}")).join(program)
}

/// The interpreter of a virtual environment that has the packages for the simulated AWS and externalgrpc providers.
pub fn python() -> PathBuf {
    let folder =
        cached(&format!("python-{}", &sha256(PYTHON_PACKAGES.join(" ").as_bytes())[..8]), |prefix| {
            run(Command::new("python3").args(["-m", "venv"]).arg(prefix))?;
            run(Command::new(prefix.join("bin/pip")).args(["install", "--quiet"]).args(PYTHON_PACKAGES))
        });
    folder.unwrap_or_else(|error| panic!("moto and grpcio are not available: {error}")).join("python")
}

fn install(prefix: &Path) -> Result<(), String> {
    let [server, client] = ["server", "client"].map(|part| format!("kubernetes-{part}={KUBERNETES}"));
    from_conda(prefix, &[server, client, format!("etcd={ETCD_FROM_CONDA}")]).unwrap_or_else(|| {
        download(prefix, "https://dl.k8s.io/release", "https://github.com/etcd-io/etcd/releases/download")
    })
}

/// Installs packages from conda-forge. Returns `None` if none of micromamba, mamba and conda is on `PATH`.
pub fn from_conda(prefix: &Path, packages: &[String]) -> Option<Result<(), String>> {
    let is_on_path = |tool: &&str| {
        env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|dir| dir.join(tool).is_file())
    };
    let tool = ["micromamba", "mamba", "conda"].into_iter().find(is_on_path)?;
    let create = "create --yes --quiet --override-channels --channel conda-forge --prefix".split(' ');
    Some(run(Command::new(tool).args(create).arg(prefix).args(packages)))
}

/// Fetches the projects' own releases, and checks each file against its published checksum.
pub fn download(prefix: &Path, kubernetes_releases: &str, etcd_releases: &str) -> Result<(), String> {
    let platform = release_platform()?;
    let bin = prefix.join("bin");
    fs::create_dir_all(&bin).map_err(|error| error.to_string())?;
    for program in KUBERNETES_PROGRAMS {
        let url = format!("{kubernetes_releases}/v{KUBERNETES}/bin/linux/{platform}/{program}");
        fetch_verified(&url, &format!("{url}.sha256"), &bin.join(program))?;
        fs::set_permissions(bin.join(program), fs::Permissions::from_mode(0o755))
            .map_err(|error| error.to_string())?;
    }
    let archive = format!("etcd-v{ETCD_FROM_RELEASES}-linux-{platform}");
    unpack(
        prefix,
        &format!("{etcd_releases}/v{ETCD_FROM_RELEASES}"),
        "SHA256SUMS",
        &archive,
        &format!("{archive}/etcd"),
    )
}

/// Downloads a release's archive and extracts the program that has this path in it.
fn unpack(prefix: &Path, release: &str, checksums: &str, name: &str, program: &str) -> Result<(), String> {
    let (archive, bin) = (prefix.join(format!("{name}.tar.gz")), prefix.join("bin"));
    fs::create_dir_all(&bin).map_err(|error| error.to_string())?;
    fetch_verified(&format!("{release}/{name}.tar.gz"), &format!("{release}/{checksums}"), &archive)?;
    let member = [&format!("--strip-components={}", program.matches('/').count()), program];
    run(Command::new("tar").arg("-xzf").arg(&archive).arg("-C").arg(&bin).args(member))
}

pub fn release_platform() -> Result<&'static str, String> {
    match (env::consts::OS, env::consts::ARCH) {
        ("linux", "x86_64") => Ok("amd64"),
        ("linux", "aarch64") => Ok("arm64"),
        (os, arch) => {
            Err(format!("Kubernetes has no server release for {os} on {arch}; set PLIMSOLL_TEST_BIN_DIR"))
        }
    }
}

/// The checksum file holds either one bare digest, or lines of a digest and a file name.
fn fetch_verified(url: &str, checksums_url: &str, file: &Path) -> Result<(), String> {
    let fetch = |url: &str| {
        let curl = [
            "--fail",
            "--silent",
            "--show-error",
            "--location",
            "--retry",
            "3",
            "--max-time",
            "900",
            url,
            "--output",
        ];
        run(Command::new("curl").args(curl).arg(file))?;
        fs::read(file).map_err(|error| error.to_string())
    };
    let checksums = String::from_utf8_lossy(&fetch(checksums_url)?).into_owned();
    let is_ours = |name: &str| url.ends_with(&format!("/{}", name.trim_start_matches('*')));
    let mut entries = checksums.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let published = entries.find(|entry| !entry.is_empty() && entry.get(1).is_none_or(|name| is_ours(name)));
    let published = published.ok_or(format!("{checksums_url} has no entry for {url}"))?[0];
    match sha256(&fetch(url)?) {
        actual if actual == published => Ok(()),
        actual => Err(format!("{url} has the checksum {actual}, not the published {published}")),
    }
}

pub fn sha256(bytes: &[u8]) -> String {
    ring::digest::digest(&ring::digest::SHA256, bytes)
        .as_ref()
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect()
}

pub fn run(command: &mut Command) -> Result<(), String> {
    match command.output() {
        Ok(output) if output.status.success() => Ok(()),
        Ok(output) => Err(format!("{command:?} failed: {}", String::from_utf8_lossy(&output.stderr))),
        Err(error) => Err(format!("cannot run {:?}: {error}", command.get_program())),
    }
}
