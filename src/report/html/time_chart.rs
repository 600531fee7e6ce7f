//! Charts over time: a container's usage against its request and limit, and the bill against its bound.

use std::fmt::Write;

use jiff::Timestamp;
use maud::{Markup, html};

use crate::{
    actors::decisions::PastBill,
    model::{Field, Price, Resource},
    recommend::Timeline,
};

/// Turns seconds and amounts into the coordinates of the picture.
struct Frame {
    seconds: [i64; 2],
    highest: f64,
}

pub fn usage(
    container: &str,
    resource: Resource,
    timeline: &Timeline,
    changes: impl Iterator<Item = (Timestamp, String)>,
    now: Timestamp,
) -> Markup {
    let [requests, limits] =
        [Field::Request, Field::Limit].map(|field| Vec::from_iter(timeline.sizes(resource, field)));
    let sizes = requests.iter().chain(&limits).filter_map(|(_, amount)| *amount);
    let frame =
        Frame::new(timeline.start(), now, timeline.usage(resource).map(|(_, amount)| amount).chain(sizes));
    let title =
        format!("{container}: {} over time", if resource == Resource::Cpu { "CPU" } else { "memory" });
    let kills = timeline
        .kills()
        .iter()
        .filter_map(|at| Some((Timestamp::from_second(*at).ok()?, true, "OOM kill".into())));
    let shown = changes
        .map(|(at, text)| (at, false, text))
        .chain(kills)
        .filter(|(at, ..)| at.as_second() >= timeline.start());
    html! {
        figure {
            figcaption { (title) }
            svg viewBox=(VIEW) role="img" aria-label=(title) {
                @for ([from, to], amount) in timeline.usage(resource) {
                    @let (left, top) = (frame.x(from), frame.y(amount));
                    rect.sample x=(left) y=(top) width=((frame.x(to) - left).max(1.0)) height=(BOTTOM - top) {
                        title { "about " (resource.roughly(amount.round() as i64)) }
                    }
                }
                (frame.axes(&|amount| resource.roughly(amount.round() as i64)))
                path.limit d=(frame.steps(&limits)) {}
                path.request d=(frame.steps(&requests)) {}
                @for (at, is_kill, text) in shown {
                    @let x = frame.x(at.as_second());
                    g.kill[is_kill].change[!is_kill] {
                        title { (format!("{at:.0}: {text}")) }
                        line x1=(x) x2=(x) y1=(TOP) y2=(BOTTOM) {}
                        circle cx=(x) cy=(TOP - 4.0) r="5" {}
                    }
                }
            }
            ul.legend {
                li.usage { "highest usage of any pod" }
                li.request { "newest pod's request" }
                li.limit { "its limit" }
                li.change { "change" }
                li.kill { "OOM kill" }
            }
        }
    }
}

pub fn bill(bills: &[PastBill], now: Timestamp, in_words: &str) -> Markup {
    let Some(first) = bills.first() else { return html! { p { (in_words) } } };
    let frame = Frame::new(first.at.as_second(), now, bills.iter().map(|bill| bill.cost.get()));
    let line = |price: fn(&PastBill) -> Price| {
        frame.steps(&Vec::from_iter(bills.iter().map(|bill| (bill.at.as_second(), Some(price(bill).get())))))
    };
    html! {
        figure.bill {
            svg viewBox=(VIEW) role="img" aria-label="The hourly bill over time" {
                (frame.axes(&|amount| Price::rounded(amount).to_string()))
                path.limit d=(line(|bill| bill.bound)) {}
                path.cost d=(line(|bill| bill.cost)) {}
            }
            div {
                figcaption { "The bill" }
                p { (in_words) }
                ul.legend { li.cost { "cost of an hour" } li.limit { "bound" } }
            }
        }
    }
}

impl Frame {
    fn new(start: i64, now: Timestamp, amounts: impl Iterator<Item = f64>) -> Self {
        Self {
            seconds: [start, now.as_second().max(start + 1)],
            highest: amounts.fold(f64::MIN_POSITIVE, f64::max),
        }
    }

    fn x(&self, second: i64) -> f64 {
        let [from, to] = self.seconds;
        (LEFT + (RIGHT - LEFT) * ((second - from) as f64 / (to - from) as f64).clamp(0.0, 1.0)).round()
    }

    fn y(&self, amount: f64) -> f64 {
        (BOTTOM - (BOTTOM - TOP - 8.0) * amount / self.highest).round()
    }

    /// Each amount holds from its second until the next one.
    fn steps(&self, amounts: &[(i64, Option<f64>)]) -> String {
        let (mut path, ends) =
            (String::new(), amounts.iter().skip(1).map(|(second, _)| *second).chain([self.seconds[1]]));
        let mut is_drawing = false;
        for ((second, amount), end) in amounts.iter().zip(ends) {
            let command = if std::mem::replace(&mut is_drawing, amount.is_some()) { 'L' } else { 'M' };
            if let Some(amount) = amount {
                let _ = write!(path, "{command}{} {}H{}", self.x(*second), self.y(*amount), self.x(end));
            }
        }
        path
    }

    fn axes(&self, show: &dyn Fn(f64) -> String) -> Markup {
        let [from, to] = self.seconds;
        let format = match to - from {
            ..600 => "%H:%M:%S",
            600..86_400 => "%H:%M",
            _ => "%b %d %H:%M",
        };
        let time =
            |second: i64| Timestamp::from_second(second).unwrap_or_default().strftime(format).to_string();
        html! {
            line.axis x1=(LEFT) x2=(RIGHT) y1=(BOTTOM) y2=(BOTTOM) {}
            @for amount in [0.0, self.highest / 2.0, self.highest] { text.end x=(LEFT - 6.0) y=(self.y(amount) + 4.0) { (show(amount)) } }
            text.start x=(LEFT) y=(BOTTOM + 18.0) { (time(from)) }
            text x=((LEFT + RIGHT) / 2.0) y=(BOTTOM + 18.0) { (time(from.midpoint(to))) }
            text.end x=(RIGHT) y=(BOTTOM + 18.0) { (time(to)) " UTC" }
        }
    }
}

const VIEW: &str = "0 0 560 170";
const LEFT: f64 = 56.0;
const RIGHT: f64 = 552.0;
const TOP: f64 = 12.0;
const BOTTOM: f64 = 146.0;
