//! Renders a document as text that fits a terminal's width.

use console::{Style, measure_text_width};
use textwrap::{Options, WordSplitter};

use super::{Document, Section, Tone};
use crate::model::printable;

#[derive(Clone, Copy)]
pub struct Terminal {
    pub width: usize,
    pub has_colour: bool,
}

impl Terminal {
    /// The layout for output that does not go to a terminal.
    pub const FILE: Self = Self { width: 120, has_colour: false };

    pub fn show(self, Document { opening, sections, closing }: &Document) -> String {
        let prose = |lines: &[String]| lines.iter().flat_map(|line| wrap(&safe(line), self.width)).collect();
        let sections = sections.iter().map(|section| self.section(section));
        let blocks: Vec<Vec<String>> =
            [prose(opening)].into_iter().chain(sections).chain([prose(closing)]).collect();
        blocks
            .iter()
            .filter(|block| !block.is_empty())
            .map(|block| block.join("\n"))
            .collect::<Vec<_>>()
            .join("\n\n")
    }

    /// Only the last column wraps, because names must stay whole so that they can be copied. If the table is still
    /// too wide, its first columns become headings above their rows.
    fn section(self, Section { title, header, rows }: &Section) -> Vec<String> {
        let header: Vec<_> = header.iter().map(|name| name.to_uppercase()).collect();
        let rows: Vec<(_, Vec<_>)> =
            rows.iter().map(|(tone, cells)| (*tone, cells.iter().map(|cell| safe(cell)).collect())).collect();
        let widest = |column: usize| {
            let cells =
                rows.iter().map(|(_, cells)| cells).chain([&header]).filter_map(|cells| cells.get(column));
            cells.map(|cell| measure_text_width(cell)).max().unwrap_or(0)
        };
        let (widths, last) = (Vec::from_iter((0..header.len()).map(widest)), header.len().saturating_sub(1));
        let start_of_last = |headings: usize| {
            1 + 2 * headings + widths[headings..last].iter().map(|width| width + 2).sum::<usize>()
        };
        let fits = |headings: &usize| {
            start_of_last(*headings) + widths[last].min(MIN_LAST_COLUMN_WIDTH) <= self.width
        };
        let headings = (0..last).find(fits).unwrap_or(last);
        let start = start_of_last(headings);

        let lay_out = |cells: &[String], style: Style| {
            let padded = (headings..last).map(|column| {
                format!(
                    "{}{}",
                    cells[column],
                    " ".repeat(widths[column] + 2 - measure_text_width(&cells[column]))
                )
            });
            let mut lead = " ".repeat(1 + 2 * headings) + &padded.collect::<String>();
            let lines = wrap(&cells[last], self.width.saturating_sub(start)).into_iter();
            let lines = lines.map(|line| std::mem::replace(&mut lead, " ".repeat(start)) + &line);
            lines.map(|line| self.paint(&style, line.trim_end())).collect::<Vec<_>>()
        };
        let mut lines: Vec<_> = wrap(&safe(title), self.width)
            .iter()
            .map(|line| self.paint(&Style::new().bold(), line))
            .collect();
        lines.extend(lay_out(&header, Style::new().dim()));
        let mut previous_row: &[String] = &[];
        for (tone, cells) in &rows {
            let repeated = previous_row.iter().zip(cells).take_while(|(a, b)| a == b).count();
            lines.extend((repeated..headings).map(|column| " ".repeat(1 + 2 * column) + &cells[column]));
            let style = match tone {
                Tone::Active => Style::new().cyan(),
                Tone::Blocked => Style::new().yellow(),
                Tone::Plain => Style::new(),
            };
            lines.extend(lay_out(cells, style));
            previous_row = cells;
        }
        lines
    }

    fn paint(self, style: &Style, text: &str) -> String {
        style.apply_to(text).force_styling(self.has_colour).to_string()
    }
}

/// Escapes control characters, and puts the text on one line.
fn safe(text: &str) -> String {
    printable(text).replace('\n', " ")
}

fn wrap(text: &str, width: usize) -> Vec<String> {
    let options = Options::new(width).break_words(false).word_splitter(WordSplitter::NoHyphenation);
    textwrap::wrap(text, options).into_iter().map(Into::into).collect()
}

const MIN_LAST_COLUMN_WIDTH: usize = 36;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn where_a_table_is_too_wide_its_first_column_becomes_headings() {
        let row = |pod: &str, why: &str| vec!["Deployment/shop/web".into(), pod.into(), why.into()];
        let mut document = Document::default();
        document.add("Pods", &["Of", "Pod", "Why"], [row("a", "it is well"), row("b", "it\u{1b} is not")]);
        let shown = |width| Terminal { width, has_colour: false }.show(&document);
        assert_eq!(shown(80).lines().nth(2), Some(" Deployment/shop/web  a    it is well"));
        assert_eq!(
            shown(30),
            "Pods\n   POD  WHY\n Deployment/shop/web\n   a    it is well\n   b    it\\u{1b} is not"
        );
    }
}
