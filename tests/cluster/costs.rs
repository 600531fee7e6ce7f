//! `plimsoll report`, against a real Prometheus.

use std::process::Output;

use crate::testbed::{Testbed, items, objects::yaml};

#[test]
fn a_report_keeps_a_saving_counts_added_replicas_against_it_and_merges_two_leaders() {
    let bed = Testbed::empty();
    let prometheus = bed.start_prometheus(&[]);
    prometheus.admit(&[]);
    let settings = bed.scratch().join("settings.yaml");
    std::fs::write(
        &settings,
        format!("recommender: {{prometheus: {{caFile: {}}}}}", prometheus.ca_file.display()),
    )
    .unwrap();
    let command =
        ["report", "--prometheus", &prometheus.url, "--since", "10h", "--config", settings.to_str().unwrap()];
    let failure = bed.try_plimsoll(&command);
    assert_eq!(failure.status.code(), Some(1));
    assert!(
        String::from_utf8_lossy(&failure.stderr).contains("has no plimsoll_cluster_hourly_cost"),
        "{failure:?}"
    );

    // Half-way, `web` is given a quarter of its size, and its HPA doubles the replicas. For two hours, two leaders overlap.
    for (instance, hours_ago) in [("first", 4..10), ("second", 0..6)] {
        let record = |name: &str, workload: Option<&str>, [before, after]: [f64; 2]| {
            let of_workload = workload.map(|name| {
                [("workload_namespace", "shop"), ("workload_kind", "Deployment"), ("workload_name", name)]
            });
            let labels: Vec<_> = of_workload.into_iter().flatten().chain([("instance", instance)]).collect();
            let value = |seconds| if hours_ago.end * 3600 - seconds > 5 * 3600 { before } else { after };
            prometheus.record(name, &labels, &hours_ago, value);
        };
        record("plimsoll_cluster_hourly_cost", None, [10.0, 8.0]);
        record("plimsoll_cluster_nodes", None, [5.0, 4.0]);
        record("plimsoll_workload_hourly_cost", Some("web"), [4.0, 2.0]);
        record("plimsoll_workload_pods", Some("web"), [4.0, 8.0]);
        record("plimsoll_workload_hourly_cost", Some("db"), [5.0, 5.0]);
        // Each leader's counter appears within the period, and is reset by a restart.
        let (labels, part) =
            ([("instance", instance), ("result", "resized")], hours_ago.start + 1..hours_ago.end - 1);
        prometheus.record("plimsoll_resizes_total", &labels, &part, |seconds| {
            [3.0, 5.0, 1.0, 1.0, 1.0][seconds as usize / 3600]
        });
    }
    // This counter is older than anything that Prometheus has kept.
    prometheus.record("plimsoll_nodes_added_total", &[("instance", "first")], &(4..10), |_| 70.0);
    prometheus.record("plimsoll_nodes_removed_total", &[("instance", "second")], &(0..3), |_| 1.0);
    let report = yaml(&bed.plimsoll(&[&command[..], &["-o", "json"]].concat()));
    let [db, web] = items(&report["workloads"]) else { panic!("{report}") };
    let parts = [
        (&report["cluster"], 90.0, -1460.0),
        (&report["namespaces"][0], 80.0, -1460.0),
        (&report["unrequested"], 10.0, 0.0),
        (db, 50.0, 0.0),
        (web, 30.0, -1460.0),
    ];
    for (part, cost, change) in parts {
        assert!(
            (part["cost"].as_f64().unwrap() / cost - 1.0).abs() < 0.01 && part["monthlyChange"] == change,
            "{part}"
        );
    }
    assert!((report["saved"].as_f64().unwrap() - 10.0).abs() < 0.2, "{report}");
    assert_eq!([&web["start"]["count"], &web["end"]["count"]], [4.0, 8.0]);
    assert_eq!(report["actions"], yaml("{podsResized: 12, podsEvicted: 0, nodesAdded: 0, nodesRemoved: 1}"));
    let later = [&command[..3], &["--since", "2h", "-o", "json", "-n", "nosuch"], &command[5..]].concat();
    let [json, warning] = [|it: Output| it.stdout, |it: Output| it.stderr]
        .map(|part| String::from_utf8(part(bed.try_plimsoll(&later))).unwrap());
    assert_eq!(
        yaml(&json)["actions"],
        yaml("{podsResized: 0, podsEvicted: 0, nodesAdded: 0, nodesRemoved: 0}")
    );
    assert!(warning.contains("no costs of the namespace nosuch"), "{warning}");
    let table = bed.plimsoll(&command);
    assert!(table.contains("resized 12 pods") && !table.contains("that you asked for"), "{table}");
    assert!(table.contains(" saving "), "{table}");
    assert!(
        table.replace('\n', " ").contains("bill fell by 1460") && table.contains("Deployment/shop/web"),
        "{table}"
    );

    // The ten hours lie between two steps of so long a period.
    let mut over_years = command;
    over_years[4] = "3650d";
    let table = bed.plimsoll(&over_years);
    assert!(table.contains("Deployment/shop/web") && table.contains("that you asked for"), "{table}");
}
