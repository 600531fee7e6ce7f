//! The updater's demands: a node for the replacement of a pod that is still running.
//!
//! They are packed after the pending pods, and so never delay or displace one.

use std::collections::BTreeMap;

use super::{Plan, demand::Class, expanders::Expanders, pack::Packer, supply::Origin, verdict};
use crate::{
    cluster::Cluster,
    fit::{Guest, Search},
    model::{Key, Name},
    sizing::Sizer,
    state::{Outlook, Reply},
};

impl<'a> Packer<'a, '_> {
    pub fn answer_demands(
        &mut self,
        cluster: &'a Cluster,
        sizer: &Sizer,
        expanders: &Expanders,
        Plan { unusable: broken, stand_by, .. }: &Plan,
    ) -> BTreeMap<Key, Reply> {
        let (mut classes, mut asked) = (Vec::new(), BTreeMap::new());
        for (vpa, demand) in cluster.updates().demands() {
            let key = Key::new(vpa.namespace.clone(), demand.pod.clone());
            let Some(pod) = cluster.pod(&key).filter(|pod| pod.is_live()) else { continue };
            self.projection.leave_only_the_room_of(pod);
            let ordered = cluster.state().reply(vpa, demand).and_then(|reply| reply.ordered.clone());
            let ordered = ordered.filter(|(group, at)| {
                let supply = self.supplies.iter().find(|supply| supply.group.id == *group);
                supply.is_none_or(|it| it.record.backoff.as_ref().is_none_or(|backoff| backoff.failed < *at))
            });
            let guest = Guest::like(cluster, pod, sizer.largest_admitted_spec(pod)).into();
            let may_order = ordered.is_none();
            classes.push(Class { guest, pods: vec![pod], placed: 0, search: Search::default(), may_order });
            asked.insert(&pod.key, (vpa, Reply { since: demand.since, outlook: Outlook::Fits, ordered }));
        }

        let cohorts = self.pack(classes, expanders);
        let limits: Vec<_> = self.supplies.iter().map(|supply| supply.limits(self.totals)).collect();
        for (class, hosts) in cohorts.iter().flat_map(|cohort| cohort.classes.iter().zip(&cohort.places)) {
            let Some((_, reply)) = asked.get_mut(&class.guest.pod.key) else { continue };
            reply.outlook = match (hosts.first().map(|host| self.origins[*host]), &reply.ordered) {
                (Some(None), _) => Outlook::Fits,
                (Some(Some((supply, Origin::ToOrder))), _) if let Some(cause) = stand_by => Outlook::Refused(
                    format!("group {} should grow, but {cause}", self.supplies[supply].group.id).into(),
                ),
                (Some(Some((supply, _))), _) => Outlook::Coming(self.supplies[supply].group.id.clone()),
                (None, Some((group, _))) => Outlook::RoomTaken(group.clone()),
                (None, None) => {
                    let judge = self.projection.judge(&class.guest);
                    let words = verdict::refusal(&judge, &class.guest.pod, self.supplies, &limits, broken)
                        .to_string();
                    Outlook::Refused(Name::from(&words[..words.floor_char_boundary(LONGEST_REFUSAL)]))
                }
            };
        }
        asked.into_values().map(|(vpa, reply)| (vpa.clone(), reply)).collect()
    }
}

const LONGEST_REFUSAL: usize = 600;
