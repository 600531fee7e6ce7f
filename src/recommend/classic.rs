//! The `classic` model: upstream's percentiles, margin and confidence, with its truncations.

use super::{
    estimate::Estimate,
    evidence::{Adjustment, AdjustmentLog},
    history::ContainerHistory,
};
use crate::{
    config::{Fraction, RecommenderSettings},
    model::Resource,
};

/// `None` without samples.
pub fn estimate(
    history: &ContainerHistory,
    resource: Resource,
    settings: &RecommenderSettings,
    adjustments: &mut AdjustmentLog,
) -> Option<Estimate> {
    let resource_settings = settings.of(resource);
    let percentile = |fraction: Fraction| history.histograms[resource].percentile(fraction.get());
    let with_margin = |base: i64| base + scale(base, settings.margin_fraction);
    // History is measured in confidence intervals, at no more than a minute per sample.
    let interval = resource_settings.confidence_interval.duration().as_secs_f64();
    let confidence =
        (history.span().as_secs_f64() / interval).min(history.samples as f64 / (interval / 60.0));
    let narrowing = 1.0 + 0.001 / confidence;

    let base = percentile(resource_settings.target_percentile)?;
    adjustments.note(
        resource,
        Adjustment::Percentile(resource, resource_settings.target_percentile.get()),
        base,
    );
    adjustments.note(resource, Adjustment::Margin(settings.margin_fraction), with_margin(base));
    Some(Estimate {
        lower: scale(
            with_margin(percentile(resource_settings.lower_percentile)?),
            1.0 / (narrowing * narrowing),
        ),
        target: with_margin(base),
        upper: scale(with_margin(percentile(resource_settings.upper_percentile)?), 1.0 + 1.0 / confidence),
    })
}

pub fn scale(amount: i64, factor: f64) -> i64 {
    (amount as f64 * factor).clamp(0.0, 1e14) as i64
}

#[cfg(test)]
mod tests {
    use jiff::{SignedDuration, Timestamp};

    use super::*;
    use crate::config::Settings;

    #[test]
    fn steady_usage_gives_upstreams_integers() {
        let settings = Settings::default().recommender;
        let usage: crate::model::ResourceList =
            serde_json::from_str(r#"{"cpu": "500m", "memory": "1Gi"}"#).unwrap();
        let start = Timestamp::from_second(1_704_100_620).unwrap();
        for (samples, cpu, memory) in [
            (1, [25, 587, 100_000_000_000_000], [262_144_000, 1_238_659_775, 100_000_000_000_000]),
            (2, [98, 587, 845_867], [262_144_000, 1_238_659_775, 1_784_908_735_775]),
            (61, [559, 587, 14_675], [1_181_278_014, 1_238_659_775, 30_966_494_375]),
            (1441, [585, 587, 1174], [1_236_186_166, 1_238_659_775, 2_477_319_550]),
        ] {
            let mut history = ContainerHistory::default();
            for minute in 0..samples {
                history.observe(
                    &"pod".into(),
                    start + SignedDuration::from_mins(minute),
                    usage.amounts(),
                    &settings,
                );
            }
            for (resource, [lower, target, upper]) in [(Resource::Cpu, cpu), (Resource::Memory, memory)] {
                assert_eq!(
                    history.estimates(&settings, &Default::default(), 0, &mut AdjustmentLog::default())
                        [resource],
                    Some(Estimate { lower, target, upper })
                );
            }
        }
    }
}
