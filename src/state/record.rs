//! The state as a list of records. A record that cannot be decoded does not affect the others.

use std::{collections::BTreeSet, fmt, sync::Arc};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    AddableNode, Consolidation, CoolDowns, DisruptedPods, GroupRecord, Operation, Provisioning, Removal,
    RemovalFailure, Replacement, State, StoredState, Surge, UndoneSurge, UpdateRecord,
};
use crate::model::{Key, Name, NodeGroups, Owner};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub(super) enum Record {
    Removal { node: Name, operation: Operation<Removal> },
    Consolidation(Box<Operation<Consolidation>>),
    Replacement { vpa: Key, operation: Operation<Replacement> },
    Surge { deployment: Key, operation: Operation<Surge> },
    UndoneSurge { deployment: Key, undone: UndoneSurge },
    UnneededNode { node: Name, since: Timestamp },
    FailedRemoval { node: Name, failure: RemovalFailure },
    CoolDowns(CoolDowns),
    MovedPods { workload: Owner, under_way: DisruptedPods },
    Vpa { vpa: Key, record: Box<UpdateRecord> },
    Group { group: Name, record: Box<GroupRecord> },
    Provisioning { request: Key, record: Provisioning },
    AddableNode(AddableNode),
    PolledGroups(Arc<NodeGroups>),
    Omitted(Omission),
}

/// A part of the state that the ConfigMap had no room for. The leader still knows that part.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Omission {
    PolledGroups,
    /// The API server's messages in pauses and suspected refusals.
    Messages,
    /// The records of this namespace's VPAs. Admission cannot tell which of those VPAs are paused, so it sizes no
    /// pod in the namespace.
    Namespace(Name),
    /// This group's learnt template and addable nodes. No pod is given a size that needs a new node of the group.
    Template(Name),
}

impl State {
    pub(super) fn records(&self) -> impl Iterator<Item = Record> {
        let Self {
            removals,
            replacements,
            surges,
            updates,
            groups,
            provisionings,
            addable_nodes,
            polled_groups,
        } = self.clone();
        let cool_downs = Some(removals.cool_downs).filter(|cool_downs| *cool_downs != CoolDowns::default());
        // A group's addable nodes repeat its template's labels. They are stored next to the template, because gzip
        // finds only repeats that are close together.
        let groups = groups
            .into_iter()
            .map(|(group, record)| (group.clone(), Record::Group { group, record: record.into() }));
        let addable = addable_nodes.into_iter().map(|node| (node.group.clone(), Record::AddableNode(node)));
        let mut by_group: Vec<_> = groups.chain(addable).collect();
        by_group.sort_by(|(a, _), (b, _)| a.cmp(b));

        (removals.under_way.into_iter().map(|(node, operation)| Record::Removal { node, operation }))
            .chain(removals.consolidation.map(|operation| Record::Consolidation(operation.into())))
            .chain(replacements.into_iter().map(|(vpa, operation)| Record::Replacement { vpa, operation }))
            .chain(
                surges
                    .under_way
                    .into_iter()
                    .map(|(deployment, operation)| Record::Surge { deployment, operation }),
            )
            .chain(
                surges
                    .undone
                    .into_iter()
                    .map(|(deployment, undone)| Record::UndoneSurge { deployment, undone }),
            )
            .chain(removals.unneeded.into_iter().map(|(node, since)| Record::UnneededNode { node, since }))
            .chain(
                removals.failures.into_iter().map(|(node, failure)| Record::FailedRemoval { node, failure }),
            )
            .chain(cool_downs.map(Record::CoolDowns))
            .chain(
                updates
                    .moving
                    .into_iter()
                    .map(|(workload, under_way)| Record::MovedPods { workload, under_way }),
            )
            .chain(updates.vpas.into_iter().map(|(vpa, record)| Record::Vpa { vpa, record: record.into() }))
            .chain(
                provisionings.into_iter().map(|(request, record)| Record::Provisioning { request, record }),
            )
            .chain(by_group.into_iter().map(|(_, record)| record))
            .chain(polled_groups.map(Record::PolledGroups))
    }

    pub(super) fn omit(&mut self, omissions: &BTreeSet<Omission>) {
        self.polled_groups.take_if(|_| omissions.contains(&Omission::PolledGroups));
        self.updates.vpas.retain(|vpa, _| !omissions.contains(&Omission::Namespace(vpa.namespace.clone())));
        if omissions.contains(&Omission::Messages) {
            self.updates.vpas.values_mut().for_each(UpdateRecord::omit_messages);
        }
        let is_omitted = |group: &Name| omissions.contains(&Omission::Template(group.clone()));
        self.addable_nodes.retain(|node| !is_omitted(&node.group));
        self.groups
            .iter_mut()
            .filter(|(group, _)| is_omitted(group))
            .for_each(|(_, record)| record.learnt = None);
    }
}

impl StoredState {
    pub(super) fn add(&mut self, record: Record) {
        let State {
            removals,
            replacements,
            surges,
            updates,
            groups,
            provisionings,
            addable_nodes,
            polled_groups,
        } = Arc::make_mut(&mut self.state);
        match record {
            Record::Removal { node, operation } => _ = removals.under_way.insert(node, operation),
            Record::Consolidation(operation) => removals.consolidation = Some(*operation),
            Record::Replacement { vpa, operation } => _ = replacements.insert(vpa, operation),
            Record::Surge { deployment, operation } => _ = surges.under_way.insert(deployment, operation),
            Record::UndoneSurge { deployment, undone } => _ = surges.undone.insert(deployment, undone),
            Record::UnneededNode { node, since } => _ = removals.unneeded.insert(node, since),
            Record::FailedRemoval { node, failure } => _ = removals.failures.insert(node, failure),
            Record::CoolDowns(cool_downs) => removals.cool_downs = cool_downs,
            Record::MovedPods { workload, under_way } => _ = updates.moving.insert(workload, under_way),
            Record::Vpa { vpa, record } => _ = updates.vpas.insert(vpa, *record),
            Record::Group { group, record } => _ = groups.insert(group, *record),
            Record::Provisioning { request, record } => _ = provisionings.insert(request, record),
            Record::AddableNode(mut node) => {
                addable_nodes.last().inspect(|previous| node.labels.share_with(&previous.labels));
                addable_nodes.push(node);
            }
            Record::PolledGroups(listed) => *polled_groups = Some(listed),
            Record::Omitted(omission) => _ = self.omissions.insert(omission),
        }
    }
}

impl fmt::Display for Omission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::PolledGroups => f.write_str("the providers' groups, so the dashboard cannot show them"),
            Self::Messages => f.write_str("the API server's messages in pauses"),
            Self::Namespace(name) => {
                write!(f, "the pauses of namespace {name}, so its new pods are left as written")
            }
            Self::Template(group) => {
                write!(f, "the template of group {group}, so no pod is sized for a new node of that group")
            }
        }
    }
}
