//! Finds upstream's flags in manifests, dumps or plain text.

use serde_json::Value;

use super::programs::{Found, Program};
use crate::{
    api::yaml,
    model::{Component, Flag, Key},
};

/// Each message is printed after the file's name, which is the subject of the sentence.
#[derive(Debug, thiserror::Error)]
pub enum ImportError {
    #[error(transparent)]
    Yaml(#[from] yaml::YamlError),
    #[error("holds neither Kubernetes objects nor flags")]
    NoFlags,
    #[error(
        "holds no container that runs the VPA's recommender, updater or admission controller, or cluster-autoscaler. {RENDER}"
    )]
    NoAutoscaler,
    #[error("looks like Helm values, which leave out the chart's defaults. {RENDER}")]
    HelmValues,
    #[error("{1} and {2} each run a {0}, with different flags; give only the one that plimsoll replaces")]
    Several(Component, String, String),
    #[error("{0} has --kubeconfig, so it scales another cluster than {1} sizes; import each on its own")]
    OtherCluster(String, String),
    #[error("holds no Kubernetes objects, and is longer than the limit of {} MiB for flags", LONGEST_FLAGS >> 20)]
    TooLong,
    #[error("has a quote that is not closed")]
    UnclosedQuote,
    #[error("gives settings that are not valid: {0}")]
    InvalidSettings(String),
}

const RENDER: &str = "For a chart, pipe in `helm template CHART -f VALUES`, or `helm get manifest RELEASE`";

pub fn read(text: &str) -> Result<Found, ImportError> {
    let has_key = |key: &&str| text.contains(&format!("{key}:")) || text.contains(&format!("\"{key}\""));
    let may_be_values = HELM_KEYS.iter().any(has_key);
    let has_objects = ["apiVersion", "kind", "containers"].iter().any(has_key);
    let documents = if has_objects {
        yaml::documents(text)?
    } else if may_be_values {
        yaml::documents(text).unwrap_or_default()
    } else {
        Vec::new()
    };
    if documents.iter().any(|document| HELM_KEYS.iter().any(|key| document.get(key).is_some())) {
        return Err(ImportError::HelmValues);
    }
    let mut found = Found::default();
    if !has_objects {
        found.flags = Flag::parse_all(&words(text)?);
        return if found.flags.is_empty() { Err(ImportError::NoFlags) } else { Ok(found) };
    }
    documents.iter().for_each(|document| collect_programs(document, &mut found));
    if found.programs.is_empty() { Err(ImportError::NoAutoscaler) } else { Ok(found) }
}

/// Top-level keys of the values of the common charts.
const HELM_KEYS: [&str; 7] = [
    "recommender",
    "updater",
    "admissionController",
    "extraArgs",
    "autoDiscovery",
    "autoscalingGroups",
    "cloudProvider",
];

fn collect_programs(object: &Value, found: &mut Found) {
    items(object).iter().chain(items(&object["items"])).for_each(|item| collect_programs(item, found));
    let (metadata, spec) = (&object["metadata"], &object["spec"]);
    found.objects +=
        usize::from(spec.is_object() || metadata["name"].is_string() || object["items"].is_array());
    let pod = [&spec["jobTemplate"]["spec"]["template"]["spec"], &spec["template"]["spec"], spec];
    // ReplicaSets are skipped, because those of earlier rollouts hold outdated flags.
    let containers =
        pod.into_iter().flat_map(|pod| items(&pod["containers"])).filter(|_| object["kind"] != "ReplicaSet");
    let (containers, name, known) =
        (Vec::from_iter(containers), text(&metadata["name"]), found.programs.len());
    let source = format!("{} {}", text(&object["kind"]), Key::new(text(&metadata["namespace"]), &*name));
    let has_controller = !items(&metadata["ownerReferences"]).is_empty() && object["kind"] == "Pod";
    let mut named_like_one = None;
    for container in &containers {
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
        let mut flags = Flag::parse_all(&arguments);
        let component = recognise(&text(&container["image"]), arguments.first(), &name);
        if component == Some(Component::ClusterAutoscaler)
            && flags.iter().all(|flag| flag.name != "scale-down-enabled")
        {
            flags.push(Flag { name: "scale-down-enabled".into(), value: Some("true".into()) });
        }
        let is_running = text(&spec["replicas"]) != "0" && spec["jobTemplate"].is_null();
        let program = |component| Program {
            component,
            source: source.trim().into(),
            is_running,
            has_controller,
            flags,
        };
        match component {
            Some(component) => found.programs.push(program(component)),
            None => named_like_one = named_like_one.or(component_named(&name).map(program)),
        }
    }
    // Only the object's name is left to go by, and that tells nothing about one container among several.
    if found.programs.len() == known {
        match named_like_one.filter(|_| containers.len() == 1) {
            Some(program) => found.programs.push(program),
            None if !containers.is_empty()
                && !has_controller
                && ["vpa", "autoscaler"].iter().any(|it| name.contains(it)) =>
            {
                found.unrecognised.push(source)
            }
            None => {}
        }
    }
}

/// By the image's name, or by the command. The VPA's commands have common names, so they count only in an object that is
/// named after the VPA.
fn recognise(image: &str, command: Option<&String>, object: &str) -> Option<Component> {
    let image = image.split('@').next().unwrap_or_default();
    let path = image.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).map_or(image, |(path, _)| path);
    let program = command.filter(|word| !word.starts_with('-')).and_then(|path| path.rsplit('/').next());
    let prefix =
        if object.contains("vpa") || object.contains("vertical-pod-autoscaler") { "vpa-" } else { "" };
    component_named(&path.replace('/', "-")).or_else(|| component_named(&format!("{prefix}{}", program?)))
}

/// A company may put its own words before a component's name, and an architecture or `fips` after it.
fn component_named(name: &str) -> Option<Component> {
    let name = ["-amd64", "-arm64", "-fips"].iter().fold(name, |name, suffix| name.trim_end_matches(suffix));
    let is_vpa = |role: &str| {
        name.strip_suffix(role)
            .is_some_and(|rest| rest.ends_with("vpa-") || rest.ends_with("vertical-pod-autoscaler-"))
    };
    let known = [
        (is_vpa("recommender"), Component::Recommender("".into())),
        (is_vpa("updater"), Component::Updater),
        (is_vpa("admission-controller") || is_vpa("admission"), Component::AdmissionController),
        (name.ends_with("cluster-autoscaler"), Component::ClusterAutoscaler),
    ];
    known.into_iter().find(|(is_it, _)| *is_it).map(|(_, component)| component)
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
