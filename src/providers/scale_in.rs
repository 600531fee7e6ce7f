//! Works out the calls that shrink a group, for providers that have no conditional writes.

use super::{ResizeError, ResizeRequest};
use crate::model::{Instance, Name};

#[derive(Debug, PartialEq)]
pub struct ScaleIn<'a> {
    /// The instances to remove. Each removal lowers the target by one.
    pub remove: Vec<&'a Name>,
    /// If the target must fall further after the removals, its value before and after that last change.
    pub lower: Option<(u32, u32)>,
}

impl<'a> ScaleIn<'a> {
    /// `instances` must be freshly read. The target never falls below the number of instances that stay, because
    /// the cloud would then choose which to remove.
    pub fn new(
        ResizeRequest { group, to, to_remove, .. }: ResizeRequest<'a>,
        instances: &[Instance],
    ) -> Result<Self, ResizeError> {
        let present: Vec<_> =
            instances.iter().filter(|instance| !instance.terminating).map(|instance| &instance.id).collect();
        if present.len() > group.target as usize {
            return Err(ResizeError::Changed);
        }
        let max_removals = group.target.saturating_sub(to) as usize;
        let remove: Vec<_> = to_remove.iter().filter(|id| present.contains(id)).take(max_removals).collect();
        if let Some(instance) = instances.iter().find(|it| it.is_protected && remove.contains(&&it.id)) {
            return Err(ResizeError::Refused(format!("instance {} is protected from scale-in", instance.id)));
        }
        let (after_removals, staying) =
            (group.target - remove.len() as u32, (present.len() - remove.len()) as u32);
        let lower =
            Some((after_removals, to.max(staying))).filter(|(after_removals, to)| to < after_removals);
        if remove.is_empty() && lower.is_none() {
            Err(ResizeError::Changed)
        } else {
            Ok(Self { remove, lower })
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{NodeGroup, joined};

    #[test]
    fn only_the_named_instances_are_removed_and_the_target_covers_the_rest() {
        for (target, to, to_remove, expected) in [
            (3, 2, "b", "b"),
            (3, 2, "a,b", "a"),
            (5, 2, "c", "c, then 4 to 2"),
            (5, 1, "", ", then 5 to 3"),
            (3, 2, "leaving", "changed"),
            (2, 1, "a", "changed"),
        ] {
            let instances = ["a", "b", "c", "leaving"].map(|id| Instance {
                id: id.into(),
                terminating: id == "leaving",
                ..Instance::default()
            });
            let (group, to_remove) = (NodeGroup { target, ..NodeGroup::default() }, to_remove.split(','));
            let to_remove: Vec<_> = to_remove.map(Name::from).collect();
            let scale_in = ScaleIn::new(
                ResizeRequest { group: &group, to, to_remove: &to_remove, may_write: &|| true },
                &instances,
            );
            let described = scale_in.map_or("changed".into(), |ScaleIn { remove, lower }| {
                joined(remove, ",") + &joined(lower.map(|(from, to)| format!(", then {from} to {to}")), "")
            });
            assert_eq!(described, expected, "from {target} to {to}");
        }
    }
}
