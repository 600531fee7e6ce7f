//! The rules, other than size, by which pods and nodes choose each other.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{
    Labels, Name, Node, joined,
    selector::{Expression, compares},
};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Placement {
    pub node_selector: Labels,
    /// Required node affinity, of which one term must match. An empty list matches no node.
    pub node_terms: Option<Vec<NodeTerm>>,
    pub tolerations: Vec<Toleration>,
    pub host_ports: Vec<HostPort>,
    pub unmodelled: Vec<UnmodelledRule>,
}

impl Placement {
    /// The node that the affinity names, if it allows no other, as that of a DaemonSet's pod does.
    pub fn only_node(&self) -> Option<&Name> {
        let mut named = self.node_terms.iter().flatten().map(NodeTerm::named_node);
        let first = named.next()??;
        named.all(|other| other == Some(first)).then_some(first)
    }

    pub fn tolerates(&self, taint: &Taint) -> bool {
        self.tolerations.iter().any(|toleration| toleration.matches(taint))
    }
}

/// A scheduling rule that a pod uses and `fit` cannot judge.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UnmodelledRule {
    PodAffinity,
    TopologySpread,
    Volumes,
    ResourceClaims,
}

impl fmt::Display for UnmodelledRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::PodAffinity => "required pod affinity or anti-affinity",
            Self::TopologySpread => "topology spread constraints",
            Self::Volumes => "persistent volumes",
            Self::ResourceClaims => "dynamic resource claims",
        })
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

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct Toleration {
    key: Name,
    operator: Name,
    value: Name,
    effect: Name,
}

impl Toleration {
    fn matches(&self, taint: &Taint) -> bool {
        (self.effect.is_empty() || &*self.effect == taint.effect.name())
            && (self.key.is_empty() || self.key == taint.key)
            && match &*self.operator {
                "Exists" => true,
                "" | "Equal" => self.value == taint.value,
                operator => compares(operator, &taint.value, &self.value),
            }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeTerm {
    match_expressions: Vec<Expression>,
    match_fields: Vec<Expression>,
}

impl NodeTerm {
    fn named_node(&self) -> Option<&Name> {
        self.match_fields.iter().find_map(|rule| match (&*rule.key, &*rule.operator, &rule.values[..]) {
            ("metadata.name", "In", [name]) => Some(name),
            _ => None,
        })
    }

    pub fn matches(&self, node: &Node) -> bool {
        let field = |key: &str| (key == "metadata.name").then_some(&*node.name);
        !(self.match_expressions.is_empty() && self.match_fields.is_empty())
            && self.match_expressions.iter().all(|rule| rule.matches(node.labels.get(&rule.key)))
            && self.match_fields.iter().all(|rule| rule.matches(field(&rule.key)))
    }
}

impl fmt::Display for NodeTerm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&joined(self.match_expressions.iter().chain(&self.match_fields), " and "))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostPort {
    pub number: i32,
    pub protocol: Name,
    /// `None` is every address.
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
