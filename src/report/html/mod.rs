//! The dashboard's pages. They contain no JavaScript, and maud escapes all text that comes from the cluster.

mod chart;
mod explanation;
mod pages;
mod table_query;
mod time_chart;
mod workloads;

use maud::{DOCTYPE, Markup, html};

pub use self::{table_query::TableQuery, workloads::Overview};
use super::{Section, Tone};

pub const STYLE: &str = include_str!("style.css");

pub struct Page {
    title: String,
    body: Markup,
}

impl Page {
    /// A page that shows only a title and a message.
    pub fn problem(title: &str, cause: &str) -> Self {
        Self { title: title.into(), body: html! { h1 { (title) } p { (cause) } } }
    }

    /// Renders the whole HTML document for a request of `path`, with `notices` as banners above the body. Links are
    /// relative, so that the dashboard also works behind a proxy's prefix.
    pub fn render(&self, path: &str, notices: &[String]) -> String {
        let depth = path.matches('/').count().saturating_sub(1);
        let page = html! {
                    (DOCTYPE)
                    html lang="en" {
                        head {
                            meta charset="utf-8";
                            meta name="viewport" content="width=device-width, initial-scale=1";
                            title { (self.title) " · plimsoll" }
                            @if depth > 0 { base href=("../".repeat(depth)); }
        link rel="stylesheet" href="style.css";
                            link rel="icon" href="data:,";
                        }
                        body {
                            nav {
                                a.brand href="./" { "plimsoll" }
                                @for (title, path) in TABS {
                                    a href=(path) aria-current=[(self.title == title).then_some("page")] { (title) }
                                }
                            }
                            main {
                                @for notice in notices { p.notice role="status" { (notice) } }
                                (self.body)
                            }
                        }
                    }
                };
        page.into_string()
    }
}

/// `subject_of` gives the page that a cell links to, from its column's title and the cell's first word.
fn section(
    Section { title, header, rows }: &Section,
    subject_of: &dyn Fn(&str, &str) -> Option<String>,
) -> Markup {
    let cell = |(column, text): (&&str, &String)| {
        let (name, rest) = text.split_at(text.find(' ').unwrap_or(text.len()));
        html! { (link(subject_of(column, name), name)) (rest) }
    };
    let shown =
        rows.iter().take(MAX_ROWS).map(|(tone, cells)| (*tone, header.iter().zip(cells).map(cell).collect()));
    html! {
        h2 { (title) }
        (table(header, shown, ""))
        @if rows.len() > MAX_ROWS { p.quiet { (rows.len() - MAX_ROWS) " more rows are not shown." } }
    }
}

fn table(header: &[&str], rows: impl Iterator<Item = (Tone, Vec<Markup>)>, if_empty: &str) -> Markup {
    table_under(html! { @for name in header { th { (name) } } }, header, rows, if_empty)
}

/// On a phone each row becomes a block, in which each cell shows its column's title.
fn table_under(
    heading: Markup,
    header: &[&str],
    rows: impl Iterator<Item = (Tone, Vec<Markup>)>,
    if_empty: &str,
) -> Markup {
    let mut rows = rows.peekable();
    html! {
        @if rows.peek().is_none() { p { (if_empty) } } @else {
            div.sheet { table { thead { tr { (heading) } } tbody {
                @for (tone, cells) in rows {
                    tr class=[class(tone)] { @for (title, cell) in header.iter().zip(cells) { td data-title=(title) { div { (cell) } } } }
                }
            } } }
        }
    }
}

fn link(subject: Option<String>, text: &str) -> Markup {
    html! { @if let Some(subject) = subject { a href=(explain(&subject)) { (text) } } @else { (text) } }
}

fn plain(text: impl std::fmt::Display) -> Markup {
    html! { (text.to_string()) }
}

fn class(tone: Tone) -> Option<&'static str> {
    match tone {
        Tone::Active => Some("active"),
        Tone::Blocked => Some("blocked"),
        Tone::Plain => None,
    }
}

/// The relative URL of a subject's explanation page.
fn explain(subject: &str) -> String {
    format!(
        "explain?{}",
        form_urlencoded::Serializer::new(String::new()).append_pair("subject", subject).finish()
    )
}

const TABS: [(&str, &str); 5] = [
    ("Workloads", "./"),
    ("Pending pods", "pending"),
    ("Nodes", "nodes"),
    ("Node groups", "groups"),
    ("Changes", "actions"),
];
const MAX_ROWS: usize = 200;
