//! The dashboard, as a client and as a browser see it.

use std::{
    fs,
    net::{TcpListener, TcpStream},
    os::unix::fs::MetadataExt,
    path::Path,
    process::Command,
    time::Duration,
};

use crate::testbed::{
    Daemon, LEASE, Testbed,
    objects::{deployment, machine_deployment, vpa},
    wait_for, wait_until,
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

    let busy = TcpListener::bind("127.0.0.1:0").unwrap();
    let third =
        bed.launch_beside(&kubeconfig, &[&format!("--dashboard-listen={}", busy.local_addr().unwrap())]);
    third.wait_for_log("running without the dashboard");
    third.wait_until_ready();
}

#[test]
#[ignore = "needs chromium on PATH"]
fn in_a_browser_the_links_lead_to_charts_and_cluster_text_stays_text() {
    let (daemon, bed) = cluster();
    page_with(&daemon, "/pending", "whale");
    let shots = Path::new(env!("CARGO_TARGET_TMPDIR")).join("dashboard");
    fs::create_dir_all(&shots).unwrap();
    let visit = |name: &str, address: &str| {
        let (mut chromium, shot) = (Command::new("chromium"), shots.join(format!("{name}.png")));
        let _ = fs::remove_file(&shot);
        chromium
            .args(["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"])
            .args(["--disable-background-networking", "--disable-component-update", "--window-size=1280,900"])
            .args(["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"])
            .args((fs::metadata("/proc/self").unwrap().uid() == 0).then_some("--no-sandbox"))
            .arg(format!("--user-data-dir={}", bed.scratch().join(name).display()))
            .args(["--enable-logging=stderr", "--dump-dom", &format!("--screenshot={}", shot.display())]);
        let output = chromium
            .arg(format!("http://127.0.0.1:{}/{address}", daemon.dashboard_port))
            .output()
            .expect("chromium");
        let [dom, log] = [output.stdout, output.stderr].map(|it| String::from_utf8_lossy(&it).into_owned());
        assert!(!log.contains("CONSOLE"), "the page breaks its own content policy: {log}");
        assert!(
            fs::read(shot).unwrap().starts_with(b"\x89PNG")
                && !dom.contains("<img")
                && !dom.contains("<script"),
            "{dom}"
        );
        dom
    };
    let link = |dom: &str, text: &str| {
        let before = dom.split_once(&format!(">{text}")).unwrap_or_else(|| panic!("no {text} in {dom}")).0;
        before.rsplit_once("href=\"").unwrap().1.split('"').next().unwrap().replace("&amp;", "&")
    };

    let front = visit("workloads", "");
    assert!(front.contains("&lt;img src=x id=injected&gt;"), "{front}");
    assert_eq!(first_workload(&visit("by-risk", &link(&front, "Risk"))), "starved");
    let workload = visit("workload", &link(&front, "default/wasteful"));
    assert_eq!(
        [r#"<rect class="usage""#, r#"<line class="request""#].map(|it| workload.matches(it).count()),
        [2, 2]
    );
    assert!(visit("stray", &link(&front, "default/&lt;img")).contains("does not exist"));
    let pending = visit("pending", &link(&front, "Pending pods"));
    assert!(visit("pod", &link(&pending, "default/whale")).contains("Every node group"));
    assert!(visit("groups", &link(&front, "Node groups")).contains("0 to 5"));
    assert!(visit("actions", &link(&front, "Changes")).contains("below the lower bound"));
}
