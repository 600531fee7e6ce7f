//! Pod affinity, pod anti-affinity and topology spread constraints.

use std::fmt;

use serde::Deserialize;

use super::{Name, Pod, Selector, joined};

/// One required term of pod affinity or anti-affinity.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodTerm {
    /// `None` matches no pod.
    label_selector: Option<Selector>,
    namespaces: Vec<Name>,
    namespace_selector: Option<Selector>,
    pub topology_key: Name,
    match_label_keys: Vec<Name>,
    mismatch_label_keys: Vec<Name>,
}

/// A topology spread constraint.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spread {
    pub max_skew: u32,
    pub topology_key: Name,
    when_unsatisfiable: Name,
    label_selector: Option<Selector>,
    match_label_keys: Vec<Name>,
    pub min_domains: Option<u32>,
    node_affinity_policy: Name,
    node_taints_policy: Name,
    /// Set for a placeholder, whose pod comes only once the nodes that are being removed have gone.
    #[serde(skip)]
    pub ignores_leaving_nodes: bool,
}

/// The pods that an affinity term or a spread constraint selects, resolved for the pod that carries the rule.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PodFilter {
    pub selector: Option<Selector>,
    pub namespaces: Vec<Name>,
    pub namespace_selector: Option<Selector>,
}

impl PodTerm {
    pub fn crosses_namespaces(&self) -> bool {
        !self.namespaces.is_empty() || self.namespace_selector.is_some()
    }

    pub fn filter(&self, owner: &Pod) -> PodFilter {
        // The API server merges the label keys into the selector of a pod, but not of a template.
        let merged = |selector: Selector| match owner.uid.is_empty() {
            true => selector.narrowed("In", &self.match_label_keys, &owner.labels).narrowed(
                "NotIn",
                &self.mismatch_label_keys,
                &owner.labels,
            ),
            false => selector,
        };
        PodFilter {
            selector: self.label_selector.clone().map(merged),
            namespaces: if self.crosses_namespaces() {
                self.namespaces.clone()
            } else {
                vec![owner.key.namespace.clone()]
            },
            namespace_selector: self.namespace_selector.clone(),
        }
    }
}

impl Spread {
    pub fn is_hard(&self) -> bool {
        &*self.when_unsatisfiable == "DoNotSchedule"
    }

    pub fn honours_node_affinity(&self) -> bool {
        &*self.node_affinity_policy != "Ignore"
    }

    pub fn honours_taints(&self) -> bool {
        &*self.node_taints_policy == "Honor"
    }

    pub fn filter(&self, owner: &Pod) -> PodFilter {
        PodFilter {
            selector: self
                .label_selector
                .clone()
                .map(|selector| selector.narrowed("In", &self.match_label_keys, &owner.labels)),
            namespaces: vec![owner.key.namespace.clone()],
            namespace_selector: None,
        }
    }
}

impl fmt::Display for PodTerm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.label_selector {
            Some(selector) => write!(f, "{{{selector}}}")?,
            None => f.write_str("without a labelSelector")?,
        }
        if !self.namespaces.is_empty() {
            write!(f, " in namespace {}", joined(&self.namespaces, " or "))?;
        }
        write!(f, " by {}", self.topology_key)
    }
}
