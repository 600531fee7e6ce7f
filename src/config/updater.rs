//! The updater's settings, and its maintenance windows.

use std::num::NonZeroU32;

use jiff::{Timestamp, ToSpan, civil, tz};
use serde::Deserialize;

use super::{Fraction, Interval, Period, ValueError};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct UpdaterSettings {
    pub interval: Interval,
    pub paused: bool,
    pub canary_period: Period,
    pub max_canaries: u32,
    pub watch_after_canary: Period,
    pub retry_shrink_after: Period,
    pub min_replicas: u32,
    pub surge: SurgeSettings,
    pub eviction_tolerance: Fraction,
    pub min_pod_age: Period,
    pub change_threshold: f64,
    pub quick_oom: Period,
    pub evict_job_pods: bool,
    pub max_disruptions: u32,
    pub rate_limit: RateLimit,
    pub resize_timeouts: ResizeTimeouts,
    windows: Vec<Window>,
    time_zone: TimeZone,
    pub windows_cover_resizes: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct RateLimit {
    pub per_second: f64,
    pub burst: NonZeroU32,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ResizeTimeouts {
    pub deferred: Period,
    pub in_progress: Period,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct SurgeSettings {
    pub enabled: bool,
    pub min_ready_time: Period,
}

/// A maintenance window that opens on each of `days`. If `to` is not after `from`, it closes on the next day.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
struct Window {
    days: Option<Vec<Day>>,
    from: Time,
    to: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
enum Day {
    Mon,
    Tue,
    Wed,
    Thu,
    Fri,
    Sat,
    Sun,
}

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Deserialize)]
#[serde(try_from = "serde_json::Value")]
struct Time(civil::Time);

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
struct TimeZone(tz::TimeZone);

impl UpdaterSettings {
    pub fn uses_canaries(&self) -> bool {
        !self.canary_period.0.is_zero()
    }

    /// When the next maintenance window opens. `None` if a window is open now, or if no windows are configured.
    pub fn closed_until(&self, now: Timestamp) -> Option<jiff::Zoned> {
        let zone = &self.time_zone.0;
        let today = zone.to_datetime(now).date();
        let dates = (-1..=7).filter_map(|days| today.checked_add(days.days()).ok());
        let openings = dates
            .flat_map(|date| self.windows.iter().filter_map(move |window| window.opening_on(date, zone)));
        let (opens, _) = openings.filter(|(_, closes)| now < *closes).min()?;
        (now < opens).then(|| opens.to_zoned(zone.clone()))
    }

    pub(super) fn contradictions(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        let rules = [
            (self.min_replicas >= 1, "minReplicas", "must be at least 1"),
            (self.change_threshold >= 0.0, "changeThreshold", "must not be negative"),
            (
                self.windows.iter().all(|window| window.days.as_ref().is_none_or(|days| !days.is_empty())),
                "windows",
                "days must not be empty; leave it out to mean every day",
            ),
        ];
        rules.into_iter().filter(|(holds, ..)| !holds).map(|(_, key, rule)| (key, rule))
    }
}

impl Window {
    /// When the window opens and closes, if it opens on `date`.
    fn opening_on(&self, date: civil::Date, zone: &tz::TimeZone) -> Option<(Timestamp, Timestamp)> {
        let is_listed =
            |days: &Vec<Day>| days.iter().any(|day| *day as i8 == date.weekday().to_monday_zero_offset());
        let last = if self.to > self.from { date } else { date.tomorrow().ok()? };
        let at = |date: civil::Date, Time(time)| zone.to_timestamp(date.to_datetime(time)).ok();
        at(date, self.from).zip(at(last, self.to)).filter(|_| self.days.as_ref().is_none_or(is_listed))
    }
}

impl TryFrom<serde_json::Value> for Time {
    type Error = ValueError;

    fn try_from(written: serde_json::Value) -> Result<Self, ValueError> {
        let text = written.as_str().map(|text| if text == "24:00" { "00:00" } else { text });
        let time = text.and_then(|text| civil::Time::strptime("%H:%M", text).ok());
        time.map(Self).ok_or(ValueError::NotATimeOfDay(written))
    }
}

impl TryFrom<String> for TimeZone {
    type Error = ValueError;

    fn try_from(name: String) -> Result<Self, ValueError> {
        let zone = tz::TimeZone::get(&name).ok().filter(|zone| !zone.is_unknown());
        zone.map(Self).ok_or(ValueError::NotATimeZone(name))
    }
}

#[cfg(test)]
mod tests {
    use crate::config::Settings;

    #[test]
    fn a_window_follows_its_zone_past_midnight_and_through_summer_time() {
        let text = "updater: {timeZone: Europe/Berlin, windows: [{days: [Sat], from: '22:00', to: '04:00'}]}";
        let updater = Settings::parse(text).unwrap().updater;
        let opens =
            |now: &str| updater.closed_until(now.parse().unwrap()).map(|time| time.timestamp().to_string());
        assert_eq!(opens("2026-03-28T20:59:59Z").as_deref(), Some("2026-03-28T21:00:00Z"));
        assert_eq!([opens("2026-03-28T21:00:00Z"), opens("2026-03-29T01:59:59Z")], [None, None]);
        assert_eq!(opens("2026-03-29T02:00:00Z").as_deref(), Some("2026-04-04T20:00:00Z"));
    }

    #[test]
    fn an_invalid_window_gives_an_error_that_names_the_problem() {
        for (text, expected) in [
            ("timeZone: Mars/Olympus", "updater.timeZone"),
            ("windows: [{from: 22, to: '04:00'}]", "not a time of day"),
            ("windows: [{from: '22:00', to: '25:00'}]", "not a time of day"),
            ("windows: [{days: [Sonntag], from: '22:00', to: '04:00'}]", "Sun"),
            ("windows: [{days: [], from: '22:00', to: '04:00'}]", "must not be empty"),
        ] {
            let error = Settings::parse(&format!("updater: {{{text}}}")).unwrap_err().to_string();
            assert!(error.contains(expected), "{text}: {error}");
        }
    }
}
