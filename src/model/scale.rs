use super::Selector;

/// What the API server says about a custom resource when it is asked for its `/scale`.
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
