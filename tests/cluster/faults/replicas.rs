//! Two replicas, and every way in which the leader can go.

use std::time::Duration;

use super::*;

#[test]
fn a_rolling_restart_misses_no_pod_and_loses_no_sample() {
    let bed = Testbed::new();
    bed.configure("recommender: {interval: 1s}");
    bed.create(&deployment("web", 1, "100m", "50Mi").using("500m", "60Mi"));
    bed.wait_until_ready("web", 1);
    bed.create(&vpa("web", "Off"));
    let service = bed.service();
    let first = replica(&bed, &service);
    wait_until("a leader", true, || first.leads());
    let second = replica(&bed, &service);
    second.wait_for_log("following");
    assert_eq!([second.metric("plimsoll_vpa"), second.metric("plimsoll_status_writes_total")], [0.0; 2]);

    let mut successors = no_pod_is_missed(&bed, || {
        [second, first].map(|mut old| {
            let new = replica(&bed, &service);
            old.signal("TERM");
            wait_until("/readyz", Some(503), || old.get(old.http_port, "/readyz").map(|(status, _)| status));
            assert!(old.wait_for_exit().success() && !old.logged().contains("ERROR"), "{}", old.logged());
            new
        })
    });
    wait_until("the leaders", 1, || successors.iter().filter(|it| it.leads()).count());
    successors.sort_by_key(Daemon::leads);
    successors[1].wait_for_passes("recommender", 1);
    for daemon in &mut successors {
        daemon.signal("INT");
        daemon.wait_for_exit();
    }
    let lease = bed.api.get(LEASE)["spec"].take();
    assert_eq!((&lease["leaseTransitions"], &lease["holderIdentity"]), (&json!(1), &Value::Null));
    // A signal can fall between reading a sample and counting it.
    assert!((0..=2).contains(&(bed.metrics.samples_served() - bed.samples_saved("web-app"))));
}

#[test]
fn when_the_leader_is_killed_in_mid_action_nothing_is_done_twice() {
    let bed = Testbed::new();
    bed.install_cluster_api(Duration::from_secs(25));
    bed.configure(&format!("{FAST}nodes: {{interval: 1s, clusterApi: {{enabled: true}}}}"));
    let (service, proxy, group) =
        (bed.service(), bed.proxy(), machine_deployment("workers", 5, "16", "32Gi"));
    proxy.set_rule(|it| {
        if it.contains("/eviction") || it.contains("/scale") { Handling::Swallow } else { Handling::Forward }
    });
    let leader = service.add(bed.launch(&proxy.kubeconfig, &[]));
    wait_until("a leader", true, || leader.leads());
    let follower = replica(&bed, &service);
    starved(&bed);
    bed.create(&group);
    bed.create(&vpa("web", "Recreate"));
    bed.create(&deployment("large", 1, "12", "1Gi"));
    let size = || bed.api.get(&group.path())["spec"]["replicas"].take();
    wait_until("both writes", (1, json!(1)), || (evictions(&bed), size()));
    bed.wait_until_ready("web", 4);
    leader.signal("KILL");

    assert_replaced_once(&bed, &follower);
    bed.wait_until_ready("large", 1);
    assert_eq!(size(), 1);
}

#[test]
fn a_leader_that_is_frozen_between_deciding_and_acting_does_nothing_when_it_wakes() {
    let bed = Testbed::new();
    bed.configure(FAST);
    let (service, proxy) = (bed.service(), bed.proxy());
    let leader = bed.launch(&proxy.kubeconfig, &[]);
    wait_until("a leader", true, || leader.get(leader.http_port, "/readyz").is_some() && leader.leads());
    let follower = replica(&bed, &service);
    starved(&bed);
    // The probe is the last call before an eviction. Its answer waits in the frozen process's socket.
    let id = leader.child.id().to_string();
    proxy.set_rule(move |request| {
        if request.contains("plimsoll-probe") {
            std::process::Command::new("sh").args(["-c", "kill -s STOP $0", &id]).status().unwrap();
        }
        Handling::Forward
    });
    bed.create(&vpa("web", "Recreate"));
    assert_replaced_once(&bed, &follower);
    assert_eq!(proxy.count("plimsoll-probe"), 1);

    let before = proxy.requests().len();
    leader.signal("CONT");
    leader.wait_for_log("no longer leading");
    leader.wait_for_log("following");
    let writes: Vec<_> =
        proxy.requests().split_off(before).into_iter().filter(|it| !it.starts_with("GET")).collect();
    assert!(writes.iter().all(|it| it.contains("/leases/") || it.contains("/events")), "{writes:?}");
    assert!(follower.leads() && leader.metric("plimsoll_updater_pods") == 0.0);
}

#[test]
fn a_start_with_invalid_settings_takes_the_last_good_ones_and_without_any_nothing_acts() {
    let bed = Testbed::new();
    bed.configure("dryRun: true\nrecommender: {interval: 1s}\nupdater: {interval: 1s}");
    let daemon = bed.start_daemon();
    wait_for("the copy", || {
        text(&bed.api.try_get(STATE).unwrap_or_default()["data"]["settings.yaml"]).find("dryRun").ok_or(())
    });
    bed.configure("dryRun: maybe");
    drop(daemon);

    let daemon = bed.start_daemon();
    daemon.wait_for_log("The last good settings stay in force");
    starved(&bed);
    bed.create(&vpa("web", "Recreate"));
    bed.wait_for_event("DryRunEviction", "");
    drop(daemon);

    bed.api.delete(STATE);
    let daemon = bed.launch(&bed.kubeconfig_of("plimsoll", "plimsoll"), &[]);
    daemon.wait_for_log("pods pass untouched and nothing acts");
    assert_eq!(daemon.get(daemon.http_port, "/readyz").unwrap().0, 503);
    assert!(!daemon.leads() && daemon.metric("plimsoll_settings_valid") == 0.0 && evictions(&bed) == 0);
}
