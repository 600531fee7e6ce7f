//! Compares the `classic` model with the results of the Vertical Pod Autoscaler 1.2.2 for the synthetic series in
//! `tests/vectors/`.

use jiff::Timestamp;
use serde::Deserialize;

use super::{estimate::Estimate, history::ContainerHistory};
use crate::{
    api::{Checkpoint, CheckpointStatus, HistoryId},
    cluster::MemorySize,
    config::Settings,
    model::{Key, Kill, Resource, ResourceList},
};

#[derive(Deserialize)]
struct Series {
    name: String,
    /// Runs of equal samples. Each run is `[count, first time, seconds apart, millicores, bytes]`.
    samples: Vec<[i64; 5]>,
    /// Each OOM kill is `(number of samples before it, time, memory request)`.
    #[serde(default)]
    kills: Vec<(usize, i64, i64)>,
    /// Whether a memory window opens with a sample of 0. Upstream ignores the rest of such a window.
    #[serde(default)]
    frozen: bool,
    points: Vec<Point>,
}

/// Amounts are lower bound, target and upper bound, for CPU and then for memory.
#[derive(Deserialize)]
struct Point {
    after: usize,
    live: [[i64; 3]; 2],
    checkpoint: CheckpointStatus,
    restored: [[i64; 3]; 2],
}

#[test]
fn classic_gives_upstreams_integers_live_and_from_its_checkpoints() {
    let series: Vec<Series> = serde_json::from_str(include_str!("../../tests/vectors/classic.json")).unwrap();
    let settings = Settings::default().recommender;
    let id = HistoryId { vpa: Key::new("shop", "web"), container: "app".into() };
    let amounts = |history: &ContainerHistory| {
        Resource::ALL.map(|resource| {
            history.estimates(&settings, &Default::default(), 0, &mut Default::default())[resource]
                .map(|Estimate { lower, target, upper }| [lower, target, upper])
        })
    };
    assert!(!series.is_empty());
    for Series { name, samples, kills, frozen, points } in series {
        let mut samples = samples.iter().flat_map(|&[count, first, step, cpu, memory]| {
            (0..count).map(move |at| (first + at * step, [cpu, memory]))
        });
        let (mut history, mut fed, mut now) = (ContainerHistory::default(), 0, Timestamp::MIN);
        for Point { after, live, checkpoint, restored } in points {
            for (time, measured) in samples.by_ref().take(after - fed) {
                let mut usage = ResourceList::default();
                Resource::ALL
                    .into_iter()
                    .zip(measured)
                    .for_each(|(resource, amount)| usage.set(resource, resource.quantity(amount)));
                now = Timestamp::from_second(time).unwrap();
                history.observe(&"pod".into(), now, usage.amounts(), &settings);
                fed += 1;
                for (_, time, request) in kills.iter().filter(|(after, ..)| *after == fed) {
                    let kill = Kill {
                        started: None,
                        container: "app".into(),
                        at: Timestamp::from_second(*time).unwrap(),
                        usage_at_eviction: None,
                    };
                    let size = MemorySize { request: Some(*request), limit: None };
                    history.observe_kill(&"pod".into(), &kill, size, size, &settings);
                }
            }
            let [cpu, memory] = amounts(&history).map(Option::unwrap);
            assert_eq!(cpu, live[0], "{name} after {after}");
            if frozen && after > 1 {
                assert!(memory > live[1], "{name} after {after}: the ignored samples count here");
            } else {
                assert_eq!(memory, live[1], "{name} after {after}");
            }

            // The memory histogram differs on purpose: ours includes the open window.
            let ours = history.to_checkpoint(id.clone(), now).status;
            let mut comparable =
                CheckpointStatus { memory_histogram: checkpoint.memory_histogram.clone(), ..ours };
            let total = std::mem::replace(
                &mut comparable.cpu_histogram.total_weight,
                checkpoint.cpu_histogram.total_weight,
            );
            assert!(
                (total / checkpoint.cpu_histogram.total_weight - 1.0).abs() < 1e-9,
                "{name} after {after}"
            );
            assert_eq!(comparable, checkpoint, "{name} after {after}");

            // Without memory samples, upstream recommends the minimum and plimsoll recommends nothing.
            let has_memory = !checkpoint.memory_histogram.bucket_weights.is_empty();
            let theirs = Checkpoint {
                history_id: id.clone(),
                status: checkpoint,
                open_windows: None,
                profile: None,
                demand: None,
            };
            let loaded = ContainerHistory::from_checkpoint(&theirs, &settings, now).unwrap();
            assert_eq!(
                amounts(&loaded),
                [Some(restored[0]), has_memory.then_some(restored[1])],
                "{name} after {after}"
            );
        }
    }
}
