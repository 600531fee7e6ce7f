//! A shrink that is being watched, and what is remembered after a shrink has done harm.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Operation, Step};
use crate::model::{Container, Field, Name, Pod, PodSpec, Resource, joined};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Shrink {
    /// The pod that shrinks first.
    pub canary: Name,
    /// The canary's UID, while the canary is to be evicted. Its replacement then becomes the canary.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub evicted_uid: Option<Name>,
    /// Only an unshrunk pod of this template can excuse a fault, because other code has faults of its own.
    pub revision: Name,
    pub cuts: Vec<Cut>,
    /// Harm that waits a moment, in case the unshrunk pods turn out to share it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub suspicion: Option<Harm>,
    /// When the unshrunk pods last shared a fault. What happened until then is not harm.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub excused_until: Option<Timestamp>,
}

/// One request or limit that falls. Amounts are millicores or bytes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cut {
    pub container: Name,
    pub resource: Resource,
    pub field: Field,
    pub from: i64,
    pub to: i64,
    /// What is learnt from the cut holds only for pods with this written value.
    pub written: Option<i64>,
}

/// A shrink that did harm. Until `until`, no pod goes below the sizes that it was cut from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PutBack {
    pub at: Timestamp,
    pub until: Timestamp,
    pub cuts: Vec<Cut>,
    pub harm: Harm,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Harm {
    pub at: Timestamp,
    pub pod: Name,
    pub symptom: Symptom,
}

/// A `Name` is a container's. `usual` is the percentage before the shrink, or among the unshrunk pods.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Symptom {
    OomKill(Name),
    ChildKill(Name),
    Restart(Name),
    LostReadiness,
    StaysUnready,
    Throttled { container: Name, percent: u8, usual: u8 },
    Pressure { container: Name, resource: Resource, percent: u8, usual: u8 },
}

impl Shrink {
    pub fn begin(self, now: Timestamp) -> Operation<Self> {
        Operation::new(self, &[Step::ShrinkCanary, Step::WatchCanary, Step::WatchAll], now)
    }

    pub fn lowers_a_limit(&self) -> bool {
        self.cuts.iter().any(|cut| cut.field == Field::Limit)
    }

    /// Whether this pod is the canary, and still runs at its old size.
    pub fn is_about_to_change(&self, pod: &Pod) -> bool {
        pod.key.name == self.canary
            && pod.is_live()
            && self.evicted_uid.as_ref().is_none_or(|uid| *uid == pod.uid)
            && !self.is_shown_by(pod.applied())
    }

    /// Whether a pod of this size has been shrunk. If limits were cut, a pod that has only lower requests has not.
    pub fn is_shown_by(&self, spec: &PodSpec) -> bool {
        let field = if self.lowers_a_limit() { Field::Limit } else { Field::Request };
        let is_nearer_to_the_cut = |cut: &Cut| {
            cut.value_in(spec).is_some_and(|value| value <= cut.to.midpoint(cut.from) && value < cut.from)
        };
        self.cuts.iter().filter(|cut| cut.field == field).any(is_nearer_to_the_cut)
    }
}

impl Operation<Shrink> {
    /// Whether only the canary may have the new size.
    pub fn is_on_trial(&self) -> bool {
        self.step != Step::WatchAll
    }
}

impl Cut {
    pub fn value_in(&self, spec: &PodSpec) -> Option<i64> {
        spec.container(&self.container)?.amount(self.field, self.resource)
    }

    pub fn is_of_the_same_value(&self, other: &Self) -> bool {
        (&self.container, self.resource, self.field) == (&other.container, other.resource, other.field)
    }

    /// `written` is a container with its written values.
    pub fn applies_to(&self, written: &Container, resource: Resource, field: Field) -> bool {
        (&self.container, self.resource, self.field) == (&written.name, resource, field)
            && self.written == written.amount(field, resource)
    }
}

impl PutBack {
    /// What happened after the shrink. A container that is killed under a limit which was not lowered may well have been
    /// killed without the shrink, although a lower request does make a kill likelier on a node that runs out of memory.
    pub fn cause(&self) -> String {
        let keeps_its_limit = |container: &Name| {
            !self.cuts.iter().any(|cut| {
                (&cut.container, cut.resource, cut.field) == (container, Resource::Memory, Field::Limit)
            })
        };
        match &self.harm.symptom {
            Symptom::OomKill(container) | Symptom::ChildKill(container) if keeps_its_limit(container) => {
                format!(
                    "{}. The shrink had not lowered its memory limit, so it may not be the cause",
                    self.harm
                )
            }
            _ => self.harm.to_string(),
        }
    }
}

impl Symptom {
    pub fn label(&self) -> &'static str {
        match self {
            Self::OomKill(_) | Self::ChildKill(_) => "OomKill",
            Self::Restart(_) => "Restart",
            Self::LostReadiness | Self::StaysUnready => "NotReady",
            Self::Throttled { .. } => "Throttled",
            Self::Pressure { .. } => "Pressure",
        }
    }
}

impl fmt::Display for Cut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { container, resource, field, from, to, .. } = self;
        write!(
            f,
            "{container} {resource} {} {} -> {}",
            field.name(),
            resource.roughly(*from),
            resource.roughly(*to)
        )
    }
}

impl fmt::Display for Harm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { at, pod, symptom } = self;
        write!(f, "at {at:.0}, ")?;
        match symptom {
            Symptom::OomKill(container) => write!(f, "{container} in pod {pod} was OOM-killed"),
            Symptom::ChildKill(container) => {
                write!(f, "a process of {container} in pod {pod} ran out of memory")
            }
            Symptom::Restart(container) => {
                write!(f, "{container} in pod {pod} stopped and had to be restarted")
            }
            Symptom::LostReadiness => write!(f, "pod {pod} stopped being Ready"),
            Symptom::StaysUnready => write!(f, "pod {pod} had still not become Ready"),
            Symptom::Throttled { container, percent, usual } => write!(
                f,
                "{container} in pod {pod} was throttled in {percent}% of its CPU periods, against {usual}% at the old size"
            ),
            Symptom::Pressure { container, resource, percent, usual } => write!(
                f,
                "{container} in pod {pod} waited for {resource} {percent}% of the time, against {usual}% at the old size"
            ),
        }
    }
}

impl fmt::Display for PutBack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (cause, cuts, until) = (self.cause(), joined(&self.cuts, ", "), self.until);
        write!(
            f,
            "a fault followed a shrink: {cause}. The shrink ({cuts}) is not tried again before {until:.0}"
        )
    }
}
