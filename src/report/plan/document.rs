//! Turns a plan into tables.

use std::collections::BTreeMap;

use super::{Node, Plan, Workload, workload::Action};
use crate::{
    api::UpdateMode,
    model::{Key, Resource, counted},
    report::{Document, Size, Tone},
};

impl Plan {
    pub fn document(&self) -> Document {
        let mut page = Document::default();
        self.add_sizes(&mut page);

        self.add_notes(&mut page);

        let pods = self
            .workloads
            .iter()
            .filter(|workload| workload.vpa.is_some())
            .flat_map(|workload| workload.pod_rows(false));
        page.add_toned("Running pods", &["Pod", "Action", "Why"], pods);

        let scale_ups = self.scale_ups.iter();
        let scale_ups = scale_ups
            .map(|up| vec![up.group.to_string(), format!("{} -> {}", up.from, up.to), up.max.to_string()]);
        page.add("Nodes to add", &["Group", "Size", "Maximum"], scale_ups);

        let withdrawals = self
            .withdrawals
            .iter()
            .map(|order| vec![order.group.to_string(), format!("{} -> {}", order.from, order.to)]);
        page.add("Orders to take back", &["Group", "Size"], withdrawals);
        let nodes = self.nodes.iter().filter(|_| self.scales_down);
        let nodes = nodes.map(|Node { name, summary }| {
            ((summary.tone, summary.action, &summary.why.message), name.to_string())
        });
        let nodes = merge_rows(nodes)
            .map(|((tone, action, why), nodes)| (tone, vec![nodes, action.into(), why.clone()]));
        page.add_toned("Nodes", &["Node", "Action", "Why"], nodes);
        page.add("Notes on nodes", &["Note"], self.node_notes.iter().map(|note| vec![note.clone()]));

        let pending =
            self.pending_pods.iter().map(|pod| (&pod.why.message, format!("{}/{}", pod.namespace, pod.name)));
        page.add(
            "Pending pods",
            &["Pod", "Answer"],
            merge_rows(pending).map(|(message, pods)| vec![pods, message.clone()]),
        );

        let spare_room = self
            .spare_room
            .iter()
            .map(|it| vec![format!("{}/{}/{}", it.kind, it.namespace, it.name), it.why.message.clone()]);
        page.add("Room for pods that do not exist yet", &["Object", "Answer"], spare_room);

        let unusable =
            self.unusable_groups.iter().map(|group| vec![group.group.to_string(), group.message.clone()]);
        page.add("Unusable node groups", &["Group", "Why"], unusable);

        let namespaces = self.namespaces.iter().filter(|_| self.namespaces.len() > 1).map(|it| {
            let changes = Resource::ALL.map(|resource| {
                let [from, to] = [it.totals.of(resource).current, it.totals.of(resource).proposed]
                    .map(|it| resource.roughly(it));
                if from == to { from } else { format!("{from} -> {to}") }
            });
            [[it.name.to_string(), it.workloads.to_string()], changes].concat()
        });
        page.add("Requests by namespace", &["Namespace", "Workloads", "CPU", "Memory"], namespaces);

        let totals = Resource::ALL.map(|resource| {
            let total = self.totals.of(resource);
            let amounts = [total.current, total.proposed, total.reclaimed, total.needed];
            [&[resource.to_string()][..], &amounts.map(|amount| resource.roughly(amount))].concat()
        });
        let header = ["Resource", "Current", "Proposed", "Reclaimed", "Growth"];
        page.add(
            "Requests of all these pods",
            &header,
            totals.into_iter().filter(|_| !self.workloads.is_empty()),
        );

        self.forecast.add_tables(&mut page);

        page.closing.push(self.summary());
        page.closing.extend(self.forecast.summary().chain(self.left_out()));
        page.closing.extend(self.caveats.iter().cloned());
        page
    }

    /// A note that many workloads share is one row, and comes last.
    fn add_notes(&self, page: &mut Document) {
        let notes = self
            .workloads
            .iter()
            .flat_map(|it| it.notes.iter().map(|note| (&note.message, it.full_name.clone())));
        let mut counts = BTreeMap::<_, usize>::new();
        notes.clone().for_each(|(message, _)| *counts.entry(message).or_default() += 1);
        let (own, shared): (Vec<_>, Vec<_>) =
            notes.partition(|(message, _)| counts[message] <= MAX_REPEATS_OF_A_NOTE);
        let rows = own.into_iter().chain(merge_rows(shared.into_iter()));
        page.add(
            "Notes",
            &["Workload", "Note"],
            rows.map(|(message, workloads)| vec![workloads, message.clone()]),
        );
    }

    /// What `--all-workloads` would add.
    fn left_out(&self) -> Option<String> {
        let idle_modes = [UpdateMode::Off, UpdateMode::Initial].map(|mode| Some(mode.to_string()));
        let idle = self
            .workloads
            .iter()
            .filter(|it| idle_modes.contains(&it.update_mode) && it.totals.saving() != 0);
        match idle.count() {
            _ if self.sizes_all => None,
            0 => self
                .workloads
                .is_empty()
                .then(|| "--all-workloads proposes sizes for workloads without a VPA.".into()),
            count => Some(format!(
                "The forecast keeps the present size of {} in mode Off or Initial. Add --all-workloads to see what \
                 the proposed sizes would save.",
                counted(count, "workload")
            )),
        }
    }

    /// A column of usage is left out if it would be empty.
    fn add_sizes(&self, page: &mut Document) {
        let sizes = || {
            self.workloads.iter().flat_map(|workload| workload.sizes.iter().map(move |size| (workload, size)))
        };
        let columns: [(_, fn(&Size) -> _); 2] =
            [("Used now", |it| it.usage.now), ("Used p95", |it| it.usage.p95)];
        let used: Vec<_> =
            columns.into_iter().filter(|(_, value)| sizes().any(|(_, size)| value(size).is_some())).collect();
        let rows = sizes().map(|(workload, size)| {
            let [container, resource, request, limit] = size.cells();
            let used =
                used.iter().map(|(_, value)| value(size).map_or("unknown".into(), |it| size.show(Some(it))));
            let names = [workload.full_name.clone(), workload.replicas.to_string(), container, resource];
            names.into_iter().chain(used).chain([request, limit]).collect()
        });
        let header = ["Workload", "Pods", "Container", "Resource"]
            .into_iter()
            .chain(used.iter().map(|(title, _)| *title));
        page.add(
            "Sizes, current -> proposed, the largest saving first",
            &Vec::from_iter(header.chain(["Request", "Limit"])),
            rows,
        );
    }

    fn summary(&self) -> String {
        let count = |action| {
            self.workloads
                .iter()
                .flat_map(|workload| &workload.pods)
                .filter(|pod| pod.action == action)
                .count()
        };
        let nodes = counted(self.scale_ups.iter().map(|up| (up.to - up.from) as usize).sum(), "node");
        let vpas = self.workloads.iter().filter(|workload| workload.vpa.is_some()).count();
        let others = match self.workloads.len() - vpas {
            0 => String::new(),
            others => format!(", and {} without a VPA", counted(others, "workload")),
        };
        let (resizes, evictions) = (counted(count(Action::Resize), "pod"), count(Action::Evict));
        let [now, later] = ["remove", "wait"]
            .map(|action| self.nodes.iter().filter(|it| it.summary.action == action).count());
        let unneeded = match later {
            _ if !self.scales_down => String::new(),
            0 => format!(" and {now} to remove now"),
            _ => format!(", {now} to remove now and {later} after a wait"),
        };
        format!(
            "{}{others}; {resizes} to resize and {evictions} to evict; {nodes} to add{unneeded}.",
            counted(vpas, "VPA")
        )
    }
}

impl Workload {
    /// Table rows with each pod's action and its reason. With `with_next`, the rows also say what happens next, and
    /// omit the namespace.
    pub fn pod_rows(&self, with_next: bool) -> impl Iterator<Item = (Tone, Vec<String>)> {
        let namespace = if with_next { "" } else { &self.namespace };
        let pods = self.pods.iter().map(move |pod| {
            let name = Key::new(namespace, pod.name.clone()).to_string();
            ((pod.action, pod.tone, &pod.why.message, pod.next.as_ref().filter(|_| with_next)), name)
        });
        merge_rows(pods).map(|((action, tone, why, next), pods)| {
            let why = next.map_or(why.clone(), |next| format!("{why}. {next}"));
            (tone, vec![pods, action.to_string(), why])
        })
    }
}

const MAX_REPEATS_OF_A_NOTE: usize = 3;

/// Merges the names of the objects that have the same key into one cell, such as `web-0 +2 more`.
fn merge_rows<K: Ord>(names: impl Iterator<Item = (K, String)>) -> impl Iterator<Item = (K, String)> {
    let mut groups = BTreeMap::<K, (String, usize)>::new();
    for (key, name) in names {
        groups.entry(key).and_modify(|(_, more)| *more += 1).or_insert((name, 0));
    }
    groups
        .into_iter()
        .map(|(key, (first, more))| (key, if more == 0 { first } else { format!("{first} +{more} more") }))
}
