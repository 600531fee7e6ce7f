//! Finds upstream's flags in manifests, dumps or plain text.

use serde_json::Value;

use crate::{
    api::yaml,
    model::{Component, Flag, Name, joined},
};

/// Each message is printed after the file's name, which is the subject of the sentence.
#[derive(Debug, thiserror::Error)]
pub enum ImportError {
    #[error(transparent)]
    Yaml(#[from] yaml::YamlError),
    #[error("holds neither Kubernetes objects nor flags")]
    NoFlags,
    #[error(
        "holds no container with the image vpa-recommender, vpa-updater, vpa-admission-controller or cluster-autoscaler"
    )]
    NoAutoscaler,
    #[error("holds the recommenders {}; give only the one that plimsoll replaces", joined(.0, ", "))]
    SeveralRecommenders(Vec<Name>),
    #[error("holds no Kubernetes objects, and is longer than the limit of {} MiB for flags", LONGEST_FLAGS >> 20)]
    TooLong,
    #[error("has a quote that is not closed")]
    UnclosedQuote,
    #[error("gives settings that are not valid: {0}")]
    InvalidSettings(String),
}

pub fn flags_in(text: &str) -> Result<Vec<Flag>, ImportError> {
    let has_objects = ["apiVersion", "kind", "containers"]
        .iter()
        .any(|key| text.contains(&format!("{key}:")) || text.contains(&format!("\"{key}\"")));
    if !has_objects {
        let flags = Flag::parse_all(&words(text)?);
        return if flags.is_empty() { Err(ImportError::NoFlags) } else { Ok(flags) };
    }
    let mut programs = Vec::new();
    yaml::documents(text)?.iter().for_each(|document| collect_programs(document, &mut programs));
    let mut recommenders: Vec<_> = programs
        .iter()
        .filter_map(|program| match &program.vpa_component {
            Some(Component::Recommender(name)) => Some(name.clone()),
            _ => None,
        })
        .collect();
    recommenders.sort();
    recommenders.dedup();
    match &recommenders[..] {
        _ if programs.is_empty() => Err(ImportError::NoAutoscaler),
        [_, _, ..] => Err(ImportError::SeveralRecommenders(recommenders)),
        _ => Ok(programs.into_iter().flat_map(|program| Flag::parse_all(&program.arguments)).collect()),
    }
}

/// A container that runs one of the programs that plimsoll replaces.
struct Program {
    /// `None` for cluster-autoscaler.
    vpa_component: Option<Component>,
    arguments: Vec<String>,
}

fn collect_programs(object: &Value, programs: &mut Vec<Program>) {
    items(object).iter().chain(items(&object["items"])).for_each(|item| collect_programs(item, programs));
    // ReplicaSets are skipped, because those of earlier rollouts hold outdated flags.
    if object["kind"] == "ReplicaSet" {
        return;
    }
    let containers = items(&object["spec"]["template"]["spec"]["containers"])
        .iter()
        .chain(items(&object["spec"]["containers"]));
    let names = [text(&object["metadata"]["name"])].into_iter().chain(std::iter::repeat(String::new()));
    for (container, name) in containers.zip(names) {
        let variables = items(&container["env"]);
        let expand = |word: &Value| {
            let known = variables.iter().filter_map(|variable| match &variable["valueFrom"] {
                Value::Null => Some((variable, &variable["value"])),
                source if source["fieldRef"]["fieldPath"] == "metadata.namespace" => {
                    Some((variable, object["metadata"].get("namespace")?))
                }
                _ => None,
            });
            known.fold(text(word), |word, (variable, value)| {
                let value = text(value);
                if word.len().max(value.len()) > LONGEST_WORD {
                    word
                } else {
                    word.replace(&format!("$({})", text(&variable["name"])), &value)
                }
            })
        };
        let from_variables = variables.iter().filter_map(|variable| match variable["name"].as_str()? {
            "PROMETHEUS_USERNAME" => {
                Some(format!("--username={}", variable["value"].as_str().unwrap_or("$(PROMETHEUS_USERNAME)")))
            }
            "PROMETHEUS_PASSWORD" => Some("--password=".into()),
            _ => None,
        });
        let written = items(&container["command"]).iter().chain(items(&container["args"])).map(expand);
        let mut arguments: Vec<_> = written.collect();
        if let [_, option, script] = &arguments[..]
            && option == "-c"
        {
            arguments = words(script).unwrap_or_default();
        }
        arguments.extend(from_variables);
        let component = Component::recognise(&text(&container["image"]), &name, || arguments.clone());
        let is_autoscaler = text(&container["image"])
            .rsplit('/')
            .next()
            .is_some_and(|image| image.starts_with("cluster-autoscaler"));
        if is_autoscaler && Flag::parse_all(&arguments).iter().all(|flag| flag.name != "scale-down-enabled") {
            arguments.push("--scale-down-enabled=true".into());
        }
        if component.is_some() || is_autoscaler {
            programs.push(Program { vpa_component: component, arguments });
        }
    }
}

/// Splits text into words as a shell does. It also reads a JSON or YAML list of arguments, and drops the dashes
/// that start YAML list items.
fn words(text: &str) -> Result<Vec<String>, ImportError> {
    if text.len() > LONGEST_FLAGS {
        return Err(ImportError::TooLong);
    }
    if let Ok(list) = serde_json::from_str(text) {
        return Ok(list);
    }
    let mut words =
        shlex::split(&text.replace('\r', "\n").replace("\\\n", " ")).ok_or(ImportError::UnclosedQuote)?;
    words.retain(|word| word != "-");
    Ok(words)
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Null => String::new(),
        other => other.to_string(),
    }
}

const LONGEST_WORD: usize = 4096;
const LONGEST_FLAGS: usize = 1 << 20;
