//! The decisions that reports show. A command runs the planner once, and carries nothing out. The dashboard takes over
//! the decisions that the leader has made.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;

use crate::{
    actors::decisions::Decided,
    capacity::Bill,
    cluster::{Cluster, StandBy},
    config::Settings,
    model::{Key, Name, Node, NodeGroups, Pod, PodUsage, counted},
    plan::{
        Facts, GroupListing, Inputs, Plan, Planner, PodScope, Task,
        resize::PodVerdict,
        scale_down::{Inspection, KeepReason, NodeDecision, NodeVerdict, Outlook, Reviewer},
        scale_up,
    },
    providers,
};

pub struct Forecast {
    /// The cluster, with the state that the planner would have stored.
    pub cluster: Cluster,
    pub settings: Arc<Settings>,
    pub now: Timestamp,
    /// When the leader reached the `verdicts`. `None` if they are a prediction, or if there are none yet.
    pub decided_at: Option<Timestamp>,
    /// The verdict on each pod, by VPA and sorted by the pod's name.
    pub verdicts: BTreeMap<Key, Vec<PodVerdict>>,
    /// The scale-up plan. `None` if no provider is enabled.
    pub growth: Option<Arc<scale_up::Plan>>,
    /// The scale-down verdict on every node, by the node's name.
    pub nodes: BTreeMap<Name, NodeVerdict>,
    pub(super) groups: NodeGroups,
    reviewer: Reviewer,
}

impl Forecast {
    pub fn new(cluster: &Cluster, settings: Arc<Settings>, facts: &Facts, now: Timestamp) -> Self {
        let listing = GroupListing {
            groups: providers::known_groups(cluster, &settings.nodes),
            ..GroupListing::default()
        };
        let (mut planner, inputs) =
            (Planner::new(cluster), Inputs { cluster, settings: &settings, facts, now });
        let round = |planner: &mut Planner| Plan {
            scale_up: planner.step(inputs, Task::AddNodes(&listing)).scale_up,
            ..planner.step(inputs, Task::UpdatePods(PodScope::AllPods))
        };
        let mut plan = round(&mut planner);
        // The daemon would at once look for nodes for the replacement pods, so plan a second round.
        if planner.work_counters().replacements_begun > 0 {
            plan = round(&mut planner);
        }
        let cluster = planner.cluster_with_own_writes(cluster, now);
        let reviewer = planner.reviewer(inputs.cluster, &listing, now);
        let review = reviewer.review(&settings);
        let nodes = planner.step(inputs, Task::RemoveNodes(&listing, &review)).nodes;

        let (verdicts, growth) = (by_vpa(plan.pods.into_iter()), plan.scale_up.map(Arc::new));
        Self {
            cluster,
            settings,
            now,
            decided_at: None,
            verdicts,
            growth,
            nodes,
            groups: listing.groups,
            reviewer,
        }
    }

    /// The cluster as the leader's planner sees it. [`Self::take_over`] adds the decisions.
    pub fn undecided(planner: &Planner, cluster: &Cluster, settings: Arc<Settings>, now: Timestamp) -> Self {
        let own_view = planner.cluster_with_own_writes(cluster, now);
        let listing = GroupListing {
            groups: providers::known_groups(&own_view, &settings.nodes),
            ..GroupListing::default()
        };
        let (reviewer, (verdicts, nodes)) = (planner.reviewer(cluster, &listing, now), Default::default());
        Self {
            cluster: own_view,
            settings,
            now,
            decided_at: None,
            verdicts,
            growth: None,
            nodes,
            groups: listing.groups,
            reviewer,
        }
    }

    /// Leaves out the decisions on pods and nodes that have gone since.
    pub fn take_over(&mut self, Decided { pods, growth, nodes, .. }: &Decided) {
        let Self { cluster, settings, groups, .. } = self;
        let is_there = |verdict: &PodVerdict| {
            cluster.pod(&verdict.pod.key).is_some_and(|it| it.uid == verdict.pod.uid && it.is_live())
        };
        self.verdicts = by_vpa(pods.iter().flat_map(|pods| pods.verdicts()).filter(is_there));
        (self.decided_at, self.growth) = (pods.as_ref().map(|pods| pods.at), growth.clone());
        let members = groups
            .usable
            .iter()
            .flat_map(|group| group.instances.iter().map(move |it| (&it.node, &group.id)));
        let members: BTreeMap<_, _> =
            members.filter_map(|(node, group)| Some((node.as_ref()?, group))).collect();
        let reason =
            if settings.nodes.scale_down.enabled { KeepReason::Unreviewed } else { KeepReason::ScaleDownOff };
        let verdict = |node: &Arc<Node>| {
            nodes.get(&node.name).filter(|it| it.node.uid == node.uid).cloned().unwrap_or_else(|| {
                NodeVerdict {
                    node: node.clone(),
                    group: members.get(&node.name).copied().cloned(),
                    decision: NodeDecision::Stays(reason.clone()),
                    further_delays: Vec::new(),
                }
            })
        };
        self.nodes = cluster.nodes().map(|node| (node.name.clone(), verdict(node))).collect();
    }

    /// The closing lines of a report: why the daemon would not carry it out, which stored records it leaves out,
    /// and whether it uses the default settings.
    pub fn caveats(&self) -> Vec<String> {
        let Self { cluster, settings, now, .. } = self;
        let dry_run = settings.dry_run.then(|| "dryRun is on, so nothing shown here is carried out.".into());
        let switches = note_on_switches(settings);
        let autoscaler = cluster.cluster_autoscaler(settings, *now).map(StandBy::ClusterAutoscaler);
        let autoscaler = autoscaler.map(|cause| format!("{cause}, so plimsoll adds and removes no node."));
        let defaults = settings.is_default().then(|| "This uses the default settings.".into());
        let unreadable = &cluster.stored().unreadable;
        let unreadable = unreadable.first().map(|first| {
            let count = counted(unreadable.len(), "record");
            format!("This leaves out {count} of the ConfigMap plimsoll-state that cannot be read. The first: {first}")
        });
        [dry_run, switches.map(Into::into), autoscaler, unreadable, defaults].into_iter().flatten().collect()
    }

    pub fn bill(&self) -> Bill {
        let offers = self.growth.as_ref().map_or(&[][..], |growth| &growth.offers);
        Bill::of(&self.cluster, &self.settings.nodes.prices, &self.groups, offers)
    }

    /// This takes much longer than the rest of the forecast.
    pub fn outlook(&self, usage: &[PodUsage], sizes_all: bool) -> Outlook {
        Outlook::of(&self.cluster, &self.settings, &self.groups, usage, sizes_all, self.now)
    }

    pub fn verdicts_of(&self, vpa: &Key) -> &[PodVerdict] {
        self.verdicts.get(vpa).map_or(&[], Vec::as_slice)
    }

    pub(super) fn inspect(&self, node: &Arc<Node>) -> Inspection {
        self.reviewer.inspect(&self.settings, node)
    }

    /// For each group, why its next node would not take this pending pod.
    pub(super) fn survey(&self, pod: &Pod) -> Vec<scale_up::GroupRejection> {
        scale_up::survey(&self.cluster, &self.settings, &self.groups, &pod.key, self.now)
    }
}

/// What a pause or a restore of the whole cluster does, if either is on.
pub fn note_on_switches(settings: &Settings) -> Option<&'static str> {
    match (settings.updater.paused, settings.sizing.restore) {
        (true, true) => Some(
            "updater.paused is on, so running pods are left alone, and sizing.restore reaches only new pods.",
        ),
        (true, false) => Some("updater.paused is on, so running pods are left alone."),
        (false, true) => Some("sizing.restore is on, so every pod goes back to its written size."),
        (false, false) => None,
    }
}

fn by_vpa(verdicts: impl Iterator<Item = PodVerdict>) -> BTreeMap<Key, Vec<PodVerdict>> {
    let mut by_vpa = BTreeMap::<_, Vec<PodVerdict>>::new();
    verdicts.for_each(|verdict| by_vpa.entry(verdict.vpa.key.clone()).or_default().push(verdict));
    by_vpa.values_mut().for_each(|pods| pods.sort_by(|a, b| a.pod.key.name.cmp(&b.pod.key.name)));
    by_vpa
}
