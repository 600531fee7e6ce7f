//! Says how a group's real nodes differ from its declaration, where that difference is what keeps a pod off them.

use super::supply::GroupSupply;
use crate::{fit::Obstacle, model::Name};

/// Each text completes the sentence "its new nodes …".
pub fn differences(supply: &GroupSupply, obstacle: &Obstacle) -> Vec<String> {
    let declared = &supply.group.declared;
    let has_evidence =
        supply.record.learnt.is_some() && !declared.capacity.is_empty() && !declared.is_incomplete;
    let Some(template) = supply.template.as_ref().filter(|_| has_evidence) else { return Vec::new() };
    let label = |(key, value): (&Name, &Name)| match template.labels.value(key) {
        Some(real) => (real != value).then(|| format!("have the label {key}={real}, not {value}")),
        None => Some(format!("lack the label {key}={value}")),
    };
    match obstacle {
        Obstacle::Taint(taint) if !declared.taints.contains(taint) => vec![format!("have the taint {taint}")],
        Obstacle::NodeSelector { key, value } if declared.labels.value(key) == Some(value) => {
            label((key, value)).into_iter().collect()
        }
        Obstacle::NodeAffinity(terms) if terms.iter().any(|term| term.matches_labels(&declared.labels)) => {
            declared.labels.iter().filter_map(label).collect()
        }
        Obstacle::Insufficient { resource, wanted, allocatable, .. } => {
            let promised =
                declared.capacity.get(resource.clone()).map_or(0, |quantity| resource.amount(quantity));
            // Every node has somewhat less CPU and memory allocatable than its machine has.
            let usual = if resource.is_extended() { promised } else { promised / 4 * 3 };
            let [real, whole] = [*allocatable, promised].map(|amount| resource.quantity(amount));
            let differs = *wanted <= promised && *allocatable < usual.min(*wanted);
            differs.then(|| format!("have {real} of {resource}, not {whole}")).into_iter().collect()
        }
        _ => Vec::new(),
    }
}
