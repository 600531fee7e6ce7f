//! A report as titled tables of plain text, which can be rendered for a terminal or as HTML.

#[derive(Default)]
pub struct Document {
    /// Paragraphs that go above the tables.
    pub opening: Vec<String>,
    pub sections: Vec<Section>,
    /// Paragraphs that go below the tables.
    pub closing: Vec<String>,
}

pub struct Section {
    pub title: String,
    pub header: Vec<&'static str>,
    pub rows: Vec<(Tone, Vec<String>)>,
}

/// How a row is highlighted. Rows that are sorted by tone come in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tone {
    /// Something is about to change.
    Active,
    /// The user has to do something.
    Blocked,
    Plain,
}

impl Document {
    /// Adds a section of plain rows. A section without rows is left out.
    pub fn add(&mut self, title: &str, header: &[&'static str], rows: impl IntoIterator<Item = Vec<String>>) {
        self.add_toned(title, header, rows.into_iter().map(|row| (Tone::Plain, row)));
    }

    pub fn add_toned(
        &mut self,
        title: &str,
        header: &[&'static str],
        rows: impl IntoIterator<Item = (Tone, Vec<String>)>,
    ) {
        let rows = Vec::from_iter(rows);
        if !rows.is_empty() {
            self.sections.push(Section { title: title.into(), header: header.into(), rows });
        }
    }
}
