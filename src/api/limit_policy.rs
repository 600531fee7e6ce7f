//! How a limit follows its request: plimsoll's own option, in settings and in a VPA's annotations.

use std::{fmt, str::FromStr};

use serde::Deserialize;

use crate::model::{Quantity, Resource};

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub enum LimitPolicy {
    /// Keep the written ratio of limit to request.
    Ratio,
    /// Keep the ratio, but never go below the written limit.
    Floor,
    /// Keep the ratio, but never go above this quantity. `None` means the written limit.
    Cap(Option<Quantity>),
}

impl LimitPolicy {
    pub fn annotation(resource: Resource) -> &'static str {
        match resource {
            Resource::Cpu => "plimsoll.dev/cpu-limit-policy",
            Resource::Memory => "plimsoll.dev/memory-limit-policy",
        }
    }
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{0:?} is not a limit policy; write ratio, floor, cap, or cap=QUANTITY as in cap=8Gi")]
pub struct UnknownLimitPolicy(String);

impl FromStr for LimitPolicy {
    type Err = UnknownLimitPolicy;

    fn from_str(text: &str) -> Result<Self, UnknownLimitPolicy> {
        let ceiling =
            |text: &str| text.strip_prefix("cap=")?.parse().ok().filter(|cap: &Quantity| cap.is_positive());
        match text.trim() {
            "ratio" => Ok(Self::Ratio),
            "floor" => Ok(Self::Floor),
            "cap" => Ok(Self::Cap(None)),
            other => ceiling(other)
                .map(|ceiling| Self::Cap(Some(ceiling)))
                .ok_or_else(|| UnknownLimitPolicy(other.into())),
        }
    }
}

impl TryFrom<String> for LimitPolicy {
    type Error = UnknownLimitPolicy;

    fn try_from(text: String) -> Result<Self, UnknownLimitPolicy> {
        text.parse()
    }
}

impl fmt::Display for LimitPolicy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ratio => f.write_str("ratio"),
            Self::Floor => f.write_str("floor"),
            Self::Cap(None) => f.write_str("cap"),
            Self::Cap(Some(ceiling)) => write!(f, "cap={}", ceiling.exact()),
        }
    }
}
