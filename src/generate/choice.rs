//! Chooses a workload's update mode and policy from the labels and the rules that select it.

use std::fmt;

use crate::{
    api::{ContainerPolicy, LimitPolicy, UpdateMode},
    cluster::Cluster,
    config::{LabelSelector, NamePattern, Rule, Settings},
    model::{Labels, Name, OwnerKind, PerResource, Resource, Workload, joined},
};

pub const MODE_LABEL: &str = "plimsoll.dev/mode";

/// What the labels and the rules ask for one workload.
#[derive(Clone, Debug, PartialEq)]
pub struct Choice {
    pub mode: UpdateMode,
    pub source: Source,
    /// The value of the deciding label, if that is not an update mode. The mode is then `Off`.
    pub invalid_label: Option<Name>,
    /// The policy for all containers, if any rule gives one.
    pub policy: Option<ContainerPolicy>,
    pub limit_policy: PerResource<Option<LimitPolicy>>,
}

/// Where the update mode comes from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    /// Holds the rule's index.
    Rule(usize),
    NamespaceLabel,
    WorkloadLabel,
}

/// From the widest to the narrowest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Scope {
    Cluster,
    SomeNamespaces,
    NamedNamespace,
    NamespaceLabel,
    SomeWorkloads,
    NamedWorkload,
    WorkloadLabel,
}

impl Choice {
    /// `None` if nothing gives the workload an update mode.
    pub fn of(cluster: &Cluster, settings: &Settings, workload: &Workload) -> Option<Self> {
        let (labels, namespace) = (&workload.top_level.as_ref()?.labels, &workload.id.key.namespace);
        if namespace == cluster.own_namespace() || !settings.namespaces.covers(namespace) {
            return None;
        }
        let namespace_labels = cluster.namespace_labels(namespace).cloned().unwrap_or_default();
        let rules = settings.rules.iter().enumerate();
        let mut rules: Vec<_> = rules
            .filter_map(|(at, rule)| Some((scope(rule, workload, labels, &namespace_labels)?, at, rule)))
            .collect();
        rules.sort_by_key(|(scope, at, _)| std::cmp::Reverse((*scope, *at)));

        let by_rule =
            rules.iter().find_map(|(scope, at, rule)| Some((*scope, Source::Rule(*at), Ok(rule.mode?))));
        let by_label = [
            (Scope::NamespaceLabel, Source::NamespaceLabel, &namespace_labels),
            (Scope::WorkloadLabel, Source::WorkloadLabel, labels),
        ];
        let by_label = by_label.into_iter().filter_map(|(scope, source, labels)| {
            Some((scope, source, mode_named(labels.value(MODE_LABEL)?)))
        });
        let (scope, source, mode) = by_label.chain(by_rule).max_by_key(|(scope, ..)| *scope)?;
        // A Job that no CronJob owns runs once under its name, so its VPA would learn nothing of use.
        if workload.id.kind == OwnerKind::Job && scope < Scope::NamedWorkload {
            return None;
        }
        let rules: Vec<_> = rules.into_iter().map(|(.., rule)| rule).collect();
        Some(Self {
            mode: *mode.as_ref().unwrap_or(&UpdateMode::Off),
            source,
            invalid_label: mode.err(),
            policy: policy(&rules),
            limit_policy: PerResource::from_fn(|resource| {
                rules.iter().find_map(|rule| rule.limit_policy.get(resource))
            }),
        })
    }

    /// Why the mode is `Off`, if the cause is an invalid label.
    pub fn problem(&self) -> Option<String> {
        let modes = joined(UpdateMode::ALL.into_iter().filter(|mode| *mode != UpdateMode::Auto), ", ");
        let value = self.invalid_label.as_ref()?;
        Some(format!("{} is {value:?}, so the mode is Off; write one of {modes}", self.source))
    }
}

fn mode_named(value: &Name) -> Result<UpdateMode, Name> {
    let known = UpdateMode::ALL.into_iter().find(|mode| mode.to_string().eq_ignore_ascii_case(value));
    known.ok_or_else(|| value.clone())
}

/// How narrowly the rule selects the workload, or `None` if it does not.
fn scope(rule: &Rule, workload: &Workload, labels: &Labels, namespace_labels: &Labels) -> Option<Scope> {
    let (kind, key) = (&workload.id.kind, &workload.id.key);
    let selects_name = |patterns: &Option<Vec<NamePattern>>, name| {
        patterns.as_ref().is_none_or(|patterns| patterns.iter().any(|pattern| pattern.matches(name)))
    };
    let selects = selects_name(&rule.namespaces, &key.namespace)
        && selects_name(&rule.workloads, &key.name)
        && rule.kinds.as_ref().is_none_or(|kinds| kinds.iter().any(|listed| &**listed == kind.name()))
        && rule.namespace_selector.as_ref().is_none_or(|selector| selector.0.matches(namespace_labels))
        && rule.selector.as_ref().is_none_or(|selector| selector.0.matches(labels));
    let names =
        |patterns: &Option<Vec<NamePattern>>, name| patterns.iter().flatten().any(|it| it.is_exactly(name));
    let narrows = |patterns: &Option<Vec<NamePattern>>| {
        patterns.as_ref().is_some_and(|patterns| !patterns.iter().any(NamePattern::is_everything))
    };
    let has_terms = |selector: &Option<LabelSelector>| selector.as_ref().is_some_and(|it| !it.0.is_empty());
    let names_namespace = names(&rule.namespaces, &key.namespace);
    Some(match () {
        () if !selects || (&*key.namespace == "kube-system" && !names_namespace) => return None,
        () if names(&rule.workloads, &key.name) => Scope::NamedWorkload,
        () if narrows(&rule.workloads) || has_terms(&rule.selector) => Scope::SomeWorkloads,
        () if names_namespace => Scope::NamedNamespace,
        () if narrows(&rule.namespaces) || has_terms(&rule.namespace_selector) => Scope::SomeNamespaces,
        () => Scope::Cluster,
    })
}

/// Each value comes from the first of `rules` that has it.
fn policy(rules: &[&Rule]) -> Option<ContainerPolicy> {
    let blank = ContainerPolicy { container_name: "*".into(), ..Default::default() };
    let mut policy = ContainerPolicy {
        controlled_resources: rules.iter().find_map(|rule| rule.controlled_resources.clone()),
        controlled_values: rules.iter().find_map(|rule| rule.controlled_values),
        ..blank.clone()
    };
    for resource in Resource::ALL {
        let (mut min, mut max) = (None, None);
        // If the bounds of two rules contradict each other, the narrower rule's bound moves the other.
        for rule in rules {
            min = min.or(rule.min_allowed.get(resource).map(|it| max.map_or(it, |max| it.min(max))));
            max = max.or(rule.max_allowed.get(resource).map(|it| min.map_or(it, |min| it.max(min))));
        }
        policy.min_allowed.set(resource, min);
        policy.max_allowed.set(resource, max);
    }
    (policy != blank).then_some(policy)
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rule(at) => write!(f, "rules[{at}] in plimsoll's settings"),
            Self::NamespaceLabel => write!(f, "the namespace's label {MODE_LABEL}"),
            Self::WorkloadLabel => write!(f, "the workload's label {MODE_LABEL}"),
        }
    }
}
