//! Runs the planner once to find what it would do now, without carrying anything out.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;

use crate::{
    capacity::Bill,
    cluster::{Cluster, StandBy},
    config::Settings,
    model::{Key, Name, Node, NodeGroups, Pod, PodUsage, counted},
    plan::{
        Facts, GroupListing, Inputs, MissingFacts, Plan, Planner, PodScope, Task,
        resize::PodVerdict,
        scale_down::{Inspection, NodeVerdict, Outlook, Reviewer},
        scale_up,
    },
    providers,
};

pub struct Forecast {
    /// The cluster, with the state that the planner would have stored.
    pub cluster: Cluster,
    pub settings: Arc<Settings>,
    pub now: Timestamp,
    /// The checks that the daemon would still make before it acts on the verdicts.
    pub missing_facts: MissingFacts,
    /// The verdict on each pod, by VPA and sorted by the pod's name.
    pub verdicts: BTreeMap<Key, Vec<PodVerdict>>,
    /// The scale-up plan. `None` if no provider is enabled.
    pub growth: Option<scale_up::Plan>,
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

        let mut verdicts = BTreeMap::<_, Vec<PodVerdict>>::new();
        plan.pods
            .into_iter()
            .for_each(|verdict| verdicts.entry(verdict.vpa.key.clone()).or_default().push(verdict));
        verdicts.values_mut().for_each(|pods| pods.sort_by(|a, b| a.pod.key.name.cmp(&b.pod.key.name)));
        Self {
            cluster,
            settings,
            now,
            missing_facts: plan.missing_facts,
            verdicts,
            growth: plan.scale_up,
            nodes,
            groups: listing.groups,
            reviewer,
        }
    }

    /// The closing lines of a report: why the daemon would not carry it out, which stored records it leaves out,
    /// and whether it uses the default settings.
    pub fn caveats(&self) -> Vec<String> {
        let Self { cluster, settings, now, .. } = self;
        let dry_run = settings.dry_run.then(|| "dryRun is on, so nothing shown here is carried out.".into());
        let autoscaler = cluster.cluster_autoscaler(settings, *now).map(StandBy::ClusterAutoscaler);
        let autoscaler = autoscaler.map(|cause| format!("{cause}, so plimsoll adds and removes no node."));
        let defaults = settings.is_default().then(|| "This uses the default settings.".into());
        let unreadable = &cluster.stored().unreadable;
        let unreadable = unreadable.first().map(|first| {
            let count = counted(unreadable.len(), "record");
            format!("This leaves out {count} of the ConfigMap plimsoll-state that cannot be read. The first: {first}")
        });
        [dry_run, autoscaler, unreadable, defaults].into_iter().flatten().collect()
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
