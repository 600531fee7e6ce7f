//! A kustomize overlay in a shared namespace, applied on the server as Flux and Argo CD apply it.

use super::*;

const OVERLAY: &str = r#"
namespace: monitoring
resources: [base]
configMapGenerator:
  - name: plimsoll-config
    namespace: plimsoll
    behavior: merge
    options: {disableNameSuffixHash: true}
    literals: ["config.yaml={recommender: {interval: 1s}, updater: {interval: 1s}}"]
"#;

fn shared_namespace() -> (Testbed, String) {
    let bed = Testbed::empty();
    bed.add_node("node-1", "8", "32Gi");
    bed.add_namespace("monitoring");
    let overlay = overlay(bed.scratch(), OVERLAY);
    bed.kubectl(&["apply", "--server-side", "--field-manager=gitops", "-k", &overlay]);
    (bed, overlay)
}

#[test]
fn the_daemon_and_a_gitops_controller_share_no_field() {
    let (bed, overlay) = shared_namespace();
    let daemon = bed.start_daemon_in("monitoring");
    // Usage close to the memory limit makes the daemon annotate the VPA.
    let resources = json!({"requests": {"cpu": "100m", "memory": "50Mi"}, "limits": {"memory": "62Mi"}});
    let web = deployment("web", 1, "100m", "50Mi").using("500m", "60Mi").with(
        "spec.template.spec.containers",
        [json!({"name": "app", "image": "app", "resources": resources})],
    );
    let app = json!({"apiVersion": "v1", "kind": "List", "items": [web.0, vpa("web", "InPlace").0]});
    let file = bed.scratch().join("app.json");
    fs::write(&file, app.to_string()).unwrap();
    let sources = [["-k", &overlay], ["-f", file.to_str().unwrap()]];
    // Without --force-conflicts, an apply fails if another manager has changed one of its fields.
    let kubectl = |verb: &str, source: &[&str]| {
        bed.kubectl(&[&[verb, "--server-side", "--field-manager=gitops"], source].concat())
    };
    kubectl("apply", &sources[1]);
    bed.wait_for_event("InPlaceResizedByVPA", "100m -> 587m");
    wait_until("the VPA's annotation", true, || {
        bed.vpa("web")["metadata"]["annotations"].to_string().contains("limit-evidence")
    });

    let webhooks =
        || bed.kubectl(&["get", "-o=json", "mutatingwebhookconfigurations,validatingwebhookconfigurations"]);
    let before = webhooks();
    for source in &sources {
        assert_eq!(kubectl("diff", source), "");
        kubectl("apply", source);
    }
    assert!(before.contains("caBundle") && webhooks() == before, "{}", webhooks());
    assert!(bed.vpa("web")["metadata"]["annotations"].to_string().contains("limit-evidence"));
    assert_eq!(daemon.metric("plimsoll_settings_valid"), 1.0);
}

#[test]
fn a_gitops_controller_takes_over_a_plain_install_without_a_conflict() {
    let bed = Testbed::empty();
    bed.kubectl(&["apply", "-k", "manifests"]);
    bed.kubectl(&["apply", "--server-side", "--field-manager=gitops", "-k", "manifests"]);
    let webhooks = bed.api.get("/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations");
    assert!(webhooks.to_string().contains(r#""manager":"gitops""#), "{webhooks}");
}

#[test]
fn a_shared_namespace_gets_no_label_and_outlasts_an_uninstall_and_the_daemons_pods_skip_the_webhook() {
    let (bed, overlay) = shared_namespace();
    let namespace = || bed.api.get("/api/v1/namespaces/monitoring")["metadata"].take();
    assert_eq!(namespace()["labels"], json!({"kubernetes.io/metadata.name": "monitoring"}));

    let daemon = bed.start_daemon_in("monitoring");
    let admissions = || daemon.metric("plimsoll_admission_duration_seconds_count{route=\"mutate\"}");
    let mut pod =
        bed.api.get("/apis/apps/v1/namespaces/monitoring/deployments/plimsoll")["spec"]["template"].take();
    pod["metadata"]["name"] = "probe".into();
    let (before, admit) = (admissions(), |pod: &Value| {
        bed.api.post("/api/v1/namespaces/monitoring/pods?dryRun=All", pod).unwrap()
    });
    (0..50).for_each(|_| drop(admit(&pod)));
    // The leader's own probes count too.
    assert!(admissions() < before + 50.0);
    pod["metadata"]["labels"] = json!({});
    (0..50).for_each(|_| drop(admit(&pod)));
    assert!(admissions() >= before + 50.0);

    let mut kubectl = Command::new(bed.kubectl_path());
    kubectl.env("KUBECONFIG", bed.kubeconfig()).env("KUBECACHEDIR", bed.scratch());
    let refusals = run(kubectl.args(["delete", "--wait=false", "-k", &overlay])).unwrap_err();
    assert!(
        refusals.contains("may hold more than plimsoll") && namespace()["deletionTimestamp"].is_null(),
        "{refusals}"
    );
    bed.kubectl(&["annotate", "namespace", "monitoring", "plimsoll.dev/keep-if-renamed-"]);
    wait_for("the deletion", || bed.api.try_delete("/api/v1/namespaces/monitoring"));
}

#[test]
fn with_the_component_existing_namespace_no_namespace_is_applied() {
    let folder = tempfile::tempdir().unwrap();
    let overlay =
        overlay(folder.path(), &format!("{OVERLAY}components: [base/components/existing-namespace]"));
    let objects =
        run(Command::new(programs::locate().join("kubectl")).args(["kustomize", &overlay])).unwrap();
    assert!(objects.contains("namespace: monitoring") && !objects.contains("\nkind: Namespace"), "{objects}");
}

#[test]
fn once_an_export_is_applied_the_plan_changes_nothing_and_the_next_export_is_the_same() {
    for format in ["patches", "vpas"] {
        let bed = Testbed::new();
        bed.configure(
            "recommender: {interval: 1s, minHistory: 0s}\nupdater: {interval: 1s, canaryPeriod: 0s, minPodAge: 0s}",
        );
        let _daemon = bed.start_daemon();
        let web = deployment("web", 2, "2", "4Gi")
            .using("500m", "1200Mi")
            .with("metadata.labels", json!({"plimsoll.dev/mode": "Off"}));
        bed.create(&web);
        let export = || String::from_utf8(bed.try_plimsoll(&["export", "-o", format]).stdout).unwrap();
        let sizes = wait_for("a size", || Some(export()).filter(|it| it.contains("600m")).ok_or(()));

        let files = [
            ("web.json", web.0.to_string()),
            ("sizes.yaml", sizes.clone()),
            (
                "kustomization.yaml",
                match format {
                    "patches" => "{resources: [web.json], patches: [{path: sizes.yaml}]}".into(),
                    _ => "resources: [sizes.yaml]".into(),
                },
            ),
        ];
        let folder = bed.scratch().join("git");
        fs::create_dir(&folder).unwrap();
        files.iter().for_each(|(name, text)| fs::write(folder.join(name), text).unwrap());
        bed.kubectl(&["apply", "-k", folder.to_str().unwrap()]);
        let requests = |pod: &Value| pod["spec"]["containers"][0]["resources"]["requests"].clone();
        let expected = vec![json!({"cpu": "600m", "memory": "1408Mi"}); 2];
        wait_until("the exported size", expected, || {
            bed.pods("web").iter().map(requests).collect::<Vec<_>>()
        });

        let plan = wait_for("the end of the resizes", || {
            Some(bed.plimsoll(&["plan", "-o", "json"])).filter(|it| !it.contains("Resizing")).ok_or(())
        });
        let plan = yaml(&plan);
        for workload in plan["workloads"].as_array().unwrap() {
            assert!(
                workload["sizes"].as_array().unwrap().iter().all(|it| it["current"] == it["proposed"]),
                "{workload}"
            );
        }
        assert_eq!((export(), &plan["totals"]["cpuMillicores"]["proposed"]), (sizes, &json!(1200)));
    }
}
