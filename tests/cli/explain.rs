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
