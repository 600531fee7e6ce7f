//! Sorted persistent maps: a clone costs nothing, and a write copies only the path to its entry.

use std::sync::Arc;

use imbl::OrdMap;

use crate::model::{Key, Name};

pub type Table<T, K = Key> = OrdMap<K, Arc<T>>;

/// Keys sort by namespace first, so every table is its own index by namespace.
pub fn in_namespace<'a, T>(
    table: &'a Table<T>,
    namespace: &Name,
) -> impl Iterator<Item = &'a Arc<T>> + use<'a, T> {
    let namespace = namespace.clone();
    let from_the_first = table.range(Key::new(namespace.clone(), Name::default())..);
    from_the_first.take_while(move |(key, _)| key.namespace == namespace).map(|(_, record)| record)
}

/// Records grouped by something that they refer to.
pub struct Index<Group, T, K = Key>(OrdMap<Group, Table<T, K>>);

impl<Group: Ord + Clone, T, K: Ord + Clone> Index<Group, T, K> {
    pub fn get<'a>(
        &'a self,
        group: &Group,
    ) -> impl DoubleEndedIterator<Item = &'a Arc<T>> + use<'a, Group, T, K> {
        self.0.get(group).into_iter().flat_map(OrdMap::values)
    }

    pub fn insert(&mut self, group: Option<&Group>, key: &K, record: &Arc<T>) {
        if let Some(group) = group {
            self.0.entry(group.clone()).or_default().insert(key.clone(), record.clone());
        }
    }

    pub fn remove(&mut self, group: Option<&Group>, key: &K) {
        if let Some(group) = group
            && let Some(members) = self.0.get_mut(group)
            && members.remove(key).is_some()
            && members.is_empty()
        {
            self.0.remove(group);
        }
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl<Group: Clone, T, K: Clone> Clone for Index<Group, T, K> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<Group, T, K> Default for Index<Group, T, K> {
    fn default() -> Self {
        Self(OrdMap::new())
    }
}
