//! The ways to install other than a plain `kubectl apply -k manifests`, which `lifecycle` covers.

mod chart;
mod gitops;

use std::{fs, process::Command};

use serde::Deserialize;
use serde_json::{Value, json};

use crate::testbed::{
    Testbed,
    objects::{deployment, vpa, yaml},
    programs, text, wait_for, wait_until,
};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// Writes a kustomization whose resource `base` is the shipped manifests, and returns its folder.
fn overlay(folder: &std::path::Path, kustomization: &str) -> String {
    let overlay = folder.join("overlay");
    if fs::create_dir(&overlay).is_ok() {
        std::os::unix::fs::symlink(format!("{ROOT}/manifests"), overlay.join("base")).unwrap();
    }
    fs::write(overlay.join("kustomization.yaml"), kustomization).unwrap();
    overlay.to_str().unwrap().into()
}

/// Returns the standard output, or the standard error of a failure.
fn run(command: &mut Command) -> Result<String, String> {
    let output = command.current_dir(ROOT).output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    if output.status.success() { Ok(stdout) } else { Err(stderr) }
}

#[test]
fn the_release_workflow_passes_actionlint() {
    assert_eq!(
        run(Command::new(programs::actionlint()).arg(".github/workflows/release.yaml")),
        Ok(String::new())
    );
}
