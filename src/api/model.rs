use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

/// How usage becomes a recommendation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Model {
    Classic,
    Adaptive,
}

impl Model {
    pub const ALL: [Self; 2] = [Self::Classic, Self::Adaptive];

    /// On a VPA, this annotation overrides the setting `recommender.model`.
    pub const ANNOTATION: &str = "plimsoll.dev/model";

    pub fn name(self) -> &'static str {
        match self {
            Self::Classic => "classic",
            Self::Adaptive => "adaptive",
        }
    }
}

impl FromStr for Model {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::ALL.into_iter().find(|model| model.name() == text).ok_or("must be classic or adaptive")
    }
}

impl fmt::Display for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
