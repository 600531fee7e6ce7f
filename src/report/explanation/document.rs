//! An explanation for a person to read.

use super::{Container, Derivation, Explanation, History, NodeUse, PendingPod};
use crate::{
    model::{Resource, counted, joined, rough_duration},
    report::{Document, Size, Tone, node::NodeSummary, plan::Workload},
};

impl Explanation {
    pub fn document(&self) -> Document {
        let mut page = Document::default();
        page.opening.push(self.heading());
        self.pending_pod.iter().for_each(|pod| pod.describe(&mut page));
        self.containers.iter().for_each(|container| container.describe(&mut page));
        if let Some(workload) = &self.workload {
            page.add(
                "Size, current -> proposed",
                &Size::HEADER,
                workload.sizes.iter().map(|it| it.cells().into()),
            );
        }
        let notes = self.workload.iter().flat_map(|it| &it.notes).chain(&self.notes);
        page.add(
            "Caps and notes",
            &["Reason", "Note"],
            notes.map(|it| vec![it.reason.clone(), it.message.clone()]),
        );
        let pods = self.workload.iter().flat_map(|it| it.pod_rows(true));
        page.add_toned("What happens next", &["Pod", "Action", "Why, and when"], pods);
        self.node.iter().for_each(|node| node.describe(&mut page));
        page.closing.clone_from(&self.caveats);
        page
    }

    fn heading(&self) -> String {
        let subject = &self.subject;
        match &self.workload {
            Some(Workload { vpa: Some(vpa), update_mode: Some(mode), full_name, .. }) => {
                let is_whole = full_name == subject || subject.starts_with("VerticalPodAutoscaler/");
                let of = if is_whole { String::new() } else { format!("{subject} of ") };
                format!("{of}{full_name} is under the VPA {vpa}, in mode {mode}.")
            }
            Some(_) => format!("{subject} has no VPA. This is what one would recommend."),
            None => subject.clone(),
        }
    }
}

impl Container {
    fn describe(&self, page: &mut Document) {
        let basis = self.history.as_ref().map(History::summary).unwrap_or_default();
        let rows = Resource::ALL.into_iter().flat_map(|resource| {
            let rows = self.resources[resource].iter().flat_map(move |it| it.rows(resource));
            rows.map(move |(amount, why)| vec![resource.to_string(), amount, why])
        });
        page.add(&format!("Container {}{basis}", self.name), &["Resource", "Amount", "Step"], rows);
    }
}

impl History {
    fn summary(&self) -> String {
        let span = self.first_sample.zip(self.last_sample).map(|(first, last)| {
            format!(" over {}, the last at {last:.0}", rough_duration(last.duration_since(first)))
        });
        let lagging = joined(Resource::ALL.into_iter().filter(|it| self.serving[*it] != self.model), " and ");
        let until = (!lagging.is_empty())
            .then(|| format!(", which is still learning, so classic serves for {lagging}"));
        let samples = counted(self.samples.try_into().unwrap_or(usize::MAX), "sample");
        format!(": {samples}{}; model {}{}", span.unwrap_or_default(), self.model, until.unwrap_or_default())
    }
}

impl Derivation {
    fn rows(&self, resource: Resource) -> Vec<(String, String)> {
        let mut rows: Vec<_> =
            self.steps.iter().map(|it| (resource.roughly(it.amount), it.why.message.clone())).collect();
        let bounds = self.lower_bound.zip(self.upper_bound).map(|(lower, upper)| {
            let [lower, upper] = [lower, upper].map(|it| resource.roughly(it));
            format!(", with bounds of {lower} and {upper}")
        });
        rows.push((resource.roughly(self.target), format!("is the target{}", bounds.unwrap_or_default())));
        rows
    }
}

impl PendingPod {
    fn describe(&self, page: &mut Document) {
        let words = self.scheduler.iter().map(|words| vec!["kube-scheduler".into(), words.to_string()]);
        let words = words.chain([vec!["plimsoll".into(), self.why.message.clone()]]);
        page.add(&format!("Pod {} has no node", self.name), &["Who", "Says"], words);
        let groups = self.groups.iter().flat_map(|it| {
            let row = |tone, words: &str| (tone, vec![it.group.to_string(), words.into()]);
            let fits = it
                .obstacles
                .is_empty()
                .then(|| row(Tone::Active, "none: a new node of it would take the pod"));
            it.obstacles
                .iter()
                .map(|obstacle| row(Tone::Plain, &obstacle.message))
                .chain(fits)
                .collect::<Vec<_>>()
        });
        page.add_toned("Every node group", &["Group", "Obstacle"], groups);
    }
}

impl NodeUse {
    fn describe(&self, page: &mut Document) {
        let states =
            [Some(if self.ready { "Ready" } else { "not Ready" }), self.cordoned.then_some("cordoned")];
        let group = self
            .summary
            .group
            .as_ref()
            .map_or("no group that plimsoll knows".into(), |it| format!("group {it}"));
        let (states, pods) = (joined(states.into_iter().flatten(), " and "), counted(self.pods, "pod"));
        page.opening.push(format!("It is {states}, runs {pods}, and belongs to {group}."));
        let NodeSummary { action, why, tone, .. } = &self.summary;
        page.add_toned(
            "What happens next",
            &["Action", "Why"],
            [(*tone, vec![action.to_string(), why.message.clone()])],
        );
        let rows = Resource::ALL.map(|resource| {
            let amounts =
                [self.allocatable, self.requested, self.proposed].map(|it| resource.roughly(it[resource]));
            [&[resource.to_string()][..], &amounts].concat()
        });
        page.add("Room", &["Resource", "Allocatable", "Requested", "Once resized"], rows);
    }
}
