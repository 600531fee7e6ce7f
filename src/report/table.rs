//! The plan as text for a terminal.

use std::{collections::BTreeMap, fmt};

use comfy_table::{ContentArrangement, Table, presets};

use super::{Action, Plan, Workload};
use crate::{
    model::{Field, Resource, counted, printable},
    sizing::Change,
};

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let header = ["VPA", "CONTAINER", "RESOURCE", "REQUEST", "LIMIT"];
        section(f, "Sizes for new pods", &header, self.workloads.iter().flat_map(size_rows))?;

        let notes = self
            .workloads
            .iter()
            .flat_map(|it| it.notes.iter().map(|note| vec![name(it), note.message.clone()]));
        section(f, "Notes", &["VPA", "NOTE"], notes)?;

        section(f, "Running pods", &["POD", "ACTION", "WHY"], self.workloads.iter().flat_map(pod_rows))?;

        let scale_ups = self
            .scale_ups
            .iter()
            .map(|up| vec![up.group.to_string(), format!("{} -> {}", up.from, up.to), up.max.to_string()]);
        section(f, "Nodes to add", &["GROUP", "SIZE", "MAXIMUM"], scale_ups)?;

        let withdrawals =
            self.withdrawals.iter().map(|it| vec![it.group.to_string(), format!("{} -> {}", it.from, it.to)]);
        section(f, "Orders to take back", &["GROUP", "SIZE"], withdrawals)?;
        section(f, "Notes on nodes", &["NOTE"], self.node_notes.iter().map(|note| vec![note.clone()]))?;

        let pending =
            self.pending_pods.iter().map(|pod| (&pod.why.message, format!("{}/{}", pod.namespace, pod.name)));
        section(
            f,
            "Pending pods",
            &["POD", "ANSWER"],
            alike(pending).map(|(message, pods)| vec![pods, message.clone()]),
        )?;

        let unusable =
            self.unusable_groups.iter().map(|group| vec![group.group.to_string(), group.message.clone()]);
        section(f, "Unusable node groups", &["GROUP", "WHY"], unusable)?;

        let count =
            |action| self.workloads.iter().flat_map(|it| &it.pods).filter(|pod| pod.action == action).count();
        let nodes: usize = self.scale_ups.iter().map(|up| (up.to - up.from) as usize).sum();
        let vpas = counted(self.workloads.len(), "VPA");
        let (resizes, evictions) = (counted(count(Action::Resize), "pod"), count(Action::Evict));
        write!(
            f,
            "{vpas}; {resizes} to resize and {evictions} to evict; {} to add.",
            counted(nodes, "node")
        )?;
        if self.dry_run {
            f.write_str(" dryRun is on, so the daemon would only report this.")
        } else {
            Ok(())
        }
    }
}

fn section(
    f: &mut fmt::Formatter<'_>,
    title: &str,
    header: &[&str],
    rows: impl Iterator<Item = Vec<String>>,
) -> fmt::Result {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_content_arrangement(ContentArrangement::Dynamic).set_width(WIDTH);
    table.set_header(header).add_rows(rows.map(|row| row.into_iter().map(|cell| printable(&cell))));
    // Names must stay whole to be copied, so only the last column wraps.
    for column in table.column_iter_mut().take(header.len() - 1) {
        column.set_constraint(comfy_table::ColumnConstraint::ContentWidth);
    }
    if table.is_empty() { Ok(()) } else { write!(f, "{title}\n{}\n\n", table.trim_fmt()) }
}

fn name(workload: &Workload) -> String {
    format!("{}/{}", workload.namespace, workload.vpa)
}

fn size_rows(workload: &Workload) -> impl Iterator<Item = Vec<String>> {
    let of_containers = workload.changes.chunk_by(|a, b| a.index == b.index);
    of_containers.flat_map(move |changes| {
        Resource::ALL.into_iter().filter_map(move |resource| {
            let find =
                |field| changes.iter().find(|change| change.resource == resource && change.field == field);
            let (request, limit) = (find(Field::Request), find(Field::Limit));
            let container = request.or(limit)?.container.to_string();
            Some(vec![name(workload), container, resource.to_string(), step(request), step(limit)])
        })
    })
}

fn step(change: Option<&Change>) -> String {
    change.map_or("unchanged".into(), Change::step)
}

fn pod_rows(workload: &Workload) -> impl Iterator<Item = Vec<String>> {
    let pods = workload
        .pods
        .iter()
        .map(|pod| ((pod.action, &pod.why.message), format!("{}/{}", workload.namespace, pod.name)));
    alike(pods)
        .map(|((action, message), pods)| vec![pods, format!("{action:?}").to_lowercase(), message.clone()])
}

/// Pods with the same answer share a row.
fn alike<K: Ord>(pods: impl Iterator<Item = (K, String)>) -> impl Iterator<Item = (K, String)> {
    let mut groups = BTreeMap::<K, (String, usize)>::new();
    for (answer, pod) in pods {
        groups.entry(answer).and_modify(|(_, more)| *more += 1).or_insert((pod, 0));
    }
    groups.into_iter().map(|(answer, (first, more))| {
        (answer, if more == 0 { first } else { format!("{first} +{more} more") })
    })
}

const WIDTH: u16 = 120;
