//! Why no group gives a pod a node: all about the one that came closest, and a count of the rest.

use std::{fmt, sync::Arc};

use super::{Refusal, limits::ScaleUpLimit, supply::GroupSupply};
use crate::{
    fit::{NodeFilter, Obstacle},
    model::{BrokenGroup, Labels, Name, Node, Pod, ResourceName, joined},
};

#[derive(Clone, Debug, PartialEq)]
pub struct GroupRejection {
    pub group: Name,
    pub obstacles: Vec<Obstacle>,
    /// What the pod requests and nothing says whether the group has. That is not "insufficient".
    pub unknown: Vec<ResourceName>,
    pub limits: Vec<ScaleUpLimit>,
    basis: TemplateSource,
}

/// What a new node was judged by.
#[derive(Clone, Debug, PartialEq)]
enum TemplateSource {
    Member(Name),
    /// The group spans zones, and its next node is expected in this one, where another would do better.
    Zone(Name),
    Declaration {
        unknown_labels: Vec<Name>,
        advice: String,
    },
}

/// The first thing in the way of some other groups, and how many they are.
#[derive(Clone, Debug, PartialEq)]
pub struct Others(Result<Obstacle, Option<ScaleUpLimit>>, usize);

/// `limits` are each supply's, once the plan is complete.
pub fn refusal(
    node_filter: &NodeFilter,
    pod: &Pod,
    supplies: &[GroupSupply],
    limits: &[Vec<ScaleUpLimit>],
    broken: &Arc<[BrokenGroup]>,
) -> Refusal {
    if !node_filter.blockers.is_empty() {
        return Refusal::Claims(node_filter.blockers.clone());
    }
    let terms = pod.spec.placement.node_terms.as_deref().unwrap_or_default();
    if !terms.is_empty() && terms.iter().all(|term| term.names_a_node()) {
        return Refusal::Pinned(terms.to_vec());
    }
    let mut judged = judge_all(node_filter, supplies, limits);
    let nearest = (0..judged.len()).min_by_key(|at| distance(&judged[*at].1, &judged[*at].2, judged[*at].3));
    let Some(closest) = nearest.map(|at| GroupRejection::new(node_filter, judged.remove(at))) else {
        return Refusal::NoGroup { closest: None, others: Vec::new(), broken: broken.clone() };
    };
    if let Some(tie) = closest.obstacles.iter().find(|it| matches!(it, Obstacle::Claim { .. })) {
        return Refusal::Claims(vec![tie.clone()]);
    }

    let mut others = Vec::<Others>::new();
    for (_, obstacles, unknown, limits) in judged {
        let first = obstacles
            .into_iter()
            .next()
            .ok_or_else(|| limits.first().filter(|_| unknown.is_empty()).cloned());
        match others.iter_mut().find(|it| is_alike(&it.0, &first)) {
            Some(alike) => alike.1 += 1,
            None => others.push(Others(first, 1)),
        }
    }
    others.sort_by_key(|Others(cause, count)| (cause.is_ok(), std::cmp::Reverse(*count)));
    Refusal::NoGroup { closest: Some(Box::new(closest)), others, broken: broken.clone() }
}

/// A verdict on every group that has a next node.
pub fn survey(
    node_filter: &NodeFilter,
    supplies: &[GroupSupply],
    limits: &[Vec<ScaleUpLimit>],
) -> Vec<GroupRejection> {
    judge_all(node_filter, supplies, limits)
        .into_iter()
        .map(|judged| GroupRejection::new(node_filter, judged))
        .collect()
}

type Judged<'a, 'b> = (&'a GroupSupply<'b>, Vec<Obstacle>, Vec<ResourceName>, &'a Vec<ScaleUpLimit>);

fn judge_all<'a, 'b>(
    node_filter: &NodeFilter,
    supplies: &'a [GroupSupply<'b>],
    limits: &'a [Vec<ScaleUpLimit>],
) -> Vec<Judged<'a, 'b>> {
    let judged = supplies.iter().zip(limits).filter_map(|(supply, limits)| {
        let next = supply.next()?;
        let mut obstacles = node_filter.obstacles_on_new(next);
        let is_unseen = supply.record.learnt.is_none();
        let is_unknown = |it: &mut Obstacle| {
            is_unseen && matches!(it, Obstacle::Insufficient { resource, .. } if !next.node.allocatable.lists(resource))
        };
        let unknown = obstacles.extract_if(.., is_unknown).filter_map(|obstacle| match obstacle {
            Obstacle::Insufficient { resource, .. } => Some(resource),
            _ => None,
        });
        let unknown: Vec<_> = unknown.collect();
        Some((supply, obstacles, unknown, limits))
    });
    judged.collect()
}

/// A group that the pod is not meant for is further off than one that is too small, and one that
/// would fit it but has failed is the nearest of all.
fn distance(obstacles: &[Obstacle], unknown: &[ResourceName], limits: &[ScaleUpLimit]) -> impl Ord + use<> {
    let is_mismatch =
        |it: &&Obstacle| matches!(it, Obstacle::NodeSelector { .. } | Obstacle::NodeAffinity(_));
    let shortfalls = obstacles.iter().filter_map(|obstacle| match obstacle {
        Obstacle::Insufficient { wanted, allocatable, taken, .. } => Some(
            (i128::from(*wanted) - i128::from(*allocatable) + i128::from(*taken)) * 1000
                / i128::from(*wanted).max(1),
        ),
        _ => None,
    });
    // Almost every node has some ephemeral storage, and almost none has a device that it does not declare.
    let devices = unknown.iter().filter(|name| name.is_extended()).count();
    let failed = limits.iter().find_map(|limit| {
        if let ScaleUpLimit::Backoff(backoff) = limit { Some(backoff.failed) } else { None }
    });
    let taints = obstacles.iter().filter(|it| matches!(it, Obstacle::Taint(_))).count();
    let counts =
        (devices, obstacles.iter().filter(is_mismatch).count(), taints, obstacles.len(), unknown.len());
    (counts, shortfalls.max(), std::cmp::Reverse(failed.filter(|_| obstacles.is_empty())))
}

fn is_alike(a: &Result<Obstacle, Option<ScaleUpLimit>>, b: &Result<Obstacle, Option<ScaleUpLimit>>) -> bool {
    match (a, b) {
        (Ok(a @ (Obstacle::NodeSelector { .. } | Obstacle::Taint(_))), Ok(b)) => a == b,
        (Ok(Obstacle::Insufficient { resource: a, .. }), Ok(Obstacle::Insufficient { resource: b, .. })) => {
            a == b
        }
        (Ok(a), Ok(b)) => a.label() == b.label(),
        (Err(a), Err(b)) => a.as_ref().map(std::mem::discriminant) == b.as_ref().map(std::mem::discriminant),
        _ => false,
    }
}

fn basis(node_filter: &NodeFilter, supply: &GroupSupply, obstacles: &[Obstacle]) -> TemplateSource {
    let labels = supply.next().map(|next| next.node.labels.clone()).unwrap_or_default();
    let would_help = |zone: &Labels| {
        supply.next().is_some_and(|next| {
            let elsewhere = next.moved_to(Node { labels: labels.overlaid(zone), ..Node::clone(&next.node) });
            node_filter.obstacles_on_new(&elsewhere).len() < node_filter.obstacles_on_new(next).len()
        })
    };
    let zone =
        labels.value(Node::ZONE).filter(|_| supply.template.iter().flat_map(|it| &it.zones).any(would_help));
    match (zone, supply.template.as_ref().and_then(|it| it.model.clone())) {
        (Some(zone), _) => TemplateSource::Zone(zone.clone()),
        (None, Some(member)) => TemplateSource::Member(member),
        (None, None) => {
            let mut unknown_labels: Vec<_> =
                obstacles.iter().flat_map(|it| it.missing_labels(&labels)).collect();
            unknown_labels.sort();
            unknown_labels.dedup();
            TemplateSource::Declaration { unknown_labels, advice: supply.group.declared.advice.clone() }
        }
    }
}

impl GroupRejection {
    fn new(node_filter: &NodeFilter, (supply, obstacles, unknown, limits): Judged) -> Self {
        let basis = basis(node_filter, supply, &obstacles);
        Self { group: supply.group.id.clone(), obstacles, unknown, limits: limits.clone(), basis }
    }

    /// Everything in the way, each with its label, and nothing cut short.
    pub fn causes(&self) -> Vec<(&'static str, String)> {
        let obstacles = self.obstacles.iter().map(|it| (it.label(), it.describe("DaemonSets").to_string()));
        let mut causes: Vec<_> = obstacles.collect();
        if let TemplateSource::Declaration { unknown_labels, advice } = &self.basis {
            let unseen =
                |what| format!("no node of the group has been seen, so its {what} is unknown; {advice}");
            causes.extend(
                self.unknown.iter().map(|it| ("UnknownCapacity", unseen(format!("capacity of {it}")))),
            );
            causes.extend(unknown_labels.iter().map(|it| ("UnknownLabel", unseen(format!("label {it}")))));
        }
        let limit = |it: &ScaleUpLimit| {
            joined([format!("the group {it}")].into_iter().chain(it.advice().map(Into::into)), "; ")
        };
        causes.extend(self.limits.iter().map(|it| (it.label(), limit(it))));
        causes
    }

    /// The cause, without the figures that move while it stays the same.
    pub fn gist(&self) -> String {
        let limits = self.limits.iter().map(|limit| match limit {
            ScaleUpLimit::Backoff(_) | ScaleUpLimit::GroupMaximum(_) => limit.to_string(),
            ScaleUpLimit::Total { most, .. } => format!("{} {most}", limit.label()),
            _ => limit.label().into(),
        });
        format!("{} {:?} {:?} {}", self.group, self.obstacles, self.unknown, joined(limits, " "))
    }

    pub fn label(&self) -> &'static str {
        match (self.obstacles.first(), &self.basis, self.limits.first()) {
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
        let Self { group, obstacles, unknown, limits, basis } = self;
        if obstacles.is_empty() && unknown.is_empty() {
            if limits.is_empty() {
                return write!(f, "group {group} would fit it once other pending pods have their places.");
            }
            let advice: Vec<_> = limits.iter().filter_map(ScaleUpLimit::advice).collect();
            let advice =
                if advice.is_empty() { String::new() } else { format!("; {}", joined(advice, " and ")) };
            return write!(f, "group {group} would fit it but {}{advice}.", joined(limits, " and "));
        }

        match basis {
            _ if obstacles.is_empty() => write!(f, "group {group} might fit it"),
            TemplateSource::Member(member) => {
                write!(f, "a new node of group {group}, judged by its member {member}, could not take it")
            }
            TemplateSource::Zone(zone) => write!(
                f,
                "the next node of group {group}, which spans zones and should add it in {zone}, could not take it"
            ),
            TemplateSource::Declaration { .. } => write!(f, "a new node of group {group} could not take it"),
        }?;
        // Every obstacle must fit in one event, however long a user's terms are.
        let longest = ROOM_FOR_OBSTACLES / obstacles.len().max(1);
        for (at, obstacle) in obstacles.iter().enumerate() {
            let words = obstacle.describe("DaemonSets").to_string();
            let (kept, cut) = words.split_at(words.floor_char_boundary(longest));
            write!(
                f,
                "{} {kept}{}",
                if at == 0 { ":" } else { ";" },
                if cut.is_empty() { "" } else { "..." }
            )?;
        }
        f.write_str(".")?;
        match basis {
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
            _ if obstacles.iter().all(|it| matches!(it, Obstacle::Insufficient { .. })) => {
                f.write_str(" Lower the request, or add a group of larger nodes.")?;
            }
            TemplateSource::Zone(_) => f.write_str(" Only a group for each zone lets the zone be chosen.")?,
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

impl Others {
    pub fn count(&self) -> usize {
        self.1
    }
}

impl fmt::Display for Others {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(cause, count) = self;
        let (groups, s, is, has) =
            if *count == 1 { ("group", "s", "is", "has") } else { ("groups", "", "are", "have") };
        write!(f, "{count} other {groups} ")?;
        match cause {
            Ok(Obstacle::NodeSelector { key, value }) => write!(f, "lack{s} label {key}={value}"),
            Ok(Obstacle::Taint(taint)) => write!(f, "{has} the taint {taint}"),
            Ok(Obstacle::Insufficient { resource, .. }) => write!(f, "{has} too little {resource}"),
            Ok(obstacle) => write!(f, "{is} ruled out by {}", obstacle.rule()),
            Err(Some(ScaleUpLimit::GroupMaximum(_))) => write!(f, "would fit it but {is} at the maximum"),
            Err(Some(ScaleUpLimit::Backoff(_))) => write!(f, "would fit it but {is} in back-off"),
            Err(Some(ScaleUpLimit::GroupUnhealthy { .. })) => write!(f, "would fit it but {is} unhealthy"),
            Err(Some(_)) => f.write_str("would fit it but may not grow the cluster"),
            Err(None) => write!(f, "{has} unknown capacity for it"),
        }
    }
}

const ROOM_FOR_OBSTACLES: usize = 600;
