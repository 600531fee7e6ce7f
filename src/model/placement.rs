//! A pod's scheduling constraints other than its resource requests.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{
    Labels, Mark, Name, Node, PodTerm, Spread, joined,
    selector::{Expression, compares},
};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Placement {
    pub node_selector: Labels,
    /// Required node affinity, of which one term must match. An empty list matches no node.
    pub node_terms: Option<Vec<NodeTerm>>,
    pub tolerations: Vec<Toleration>,
    pub host_ports: Vec<HostPort>,
    pub pod_affinity: Vec<PodTerm>,
    pub pod_anti_affinity: Vec<PodTerm>,
    /// Only the constraints with `whenUnsatisfiable: DoNotSchedule`.
    pub spreads: Vec<Spread>,
    /// `None` means the default scheduler.
    pub scheduler: Option<Name>,
    /// The names of the pod's scheduling gates.
    pub gates: Vec<Name>,
    pub resource_claims: Box<[super::PodClaim]>,
    pub never_preempts: bool,
}

impl Placement {
    /// The node's name, if the affinity pins the pod to one node, as it does for a DaemonSet's pod.
    pub fn only_node(&self) -> Option<&Name> {
        let mut named = self.node_terms.iter().flatten().map(NodeTerm::named_node);
        let first = named.next()??;
        named.all(|other| other == Some(first)).then_some(first)
    }

    pub fn selects(&self, node: &Node) -> bool {
        self.node_selector.iter().all(|(key, value)| node.labels.value(key) == Some(value))
            && self.node_terms.as_ref().is_none_or(|terms| terms.iter().any(|term| term.matches(node)))
    }

    /// The taints of a node that keep the pod off it.
    pub fn untolerated_taints<'a>(&'a self, node: &'a Node) -> impl Iterator<Item = &'a Taint> {
        node.taints.iter().filter(|taint| taint.blocks_scheduling() && !self.tolerates(taint))
    }

    pub fn tolerates_cordon(&self) -> bool {
        self.tolerates_key(Node::UNSCHEDULABLE)
    }

    /// Whether the pod tolerates both the taint and the cordon of a node that is being removed.
    pub fn tolerates_drain(&self) -> bool {
        self.tolerates_cordon() && self.tolerates_key(Mark::Leaving.taint_key())
    }

    /// Whether placing or removing a pod on one node can decide if this pod fits another node.
    pub fn depends_on_other_nodes(&self) -> bool {
        !(self.pod_affinity.is_empty() && self.spreads.is_empty()) || self.has_anti_affinity_across_nodes()
    }

    pub fn has_anti_affinity_across_nodes(&self) -> bool {
        self.pod_anti_affinity.iter().any(|term| &*term.topology_key != Node::HOSTNAME)
    }

    fn tolerates_key(&self, key: &str) -> bool {
        self.tolerates(&Taint { key: key.into(), value: Name::default(), effect: TaintEffect::NoSchedule })
    }

    pub fn tolerates(&self, taint: &Taint) -> bool {
        self.tolerations.iter().any(|toleration| toleration.matches(taint))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Taint {
    pub key: Name,
    #[serde(default)]
    pub value: Name,
    pub effect: TaintEffect,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TaintEffect {
    NoSchedule,
    PreferNoSchedule,
    NoExecute,
}

impl Taint {
    pub fn blocks_scheduling(&self) -> bool {
        self.effect != TaintEffect::PreferNoSchedule
    }
}

impl TaintEffect {
    pub fn named(name: &str) -> Option<Self> {
        [Self::NoSchedule, Self::PreferNoSchedule, Self::NoExecute]
            .into_iter()
            .find(|effect| effect.name() == name)
    }

    fn name(self) -> &'static str {
        match self {
            Self::NoSchedule => "NoSchedule",
            Self::PreferNoSchedule => "PreferNoSchedule",
            Self::NoExecute => "NoExecute",
        }
    }
}

impl fmt::Display for Taint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let equals = if self.value.is_empty() { "" } else { "=" };
        write!(f, "{}{equals}{}:{}", self.key, self.value, self.effect.name())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
pub struct Toleration {
    key: Name,
    operator: Name,
    value: Name,
    effect: Name,
}

impl Toleration {
    /// Whether it is for a taint that Kubernetes itself sets, such as `not-ready`.
    pub fn is_for_a_node_condition(&self) -> bool {
        self.key.starts_with("node.kubernetes.io/")
    }

    pub fn matches(&self, taint: &Taint) -> bool {
        (self.effect.is_empty() || &*self.effect == taint.effect.name())
            && (self.key.is_empty() || self.key == taint.key)
            && match &*self.operator {
                "Exists" => true,
                "" | "Equal" => self.value == taint.value,
                operator => compares(operator, &taint.value, &self.value),
            }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeTerm {
    match_expressions: Vec<Expression>,
    match_fields: Vec<Expression>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct NodeSelector {
    pub node_selector_terms: Vec<NodeTerm>,
}

impl NodeTerm {
    pub fn of_labels<'a>(labels: impl Iterator<Item = (&'a Name, &'a [Name])>) -> Self {
        let match_expressions = labels.map(|(key, values)| Expression::among(key, values)).collect();
        Self { match_expressions, match_fields: Vec::new() }
    }

    /// Whether the term has an `In` expression for `key` whose values include `value`.
    pub fn lists(&self, key: &str, value: &str) -> bool {
        let mut rules =
            self.match_expressions.iter().filter(|rule| *rule.key == *key && &*rule.operator == "In");
        rules.any(|rule| rule.matches(Some(value)))
    }

    /// A copy of the term with the label key `from` replaced by `to`, or `None` if the term does not use `from`.
    pub fn rekeyed(&self, from: &str, to: &str) -> Option<Self> {
        let mut term = self.clone();
        term.match_expressions
            .iter_mut()
            .filter(|rule| &*rule.key == from)
            .for_each(|rule| rule.key = to.into());
        (term != *self).then_some(term)
    }

    pub fn and(mut self, other: &Self) -> Self {
        self.match_expressions.extend(other.match_expressions.iter().cloned());
        self
    }

    /// The keys that the term needs a node to have, and that these labels lack.
    pub fn missing_keys<'a>(&'a self, labels: &'a Labels) -> impl Iterator<Item = &'a Name> {
        self.match_expressions
            .iter()
            .filter(|rule| !rule.matches(None) && labels.get(&rule.key).is_none())
            .map(|rule| &rule.key)
    }

    pub fn names_a_node(&self) -> bool {
        self.named_node().is_some()
    }

    /// Evaluates `matchExpressions` and ignores `matchFields`, as the scheduler does for a volume's node affinity.
    pub fn matches_labels(&self, labels: &Labels) -> bool {
        !(self.match_expressions.is_empty() && self.match_fields.is_empty())
            && self.match_expressions.iter().all(|rule| rule.matches(labels.get(&rule.key)))
    }

    fn named_node(&self) -> Option<&Name> {
        self.match_fields.iter().find_map(|rule| match (&*rule.key, &*rule.operator, &rule.values[..]) {
            ("metadata.name", "In", [name]) => Some(name),
            _ => None,
        })
    }

    pub fn matches(&self, node: &Node) -> bool {
        let field = |key: &str| (key == "metadata.name").then_some(&*node.name);
        self.matches_labels(&node.labels)
            && self.match_fields.iter().all(|rule| rule.matches(field(&rule.key)))
    }
}

impl fmt::Display for NodeTerm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&joined(self.match_expressions.iter().chain(&self.match_fields), " and "))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HostPort {
    pub number: i32,
    pub protocol: Name,
    /// `None` means every address.
    pub address: Option<Name>,
}

impl HostPort {
    pub fn conflicts_with(&self, other: &Self) -> bool {
        (self.number, &self.protocol) == (other.number, &other.protocol)
            && (self.address.is_none() || other.address.is_none() || self.address == other.address)
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.number, self.protocol)
    }
}
