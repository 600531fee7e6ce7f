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
    state::{History, State},
};

/// Everything that was read from the files.
#[derive(Default)]
pub struct Loaded {
    pub cluster: Cluster,
    pub usage: Vec<PodUsage>,
    pub checkpoints: Vec<Checkpoint>,
    /// A message for each invalid object that was left out, with its file, its line and the cause.
    pub rejected: Vec<String>,
    /// The workloads that the files hold twice, in different forms. The last one counts.
    pub repeated: BTreeSet<Owner>,
    /// The namespace of the objects that name none. `None` means `default`.
    namespace: Option<Name>,
    /// The invalid objects of the part being read. They move to `rejected` once their lines have been looked up.
    invalid_objects: Vec<InvalidObject>,
    /// ConfigMaps that have the name of one of plimsoll's. They wait here until the daemon's namespace is known.
    config_maps: Vec<Record>,
}

struct InvalidObject {
    /// The path to the invalid field within its document.
    field: String,
    cause: String,
}

/// Each path is a file, a folder, or `-` for standard input. Without `own_namespace`, the daemon's namespace is
/// inferred from the files.
pub fn load(
    paths: &[PathBuf],
    namespace: Option<Name>,
    own_namespace: Option<Name>,
) -> Result<Loaded, FileError> {
    let mut loaded = Loaded { namespace, ..Loaded::default() };
    for path in paths {
        let (mut objects, rejected_before) = (0, loaded.rejected.len());
        for file in files::under(path, &["yaml", "yml", "json"])? {
            let text = files::read_text(&file, MAX_DUMP_BYTES)?;
            let read = dump::for_each_part(&text, |Part { document, path, value, implied }| {
                objects += loaded.add(path, value, implied);
                for InvalidObject { field, cause } in std::mem::take(&mut loaded.invalid_objects) {
                    // Finding a line number parses the file again, so only the first errors get one.
                    let is_affordable = loaded.rejected.len().saturating_mul(text.len()) < MAX_REPARSED_BYTES;
                    let line = is_affordable.then(|| yaml::line_of(&text, document, &field)).flatten();
                    let line = line.map(|line| format!("line {line}: ")).unwrap_or_default();
                    loaded.rejected.push(format!("{}: {line}{cause}", file.display()));
                }
            });
            read.map_err(|error| FileError::new(&file, error))?;
        }
        if objects == 0 && loaded.rejected.len() == rejected_before {
            return Err(FileError::new(
                path,
                "holds no Kubernetes object; each needs an apiVersion and a kind",
            ));
        }
    }
    loaded.resolve_own_namespace(own_namespace);
    Ok(loaded)
}

impl Loaded {
    /// Decides which namespace is the daemon's, and caches plimsoll's ConfigMaps from that namespace only.
    fn resolve_own_namespace(&mut self, own_namespace: Option<Name>) {
        let namespaces: BTreeSet<_> = self.config_maps.iter().map(|record| record.key().namespace).collect();
        let found = self.cluster.webhook_namespace().or(namespaces.first().filter(|_| namespaces.len() == 1));
        let namespace = own_namespace.or(found.cloned()).unwrap_or(DEFAULT_NAMESPACE.into());
        self.cluster.set_own_namespace(namespace.clone());
        for record in self.config_maps.drain(..).filter(|record| record.key().namespace == namespace) {
            self.cluster.apply(Kind::ConfigMap, record);
        }
    }

    /// Adds the Kubernetes objects in the value at `path`, and returns how many there are. `implied` is the
    /// apiVersion and kind that the items of a typed list inherit from the list.
    fn add(&mut self, path: &str, mut document: Value, implied: Option<(&str, &str)>) -> usize {
        // A bare array of objects is what `jq .items` produces.
        if let Value::Array(items) = document {
            return items
                .into_iter()
                .enumerate()
                .map(|(index, item)| self.add(&format!("{path}[{index}]"), item, implied))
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
            if let Some(problem) = misspelt_kind(&api_version, &kind) {
                self.reject(&format!("{path}.kind"), &kind, &document, problem);
            }
        } else if let Err(error) = self.store(known, &kind, &mut document) {
            self.reject(&format!("{path}.{}", error.field), &kind, &document, error);
        }
        1
    }

    /// Stores an object. `kind` is `None` for a PodMetrics or a checkpoint, which `kind_name` tells apart.
    fn store(&mut self, kind: Option<Kind>, kind_name: &str, object: &mut Value) -> Result<(), FieldError> {
        let metadata = &object["metadata"];
        let Some(name) = metadata["name"].as_str().or(metadata["generateName"].as_str()) else {
            return Err(FieldError {
                field: "metadata.name".into(),
                problem: "a name in quotes is required".into(),
            });
        };
        let namespace = self.namespace_of(object);
        let key = Key::new(if kind.is_none_or(Kind::is_namespaced) { namespace } else { "" }, name);
        object["metadata"]["namespace"] = (*key.namespace).into();
        object["metadata"]["name"] = (*key.name).into();

        quote_bare_values(object);
        let json = object.to_string();
        match kind {
            None if kind_name == "PodMetrics" => self.usage.push(api::from_json(&json)?),
            None => self.checkpoints.push(api::from_json(&json)?),
            Some(Kind::ConfigMap)
                if [CONFIG_MAP_NAME, State::CONFIG_MAP, History::CONFIG_MAP].contains(&&*key.name) =>
            {
                self.config_maps.push(Kind::ConfigMap.decode(&json)?)
            }
            Some(Kind::ConfigMap) => {}
            Some(kind) => match kind.decode(&json) {
                Ok(record) => {
                    if let Record::Workload(workload) = &record
                        && self.cluster.workload(&workload.id).is_some_and(|known| **known != *workload)
                    {
                        self.repeated.insert(workload.id.clone());
                    }
                    self.cluster.apply(kind, record)
                }
                Err(error) => {
                    self.cluster.set_aside(kind, key, error.clone());
                    return Err(error);
                }
            },
        }
        Ok(())
    }

    fn add_infrastructure(&mut self, kind: OwnerKind, object: &Value) {
        let name = object["metadata"]["name"].as_str().unwrap_or_default();
        let template = Owner { kind, key: Key::new(self.namespace_of(object), name) };
        let status =
            object.get("status").map_or(Ok(Default::default()), |status| api::from_json(&status.to_string()));
        self.cluster.set_infrastructure(
            &template,
            Some(status.map_err(|error| InfrastructureError::Unreadable(error.to_string()))),
        );
    }

    /// As `kubectl apply` would fill it in.
    fn namespace_of<'a>(&'a self, object: &'a Value) -> &'a str {
        let stated = object["metadata"]["namespace"].as_str().filter(|namespace| !namespace.is_empty());
        stated.or(self.namespace.as_deref()).unwrap_or("default")
    }

    fn reject(&mut self, path: &str, kind: &str, object: &Value, cause: impl std::fmt::Display) {
        let name = object["metadata"]["name"].as_str().unwrap_or("without a name");
        self.invalid_objects
            .push(InvalidObject { field: path.into(), cause: format!("{kind} {name}: {cause}") });
    }
}

/// Turns unquoted booleans and integers into strings in fields that can only hold strings, such as label values.
/// Decimals are left to be rejected, because parsing has already turned `1.10` into `1.1`.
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

/// Returns an error message if a kind looks like a typo. Unknown kinds are skipped, so a misspelt kind would
/// otherwise change the plan silently.
fn misspelt_kind(api_version: &str, kind: &str) -> Option<String> {
    if !kind.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return Some("a kind has only ASCII letters and digits".into());
    }
    let meant = Kind::all().map(Kind::address).find(|known| known.kind.eq_ignore_ascii_case(kind))?;
    let is_another_api = api_version.contains('.') && !api_version.starts_with(&format!("{}/", meant.group));
    let group = if meant.group.is_empty() { "core" } else { meant.group };
    (!is_another_api)
        .then(|| format!("the kind is spelt {}, and its apiVersion is in the {group} group", meant.kind))
}

const MAX_DUMP_BYTES: u64 = 1 << 30;
const MAX_REPARSED_BYTES: usize = 16 << 20;
