//! Merges a user's settings into the defaults, and reports each error with its key.

use serde_json::Value;

use super::{CONFIG_MAP_KEY, DEFAULTS, Settings};
use crate::{
    api::{self, yaml},
    model::{ConfigMap, joined, truncated},
};

/// The problems found, each starting with its key where it has one.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{}", .0.join("; "))]
pub struct SettingsError(Vec<String>);

impl SettingsError {
    pub(super) fn first(&self) -> &str {
        self.0.first().map_or("", String::as_str)
    }

    pub fn new(problem: impl ToString) -> Self {
        Self(vec![problem.to_string()])
    }

    pub(super) fn prefixed(self, prefix: &str) -> Self {
        Self(self.0.into_iter().map(|problem| format!("{prefix}{problem}")).collect())
    }

    /// Prefixes each problem that starts with a key with that key's line number in `text`.
    pub(super) fn with_lines(self, text: &str) -> Self {
        let locate = |problem: String| {
            let key = problem.split_once(": ").map(|(key, _)| key).filter(|key| !key.contains(' '));
            key.and_then(|key| yaml::line_of(text, 0, key))
                .map_or(problem.clone(), |line| format!("line {line}: {problem}"))
        };
        Self(self.0.into_iter().map(locate).collect())
    }
}

impl Settings {
    pub fn parse(text: &str) -> Result<Self, SettingsError> {
        let defaults = single_document(DEFAULTS)?;
        let mut merged = defaults.clone();
        let (mut written, mut problems) = (single_document(text)?, Vec::new());
        if written["kind"] == "ConfigMap" {
            return Err(SettingsError::new(format!(
                "this is a ConfigMap; give the text under its data key {CONFIG_MAP_KEY}"
            )));
        }
        find_blank_booleans(&written, &defaults, "", &mut problems);
        find_blanks_in_rules(&written["rules"], "rules", &mut problems);
        find_decimal_commas(&written, "", &mut problems);
        yaml::drop_null_members(&mut written);
        overlay(&mut merged, written, "", &defaults, &mut problems);
        match api::from_json::<Self>(&merged.to_string()) {
            Ok(settings) => {
                problems.extend(settings.contradictions());
                if problems.is_empty() {
                    return Ok(settings);
                }
            }
            // That is all that serde_json says of a boolean or a number in the place of an enum.
            Err(error) => problems.push(without_rust_terms(&error.to_string()).replace(
                ": expected value",
                ": must be a word; put Off in quotes, or Helm reads it as false",
            )),
        }
        problems.truncate(MOST_PROBLEMS);
        Err(SettingsError(problems))
    }

    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }

    /// Parses settings that may replace earlier ones. Empty text means the defaults only if there were no earlier
    /// settings. Otherwise an accident, such as a deleted or pruned ConfigMap, would turn off `dryRun` and every
    /// exclusion.
    pub fn parse_edit(text: &str, had_settings: bool) -> Result<Self, SettingsError> {
        let is_empty = yaml::documents(text).is_ok_and(|documents| documents.iter().all(Value::is_null));
        if is_empty && had_settings {
            return Err(SettingsError::new(
                "the settings are empty or missing; restore them, or to go back to the defaults, write {}",
            ));
        }
        Self::parse(text)
    }

    /// A ConfigMap that has data, but none under `config.yaml`, is an error. That mistake would otherwise go
    /// unnoticed.
    pub fn from_config_map(
        config_map: Option<&ConfigMap>,
        had_settings: bool,
    ) -> Result<Self, SettingsError> {
        let data = config_map.map(|config_map| config_map.data.clone()).unwrap_or_default();
        match (data.get(CONFIG_MAP_KEY), joined(data.iter().map(|(key, _)| key), ", ")) {
            (None, others) if !others.is_empty() => Err(SettingsError::new(format!(
                "settings belong under the data key {CONFIG_MAP_KEY}, not {others}"
            ))),
            (text, _) => Self::parse_edit(text.unwrap_or_default(), had_settings),
        }
    }
}

fn single_document(text: &str) -> Result<Value, SettingsError> {
    let mut documents = yaml::documents_with_blank_keys(text).map_err(SettingsError::new)?;
    match (documents.pop(), documents.len()) {
        (None, _) => Ok(Value::Object(Default::default())),
        (Some(document), 0) => Ok(document),
        (Some(_), more) => {
            Err(SettingsError::new(format!("settings are one YAML document, not {}", more + 1)))
        }
    }
}

/// An unset variable in a template leaves `dryRun:` blank, which must not be read as `false`.
fn find_blank_booleans(written: &Value, defaults: &Value, path: &str, problems: &mut Vec<String>) {
    if written.is_null() && defaults.is_boolean() {
        problems.push(format!("{path}: has no value; write true or false, or remove the key"));
    }
    for (key, value) in written.as_object().into_iter().flatten() {
        defaults
            .get(key)
            .inspect(|default| find_blank_booleans(value, default, &child_path(path, key), problems));
    }
}

/// YAML reads `{m5.xlarge: 0,192}` as a price of 0, and a key `192` without a value.
fn find_decimal_commas(written: &Value, path: &str, problems: &mut Vec<String>) {
    for (key, value) in written.as_object().into_iter().flatten() {
        if value.is_null() && key.starts_with(|first: char| first.is_ascii_digit()) {
            let key = truncated(key, 40);
            problems.push(format!("{path}: the key {key} has no value; if it is the rest of a number, write a point and not a comma"));
        }
        find_decimal_commas(value, &child_path(path, key), problems);
    }
}

/// A blank selector would select everything.
fn find_blanks_in_rules(written: &Value, path: &str, problems: &mut Vec<String>) {
    let members =
        written.as_object().into_iter().flatten().map(|(key, value)| (child_path(path, key), value));
    let items = written
        .as_array()
        .into_iter()
        .flatten()
        .enumerate()
        .map(|(at, item)| (format!("{path}[{at}]"), item));
    for (path, value) in members.chain(items) {
        match value {
            Value::Null => problems.push(format!("{path}: has no value; write one, or remove it")),
            _ => find_blanks_in_rules(value, &path, problems),
        }
    }
}

fn overlay(base: &mut Value, written: Value, path: &str, defaults: &Value, problems: &mut Vec<String>) {
    match (base, written) {
        // A map that is empty by default, such as `nodes.priorities`, accepts any keys.
        (base, written) if base.as_object().is_some_and(|known| known.is_empty()) => *base = written,
        (Value::Object(known), Value::Object(written)) => {
            for (key, value) in written {
                let path = child_path(path, &key);
                match known.get_mut(&key) {
                    Some(base) => overlay(base, value, &path, defaults, problems),
                    None if problems.len() < MOST_PROBLEMS => problems.push(unknown_key(&path, defaults)),
                    None => {}
                }
            }
        }
        (Value::Object(known), written) => {
            let place = if path.is_empty() { "settings" } else { path };
            let advice = match written {
                Value::String(text) if yaml::lacks_a_space(&text) => format!(
                    "write a space after each colon, as after {}",
                    truncated(text.split(':').next().unwrap_or_default(), 40)
                ),
                Value::String(text) if text.contains('=') => "write key: value, and not key = value".into(),
                Value::Array(_) => "write its keys without dashes".into(),
                _ => format!("its keys are {}", joined(known.keys(), ", ")),
            };
            problems.push(format!("{place}: must be a map; {advice}"));
        }
        (base @ Value::Bool(_), Value::String(word)) => *base = yaml_1_1_boolean(word),
        (base @ Value::Number(_), Value::String(word)) => {
            *base = word.parse().map_or(word.into(), Value::Number)
        }
        (base @ Value::String(_), Value::Number(number)) if *base == "" => *base = number.to_string().into(),
        (base, written) => *base = written,
    }
}

/// kubectl reads these words as booleans, so its users write them.
fn yaml_1_1_boolean(word: String) -> Value {
    match &*word.to_lowercase() {
        "yes" | "on" | "true" => true.into(),
        "no" | "off" | "false" => false.into(),
        _ => word.into(),
    }
}

fn unknown_key(path: &str, defaults: &Value) -> String {
    let path: String = truncated(path, 100).to_owned();
    let mut known = Vec::new();
    collect_paths(defaults, "", &mut known);
    if path.contains('\u{a0}') {
        return format!("{path}: the key holds no-break spaces, as from a web page; use plain spaces");
    } else if path == "settings" {
        return format!(
            "{path}: unknown key; only the chart's values have it, and they keep every setting under it"
        );
    }
    if known.contains(&path) {
        return format!("{path}: unknown key; nest its parts instead of joining them with dots");
    }
    // The last part of the path has the most weight, so that a key in the wrong section is found too.
    let distance = |a: &str, b: &str| strsim::osa_distance(&a.to_lowercase(), &b.to_lowercase());
    let leaf = |path: &str| path.rsplit('.').next().unwrap_or_default().to_owned();
    let all_leaves: Vec<_> = known.iter().map(|path| leaf(path)).collect();
    let is_near = |known: &&String| {
        let (written, known_leaf) = (leaf(&path), leaf(known));
        let typos = distance(&known_leaf, &written);
        let is_sibling = known.strip_suffix(&known_leaf) == path.strip_suffix(&written);
        let is_shortened =
            written.len() >= 4 && known_leaf.to_lowercase().starts_with(&written.to_lowercase());
        // A key that many sections have, such as `enabled`, does not show which section was meant.
        let is_unique = || all_leaves.iter().filter(|other| **other == known_leaf).count() == 1;
        (typos <= written.len().div_ceil(4) || is_shortened) && (is_sibling || is_unique())
    };
    let near = known.iter().filter(is_near);
    match near.min_by_key(|known| 4 * distance(&leaf(known), &leaf(&path)) + distance(known, &path)) {
        Some(nearest) => format!("{path}: unknown key; did you mean {nearest}?"),
        None => format!("{path}: unknown key; `plimsoll config defaults` lists the valid keys"),
    }
}

fn collect_paths(value: &Value, path: &str, paths: &mut Vec<String>) {
    for (key, value) in value.as_object().into_iter().flatten() {
        let path = child_path(path, key);
        collect_paths(value, &path, paths);
        paths.push(path);
    }
}

fn child_path(parent: &str, key: &str) -> String {
    if parent.is_empty() { key.to_owned() } else { format!("{parent}.{key}") }
}

/// Replaces the names of Rust types in serde's messages with words that users know.
fn without_rust_terms(message: &str) -> String {
    message
        .replace("expected u32", "expected a whole number, 0 or more")
        .replace("expected a nonzero u32", "expected a whole number, 1 or more")
        .replace("expected a sequence", "expected a list, such as [a, b]")
        .replace("expected usize", "expected a whole number, 0 or more")
        .replace("expected i32", "expected a whole number")
        .replace("expected f64", "expected a number")
        .replace("unknown variant", "unknown value")
        .replace("expected a boolean", "expected a boolean, which is true or false")
        .replace("invalid type: string", "found the text")
        .replace("invalid type: sequence", "found a list")
        .replace("invalid type: map", "found a map")
        .replace("invalid type:", "found the")
}

/// Keeps the message short enough for an event.
const MOST_PROBLEMS: usize = 8;

#[cfg(test)]
mod tests {
    use super::*;

    fn problem(text: &str) -> String {
        Settings::parse(text).unwrap_err().to_string()
    }

    #[test]
    fn a_decimal_comma_is_refused() {
        for text in
            ["nodes: {prices: {instanceTypes: {m5.xlarge: 0,192}}}", "nodes: {reserved: {memory: 1,5Gi}}"]
        {
            assert!(problem(text).ends_with("write a point and not a comma"), "{}", problem(text));
        }
    }

    #[test]
    fn the_documented_defaults_are_the_defaults() {
        assert_eq!(Settings::parse(DEFAULTS), Ok(Settings::default()));
        assert_eq!(Settings::parse("# nothing\nupdater:\n"), Ok(Settings::default()));
    }

    #[test]
    fn a_written_key_leaves_its_neighbours_at_their_defaults() {
        let settings =
            Settings::parse("dryRun: yes\nrecommender: {minHistory: 8d, memory: {halfLife: 1h30m}}").unwrap();
        assert!(settings.dry_run);
        assert_eq!(settings.recommender.min_history.0.as_hours(), 192);
        assert_eq!(settings.recommender.memory.half_life.seconds(), 5400);
        assert_eq!(settings.recommender.memory.pod_minimum.to_string(), "250Mi");
    }

    #[test]
    fn an_unknown_key_suggests_the_nearest() {
        for (text, suggestion) in [
            (
                "updater: {minReplica: 1}",
                "updater.minReplica: unknown key; did you mean updater.minReplicas?",
            ),
            ("dry_run: true", "did you mean dryRun?"),
            ("nodes: {intervall: 1s}", "did you mean nodes.interval?"),
            ("minHistory: 1h", "did you mean recommender.minHistory?"),
            ("updater.interval: 5s", "nest its parts"),
            ("updater: {enabled: false}", "unknown key; `plimsoll config defaults`"),
            ("sizing: {controlledValues: RequestsOnly}", "unknown key; `plimsoll config defaults`"),
        ] {
            assert!(problem(text).contains(suggestion), "{}", problem(text));
        }
    }

    #[test]
    fn a_bad_value_is_named_by_its_key() {
        for (text, expected) in [
            ("updater: {interval: 60}", "updater.interval: 60 is not a duration"),
            ("updater: {interval: 0s}", "updater.interval: must be at least 1s"),
            ("recommender: {minHistory: -1h}", "recommender.minHistory: \"-1h\" must be from 0s"),
            ("updater: {minReplicas: -1}", "expected a whole number"),
            ("updater: {evictionTolerance: 50}", "updater.evictionTolerance: 50 must be from 0 to 1"),
            (
                "recommender: {cpu: {targetPercentile: 0.99}}",
                "recommender.cpu.targetPercentile: must lie between",
            ),
            ("nodes: {clusterApi: true}", "nodes.clusterApi: must be a map; its keys are discovery, enabled"),
            ("updater:\n  interval:1m", "updater: must be a map; write a space after each colon"),
            ("updater:\n- interval: 1m", "write its keys without dashes"),
            ("dryRun: ${DRY}", "dryRun: found the text \"${DRY}\", expected a boolean"),
            ("updater:\n\u{a0}\u{a0}interval: 1m", "no-break spaces"),
            ("kind: ConfigMap\ndata: {}", "this is a ConfigMap"),
            ("nodes: {aws: {enabled: true}}", "nodes.aws.enabled: needs nodes.aws.groups or"),
            (
                "nodes: {aws: {groups: [{name: a, min: 2, max: 1}]}}",
                "nodes.aws.groups[].max: must not be below",
            ),
            (
                "nodes: {externalGrpc: {address: 'https://a:1'}}",
                "nodes.externalGrpc.address: must be a host and",
            ),
            ("nodes: {externalGrpc: {certFile: a, keyFile: b}}", "nodes.externalGrpc.caFile: must be given"),
        ] {
            assert!(problem(text).contains(expected), "{}", problem(text));
        }
    }

    #[test]
    fn only_an_explicit_empty_map_resets_settings() {
        for empty in ["", "\n", "# dryRun: true", "---"] {
            assert!(Settings::parse_edit(empty, true).is_err(), "{empty:?}");
        }
        assert!(Settings::from_config_map(None, true).is_err());
        assert_eq!(Settings::parse_edit("{}", true), Ok(Settings::default()));
        assert_eq!(Settings::from_config_map(None, false), Ok(Settings::default()));
    }

    #[test]
    fn settings_under_another_data_key_are_not_silently_ignored() {
        let config_map: ConfigMap = api::from_json(r#"{"data": {"config.yml": "dryRun: true"}}"#).unwrap();
        let error = Settings::from_config_map(Some(&config_map), false).unwrap_err().to_string();
        assert_eq!(error, "settings belong under the data key config.yaml, not config.yml");
    }
}
