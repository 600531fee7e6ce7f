//! The dashboard's pages. They contain no JavaScript, and maud escapes all text that comes from the cluster.

mod chart;
mod pages;
mod table_query;
mod workloads;

use maud::{DOCTYPE, Markup, html};

pub use self::{table_query::TableQuery, workloads::Row};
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

    /// Renders the whole HTML document, with `notices` as banners above the body.
    pub fn render(&self, notices: &[String]) -> String {
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    title { (self.title) " · plimsoll" }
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

fn section(Section { title, header, rows }: &Section) -> Markup {
    html! {
        h2 { (title) }
        (table(header, html! {
            @for (tone, cells) in rows.iter().take(MAX_ROWS) {
                tr class=[class(*tone)] { @for cell in cells { td { (cell) } } }
            }
        }))
        @if rows.len() > MAX_ROWS { p.quiet { (rows.len() - MAX_ROWS) " more; plimsoll explain shows them all." } }
    }
}

fn table(header: &[&str], rows: Markup) -> Markup {
    html! { div.sheet { table { thead { tr { @for name in header { th { (name) } } } } tbody { (rows) } } } }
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
