use std::{fmt, sync::Arc};

use crate::model::{HostPort, Name, NodeTerm, Owner, ResourceName, Taint, joined};

/// One reason that a pod cannot run on a node. It prints as a clause about that node.
#[derive(Clone, Debug, PartialEq)]
pub enum Obstacle {
    Cordoned,
    Taint(Taint),
    NodeSelector { key: Name, value: Name },
    NodeAffinity(Vec<NodeTerm>),
    HostPort { port: HostPort, holder: Option<Arc<Owner>> },
    Insufficient { resource: ResourceName, wanted: i64, allocatable: i64, taken: i64 },
}

impl Obstacle {
    /// `occupants` names whatever has taken room on the node, such as "DaemonSets".
    pub fn describe<'a>(&'a self, occupants: &'a str) -> impl fmt::Display + 'a {
        fmt::from_fn(move |f| match self {
            Self::Cordoned => f.write_str("it is cordoned"),
            Self::Taint(taint) => write!(f, "the pod does not tolerate its taint {taint}"),
            Self::NodeSelector { key, value } => write!(f, "it lacks the nodeSelector label {key}={value}"),
            Self::NodeAffinity(terms) => {
                write!(f, "it does not match the required node affinity {}", joined(terms, " or "))
            }
            Self::HostPort { port, holder: Some(holder) } => write!(f, "{holder} holds host port {port}"),
            Self::HostPort { port, holder: None } => write!(f, "another pod holds host port {port}"),
            Self::Insufficient { resource: ResourceName::Pods, allocatable, .. } => {
                write!(f, "{occupants} fill its {allocatable} pod slots")
            }
            Self::Insufficient { resource, wanted, allocatable, taken } => {
                let [wanted, allocatable, used] =
                    [wanted, allocatable, taken].map(|amount| resource.quantity(*amount));
                write!(f, "the pod requests {resource} {wanted}, and it has {allocatable} allocatable")?;
                if *taken > 0 { write!(f, " of which {occupants} take {used}") } else { Ok(()) }
            }
        })
    }
}
