//! Says what is wrong with a YAML text in the words of someone who edits it. No message quotes the text, which may hold
//! a secret.

pub fn describe(text: &str, error: &serde_yaml::Error) -> String {
    let message = error.to_string();
    let reported = error.location().map_or(1, |at| at.line());
    // For a quote or a bracket that is never closed, the parser names the opening last.
    let opened = message.rsplit_once(" at line ").and_then(|(_, rest)| rest.split(' ').next()?.parse().ok());
    let numbered = || (1..).zip(text.lines());
    let line_of = |number: usize| text.lines().nth(number.saturating_sub(1)).unwrap_or_default();
    let (line, says) = (line_of(reported), |part: &str| message.contains(part));
    let indentation = &line[..line.len() - line.trim_start().len()];
    let first = |holds: fn(&str) -> bool| {
        numbered().take(reported).find(|(_, line)| holds(line)).map(|(number, _)| number)
    };

    let (number, cause) = if let Some(number) = first(|line| line.starts_with("<<<<<<<")) {
        (number, "a merge conflict begins here; resolve it")
    } else if let Some(number) = first(|line| line.trim_start().starts_with("```")) {
        (number, "this is a Markdown fence; remove it and the closing one")
    } else if let Some(number) =
        line.contains("{{").then_some(reported).or(first(|line| line.trim_start().starts_with("{{")))
    {
        (number, "this is a template; render it first, as with `helm template`")
    } else if indentation.contains('\t') {
        (reported, "it is indented with a tab; use spaces")
    } else if indentation.contains(|it| it != ' ') {
        (reported, "it is indented with no-break spaces, as from a web page; use plain spaces")
    } else if let Some(key) = message.split("duplicate entry with key ").nth(1) {
        let key = key.split(" at line ").next().unwrap_or(key);
        return format!(
            "the key {key} appears twice in one map; merge the two. If a second Kubernetes object begins there, put --- before it"
        );
    } else if says("while scanning an alias") || says("unknown anchor") {
        (reported, "a value begins with *, but no anchor has that name; put the value in quotes")
    } else if says("unknown escape character") {
        (reported, "a backslash in double quotes begins an escape; use single quotes")
    } else if says("while scanning a quoted scalar") {
        (opened.unwrap_or(reported), "a quote opens here and is not closed")
    } else if says("while parsing a flow") {
        (
            opened.unwrap_or(reported),
            "a bracket or brace that opens here is not closed, or a comma is missing in it",
        )
    } else if says("cannot start any token") {
        (
            reported,
            "a value begins with a character that YAML reserves, such as @ or %; put the value in quotes",
        )
    } else if let Some(number) =
        [reported.saturating_sub(1), reported].into_iter().find(|it| lacks_a_space(line_of(*it)))
    {
        (number, "a space is missing after the colon")
    } else if says("mapping values are not allowed") && line.matches(": ").count() > 1 {
        (reported, "a value holds a colon and a space; put the value in quotes")
    } else if says("mapping values are not allowed") {
        (reported, "this key is indented too far, or the line above lacks its colon")
    } else if says("did not find expected key") || says("did not find expected '-'") {
        (
            reported,
            "this line is not indented like the others at its level, or has text after a closing quote",
        )
    } else if says("could not find expected ':'") {
        (opened.unwrap_or(reported), "this key has no colon")
    } else {
        return format!("cannot be read as YAML or JSON: {message}");
    };
    format!("line {number}: {cause}")
}

/// Whether the text reads like `key:value`.
pub fn lacks_a_space(text: &str) -> bool {
    let is_word = |key: &str| !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_alphanumeric());
    let parts = text.trim().split_once(':');
    parts
        .is_some_and(|(key, value)| is_word(key) && !value.is_empty() && !value.starts_with([' ', '\t', '/']))
}

#[cfg(test)]
mod tests {
    use super::super::documents;

    #[test]
    fn each_common_mistake_is_named_with_its_line() {
        for (text, expected) in [
            ("a:\n\tb: 1\n", "line 2: it is indented with a tab"),
            ("a:\n  b: 1\n    c: 2\n", "line 3: this key is indented too far"),
            ("a:\n    b: 1\n  c: 2\n", "line 3: this line is not indented like the others"),
            ("a:\n  b:1\n  c: 2\n", "line 2: a space is missing"),
            ("a: 1\nb\nc: 2\n", "line 2: this key has no colon"),
            ("a: 1\nb: x: y\n", "line 2: a value holds a colon"),
            ("a: [*]\n", "line 1: a value begins with *"),
            ("a: 1\nb: *-prod\n", "line 2: a value begins with *"),
            ("a: @b\n", "line 1: a value begins with a character"),
            ("a: \"\\d\"\n", "line 1: a backslash"),
            ("a: 1\nb: \"x\nc: 2\n", "line 2: a quote opens here"),
            ("a: 1\nb: [x,\n y\nc: 2\n", "line 2: a bracket"),
            ("a: 1\nb: {{ .Values.b }}\n", "line 2: this is a template"),
            ("{{- if .Values.b }}\na: 1\n{{- end }}\n", "line 1: this is a template"),
            ("<<<<<<< HEAD\na: 1\n=======\n", "line 1: a merge conflict"),
            ("```yaml\na: 1\n```\n", "line 1: this is a Markdown fence"),
            ("a: 1\na: 2\n", "the key \"a\" appears twice"),
        ] {
            let message = documents(text).unwrap_err().to_string();
            assert!(message.starts_with(expected), "{text:?}: {message}");
        }
    }
}
