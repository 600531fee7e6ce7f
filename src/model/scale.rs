use super::Selector;

/// The result of reading a custom resource's `/scale` subresource.
#[derive(Clone, Debug, PartialEq)]
pub enum Scale {
    Found {
        replicas: u32,
        selector: Option<Selector>,
    },
    Missing,
    KindNotServed,
    /// The kind has no such subresource, so nothing can be learnt about the object.
    NotScalable,
    Unreadable(String),
}
