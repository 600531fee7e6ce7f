//! One workload's part of a plan.

use serde::Serialize;

use crate::{
    api::{Condition, UpdateMode, Vpa},
    cluster::Switch,
    gate::Blocked,
    generate,
    model::{Field, Key, Name, Pod, Resource},
    plan::resize::{self, PodVerdict, Severity, SkipReason, UpdateMethod},
    recommend,
    report::{
        Forecast, Reason, RequestTotals, Size, Sizers, Sizes, Tone, full_name, sizes::request_below_heap,
    },
    sizing::{self, Cap, CapSource, Change},
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(in crate::report) struct Workload {
    #[serde(skip)]
    pub full_name: String,
    pub namespace: Name,
    /// The VPA's name, or `None` if the workload has no VPA.
    pub vpa: Option<Name>,
    pub target: String,
    pub update_mode: Option<String>,
    /// How many pods the totals count.
    pub replicas: usize,
    pub sizes: Vec<Size>,
    pub totals: RequestTotals,
    /// The differences between the size in the pod template and the size that a new pod gets.
    pub changes: Vec<Change>,
    pub notes: Vec<Reason>,
    pub pods: Vec<RunningPod>,
}

#[derive(Serialize)]
pub(in crate::report) struct RunningPod {
    pub name: Name,
    pub action: Action,
    #[serde(flatten)]
    pub why: Reason,
    /// What happens to the pod next and when, or how to unblock its update.
    pub next: Option<String>,
    #[serde(skip)]
    pub tone: Tone,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub(in crate::report) enum Action {
    Evict,
    Resize,
    Keep,
}

impl Workload {
    pub fn new(forecast: &Forecast, Sizers { at_admission, once_started }: &Sizers, vpa: &Vpa) -> Self {
        let cluster = &forecast.cluster;
        // `RecommendationProvided` signals a problem when it is not true, and the other conditions when they are.
        let is_notable = |condition: &&Condition| {
            (condition.status == "True") != (condition.kind == Condition::RECOMMENDATION_PROVIDED)
        };
        let conditions = vpa.status.conditions.iter().filter(is_notable).filter(|condition| {
            !condition.message.is_empty()
                && ![Condition::CAPPED, Condition::OVERLAP, Condition::UPDATE_BLOCKED]
                    .contains(&&*condition.kind)
        });
        let note = |Condition { kind, status, reason, message, .. }: &Condition| {
            Reason::new(if status == "True" { kind } else { reason }, message)
        };
        let mut notes: Vec<_> = conditions.map(note).collect();
        let misconfigurations = recommend::misconfigurations(cluster, &forecast.settings, vpa);
        notes.extend(misconfigurations.into_iter().map(|(reason, message)| Reason::new(reason, message)));
        notes.extend(note_on_mode(forecast, vpa));
        notes.retain(|it| {
            it.reason != Condition::NO_PODS_MATCHED || cluster.planned_replicas(&vpa.target).is_none()
        });
        notes.sort_by(|a, b| a.message.cmp(&b.message));
        notes.dedup_by(|a, b| a.message == b.message);

        let (example, sizes) = (cluster.example_pod(&vpa.target), Sizes::new(cluster, once_started, vpa));
        let sized = example.map(|pod| at_admission.size(pod));
        let mut changes = Vec::new();
        match (example.and_then(|pod| cluster.vpa_for(pod)), sized, sizes.caps) {
            (Some(winner), ..) if winner.key != vpa.key => {
                notes.push(Reason::new(
                    "Overlap",
                    format!("the VPA {} governs these pods instead", winner.key.name),
                ));
            }
            (_, Some(Ok(sized)), _) => {
                changes = sizing::changes(&sized.written, &sized.spec);
                notes.extend(sized.caps.iter().map(|cap| note_on_cap(vpa, cap, &sizes.rows)));
            }
            (_, Some(Err(_)), Ok(caps)) => {
                notes.extend(caps.iter().map(|cap| note_on_cap(vpa, cap, &sizes.rows)))
            }
            (_, Some(Err(_)), Err(untouched)) => notes.push(Reason::new(untouched.label(), untouched)),
            (_, None, _) if notes.is_empty() => {
                notes.push(Reason::new("NoPods", format!("{} was not found", vpa.target)))
            }
            (_, None, _) => {}
        }
        notes.extend(sizes.rows.iter().filter_map(|size| note_on_heap(vpa, example?, size)));
        Self {
            full_name: full_name(&vpa.target),
            namespace: vpa.key.namespace.clone(),
            vpa: (!vpa.is_stand_in()).then(|| vpa.key.name.clone()),
            target: format!("{}/{}", vpa.target.kind.name(), vpa.target.key.name),
            update_mode: (!vpa.is_stand_in()).then(|| vpa.mode().to_string()),
            replicas: sizes.pods,
            sizes: sizes.rows,
            totals: sizes.totals,
            changes,
            notes,
            pods: forecast
                .verdicts_of(&vpa.key)
                .iter()
                .map(|verdict| RunningPod::new(forecast, verdict))
                .collect(),
        }
    }
}

/// Low confidence gives a new pod its written size, but takes no running pod back to that size.
fn note_on_cap(vpa: &Vpa, cap: &Cap, sizes: &[Size]) -> Reason {
    let is_smaller = |size: &Size| {
        (&size.container, size.resource, Field::Request) == (&cap.container, cap.resource, cap.field)
            && size.current.request < Some(cap.given)
    };
    match cap.source {
        CapSource::LowConfidence(_) if sizes.iter().any(is_smaller) => {
            Reason::new(cap.source.label(), format!("a new pod gets {cap}"))
        }
        CapSource::Hpa(_) if vpa.is_stand_in() => Reason::new(
            cap.source.label(),
            format!("{cap}. The daemon would size it by the total demand of the pods"),
        ),
        _ => Reason::new(cap.source.label(), cap),
    }
}

fn note_on_heap(vpa: &Vpa, pod: &Pod, Size { container, resource, proposed, .. }: &Size) -> Option<Reason> {
    let request = proposed.request.filter(|_| *resource == Resource::Memory)?;
    Some(Reason::new("RequestBelowHeap", request_below_heap(vpa, pod, container, request)?))
}

/// Says so if the VPA does not have the mode that a label or a rule was meant to give it.
fn note_on_mode(Forecast { cluster, settings, now, .. }: &Forecast, vpa: &Vpa) -> Option<Reason> {
    let choice = generate::choice_for(cluster, settings, &vpa.target)?;
    let (source, mode) = (choice.source, choice.mode);
    if let Some(problem) = choice.problem() {
        Some(Reason::new("InvalidMode", problem))
    } else if vpa.is_stand_in() {
        let name = Vpa::generated_key(&vpa.target).name;
        let obstacle = match cluster.vpa(&Key::new(vpa.key.namespace.clone(), name.clone())) {
            Some(_) => format!("another VPA has the name {name}"),
            None if cluster.upstream(settings, *now).is_some() => "the upstream VPA is active".into(),
            None => "a VPA in its namespace cannot be read, and may be this workload's".into(),
        };
        Some(Reason::new("VpaNotGenerated", format!("{source} asks for a VPA, but {obstacle}")))
    } else {
        let message = format!(
            "{source} asks for {mode}, but plimsoll yields to the VPA {}; change that VPA, or the program that writes it",
            vpa.key.name
        );
        (mode != vpa.mode() && !vpa.is_generated()).then(|| Reason::new("WrittenVpaGoverns", message))
    }
}

impl RunningPod {
    fn new(
        Forecast { cluster, settings, decided_at, .. }: &Forecast,
        verdict @ PodVerdict { pod, vpa, decision, .. }: &PodVerdict,
    ) -> Self {
        let (action, why) = match decision.as_deref() {
            Ok(resize::Action { update_reason, method, is_surge, .. }) => {
                let order = if *is_surge { "; the new pod starts first" } else { "" };
                let (action, why) = match method {
                    UpdateMethod::Evict(None) => (Action::Evict, format!("{update_reason}{order}")),
                    UpdateMethod::Evict(Some(cause)) => {
                        (Action::Evict, format!("{update_reason}; {cause}{order}"))
                    }
                    UpdateMethod::Resize(_) => (Action::Resize, update_reason.to_string()),
                };
                (action, Reason::new(update_reason.label(), why))
            }
            Err(SkipReason::Mode(UpdateMode::Off)) if vpa.is_stand_in() => {
                (Action::Keep, Reason::new("NoVpa", "it has no VPA"))
            }
            Err(skip_reason) => (Action::Keep, Reason::new(skip_reason.label(), skip_reason)),
        };
        let tone = match decision {
            Ok(_) => Tone::Active,
            Err(skip_reason) if skip_reason.severity() == Severity::Blocked => Tone::Blocked,
            Err(_) => Tone::Plain,
        };
        let decided = decided_at.filter(|_| decision.is_ok() && !settings.dry_run);
        let next = decided.map(|at| format!("The updater decided that at {at:.0}.")).or_else(|| {
            let pause = cluster.switched_on(Switch::Paused, settings, Some(vpa), pod);
            let is_the_reason = matches!(decision, Err(SkipReason::Gate(Blocked::Paused(_))));
            let pause = pause.filter(|_| decision.is_err() && !is_the_reason);
            pause.map(|by| format!("It is also paused: {by}.")).or_else(|| verdict.advice(settings))
        });
        Self { name: pod.key.name.clone(), action, why, next, tone }
    }
}

impl std::fmt::Display for Action {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}
