//! Finds the settings in a file. The file holds only the settings, or the chart's values, or manifests.

use serde_json::Value;

use super::{CONFIG_MAP_KEY, CONFIG_MAP_NAME, DEFAULTS, Settings, SettingsError};
use crate::api::yaml;

impl Settings {
    /// An empty file is refused, because it is probably the output of a command that failed.
    pub fn parse_file(text: &str) -> Result<Self, SettingsError> {
        let plain = |text| Self::parse_edit(text, true).map_err(|error| error.with_lines(text));
        let documents = yaml::documents_with_blank_keys(text).map_err(SettingsError::new)?;
        match &documents[..] {
            [values] if are_chart_values(values) && !values[VALUE].is_object() => {
                Err(SettingsError::new(format!(
                    "these look like the chart's values, but they have no map under the key {VALUE}; for the defaults, write {VALUE}: {{}}"
                )))
            }
            [values] if are_chart_values(values) => Self::parse_edit(&values[VALUE].to_string(), true)
                .map_err(|error| error.prefixed(&format!("{VALUE}.")).with_lines(text)),
            objects if objects.iter().any(|object| object["kind"].is_string()) => {
                plain(in_config_map(objects)?).map_err(|error| error.prefixed(&format!("{CONFIG_MAP_KEY}: ")))
            }
            _ => plain(text),
        }
    }
}

/// A file that also has a setting at its top level is not taken for values, so that no setting is passed over.
fn are_chart_values(document: &Value) -> bool {
    let defaults = yaml::documents(DEFAULTS).unwrap_or_default();
    let is_a_setting = |key: &String| defaults.iter().any(|settings| settings.get(key).is_some());
    [VALUE, "image"].iter().any(|key| document.get(key).is_some())
        && document.as_object().is_some_and(|values| !values.keys().any(is_a_setting))
}

fn in_config_map(documents: &[Value]) -> Result<&str, SettingsError> {
    let objects = documents.iter().flat_map(|it| it["items"].as_array().into_iter().flatten().chain([it]));
    let is_ours = |it: &&Value| it["kind"] == "ConfigMap" && it["metadata"]["name"] == CONFIG_MAP_NAME;
    match objects.filter(is_ours).collect::<Vec<_>>()[..] {
        [config_map] => config_map["data"][CONFIG_MAP_KEY].as_str().ok_or_else(|| {
            SettingsError::new(format!(
                "the ConfigMap {CONFIG_MAP_NAME} has no text under the data key {CONFIG_MAP_KEY}"
            ))
        }),
        ref found => Err(SettingsError::new(format!(
            "these manifests must hold one ConfigMap {CONFIG_MAP_NAME}, and they hold {}",
            found.len()
        ))),
    }
}

/// The chart's value that holds the settings.
const VALUE: &str = "settings";

#[cfg(test)]
mod tests {
    use super::*;

    fn config_map(text: &str) -> String {
        format!("kind: ConfigMap\nmetadata: {{name: plimsoll-config}}\ndata: {{config.yaml: '{text}'}}\n")
    }

    #[test]
    fn values_and_manifests_give_the_settings_that_they_hold() {
        let expected = Settings::parse("dryRun: true").unwrap();
        for text in [
            "dryRun: true".to_owned(),
            "image: {tag: a}\nsettings:\n  dryRun: true".into(),
            config_map("dryRun: true"),
            format!(
                "kind: ConfigMap\nmetadata: {{name: other}}\n---\n# Source: a\n{}---\n",
                config_map("dryRun: true")
            ),
            format!("kind: List\nitems:\n- {}", config_map("dryRun: true").replace('\n', "\n  ")),
        ] {
            assert_eq!(Settings::parse_file(&text).as_ref(), Ok(&expected), "{text}");
        }
    }

    #[test]
    fn a_mistake_is_named_with_its_place_in_the_file() {
        for (text, message) in [
            (
                "replicas: 1\nsettings:\n  updater:\n    canaryPeriod: banana".to_owned(),
                "line 4: settings.updater.canaryPeriod: ",
            ),
            (
                "image: {}\nsetings: {}".into(),
                "these look like the chart's values, but they have no map under the key settings",
            ),
            ("settings:\n  dryRun:".into(), "line 2: settings.dryRun: has no value"),
            ("dryRun: true\nsettings: {}".into(), "line 2: settings: unknown key"),
            ("rules: [{mode: false}]".into(), "line 1: rules[0].mode: must be a word"),
            (config_map("dryRun: 3"), "config.yaml: line 1: dryRun: "),
            (
                config_map("a").replace("config.yaml", "config.yml"),
                "the ConfigMap plimsoll-config has no text",
            ),
            (
                format!("{0}---\n{0}", config_map("{}")),
                "these manifests must hold one ConfigMap plimsoll-config, and they hold 2",
            ),
            ("kind: Deployment".into(), "these manifests must hold one"),
        ] {
            let error = Settings::parse_file(&text).unwrap_err().to_string();
            assert!(error.starts_with(message), "{text}: {error}");
        }
    }
}
