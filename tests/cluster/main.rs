//! The real binary, under its shipped RBAC, against a real control plane. Each test has its own.

#[path = "../testbed/mod.rs"]
mod testbed;

#[path = "../generators/sizing.rs"]
mod generator;

#[path = "../generators/placement/mod.rs"]
mod placement;

#[path = "../generators/devices.rs"]
mod devices;

mod cache;
mod confinement;
mod costs;
mod dashboard;
mod device_filter;
mod differential;
mod faults;
mod filters;
mod generated;
mod harness;
mod history;
mod hpas;
mod install;
mod lifecycle;
mod migration;
mod monitoring;
mod neighbours;
mod plan;
mod scaling;
mod settings;
mod sizing;
mod sources;
mod targets;
mod updates;
mod validation;
mod vertical;
mod webhook;

/// Every loop at its fastest.
const FAST: &str = "recommender: {interval: 1s}\nupdater: {interval: 1s}\n";

fn test_setting(variable: &str, default: u64) -> u64 {
    std::env::var(variable).map_or(default, |value| value.parse().expect(variable))
}

fn in_parallel<T: Sync, R: Send>(inputs: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    std::thread::scope(|scope| {
        let shares = inputs.chunks(inputs.len().div_ceil(4));
        let threads: Vec<_> =
            shares.map(|share| scope.spawn(|| share.iter().map(&work).collect::<Vec<_>>())).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
fn the_sandbox_story_happens() {
    testbed::story::tell();
}
