//! The import rule of `docs/architecture.md`.

use std::{
    fs,
    path::{Path, PathBuf},
};

/// A module may import from the rows above its own. Within a row it may import only where
/// `peers` is set; the decisions are each a row of their own, in the order that they build on.
const LAYERS: &[Layer] = &[
    Layer { modules: &["model", "api", "config", "state"], peers: true, pure: true },
    Layer { modules: &["cluster"], peers: false, pure: true },
    Layer { modules: &["generate"], peers: false, pure: true },
    Layer { modules: &["recommend"], peers: false, pure: true },
    Layer { modules: &["fit"], peers: false, pure: true },
    Layer { modules: &["sizing"], peers: false, pure: true },
    Layer { modules: &["capacity"], peers: false, pure: true },
    Layer { modules: &["gate"], peers: false, pure: true },
    Layer { modules: &["plan"], peers: false, pure: true },
    Layer { modules: &["credentials"], peers: false, pure: false },
    Layer { modules: &EDGES, peers: false, pure: false },
    Layer { modules: &["actors"], peers: false, pure: false },
    Layer { modules: &["daemon", "cli", "report", "lib", "main"], peers: true, pure: false },
];

/// These see the values, the cache and `credentials`, but no decision.
const EDGES: [&str; 3] = ["feed", "usage", "providers"];
const CACHE_ROW: usize = 1;

/// I/O, clocks and global state, which a pure layer must not name.
const IMPURE: &[&str] = &[
    "tokio",
    "tokio_util",
    "kube",
    "hyper",
    "rustls",
    "metrics",
    "tracing",
    "Instant",
    "SystemTime",
    "fs",
    "net",
    "env",
    "io",
    "thread",
    "process",
    "println",
    "eprintln",
];

struct Layer {
    modules: &'static [&'static str],
    peers: bool,
    pure: bool,
}

#[test]
fn imports_point_up_the_layers_and_decisions_do_no_io() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let files = sources(&root);
    assert!(files.len() > 40, "the sources were not found");
    let faults: Vec<_> = files
        .iter()
        .flat_map(|file| faults(file.strip_prefix(&root).unwrap(), &fs::read_to_string(file).unwrap()))
        .collect();
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn the_check_sees_each_kind_of_breach() {
    for (file, source) in [
        ("fit/mod.rs", "use crate::{model::{Pod, Node}, sizing::size};"),
        ("fit/mod.rs", "use super::plan;"),
        ("fit/a.rs", "fn f() { super::super::plan::plan() }"),
        ("feed/mod.rs", "use crate::fit::Host;"),
        ("usage/mod.rs", "use crate::feed::Store;"),
        ("actors/mod.rs", "use crate::*;"),
        ("sizing/mod.rs", "fn f() { let t = Timestamp::now(); }"),
        ("model/mod.rs", "use std::{fmt, fs};"),
        ("cluster/mod.rs", "use tokio::sync;"),
        ("config/mod.rs", "struct A { metrics: B } fn f() { metrics::counter!() }"),
        ("stranger.rs", ""),
    ] {
        assert_eq!(faults(Path::new(file), source).len(), 1, "{file}: {source}");
    }
    assert!(
        faults(Path::new("fit/a.rs"), "// tokio\nuse super::Host; const A: &str = \"metrics\";").is_empty()
    );
}

fn faults(file: &Path, source: &str) -> Vec<String> {
    let mut path: Vec<_> =
        file.with_extension("").iter().map(|part| part.to_string_lossy().into_owned()).collect();
    path.pop_if(|last| last == "mod");
    let row_of = |module: &str| LAYERS.iter().position(|layer| layer.modules.contains(&module));
    let Some(row) = row_of(&path[0]) else { return vec![format!("{} is in no layer", file.display())] };
    let may_import = |module: &str| match row_of(module) {
        _ if module == path[0] => true,
        Some(theirs) if EDGES.contains(&&*path[0]) => theirs <= CACHE_ROW || module == "credentials",
        Some(theirs) => theirs < row || (theirs == row && LAYERS[row].peers),
        None => false,
    };

    let is_pure = LAYERS[row].pure;
    let tokens = tokens(source);
    // In a test module, `super` starts one level deeper.
    let tests_start = tokens.windows(3).position(|next| next == ["mod", "tests", "{"]).unwrap_or(usize::MAX);
    let mut faults = Vec::new();
    for at in 0..tokens.len() {
        let supers = tokens[at..].chunks(2).take_while(|pair| *pair == ["super", "::"]).count();
        let from_root = match tokens[at..] {
            ["crate", "::", ..] => &tokens[at + 2..],
            _ if supers == path.len() + usize::from(at > tests_start) => &tokens[at + 2 * supers..],
            _ => &[],
        };
        let forbidden = first_segments(from_root).into_iter().filter(|module| !may_import(module));
        faults.extend(forbidden.map(|module| format!("{} imports {module}", file.display())));
        let is_field = tokens.get(at + 1) == Some(&":");
        // Compression works on bytes in memory through these two traits.
        let is_trait = matches!(tokens[at..], ["io", "::", "Read" | "Write", ..]);
        if is_pure
            && (IMPURE.contains(&tokens[at]) && !is_field && !is_trait
                || tokens[at..].starts_with(&["::", "now"]))
        {
            faults.push(format!(
                "{} uses {}",
                file.display(),
                tokens[at..].iter().take(2).copied().collect::<String>()
            ));
        }
    }
    faults
}

/// `a` from `a::b`, and `a` and `c` from `{a::{b}, c}`.
fn first_segments<'a>(tokens: &[&'a str]) -> Vec<&'a str> {
    if tokens.first() != Some(&"{") {
        return tokens.iter().take(1).copied().collect();
    }
    let (mut depth, mut segments) = (0, Vec::new());
    for pair in tokens.windows(2) {
        depth += i32::from(pair[0] == "{") - i32::from(pair[0] == "}");
        match pair {
            _ if depth == 0 => break,
            ["{" | ",", segment] if depth == 1 && *segment != "}" => segments.push(*segment),
            _ => {}
        }
    }
    segments
}

/// Words and punctuation, without comments and string literals.
fn tokens(mut source: &str) -> Vec<&str> {
    let mut tokens = Vec::new();
    let is_word = |c: char| c.is_alphanumeric() || c == '_';
    while let Some(first) = source.chars().next() {
        let through = |end: &str, from: usize| {
            source[from..].find(end).map_or(source.len(), |at| from + at + end.len())
        };
        let (length, keep) = match first {
            '/' if source.starts_with("//") => (through("\n", 0), false),
            'r' if source.starts_with("r#\"") => (through("\"#", 3), false),
            '\'' if source.starts_with("'\"'") => (3, false),
            '"' => {
                let mut escaped = true;
                let closing = source.find(|c| {
                    let closes = c == '"' && !escaped;
                    escaped = c == '\\' && !escaped;
                    closes
                });
                (closing.unwrap() + 1, false)
            }
            ':' if source.starts_with("::") => (2, true),
            _ if is_word(first) => (source.find(|c| !is_word(c)).unwrap_or(source.len()), true),
            _ => (first.len_utf8(), !first.is_whitespace()),
        };
        tokens.extend(keep.then_some(&source[..length]));
        source = &source[length..];
    }
    tokens
}

fn sources(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { sources(&path) } else { vec![path] }).collect()
}
