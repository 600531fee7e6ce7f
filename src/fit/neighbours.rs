//! The filters that look at other pods: pod affinity, pod anti-affinity and topology spread.

use std::sync::Arc;

use super::{
    Host, Obstacle,
    tallies::{CountQuery, Counted, Eligibility, ScopeId, Tallies, TallyId},
};
use crate::model::{Name, Placement, Pod, PodTerm, Spread};

/// The tally for each of a pod's affinity terms and spread constraints, in the order of the pod's spec.
pub struct TopologyRules {
    affinity: Vec<TallyId>,
    /// The pod matches its own affinity terms, so the scheduler lets it be the first such pod.
    matches_own_affinity: bool,
    anti_affinity: Vec<TallyId>,
    spreads: Vec<SpreadTally>,
}

#[derive(Clone, Copy)]
struct SpreadTally {
    tally: TallyId,
    scope: ScopeId,
    /// The pod matches the constraint's selector, so placing the pod raises its domain's count.
    matches_own_selector: bool,
}

impl TopologyRules {
    pub fn of(pod: &Pod, tallies: &mut Tallies, hosts: &[Host]) -> Self {
        let placement = &pod.spec.placement;
        let affinity_filters: Vec<_> = placement.pod_affinity.iter().map(|term| term.filter(pod)).collect();
        let mut matching = |filters, term: &PodTerm| {
            tallies.tally(
                CountQuery { filters, topology_key: term.topology_key.clone(), counted: Counted::Matches },
                hosts,
            )
        };
        let affinity =
            placement.pod_affinity.iter().map(|term| matching(affinity_filters.clone(), term)).collect();
        let anti_affinity =
            placement.pod_anti_affinity.iter().map(|term| matching(vec![term.filter(pod)], term)).collect();
        let spreads = placement.spreads.iter().map(|spread| {
            let (scope, filters) =
                (tallies.scope_for(eligibility(placement, spread), hosts), vec![spread.filter(pod)]);
            let matches_own_selector = tallies.matches(&filters, pod);
            let query = CountQuery {
                filters,
                topology_key: spread.topology_key.clone(),
                counted: Counted::Spread(scope),
            };
            SpreadTally { tally: tallies.tally(query, hosts), scope, matches_own_selector }
        });
        Self {
            affinity,
            anti_affinity,
            spreads: spreads.collect(),
            matches_own_affinity: tallies.matches(&affinity_filters, pod),
        }
    }
}

fn eligibility(placement: &Placement, spread: &Spread) -> Eligibility {
    let mut honoured = Placement::default();
    if spread.honours_node_affinity() {
        (honoured.node_selector, honoured.node_terms) =
            (placement.node_selector.clone(), placement.node_terms.clone());
    }
    if spread.honours_taints() {
        honoured.tolerations.clone_from(&placement.tolerations);
    }
    Eligibility {
        topology_key: spread.topology_key.clone(),
        required_keys: placement.spreads.iter().map(|other| other.topology_key.clone()).collect(),
        placement: honoured,
        honours_taints: spread.honours_taints(),
        leaves_out_closed: spread.ignores_leaving_nodes
            || spread.honours_taints() && !placement.tolerates_drain(),
    }
}

/// Checks one pod against the pods that are already in a layout.
pub struct Neighbours<'a> {
    pub tallies: &'a Tallies<'a>,
    pub pod: &'a Pod,
    pub rules: &'a TopologyRules,
    /// The tallies of other pods' anti-affinity terms that match this pod.
    pub others_anti_affinity: Vec<TallyId>,
}

/// A host and whether it is new. A new host is not in the layout, so no tally counts its node or its pods.
#[derive(Clone, Copy)]
pub struct HostToCheck<'a> {
    pub host: &'a Host,
    pub is_new: bool,
}

/// A borrowed form of [`Obstacle`]. A search finds thousands of conflicts and keeps none, so it must not clone.
pub enum Conflict<'a> {
    AffinityUnmet { term: &'a PodTerm, domain: Option<&'a Name> },
    OwnAntiAffinity { term: &'a PodTerm, domain: &'a Name },
    OthersAntiAffinity { by: &'a Arc<Pod>, term: &'a PodTerm, domain: &'a Name },
    MaxSkewExceeded { spread: &'a Spread, domain: &'a Name, count: u32, min_count: u32, domains: usize },
    NoSpreadLabel(&'a Spread),
}

impl<'a> Neighbours<'a> {
    /// The conflicts with anti-affinity, which placing more pods cannot resolve.
    pub fn anti_affinity_conflicts(
        &'a self,
        candidate: HostToCheck<'a>,
    ) -> impl Iterator<Item = Conflict<'a>> {
        let terms = self.pod.spec.placement.pod_anti_affinity.iter().zip(&self.rules.anti_affinity);
        let own = terms.filter_map(move |(term, tally)| {
            let domain = candidate.domain(&term.topology_key)?;
            (self.count(*tally, domain, candidate) > 0).then_some(Conflict::OwnAntiAffinity { term, domain })
        });
        let of_others = self.others_anti_affinity.iter().filter_map(move |id| {
            let tally = self.tallies.get(*id);
            let domain =
                candidate.domain(&tally.query.topology_key).filter(|domain| tally.in_domain(domain) > 0)?;
            tally.example.as_ref().map(|(by, term)| Conflict::OthersAntiAffinity { by, term, domain })
        });
        let of_pods_on_new_host =
            candidate.uncounted_pods().iter().flat_map(move |by| {
                by.spec.placement.pod_anti_affinity.iter().filter_map(move |term| {
                    let domain = candidate.domain(&term.topology_key)?;
                    self.tallies
                        .matches(&[term.filter(by)], self.pod)
                        .then_some(Conflict::OthersAntiAffinity { by, term, domain })
                })
            });
        own.chain(of_others).chain(of_pods_on_new_host)
    }

    /// The conflicts with pod affinity and topology spread, which placing more pods can resolve.
    pub fn affinity_and_spread_conflicts(
        &'a self,
        candidate: HostToCheck<'a>,
    ) -> impl Iterator<Item = Conflict<'a>> {
        let TopologyRules { affinity, matches_own_affinity, spreads, .. } = self.rules;
        let placement = &self.pod.spec.placement;
        let is_first =
            *matches_own_affinity && affinity.iter().all(|tally| self.tallies.get(*tally).domains() == 0);
        let unmet_affinity = placement.pod_affinity.iter().zip(affinity).filter_map(move |(term, tally)| {
            let domain = candidate.domain(&term.topology_key);
            let is_met = domain.is_some_and(|domain| is_first || self.count(*tally, domain, candidate) > 0);
            (!is_met).then_some(Conflict::AffinityUnmet { term, domain })
        });
        let skewed = placement.spreads.iter().zip(spreads).filter_map(
            move |(spread, &SpreadTally { tally, scope, matches_own_selector })| {
                let Some(domain) = candidate.domain(&spread.topology_key) else {
                    return Some(Conflict::NoSpreadLabel(spread));
                };
                let (scope, count) = (self.tallies.scope(scope), self.count(tally, domain, candidate));
                let is_new_domain = candidate.is_new
                    && !scope.domains.contains_key(domain)
                    && scope.domain_of(&candidate.host.node).is_some();
                let domains = scope.domains.len() + usize::from(is_new_domain);
                let min_count = match self.tallies.get(tally).min_count(scope.domains.len()) {
                    _ if domains < spread.min_domains.unwrap_or(1) as usize => 0,
                    min_count if is_new_domain && domains > 1 => min_count.min(count),
                    _ if is_new_domain => count,
                    min_count => min_count,
                };
                let is_skewed =
                    (count + u32::from(matches_own_selector)).saturating_sub(min_count) > spread.max_skew;
                is_skewed.then_some(Conflict::MaxSkewExceeded { spread, domain, count, min_count, domains })
            },
        );
        unmet_affinity.chain(skewed)
    }

    /// The number of domains that satisfy each affinity term, and the minimum count of each spread constraint.
    /// While pods are only added, no affinity or spread conflict is resolved unless this value changes.
    pub fn affinity_and_spread_state(&self) -> Vec<usize> {
        let affinity_domains = self.rules.affinity.iter().map(|tally| self.tallies.get(*tally).domains());
        let spreads = self.pod.spec.placement.spreads.iter().zip(&self.rules.spreads);
        affinity_domains
            .chain(spreads.map(|(spread, SpreadTally { tally, scope, .. })| {
                let domains = self.tallies.scope(*scope).domains.len();
                if domains < spread.min_domains.unwrap_or(1) as usize {
                    0
                } else {
                    self.tallies.get(*tally).min_count(domains) as usize
                }
            }))
            .collect()
    }

    /// The topology keys of the spread constraints for which the host would add a new domain.
    pub fn new_domains(&self, candidate: HostToCheck) -> Vec<Name> {
        let spreads = self.pod.spec.placement.spreads.iter().zip(&self.rules.spreads);
        let is_new = |scope| {
            let scope = self.tallies.scope(scope);
            scope.domain_of(&candidate.host.node).is_some_and(|domain| !scope.domains.contains_key(domain))
        };
        spreads
            .filter(|(_, SpreadTally { scope, .. })| is_new(*scope))
            .map(|(spread, _)| spread.topology_key.clone())
            .collect()
    }

    /// How many pods in the host's domains match this pod's spread constraints, summed over the constraints.
    pub fn matching_pods_in_domains(&self, candidate: HostToCheck) -> u32 {
        let spreads = self.pod.spec.placement.spreads.iter().zip(&self.rules.spreads);
        spreads
            .filter_map(|(spread, SpreadTally { tally, .. })| {
                Some(self.count(*tally, candidate.domain(&spread.topology_key)?, candidate))
            })
            .sum()
    }

    fn count(&self, tally: TallyId, domain: &str, candidate: HostToCheck) -> u32 {
        let uncounted_pods =
            candidate.uncounted_pods().iter().filter(|pod| self.tallies.would_count(tally, pod));
        self.tallies.get(tally).in_domain(domain) + uncounted_pods.count() as u32
    }
}

impl<'a> HostToCheck<'a> {
    fn domain(self, key: &str) -> Option<&'a Name> {
        self.host.node.labels.value(key)
    }

    fn uncounted_pods(self) -> &'a [Arc<Pod>] {
        if self.is_new { &self.host.pods } else { &[] }
    }
}

impl From<Conflict<'_>> for Obstacle {
    fn from(conflict: Conflict) -> Self {
        match conflict {
            Conflict::AffinityUnmet { term, domain: Some(_) } => Self::PodAffinity(Box::new(term.clone())),
            Conflict::AffinityUnmet { term, .. } => {
                Self::NoTopologyLabel { key: term.topology_key.clone(), rule: "pod affinity" }
            }
            Conflict::NoSpreadLabel(spread) => {
                Self::NoTopologyLabel { key: spread.topology_key.clone(), rule: "topology spread constraint" }
            }
            Conflict::OwnAntiAffinity { term, domain } => {
                Self::PodAntiAffinity { term: Box::new(term.clone()), domain: domain.clone() }
            }
            Conflict::OthersAntiAffinity { by, term, domain } => Self::OthersAntiAffinity {
                by: by.controller.as_ref().map_or(format!("pod {}", by.key), |owner| {
                    format!("{} {}", owner.kind.name(), owner.key)
                }),
                term: Box::new(term.clone()),
                domain: domain.clone(),
            },
            Conflict::MaxSkewExceeded { spread, domain, count, min_count, domains } => Self::Spread {
                constraint: Box::new(spread.clone()),
                domain: domain.clone(),
                count,
                min_count,
                domains,
            },
        }
    }
}
