use std::{fs, time::Duration};

use crate::{
    FAST,
    testbed::{
        Testbed,
        objects::{deployment, machine_deployment, vpa},
        wait_until,
    },
};

#[test]
fn an_edit_applies_without_a_restart_and_a_bad_one_keeps_the_last_good() {
    let bed = Testbed::new();
    bed.configure("recommender: {interval: 1h}");
    let daemon = bed.start_daemon();
    wait_until("the first pass", 1.0, || {
        daemon.metric("plimsoll_pass_duration_seconds_count{actor=\"recommender\"}")
    });
    bed.create(&deployment("web", 1, "100m", "50Mi").using("500m", "60Mi"));
    bed.create(&vpa("web", "Off"));
    let target =
        || bed.vpa("web")["status"]["recommendation"]["containerRecommendations"][0]["target"]["cpu"].clone();

    bed.configure("recommender: {interval: 1s, marginFraction: 1}");
    wait_until("the target", "1022m", target);

    bed.configure("recommender: {interval: 1s, marginFractoin: 0}");
    let warning = bed.wait_for_event("InvalidSettings", "recommender.marginFractoin");
    assert!(warning.contains("did you mean recommender.marginFraction?"), "{warning}");
    assert_eq!(
        bed.api.list("/api/v1/namespaces/plimsoll/events?fieldSelector=reason%3DInvalidSettings")[0]["type"],
        "Warning"
    );
    assert_eq!(daemon.metric("plimsoll_settings_valid"), 0.0);
    daemon.wait_for_passes("recommender", 1);
    assert_eq!(target(), "1022m");

    bed.configure(FAST);
    wait_until("the target", "587m", target);
    assert_eq!(daemon.metric("plimsoll_settings_valid"), 1.0);

    bed.configure("recommender: {interval: 1s, marginFractoin: 0}");
    wait_until("an event for the same mistake made again", 2, || bed.events("InvalidSettings").len());
}

#[test]
fn invalid_settings_at_start_stop_everything_but_a_file_takes_their_place() {
    let bed = Testbed::new();
    bed.configure("dryrun: true");
    let account = bed.kubeconfig_of("plimsoll", "plimsoll");
    let daemon = bed.launch(&account, &[]);
    bed.wait_for_event("InvalidSettings", "nothing acts");
    let unready = Some((503, "there are no valid settings; see the log\n".to_owned()));
    wait_until("/readyz", unready, || daemon.get(daemon.http_port, "/readyz"));
    drop(daemon);

    let file = bed.scratch().join("settings.yaml");
    fs::write(&file, "dryRun: false").unwrap();
    let daemon = bed.launch(&account, &["--config", file.to_str().unwrap()]);
    daemon.wait_until_ready();
    fs::write(&file, "dryRun: true").unwrap();
    daemon.wait_for_log("dry_run=true");
}

#[test]
fn a_dry_run_reports_every_action_and_takes_none() {
    let bed = Testbed::new();
    bed.install_cluster_api(Duration::ZERO);
    bed.configure(&format!("{FAST}dryRun: true\nnodes: {{interval: 1s, clusterApi: {{enabled: true}}}}"));
    let daemon = bed.start_daemon();
    let (web, workers) = (
        deployment("web", 2, "100m", "50Mi").using("500m", "1Gi"),
        machine_deployment("workers", 3, "16", "64Gi"),
    );
    for object in [&web, &vpa("web", "Recreate"), &workers, &deployment("big", 1, "12", "1Gi")] {
        bed.create(object);
    }
    bed.wait_for_event("DryRunEviction", "app cpu request 100m -> 587m, app memory request 50Mi -> 1.15Gi");
    bed.wait_for_event("NotTriggerScaleUp", "should grow from 0 to 1, but dryRun is on");

    bed.api.patch(&web.path(), serde_json::json!({"spec": {"replicas": 3}}));
    for pod in bed.wait_until_ready("web", 3) {
        assert_eq!(pod["spec"]["containers"][0]["resources"]["requests"]["cpu"], "100m");
    }
    assert_eq!(daemon.metric("plimsoll_admissions_total{result=\"DryRun\"}"), 1.0);
    assert_eq!(bed.kubelets.fewest_ready("web", 2), Some(2));
    assert_eq!(bed.api.get(&workers.path())["spec"]["replicas"], 0);

    for series in [
        "plimsoll_dry_run",
        "plimsoll_pending_pods{reason=\"DryRun\"}",
        "plimsoll_updater_pods{reason=\"DryRun\"}",
    ] {
        wait_until(series, 1.0, || daemon.metric(series));
    }
    assert!(bed.wait_for_condition("web", "UpdateBlocked", "True").contains("dryRun is on"));
    for command in
        [&["plan"][..], &["explain", "deployment/big"], &["explain", "vpa/web"], &["explain", "node/node-1"]]
    {
        for format in ["-o=table", "-o=json"] {
            let output = bed.plimsoll(&[command, &[format]].concat());
            assert!(output.contains("dryRun is on") && !output.contains("triggered scale-up"), "{output}");
        }
    }
}

#[test]
fn settings_that_go_missing_stay_in_force_across_a_restart_until_they_are_reset() {
    let bed = Testbed::new();
    bed.configure(&format!("{FAST}dryRun: true"));
    let daemon = bed.start_daemon();
    let config_maps = "/api/v1/namespaces/plimsoll/configmaps";
    wait_until("the stored copy", true, || {
        bed.api
            .try_get(&format!("{config_maps}/plimsoll-state"))
            .unwrap_or_default()
            .to_string()
            .contains("dryRun")
    });
    bed.create(&deployment("web", 2, "100m", "50Mi").using("500m", "60Mi"));
    bed.wait_until_ready("web", 2);
    bed.create(&vpa("web", "Recreate"));

    bed.api.delete(&format!("{config_maps}/plimsoll-config"));
    bed.wait_for_event("InvalidSettings", "the settings are empty or missing");
    daemon.wait_for_passes("updater", 2);
    assert_eq!(daemon.metric("plimsoll_settings_valid"), 0.0);

    drop(daemon);
    bed.api.post(config_maps, &serde_json::json!({"metadata": {"name": "plimsoll-config"}})).unwrap();
    let daemon = bed.start_daemon();
    daemon.wait_for_passes("updater", 2);
    assert!(bed.plimsoll(&["plan"]).contains("dryRun is on"));
    assert_eq!(
        (bed.kubelets.fewest_ready("web", 2), daemon.metric("plimsoll_settings_valid")),
        (Some(2), 0.0)
    );

    bed.configure("{}");
    daemon.wait_for_log("dry_run=false");
    assert_eq!(daemon.metric("plimsoll_settings_valid"), 1.0);
}
