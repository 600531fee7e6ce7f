//! What plimsoll's token, and whoever edits its settings, cannot do.

use std::fs;

use serde_json::{Value, json};

use crate::testbed::{
    Api, Testbed,
    objects::{deployment, vpa, yaml},
    text, wait_until,
};

#[test]
fn its_token_changes_only_its_own_fields_of_pods_nodes_and_webhooks() {
    let bed = Testbed::new();
    let token = Api::new(&bed.kubeconfig_of("plimsoll", "plimsoll"), &bed.api.runtime);
    bed.create(&deployment("web", 1, "100m", "50Mi").using("1m", "1Mi"));
    let pod = bed.wait_until_ready("web", 1).remove(0);
    let pod_path = format!("/api/v1/namespaces/default/pods/{}", text(&pod["metadata"]["name"]));
    let (node, webhooks) = (
        "/api/v1/nodes/node-1",
        "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/plimsoll",
    );
    bed.api.patch(node, yaml("spec: {taints: [{key: dedicated, effect: PreferNoSchedule}]}"));
    let edited = |mut list: Value, pointer: &str, value: Value| {
        *list.pointer_mut(pointer).unwrap() = value;
        list
    };
    let image = json!({"spec": {"containers": edited(pod["spec"]["containers"].clone(), "/0/image", "other".into())}});
    let webhook = |pointer, value| json!({"webhooks": edited(bed.api.get(webhooks)["webhooks"].take(), pointer, value)});
    let refusal = |path: &str, patch: &Value| {
        token.try_patch(&format!("{path}?dryRun=All"), patch.clone()).err().map(|refusal| refusal.message)
    };
    let released = |mut metadata: Value| {
        metadata["annotations"]["plimsoll.dev/released-from"] =
            pod["metadata"]["ownerReferences"][0]["name"].clone();
        json!({"metadata": metadata})
    };
    for (path, patch, words) in [
        (&*pod_path, image.clone(), "only by a resize"),
        (&pod_path, yaml("metadata: {labels: {app: other}}"), "may not change labels"),
        (&pod_path, yaml("metadata: {labels: {pod-template-hash: null}}"), "may not change labels"),
        (&pod_path, released(json!({"labels": {"pod-template-hash": "other"}})), "may not change labels"),
        (&pod_path, released(json!({"labels": {"app": null}})), "may not change labels"),
        (&pod_path, released(json!({"ownerReferences": []})), "may not change labels"),
        (&pod_path, yaml("metadata: {finalizers: [example.com/keep]}"), "may not change labels"),
        (&pod_path, yaml("metadata: {annotations: {example.com/role: admin}}"), "only its own annotations"),
        (&pod_path, yaml("metadata: {annotations: {sandbox/cpu: null}}"), "only its own annotations"),
        (node, yaml("metadata: {labels: {trusted: 'true'}}"), "may not change labels"),
        (node, yaml("spec: {taints: []}"), "scale-down's two taints"),
        (
            node,
            yaml(
                "spec: {taints: [{key: dedicated, effect: PreferNoSchedule}, {key: ToBeDeletedByClusterAutoscaler, effect: NoExecute}]}",
            ),
            "scale-down's two taints",
        ),
        (webhooks, webhook("/0/clientConfig", json!({"url": "https://127.0.0.2:1/mutate"})), "elsewhere"),
        (webhooks, webhook("/0/clientConfig/service/namespace", "default".into()), "elsewhere"),
        (webhooks, webhook("/0/rules/0/resources/0", "secrets".into()), "which requests"),
        (webhooks, webhook("/0/reinvocationPolicy", "Never".into()), "which requests"),
        (webhooks, yaml("webhooks: []"), "remove no webhook"),
        (webhooks, yaml("metadata: {annotations: {cert-manager.io/inject-ca-from: a/b}}"), "annotations"),
    ] {
        wait_until(&format!("the refusal of {patch}"), true, || {
            refusal(path, &patch).is_some_and(|it| it.contains(words))
        });
    }
    let resized = token.try_patch(&format!("{pod_path}/resize"), image);
    assert!(resized.is_err() || bed.api.get(&pod_path)["spec"]["containers"][0]["image"] == "app");

    for (path, patch) in [
        (&*pod_path, released(json!({"labels": {"pod-template-hash": null}}))),
        (&*pod_path, yaml("metadata: {annotations: {plimsoll.dev/caps: a, vpaInPlaceUpdated: 'true'}}")),
        (
            node,
            yaml(
                "spec: {unschedulable: true, taints: [{key: dedicated, effect: PreferNoSchedule}, {key: ToBeDeletedByClusterAutoscaler, effect: NoSchedule}]}",
            ),
        ),
        (webhooks, webhook("/0/clientConfig", json!({"url": "https://127.0.0.1:1/mutate"}))),
        (webhooks, webhook("/0/clientConfig", json!({"url": "https://[::1]:1/mutate"}))),
    ] {
        assert_eq!(refusal(path, &patch), None, "{patch}");
    }
    for policy in bed.api.list("/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies") {
        assert!(policy["status"]["typeChecking"]["expressionWarnings"].is_null(), "{}", policy["status"]);
    }
}

#[test]
fn the_settings_cannot_name_a_credential_outside_the_folder_or_do_without_tls() {
    let bed = Testbed::new();
    let prometheus = bed.start_prometheus(&[]);
    prometheus.admit(&[]);
    let folder = bed.scratch().join("credentials");
    fs::create_dir(&folder).and_then(|()| fs::write(folder.join("token"), "s3cret")).unwrap();
    let configure = |token: &str| {
        let source = json!({"url": prometheus.url, "insecureSkipVerify": true, "bearerTokenFile": token});
        let nodes = json!({
            "clusterApi": {"enabled": true, "kubeconfig": bed.kubeconfig()},
            "externalGrpc": {"enabled": true, "address": "127.0.0.1.invalid:1"},
        });
        bed.configure(
            &json!({"recommender": {"interval": "1s", "prometheus": source}, "nodes": nodes}).to_string(),
        );
    };
    configure("../prometheus-ca.pem");
    bed.create(&deployment("web", 1, "100m", "50Mi").using("1m", "1Mi"));
    bed.create(&vpa("web", "Off"));
    let daemon = bed
        .launch(&bed.kubeconfig_of("plimsoll", "plimsoll"), &["--credentials-dir", folder.to_str().unwrap()]);
    let refusal = "credentials are read from no other folder";
    wait_until("the refusal", true, || {
        bed.wait_for_condition("web", "FetchingHistory", "True").contains(refusal)
    });
    assert!(daemon.wait_for_log("nodes.clusterApi.kubeconfig").contains(refusal));
    daemon.wait_for_log("an address that is not on loopback needs TLS");

    configure("token");
    wait_until("the load", 1.0, || daemon.metric("plimsoll_history_loads_total{result=\"loaded\"}"));
}
