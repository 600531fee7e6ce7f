//! The dashboard, as a client and as a browser see it.

mod browser;
mod truth;

use std::{
    net::{TcpListener, TcpStream},
    time::Duration,
};

use serde_json::json;

use crate::testbed::{
    Daemon, LEASE, Testbed,
    objects::{deployment, machine_deployment, object, vpa},
    text, wait_for, wait_until,
};

const MARKUP: &str = "<img src=x id=injected>";

/// A wasteful workload, a starved one, one that is evicted, and a pod for which no group will do.
fn cluster() -> (Daemon, Testbed) {
    let bed = Testbed::new();
    bed.install_cluster_api(Duration::ZERO);
    bed.configure(
        "recommender: {interval: 1s, minHistory: 0s, checkpointInterval: 1s}\nupdater: {interval: 1s}\n\
         nodes: {clusterApi: {enabled: true}}",
    );
    bed.create(&machine_deployment("workers", 5, "4", "16Gi"));
    for (app, cpu, mode) in
        [("evicted", "10m", "Recreate"), ("starved", "100m", "Off"), ("wasteful", "2", "Off")]
    {
        bed.create(&deployment(app, 2, cpu, "250Mi").using("500m", "60Mi"));
        bed.create(&vpa(app, mode));
    }
    bed.create(&deployment("whale", 1, "40", "1Gi"));
    bed.create(&vpa("stray", "Off").with("spec.targetRef.name", MARKUP));
    let daemon = bed.start_daemon();
    wait_until("the evicted pods' successors", 2.0, || {
        daemon.metric("plimsoll_updater_pods{reason=\"RightSize\"}")
    });
    (daemon, bed)
}

fn page_with(daemon: &Daemon, path: &str, part: &str) -> String {
    wait_for(part, || match daemon.get(daemon.dashboard_port, path) {
        Some((200, page)) if page.contains(part) => Ok(page),
        other => Err(other),
    })
}

fn first_workload(page: &str) -> &str {
    page.split("explain?subject=vpa%2Fdefault%2F").nth(1).unwrap().split('"').next().unwrap()
}

#[test]
fn every_page_tells_what_the_cluster_holds_and_a_follower_names_the_leader() {
    let (daemon, bed) = cluster();
    assert_eq!(first_workload(&page_with(&daemon, "/", "4 VPAs")), "wasteful");
    assert_eq!(first_workload(&page_with(&daemon, "/?sort=risk", "cpu 83% short")), "starved");
    assert_eq!(first_workload(&page_with(&daemon, "/?q=EVIC&page=99", "1–1 of 1")), "evicted");
    page_with(&daemon, "/explain?subject=vpa/default/starved", "plus a margin of 15%");
    page_with(&daemon, "/pending", "the pod requests cpu 40");
    page_with(&daemon, "/groups", "MachineDeployment/default/workers");
    page_with(&daemon, "/actions", "eviction");
    let status = |request: &str| {
        let stream = TcpStream::connect(("127.0.0.1", daemon.dashboard_port)).unwrap();
        Daemon::exchange(stream, &format!("{request}\r\nConnection: close\r\n\r\n")).unwrap().0
    };
    let requests =
        ["POST / HTTP/1.1", "GET /explain?subject=pod/none HTTP/1.1", "GET / HTTP/1.1\r\nHost: example.com"];
    assert_eq!(requests.map(status), [405, 404, 403]);

    let kubeconfig = bed.kubeconfig_of("plimsoll", "plimsoll");
    let follower = bed.launch_beside(&kubeconfig, &[]);
    let holder = bed.api.get(LEASE)["spec"]["holderIdentity"].take();
    let leader = holder.as_str().unwrap().rsplit_once('_').unwrap().0;
    page_with(&follower, "/", &format!("follows the leader, {leader},"));
    page_with(&follower, "/explain?subject=deploy/default/starved", "plus a margin of 15%");
    for token in ["", "\r\nAuthorization: Bearer guess"] {
        let request = format!("GET /dashboard/ HTTP/1.1\r\nHost: a\r\nConnection: close{token}\r\n\r\n");
        assert_eq!(Daemon::exchange(bed.dial_webhook(&daemon), &request).unwrap().0, 403);
    }

    let busy = TcpListener::bind("127.0.0.1:0").unwrap();
    let third =
        bed.launch_beside(&kubeconfig, &[&format!("--dashboard-listen={}", busy.local_addr().unwrap())]);
    third.wait_for_log("running without the dashboard");
    third.wait_until_ready();

    // A follower that cannot reach the leader makes up no plan.
    drop(daemon);
    let (status, page) = follower.get(follower.dashboard_port, "/").unwrap();
    assert!(status == 503 && page.contains("and cannot reach it") && !page.contains("wasteful"), "{page}");
}
