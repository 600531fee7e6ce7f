//! Loads the cache from manifests and `kubectl get -o yaml|json` dumps.

use std::{collections::BTreeSet, path::PathBuf};

use serde_json::Value;

use super::{
    dump::{self, Part},
    files::{self, FileError},
};
use crate::{
    api::{self, Checkpoint, FieldError, yaml},
    cluster::{Cluster, Kind, Record},
    config::{CONFIG_MAP_NAME, DEFAULT_NAMESPACE},
    model::{ConfigMap, InfrastructureError, Key, Name, Owner, OwnerKind, PodUsage},
    state::State,
};

#[derive(Default)]
pub struct Loaded {
    pub cluster: Cluster,
    pub usage: Vec<PodUsage>,
    pub checkpoints: Vec<Checkpoint>,
    /// Objects that were left out because they are faulty, each with its file, line and cause.
    pub rejected: Vec<String>,
    /// Those of the document being read: the path to each fault, and its cause.
    faults: Vec<(String, String)>,
    /// Those with the names of plimsoll's, until it is known which namespace is the daemon's.
    config_maps: Vec<Record>,
}

/// Each path is a file, a folder of them, or `-` for standard input. Without `own_namespace`, the daemon's
/// is found in the files.
pub fn load(paths: &[PathBuf], own_namespace: Option<Name>) -> Result<Loaded, FileError> {
    let mut loaded = Loaded::default();
    for path in paths {
        let (mut objects, rejected) = (0, loaded.rejected.len());
        for file in files::under(path, &["yaml", "yml", "json"])? {
            let text = files::read_text(&file, LARGEST_DUMP)?;
            let read = dump::for_each_part(&text, |Part { document, path, value, implied }| {
                objects += loaded.add(path, value, implied);
                for (field, cause) in std::mem::take(&mut loaded.faults) {
                    // Each line takes another reading of the file.
                    let is_worth_it = loaded.rejected.len().saturating_mul(text.len()) < MOST_REREAD;
                    let line = is_worth_it.then(|| yaml::line_of(&text, document, &field)).flatten();
                    let line = line.map(|line| format!("line {line}: ")).unwrap_or_default();
                    loaded.rejected.push(format!("{}: {line}{cause}", file.display()));
                }
            });
            read.map_err(|error| FileError::new(&file, error))?;
        }
        if objects == 0 && loaded.rejected.len() == rejected {
            return Err(FileError::new(
                path,
                "holds no Kubernetes object; each needs an apiVersion and a kind",
            ));
        }
    }
    loaded.settle_in(own_namespace);
    Ok(loaded)
}

impl Loaded {
    fn settle_in(&mut self, own_namespace: Option<Name>) {
        let of_config_maps: BTreeSet<_> = self.config_maps.iter().map(|it| it.key().namespace).collect();
        let found =
            self.cluster.webhook_namespace().or(of_config_maps.first().filter(|_| of_config_maps.len() == 1));
        let namespace = own_namespace.or(found.cloned()).unwrap_or(DEFAULT_NAMESPACE.into());
        self.cluster.set_own_namespace(namespace.clone());
        for record in self.config_maps.drain(..).filter(|it| it.key().namespace == namespace) {
            self.cluster.apply(Kind::ConfigMap, record);
        }
    }

    /// Returns how many Kubernetes objects the value at `path` holds. The items of a typed list take
    /// their `implied` apiVersion and kind from it.
    fn add(&mut self, path: &str, mut document: Value, implied: Option<(&str, &str)>) -> usize {
        // As `jq .items` leaves them.
        if let Value::Array(items) = document {
            return items
                .into_iter()
                .enumerate()
                .map(|(at, it)| self.add(&format!("{path}[{at}]"), it, implied))
                .sum();
        }
        let text = |value: &Value| value.as_str().map(str::to_owned);
        let api_version = text(&document["apiVersion"]).or(implied.map(|(version, _)| version.into()));
        let kind = text(&document["kind"]).or(implied.map(|(_, kind)| kind.into()));
        let (api_version, kind) = match (api_version, kind) {
            (Some(api_version), Some(kind)) => (api_version, kind),
            _ if document["metadata"].is_object() => {
                self.reject(path, "object", &document, "it needs an apiVersion and a kind");
                return 0;
            }
            _ => return 0,
        };
        if let Some(item_kind) = kind.strip_suffix("List")
            && let Some(items @ Value::Array(_)) = document.get_mut("items").map(Value::take)
        {
            let implied = Some((&*api_version, item_kind)).filter(|_| !item_kind.is_empty());
            return self.add(&format!("{path}.items"), items, implied).max(1);
        }

        let is_priorities =
            |kind: &Kind| *kind == Kind::ConfigMap && document["metadata"]["name"] == ConfigMap::PRIORITIES;
        let known = Kind::named(&api_version, &kind)
            .map(|kind| if is_priorities(&kind) { Kind::Priorities } else { kind });
        if api_version.starts_with("infrastructure.cluster.x-k8s.io/") {
            self.add_infrastructure(OwnerKind::new(&api_version, &kind), &document);
        } else if known.is_none() && !["PodMetrics", "VerticalPodAutoscalerCheckpoint"].contains(&&*kind) {
            if let Some(problem) = misnaming(&api_version, &kind) {
                self.reject(&format!("{path}.kind"), &kind, &document, problem);
            }
        } else if let Err(error) = self.store((known, &kind), &mut document) {
            self.reject(&format!("{path}.{}", error.field), &kind, &document, error);
        }
        1
    }

    /// Stores an object of a cached kind, or else a PodMetrics or a checkpoint.
    fn store(&mut self, (kind, written): (Option<Kind>, &str), object: &mut Value) -> Result<(), FieldError> {
        let metadata = &object["metadata"];
        let Some(name) = metadata["name"].as_str().or(metadata["generateName"].as_str()) else {
            return Err(FieldError {
                field: "metadata.name".into(),
                problem: "a name in quotes is required".into(),
            });
        };
        // As `kubectl apply` would fill them in.
        let namespace =
            metadata["namespace"].as_str().filter(|namespace| !namespace.is_empty()).unwrap_or("default");
        let key = Key::new(if kind.is_none_or(Kind::is_namespaced) { namespace } else { "" }, name);
        object["metadata"]["namespace"] = (*key.namespace).into();
        object["metadata"]["name"] = (*key.name).into();

        quote_bare_values(object);
        let json = object.to_string();
        match kind {
            None if written == "PodMetrics" => self.usage.push(api::from_json(&json)?),
            None => self.checkpoints.push(api::from_json(&json)?),
            Some(Kind::ConfigMap) if [CONFIG_MAP_NAME, State::CONFIG_MAP].contains(&&*key.name) => {
                self.config_maps.push(Kind::ConfigMap.decode(&json)?)
            }
            Some(Kind::ConfigMap) => {}
            Some(kind) => match kind.decode(&json) {
                Ok(record) => self.cluster.apply(kind, record),
                Err(error) => {
                    self.cluster.set_aside(kind, key, error.clone());
                    return Err(error);
                }
            },
        }
        Ok(())
    }

    fn add_infrastructure(&mut self, kind: OwnerKind, object: &Value) {
        let [namespace, name] = ["namespace", "name"].map(|field| object["metadata"][field].as_str());
        let template =
            Owner { kind, key: Key::new(namespace.unwrap_or("default"), name.unwrap_or_default()) };
        let status =
            object.get("status").map_or(Ok(Default::default()), |status| api::from_json(&status.to_string()));
        self.cluster.set_infrastructure(
            &template,
            Some(status.map_err(|error| InfrastructureError::Unreadable(error.to_string()))),
        );
    }

    fn reject(&mut self, path: &str, kind: &str, object: &Value, cause: impl std::fmt::Display) {
        let name = object["metadata"]["name"].as_str().unwrap_or("without a name");
        self.faults.push((path.into(), format!("{kind} {name}: {cause}")));
    }
}

/// Where only text can be meant. A bare `1.10` has lost its zero by now, and so is left to be refused.
fn quote_bare_values(value: &mut Value) {
    let quote = |value: &mut Value| match value {
        Value::Bool(_) => *value = value.to_string().into(),
        Value::Number(number) if !number.is_f64() => *value = value.to_string().into(),
        _ => {}
    };
    match value {
        Value::Array(items) => items.iter_mut().for_each(quote_bare_values),
        Value::Object(members) => {
            for (key, member) in members {
                match (&**key, member) {
                    ("labels" | "annotations" | "matchLabels" | "nodeSelector", Value::Object(map)) => {
                        map.values_mut().for_each(quote)
                    }
                    ("values", Value::Array(items)) => items.iter_mut().for_each(quote),
                    ("value", member) => quote(member),
                    ("status", member @ Value::Bool(_)) => {
                        *member = if *member == true { "True" } else { "False" }.into()
                    }
                    (_, member) => quote_bare_values(member),
                }
            }
        }
        _ => {}
    }
}

/// Unknown kinds are skipped, so a slip in a known one would silently change the plan.
fn misnaming(api_version: &str, kind: &str) -> Option<String> {
    if !kind.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return Some("a kind has only ASCII letters and digits".into());
    }
    let meant = Kind::all().map(Kind::address).find(|known| known.kind.eq_ignore_ascii_case(kind))?;
    let is_another_api = api_version.contains('.') && !api_version.starts_with(&format!("{}/", meant.group));
    let group = if meant.group.is_empty() { "core" } else { meant.group };
    (!is_another_api)
        .then(|| format!("the kind is spelt {}, and its apiVersion is in the {group} group", meant.kind))
}

const LARGEST_DUMP: u64 = 1 << 30;
const MOST_REREAD: usize = 16 << 20;
