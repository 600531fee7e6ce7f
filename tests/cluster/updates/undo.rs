//! The steps of `docs/incident.md`.

use std::time::Duration;

use super::*;

const NO_CANARY: &str =
    "recommender: {interval: 1s}\nupdater: {interval: 1s, canaryPeriod: 0s, maxDisruptions: 0}\n";

#[test]
fn a_restore_after_scale_down_gets_its_nodes_first_and_every_pod_ends_at_its_written_size() {
    let bed = Testbed::empty();
    bed.install();
    bed.install_cluster_api(Duration::from_secs(1));
    let group = machine_deployment("workers", 10, "4", "16Gi");
    bed.create(&group);
    let scale_down = "{enabled: true, unneededTime: 1s, delayAfterAdd: 0s, delayAfterTaint: 1s}";
    let settings = format!(
        "{NO_CANARY}nodes: {{interval: 1s, clusterApi: {{enabled: true}}, scaleDown: {scale_down}}}\n"
    );
    bed.configure(&settings);
    let daemon = bed.start_daemon();
    let apps = [("web", "InPlaceOrRecreate"), ("db", "Recreate")];
    for (app, mode) in apps {
        run(&bed, &deployment(app, 2, "3", "1Gi"), vpa(app, mode), "{cpu: 200m}");
    }
    let nodes = || bed.api.list("/api/v1/nodes").len();
    wait_until("the nodes", 1, nodes);
    apps.into_iter().for_each(|(app, _)| drop(wait_for_cpu(&bed, app, &["200m"; 2])));
    let before = apps.map(|(app, _)| bed.kubelets.history(app).len());

    bed.configure(&format!("{settings}sizing: {{restore: true}}"));
    apps.into_iter().for_each(|(app, _)| drop(wait_for_cpu(&bed, app, &["3"; 2])));
    daemon.wait_for_passes("scale-down", 3);
    assert_eq!(nodes(), 4);
    for ((app, _), before) in apps.into_iter().zip(before) {
        assert!(
            bed.kubelets.history(app)[before..].iter().all(|it| it.state != PodState::Unschedulable),
            "{app} was stranded"
        );
        assert!(bed.kubelets.fewest_ready(app, 2) >= Some(1));
    }
    wait_for("the history", || {
        let page = daemon.get(daemon.dashboard_port, "/actions").unwrap().1;
        ["scale-up", "scale-down", "is being removed", "is restored to its written size"]
            .iter()
            .all(|it| page.contains(it))
            .then_some(())
            .ok_or(page)
    });
}

#[test]
fn one_workload_a_namespace_and_the_cluster_can_each_be_paused_and_restored() {
    let (daemon, bed) = start(NO_CANARY);
    let annotate =
        |object: &str, annotation: &str| drop(bed.kubectl(&["annotate", "--overwrite", object, annotation]));
    for app in ["web", "other"] {
        run(&bed, &deployment(app, 2, "1", "50Mi"), vpa(app, "InPlace"), "{cpu: 200m}");
        wait_for_cpu(&bed, app, &["200m"; 2]);
    }
    annotate("namespace/default", "plimsoll.dev/paused=true");
    daemon.wait_for_passes("updater", 1);
    bed.retarget(&vpa("web", "InPlace"), "app: {cpu: 300m}");
    bed.wait_for_event("NotResized", "the namespace default has the annotation plimsoll.dev/paused");
    bed.configure("recommender: {interval: 1s}\nupdater: {interval: 1s, paused: true}");
    bed.wait_for_event("NotResized", "the setting updater.paused is true");
    annotate("namespace/default", "plimsoll.dev/paused-");
    daemon.wait_for_passes("updater", 2);
    wait_for_cpu(&bed, "web", &["200m"; 2]);
    bed.configure(NO_CANARY);
    wait_for_cpu(&bed, "web", &["300m"; 2]);

    annotate("deployment/web", "plimsoll.dev/restore=true");
    wait_for_cpu(&bed, "web", &["1"; 2]);
    bed.api.patch(&small("web", 3).path(), json!({"spec": {"replicas": 3}}));
    wait_for_cpu(&bed, "web", &["1"; 3]);
    wait_for_cpu(&bed, "other", &["200m"; 2]);

    // A pod is restored even if its VPA has been deleted.
    bed.api.delete(&vpa("other", "InPlace").path());
    annotate("namespace/default", "plimsoll.dev/restore=true");
    wait_for_cpu(&bed, "other", &["1"; 2]);
    assert_eq!(evictions(&bed, "web") + evictions(&bed, "other"), 0);

    annotate("namespace/default", "plimsoll.dev/restore-");
    annotate("deployment/web", "plimsoll.dev/restore-");
    wait_for_cpu(&bed, "web", &["300m"; 3]);
}

#[test]
fn a_size_that_is_raised_in_the_template_is_kept_from_the_first_pod_on() {
    let (daemon, bed) = start(NO_CANARY);
    let set = deployment("db", 2, "1", "50Mi").with("kind", "StatefulSet");
    run(&bed, &set, vpa("db", "InPlace").with("spec.targetRef.kind", "StatefulSet"), "{cpu: 200m}");
    run(&bed, &deployment("web", 2, "1", "50Mi"), vpa("web", "InPlace"), "{cpu: 200m}");
    for (app, workload) in [("web", "deployment/web"), ("db", "statefulset/db")] {
        wait_for_cpu(&bed, app, &["200m"; 2]);
        let before = bed.kubelets.history(app).len();
        bed.kubectl(&["set", "resources", workload, "--requests=cpu=1500m"]);
        wait_for_cpu(&bed, app, &["1500m"; 2]);
        let created = bed
            .kubelets
            .history(app)
            .split_off(before)
            .into_iter()
            .filter(|it| it.state == PodState::Unscheduled);
        let requests: Vec<_> = created
            .map(|it| it.pod["spec"]["containers"][0]["resources"]["requests"]["cpu"].clone())
            .collect();
        assert_eq!(requests, ["1500m"; 2]);
        wait_for("the raise to be published", || {
            bed.vpa(app)["metadata"].to_string().contains("raises").then_some(()).ok_or(())
        });
    }
    drop(daemon);
    bed.start_daemon().wait_for_passes("updater", 3);
    ["web", "db"].into_iter().for_each(|app| drop(wait_for_cpu(&bed, app, &["1500m"; 2])));
}
