//! The sort order, filter and page number of a long table, as given in the URL's query.

use std::collections::BTreeMap;

use maud::{Markup, html};

#[derive(Clone, Default)]
pub struct TableQuery {
    pub(super) sort: String,
    filter: String,
    /// The page's index. It counts from 0, whereas the URL counts from 1.
    page: usize,
}

impl From<&BTreeMap<String, String>> for TableQuery {
    fn from(query: &BTreeMap<String, String>) -> Self {
        let [sort, filter, page] =
            ["sort", "q", "page"].map(|key| query.get(key).map_or("", |value| value.trim()));
        Self {
            sort: sort.into(),
            filter: filter.into(),
            page: page.parse::<usize>().unwrap_or(1).saturating_sub(1),
        }
    }
}

impl TableQuery {
    pub(super) fn matches_filter(&self, name: &str) -> bool {
        self.filter.is_empty() || name.to_lowercase().contains(&self.filter.to_lowercase())
    }

    /// What to say in place of an empty table.
    pub(super) fn if_empty<'a>(&self, without_a_filter: &'a str) -> &'a str {
        if self.filter.is_empty() { without_a_filter } else { "Nothing matches the filter." }
    }

    /// Returns the items on the current page, and the filter and paging controls that go above them.
    pub(super) fn show<'a, T>(&self, items: &'a [T]) -> (&'a [T], Markup) {
        let page = self.page.min(items.len().saturating_sub(1) / PAGE_LENGTH);
        let (from, to) = (page * PAGE_LENGTH, items.len().min((page + 1) * PAGE_LENGTH));
        let link_to = |page| Self { page, ..self.clone() }.address();
        let controls = html! {
            form.controls {
                input type="search" name="q" value=(self.filter) placeholder="Filter by name" aria-label="Filter by name";
                input type="hidden" name="sort" value=(self.sort);
                button { "Filter" }
                span.quiet { @if !items.is_empty() { (from + 1) "–" (to) " of " (items.len()) } }
                @if page > 0 { a rel="prev" href=(link_to(page - 1)) { "Previous" } }
                @if to < items.len() { a rel="next" href=(link_to(page + 1)) { "Next" } }
            }
        };
        (&items[from..to], controls)
    }

    /// The URL of the first page in another sort order.
    pub(super) fn sorted_by(&self, sort: &str) -> String {
        Self { sort: sort.into(), page: 0, ..self.clone() }.address()
    }

    fn address(&self) -> String {
        let pairs = [("sort", &self.sort), ("q", &self.filter), ("page", &(self.page + 1).to_string())];
        format!("?{}", form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish())
    }
}

const PAGE_LENGTH: usize = 100;
