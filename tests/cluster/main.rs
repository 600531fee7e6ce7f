//! The real binary, under its shipped RBAC, against a real control plane. Each test has its own.

#[path = "../testbed/mod.rs"]
mod testbed;

#[path = "../generators/sizing.rs"]
mod generator;

mod cache;
mod differential;
mod harness;
mod history;
mod lifecycle;
mod migration;
mod plan;
mod scaling;
mod settings;
mod sizing;
mod sources;
mod targets;
mod validation;
mod vertical;
mod webhook;

/// Every loop at its fastest.
const FAST: &str = "recommender: {interval: 1s}\nupdater: {interval: 1s}\n";

#[test]
fn the_sandbox_story_happens() {
    testbed::story::tell();
}
