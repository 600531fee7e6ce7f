//! Picks the few series that plimsoll needs out of a page in Prometheus's text format, as the page arrives. Nearly all
//! lines are skipped by their name alone, which a general parser would not do.

use jiff::Timestamp;

use crate::model::{CgroupReading, CgroupReadings, Series, SeriesLabels, SignalsFailure};

pub struct Page {
    readings: CgroupReadings,
    /// The start of a line whose end has not arrived yet.
    partial: Vec<u8>,
    bytes: usize,
    /// The time of the values that have no timestamp.
    now: Timestamp,
}

impl Page {
    pub fn new(now: Timestamp) -> Self {
        Self { readings: CgroupReadings::default(), partial: Vec::new(), bytes: 0, now }
    }

    pub fn read(&mut self, chunk: &[u8]) -> Result<(), SignalsFailure> {
        self.bytes += chunk.len();
        if self.bytes > MAX_PAGE_BYTES || self.partial.len() > MAX_LINE_BYTES {
            return Err(SignalsFailure::Unreachable("its answer, or a line of it, is too long".into()));
        }
        let mut start = 0;
        for end in memchr::memchr_iter(b'\n', chunk) {
            let mut partial = std::mem::take(&mut self.partial);
            if partial.is_empty() {
                self.read_line(&chunk[start..end]);
            } else {
                partial.extend_from_slice(&chunk[start..end]);
                self.read_line(&partial);
            }
            start = end + 1;
        }
        self.partial.extend_from_slice(&chunk[start..]);
        Ok(())
    }

    /// A last line without an end may have been cut short, and is left out.
    pub fn finish(self) -> Result<Vec<CgroupReading>, SignalsFailure> {
        self.readings.finish()
    }

    /// A line reads `name{label="value",…} value milliseconds`. Returns `None` for a line that is skipped.
    fn read_line(&mut self, line: &[u8]) -> Option<()> {
        let (name, rest) = line.split_at(memchr::memchr(b'{', line)?);
        let series = Series::named(name)?;
        let (mut rest, mut labels) = (str::from_utf8(&rest[1..]).ok()?, SeriesLabels::default());
        while !rest.starts_with('}') {
            let (key, quoted) = rest.split_once('=')?;
            let (value, after) = split_quoted(quoted)?;
            match key {
                "namespace" => labels.namespace = value,
                "pod" => labels.pod = value,
                "container" if value.is_empty() => return None,
                "container" => labels.container = value,
                "id" => labels.id = value,
                "cpu" => labels.cpu = value,
                "failure_type" => labels.failure_type = value,
                "scope" => labels.scope = value,
                _ => {}
            }
            rest = after.strip_prefix(',').unwrap_or(after);
        }
        let mut numbers = rest[1..].split_ascii_whitespace();
        let value = numbers.next()?.parse().ok()?;
        let at = numbers.next().and_then(|time| Timestamp::from_millisecond(time.parse().ok()?).ok());
        self.readings.add(series, &labels, value, at.unwrap_or(self.now));
        Some(())
    }
}

/// Splits off a quoted value, with its escapes left in. No name of a Kubernetes object has any.
fn split_quoted(text: &str) -> Option<(&str, &str)> {
    let text = text.strip_prefix('"')?;
    let is_escaped =
        |at: &usize| text.as_bytes()[..*at].iter().rev().take_while(|byte| **byte == b'\\').count() % 2 == 1;
    let end = memchr::memchr_iter(b'"', text.as_bytes()).find(|at| !is_escaped(at))?;
    Some((&text[..end], &text[end + 1..]))
}

/// A node with 250 pods answers with about 20 MiB.
const MAX_PAGE_BYTES: usize = 128 << 20;
const MAX_LINE_BYTES: usize = 64 << 10;

#[cfg(test)]
mod tests {
    use super::*;

    const PAGE: &str = r#"# HELP container_memory_max_usage_bytes Maximum memory usage {recorded} in bytes
container_memory_max_usage_bytes{container="",id="/kubepods/pod1",namespace="shop",pod="web"} 9e+09 1767258000000
container_memory_max_usage_bytes{container="app",id="/kubepods/pod1/a",image="a\",pod=\"b\\",namespace="shop",pod="web"} 4.194304e+08 1767258000000
container_memory_max_usage_bytes{container="v2",id="/kubepods/pod1/b",namespace="shop",pod="web",} 0
container_memory_failures_total{container="app",failure_type="pgfault",id="/kubepods/pod1/a",namespace="shop",pod="web",scope="container"} 7
container_memory_failures_total{container="app",failure_type="pgmajfault",id="/kubepods/pod1/a",namespace="shop",pod="web",scope="container"} 1
container_cpu_cfs_periods_total{container="app",id="/kubepods/pod1/a",namespace="shop",pod="web"} NaN
container_oom_events_total{container="app
container_memory_rss{container="app",id="/kubepods/pod1/a",namespace="shop",pod="web"} 12"#;

    #[test]
    fn the_readings_are_the_same_however_the_page_is_cut_and_a_missing_series_is_unknown() {
        for length in [1, 7, 100, PAGE.len()] {
            let mut page = Page::new(Timestamp::UNIX_EPOCH);
            PAGE.as_bytes().chunks(length).for_each(|chunk| page.read(chunk).unwrap());
            let [app, v2] = &page.finish().unwrap()[..] else { panic!() };
            assert_eq!(
                (app.pod.to_string(), app.at.to_string()),
                ("shop/web".into(), "2026-01-01T09:00:00Z".into())
            );
            let known = Series::NAMES.map(|(series, _)| Some(series).zip(app.values.get(series)));
            assert_eq!(
                Vec::from_iter(known.into_iter().flatten()),
                [(Series::Peak, 419430400.0), (Series::PageFaults, 7.0)]
            );
            assert_eq!(v2.values.get(Series::Peak), None);
        }
    }

    #[test]
    fn an_endless_line_and_a_page_without_containers_fail() {
        let mut page = Page::new(Timestamp::UNIX_EPOCH);
        assert!((0..100).any(|_| page.read(&[b'x'; 1024]).is_err()));
        assert_eq!(page.finish().unwrap_err(), SignalsFailure::NoSeries);
    }
}
