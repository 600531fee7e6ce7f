//! One pass of the updater and of the scaler, with nothing carried out.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;

use crate::{
    cluster::{Cluster, StandBy},
    config::Settings,
    model::{Key, Name, NodeGroups, Pod},
    plan::{
        resize::{self, Facts, UpdaterState, Verdict},
        scale_down::{self, NodeVerdict},
        scale_up,
    },
    providers,
};

pub struct Forecast {
    /// With what that pass would have learnt.
    pub cluster: Cluster,
    pub settings: Arc<Settings>,
    pub now: Timestamp,
    /// By VPA, and then by the pod's name.
    pub verdicts: BTreeMap<Key, Vec<Verdict>>,
    /// `None` without a provider.
    pub growth: Option<scale_up::Plan>,
    /// By the name of every node.
    pub nodes: BTreeMap<Name, NodeVerdict>,
    groups: NodeGroups,
    before_growth: Cluster,
}

impl Forecast {
    pub fn new(cluster: &Cluster, settings: Arc<Settings>, facts: &Facts, now: Timestamp) -> Self {
        let groups = settings.nodes.has_provider().then(|| providers::known_groups(cluster, &settings.nodes));
        let decide = |before: &Cluster| {
            let growth = groups.as_ref().map(|groups| scale_up::plan(before, &settings, groups, now));
            let after = before.with_state(growth.as_ref().map(|it| it.state.clone()).unwrap_or_default());
            (resize::plan(&after, &settings, facts, now), growth, after)
        };
        let mut memory = UpdaterState::recall(cluster);
        let mut before_growth = memory.review(cluster, &settings, now);
        let (mut all, mut growth, mut cluster) = decide(&before_growth);
        // The updater's demands go to the scaler, and its answers back.
        memory.note_demands(&all, now);
        if memory.updates.demands().ne(cluster.updates().demands()) {
            before_growth = cluster.with_updates(memory.updates);
            (all, growth, cluster) = decide(&before_growth);
        }
        let mut verdicts = BTreeMap::<_, Vec<Verdict>>::new();
        all.into_iter().for_each(|it| verdicts.entry(it.vpa.key.clone()).or_default().push(it));
        verdicts.values_mut().for_each(|pods| pods.sort_by(|a, b| a.pod.key.name.cmp(&b.pod.key.name)));
        let (groups, none) = (groups.unwrap_or_default(), scale_up::Plan::default());
        let nodes =
            scale_down::review((&cluster, &groups, growth.as_ref().unwrap_or(&none)), &settings, facts, now)
                .verdicts;
        Self { cluster, settings, now, verdicts, growth, nodes, groups, before_growth }
    }

    /// The closing lines of a report: what keeps the daemon from carrying it out, and whose settings it uses.
    pub fn caveats(&self) -> Vec<String> {
        let Self { cluster, settings, now, .. } = self;
        let dry_run = settings.dry_run.then(|| "dryRun is on, so nothing shown here is carried out.".into());
        let autoscaler = cluster.cluster_autoscaler(settings, *now).map(StandBy::ClusterAutoscaler);
        let autoscaler = autoscaler.map(|cause| format!("{cause}, so plimsoll adds and removes no node."));
        let defaults = settings.is_default().then(|| "This uses the default settings.".into());
        [dry_run, autoscaler, defaults].into_iter().flatten().collect()
    }

    pub fn verdicts_of(&self, vpa: &Key) -> &[Verdict] {
        self.verdicts.get(vpa).map_or(&[], Vec::as_slice)
    }

    /// What each group's next node holds against a pending pod.
    pub(super) fn survey(&self, pod: &Pod) -> Vec<scale_up::Verdict> {
        scale_up::survey(&self.before_growth, &self.settings, &self.groups, &pod.key, self.now)
    }
}
