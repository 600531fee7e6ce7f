//! The reasons that a pod cannot run on a node, and their messages.

use std::{fmt, sync::Arc};

use super::DeviceProblem;
use crate::{
    config::NodeSettings,
    model::{
        HostPort, Key, Labels, Name, NodeTerm, Owner, Placement, PodTerm, Quantity, ResourceName, Spread,
        Taint, counted, joined,
    },
};

/// One reason that a pod cannot run on a node. It prints as a clause about that node.
#[derive(Clone, Debug, PartialEq)]
pub enum Obstacle {
    Cordoned,
    Taint(Taint),
    NodeSelector {
        key: Name,
        value: Name,
    },
    NodeAffinity(Vec<NodeTerm>),
    HostPort {
        port: HostPort,
        holder: Option<Arc<Owner>>,
    },
    Insufficient {
        resource: ResourceName,
        wanted: i64,
        allocatable: i64,
        taken: i64,
    },
    PodAffinity(Box<PodTerm>),
    PodAntiAffinity {
        term: Box<PodTerm>,
        domain: Name,
    },
    /// Another pod's anti-affinity matches this pod. `by` names the other pod's controller, or else the other pod.
    OthersAntiAffinity {
        by: String,
        term: Box<PodTerm>,
        domain: Name,
    },
    Spread {
        constraint: Box<Spread>,
        domain: Name,
        /// The number of matching pods in `domain`.
        count: u32,
        /// The number of matching pods in the emptiest domain, or 0 while there are fewer than `minDomains`.
        min_count: u32,
        domains: usize,
    },
    NoTopologyLabel {
        key: Name,
        rule: &'static str,
    },
    /// The claim itself is the problem, so adding a node cannot help.
    Claim {
        claim: Name,
        problem: ClaimProblem,
    },
    VolumeAffinity {
        claim: Name,
        terms: Vec<NodeTerm>,
    },
    VolumeZone {
        claim: Name,
        key: &'static str,
        value: Name,
    },
    NoVolume {
        claim: Name,
        class: Name,
    },
    ClassTopology {
        claim: Name,
        class: Name,
        terms: Vec<NodeTerm>,
    },
    StorageCapacity {
        claim: Name,
        class: Name,
        size: Quantity,
        largest: Option<Quantity>,
    },
    MissingDriver(Name),
    AttachLimit {
        driver: Name,
        limit: u32,
        attached: usize,
        wanted: usize,
    },
    DiskInUse {
        disk: Name,
        pod: Key,
    },
    Devices {
        claim: Name,
        problem: DeviceProblem,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub enum ClaimProblem {
    Missing,
    Terminating,
    /// The claim has the name that the pod's ephemeral volume needs, but the pod does not own the claim.
    NotOwnedByPod,
    VolumeMissing(Name),
    Unbound {
        class: Name,
        class_exists: bool,
    },
    /// The claim is `ReadWriteOncePod`, and the named pod is using it.
    InUse(Name),
    /// The claim's volume is being provisioned for the named node.
    TiedToNode(Name),
}

/// A scheduling rule that applies to a pod, and that `fit` cannot evaluate.
#[derive(Clone, Debug, PartialEq)]
pub enum Unmodelled {
    Scheduler(Name),
}

impl Unmodelled {
    pub fn of(placement: &Placement, settings: &NodeSettings) -> Option<Self> {
        placement
            .scheduler
            .clone()
            .filter(|name| !settings.other_schedulers.contains(name))
            .map(Self::Scheduler)
    }
}

impl Obstacle {
    /// Whether this only says that plimsoll cannot tell.
    pub fn is_unjudged(&self) -> bool {
        matches!(self, Self::Devices { problem: DeviceProblem::Unjudged(_), .. })
    }

    pub fn label(&self) -> &'static str {
        match self {
            Self::Cordoned => "Cordoned",
            Self::Taint(_) => "Taint",
            Self::NodeSelector { .. } => "NodeSelector",
            Self::NodeAffinity(_) => "NodeAffinity",
            Self::HostPort { .. } => "HostPort",
            Self::Insufficient { .. } => "Insufficient",
            Self::PodAffinity(_) => "PodAffinity",
            Self::PodAntiAffinity { .. } => "PodAntiAffinity",
            Self::OthersAntiAffinity { .. } => "OthersAntiAffinity",
            Self::Spread { .. } => "TopologySpread",
            Self::NoTopologyLabel { .. } => "NoTopologyLabel",
            Self::Claim { problem, .. } => match problem {
                ClaimProblem::Missing => "ClaimMissing",
                ClaimProblem::Terminating => "ClaimTerminating",
                ClaimProblem::NotOwnedByPod => "ClaimOfAnotherPod",
                ClaimProblem::VolumeMissing(_) => "VolumeMissing",
                ClaimProblem::Unbound { .. } => "ClaimUnbound",
                ClaimProblem::InUse(_) => "ClaimInUse",
                ClaimProblem::TiedToNode(_) => "ClaimTiedToNode",
            },
            Self::VolumeAffinity { .. } => "VolumeAffinity",
            Self::VolumeZone { .. } => "VolumeZone",
            Self::NoVolume { .. } => "NoVolume",
            Self::ClassTopology { .. } => "StorageClassTopology",
            Self::StorageCapacity { .. } => "StorageCapacity",
            Self::MissingDriver(_) => "MissingDriver",
            Self::AttachLimit { .. } => "AttachLimit",
            Self::DiskInUse { .. } => "DiskInUse",
            Self::Devices { problem, .. } => problem.label(),
        }
    }

    /// Whether the obstacle would go if other pods left the node.
    pub fn is_lack_of_room(&self) -> bool {
        matches!(self, Self::Insufficient { .. } | Self::Devices { problem: DeviceProblem::InUse, .. })
    }

    /// The kind of scheduling rule that causes the obstacle, by its name in Kubernetes.
    pub fn rule(&self) -> &'static str {
        match self {
            Self::Cordoned | Self::Taint(_) => "taints",
            Self::NodeSelector { .. } => "the nodeSelector",
            Self::NodeAffinity(_) => "node affinity",
            Self::HostPort { .. } => "a host port",
            Self::Insufficient { .. } => "resources",
            Self::PodAffinity(_) => "pod affinity",
            Self::PodAntiAffinity { .. } | Self::OthersAntiAffinity { .. } => "pod anti-affinity",
            Self::Spread { .. } => "topology spread",
            Self::NoTopologyLabel { rule, .. } => rule,
            Self::Claim { .. }
            | Self::VolumeAffinity { .. }
            | Self::VolumeZone { .. }
            | Self::NoVolume { .. }
            | Self::ClassTopology { .. }
            | Self::StorageCapacity { .. }
            | Self::MissingDriver(_)
            | Self::AttachLimit { .. }
            | Self::DiskInUse { .. } => "its volumes",
            Self::Devices { .. } => "its resource claims",
        }
    }

    /// The label keys that this obstacle refers to and that are absent from `labels`.
    pub fn missing_labels(&self, labels: &Labels) -> Vec<Name> {
        let mut keys = match self {
            Self::NodeSelector { key, .. } | Self::NoTopologyLabel { key, .. } => vec![key.clone()],
            Self::VolumeZone { key, .. } => vec![(*key).into()],
            Self::NodeAffinity(terms)
            | Self::VolumeAffinity { terms, .. }
            | Self::ClassTopology { terms, .. } => {
                terms.iter().flat_map(|term| term.missing_keys(labels)).cloned().collect()
            }
            _ => Vec::new(),
        };
        keys.retain(|key| labels.get(key).is_none());
        keys
    }

    /// Describes the obstacle. `occupants` names the pods that are on the node, such as "DaemonSets".
    pub fn describe<'a>(&'a self, occupants: &'a str) -> impl fmt::Display + 'a {
        let any_of = |terms: &[NodeTerm]| {
            if terms.is_empty() { "with no terms".into() } else { joined(terms, " or ") }
        };
        fmt::from_fn(move |f| match self {
            Self::Cordoned => f.write_str("it is cordoned"),
            Self::Taint(taint) => write!(f, "the pod does not tolerate its taint {taint}"),
            Self::NodeSelector { key, value } => write!(f, "it lacks the nodeSelector label {key}={value}"),
            Self::NodeAffinity(terms) => {
                write!(f, "it does not match the required node affinity {}", any_of(terms))
            }
            Self::HostPort { port, holder: Some(holder) } => write!(f, "{holder} holds host port {port}"),
            Self::HostPort { port, holder: None } => write!(f, "another pod holds host port {port}"),
            Self::Insufficient { resource: ResourceName::Pods, allocatable, .. } => {
                write!(f, "{occupants} fill its {allocatable} pod slots")
            }
            Self::Insufficient { resource, wanted, allocatable, taken } => {
                let [wanted, allocatable, used] =
                    [wanted, allocatable, taken].map(|amount| resource.quantity(*amount));
                let [wanted, allocatable] = wanted.format_distinctly(allocatable);
                write!(f, "the pod requests {resource} {wanted}, and it has {allocatable} allocatable")?;
                if *taken > 0 { write!(f, " of which {occupants} take {used}") } else { Ok(()) }
            }
            Self::PodAffinity(term) => write!(f, "no pod there meets the required pod affinity {term}"),
            Self::PodAntiAffinity { term, domain } => {
                write!(f, "the required pod anti-affinity {term} matches a pod in {domain}")
            }
            Self::OthersAntiAffinity { by, term, domain } => {
                write!(f, "the required pod anti-affinity {term} of {by} keeps the pod out of {domain}")
            }
            Self::Spread { constraint, domain, count, min_count, domains } => {
                let Spread { topology_key, max_skew, min_domains, .. } = &**constraint;
                let pods = counted(*count as usize, "matching pod");
                write!(
                    f,
                    "the topology spread constraint on {topology_key} has maxSkew {max_skew}, and {domain} has {pods} "
                )?;
                match min_domains.filter(|min| *domains < *min as usize) {
                    Some(min) => {
                        write!(f, "while there are fewer domains ({domains}) than minDomains ({min})")
                    }
                    None => write!(f, "while another domain has {min_count}"),
                }
            }
            Self::NoTopologyLabel { key, rule } => {
                write!(f, "it lacks the label {key}, which the {rule} needs")
            }
            Self::Claim { claim, problem } => write!(f, "PersistentVolumeClaim {claim} {problem}"),
            Self::VolumeAffinity { claim, terms } => {
                write!(f, "the volume of claim {claim} needs a node with {}", any_of(terms))
            }
            Self::VolumeZone { claim, key, value } => {
                write!(f, "the volume of claim {claim} needs a node with {key}={value}")
            }
            Self::NoVolume { claim, class } => {
                write!(
                    f,
                    "claim {claim} matches no free volume there, and StorageClass {class} cannot provision one"
                )
            }
            Self::ClassTopology { claim, class, terms } => {
                write!(
                    f,
                    "StorageClass {class} provisions claim {claim} only for a node with {}",
                    any_of(terms)
                )
            }
            Self::StorageCapacity { claim, class, size, largest } => {
                write!(f, "claim {claim} needs {size}, and StorageClass {class} reports ")?;
                match largest {
                    Some(largest) => write!(f, "at most {largest} there"),
                    None => f.write_str("no capacity there"),
                }
            }
            Self::MissingDriver(driver) => write!(f, "the CSI driver {driver} is not installed there"),
            Self::AttachLimit { driver, limit, attached, wanted } => {
                write!(
                    f,
                    "the pod needs {} of CSI driver {driver}, whose attach limit is {limit}",
                    counted(*wanted, "volume")
                )?;
                if *attached > 0 { write!(f, ", with {attached} already attached") } else { Ok(()) }
            }
            Self::DiskInUse { disk, pod } => write!(f, "pod {pod} has disk {disk} mounted"),
            Self::Devices { claim, problem } => write!(f, "resource claim {claim} {problem}"),
        })
    }
}

impl fmt::Display for ClaimProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Missing => f.write_str("does not exist"),
            Self::Terminating => f.write_str("is being deleted"),
            Self::NotOwnedByPod => {
                f.write_str("is needed for an ephemeral volume, but the pod does not own it")
            }
            Self::VolumeMissing(volume) => write!(f, "names the volume {volume}, which does not exist"),
            Self::Unbound { class, .. } if class.is_empty() => {
                f.write_str("is unbound and has no StorageClass")
            }
            Self::Unbound { class, class_exists: false } => {
                write!(f, "is unbound, and its StorageClass {class} does not exist")
            }
            Self::Unbound { class, .. } => {
                write!(f, "is unbound, and must be bound before scheduling (StorageClass {class})")
            }
            Self::InUse(pod) => write!(f, "is ReadWriteOncePod and in use by pod {pod}"),
            Self::TiedToNode(node) => write!(f, "is being provisioned for node {node}"),
        }
    }
}

impl fmt::Display for Unmodelled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Scheduler(name) => write!(f, "the scheduler {name}"),
        }
    }
}
