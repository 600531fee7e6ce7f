//! Turns an explanation into tables.

use super::{Container, Derivation, Explanation, History, PendingPod};
use crate::{
    model::{Resource, counted, joined, rough_duration},
    report::{Document, Size, Tone, plan::Workload},
};

impl Explanation {
    pub fn document(&self) -> Document {
        let mut page = Document::default();
        page.opening.push(self.heading());
        self.pending_pod.iter().for_each(|pod| pod.describe(&mut page));
        self.containers.iter().for_each(|container| container.describe(&mut page));
        let rows = self.pods_by_size.iter().flat_map(|(pods, sizes)| {
            sizes.rows.iter().map(|size| {
                [pods.clone()].into_iter().chain(size.cells()).chain([size.written_cell()]).collect()
            })
        });
        let header = [&["Pod"][..], &Size::HEADER, &["Written request / limit"]].concat();
        page.add("The pods differ in size, current -> proposed", &header, rows);
        if let Some(workload) = self.workload.as_ref().filter(|_| self.pods_by_size.is_empty()) {
            let rows = workload
                .sizes
                .iter()
                .map(|size| size.cells().into_iter().chain([size.written_cell()]).collect());
            page.add(
                "Size, current -> proposed",
                &[&Size::HEADER[..], &["Written request / limit"]].concat(),
                rows,
            );
        }
        let notes = self.workload.iter().flat_map(|workload| &workload.notes).chain(&self.notes);
        page.add(
            "Caps and notes",
            &["Reason", "Note"],
            notes.map(|note| vec![note.reason.clone(), note.message.clone()]),
        );
        let pods = self.workload.iter().flat_map(|workload| workload.pod_rows(true));
        page.add_toned("What happens next", &["Pod", "Action", "Why, and when"], pods);
        self.node.iter().for_each(|node| node.describe(&mut page));
        self.past.describe(&mut page);
        page.closing.clone_from(&self.caveats);
        page
    }

    fn heading(&self) -> String {
        let subject = &self.subject;
        match &self.workload {
            Some(Workload { vpa: Some(vpa), full_name, .. }) if self.is_target_missing => {
                format!("The VPA {vpa} targets {full_name}, which does not exist.")
            }
            Some(Workload { vpa: Some(vpa), update_mode: Some(mode), full_name, .. }) => {
                let is_whole_workload = full_name == subject || subject.starts_with("VerticalPodAutoscaler/");
                let of = if is_whole_workload { String::new() } else { format!("{subject} of ") };
                format!("{of}{full_name} is under the VPA {vpa}, in mode {mode}.")
            }
            Some(_) => format!("{subject} has no VPA. This is what a VPA would recommend."),
            None => subject.clone(),
        }
    }
}

impl Container {
    fn describe(&self, page: &mut Document) {
        let history = self.history.as_ref().map(History::summary).unwrap_or_default();
        let rows = Resource::ALL.into_iter().flat_map(|resource| {
            let rows = self.resources[resource].iter().flat_map(move |derivation| derivation.rows(resource));
            rows.map(move |(amount, why)| vec![resource.to_string(), amount, why])
        });
        page.add(&format!("Container {}{history}", self.name), &["Resource", "Amount", "Step"], rows);
    }
}

impl History {
    fn summary(&self) -> String {
        let span = self.first_sample.zip(self.last_sample).map(|(first, last)| {
            format!(" over {}, the last at {last:.0}", rough_duration(last.duration_since(first)))
        });
        let learning = joined(
            Resource::ALL.into_iter().filter(|resource| self.serving[*resource] != self.model),
            " and ",
        );
        let fallback = (!learning.is_empty())
            .then(|| format!(", which is still learning, so classic is used for {learning}"));
        let samples = counted(self.samples.try_into().unwrap_or(usize::MAX), "sample");
        format!(
            ": {samples}{}; model {}{}",
            span.unwrap_or_default(),
            self.model,
            fallback.unwrap_or_default()
        )
    }
}

impl Derivation {
    fn rows(&self, resource: Resource) -> Vec<(String, String)> {
        let mut rows: Vec<_> =
            self.steps.iter().map(|step| (resource.roughly(step.amount), step.why.message.clone())).collect();
        let bounds = self.lower_bound.zip(self.upper_bound).map(|(lower, upper)| {
            let [lower, upper] = [lower, upper].map(|bound| resource.roughly(bound));
            format!(", with bounds of {lower} and {upper}")
        });
        rows.push((resource.roughly(self.target), format!("is the target{}", bounds.unwrap_or_default())));
        rows.extend(
            self.used_now.map(|used| (resource.roughly(used), "is the most that one pod uses now".into())),
        );
        rows
    }
}

impl PendingPod {
    fn describe(&self, page: &mut Document) {
        let rows = self.scheduler.iter().map(|message| vec!["kube-scheduler".into(), message.to_string()]);
        let rows = rows.chain([vec!["plimsoll".into(), self.why.message.clone()]]);
        page.add(&format!("Pod {} has no node", self.name), &["Who", "Says"], rows);
        let groups = self.groups.iter().flat_map(|group| {
            let row = |tone, message: &str| (tone, vec![group.group.to_string(), message.into()]);
            let fits = group
                .obstacles
                .is_empty()
                .then(|| row(Tone::Active, "none: the pod would fit on a new node of this group"));
            group
                .obstacles
                .iter()
                .map(|obstacle| row(Tone::Plain, &obstacle.message))
                .chain(fits)
                .collect::<Vec<_>>()
        });
        page.add_toned("Every node group", &["Group", "Obstacle"], groups);
    }
}
