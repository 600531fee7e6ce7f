//! The shipped manifests on real kubelets, kube-proxy, containerd and runc. Each test has a cluster
//! of its own, and some run several named scenarios on it at once.

#[path = "../testbed/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the cluster tests use the rest")]
mod testbed;

// `cluster::images` compiles this program. As a module it is also formatted and linted.
#[path = "guests/workload.rs"]
#[allow(dead_code, reason = "it runs in the pods")]
mod workload;

#[macro_use]
mod scenarios;

mod clean_up;
mod cluster;
mod guaranteed;
mod install;
mod kills;
mod node_first;
mod resizes;
mod shrinks;
mod simulation;
mod surge;

/// Settings that shorten waits from hours to seconds, and let a small workload get a small recommendation.
const FAST: &str = "
recommender: {interval: 1s, minHistory: 10s, memory: {podMinimum: 50Mi}, kubelet: {insecureSkipVerify: true}}
updater: {interval: 1s, canaryPeriod: 5s, minPodAge: 5s, resizeTimeouts: {deferred: 5s, inProgress: 20s}}
";
