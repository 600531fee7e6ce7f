//! Loads the cache from manifests and `kubectl get -o yaml|json` dumps.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
};

use serde_json::Value;

use crate::{
    api::{self, FieldError, yaml},
    cluster::{Cluster, Kind},
    model::{ConfigMap, Key, Name, Owner, OwnerKind, PodUsage},
};

pub struct Loaded {
    pub cluster: Cluster,
    pub usage: Vec<PodUsage>,
    /// Objects that were left out because they are faulty, each with its file and cause.
    pub rejected: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", path.display())]
pub struct FileError {
    path: PathBuf,
    problem: String,
}

impl FileError {
    fn new(path: &Path, problem: impl ToString) -> Self {
        Self { path: path.into(), problem: problem.to_string() }
    }
}

/// Each path is a file, a folder of them, or `-` for standard input.
pub fn load(paths: &[PathBuf], own_namespace: Name) -> Result<Loaded, FileError> {
    let mut loaded = Loaded { cluster: Cluster::new(own_namespace), usage: Vec::new(), rejected: Vec::new() };
    for path in paths {
        let mut objects = 0;
        for file in manifests_under(path, 0)? {
            let documents = yaml::documents(&read_text(&file, LARGEST_DUMP)?);
            for document in documents.map_err(|error| FileError::new(&file, error))? {
                objects += loaded.add(&file, document, None);
            }
        }
        if objects == 0 {
            return Err(FileError::new(
                path,
                "holds no Kubernetes object; each needs an apiVersion and a kind",
            ));
        }
    }
    Ok(loaded)
}

/// Reads a file of at most `limit` bytes, in any encoding that YAML allows.
pub fn read_text(path: &Path, limit: u64) -> Result<String, FileError> {
    let source: io::Result<Box<dyn Read>> = if path == Path::new("-") {
        Ok(Box::new(io::stdin()))
    } else {
        File::open(path).map(|file| Box::new(file) as _)
    };
    let mut bytes = Vec::new();
    source
        .and_then(|source| source.take(limit + 1).read_to_end(&mut bytes))
        .map_err(|error| FileError::new(path, error))?;
    if bytes.len() as u64 > limit {
        return Err(FileError::new(path, format!("is larger than the limit of {} MiB", limit >> 20)));
    }
    yaml::decode_text(&bytes).map_err(|error| FileError::new(path, error))
}

fn manifests_under(path: &Path, depth: u32) -> Result<Vec<PathBuf>, FileError> {
    if !path.is_dir() {
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        let wanted = depth == 0 || ["yaml", "yml", "json"].iter().any(|known| extension == *known);
        return Ok(if wanted { vec![path.into()] } else { Vec::new() });
    }
    if depth == DEEPEST_FOLDER {
        return Err(FileError::new(path, format!("folders nest more than {DEEPEST_FOLDER} deep")));
    }
    let entries = fs::read_dir(path).and_then(Iterator::collect::<io::Result<Vec<_>>>);
    let mut entries = entries.map_err(|error| FileError::new(path, error))?;
    entries.retain(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    entries.sort_by_key(fs::DirEntry::file_name);
    let nested = entries.iter().map(|entry| manifests_under(&entry.path(), depth + 1));
    Ok(nested.collect::<Result<Vec<_>, _>>()?.concat())
}

impl Loaded {
    /// Returns how many Kubernetes objects the document holds. The items of a typed list take
    /// their `implied` apiVersion and kind from it.
    fn add(&mut self, file: &Path, mut document: Value, implied: Option<(&str, &str)>) -> usize {
        let text = |value: &Value| value.as_str().map(str::to_owned);
        let api_version = text(&document["apiVersion"]).or(implied.map(|(version, _)| version.into()));
        let kind = text(&document["kind"]).or(implied.map(|(_, kind)| kind.into()));
        let (api_version, kind) = match (api_version, kind) {
            (Some(api_version), Some(kind)) => (api_version, kind),
            _ if document["metadata"].is_object() => {
                self.reject(file, "object", &document, "it needs an apiVersion and a kind");
                return 0;
            }
            _ => return 0,
        };
        if let Some(item_kind) = kind.strip_suffix("List")
            && let Some(Value::Array(items)) = document.get_mut("items").map(Value::take)
        {
            let implied = Some((&*api_version, item_kind)).filter(|_| !item_kind.is_empty());
            return items.into_iter().map(|item| self.add(file, item, implied)).sum::<usize>().max(1);
        }

        let is_priorities =
            |kind: &Kind| *kind == Kind::ConfigMap && document["metadata"]["name"] == ConfigMap::PRIORITIES;
        let known = Kind::named(&api_version, &kind)
            .map(|kind| if is_priorities(&kind) { Kind::Priorities } else { kind });
        if api_version.starts_with("infrastructure.cluster.x-k8s.io/") {
            self.add_infrastructure(OwnerKind::new(&api_version, &kind), &document);
        } else if known.is_none() && kind != "PodMetrics" {
            if let Some(problem) = misnaming(&api_version, &kind) {
                self.reject(file, &kind, &document, problem);
            }
        } else if let Err(error) = self.store(known, &mut document) {
            self.reject(file, &kind, &document, error);
        }
        1
    }

    /// Stores an object of a cached kind, or with `None` a PodMetrics.
    fn store(&mut self, kind: Option<Kind>, object: &mut Value) -> Result<(), FieldError> {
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

        let json = object.to_string();
        match kind {
            None => self.usage.push(api::from_json(&json)?),
            Some(kind) if kind.is_private() && key.namespace != *self.cluster.own_namespace() => {}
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
        self.cluster.set_infrastructure(&template, Some(status.map_err(|error| error.to_string())));
    }

    fn reject(&mut self, file: &Path, kind: &str, object: &Value, cause: impl std::fmt::Display) {
        let name = object["metadata"]["name"].as_str().unwrap_or("without a name");
        self.rejected.push(format!("{}: {kind} {name}: {cause}", file.display()));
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
const DEEPEST_FOLDER: u32 = 16;
