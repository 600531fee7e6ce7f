mod budgets;
mod controls;
mod give_backs;
mod in_place;
mod kills;
mod lessons;
mod limits;
mod places;
mod update_reasons;

use serde_json::json;

use super::*;
use crate::{
    cluster::{
        Kind,
        fixture::{Draft, RATIO, World, node, object, pod, vpa},
    },
    model::{Key, ResizeSupport},
    plan::{Facts, Outcome, Planner, WebhookProbe},
};

const BOUNDS: &str = "status.recommendation.containerRecommendations.0";

/// Pods of 100m and 250Mi on a large node.
fn web(replicas: u32, autoscaler: Draft) -> World {
    let mut world = World::default();
    world.add(node("a", "64", "256Gi")).deployment("web", replicas, "100m", "250Mi").add(autoscaler);
    world
}

fn starved() -> Draft {
    vpa("web").recommends("app", "587m", "250Mi")
}

fn replica(name: &str, cpu: &str) -> Draft {
    pod(name).requests(cpu, "250Mi").owned_by("ReplicaSet", "web-1").running_on("a")
}

impl Draft {
    fn unready(self) -> Self {
        self.with("status.conditions.0.status", "False")
    }

    /// As admission leaves a pod that was written with this CPU request.
    fn sized_from(self, cpu: &str) -> Self {
        self.annotated(
            "plimsoll.dev/original-resources",
            &json!({"app": {"requests": {"cpu": cpu}}}).to_string(),
        )
    }

    /// At the world's start, after running for so many seconds.
    fn killed_after(self, seconds: i64) -> Self {
        let end = World::default().now;
        let start = end - jiff::SignedDuration::from_secs(seconds);
        let kill = json!({"reason": "OOMKilled", "startedAt": start, "finishedAt": end});
        self.with("status.containerStatuses", json!([{"name": "app", "lastState": {"terminated": kill}}]))
    }
}

/// A planner that has seen its evictions work, and so evicts more than one pod at a time.
fn proven_planner(world: &World) -> Planner {
    let mut planner = planner_of(world);
    world.cluster.vpas().for_each(|vpa| planner.state.updates.record_of(vpa).proven = Some(world.now));
    planner
}

fn planner_of(world: &World) -> Planner {
    Planner::new(&world.cluster)
}

/// A new planner, which starts from the saved state of `planner`.
fn restarted(world: &World, planner: &Planner) -> Planner {
    planner_of(World { cluster: world.cluster.clone(), ..World::default() }.store(&planner.state))
}

/// Runs one pass, whose writes never reach the cache. Returns the verdicts in the order of the pods' names.
fn pass(world: &World, planner: &mut Planner, facts: &Facts) -> Vec<PodVerdict> {
    let mut verdicts = planner.update_all(world, facts, |_| Outcome::Done);
    verdicts.sort_by_key(|verdict| verdict.pod.key.clone());
    verdicts
}

fn labels(verdicts: &[PodVerdict]) -> Vec<&'static str> {
    let method = |action: &Action| if action.patch().is_some() { "resize" } else { "evict" };
    verdicts
        .iter()
        .map(|verdict| verdict.decision.as_deref().map_or_else(SkipReason::label, method))
        .collect()
}

fn next(world: &World, planner: &mut Planner) -> Vec<&'static str> {
    labels(&pass(world, planner, &Facts::default()))
}

fn outcomes(world: &World) -> Vec<&'static str> {
    next(world, &mut proven_planner(world))
}

/// The message about the first pod, whether or not that pod is a canary.
fn message(world: &World, facts: &Facts) -> String {
    let verdicts = pass(world, &mut proven_planner(world), facts);
    let message = verdicts[0].decision.as_ref().map_or_else(ToString::to_string, ToString::to_string);
    message.replace(" It shrinks first, as the canary.", "")
}
