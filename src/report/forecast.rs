//! What the planner would do now, with nothing carried out.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;

use crate::{
    cluster::{Cluster, StandBy},
    config::Settings,
    model::{Key, Name, NodeGroups, Pod, counted},
    plan::{
        Checks, Facts, GroupListing, Inputs, Plan, Planner, PodScope, Task, resize::PodVerdict,
        scale_down::NodeVerdict, scale_up,
    },
    providers,
};

pub struct Forecast {
    /// With what the planner would have learnt.
    pub cluster: Cluster,
    pub settings: Arc<Settings>,
    pub now: Timestamp,
    /// What the verdicts lack.
    pub checks: Checks,
    /// By VPA, and then by the pod's name.
    pub verdicts: BTreeMap<Key, Vec<PodVerdict>>,
    /// `None` without a provider.
    pub growth: Option<scale_up::Plan>,
    /// By the name of every node.
    pub nodes: BTreeMap<Name, NodeVerdict>,
    groups: NodeGroups,
}

impl Forecast {
    pub fn new(cluster: &Cluster, settings: Arc<Settings>, facts: &Facts, now: Timestamp) -> Self {
        let listing = GroupListing {
            groups: providers::known_groups(cluster, &settings.nodes),
            ..GroupListing::default()
        };
        let (mut planner, inputs) =
            (Planner::new(cluster, Timestamp::MIN), Inputs { cluster, settings: &settings, facts, now });
        let round = |planner: &mut Planner| Plan {
            scale_up: planner.step(inputs, Task::AddNodes(&listing)).scale_up,
            ..planner.step(inputs, Task::UpdatePods(PodScope::AllPods))
        };
        let mut plan = round(&mut planner);
        // The daemon would go on at once to find nodes for these replacements.
        if planner.news().replacements_begun > 0 {
            plan = round(&mut planner);
        }
        let cluster = planner.view(cluster, now);
        let review = planner.reviewer(inputs.cluster, &listing, now).review(&settings);
        let nodes = planner.step(inputs, Task::RemoveNodes(&listing, &review)).nodes;

        let mut verdicts = BTreeMap::<_, Vec<PodVerdict>>::new();
        plan.pods.into_iter().for_each(|it| verdicts.entry(it.vpa.key.clone()).or_default().push(it));
        verdicts.values_mut().for_each(|pods| pods.sort_by(|a, b| a.pod.key.name.cmp(&b.pod.key.name)));
        Self {
            cluster,
            settings,
            now,
            checks: plan.checks,
            verdicts,
            growth: plan.scale_up,
            nodes,
            groups: listing.groups,
        }
    }

    /// The closing lines of a report: what keeps the daemon from carrying it out, and whose settings it uses.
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

    pub fn verdicts_of(&self, vpa: &Key) -> &[PodVerdict] {
        self.verdicts.get(vpa).map_or(&[], Vec::as_slice)
    }

    /// What each group's next node holds against a pending pod.
    pub(super) fn survey(&self, pod: &Pod) -> Vec<scale_up::GroupRejection> {
        scale_up::survey(&self.cluster, &self.settings, &self.groups, &pod.key, self.now)
    }
}
