//! Helpers that stand in for the actors in the planner's tests, and tests of how the planner handles outcomes.

use serde_json::json;

use super::*;
use crate::{
    cluster::fixture::{World, node, pod, vpa},
    model::{Declared, NodeGroup, ResizeError},
};

impl World {
    pub(super) fn inputs<'a>(&'a self, facts: &'a Facts) -> Inputs<'a> {
        Inputs { cluster: &self.cluster, settings: &self.settings, facts, now: self.now }
    }
}

pub(super) fn listing_of(groups: &[NodeGroup]) -> GroupListing {
    GroupListing {
        groups: NodeGroups { usable: groups.into(), ..NodeGroups::default() },
        ..GroupListing::default()
    }
}

impl Planner {
    pub(super) fn update(
        &mut self,
        world: &World,
        facts: &Facts,
        scope: PodScope,
        mut call: impl FnMut(&PodEffect) -> Outcome<'static>,
    ) -> Vec<PodVerdict> {
        let Plan { pods, mut pod_effects, .. } = self.step(world.inputs(facts), Task::UpdatePods(scope));
        while let Some(effect) = self.next_pod_effect(&mut pod_effects, &world.settings, world.now) {
            self.record_pod_effect(&mut pod_effects, &effect, call(&effect), world.now);
        }
        pods
    }

    pub(super) fn update_all(
        &mut self,
        world: &World,
        facts: &Facts,
        call: impl FnMut(&PodEffect) -> Outcome<'static>,
    ) -> Vec<PodVerdict> {
        self.update(world, facts, PodScope::AllPods, call)
    }

    pub(super) fn scale_up(&mut self, world: &World, groups: &mut [NodeGroup]) -> scale_up::Plan {
        let plan = self.step(world.inputs(&Facts::default()), Task::AddNodes(&listing_of(groups)));
        for resize in self.effects_safe_to_run(plan.node_effects).resizes {
            let group = groups.iter_mut().find(|group| group.id == resize.group.id).unwrap();
            self.resize(world, group, &resize);
        }
        plan.scale_up.unwrap_or_default()
    }

    pub(super) fn resize(&mut self, world: &World, group: &mut NodeGroup, resize: &GroupResize) {
        (group.target, group.version) = (resize.to, format!("{}+", group.version).into());
        group.instances.retain_mut(|instance| {
            instance.terminating |= resize.instances.contains(&instance.id);
            !resize.nodes.is_empty() || !resize.instances.contains(&instance.id)
        });
        self.record_group_resize(resize, &Ok(()), &world.settings, world.now);
    }
}

/// A pending pod, and two empty groups that would each fit it.
fn one_pending_pod() -> (World, Planner, Vec<NodeGroup>) {
    let mut world = World::default();
    world
        .configure("nodes: {clusterApi: {enabled: true}}")
        .add(pod("p").requests("1", "1Gi").unschedulable());
    let group = |(id, cpu): (&str, u32)| {
        let capacity = serde_json::from_value(json!({"cpu": cpu, "memory": "4Gi"})).unwrap();
        NodeGroup {
            id: id.into(),
            max: 9,
            declared: Declared { capacity, ..Default::default() },
            ..Default::default()
        }
    };
    let planner = Planner::new(&world.cluster);
    (world, planner, [("small", 2), ("large", 8)].map(group).into())
}

/// Returns the groups that one step orders nodes from. Each order ends with `result`, and no listing shows it.
fn orders(
    world: &World,
    planner: &mut Planner,
    groups: &[NodeGroup],
    result: Result<(), ResizeError>,
) -> String {
    let plan = planner.step(world.inputs(&Facts::default()), Task::AddNodes(&listing_of(groups)));
    let resizes = planner.effects_safe_to_run(plan.node_effects).resizes;
    resizes
        .iter()
        .for_each(|resize| _ = planner.record_group_resize(resize, &result, &world.settings, world.now));
    resizes.iter().map(|resize| &*resize.group.id).collect()
}

#[test]
fn an_unanswered_order_counts_until_a_listing_shows_it_or_it_times_out() {
    for (has_landed, expected) in [(true, ""), (false, "large")] {
        let (mut world, mut planner, mut groups) = one_pending_pod();
        assert_eq!(
            orders(&world, &mut planner, &groups, Err(ResizeError::OutcomeUnknown("no answer".into()))),
            "small"
        );
        assert_eq!(orders(world.advance("59s"), &mut planner, &groups, Ok(())), "");
        if has_landed {
            (groups[0].target, groups[0].version) = (1, "2".into());
        }
        assert_eq!(orders(world.advance("1s"), &mut planner, &groups, Ok(())), expected);
        assert_eq!(planner.state.groups["small"].backoff.is_none(), has_landed);
    }
}

#[test]
fn an_order_is_tried_three_times_after_transient_failures_and_once_if_refused() {
    let (transient, refused) = (ResizeError::Transient("busy".into()), ResizeError::Refused("quota".into()));
    for (error, expected) in
        [(transient, &["small", "small", "small", "large"][..]), (refused, &["small", "large"])]
    {
        let (world, mut planner, groups) = one_pending_pod();
        let tried: Vec<_> =
            expected.iter().map(|_| orders(&world, &mut planner, &groups, Err(error.clone()))).collect();
        assert_eq!(tried, expected);
    }
}

#[test]
fn nothing_is_ordered_or_evicted_until_its_checks_have_run() {
    let (mut world, mut planner, groups) = one_pending_pod();
    let plan = planner.step(world.inputs(&Facts::unchecked()), Task::AddNodes(&listing_of(&groups)));
    assert!(
        plan.missing_facts == MissingFacts::WATCHES
            && planner.effects_safe_to_run(plan.node_effects).resizes.is_empty()
    );

    world.add(node("a", "64", "256Gi")).deployment("web", 2, "100m", "250Mi");
    for (mode, cpu, expected) in
        [("Recreate", "100m", [false; 2]), ("InPlace", "1", [true, false]), ("Recreate", "1", [true; 2])]
    {
        world.add(vpa("web").mode(mode).recommends("app", cpu, "250Mi"));
        let Plan { missing_facts, mut pod_effects, .. } =
            planner.step(world.inputs(&Facts::unchecked()), Task::UpdatePods(PodScope::AllPods));
        assert_eq!([missing_facts.watches, missing_facts.webhook], expected, "{mode} to {cpu}");
        assert!(planner.next_pod_effect(&mut pod_effects, &world.settings, world.now).is_none());
    }
}

#[test]
fn a_stale_plan_disrupts_nothing_and_an_unknown_outcome_cancels_the_rest_of_a_plan() {
    let calls = |mode, delay, outcome| {
        let mut world = World::default();
        world.add(node("a", "64", "256Gi")).deployment("web", 3, "100m", "250Mi");
        world.add(vpa("web").mode(mode).recommends("app", "1", "250Mi"));
        let mut planner = Planner::new(&world.cluster);
        let mut effects =
            planner.step(world.inputs(&Facts::default()), Task::UpdatePods(PodScope::AllPods)).pod_effects;
        let World { settings, now, .. } = world.advance(delay);
        let call = || {
            let effect = planner.next_pod_effect(&mut effects, settings, *now)?;
            planner.record_pod_effect(&mut effects, &effect, outcome, *now);
            Some(())
        };
        std::iter::from_fn(call).count()
    };
    assert_eq!([calls("Recreate", "9s", Outcome::Done), calls("Recreate", "10s", Outcome::Done)], [1, 0]);
    assert_eq!([calls("InPlace", "59s", Outcome::Done), calls("InPlace", "1m", Outcome::Done)], [3, 0]);
    assert_eq!(
        [404, 403, 500, 503].map(|code| calls("InPlace", "0s", Outcome::of_failure(code, ""))),
        [3, 1, 3, 1]
    );
}
