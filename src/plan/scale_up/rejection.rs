//! Explains why no group can give a pod a node. The closest group is described in full, and the others are counted.

use std::{cmp::Reverse, fmt, mem::discriminant, sync::Arc};

use super::{
    Refusal,
    differences::differences,
    limits::{ClusterTotals, ScaleUpLimit},
    supply::GroupSupply,
};
use crate::{
    fit::{DeviceProblem, NodeFilter, Obstacle},
    model::{BrokenGroup, Labels, Name, Node, Pod, ResourceName, joined},
};

#[derive(Clone, Debug, PartialEq)]
pub struct GroupRejection {
    pub group: Name,
    pub obstacles: Vec<Obstacle>,
    /// The resources that the pod requests and the group does not declare. The group's nodes may still have them.
    pub unknown: Vec<ResourceName>,
    pub limits: Vec<ScaleUpLimit>,
    template_source: TemplateSource,
    /// How the group's real nodes differ from its declaration, in the ways that keep the pod off them.
    differences: Vec<String>,
    /// Another group, whose nodes have room for the pod but do not suit it.
    larger_group: Option<Name>,
}

/// Where the template of a group's next node came from.
#[derive(Clone, Debug, PartialEq)]
enum TemplateSource {
    /// The template was learnt from this node.
    Member(Name),
    /// The group spans zones, and its next node is expected in this zone. Another zone would suit the pod better.
    Zone(Name),
    Declaration {
        unknown_labels: Vec<Name>,
        advice: String,
    },
}

/// The groups, other than the closest, that are ruled out by the same kind of cause.
#[derive(Clone, Debug, PartialEq)]
pub struct OtherGroups {
    cause: FirstCause,
    pub count: usize,
}

#[derive(Clone, Debug, PartialEq)]
enum FirstCause {
    Obstacle(Obstacle),
    Limit(ScaleUpLimit),
    UnknownCapacity,
    /// The group fits the pod, but not before other pending pods have been scheduled.
    NextPass,
}

/// A [`GroupRejection`] without its [`TemplateSource`], which is slow to find.
struct CheckedGroup<'a, 'b> {
    supply: &'a GroupSupply<'b>,
    obstacles: Vec<Obstacle>,
    unknown: Vec<ResourceName>,
    limits: Vec<ScaleUpLimit>,
}

/// Explains why a pod gets no node. Call this after packing, so that `totals` include the plan's orders.
pub fn refusal(
    node_filter: &NodeFilter,
    pod: &Pod,
    supplies: &[GroupSupply],
    totals: &ClusterTotals,
    broken: &Arc<[BrokenGroup]>,
) -> Refusal {
    if !node_filter.blockers.is_empty() {
        return Refusal::Claims(node_filter.blockers.clone());
    }
    let terms = pod.spec.placement.node_terms.as_deref().unwrap_or_default();
    if !terms.is_empty() && terms.iter().all(|term| term.names_a_node()) {
        return Refusal::Pinned(terms.to_vec());
    }
    let mut checked = check_groups(node_filter, supplies, totals);
    let nearest = (0..checked.len()).min_by_key(|at| distance(&checked[*at]));
    let Some(mut closest) = nearest.map(|at| GroupRejection::new(node_filter, checked.remove(at))) else {
        return Refusal::NoGroup {
            closest: None,
            others: Vec::new(),
            broken: broken.clone(),
            might_fit: None,
        };
    };
    let is_tied = |it: &&Obstacle| matches!(it, Obstacle::Claim { .. });
    if let Some(claim) = closest.obstacles.iter().find(is_tied) {
        return Refusal::Claims(vec![claim.clone()]);
    }

    let is_large_enough = |group: &&CheckedGroup| {
        group.unknown.is_empty()
            && !group.obstacles.iter().any(|it| matches!(it, Obstacle::Insufficient { .. }))
    };
    closest.larger_group = checked.iter().find(is_large_enough).map(|it| it.supply.group.id.clone());
    let mut others = Vec::<OtherGroups>::new();
    for CheckedGroup { obstacles, unknown, limits, .. } in checked {
        let cause = match (obstacles.into_iter().next(), limits.into_iter().next()) {
            (Some(obstacle), _) => FirstCause::Obstacle(obstacle),
            (None, _) if !unknown.is_empty() => FirstCause::UnknownCapacity,
            (None, limit) => limit.map_or(FirstCause::NextPass, FirstCause::Limit),
        };
        match others.iter_mut().find(|others| is_alike(&others.cause, &cause)) {
            Some(alike) => alike.count += 1,
            None => others.push(OtherGroups { cause, count: 1 }),
        }
    }
    others.sort_by_key(|OtherGroups { cause, count }| {
        (matches!(cause, FirstCause::Obstacle(_)), Reverse(*count))
    });
    let might_fit = broken.iter().position(|group| closest.is_too_small() && group.might_hold(&pod.demand()));
    Refusal::NoGroup { closest: Some(Box::new(closest)), others, broken: broken.clone(), might_fit }
}

/// Lists what each group has against the pod, except for groups without a template.
pub fn survey(
    node_filter: &NodeFilter,
    supplies: &[GroupSupply],
    totals: &ClusterTotals,
) -> Vec<GroupRejection> {
    let checked = check_groups(node_filter, supplies, totals);
    checked.into_iter().map(|group| GroupRejection::new(node_filter, group)).collect()
}

fn check_groups<'a, 'b>(
    node_filter: &NodeFilter,
    supplies: &'a [GroupSupply<'b>],
    totals: &ClusterTotals,
) -> Vec<CheckedGroup<'a, 'b>> {
    let checked = supplies.iter().filter_map(|supply| {
        let next = supply.next()?;
        let mut obstacles = node_filter.obstacles_on_new(next);
        let is_unseen = supply.record.learnt.is_none();
        let is_unknown = |obstacle: &mut Obstacle| {
            is_unseen && matches!(obstacle, Obstacle::Insufficient { resource, .. } if !next.node.allocatable.lists(resource))
        };
        let unknown = obstacles.extract_if(.., is_unknown).filter_map(|obstacle| match obstacle {
            Obstacle::Insufficient { resource, .. } => Some(resource),
            _ => None,
        });
        let unknown: Vec<_> = unknown.collect();
Some(CheckedGroup { supply, obstacles, unknown, limits: supply.limits(totals) })
    });
    checked.collect()
}

/// How far a group is from suiting the pod. A group with the wrong labels or taints is further than one that is too
/// small. A group that would fit the pod but is in back-off is the closest of all.
fn distance(CheckedGroup { obstacles, unknown, limits, .. }: &CheckedGroup) -> impl Ord + use<> {
    let is_mismatch =
        |obstacle: &&Obstacle| matches!(obstacle, Obstacle::NodeSelector { .. } | Obstacle::NodeAffinity(_));
    let shortfalls = obstacles.iter().filter_map(|obstacle| match obstacle {
        Obstacle::Insufficient { wanted, allocatable, taken, .. } => Some(
            (i128::from(*wanted) - i128::from(*allocatable) + i128::from(*taken)) * 1000
                / i128::from(*wanted).max(1),
        ),
        _ => None,
    });
    // Almost every node has some ephemeral storage, and almost none has a device that it does not declare.
    let lacks_the_class = |it: &&Obstacle| {
        matches!(
            it,
            Obstacle::Devices { problem: DeviceProblem::TooFew { matching: 0, selector: None, .. }, .. }
        )
    };
    let devices = unknown.iter().filter(|name| name.is_extended()).count()
        + obstacles.iter().filter(lacks_the_class).count();
    let failed = limits.iter().find_map(|limit| {
        if let ScaleUpLimit::Backoff(backoff) = limit { Some(backoff.failed) } else { None }
    });
    let taints = obstacles.iter().filter(|it| matches!(it, Obstacle::Taint(_))).count();
    let counts =
        (devices, obstacles.iter().filter(is_mismatch).count(), taints, obstacles.len(), unknown.len());
    (counts, shortfalls.max(), Reverse(failed.filter(|_| obstacles.is_empty())))
}

fn is_alike(a: &FirstCause, b: &FirstCause) -> bool {
    match (a, b) {
        (FirstCause::Obstacle(a), FirstCause::Obstacle(b)) => match (a, b) {
            (Obstacle::NodeSelector { .. } | Obstacle::Taint(_), _) => a == b,
            (Obstacle::Insufficient { resource: a, .. }, Obstacle::Insufficient { resource: b, .. }) => {
                a == b
            }
            _ => a.label() == b.label(),
        },
        (FirstCause::Limit(a), FirstCause::Limit(b)) => discriminant(a) == discriminant(b),
        _ => a == b,
    }
}

fn template_source(node_filter: &NodeFilter, supply: &GroupSupply, obstacles: &[Obstacle]) -> TemplateSource {
    let labels = supply.next().map(|next| next.node.labels.clone()).unwrap_or_default();
    let would_help = |zone: &Labels| {
        supply.next().is_some_and(|next| {
            let elsewhere = next.moved_to(Node { labels: labels.overlaid(zone), ..Node::clone(&next.node) });
            node_filter.obstacles_on_new(&elsewhere).len() < node_filter.obstacles_on_new(next).len()
        })
    };
    let zone = labels
        .value(Node::ZONE)
        .filter(|_| supply.template.iter().flat_map(|template| &template.zones).any(would_help));
    match (zone, supply.template.as_ref().and_then(|template| template.model.clone())) {
        (Some(zone), _) => TemplateSource::Zone(zone.clone()),
        (None, Some(member)) => TemplateSource::Member(member),
        (None, None) => {
            let mut unknown_labels: Vec<_> =
                obstacles.iter().flat_map(|obstacle| obstacle.missing_labels(&labels)).collect();
            unknown_labels.sort();
            unknown_labels.dedup();
            TemplateSource::Declaration { unknown_labels, advice: supply.group.declared.advice.clone() }
        }
    }
}

impl GroupRejection {
    fn new(
        node_filter: &NodeFilter,
        CheckedGroup { supply, obstacles, unknown, limits }: CheckedGroup,
    ) -> Self {
        let template_source = template_source(node_filter, supply, &obstacles);
        let differences = obstacles.iter().flat_map(|obstacle| differences(supply, obstacle)).collect();
        Self {
            group: supply.group.id.clone(),
            obstacles,
            unknown,
            limits,
            template_source,
            differences,
            larger_group: None,
        }
    }

    fn is_too_small(&self) -> bool {
        !self.obstacles.is_empty()
            && self.obstacles.iter().all(|it| matches!(it, Obstacle::Insufficient { .. }))
    }

    fn describe_differences(&self) -> Option<String> {
        (!self.differences.is_empty()).then(|| {
            format!(
                "new nodes differ from what the group declares: they {}; correct the declaration, or mend the nodes and \
                 add one by hand",
                joined(&self.differences, " and ")
            )
        })
    }

    /// Every obstacle and limit, each as a label and a complete message.
    pub fn causes(&self) -> Vec<(&'static str, String)> {
        let obstacles = self
            .obstacles
            .iter()
            .map(|obstacle| (obstacle.label(), obstacle.describe("DaemonSets").to_string()));
        let mut causes: Vec<_> = obstacles.collect();
        if let TemplateSource::Declaration { unknown_labels, advice } = &self.template_source {
            let unseen =
                |what| format!("no node of the group has been seen, so its {what} is unknown; {advice}");
            causes.extend(
                self.unknown.iter().map(|name| ("UnknownCapacity", unseen(format!("capacity of {name}")))),
            );
            causes.extend(unknown_labels.iter().map(|key| ("UnknownLabel", unseen(format!("label {key}")))));
        }
        causes.extend(self.describe_differences().map(|message| ("NodeDiffers", format!("its {message}"))));
        let describe = |limit: &ScaleUpLimit| {
            let advice = limit.advice().filter(|_| self.obstacles.is_empty());
            joined([format!("the group {limit}")].into_iter().chain(advice.map(Into::into)), "; ")
        };
        causes.extend(self.limits.iter().map(|limit| (limit.label(), describe(limit))));
        causes
    }

    /// The cause, without the figures that change while the cause stays the same.
    pub fn dedup_key(&self) -> String {
        let limits = self.limits.iter().map(|limit| match limit {
            ScaleUpLimit::Backoff(_) | ScaleUpLimit::GroupMaximum(_) => limit.to_string(),
            ScaleUpLimit::Total { max, .. } => format!("{} {max}", limit.label()),
            _ => limit.label().into(),
        });
        format!("{} {:?} {:?} {}", self.group, self.obstacles, self.unknown, joined(limits, " "))
    }

    pub fn label(&self) -> &'static str {
        match (self.obstacles.first(), &self.template_source, self.limits.first()) {
            (Some(_), TemplateSource::Declaration { unknown_labels, .. }, _)
                if !unknown_labels.is_empty() =>
            {
                "UnknownLabel"
            }
            (Some(obstacle), ..) => obstacle.label(),
            _ if !self.unknown.is_empty() => "UnknownCapacity",
            (None, _, limit) => limit.map_or("NextPass", ScaleUpLimit::label),
        }
    }
}

impl fmt::Display for GroupRejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { group, obstacles, unknown, limits, template_source, .. } = self;
        if obstacles.is_empty() && unknown.is_empty() {
            if limits.is_empty() {
                return write!(f, "group {group} would fit it once other pending pods have been scheduled.");
            }
            let advice: Vec<_> = limits.iter().filter_map(ScaleUpLimit::advice).collect();
            let advice =
                if advice.is_empty() { String::new() } else { format!("; {}", joined(advice, " and ")) };
            return write!(f, "group {group} would fit it but {}{advice}.", joined(limits, " and "));
        }

        match template_source {
            _ if obstacles.is_empty() => write!(f, "group {group} might fit it"),
            TemplateSource::Member(member) => {
                write!(f, "a new node of group {group}, if it is like node {member}, could not take it")
            }
            TemplateSource::Zone(zone) => write!(
                f,
                "group {group} spans zones, and its next node, which is expected in {zone}, could not take it"
            ),
            TemplateSource::Declaration { .. } => write!(f, "a new node of group {group} could not take it"),
        }?;
        // Every obstacle must fit in one event, however long a user's terms are.
        let longest = MAX_OBSTACLE_BYTES / obstacles.len().max(1);
        for (at, obstacle) in obstacles.iter().enumerate() {
            let message = obstacle.describe("DaemonSets").to_string();
            let (kept, cut) = message.split_at(message.floor_char_boundary(longest));
            let separator = if at == 0 { ":" } else { ";" };
            write!(f, "{separator} {kept}{}", if cut.is_empty() { "" } else { "..." })?;
        }
        f.write_str(".")?;
        let lacks_a_device = |it: &Obstacle| matches!(it, Obstacle::Insufficient { resource, allocatable: 0, .. } if resource.is_extended());
        match template_source {
            _ if let Some(differences) = self.describe_differences() => write!(f, " Its {differences}.")?,
            TemplateSource::Declaration { unknown_labels, advice }
                if !(unknown_labels.is_empty() && unknown.is_empty()) =>
            {
                let gaps = unknown
                    .iter()
                    .map(|name| format!("capacity of {name}"))
                    .chain(unknown_labels.iter().map(|key| format!("label {key}")));
                write!(
                    f,
                    " No node of the group has been seen, so its {} is unknown; {advice}.",
                    joined(gaps, " and ")
                )?;
            }
            _ if obstacles.iter().any(|it| matches!(it, Obstacle::Devices { problem: DeviceProblem::AllocatedElsewhere, .. })) => {
                f.write_str(" All pods that share a claim must run where its devices are.")?
            }
            TemplateSource::Declaration { .. } if obstacles.iter().any(|it| matches!(it, Obstacle::Devices { .. })) => {
                f.write_str(" No node of the group has been seen; if its nodes have such devices, describe them in nodes.devices.")?
            }
_ if let Some(larger) = self.larger_group.as_ref().filter(|_| self.is_too_small()) => write!(
                f,
                " Lower the request, or let the pod use group {larger}, whose nodes are large enough."
            )?,
            _ if obstacles.iter().any(lacks_a_device) => {
                f.write_str(" Add a group whose nodes have that resource.")?
            }
            _ if self.is_too_small() => {
                f.write_str(" Lower the request, or add a group of larger nodes.")?;
            }
            TemplateSource::Zone(_) => f.write_str(" To control the zone, create a group for each zone.")?,
            _ => f.write_str(" Change that, or add a group that suits the pod.")?,
        }
        match &limits[..] {
            [] => Ok(()),
            [ScaleUpLimit::GroupMaximum(_)] if !obstacles.is_empty() => {
                write!(f, " The group also {}, but raising the maximum would not help.", limits[0])
            }
            _ => write!(f, " The group also {}.", joined(limits, " and ")),
        }
    }
}

impl fmt::Display for OtherGroups {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { cause, count } = self;
        let (groups, s, is, has) =
            if *count == 1 { ("group", "s", "is", "has") } else { ("groups", "", "are", "have") };
        write!(f, "{count} other {groups} ")?;
        match cause {
            FirstCause::Obstacle(obstacle) => match obstacle {
                Obstacle::NodeSelector { key, value } => write!(f, "lack{s} label {key}={value}"),
                Obstacle::Taint(taint) => write!(f, "{has} the taint {taint}"),
                Obstacle::Insufficient { resource, .. } => write!(f, "{has} too little {resource}"),
                _ => write!(f, "{is} ruled out by {}", obstacle.rule()),
            },
            FirstCause::Limit(limit) => match limit {
                ScaleUpLimit::GroupMaximum(_) => write!(f, "would fit it but {is} at the maximum"),
                ScaleUpLimit::Backoff(_) => write!(f, "would fit it but {is} in back-off"),
                ScaleUpLimit::GroupCannotGrow(_) => f.write_str("would fit it but cannot grow"),
                ScaleUpLimit::GroupUnhealthy { .. } => write!(f, "would fit it but {is} unhealthy"),
                _ => f.write_str("would fit it but may not grow the cluster"),
            },
            FirstCause::UnknownCapacity => write!(f, "{has} unknown capacity for it"),
            FirstCause::NextPass => f.write_str("would fit it once other pending pods have been scheduled"),
        }
    }
}

const MAX_OBSTACLE_BYTES: usize = 600;
