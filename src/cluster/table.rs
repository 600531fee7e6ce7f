//! Persistent maps: a clone costs nothing, and a write copies only the path to its entry.

use std::{hash::Hash, slice, sync::Arc};

use foldhash::fast::RandomState;
use imbl::{GenericHashMap, OrdMap, shared_ptr::DefaultSharedPtr};

use crate::{
    api::Vpa,
    model::{Hpa, Key, Name, Pod, Workload},
};

pub type Table<T, K = Key> = OrdMap<K, Arc<T>>;

/// Keys sort by namespace first, so every table is its own index by namespace.
pub fn in_namespace<'a, T>(
    table: &'a Table<T>,
    namespace: &Name,
) -> impl Iterator<Item = &'a Arc<T>> + use<'a, T> {
    let namespace = namespace.clone();
    let range = table.range(Key::new(namespace.clone(), Name::default())..);
    range.take_while(move |(key, _)| key.namespace == namespace).map(|(_, record)| record)
}

/// Records grouped by an object that they refer to, such as pods by node. Each group is sorted by its records'
/// keys.
///
/// There are many groups and most are small, so each group is a plain list. A write copies that list if a snapshot
/// shares it.
pub struct Index<Group, T>(GenericHashMap<Group, Arc<Vec<Arc<T>>>, RandomState, DefaultSharedPtr>);

pub trait Keyed {
    fn key(&self) -> &impl Ord;
}

impl<Group: Hash + Eq + Clone, T: Keyed> Index<Group, T> {
    pub fn get<'a>(&'a self, group: &Group) -> slice::Iter<'a, Arc<T>> {
        self.0.get(group).map(|members| members.iter()).unwrap_or_default()
    }

    pub fn insert(&mut self, group: Option<&Group>, record: &Arc<T>) {
        let Some(group) = group else { return };
        let members = Arc::make_mut(self.0.entry(group.clone()).or_default());
        match members.binary_search_by(|it| it.key().cmp(record.key())) {
            Ok(at) => members[at] = record.clone(),
            Err(at) => members.insert(at, record.clone()),
        }
    }

    pub fn remove(&mut self, group: Option<&Group>, record: &T) {
        if let Some(group) = group
            && let Some(members) = self.0.get_mut(group)
            && let Ok(at) = members.binary_search_by(|it| it.key().cmp(record.key()))
        {
            Arc::make_mut(members).remove(at);
            if members.is_empty() {
                self.0.remove(group);
            }
        }
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl<Group: Clone, T> Clone for Index<Group, T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<Group, T> Default for Index<Group, T> {
    fn default() -> Self {
        Self(GenericHashMap::default())
    }
}

impl Keyed for Pod {
    fn key(&self) -> &impl Ord {
        &self.key
    }
}

impl Keyed for Workload {
    fn key(&self) -> &impl Ord {
        &self.id
    }
}

impl Keyed for Vpa {
    fn key(&self) -> &impl Ord {
        &self.key
    }
}

impl Keyed for Hpa {
    fn key(&self) -> &impl Ord {
        &self.key
    }
}
