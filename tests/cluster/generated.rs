//! The VPAs that labels and rules ask for.

use serde_json::{Value, json};

use crate::testbed::{
    Api, Testbed, items,
    objects::{deployment, object, vpa, yaml},
    text, wait_for, wait_until,
};

const SETTINGS: &str = "recommender: {interval: 1s, minHistory: 5s, checkpointInterval: 2s}\n\
                        updater: {interval: 1s, minPodAge: 0s, canaryPeriod: 1s}";
const VPAS: &str = "/apis/autoscaling.k8s.io/v1/namespaces/default/verticalpodautoscalers";

fn label(bed: &Testbed, path: &str, mode: Option<&str>) {
    bed.api.patch(path, json!({"metadata": {"labels": {"plimsoll.dev/mode": mode}}}));
}

fn wait_for_vpas(bed: &Testbed, expected: &[&str]) {
    let describe = |vpa: &Value| {
        format!("{} {}", text(&vpa["metadata"]["name"]), text(&vpa["spec"]["updatePolicy"]["updateMode"]))
    };
    wait_until("the VPAs", expected.join(", "), || {
        bed.api.list(VPAS).iter().map(describe).collect::<Vec<_>>().join(", ")
    });
}

fn requests(bed: &Testbed, app: &str) -> Vec<Value> {
    bed.pods(app).iter().map(|pod| pod["spec"]["containers"][0]["resources"]["requests"].clone()).collect()
}

#[test]
fn one_label_sizes_a_namespace_and_the_history_follows_the_workload_from_vpa_to_vpa() {
    let bed = Testbed::new();
    bed.configure(SETTINGS);
    let web = deployment("web", 2, "2", "250Mi").using("500m", "100Mi");
    let web = web.with("metadata.labels", yaml("{app.kubernetes.io/instance: shop}"));
    let exporter = deployment("exporter", 1, "10m", "180Mi").using("1m", "20Mi").with("kind", "DaemonSet");
    let namesake =
        deployment("db", 1, "100m", "250Mi").with("kind", "StatefulSet").with("metadata.name", "web");
    [&web, &exporter, &namesake].into_iter().for_each(|workload| drop(bed.create(workload)));
    let daemon = bed.start_daemon();
    label(&bed, &namesake.path(), Some("none"));
    bed.wait_for_event("InvalidMode", "the workload's label plimsoll.dev/mode is \"none\"");
    label(&bed, "/api/v1/namespaces/default", Some("InPlace"));
    let others = ["plimsoll-daemonset-exporter InPlace", "plimsoll-statefulset-web Off"];
    let all = [others[0], "plimsoll-deployment-web InPlace", others[1]];
    wait_for_vpas(&bed, &all);
    wait_until("smaller pods", vec![json!({"cpu": "587m", "memory": "250Mi"}); 2], || requests(&bed, "web"));
    wait_until("the exporter's memory", json!("180Mi"), || {
        bed.target("plimsoll-daemonset-exporter")["memory"].take()
    });
    let generated = bed.vpa("plimsoll-deployment-web");
    assert_eq!(generated["metadata"]["labels"], json!({"app.kubernetes.io/managed-by": "plimsoll"}));

    let edit = r#"--patch={"spec": {"updatePolicy": {"updateMode": "Off"}}}"#;
    let outcome =
        bed.try_kubectl(&["patch", "vpa/plimsoll-deployment-web", "--type=merge", "--dry-run=server", edit]);
    let warning = String::from_utf8(outcome.stderr).unwrap();
    assert!(warning.contains("plimsoll reverts this edit"), "{warning}");

    let (checkpoint, saved) =
        ("plimsoll-deployment-web-app", || bed.samples_saved("plimsoll-deployment-web-app"));
    wait_for("a checkpoint", || (saved() >= 10).then_some(()).ok_or(saved()));
    let first_sample = |name: &str| {
        let path = object("autoscaling.k8s.io/v1", "VerticalPodAutoscalerCheckpoint", name).path();
        bed.api.try_get(&path).unwrap_or_default()["status"]["firstSampleStart"].take()
    };
    let written = vpa("web", "Off").with("metadata.name", "goldilocks-web");
    bed.create(&written);
    wait_for_vpas(&bed, &["goldilocks-web Off", others[0], others[1]]);
    wait_until("the history to carry over", first_sample(checkpoint), || first_sample("goldilocks-web-app"));
    assert!(
        bed.plimsoll(&["plan", "-o", "json"])
            .contains("the namespace's label plimsoll.dev/mode asks for InPlace")
    );
    let before = saved();
    let longer = wait_for("more history", || {
        let samples = bed.samples_saved("goldilocks-web-app");
        (samples > before + 20).then_some(samples).ok_or(samples)
    });
    bed.api.delete(&written.path());
    wait_for_vpas(&bed, &all);
    let next = wait_for("the next checkpoint", || Some(saved()).filter(|it| *it > before + 10).ok_or(()));
    assert!(next >= longer, "{next} of {longer} samples came back");

    bed.configure(&format!(
        "{SETTINGS}\nrules: [{{workloads: [w*], kinds: [Deployment], minAllowed: {{cpu: 1}}}}]"
    ));
    wait_until("the rule's bound", vec![json!({"cpu": "1", "memory": "250Mi"}); 2], || requests(&bed, "web"));
    label(&bed, "/api/v1/namespaces/default", None);
    wait_for_vpas(&bed, &[others[1]]);
    daemon.wait_for_passes("recommender", 2);
    assert!(saved() >= longer);
    let explanation = yaml(&bed.plimsoll(&["explain", "deployment/web", "-o", "json"]));
    assert!(
        explanation["containers"][0]["history"]["samples"].as_u64() >= Some(longer as u64),
        "{explanation}"
    );
    assert_eq!(daemon.metric("plimsoll_generated_vpa_writes_total{result=\"written\"}"), 8.0);
}

#[test]
fn a_policy_for_no_container_and_a_recommender_that_nobody_runs_are_reported() {
    let bed = Testbed::new();
    bed.configure(SETTINGS);
    ["web", "api"].into_iter().for_each(|name| drop(bed.create(&deployment(name, 1, "100m", "50Mi"))));
    bed.create(
        &vpa("web", "Off").with("spec.resourcePolicy.containerPolicies", yaml("[{containerName: ap}]")),
    );
    bed.create(&vpa("api", "Off").with("spec.recommenders", yaml("[{name: gone}]")));
    let _daemon = bed.start_daemon();
    let messages = [
        bed.wait_for_condition("web", "UnmatchedPolicy", "True"),
        bed.wait_for_event("RecommenderMissing", "the recommender gone has written no status"),
    ];
    assert!(items(&bed.vpa("api")["status"]["conditions"]).is_empty());
    let plan = bed.plimsoll(&["plan", "-o", "json"]);
    for (name, message) in ["vpa/web", "vpa/api"].into_iter().zip(messages) {
        assert_eq!(plan.matches(&message).count(), 1, "{plan}");
        assert!(bed.plimsoll(&["explain", name, "-o", "json"]).contains(&message));
    }
}

#[test]
fn its_token_creates_edits_and_deletes_no_vpa_but_a_generated_one() {
    let bed = Testbed::new();
    let token = Api::new(&bed.kubeconfig_of("plimsoll", "plimsoll"), &bed.api.runtime);
    let written = vpa("web", "Off").with("metadata.name", "plimsoll-deployment-web");
    bed.create(&written);
    let is_refused = |outcome: Result<Value, crate::testbed::Refusal>| {
        outcome.is_err_and(|refusal| refusal.message.contains("only the VPAs that it generates"))
    };
    wait_until("the policy", true, || {
        is_refused(token.post(&format!("{VPAS}?dryRun=All"), &vpa("api", "Off").0))
    });
    assert!(is_refused(
        token.try_patch(&written.path(), yaml("spec: {updatePolicy: {updateMode: Recreate}}"))
    ));
    assert!(is_refused(
        token.try_patch(&written.path(), yaml("metadata: {annotations: {plimsoll.dev/generated-from: a}}"))
    ));
    assert!(is_refused(token.try_delete(&written.path())));
    assert!(
        token
            .try_patch(&written.path(), yaml("metadata: {annotations: {plimsoll.dev/limit-evidence: '[]'}}"))
            .is_ok()
    );
}
