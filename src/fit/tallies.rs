//! Counts of pods by topology domain, kept up to date so that no check scans the pods.
//!
//! A tally is built when a rule first asks for it, from an index of pods by label. After that, adding or removing a
//! pod updates only the tallies that the pod's labels could match.

use std::{collections::BTreeMap, sync::Arc};

use foldhash::HashMap;

use super::{Host, HostId};
use crate::{
    cluster::Cluster,
    model::{Labels, Name, Node, Placement, Pod, PodFilter, PodTerm},
};

pub struct Tallies<'a> {
    cluster: &'a Cluster,
    tallies: Vec<Tally>,
    by_query: HashMap<CountQuery, TallyId>,
    /// The tallies that count the pods which match their filters.
    match_tallies: TalliesByLabel,
    /// The tallies that count the pods which have an anti-affinity term, indexed by a label that the term selects.
    anti_affinity_tallies: TalliesByLabel,
    scopes: Vec<SpreadScope>,
    by_eligibility: HashMap<Eligibility, ScopeId>,
    /// Built only when the first of `match_tallies` is needed.
    pods_by_label: Option<HashMap<(Name, Name), Vec<PodOnHost>>>,
}

pub type TallyId = usize;
pub type ScopeId = usize;

#[derive(Clone)]
struct PodOnHost {
    host: HostId,
    pod: Arc<Pod>,
}

/// Identifies a tally. Rules with equal queries share one tally.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct CountQuery {
    /// A pod must match every filter.
    pub filters: Vec<PodFilter>,
    pub topology_key: Name,
    pub counted: Counted,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Counted {
    /// The pods that match the filters.
    Matches,
    /// The pods that match the filters, are not terminating, and are on a node of this scope.
    Spread(ScopeId),
    /// The pods that have an anti-affinity term with these filters.
    AntiAffinityOwners,
}

pub struct Tally {
    pub query: CountQuery,
    by_domain: HashMap<Name, u32>,
    /// How many domains have each count above zero.
    domains_by_count: BTreeMap<u32, usize>,
    /// For `AntiAffinityOwners`, one of the counted pods and its term, to name in messages.
    pub example: Option<(Arc<Pod>, PodTerm)>,
}

/// Which nodes a spread constraint looks at.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Eligibility {
    pub topology_key: Name,
    /// The topology keys of all the pod's spread constraints. A node that lacks any of them is ignored.
    pub required_keys: Vec<Name>,
    /// Only the node selector, node affinity and tolerations are set.
    pub placement: Placement,
    pub honours_taints: bool,
    /// A closed host stands for a node with a drain's taints.
    pub leaves_out_closed: bool,
}

/// The nodes and domains that one [`Eligibility`] selects.
pub struct SpreadScope {
    eligibility: Eligibility,
    /// Indexed by host.
    includes_host: Vec<bool>,
    /// The number of nodes in each domain.
    pub domains: HashMap<Name, u32>,
}

/// Indexes each tally under a label that every pod which matches its filters must have.
#[derive(Default)]
struct TalliesByLabel {
    by_label: HashMap<Name, HashMap<Name, Vec<TallyId>>>,
    /// The tallies whose filters require no particular label.
    of_any_label: Vec<TallyId>,
}

impl<'a> Tallies<'a> {
    pub fn new(cluster: &'a Cluster) -> Self {
        Self {
            cluster,
            tallies: Vec::new(),
            by_query: HashMap::default(),
            match_tallies: TalliesByLabel::default(),
            anti_affinity_tallies: TalliesByLabel::default(),
            scopes: Vec::new(),
            by_eligibility: HashMap::default(),
            pods_by_label: None,
        }
    }

    pub fn get(&self, id: TallyId) -> &Tally {
        &self.tallies[id]
    }

    pub fn scope(&self, id: ScopeId) -> &SpreadScope {
        &self.scopes[id]
    }

    pub fn matches(&self, filters: &[PodFilter], pod: &Pod) -> bool {
        filters.iter().all(|PodFilter { selector, namespaces, namespace_selector }| {
            let selects_namespace = |selector: &crate::model::Selector| {
                selector
                    .matches(self.cluster.namespace_labels(&pod.key.namespace).unwrap_or(&Labels::default()))
            };
            selector.as_ref().is_some_and(|selector| selector.matches(&pod.labels))
                && (namespaces.contains(&pod.key.namespace)
                    || namespace_selector.as_ref().is_some_and(selects_namespace))
        })
    }

    /// The tallies of the anti-affinity terms that match a pod.
    pub fn anti_affinity_against(&self, pod: &Pod) -> Vec<TallyId> {
        self.anti_affinity_tallies
            .candidates(&pod.labels)
            .filter(|id| self.matches(&self.tallies[*id].query.filters, pod))
            .collect()
    }

    pub fn add_host(&mut self, host: &Host) {
        self.scopes.iter_mut().for_each(|scope| scope.add(host));
    }

    /// Takes a host that has just been closed out of the scopes that leave out closed hosts, or puts a reopened host back.
    pub fn update_scopes(&mut self, id: HostId, host: &Host) {
        if self.scopes.iter().any(|scope| scope.eligibility.leaves_out_closed) {
            host.pods.iter().for_each(|pod| self.count_matches(id, &host.node, pod, -1));
            self.scopes.iter_mut().for_each(|scope| scope.set_included(id, &host.node, scope.includes(host)));
            host.pods.iter().for_each(|pod| self.count_matches(id, &host.node, pod, 1));
        }
    }

    pub fn remove_last_host(&mut self, node: &Node) {
        self.scopes.iter_mut().for_each(|scope| scope.remove_last(node));
    }

    /// Updates the tallies for a pod that is added to a host (`change` is 1) or removed from it (-1).
    pub fn count(&mut self, host: HostId, node: &Node, pod: &Arc<Pod>, change: i32) {
        self.count_matches(host, node, pod, change);
        for term in &pod.spec.placement.pod_anti_affinity {
            let query = CountQuery {
                filters: vec![term.filter(pod)],
                topology_key: term.topology_key.clone(),
                counted: Counted::AntiAffinityOwners,
            };
            let id = self.tally(query, &[]);
            self.tallies[id].example.get_or_insert_with(|| (pod.clone(), term.clone()));
            self.tallies[id].change(node, change);
        }
        let Some(index) = &mut self.pods_by_label else { return };
        for (key, value) in pod.labels.iter() {
            let labelled = index.entry((key.clone(), value.clone())).or_default();
            if change > 0 {
                labelled.push(PodOnHost { host, pod: pod.clone() });
            } else if let Some(at) =
                labelled.iter().position(|entry| entry.host == host && Arc::ptr_eq(&entry.pod, pod))
            {
                labelled.swap_remove(at);
            }
        }
    }

    pub fn scope_for(&mut self, eligibility: Eligibility, hosts: &[Host]) -> ScopeId {
        *self.by_eligibility.entry(eligibility).or_insert_with_key(|eligibility| {
            let mut scope = SpreadScope {
                eligibility: eligibility.clone(),
                includes_host: Vec::new(),
                domains: Default::default(),
            };
            hosts.iter().for_each(|host| scope.add(host));
            self.scopes.push(scope);
            self.scopes.len() - 1
        })
    }

    /// The tally for a query, which is built on first use.
    pub fn tally(&mut self, query: CountQuery, hosts: &[Host]) -> TallyId {
        if let Some(id) = self.by_query.get(&query) {
            return *id;
        }
        let id = self.tallies.len();
        self.by_query.insert(query.clone(), id);
        self.tallies.push(Tally {
            query: query.clone(),
            by_domain: HashMap::default(),
            domains_by_count: BTreeMap::new(),
            example: None,
        });
        let selectors = query.filters.iter().flat_map(|filter| &filter.selector);
        let mut required = selectors.flat_map(|selector| selector.required_labels());
        if query.counted == Counted::AntiAffinityOwners {
            self.anti_affinity_tallies.add(id, required.next());
            return id;
        }

        let all_pods = || {
            hosts.iter().enumerate().flat_map(|(at, host)| {
                host.pods.iter().map(move |pod| PodOnHost { host: at, pod: pod.clone() })
            })
        };
        let index = self.pods_by_label.get_or_insert_with(|| {
            let mut index = HashMap::<_, Vec<_>>::default();
            for PodOnHost { host, pod } in all_pods() {
                pod.labels.iter().for_each(|(key, value)| {
                    index
                        .entry((key.clone(), value.clone()))
                        .or_default()
                        .push(PodOnHost { host, pod: pod.clone() })
                });
            }
            index
        });
        let pods_with = |(key, values): (&Name, &[Name])| -> Vec<&Vec<PodOnHost>> {
            distinct(values).filter_map(|value| index.get(&(key.clone(), value.clone()))).collect()
        };
        let rarest =
            required.min_by_key(|label| pods_with(*label).iter().map(|pods| pods.len()).sum::<usize>());
        let candidates: Vec<_> = rarest.map_or_else(
            || all_pods().collect(),
            |label| pods_with(label).into_iter().flatten().cloned().collect(),
        );
        self.match_tallies.add(id, rarest);
        for PodOnHost { host, pod } in candidates {
            self.count_if_it_matches(id, host, &hosts[host].node, &pod, 1);
        }
        id
    }

    /// Whether a tally would count a pod, assuming that the pod's node is in the tally's scope.
    pub fn would_count(&self, id: TallyId, pod: &Pod) -> bool {
        let CountQuery { filters, counted, .. } = &self.tallies[id].query;
        // An empty selector matches every pod, but for a spread constraint the scheduler counts no pods.
        let is_selector_empty =
            || filters.iter().flat_map(|filter| &filter.selector).all(|selector| selector.is_empty());
        !(matches!(counted, Counted::Spread(_)) && (pod.is_terminating() || is_selector_empty()))
            && self.matches(filters, pod)
    }

    fn count_matches(&mut self, host: HostId, node: &Node, pod: &Pod, change: i32) {
        for id in self.match_tallies.candidates(&pod.labels).collect::<Vec<_>>() {
            self.count_if_it_matches(id, host, node, pod, change);
        }
    }

    fn count_if_it_matches(&mut self, id: TallyId, host: HostId, node: &Node, pod: &Pod, change: i32) {
        let is_in_scope = match self.tallies[id].query.counted {
            Counted::Spread(scope) => self.scopes[scope].includes_host[host],
            Counted::Matches | Counted::AntiAffinityOwners => true,
        };
        if is_in_scope && self.would_count(id, pod) {
            self.tallies[id].change(node, change);
        }
    }
}

impl Tally {
    pub fn in_domain(&self, domain: &str) -> u32 {
        self.by_domain.get(domain).copied().unwrap_or(0)
    }

    /// How many domains hold a counted pod.
    pub fn domains(&self) -> usize {
        self.by_domain.len()
    }

    /// The smallest count in any domain, given the total number of `domains`, including the empty ones.
    pub fn min_count(&self, domains: usize) -> u32 {
        let min_count = self.domains_by_count.first_key_value().filter(|_| self.by_domain.len() >= domains);
        min_count.map_or(0, |(count, _)| *count)
    }

    fn change(&mut self, node: &Node, change: i32) {
        let Some(domain) = node.labels.value(&self.query.topology_key) else { return };
        let before = self.by_domain.remove(domain).unwrap_or(0);
        if let Some(domains) = self.domains_by_count.remove(&before).filter(|domains| *domains > 1) {
            self.domains_by_count.insert(before, domains - 1);
        }
        if let after @ 1.. = before.saturating_add_signed(change) {
            self.by_domain.insert(domain.clone(), after);
            *self.domains_by_count.entry(after).or_default() += 1;
        }
    }
}

impl SpreadScope {
    /// The node's domain, if the constraint looks at the node.
    pub fn domain_of<'a>(&self, node: &'a Node) -> Option<&'a Name> {
        let Eligibility { topology_key, required_keys, placement, honours_taints, .. } = &self.eligibility;
        let is_eligible = required_keys.iter().all(|key| node.labels.get(key).is_some())
            && placement.selects(node)
            && !(*honours_taints && placement.untolerated_taints(node).next().is_some());
        node.labels.value(topology_key).filter(|_| is_eligible)
    }

    fn includes(&self, host: &Host) -> bool {
        self.domain_of(&host.node).is_some() && !(host.is_closed && self.eligibility.leaves_out_closed)
    }

    fn add(&mut self, host: &Host) {
        self.includes_host.push(false);
        self.set_included(self.includes_host.len() - 1, &host.node, self.includes(host));
    }

    fn remove_last(&mut self, node: &Node) {
        self.set_included(self.includes_host.len() - 1, node, false);
        self.includes_host.pop();
    }

    fn set_included(&mut self, host: HostId, node: &Node, is_included: bool) {
        let was_included = std::mem::replace(&mut self.includes_host[host], is_included);
        if let Some(domain) =
            node.labels.value(&self.eligibility.topology_key).filter(|_| was_included != is_included)
        {
            let before = self.domains.remove(domain).unwrap_or(0);
            let after = if is_included { before + 1 } else { before.saturating_sub(1) };
            self.domains.extend((after > 0).then(|| (domain.clone(), after)));
        }
    }
}

impl TalliesByLabel {
    fn add(&mut self, id: TallyId, label: Option<(&Name, &[Name])>) {
        let Some((key, values)) = label else { return self.of_any_label.push(id) };
        let by_value = self.by_label.entry(key.clone()).or_default();
        distinct(values).for_each(|value| by_value.entry(value.clone()).or_default().push(id));
    }

    fn candidates<'a>(&'a self, labels: &'a Labels) -> impl Iterator<Item = TallyId> + 'a {
        let labelled = labels.iter().filter_map(|(key, value)| self.by_label.get(key)?.get(value)).flatten();
        labelled.chain(&self.of_any_label).copied()
    }
}

fn distinct(values: &[Name]) -> impl Iterator<Item = &Name> {
    values.iter().enumerate().filter(|(at, value)| !values[..*at].contains(value)).map(|(_, value)| value)
}
