//! A report as titled tables of plain text, before a terminal or a browser gives it a form.

#[derive(Default)]
pub struct Document {
    pub opening: Vec<String>,
    pub sections: Vec<Section>,
    pub closing: Vec<String>,
}

pub struct Section {
    pub title: String,
    pub header: Vec<&'static str>,
    pub rows: Vec<(Tone, Vec<String>)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tone {
    /// Something is about to change.
    Active,
    /// Somebody has to step in.
    Blocked,
    Plain,
}

impl Document {
    /// A section without rows is left out.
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
