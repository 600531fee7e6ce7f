//! Replicas are judged one after another, and mostly ask the same questions.

use std::cell::RefCell;

/// The last answer. Its copies share their parts, which saves memory as well as time.
pub struct LastResult<Key, Value>(RefCell<Option<(Key, Value)>>);

impl<Key: PartialEq, Value: Clone> LastResult<Key, Value> {
    /// `question` must hold everything about the pod that `work_out` reads.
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
