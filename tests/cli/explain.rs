use super::*;

#[test]
fn the_manual_shows_what_explain_prints_however_its_subject_is_spelt() {
    for subject in ["deployment/hamster", "pod/whale"] {
        let Outcome { code, stdout, .. } = plimsoll(&["explain", subject, "-f", EXAMPLE]);
        assert!(
            code == 0 && read("docs/explain.md").contains(&stdout),
            "docs/explain.md should show:\n{stdout}"
        );
    }
    let usual = plimsoll(&["explain", "-f", EXAMPLE, "deployment/hamster"]).stdout;
    for words in [&["deploy", "hamster"][..], &["deployments.apps/hamster"], &["Deployment/default/hamster"]]
    {
        assert_eq!(plimsoll(&[&["explain", "-f", EXAMPLE], words].concat()).stdout, usual);
    }
    assert!(plimsoll(&["explain", "-f", EXAMPLE, "no/node-1"]).stdout.contains("runs 2 pods"));
    for (words, cause) in [
        (&["hamster"][..], "should read KIND/NAME"),
        (&["service/hamster"], "the kind \"service\" is unknown"),
        (&["vpa/hamster", "-n", "shop"], "there is one in namespace default"),
    ] {
        let outcome = plimsoll(&[&["explain", "-f", EXAMPLE], words].concat());
        assert!(outcome.code == 2 && outcome.stderr.contains(cause), "{}", outcome.stderr);
    }
}

#[test]
fn a_pending_pod_is_told_every_obstacle_of_every_group() {
    let gpus = r#"
apiVersion: cluster.x-k8s.io/v1beta1
kind: MachineDeployment
metadata:
  name: gpus
  annotations:
    cluster.x-k8s.io/cluster-api-autoscaler-node-group-max-size: "1"
    capacity.cluster-autoscaler.kubernetes.io/cpu: "2"
    capacity.cluster-autoscaler.kubernetes.io/memory: 4Gi
    capacity.cluster-autoscaler.kubernetes.io/taints: gpu=yes:NoSchedule
spec: {replicas: 1}"#;
    let obstacles = |pod| {
        let story: Value = serde_json::from_str(
            &with_file(&["explain", pod, "-o", "json", "-f", EXAMPLE, "-f"], gpus).stdout,
        )
        .unwrap();
        let groups = story["pendingPod"]["groups"].as_array().unwrap().iter();
        groups.map(|it| it["obstacles"].as_array().unwrap().len()).collect::<Vec<_>>()
    };
    // The taint, CPU, memory and the maximum; for the whale, the CPU would do.
    assert_eq!([obstacles("pod/elephant-a"), obstacles("pod/whale")], [[4, 0], [3, 1]]);
}

#[test]
fn under_kubectls_names_it_is_a_plugin_with_completion() {
    let folder = tempfile::tempdir().unwrap();
    let [plugin, completer] = ["kubectl-plimsoll", "kubectl_complete-plimsoll"].map(|name| {
        std::os::unix::fs::symlink(env!("CARGO_BIN_EXE_plimsoll"), folder.path().join(name)).unwrap();
        folder.path().join(name)
    });
    assert!(run(&plugin, &[], &["explain", "--help"]).stdout.contains("Usage: kubectl plimsoll explain"));
    assert_eq!(run(&completer, &[], &["expl"]).stdout, "explain\n:4\n");
    assert_eq!(run(&completer, &[], &["plan", "-o", "j"]).stdout, "json\n:4\n");
    assert!(plimsoll(&["completions", "bash"]).stdout.contains("--all-workloads"));
}

/// A Guaranteed pod that was written with 8Gi, and that the daemon has shrunk on proof.
fn shrunk_guaranteed_pod(vpa_annotations: Value) -> Value {
    let (now, size) = (jiff::Timestamp::now(), |memory| {
        let size = json!({"cpu": "1", "memory": memory});
        json!([{"name": "app", "resources": {"requests": size, "limits": size}}])
    });
    let mut annotations = vpa_annotations;
    annotations["plimsoll.dev/limit-evidence"] = json!([{
        "container": "app",
        "peak": {"at": now, "leastLimit": 1_i64 << 30},
        "lowest": {"at": now, "limits": {"cpu": null, "memory": 1_i64 << 30}},
    }])
    .to_string()
    .into();
    let labels = json!({"app": "db"});
    let objects = json!({"apiVersion": "v1", "kind": "List", "items": [
        {"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": "db", "uid": "1"},
         "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": {"containers": size("8Gi")}}}},
        {"apiVersion": "v1", "kind": "Pod",
         "metadata": {"name": "db-0", "labels": labels,
                      "annotations": {"plimsoll.dev/original-resources": json!({"app": size("8Gi")[0]["resources"]}).to_string()},
                      "ownerReferences": [{"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "db", "uid": "1", "controller": true}]},
         "spec": {"nodeName": "node-1", "containers": size("2Gi")},
         "status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}},
        {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "node-1"},
         "status": {"allocatable": {"cpu": "8", "memory": "32Gi", "pods": "110"}, "conditions": [{"type": "Ready", "status": "True"}]}},
        {"apiVersion": "metrics.k8s.io/v1beta1", "kind": "PodMetrics", "metadata": {"name": "db-0"}, "timestamp": now, "window": "30s",
         "containers": [{"name": "app", "usage": {"cpu": "800m", "memory": "800Mi"}}]},
        {"apiVersion": "autoscaling.k8s.io/v1", "kind": "VerticalPodAutoscaler", "metadata": {"name": "db", "annotations": annotations},
         "spec": {"targetRef": {"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "db"}, "updatePolicy": {"updateMode": "InPlaceOrRecreate"}},
         "status": {"recommendation": {"containerRecommendations": [{"containerName": "app", "target": {"cpu": "1", "memory": "2Gi"}}]}}},
    ]});
    let outcome = with_file(&["explain", "statefulset/db", "-o", "json", "-f"], &objects.to_string());
    assert_eq!(outcome.code, 0, "{}", outcome.stderr);
    serde_json::from_str::<Value>(&outcome.stdout).unwrap()["workload"]["pods"][0].take()
}

#[test]
fn the_latest_sample_does_not_take_back_the_proof_on_which_a_guaranteed_pod_shrank() {
    let pod = shrunk_guaranteed_pod(json!({}));
    assert_eq!([&pod["action"], &pod["reason"]], ["keep", "RightSize"], "{pod}");
}

#[test]
fn a_pause_shows_even_if_no_change_is_due() {
    let pod = shrunk_guaranteed_pod(json!({"plimsoll.dev/paused": "true"}));
    assert_eq!(pod["next"], "It is also paused: the VPA db has the annotation plimsoll.dev/paused.");
}

#[test]
fn a_node_that_has_been_removed_still_has_its_changes() {
    let change = json!({"at": "2027-01-01T12:00:00Z", "action": "ScaleDown", "kind": "Node", "name": "node-9", "change": "",
        "reason": "Empty", "message": "it runs no pod", "outcome": "Done"});
    let history = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"namespace": "plimsoll", "name": "plimsoll-history"},
        "data": {"changes.jsonl": change.to_string()}});
    let explain = |node| with_file(&["explain", node, "-f", EXAMPLE, "-f"], &history.to_string());
    let Outcome { stdout, stderr, .. } = explain("node/node-9");
    assert!(stdout.contains("no longer exists") && stdout.contains("it runs no pod"), "{stdout}{stderr}");
    assert!(explain("node/node-8").stderr.contains("there is no node node-8"));
}
