//! The filters that look at other pods: pod affinity, pod anti-affinity and topology spread.

use std::sync::Arc;

use super::{
    Host, Obstacle,
    tallies::{CountQuery, Counted, Eligibility, ScopeId, Tallies, TallyId},
};
use crate::model::{Name, Placement, Pod, PodTerm, Spread};

/// The tally behind each of a pod's terms and constraints, in their order.
pub struct TopologyRules {
    affinity: Vec<TallyId>,
    /// The pod is one of those that it seeks, so it may be the first.
    seeks_its_like: bool,
    anti_affinity: Vec<TallyId>,
    /// With the constraint's scope, and whether the pod matches its selector.
    spreads: Vec<(TallyId, ScopeId, bool)>,
}

impl TopologyRules {
    pub fn of(pod: &Pod, tallies: &mut Tallies, hosts: &[Host]) -> Self {
        let placement = &pod.spec.placement;
        let sought: Vec<_> = placement.pod_affinity.iter().map(|term| term.filter(pod)).collect();
        let mut matching = |filters, term: &PodTerm| {
            tallies.tally(
                CountQuery { filters, key: term.topology_key.clone(), subject: Counted::Matches },
                hosts,
            )
        };
        let affinity = placement.pod_affinity.iter().map(|term| matching(sought.clone(), term)).collect();
        let anti_affinity =
            placement.pod_anti_affinity.iter().map(|term| matching(vec![term.filter(pod)], term)).collect();
        let spreads = placement.spreads.iter().map(|spread| {
            let (scope, filters) =
                (tallies.scope_for(eligibility(placement, spread), hosts), vec![spread.filter(pod)]);
            let is_among_them = tallies.matches(&filters, pod);
            let question =
                CountQuery { filters, key: spread.topology_key.clone(), subject: Counted::Spread(scope) };
            (tallies.tally(question, hosts), scope, is_among_them)
        });
        Self {
            affinity,
            anti_affinity,
            spreads: spreads.collect(),
            seeks_its_like: tallies.matches(&sought, pod),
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
        key: spread.topology_key.clone(),
        required_keys: placement.spreads.iter().map(|it| it.topology_key.clone()).collect(),
        placement: honoured,
        honours_taints: spread.honours_taints(),
    }
}

/// One pod's view of the others.
pub struct Neighbours<'a> {
    pub tallies: &'a Tallies<'a>,
    pub pod: &'a Pod,
    pub rules: &'a TopologyRules,
    pub bans: Vec<TallyId>,
}

/// A host to judge. The node and the pods of a new one are in no tally yet.
#[derive(Clone, Copy)]
pub struct HostToCheck<'a> {
    pub host: &'a Host,
    pub is_new: bool,
}

/// An obstacle by reference, because a search meets thousands and keeps none.
pub enum Conflict<'a> {
    Lonely { term: &'a PodTerm, domain: Option<&'a Name> },
    Crowded { term: &'a PodTerm, domain: &'a Name },
    Shunned { by: &'a Arc<Pod>, term: &'a PodTerm, domain: &'a Name },
    Skewed { spread: &'a Spread, domain: &'a Name, count: u32, least: u32, domains: usize },
    Unlabelled(&'a Spread),
}

impl<'a> Neighbours<'a> {
    /// The clashes that more pods cannot mend.
    pub fn repulsions(&'a self, site: HostToCheck<'a>) -> impl Iterator<Item = Conflict<'a>> {
        let terms = self.pod.spec.placement.pod_anti_affinity.iter().zip(&self.rules.anti_affinity);
        let own = terms.filter_map(move |(term, tally)| {
            let domain = site.domain(&term.topology_key)?;
            (self.count(*tally, domain, site) > 0).then_some(Conflict::Crowded { term, domain })
        });
        let of_others = self.bans.iter().filter_map(move |ban| {
            let tally = self.tallies.get(*ban);
            let domain = site.domain(&tally.question.key).filter(|domain| tally.in_domain(domain) > 0)?;
            tally.example.as_ref().map(|(by, term)| Conflict::Shunned { by, term, domain })
        });
        let of_newcomers = site.uncounted().iter().flat_map(move |by| {
            by.spec.placement.pod_anti_affinity.iter().filter_map(move |term| {
                let domain = site.domain(&term.topology_key)?;
                self.tallies.matches(&[term.filter(by)], self.pod).then_some(Conflict::Shunned {
                    by,
                    term,
                    domain,
                })
            })
        });
        own.chain(of_others).chain(of_newcomers)
    }

    /// The clashes that can pass as other pods are placed.
    pub fn imbalances(&'a self, site: HostToCheck<'a>) -> impl Iterator<Item = Conflict<'a>> {
        let TopologyRules { affinity, seeks_its_like, spreads, .. } = self.rules;
        let placement = &self.pod.spec.placement;
        let is_first =
            *seeks_its_like && affinity.iter().all(|tally| self.tallies.get(*tally).domains() == 0);
        let lonely = placement.pod_affinity.iter().zip(affinity).filter_map(move |(term, tally)| {
            let domain = site.domain(&term.topology_key);
            let has_company = domain.is_some_and(|domain| is_first || self.count(*tally, domain, site) > 0);
            (!has_company).then_some(Conflict::Lonely { term, domain })
        });
        let skewed = placement.spreads.iter().zip(spreads).filter_map(
            move |(spread, &(tally, scope, is_among_them))| {
                let Some(domain) = site.domain(&spread.topology_key) else {
                    return Some(Conflict::Unlabelled(spread));
                };
                let (scope, count) = (self.tallies.scope(scope), self.count(tally, domain, site));
                let is_new_domain = site.is_new
                    && !scope.domains.contains_key(domain)
                    && scope.domain_of(&site.host.node).is_some();
                let domains = scope.domains.len() + usize::from(is_new_domain);
                let least = match self.tallies.get(tally).least(scope.domains.len()) {
                    _ if domains < spread.min_domains.unwrap_or(1) as usize => 0,
                    least if is_new_domain && domains > 1 => least.min(count),
                    _ if is_new_domain => count,
                    least => least,
                };
                let is_skewed = (count + u32::from(is_among_them)).saturating_sub(least) > spread.max_skew;
                is_skewed.then_some(Conflict::Skewed { spread, domain, count, least, domains })
            },
        );
        lonely.chain(skewed)
    }

    /// While pods are only added, no imbalance passes unless this changes.
    pub fn balance(&self) -> Vec<usize> {
        let company = self.rules.affinity.iter().map(|tally| self.tallies.get(*tally).domains());
        let spreads = self.pod.spec.placement.spreads.iter().zip(&self.rules.spreads);
        company
            .chain(spreads.map(|(spread, (tally, scope, _))| {
                let domains = self.tallies.scope(*scope).domains.len();
                if domains < spread.min_domains.unwrap_or(1) as usize {
                    0
                } else {
                    self.tallies.get(*tally).least(domains) as usize
                }
            }))
            .collect()
    }

    /// The keys of the spreads for which a site would be a domain that does not exist yet.
    pub fn new_domains(&self, site: HostToCheck) -> Vec<Name> {
        let spreads = self.pod.spec.placement.spreads.iter().zip(&self.rules.spreads);
        let is_new = |scope| {
            let scope = self.tallies.scope(scope);
            scope.domain_of(&site.host.node).is_some_and(|domain| !scope.domains.contains_key(domain))
        };
        spreads
            .filter(|(_, (_, scope, _))| is_new(*scope))
            .map(|(spread, _)| spread.topology_key.clone())
            .collect()
    }

    /// How many of the pods that this one spreads from are in the domains of a site.
    pub fn crowding(&self, site: HostToCheck) -> u32 {
        let spreads = self.pod.spec.placement.spreads.iter().zip(&self.rules.spreads);
        spreads
            .filter_map(|(spread, (tally, ..))| {
                Some(self.count(*tally, site.domain(&spread.topology_key)?, site))
            })
            .sum()
    }

    fn count(&self, tally: TallyId, domain: &str, site: HostToCheck) -> u32 {
        let uncounted = site.uncounted().iter().filter(|pod| self.tallies.would_count(tally, pod));
        self.tallies.get(tally).in_domain(domain) + uncounted.count() as u32
    }
}

impl<'a> HostToCheck<'a> {
    fn domain(self, key: &str) -> Option<&'a Name> {
        self.host.node.labels.value(key)
    }

    fn uncounted(self) -> &'a [Arc<Pod>] {
        if self.is_new { &self.host.pods } else { &[] }
    }
}

impl From<Conflict<'_>> for Obstacle {
    fn from(clash: Conflict) -> Self {
        match clash {
            Conflict::Lonely { term, domain: Some(_) } => Self::PodAffinity(Box::new(term.clone())),
            Conflict::Lonely { term, .. } => {
                Self::NoTopologyLabel { key: term.topology_key.clone(), rule: "pod affinity" }
            }
            Conflict::Unlabelled(spread) => {
                Self::NoTopologyLabel { key: spread.topology_key.clone(), rule: "topology spread constraint" }
            }
            Conflict::Crowded { term, domain } => {
                Self::PodAntiAffinity { term: Box::new(term.clone()), domain: domain.clone() }
            }
            Conflict::Shunned { by, term, domain } => Self::Shunned {
                by: by.controller.as_ref().map_or(format!("pod {}", by.key), |owner| {
                    format!("{} {}", owner.kind.name(), owner.key)
                }),
                term: Box::new(term.clone()),
                domain: domain.clone(),
            },
            Conflict::Skewed { spread, domain, count, least, domains } => Self::Spread {
                constraint: Box::new(spread.clone()),
                domain: domain.clone(),
                count,
                least,
                domains,
            },
        }
    }
}
