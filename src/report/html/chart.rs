//! A histogram of usage against the request, the target and its bounds.

use maud::{Markup, html};

use crate::{model::Resource, report::explanation::Derivation};

pub fn usage(container: &str, resource: Resource, derivation: &Derivation) -> Markup {
    let Derivation { usage, lower_bound, target, upper_bound, current_request, .. } = derivation;
    // The axis ignores the upper bound, which with little history is so high that it would squeeze the rest into a
    // corner.
    let ends = usage.iter().map(|bar| bar.to).chain([*target]).chain(*current_request);
    let end = ends.max().unwrap_or(0).max(1) as f64 * 1.15;
    let x = |amount: i64| (LEFT + (amount as f64 / end).clamp(0.0, 1.0) * WIDTH).round();
    let tallest = usage.iter().map(|bar| bar.share).fold(f64::MIN_POSITIVE, f64::max);
    let step = tick_step(end, resource);
    let title =
        format!("{container}: {}", if resource == Resource::Cpu { "CPU samples" } else { "memory peaks" });
    html! {
        figure {
            figcaption { (title) }
            svg viewBox="0 0 560 170" role="img" aria-label=(title) {
                @if let Some((lower, upper)) = lower_bound.zip(*upper_bound) {
                    rect.bounds x=(x(lower)) y="0" width=((x(upper) - x(lower)).max(1.0)) height=(AXIS_Y) {}
                }
                @for bar in usage {
                    @let height = (bar.share / tallest * (AXIS_Y - 14.0)).ceil();
                    rect.usage x=(x(bar.from)) y=(AXIS_Y - height) width=((x(bar.to) - x(bar.from) - 1.0).max(2.0)) height=(height) {
                        title { (format!("{:.1}% up to {}", bar.share * 100.0, resource.roughly(bar.to))) }
                    }
                }
                @if usage.is_empty() { text x="280" y="70" { "No usage history is available yet" } }
                line.axis x1=(LEFT) x2=(LEFT + WIDTH) y1=(AXIS_Y) y2=(AXIS_Y) {}
                @for tick in (0..=(end / step as f64) as i64).map(|index| index.saturating_mul(step)) {
                    line.axis x1=(x(tick)) x2=(x(tick)) y1=(AXIS_Y) y2=(AXIS_Y + 4.0) {}
                    text x=(x(tick)) y=(AXIS_Y + 18.0) { (resource.roughly(tick)) }
                }
                line.target x1=(x(*target)) x2=(x(*target)) y1="0" y2=(AXIS_Y) {}
                @if let Some(request) = current_request { line.request x1=(x(*request)) x2=(x(*request)) y1="0" y2=(AXIS_Y) {} }
            }
            ul.legend {
                li.usage { "usage" }
                li.request { "request " (current_request.map_or("none".into(), |request| resource.roughly(request))) }
                li.target { "target " (resource.roughly(*target)) }
                @if let Some((lower, upper)) = lower_bound.zip(*upper_bound) {
                    li.bounds { "bounds " (resource.roughly(lower)) " to " (resource.roughly(upper)) }
                }
            }
        }
    }
}

/// The smallest round amount that divides the axis into at most seven steps.
fn tick_step(end: f64, resource: Resource) -> i64 {
    let round = |at: u32| match resource {
        Resource::Cpu => [1, 2, 5][at as usize % 3] * 10_i64.pow(at / 3),
        Resource::Memory => 1 << at,
    };
    let last = if resource == Resource::Cpu { 56 } else { 62 };
    (0..last).map(round).find(|step| end / *step as f64 <= 7.0).unwrap_or(i64::MAX)
}

const LEFT: f64 = 12.0;
const WIDTH: f64 = 526.0;
const AXIS_Y: f64 = 146.0;
