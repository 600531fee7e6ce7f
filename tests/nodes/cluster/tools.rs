//! Installs what a node needs beyond Kubernetes into the cache, on first use.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use super::script;
use crate::testbed::programs::{self, cached, run, sha256};

const FROM_CONDA: [&str; 2] = ["runc=1.4.1", "cni-plugins=1.3.0"];
const JAVA: &str = "21.0.10";
const JAVA_PROGRAM: &str = include_str!("../guests/FillHeap.java");

/// A prefix with containerd, runc, `nft` and `ip` in `bin`, their libraries in `lib`, and the CNI plugins in `lib/cni`.
pub fn node_programs() -> PathBuf {
    for program in ["kubelet", "kube-proxy"] {
        let folder = programs::locate();
        assert!(folder.join(program).is_file(), "real nodes need {program} in {}", folder.display());
    }
    let recipe = FROM_CONDA.join(" ") + include_str!("install.sh");
    install("node", &recipe, |prefix| {
        from_conda(prefix, &FROM_CONDA)?;
        run(Command::new("sh").arg(script("install.sh")).arg(prefix))
    })
}

/// A folder with the smallest Java runtime in `java`, and `FillHeap.class`.
pub fn java_runtime() -> PathBuf {
    let prefix = install("java", &format!("{JAVA} {JAVA_PROGRAM}"), |prefix| {
        let (kit, image) = (prefix.join("kit"), prefix.join("image"));
        from_conda(&kit, &[&format!("openjdk={JAVA}")])?;
        let modules = "--add-modules java.base --no-header-files --no-man-pages --output".split(' ');
        run(Command::new(kit.join("bin/jlink")).args(modules).arg(image.join("java")))?;
        run(Command::new(kit.join("bin/javac"))
            .arg("-d")
            .arg(&image)
            .arg(script("../guests/FillHeap.java")))?;
        fs::remove_dir_all(kit).map_err(|error| error.to_string())
    });
    prefix.join("image")
}

/// Installs into a cache folder that is named after a hash of `recipe`, so a changed recipe is installed afresh.
fn install(name: &str, recipe: &str, fill: impl Fn(&Path) -> Result<(), String>) -> PathBuf {
    let bin = cached(&format!("{name}-{}", &sha256(recipe.as_bytes())[..8]), fill);
    bin.unwrap_or_else(|error| panic!("the programs for real nodes are not available: {error}"))
        .parent()
        .unwrap()
        .into()
}

fn from_conda(prefix: &Path, packages: &[&str]) -> Result<(), String> {
    let packages: Vec<_> = packages.iter().map(ToString::to_string).collect();
    programs::from_conda(prefix, &packages)
        .ok_or(format!("{packages:?} need micromamba, mamba or conda on PATH"))?
}
