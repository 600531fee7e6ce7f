//! `cargo test --test upgrade`: installs the last release, lets it work, and upgrades it by the changelog's steps.
//!
//! It builds that release from the Git history, which takes minutes. So `cargo test` leaves it out.

#[path = "../testbed/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the cluster tests use the rest")]
mod testbed;

use std::{fs, path::Path, process::Command, time::Duration};

use serde_json::json;
use testbed::{
    STATE, Testbed,
    objects::{deployment, machine_deployment, vpa},
    programs::run,
    wait_until,
};

const RELEASE: &str = "406bb23";
const SETTINGS: &str =
    "recommender: {interval: 1s, minHistory: 0s, checkpointInterval: 1s, memory: {podMinimum: 64Mi}}
updater: {interval: 1s, minPodAge: 0s}
nodes: {interval: 1s, clusterApi: {enabled: true}}";

#[test]
fn an_upgrade_keeps_the_settings_the_certificate_the_history_the_state_and_the_written_sizes() {
    let release = Path::new(env!("CARGO_TARGET_TMPDIR")).join(RELEASE);
    build(&release);
    let bed = Testbed::empty();
    bed.kubectl(&["apply", "-k", release.join("manifests").to_str().unwrap()]);
    bed.kubectl(&["-n", "plimsoll", "scale", "deployment/plimsoll", "--replicas=0"]);
    bed.configure(SETTINGS);
    bed.install_cluster_api(Duration::ZERO);
    let group = machine_deployment("workers", 5, "4", "16Gi");
    bed.create(&group.annotated("sandbox/node", "{metadata: {labels: {learnt: undeclared}}}"));
    let mut command = Command::new(release.join("target/debug/plimsoll"));
    command.env_clear().arg("run").arg("--kubeconfig").arg(bed.kubeconfig_of("plimsoll", "plimsoll"));
    let mut old = bed.launch_as(command, &[]);
    bed.connect(&old);

    let written = json!({"requests": {"cpu": "1", "memory": "1Gi"}, "limits": {"cpu": "2", "memory": "1Gi"}});
    let container = json!({"name": "app", "image": "app", "resources": written});
    bed.create(
        &deployment("web", 2, "1", "1Gi")
            .using("100m", "100Mi")
            .with("spec.template.spec.containers", [container]),
    );
    bed.create(&vpa("web", "InPlace"));
    let cpu_limits = || {
        let limit =
            |pod: &serde_json::Value| pod["spec"]["containers"][0]["resources"]["limits"]["cpu"].clone();
        Vec::from_iter(bed.pods("web").iter().map(limit))
    };
    bed.wait_until_ready("web", 2);
    wait_until("lower limits", true, || cpu_limits().iter().all(|limit| limit != "2"));
    let state = || bed.api.get(STATE)["data"].to_string();
    wait_until("the learnt template", true, || state().contains("undeclared"));
    old.signal("TERM");
    assert!(old.wait_for_exit().success());
    let certificate =
        || bed.api.get("/api/v1/namespaces/plimsoll/secrets/plimsoll-webhook-tls")["data"].take();
    let uids = || Vec::from_iter(bed.pods("web").iter().map(|pod| pod["metadata"]["uid"].clone()));
    let before = (certificate(), uids(), bed.samples_saved("web-app"));

    let settings = bed.scratch().join("config.yaml");
    fs::write(&settings, SETTINGS).unwrap();
    bed.plimsoll(&["config", "check", settings.to_str().unwrap()]);
    assert!(bed.plimsoll(&["plan"]).contains("2 pods to resize"), "{}", bed.plimsoll(&["plan"]));
    bed.kubectl(&["apply", "-k", "manifests"]);
    bed.kubectl(&["-n", "plimsoll", "scale", "deployment/plimsoll", "--replicas=0"]);
    let new = bed.start_daemon();

    wait_until("the written limits", vec![json!("2"); 2], cpu_limits);
    wait_until("the history to go on", true, || bed.samples_saved("web-app") > before.2);
    wait_until("the state's new format", json!("2"), || bed.api.get(STATE)["data"]["version"].take());
    assert!(state().contains("undeclared") && state().contains("podMinimum: 64Mi"), "{}", state());
    assert_eq!((certificate(), uids()), (before.0, before.1));
    assert!(before.2 > 0 && !new.logged().contains("ERROR"), "{}", new.logged());
    let webhooks = bed.kubectl(&[
        "get",
        "mutatingwebhookconfiguration/plimsoll",
        "-o=jsonpath={.webhooks[0].namespaceSelector}",
    ]);
    assert_eq!(webhooks, "{}");
}

fn build(folder: &Path) {
    let archive = folder.with_extension("tar");
    fs::create_dir_all(folder).unwrap();
    let mut git = Command::new("git");
    run(git.current_dir(env!("CARGO_MANIFEST_DIR")).args(["archive", RELEASE, "--output"]).arg(&archive))
        .unwrap();
    run(Command::new("tar").arg("-xf").arg(&archive).current_dir(folder)).unwrap();
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(folder).env("CARGO_PROFILE_DEV_OPT_LEVEL", "0").env("CARGO_PROFILE_DEV_DEBUG", "false");
    run(cargo.args(["build", "--locked", "--target-dir=target"])).unwrap();
}
