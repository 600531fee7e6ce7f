//! Ranks the groups for a set of pods, as cluster-autoscaler's expanders do.

use std::hash::{DefaultHasher, Hash, Hasher};

use jiff::Timestamp;

use super::{
    Notice, demand::PodClass, estimate::PodSample, limits::ClusterTotals, similar::is_similar,
    supply::GroupSupply,
};
use crate::{
    api::{self, yaml},
    cluster::Cluster,
    config::{Expander, NodeSettings, Priorities},
    model::Node,
};

pub struct Expanders<'a> {
    settings: &'a NodeSettings,
    /// By supply. A group that no pattern matches comes last.
    pub priorities: Vec<Option<i64>>,
    /// By supply, the index of the first supply that is similar to it.
    pub families: Vec<usize>,
}

/// How much a group is preferred. Lower is better.
#[derive(Clone, Copy)]
pub struct Rank {
    /// When the group last failed while these pods were pending, and then its negated priority if `priority` is the
    /// first expander. Both matter more than balancing a topology spread.
    pub tier: (Option<Timestamp>, i64),
    /// The group's position when sorted by all expanders. Similar groups share a position.
    pub place: usize,
}

impl<'a> Expanders<'a> {
    pub fn new(
        cluster: &Cluster,
        settings: &'a NodeSettings,
        supplies: &[GroupSupply],
        notices: &mut Vec<Notice>,
    ) -> Self {
        let priorities = priorities(cluster, settings).unwrap_or_else(|notice| {
            notices.push(notice);
            Priorities::default()
        });
        let priorities: Vec<_> = supplies.iter().map(|supply| priorities.of(&supply.group.id)).collect();
        let mut families = Vec::new();
        for (at, supply) in supplies.iter().enumerate() {
            let is_same_family = |other: &usize| {
                let pair = supplies[*other].next().zip(supply.next());
                families[*other] == *other
                    && priorities[*other] == priorities[at]
                    && pair.is_some_and(|(a, b)| {
                        // Balancing zones is worth a small difference in price, as spot prices have.
                        let is_same_zone = a.node.labels.get(Node::ZONE) == b.node.labels.get(Node::ZONE);
                        let [first, second] = [&supplies[*other], supply].map(GroupSupply::highest_price);
                        let tolerance = if is_same_zone { SAME_PRICE } else { PRICE_OF_BALANCE };
                        (!settings.expanders.contains(&Expander::Price)
                            || first.max(second) <= first.min(second).times(1.0 + tolerance))
                            && is_similar(a, b, settings)
                    })
            };
            let family = (0..at).filter(|_| settings.balance_similar_groups).find(is_same_family);
            families.push(family.unwrap_or(at));
        }
        Self { settings, priorities, families }
    }

    /// Whether price decides among the groups of one tier.
    pub fn go_by_price(&self) -> bool {
        matches!(
            self.settings.expanders[..],
            [Expander::Price, ..] | [Expander::Priority, Expander::Price, ..]
        )
    }

    /// The supplies that are similar to this one, and this one.
    pub fn family(&self, supply: usize) -> impl Iterator<Item = usize> {
        (0..self.families.len()).filter(move |other| self.families[*other] == self.families[supply])
    }

    /// See [`Rank::tier`]. `oldest` is when the oldest of the pods was created.
    pub fn tier(
        &self,
        at: usize,
        supply: &GroupSupply,
        oldest: Option<Timestamp>,
    ) -> (Option<Timestamp>, i64) {
        // A lack of capacity can take longer to show than a back-off lasts. If failed groups did not rank last, two
        // groups without capacity could alternate for ever, and a third would never be tried.
        let failed = supply.record.backoff.as_ref().map(|backoff| backoff.failed);
        let leads = self.settings.expanders.first() == Some(&Expander::Priority);
        (failed.filter(|failed| oldest <= Some(*failed)), if leads { self.negated_priority(at) } else { 0 })
    }

    fn negated_priority(&self, at: usize) -> i64 {
        self.priorities[at].map_or(i64::MAX, i64::saturating_neg)
    }

    /// Ranks each of `candidates` for the pods that are not placed yet. `pods_placed` counts, by supply, the pods that
    /// the plan has put on new nodes so far.
    pub fn rank(
        &self,
        classes: &[PodClass],
        candidates: &[usize],
        supplies: &[GroupSupply],
        totals: &ClusterTotals,
        pods_placed: &[u64],
    ) -> Vec<(usize, Rank)> {
        let room = |at: usize| supplies[at].unused().saturating_add(supplies[at].room(totals));
        let open: Vec<_> = candidates
            .iter()
            .filter(|at| room(**at) > 0)
            .filter_map(|at| Some((*at, supplies[*at].next()?)))
            .collect();
        let sample = PodSample::of(classes, &open.iter().map(|(_, host)| *host).collect::<Vec<_>>());
        let oldest =
            classes.iter().filter_map(|class| class.pods.get(class.placed)).min_by_key(|pod| pod.created);

        let mut scored: Vec<_> = open
            .iter()
            .map(|&(at, host)| {
                let estimate =
                    if open.len() > 1 { sample.pack_onto(host, room(at)) } else { Default::default() };
                let scores = self.settings.expanders.iter().map(|expander| match expander {
                    Expander::Priority => self.negated_priority(at).into(),
                    Expander::Price => {
                        let per_pod = estimate.nodes as f64 / estimate.pods.max(1) as f64;
                        (supplies[at].highest_price().get() * per_pod * 1e9) as i128
                    }
                    Expander::LeastWaste => estimate.waste,
                    Expander::MostPods => -i128::from(estimate.pods + pods_placed[at]),
                    Expander::LeastNodes => {
                        (i128::from(estimate.nodes) << 32) / i128::from(estimate.pods.max(1))
                    }
                    // The same pods give the same hash, so that the next pass agrees with this pass.
                    Expander::Random => hash_of(&(oldest.map(|pod| &pod.uid), &supplies[at].group.id)).into(),
                });
                (scores.collect::<Vec<i128>>(), at)
            })
            .collect();
        scored.sort();

        let ranks = scored.iter().map(|&(_, at)| {
            let place =
                scored.iter().position(|(_, other)| self.families[*other] == self.families[at]).unwrap_or(0);
            (at, Rank { tier: self.tier(at, &supplies[at], oldest.and_then(|pod| pod.created)), place })
        });
        ranks.collect()
    }
}

/// Reads the priorities from the settings, or else from cluster-autoscaler's ConfigMap.
fn priorities(cluster: &Cluster, settings: &NodeSettings) -> Result<Priorities, Notice> {
    let config_map =
        cluster.priorities(&settings.config_map_namespace).filter(|_| settings.priorities.is_empty());
    match config_map {
        _ if !settings.expanders.contains(&Expander::Priority) => Ok(Priorities::default()),
        None => Ok(settings.priorities.clone()),
        Some(config_map) => {
            let read = || {
                let text = config_map.data.get("priorities").ok_or("it has no data key priorities")?;
                let document = yaml::documents(text)
                    .map_err(|error| error.to_string())?
                    .pop()
                    .ok_or("priorities is empty")?;
                api::from_json(&document.to_string())
                    .map_err(|error| format!("{error}; write it like {{10: [\".*\"], 50: [\"spot\"]}}"))
            };
            read().map_err(|problem: String| Notice::InvalidPriorities(config_map.clone(), problem))
        }
    }
}

fn hash_of(seed: &impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    seed.hash(&mut hasher);
    hasher.finish()
}

const PRICE_OF_BALANCE: f64 = 0.1;
/// An estimate follows the small differences in memory between similar groups.
const SAME_PRICE: f64 = 0.006;
