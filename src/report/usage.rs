//! What a workload's containers use, to show beside their sizes.

use foldhash::HashMap;
use serde::Serialize;

use super::{Forecast, Size};
use crate::{
    api::Vpa,
    model::{Key, PodUsage, Quantity},
    recommend::{Bar, Histories},
};

#[derive(Clone, Copy)]
pub struct Usage<'a> {
    pub samples: &'a [PodUsage],
    pub histories: &'a Histories,
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct Used {
    /// The latest sample of the pod that uses the most.
    pub now: Option<Quantity>,
    /// The 95th percentile of the history: of its CPU samples, or of its daily memory peaks.
    pub p95: Option<Quantity>,
}

impl<'a> Usage<'a> {
    /// Returns a function that fills in the usage of a VPA's sizes.
    pub(super) fn filler(
        self,
        Forecast { cluster, settings, now, .. }: &'a Forecast,
    ) -> impl Fn(&Vpa, &mut [Size]) {
        let fresh = self.samples.iter().filter(|sample| !sample.is_stale(*now));
        let samples: HashMap<&Key, _> = fresh.map(|sample| (&sample.pod, sample)).collect();
        move |vpa, sizes| {
            let evidence = self.histories.evidence(cluster, settings, vpa, *now);
            for Size { container, resource, usage, .. } in sizes {
                let containers = cluster
                    .pods_under(vpa)
                    .filter_map(|pod| samples.get(&pod.key))
                    .flat_map(|it| &it.containers);
                let latest =
                    containers.filter(|it| it.name == *container).filter_map(|it| it.usage[*resource]).max();
                let has_history = |first, last| {
                    settings.recommender.min_history.0 <= jiff::Timestamp::duration_since(last, first)
                };
                let history = evidence.iter().find(|it| {
                    it.container == *container
                        && it.sampled.is_some_and(|(first, last)| has_history(first, last))
                });
                let p95 = history.and_then(|it| percentile(&it.usage[*resource], 0.95));
                let [now, p95] = [latest, p95].map(|amount| amount.map(|it| resource.quantity(it)));
                *usage = Used { now, p95 };
            }
        }
    }
}

fn percentile(bars: &[Bar], fraction: f64) -> Option<i64> {
    let mut sum = 0.0;
    let mut passed = bars.iter().skip_while(|bar| {
        sum += bar.share;
        sum < fraction
    });
    passed.next().map(|bar| bar.to)
}
