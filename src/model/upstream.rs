//! The programs that plimsoll replaces, and the signs that one is running.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, de::IgnoredAny};

use super::{Key, Name, Object};

/// The upstream program that a pod seems to run. This is a guess from the names of its image and of the pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UpstreamProgram {
    pub component: Component,
    pub service_account: Name,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Component {
    /// Holds the name by which a VPA selects this recommender in `spec.recommenders`.
    Recommender(Name),
    Updater,
    AdmissionController,
    ClusterAutoscaler,
}

impl Component {
    /// Recognises a component of the upstream VPA by its image, in any registry, or else by a pod name that
    /// upstream's own Deployments produce.
    pub fn recognise(image: &str, pod: &str, arguments: impl FnOnce() -> Vec<String>) -> Option<Self> {
        let role = [repository(image), pod]
            .into_iter()
            .filter_map(|name| name.strip_prefix("vpa-").or(name.strip_prefix("vertical-pod-autoscaler-")))
            .find_map(|rest| ROLES.into_iter().find(|role| rest.starts_with(role)))?;
        Some(match role {
            "updater" => Self::Updater,
            "recommender" => {
                let named =
                    Flag::parse_all(&arguments()).into_iter().rfind(|flag| flag.name == "recommender-name");
                Self::Recommender(named.and_then(|flag| flag.value).map_or("default".into(), Into::into))
            }
            _ => Self::AdmissionController,
        })
    }

    /// Recognises cluster-autoscaler by its image. One that is given `--kubeconfig` does not count, because it
    /// scales a different cluster from the one that it runs in.
    pub fn cluster_autoscaler(image: &str, arguments: impl FnOnce() -> Vec<String>) -> Option<Self> {
        let is_local = || Flag::parse_all(&arguments()).iter().all(|flag| flag.name != "kubeconfig");
        (repository(image).ends_with("cluster-autoscaler") && is_local()).then_some(Self::ClusterAutoscaler)
    }
}

fn repository(image: &str) -> &str {
    image.rsplit('/').next().and_then(|name| name.split([':', '@']).next()).unwrap_or_default()
}

const ROLES: [&str; 3] = ["recommender", "updater", "admission-controller"];

impl fmt::Display for Component {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Recommender(_) => "recommender",
            Self::Updater => "updater",
            Self::AdmissionController => "admission controller",
            Self::ClusterAutoscaler => "cluster-autoscaler",
        })
    }
}

/// One command-line flag of a Go program.
#[derive(Clone, Debug, PartialEq)]
pub struct Flag {
    pub name: String,
    pub value: Option<String>,
}

impl Flag {
    /// A word that follows a flag without `=` is its value. Other words, such as the program, are skipped.
    pub fn parse_all(words: &[String]) -> Vec<Self> {
        let is_flag = |word: &str| {
            word.starts_with('-')
                && word.trim_start_matches('-').starts_with(|first: char| first.is_alphabetic())
        };
        let mut words = words.iter().peekable();
        let mut flags = Vec::new();
        while let Some(word) = words.find(|word| is_flag(word)) {
            let (name, value) = match word.split_once('=') {
                Some((name, value)) => (name, Some(value.to_owned())),
                None => {
                    // A secret may begin with a dash, and must not be taken for a flag's name.
                    let is_secret = word.ends_with("password") || word.ends_with("token");
                    (&**word, words.next_if(|next| is_secret || !is_flag(next)).cloned())
                }
            };
            flags.push(Self { name: name.trim_start_matches('-').replace('_', "-"), value });
        }
        flags
    }
}

/// A Lease of an upstream program. It is visible even where the program's pods are not, as on a managed control
/// plane.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Object<LeaseSpec, IgnoredAny>")]
pub struct Lease {
    pub key: Key,
    pub renewed: Option<Timestamp>,
}

impl Lease {
    pub const ADMISSION_CONTROLLER: &str = "vpa-admission-controller";
    pub const CLUSTER_AUTOSCALER: &str = "cluster-autoscaler";
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct LeaseSpec {
    renew_time: Option<Timestamp>,
}

impl From<Object<LeaseSpec, IgnoredAny>> for Lease {
    fn from(Object { metadata, spec, .. }: Object<LeaseSpec, IgnoredAny>) -> Self {
        Self { key: metadata.key(), renewed: spec.renew_time.or(metadata.creation_timestamp) }
    }
}
