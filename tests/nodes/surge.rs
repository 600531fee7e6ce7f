//! A Deployment's only pod, moved while a client calls its Service.

use std::{
    io::Read,
    net::{SocketAddr, TcpStream},
    thread,
    time::Duration,
};

use jiff::Timestamp;

use crate::{
    cluster::{
        Cluster,
        node::Node,
        pods::{requests, workload},
        wait_for,
    },
    testbed::{
        objects::{object, vpa, yaml},
        text,
    },
};

#[test]
#[ignore = "needs root, to run real nodes"]
fn no_request_fails_while_an_only_pod_moves_to_another_node() {
    Cluster::test(|cluster| {
        cluster.add_nodes(&[Node::named("node-1"), Node::named("node-2")]);
        cluster.install(Some("updater: {interval: 1s, surge: {minReadyTime: 5s}}"));
        // The start takes longer than the grace period, so an eviction would leave the Service without an endpoint.
        let web = workload("web", 1, "{requests: {cpu: 50m}}", "wait=15 listen")
            .with("spec.template.spec.nodeSelector", ())
            .with("spec.template.spec.terminationGracePeriodSeconds", 10);
        let old = cluster.start(&web).remove(0);
        cluster.kubectl(&["cordon", text(&old["spec"]["nodeName"])]);
        let budget = yaml("{minAvailable: 1, selector: {matchLabels: {app: web}}}");
        cluster.create(&object("policy/v1", "PodDisruptionBudget", "web").with("spec", budget));
        let service = object("v1", "Service", "web")
            .with("spec", yaml("{selector: {app: web}, ports: [{port: 8080}]}"));
        let address =
            SocketAddr::new(text(&cluster.create(&service)["spec"]["clusterIP"]).parse().unwrap(), 8080);
        wait_for("the Service to answer", || call(address));

        let (mut calls, mut failures) = (0, Vec::new());
        thread::scope(|scope| {
            let moving = scope.spawn(|| {
                cluster.recommend(vpa("web", "Recreate"), "app: {cpu: 100m}");
                wait_for("the old pod to be gone", || {
                    let pod = cluster.ready_pods("web", 1)?.remove(0);
                    let has_moved = pod["spec"]["nodeName"] != old["spec"]["nodeName"]
                        && requests(&pod).millicores == 100;
                    has_moved.then_some(()).ok_or("the old pod".to_owned())
                });
            });
            // This loop ends at the latest when that wait times out.
            while !moving.is_finished() {
                calls += 1;
                failures.extend(call(address).err().map(|error| format!("{}: {error}", Timestamp::now())));
                thread::sleep(Duration::from_millis(20));
            }
        });
        assert!(failures.is_empty(), "of {calls} calls, these failed: {failures:#?}");
        assert!(calls >= 200, "only {calls} calls were made");
        println!("all {calls} calls were answered");
    });
}

/// The server answers by closing the connection.
fn call(address: SocketAddr) -> std::io::Result<usize> {
    let mut stream = TcpStream::connect_timeout(&address, Duration::from_secs(10))?;
    stream.set_read_timeout(Some(Duration::from_secs(10)))?;
    stream.read_to_end(&mut Vec::new())
}
