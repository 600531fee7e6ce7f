//! Packs container images in the format of `docker save`, for each node to import as it boots.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::{Value, json};

use super::{script, tools};
use crate::testbed::programs::{release_platform, run, sha256};

/// `etc/containerd.toml` also uses this image as the pause image.
pub const WORKLOAD: &str = "workload:test";
pub const JAVA: &str = "java:test";

pub struct Images(pub PathBuf);

impl Images {
    pub fn add_workload(&self) {
        self.pack(WORKLOAD, json!({"Entrypoint": ["/workload"]}), |root| {
            let flags = "--edition=2024 -Copt-level=1 -Cstrip=symbols -o".split(' ');
            run(Command::new("rustc")
                .args(flags)
                .arg(root.join("workload"))
                .arg(script("../guests/workload.rs")))
            .unwrap();
            add_libraries(root, &["workload"]);
        });
    }

    /// Adds an image of the binary under test, with the Dockerfile's user and entry point, and the manifests' tag.
    pub fn add_plimsoll(&self) {
        let instruction = |name: &str| {
            include_str!("../../../Dockerfile").lines().find_map(|line| line.strip_prefix(name)).unwrap()
        };
        let entry_point: Value = serde_json::from_str(instruction("ENTRYPOINT ")).unwrap();
        let config = json!({"User": instruction("USER "), "Entrypoint": entry_point});
        self.pack(concat!("plimsoll:", env!("CARGO_PKG_VERSION")), config, |root| {
            run(Command::new("strip")
                .arg(env!("CARGO_BIN_EXE_plimsoll"))
                .arg("-o")
                .arg(root.join("plimsoll")))
            .unwrap();
            add_libraries(root, &["plimsoll"]);
        });
    }

    pub fn add_java(&self) {
        self.pack(JAVA, json!({"Env": ["PATH=/java/bin"]}), |root| {
            run(Command::new("cp").arg("-a").arg(tools::java_runtime().join(".")).arg(root)).unwrap();
            add_libraries(root, &["java/bin/java", "java/lib/server/libjvm.so", "java/lib/libjimage.so"]);
        });
    }

    fn pack(&self, tag: &str, config: Value, fill: impl FnOnce(&Path)) {
        let folder = tempfile::tempdir().unwrap();
        let (root, layer) = (folder.path().join("root"), folder.path().join("layer.tar"));
        fs::create_dir(&root).unwrap();
        fill(&root);
        run(Command::new("tar").arg("-cf").arg(&layer).args(["--mode=a+rX", "-C"]).arg(&root).arg("."))
            .unwrap();

        let digest = format!("sha256:{}", sha256(&fs::read(&layer).unwrap()));
        let image = json!({
            "os": "linux", "architecture": release_platform().unwrap(), "config": config,
            "rootfs": {"type": "layers", "diff_ids": [digest]},
        });
        let manifest = json!([{"Config": "image.json", "RepoTags": [tag], "Layers": ["layer.tar"]}]);
        fs::write(folder.path().join("image.json"), image.to_string()).unwrap();
        fs::write(folder.path().join("manifest.json"), manifest.to_string()).unwrap();
        fs::create_dir_all(&self.0).unwrap();
        let archive = self.0.join(tag.replace(':', "-") + ".tar");
        let members = ["manifest.json", "image.json", "layer.tar"];
        run(Command::new("tar").current_dir(&folder).arg("-cf").arg(archive).args(members)).unwrap();
    }
}

/// Copies in the machine's libraries that these files of the image need.
fn add_libraries(root: &Path, files: &[&str]) {
    for file in files {
        let listing =
            Command::new("ldd").arg(root.join(file)).env_remove("LD_LIBRARY_PATH").output().unwrap().stdout;
        let listing = String::from_utf8(listing).unwrap();
        let libraries =
            listing.split_whitespace().map(Path::new).filter(|it| it.is_absolute() && !it.starts_with(root));
        for library in libraries {
            let copy = root.join(library.strip_prefix("/").unwrap());
            fs::create_dir_all(copy.parent().unwrap()).unwrap();
            fs::copy(library, copy).unwrap();
        }
    }
}
