//! The difference between two sizes of one pod.

use std::fmt;

use serde::Serialize;

use crate::cluster::Originals;
use crate::model::{Field, Name, PodSpec, Quantity, Resource};

/// A change to one request or limit of one container. `None` means that the value is not set.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Change {
    pub container: Name,
    /// The container's index in [`PodSpec::containers`].
    #[serde(skip)]
    pub index: usize,
    pub resource: Resource,
    pub field: Field,
    pub from: Option<Quantity>,
    pub to: Option<Quantity>,
}

/// Lists the changes by container, with requests before limits. The two specs must have the same containers.
pub fn changes(from: &PodSpec, to: &PodSpec) -> Vec<Change> {
    let mut changes = Vec::with_capacity(4 * from.containers.len());
    for (index, (before, after)) in from.containers.iter().zip(&to.containers).enumerate() {
        for field in Field::ALL {
            for resource in Resource::ALL {
                let [from, to] = [before, after].map(|container| container.resources[field].get(resource));
                if from != to {
                    changes.push(Change { container: before.name.clone(), index, resource, field, from, to });
                }
            }
        }
    }
    changes
}

impl Change {
    /// Formats the old and new values, such as `100m -> 587m`.
    pub fn step(&self) -> String {
        let [from, to] = match (self.from, self.to) {
            (Some(from), Some(to)) => from.format_distinctly(to),
            (from, to) => [from, to].map(|value| value.map_or("none".into(), |value| value.to_string())),
        };
        format!("{from} -> {to}")
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {} {}", self.container, self.resource, self.field.name(), self.step())
    }
}

/// Records the values that these changes replace.
pub fn originals(changes: &[Change]) -> Originals {
    let mut originals = Originals::default();
    changes
        .iter()
        .for_each(|change| originals.record(&change.container, change.field, change.resource, change.from));
    originals
}
