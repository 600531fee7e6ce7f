//! Installing, starting and stopping.

use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use serde_json::{Value, json};

use crate::testbed::{
    Testbed,
    objects::{deployment, vpa, yaml},
    text, wait_for, wait_until,
};

const MUTATING: &str = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/plimsoll";
const SECRET: &str = "/api/v1/namespaces/plimsoll/secrets/plimsoll-webhook-tls";

#[test]
fn one_apply_installs_everything_and_a_second_resets_nothing() {
    let bed = Testbed::empty();
    bed.add_node("node-1", "1", "1Gi");
    bed.kubectl(&["apply", "-k", "manifests"]);
    bed.kubectl(&["-n", "plimsoll", "rollout", "status", "deployment/plimsoll", "--timeout=90s"]);

    assert_eq!(bed.kubectl(&["-n", "plimsoll", "get", "deployment", "-o=jsonpath={..readyReplicas}"]), "2");

    bed.configure("dryRun: true");
    let mut daemon = bed.start_daemon();
    let (certificate, trust) = (
        bed.api.get(SECRET)["data"].take(),
        bed.api.get(MUTATING)["webhooks"][0]["clientConfig"]["caBundle"].take(),
    );
    daemon.signal("TERM");
    assert!(daemon.wait_for_exit().success());
    assert!(
        daemon.logged().ends_with("stopped\n") && !daemon.logged().contains("ERROR"),
        "{}",
        daemon.logged()
    );

    bed.kubectl(&["apply", "-k", "manifests"]);
    let daemon = bed.start_daemon();
    assert!(daemon.wait_for_log("settings applied").contains("dry_run=true"));
    assert_eq!(bed.api.get(SECRET)["data"], certificate, "the certificate outlasts a restart");
    assert_eq!(bed.api.get(MUTATING)["webhooks"][0]["clientConfig"]["caBundle"], trust);

    for forbidden in [
        "create pods",
        "delete pods",
        "patch deployments",
        "list secrets",
        "get secret/other",
        "delete nodes",
        "create secrets",
        "update lease/other",
    ] {
        let review =
            format!("auth can-i {forbidden} -n plimsoll --as system:serviceaccount:plimsoll:plimsoll");
        let mut kubectl = Command::new(bed.kubectl_path());
        let answer = kubectl
            .env("KUBECONFIG", bed.kubeconfig())
            .env("KUBECACHEDIR", bed.scratch())
            .args(review.split(' '))
            .output();
        assert_eq!(answer.unwrap().stdout, b"no\n", "{forbidden}");
    }
}

#[test]
fn from_a_laptop_it_says_what_is_missing_and_then_registers_itself() {
    let bed = Testbed::empty();
    let arguments = ["--namespace=mine", "--webhook-url=https://127.0.0.1:{webhook}", "--log-format=json"];
    let last_words = |kubeconfig| {
        let mut daemon = bed.launch(kubeconfig, &arguments);
        assert_eq!(daemon.wait_for_exit().code(), Some(1));
        let lines: Vec<Value> =
            daemon.logged().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        text(&lines.last().unwrap()["message"]).to_owned()
    };
    let powerless = bed.kubeconfig_of("default", "default");
    let message = last_words(&powerless);
    assert!(
        message.contains("no permission to") && message.contains("list pods, nodes, deployments.apps"),
        "{message}"
    );
    assert!(message.contains("manifests/rbac.yaml"), "{message}");
    assert!(last_words(bed.kubeconfig()).contains("Run `kubectl create namespace mine`"));

    bed.add_namespace("mine");
    let daemon = bed.launch(bed.kubeconfig(), &arguments);
    let advice = "the VerticalPodAutoscaler CRD is not installed; run `kubectl apply -f manifests/crds/`";
    daemon.wait_for_log(advice);
    wait_until("/readyz", Some((503, format!("{advice}\n"))), || daemon.get(daemon.http_port, "/readyz"));

    bed.kubectl(&["apply", "-f", "manifests/crds/"]);
    daemon.wait_until_ready();
    bed.wait_for_admission(&daemon);

    let odd = vpa("web", "Off")
        .with("spec.resourcePolicy.containerPolicies", json!([{"minAllowed": {"cpu": "1e1.5"}}]));
    let refusal = bed.api.post(&odd.collection(), &odd.0).unwrap_err();
    assert!(refusal.code == 422 && refusal.message.contains("minAllowed.cpu"), "{refusal:?}");

    // Moving into the cluster afterwards takes the registration over.
    drop(daemon);
    bed.install();
    let daemon = bed.start_daemon();
    wait_for("the webhook to use the Service", || {
        bed.api.get(MUTATING)["webhooks"][0]["clientConfig"].get("url").cloned().map_or(Ok(()), Err)
    });
    assert!(daemon.get(daemon.dashboard_port, "/").unwrap().1.contains("0 VPAs"));
}

#[test]
fn uninstalling_however_often_keeps_the_vpas_and_clean_up_takes_off_what_was_left() {
    let bed = Testbed::new();
    bed.configure("recommender: {interval: 1s, prometheus: {url: 'http://127.0.0.1:1'}}");
    let web = vpa("web", "Off");
    bed.create(&web);
    bed.create(&deployment("web", 1, "100m", "50Mi").using("5m", "60Mi"));
    let mut daemon = bed.start_daemon();
    bed.wait_for_condition("web", "RecommendationProvided", "True");
    bed.wait_for_condition("web", "FetchingHistory", "True");
    assert!(String::from_utf8(bed.try_plimsoll(&["clean-up"]).stderr).unwrap().contains("still running"));
    daemon.signal("INT");
    assert!(daemon.wait_for_exit().success());
    let conditions = || bed.vpa("web")["status"]["conditions"].to_string();
    assert!(
        !conditions().contains("FetchingHistory") && conditions().contains("LowConfidence"),
        "{}",
        conditions()
    );

    let left = "{metadata: {annotations: {plimsoll.dev/scale-down: 'leaving,cordoned'}}, spec: {unschedulable: true, \
                taints: [{key: theirs, effect: NoSchedule}, {key: ToBeDeletedByClusterAutoscaler, value: '1', effect: NoSchedule}]}}";
    let node = || bed.api.get("/api/v1/nodes/node-1")["spec"].to_string();
    bed.api.patch("/api/v1/nodes/node-1", yaml(left));
    for _ in 0..3 {
        let output = bed.try_kubectl(&["delete", "-k", "manifests", "--ignore-not-found"]);
        assert_eq!(
            String::from_utf8(output.stderr).unwrap().matches("this would delete every VPA").count(),
            2
        );
        wait_until("the namespace", false, || bed.api.try_get("/api/v1/namespaces/plimsoll").is_ok());
    }
    assert!(bed.api.try_get(MUTATING).is_err() && bed.samples_saved("web-app") > 0);

    assert!(
        bed.plimsoll(&["clean-up", "--dry-run"]).contains("Would remove") && node().contains("ToBeDeleted")
    );
    bed.plimsoll(&["clean-up"]);
    assert!(
        node().contains("theirs")
            && !node().contains("ToBeDeleted")
            && !node().contains(r#""unschedulable":true"#)
    );
    assert!(!conditions().contains("LowConfidence") && bed.target("web").is_object());
    assert_eq!(bed.plimsoll(&["clean-up"]), "There is nothing to clean up.\n");

    // The manual's way to remove them too, after another install.
    bed.install();
    let guard = ["-f", "manifests/keep-history.yaml"];
    bed.kubectl(
        &[&["patch"], &guard[..], &["--type=merge", "-p", r#"{"metadata": {"finalizers": null}}"#]].concat(),
    );
    bed.kubectl(&[&["delete", "--ignore-not-found"], &guard[..]].concat());
    let definition =
        "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/verticalpodautoscalers.autoscaling.k8s.io";
    wait_for("the deletion", || bed.api.try_delete(definition));
    wait_until("the VPA", false, || bed.api.try_get(&web.path()).is_ok());
}

#[test]
fn the_cli_finds_the_daemons_namespace_and_says_when_it_uses_the_defaults() {
    let bed = Testbed::empty();
    let stderr = || String::from_utf8(bed.try_plimsoll(&["plan"]).stderr).unwrap();
    assert!(stderr().contains("so the default settings are used"), "{}", stderr());

    let overlay = bed.scratch().join("overlay");
    fs::create_dir(&overlay).unwrap();
    std::os::unix::fs::symlink(concat!(env!("CARGO_MANIFEST_DIR"), "/manifests"), overlay.join("base"))
        .unwrap();
    fs::write(overlay.join("kustomization.yaml"), "{namespace: autoscaling, resources: [base]}").unwrap();
    bed.kubectl(&["apply", "-k", overlay.to_str().unwrap(), "--validate=false"]);
    assert!(bed.plimsoll(&["plan"]).contains("This uses the default settings."));
    bed.kubectl(&[
        "create",
        "configmap",
        "plimsoll-config",
        "--from-literal=config.yaml=updater: {minReplicas: 9}",
    ]);
    bed.api.patch(
        "/api/v1/namespaces/autoscaling/configmaps/plimsoll-config",
        json!({"data": {"config.yaml": "dryRun: true"}}),
    );
    assert!(bed.plimsoll(&["plan"]).contains("dryRun is on") && !stderr().contains("default settings"));

    let dump = bed.scratch().join("dump.json");
    fs::write(&dump, bed.kubectl(&["get", "-n=autoscaling", "-o=json", "configmaps,pods"])).unwrap();
    assert!(bed.plimsoll(&["plan", "-f", dump.to_str().unwrap()]).contains("dryRun is on"));
}

/// The image's last stage holds the binary and the C library, and the kubelet adds the ServiceAccount.
#[test]
#[ignore = "needs root, for chroot; .ci/run runs it where it can"]
fn it_runs_as_the_image_would_without_root_and_with_nothing_to_write_to() {
    let bed = Testbed::new();
    let (root, binary) = (bed.scratch().join("image"), env!("CARGO_BIN_EXE_plimsoll"));
    let put = |path: &str, content: &[u8]| {
        let path = root.join(path.trim_start_matches('/'));
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(&path, content)).unwrap();
        fs::set_permissions(path, fs::Permissions::from_mode(0o555)).unwrap();
    };
    put("plimsoll", &fs::read(binary).unwrap());
    let linked = String::from_utf8(Command::new("ldd").arg(binary).output().unwrap().stdout).unwrap();
    for library in linked.split_whitespace().filter(|word| word.starts_with('/')) {
        assert!(
            ["/libc.", "/libm.", "/libgcc_s.", "/ld-linux"].iter().any(|it| library.contains(it)),
            "{library}"
        );
        put(library, &fs::read(library).unwrap());
    }
    let ((url, authority), account) = (bed.server(), "var/run/secrets/kubernetes.io/serviceaccount");
    put(&format!("{account}/ca.crt"), authority.as_bytes());
    put(
        &format!("{account}/token"),
        bed.kubectl(&["-n", "plimsoll", "create", "token", "plimsoll"]).trim().as_bytes(),
    );
    put(&format!("{account}/namespace"), b"plimsoll");

    bed.configure("updater: {interval: 1s, timeZone: Europe/Berlin}");
    let mut command = Command::new("/usr/sbin/chroot");
    command
        .env_clear()
        .env("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        .env("KUBERNETES_SERVICE_PORT", url.rsplit(':').next().unwrap());
    command.arg("--userspec=65532:65532").arg(&root).args(["/plimsoll", "run"]);
    let daemon = bed.launch_as(command, &[]);
    bed.connect(&daemon);
    assert!(
        fs::read_to_string(format!("/proc/{}/status", daemon.child.id())).unwrap().contains("Uid:\t65532")
    );
    bed.create(&deployment("web", 1, "100m", "50Mi").using("500m", "60Mi"));
    bed.create(&vpa("web", "InPlace"));
    bed.wait_for_event("InPlaceResizedByVPA", "100m -> 587m");
}
