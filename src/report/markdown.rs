//! Renders a document as Markdown, for a pull request or a wiki.

use super::{Document, Section};
use crate::model::{joined, printable};

impl Document {
    pub fn markdown(&self) -> String {
        let paragraphs = |lines: &[String]| Vec::from_iter(lines.iter().map(|line| escaped(line)));
        let tables = self.sections.iter().map(table).collect();
        [paragraphs(&self.opening), tables, paragraphs(&self.closing)].concat().join("\n\n")
    }
}

fn table(Section { title, header, rows }: &Section) -> String {
    let rows =
        rows.iter().map(|(_, cells)| format!("| {} |", joined(cells.iter().map(|it| escaped(it)), " | ")));
    let (names, rule) = (header.join(" | "), "---|".repeat(header.len()));
    format!("### {}\n\n| {names} |\n|{rule}\n{}", escaped(title), joined(rows, "\n"))
}

/// Text stays text: it makes no link, image, mention, emphasis, HTML or further cell.
fn escaped(text: &str) -> String {
    let text = printable(text).replace('\n', " ");
    let escape =
        |character: char| "\\`*_[]<|~&#$@".contains(character).then_some('\\').into_iter().chain([character]);
    String::from_iter(text.chars().flat_map(escape)).replace("://", "\\://").replace("www.", "www\\.")
}
