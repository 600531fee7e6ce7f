//! Finds nodes for the replacements of pods that are still running.
//!
//! Replacements are packed after the pending pods, so they never delay or displace a pending pod.

use std::{collections::BTreeMap, sync::Arc};

use super::{Plan, Refusal, demand::PodClass, expanders::Expanders, pack::Packer, rejection, supply::Origin};
use crate::{
    cluster::Cluster,
    fit::IncomingPod,
    model::{Key, Name},
    sizing::Sizer,
};

/// Where a replacement can run. Each `Name` is the id of a group.
#[derive(Clone, Debug, PartialEq)]
pub enum ReplacementFit {
    /// The replacement fits a node that can take pods now.
    Fits,
    ToOrder(Name),
    Coming(Name),
    /// Other pods have filled the node that was ordered for the replacement.
    RoomTaken(Name),
    Refused(Arc<Refusal>),
}

impl ReplacementFit {
    /// The group whose next node the replacement waits for.
    pub fn group(&self) -> Option<&Name> {
        if let Self::ToOrder(group) | Self::Coming(group) = self { Some(group) } else { None }
    }
}

impl<'a> Packer<'a, '_> {
    pub fn place_replacements(
        &mut self,
        cluster: &'a Cluster,
        sizer: &Sizer,
        expanders: &Expanders,
        Plan { unusable, stand_by, records, .. }: &Plan,
    ) -> BTreeMap<Key, ReplacementFit> {
        let (mut classes, mut by_pod) = (Vec::new(), BTreeMap::new());
        for (vpa, operation) in &cluster.state().replacements {
            let key = Key::new(vpa.namespace.clone(), operation.target.pod.clone());
            let Some(pod) = cluster.pod(&key).filter(|pod| pod.is_live()) else { continue };
            if !operation.target.is_surge {
                self.projection.remove_but_hold_room(pod);
            }
            let order = operation.target.order.as_ref().filter(|order| !order.has_failed(records));
            let incoming = IncomingPod::like(cluster, pod, sizer.largest_admitted_spec(pod));
            classes.push(PodClass { pods: vec![pod], may_order: order.is_none(), ..PodClass::new(incoming) });
            by_pod.insert(&pod.key, (vpa, order));
        }

        let (batches, mut replacement_fits) = (self.pack(classes, expanders, false), BTreeMap::new());
        for (class, hosts) in batches.iter().flat_map(|batch| batch.classes.iter().zip(&batch.places)) {
            let Some((vpa, order)) = by_pod.remove(&class.incoming.pod.key) else { continue };
            let replacement_fit = match (hosts.first().map(|host| self.origins[*host]), order) {
                (Some(None), _) => ReplacementFit::Fits,
                (Some(Some((at, Origin::ToOrder))), _) => {
                    match stand_by.clone().zip(self.supplies[at].scale_up()) {
                        Some((cause, scale_up)) => {
                            ReplacementFit::Refused(Refusal::StandingBy(scale_up, cause).into())
                        }
                        None => ReplacementFit::ToOrder(self.supplies[at].group.id.clone()),
                    }
                }
                (Some(Some((at, _))), _) => ReplacementFit::Coming(self.supplies[at].group.id.clone()),
                // While the group cannot be listed, its node may still be coming.
                (None, Some(order)) if self.supplies.iter().all(|supply| supply.group.id != order.group) => {
                    ReplacementFit::Coming(order.group.clone())
                }
                (None, Some(order)) => ReplacementFit::RoomTaken(order.group.clone()),
                (None, None) => {
                    let (node_filter, pod) =
                        (self.projection.node_filter(&class.incoming), &class.incoming.pod);
                    let refusal = rejection::refusal(&node_filter, pod, self.supplies, self.totals, unusable);
                    ReplacementFit::Refused(refusal.into())
                }
            };
            replacement_fits.insert(vpa.clone(), replacement_fit);
        }
        replacement_fits
    }
}
