//! Holds the README and `docs/` to the code.

use std::{collections::BTreeSet, path::PathBuf};

use regex::Regex;

use super::*;

#[test]
fn every_yaml_example_is_valid() {
    for (page, example) in examples("yaml") {
        let command = if example.contains("apiVersion:") { ["plan", "-f"] } else { ["config", "check"] };
        let outcome = with_file(&command, &example);
        assert_eq!(outcome.code, 0, "{page}: {}", outcome.stderr);
    }
}

#[test]
fn every_shell_example_parses_and_so_do_its_arguments_to_plimsoll() {
    for (page, example) in examples("sh") {
        let shell = Command::new("bash").args(["-n", "-c", &example]).output().unwrap();
        assert!(shell.status.success(), "{page}: {}", String::from_utf8_lossy(&shell.stderr));
        for arguments in captures(r"(?m)(?:^ *|\| |<\()(?:plimsoll|cargo run --) ([^#>|)\n]+)", &example) {
            // Help comes only if all before it is understood.
            let outcome = plimsoll(
                &arguments
                    .split_whitespace()
                    .take_while(|it| *it != "-")
                    .chain(["--help"])
                    .collect::<Vec<_>>(),
            );
            assert_eq!(outcome.code, 0, "{page}: {}", outcome.stderr);
        }
    }
}

#[test]
fn every_link_leads_somewhere_and_the_readme_lists_every_page() {
    for (page, text) in pages() {
        assert!(page == "README.md" || read("README.md").contains(&format!("]({page}) |")), "{page}");
        for link in captures(r"\]\(([^):]+)\)", &text) {
            let (file, anchor) = link.split_once('#').unwrap_or((&link, ""));
            let own = root().join(&page);
            let target = if file.is_empty() { own } else { own.with_file_name(file) };
            assert!(target.exists(), "{page}: {link}");
            let slug =
                |title: String| title.to_lowercase().replace(' ', "-").replace(['\'', ',', '.', '`'], "");
            let titles = || captures(r"(?m)^#+ (.+)", &fs::read_to_string(&target).unwrap());
            assert!(
                anchor.is_empty() || titles().into_iter().map(slug).any(|it| it == anchor),
                "{page}: {link}"
            );
        }
    }
}

#[test]
fn every_setting_that_is_named_in_the_manual_or_a_message_exists() {
    let defaults: Value = serde_yaml::from_str(&plimsoll(&["config", "defaults"]).stdout).unwrap();
    let key = r"(?:recommender|sizing|updater|nodes)(?:\.[a-z][A-Za-z]+)+";
    let written = pages().into_iter().flat_map(|(_, text)| captures(&format!("`({key})[`:]"), &text));
    // Keys are camelCase, which the code's own names are not.
    let said = captures(&format!(r#"[ ("]({key})[ ,)"]"#), &sources())
        .into_iter()
        .filter(|it| it.contains(char::is_uppercase));
    let named: BTreeSet<_> = written.chain(said).collect();
    let unknown: Vec<_> = named
        .iter()
        .filter(|key| defaults.pointer(&format!("/{}", key.replace('.', "/"))).is_none())
        .collect();
    assert!(named.len() > 100 && unknown.is_empty(), "{unknown:?} of {}", named.len());
}

#[test]
fn the_manual_has_every_reason_and_no_other() {
    let (manual, code) = (pages().into_iter().map(|(_, text)| text).collect::<String>(), sources());
    let namers = captures(r"(?s)fn (?:label|traits|reason)\(&?self\)(.*?)\n    \}", &code).concat();
    let reasons: BTreeSet<_> = captures(r#""([A-Z][A-Za-z]+)""#, &namers).into_iter().collect();
    let missing: Vec<_> = reasons.iter().filter(|reason| !manual.contains(&format!("`{reason}`"))).collect();
    assert!(reasons.len() > 100 && missing.is_empty(), "the manual lacks {missing:?}");

    let tables = captures(r"(?m)^(\|[^\n]*Reason[^\n]*\n\|-[^\n]*\n(?:\|[^\n]*\n)+)", &manual);
    let listed = tables.iter().flat_map(|table| {
        let column =
            table.lines().next().unwrap().split('|').position(|title| title.contains("Reason")).unwrap();
        table.lines().flat_map(move |row| captures("`([A-Z][A-Za-z]+)`", row.split('|').nth(column).unwrap()))
    });
    let listed: BTreeSet<_> = listed.collect();
    let stale: Vec<_> = listed.iter().filter(|reason| !code.contains(&format!("\"{reason}\""))).collect();
    assert!(listed.len() > 100 && stale.is_empty(), "the code lacks {stale:?}");
}

fn examples(language: &str) -> Vec<(String, String)> {
    let fence = format!(r"(?s)```{language}\n(.*?)```");
    let of_page = |(page, text): (String, String)| {
        captures(&fence, &text).into_iter().map(move |it| (page.clone(), it))
    };
    let examples: Vec<_> = pages().into_iter().flat_map(of_page).collect();
    assert!(examples.len() > 5);
    examples
}

/// Each by its path from the root.
fn pages() -> Vec<(String, String)> {
    let docs = files(&root().join("docs"), "md").into_iter();
    let paths =
        docs.map(|path| path.strip_prefix(root()).unwrap().display().to_string()).chain(["README.md".into()]);
    paths.map(|path| (path.clone(), read(&path))).collect()
}

/// Without their tests.
fn sources() -> String {
    let shipped = files(&root().join("src"), "rs")
        .into_iter()
        .filter(|path| !path.strip_prefix(root()).unwrap().to_string_lossy().contains("tests"));
    let texts = shipped.map(|path| fs::read_to_string(path).unwrap());
    texts.map(|text| text.split("\nmod tests {").next().unwrap().to_owned()).collect()
}

fn files(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let all = entries.flat_map(|path| if path.is_dir() { files(&path, extension) } else { vec![path] });
    all.filter(|path| path.extension().is_some_and(|it| it == extension)).collect()
}

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

fn captures(pattern: &str, text: &str) -> Vec<String> {
    let pattern = Regex::new(pattern).unwrap();
    pattern.captures_iter(text).map(|found| found[1].to_owned()).collect()
}
