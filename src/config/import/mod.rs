//! Turns upstream's flags into settings.

mod autoscaler;
mod flags;
mod input;
mod programs;

use std::{collections::BTreeMap, fmt};

use input::ImportError;
pub use input::read;
pub use programs::Found;
use serde_json::{Value, json};

use self::flags::{FlagMapping, ValueFormat};
use super::Settings;
use crate::{
    api::yaml,
    model::{Resource, joined},
};

pub struct Imported {
    yaml: String,
    /// The flags that were not imported and may need the user's attention, each with the reason. No entry contains
    /// a secret.
    pub left_behind: Vec<String>,
    /// The flags that plimsoll does not need, each with the reason.
    needless: Vec<String>,
    /// The settings that no flag gives, or leaves at a default that users notice, each with the reason.
    pub choices: Vec<String>,
    /// Which programs were read, and which were not.
    pub notes: Vec<String>,
}

/// The flag that a setting was taken from.
struct SettingSource<'a> {
    key: &'a str,
    flag: &'a str,
}

impl Imported {
    /// As in Go, the last value of a repeated flag wins. Lists are concatenated instead, so a namespace that any of
    /// the programs ignored stays excluded.
    pub fn new(found: &Found) -> Result<Self, ImportError> {
        let programs::Chosen { flags, switches, notes } = &found.choose()?;
        let mut given: BTreeMap<_, _> =
            flags.iter().map(|flag| (&*flag.name, flag.value.as_deref())).collect();
        let values =
            |name| flags.iter().filter(move |flag| flag.name == name).map(|flag| flag.value.as_deref());
        let uses_prometheus = given.get("storage") == Some(&Some("prometheus"));
        if uses_prometheus {
            given.entry("prometheus-address").or_insert(Some("http://prometheus.monitoring.svc"));
        }
        // Scale-down is on by default in cluster-autoscaler, but off by default in plimsoll.
        if given.keys().any(|name| autoscaler::is_exclusive_flag(name)) {
            given.entry("scale-down-enabled").or_insert(Some("true"));
        }
        if given
            .get("scale-down-unready-enabled")
            .is_some_and(|value| convert(*value, ValueFormat::Switch) == Ok(false.into()))
        {
            given.remove("scale-down-unready-time");
        }
        let provider = given.get("cloud-provider").copied().flatten();
        let (mut settings, mut left_behind, mut needless) = (json!({}), Vec::new(), Vec::new());
        let mut sources = Vec::new();
        let mut set = |key, flag, value| {
            match (value_at(&mut settings, key), value) {
                (Value::Array(listed), Value::Array(more)) => listed.extend(more),
                (slot, value) => *slot = value,
            }
            sources.push(SettingSource { key, flag });
        };
        for (&name, &value) in &given {
            let shown: String = name.chars().filter(|it| !it.is_control()).take(80).collect();
            match flags::mapping_of(name) {
                FlagMapping::Needless(reason) => needless.push(format!("--{shown}: {reason}")),
                FlagMapping::Manual(advice) => left_behind.push(format!("--{shown}: {advice}")),
                FlagMapping::Converted(keys) => {
                    for converted in values(name).map(|value| autoscaler::settings(name, value, provider)) {
                        let converted = converted
                            .map_err(|problem| left_behind.push(format!("--{name}: {problem}; see {keys}")));
                        converted.into_iter().flatten().for_each(|(key, value)| set(key, name, value));
                    }
                }
                FlagMapping::Setting(key, format) => {
                    let is_list = matches!(format, ValueFormat::List) && name != "expander";
                    let all = joined(values(name).flatten(), ",");
                    let value = if is_list { Some(&*all) } else { value };
                    if !is_list && values(name).any(|other| other != value) {
                        left_behind.push(format!(
                            "--{name}: it is given different values, and only the last is kept"
                        ));
                    }
                    let is_external =
                        name == "container-name-label" && given.contains_key("use-external-metrics");
                    let keys = [
                        Some(*key).filter(|key| uses_prometheus || !key.starts_with(PROMETHEUS)),
                        is_external.then_some("recommender.externalMetrics.containerLabel"),
                    ];
                    match convert(value, *format) {
                        _ if keys == [None, None] => {
                            needless.push(format!("--{name}: it had no effect without --storage=prometheus"))
                        }
                        Ok(value) => keys.into_iter().flatten().for_each(|key| set(key, name, value.clone())),
                        Err(problem) => left_behind.push(format!("--{name}: {problem}")),
                    }
                }
            }
        }
        if settings["recommender"]["prometheus"]["bearerTokenFile"].is_string() {
            left_behind.push(
                "--prometheus-bearer-token-file: mount the file under plimsoll's --credentials-dir, and set \
                 recommender.prometheus.bearerTokenFile to its name"
                    .into(),
            );
        }
        widen_bounds(&mut settings);
        drop_invalid(&mut settings, sources, &mut left_behind)?;
        switches.iter().for_each(|(key, _)| *value_at(&mut settings, key) = true.into());
        let tidied = yaml::documents(&settings.to_string())?.pop();
        let switched =
            switches.iter().map(|(key, reason)| format!("{key} is on: {reason}. Remove it to change that"));
        let choices =
            switched.chain(autoscaler::choice_for_only_pods(&settings["nodes"]["scaleDown"])).collect();
        Ok(Self { yaml: yaml::to_string(&tidied)?, left_behind, needless, choices, notes: notes.clone() })
    }
}

/// Upstream allows the target percentile to lie outside the percentiles of the bounds, and plimsoll does not. So a
/// bound that the target crosses is moved to the target.
fn widen_bounds(settings: &mut Value) {
    let defaults = Settings::default().recommender;
    for resource in Resource::ALL {
        let given = |key: &str| settings["recommender"][resource.name()][key].as_f64();
        let Some(target) = given("targetPercentile").filter(|target| (0.0..=1.0).contains(target)) else {
            continue;
        };
        let lower = given("lowerPercentile").unwrap_or(defaults.of(resource).lower_percentile.get());
        let upper = given("upperPercentile").unwrap_or(defaults.of(resource).upper_percentile.get());
        for (key, is_crossed) in [("lowerPercentile", target < lower), ("upperPercentile", target > upper)] {
            if is_crossed {
                settings["recommender"][resource.name()][key] = target.into();
            }
        }
    }
}

/// Removes the values that fail validation, so that the printed settings are always valid.
fn drop_invalid(
    settings: &mut Value,
    mut sources: Vec<SettingSource>,
    left_behind: &mut Vec<String>,
) -> Result<(), ImportError> {
    while let Err(error) = Settings::parse(&settings.to_string()) {
        let problem = error.first();
        // The error for a rule about several keys names only one key, which no flag may have set. So the flag whose
        // key is most similar to the named key is dropped.
        let common_prefix_length =
            |key: &str| key.bytes().zip(problem.bytes()).take_while(|(a, b)| a == b).count();
        let is_named = |key: &str| key.rsplit('.').next().is_some_and(|leaf| problem.contains(leaf));
        let culprit = (0..sources.len())
            .max_by_key(|at| (common_prefix_length(sources[*at].key), is_named(sources[*at].key)));
        let SettingSource { key, flag } =
            sources.remove(culprit.ok_or_else(|| ImportError::InvalidSettings(problem.into()))?);
        value_at(settings, key).take();
        left_behind.push(format!("--{flag}: {problem}"));
    }
    Ok(())
}

fn value_at<'a>(settings: &'a mut Value, key: &str) -> &'a mut Value {
    key.split('.').fold(settings, |section, part| &mut section[part])
}

fn convert(value: Option<&str>, format: ValueFormat) -> Result<Value, &'static str> {
    let Some(text) = value.map(str::trim) else {
        return if matches!(format, ValueFormat::Switch) { Ok(true.into()) } else { Err("it has no value") };
    };
    let number = || text.parse::<f64>().ok().filter(|it| it.is_finite()).ok_or("its value is not a number");
    Ok(match format {
        _ if text.contains("$(") => {
            return Err("its value comes from a variable whose value is not in the manifest");
        }
        ValueFormat::Text => text.into(),
        ValueFormat::Number => text.parse::<i64>().map(Value::from).or_else(|_| number().map(Value::from))?,
        ValueFormat::Unit(unit) => format!("{}{unit}", number()?.max(0.0)).into(),
        ValueFormat::Percent => (number()? / 100.0).into(),
        ValueFormat::List => text.split(',').map(str::trim).filter(|name| !name.is_empty()).collect(),
        ValueFormat::Matcher(_) if text.is_empty() => "".into(),
        ValueFormat::Matcher(label) => format!("{label}={}", json!(text)).into(),
        ValueFormat::Switch => match &*text.to_lowercase() {
            "1" | "t" | "true" => true.into(),
            "0" | "f" | "false" => false.into(),
            _ => return Err("its value is neither true nor false"),
        },
    })
}

/// Prints the settings as YAML, followed by comments that list the flags that were not imported.
impl fmt::Display for Imported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.yaml.trim_end())?;
        for (heading, flags) in [
            ("Not carried over", &self.left_behind),
            ("Not needed", &self.needless),
            ("Chosen", &self.choices),
        ] {
            if !flags.is_empty() {
                writeln!(f, "# {heading}:")?;
            }
            // Any YAML line break would end the comment, and the rest of the text would be read as settings.
            let is_break = |it: char| it.is_control() || matches!(it, '\u{2028}' | '\u{2029}');
            flags.iter().try_for_each(|flag| writeln!(f, "#   {}", flag.replace(is_break, " ")))?;
        }
        Ok(())
    }
}

const PROMETHEUS: &str = "recommender.prometheus.";

#[cfg(test)]
mod tests {
    use super::*;

    fn import(text: &str) -> (Settings, String) {
        let printed = Imported::new(&read(text).unwrap()).unwrap().to_string();
        (Settings::parse(&printed).unwrap(), printed)
    }

    #[test]
    fn the_import_says_what_a_drain_does_with_an_only_pod() {
        for (flags, min_replicas, words) in [
            ("--cloud-provider=aws", 2, "is left at plimsoll's default of 2"),
            ("--min-replica-count=0", 0, "only pod is evicted if a new pod cannot start first"),
        ] {
            let (settings, printed) = import(flags);
            assert!(
                settings.nodes.scale_down.min_replicas == min_replicas && printed.contains(words),
                "{printed}"
            );
        }
        assert!(!import("--min-replicas=1").1.contains("only pod"));
    }

    #[test]
    fn every_flag_with_a_setting_names_a_key_that_exists() {
        let defaults = yaml::documents(crate::config::DEFAULTS).unwrap().remove(0);
        for (_, mapping) in flags::FLAGS {
            if let FlagMapping::Setting(key, _) = mapping {
                assert!(!value_at(&mut defaults.clone(), key).is_null(), "{key}");
            }
        }
    }

    #[test]
    fn flags_are_read_in_each_of_gos_spellings_and_units() {
        let (settings, _) = import(
            "/recommender -target-cpu-percentile .99 --pod-recommendation-min-memory-mb=100.5 \\\r\n\
             --oom-min-bump-up-bytes=1.048576e+08 --humanize-memory --memory-aggregation-interval=1h30m0s # a remark\n\
             - --ignored-vpa-object-namespaces=a\n--ignored-vpa-object-namespaces=b\n- --min-replicas\n- '1'",
        );
        let expected = "namespaces: {exclude: [a, b]}\nupdater: {minReplicas: 1}\nrecommender: {cpu: {targetPercentile: 0.99, upperPercentile: 0.99}, \
                        memory: {podMinimum: 100.5Mi}, humanizeMemory: true, memoryWindow: 90m}";
        assert_eq!(Ok(settings), Settings::parse(expected));
    }

    #[test]
    fn cluster_autoscalers_ranges_and_repeated_flags_are_read() {
        let arguments = "[./cluster-autoscaler, '--memory-total=0:64', --startup-taint=a, --startup-taint=b, --ignore-taint=c, --max-total-unready-percentage=30]";
        let (settings, _) = import(&format!(
            "kind: Pod\nspec: {{containers: [{{image: 'k8s/cluster-autoscaler:v1.36.0', command: {arguments}}}]}}"
        ));
        let expected = "nodes: {maxMemoryTotal: 64Gi, startupTaints: [c, a, b], unhealthyBeyond: {unreadyFraction: 0.3}, scaleDown: {enabled: true}}";
        assert_eq!(Ok(settings), Settings::parse(expected));
    }

    #[test]
    fn cluster_autoscalers_scale_down_default_and_node_groups_are_imported() {
        for (flags, nodes) in [
            ("kind: Pod\nspec: {containers: [{image: cluster-autoscaler}]}", "scaleDown: {enabled: true}"),
            ("--cloud-provider=aws --scale-down-enabled=false", ""),
            ("--kubeconfig=a --v=4", ""),
            (
                "--nodes=1:5:a:b --nodes=0:2:c --nodes=d --node-group-auto-discovery=asg:tag=k8s.io/on,team=ml",
                "scaleDown: {enabled: true}, aws: {groups: [{name: 'a:b', min: 1, max: 5}, {name: c, min: 0, max: 2}], tags: [k8s.io/on, team=ml]}",
            ),
            (
                "--node-group-auto-discovery=clusterapi:clusterName=prod,team=ml --cores-total=8:0 --skip-nodes-with-local-storage=false \
                 --max-graceful-termination-sec=90 --scale-down-unready-enabled=false --scale-down-unready-time=5m",
                "clusterApi: {discovery: [{clusterName: prod, labels: {team: ml}}]}, \
                 scaleDown: {enabled: true, minCoresTotal: 8, skipLocalStorage: false, maxGracePeriod: 90s, unreadyTime: 3650d}",
            ),
        ] {
            assert_eq!(Ok(import(flags).0), Settings::parse(&format!("nodes: {{{nodes}}}")), "{flags}");
        }
    }

    #[test]
    fn unusable_flags_are_listed_without_secrets_and_the_other_flags_are_imported() {
        let (settings, printed) = import(
            "--storage=prometheus --password -hunter2 --min-replicas=4 --prometheus-address=http://me:hunter2@prom --frobnicate=hunter2 \
             --target-cpu-percentile=99 --eviction-tolerance=lots --min-replicas=3",
        );
        assert_eq!(Ok(settings), Settings::parse("updater: {minReplicas: 3}"));
        for flag in [
            "password",
            "min-replicas",
            "prometheus-address",
            "frobnicate",
            "target-cpu-percentile",
            "eviction-tolerance",
        ] {
            assert!(printed.contains(&format!("#   --{flag}: ")), "{printed}");
        }
        assert!(!printed.contains("hunter2"), "{printed}");
    }

    #[test]
    fn only_upstreams_containers_are_read_and_prometheus_only_if_it_was_in_use() {
        let manifests = |storage| {
            format!(
                "kind: List\nitems:\n\
                 - {{kind: Deployment, spec: {{template: {{spec: {{containers: [{{image: shop, args: [--min-replicas=9]}}]}}}}}}}}\n\
                 - {{kind: Deployment, spec: {{template: {{spec: {{containers: [{{image: 'k8s/vpa-recommender:1.7.1', env: [{{name: P, value: 'http://p'}}], \
                    args: [--storage={storage}, '--prometheus-address=$(P)']}}]}}}}}}}}"
            )
        };
        let only_recommends = "updater: {paused: true}\nsizing: {restore: true}";
        assert_eq!(Ok(import(&manifests("checkpoint")).0), Settings::parse(only_recommends));
        assert_eq!(
            Ok(import(&manifests("prometheus")).0),
            Settings::parse(&format!("{only_recommends}\nrecommender: {{prometheus: {{url: 'http://p'}}}}"))
        );
    }
}
