//! Installing, starting and stopping.

use serde_json::{Value, json};

use crate::testbed::{Testbed, objects::vpa, text, wait_for, wait_until};

const MUTATING: &str = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/plimsoll";
const SECRET: &str = "/api/v1/namespaces/plimsoll/secrets/plimsoll-webhook-tls";

#[test]
fn one_apply_installs_everything_and_a_second_resets_nothing() {
    let bed = Testbed::empty();
    bed.add_node("node-1", "1", "1Gi");
    bed.kubectl(&["apply", "-k", "manifests"]);
    // The namespace enforces the restricted Pod Security level, so the pod has passed that too.
    bed.kubectl(&["-n", "plimsoll", "rollout", "status", "deployment/plimsoll", "--timeout=90s"]);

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

    for forbidden in
        ["create pods", "delete pods", "patch deployments", "list secrets", "get secret/other", "patch nodes"]
    {
        let review =
            format!("auth can-i {forbidden} -n plimsoll --as system:serviceaccount:plimsoll:plimsoll");
        let mut kubectl = std::process::Command::new(bed.kubectl_path());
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
    let webhook = &bed.api.get(MUTATING)["webhooks"][0];
    assert_eq!(webhook["namespaceSelector"]["matchExpressions"][0]["values"], json!(["mine"]));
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
