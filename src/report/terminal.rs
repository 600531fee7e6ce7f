//! A document as text that fits a terminal.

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
    pub const FILE: Self = Self { width: 120, has_colour: false };

    pub fn show(self, Document { opening, sections, closing }: &Document) -> String {
        let prose = |lines: &[String]| lines.iter().flat_map(|it| wrap(&safe(it), self.width)).collect();
        let sections = sections.iter().map(|section| self.section(section));
        let blocks: Vec<Vec<String>> =
            [prose(opening)].into_iter().chain(sections).chain([prose(closing)]).collect();
        blocks.iter().filter(|it| !it.is_empty()).map(|it| it.join("\n")).collect::<Vec<_>>().join("\n\n")
    }

    /// Names must stay whole to be copied, so only the last column wraps. If that is not enough, the
    /// first columns become headings above their rows.
    fn section(self, Section { title, header, rows }: &Section) -> Vec<String> {
        let header: Vec<_> = header.iter().map(|it| it.to_uppercase()).collect();
        let rows: Vec<(_, Vec<_>)> =
            rows.iter().map(|(tone, cells)| (*tone, cells.iter().map(|it| safe(it)).collect())).collect();
        let widest = |at: usize| {
            let cells =
                rows.iter().map(|(_, cells)| cells).chain([&header]).filter_map(|cells| cells.get(at));
            cells.map(|cell| measure_text_width(cell)).max().unwrap_or(0)
        };
        let (widths, last) = (Vec::from_iter((0..header.len()).map(widest)), header.len().saturating_sub(1));
        let start_of_last = |headings: usize| {
            1 + 2 * headings + widths[headings..last].iter().map(|it| it + 2).sum::<usize>()
        };
        let fits =
            |headings: &usize| start_of_last(*headings) + widths[last].min(NARROWEST_PROSE) <= self.width;
        let headings = (0..last).find(fits).unwrap_or(last);
        let start = start_of_last(headings);

        let lay_out = |cells: &[String], style: Style| {
            let padded = (headings..last).map(|at| {
                format!("{}{}", cells[at], " ".repeat(widths[at] + 2 - measure_text_width(&cells[at])))
            });
            let mut lead = " ".repeat(1 + 2 * headings) + &padded.collect::<String>();
            let lines = wrap(&cells[last], self.width.saturating_sub(start)).into_iter();
            let lines = lines.map(|line| std::mem::replace(&mut lead, " ".repeat(start)) + &line);
            lines.map(|line| self.paint(&style, line.trim_end())).collect::<Vec<_>>()
        };
        let mut lines: Vec<_> =
            wrap(&safe(title), self.width).iter().map(|it| self.paint(&Style::new().bold(), it)).collect();
        lines.extend(lay_out(&header, Style::new().dim()));
        let mut above: &[String] = &[];
        for (tone, cells) in &rows {
            let alike = above.iter().zip(cells).take_while(|(a, b)| a == b).count();
            lines.extend((alike..headings).map(|at| " ".repeat(1 + 2 * at) + &cells[at]));
            let style = match tone {
                Tone::Active => Style::new().cyan(),
                Tone::Blocked => Style::new().yellow(),
                Tone::Plain => Style::new(),
            };
            lines.extend(lay_out(cells, style));
            above = cells;
        }
        lines
    }

    fn paint(self, style: &Style, text: &str) -> String {
        style.apply_to(text).force_styling(self.has_colour).to_string()
    }
}

fn safe(text: &str) -> String {
    printable(text).replace('\n', " ")
}

fn wrap(text: &str, width: usize) -> Vec<String> {
    let options = Options::new(width).break_words(false).word_splitter(WordSplitter::NoHyphenation);
    textwrap::wrap(text, options).into_iter().map(Into::into).collect()
}

const NARROWEST_PROSE: usize = 36;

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
