//! A cache of one entry. Replicas are assessed one after another, and mostly have the same inputs.

use std::cell::RefCell;

/// Clones of the cached value share their `Arc`s, which saves memory as well as time.
pub struct LastResult<Key, Value>(RefCell<Option<(Key, Value)>>);

impl<Key: PartialEq, Value: Clone> LastResult<Key, Value> {
    /// `key` must hold everything about the pod that `compute` reads.
    pub fn get_or_compute(&self, key: Key, compute: impl FnOnce() -> Value) -> Value {
        if let Some((_, value)) = self.0.borrow().as_ref().filter(|(cached, _)| *cached == key) {
            return value.clone();
        }
        let value = compute();
        self.0.replace(Some((key, value.clone())));
        value
    }
}

impl<Key, Value> Default for LastResult<Key, Value> {
    fn default() -> Self {
        Self(RefCell::default())
    }
}
