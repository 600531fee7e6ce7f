use super::*;
use crate::model::PastSeries;

impl Rig {
    fn with_prometheus() -> Self {
        let mut rig = Self::new();
        rig.world.configure("recommender: {prometheus: {url: 'http://prometheus', step: 1h}}");
        rig
    }

    /// The due backfills, each filled with hourly points of `web-0` at 2 cores and 2Gi.
    fn filled_backfills(&self) -> Vec<Backfill> {
        let World { cluster, settings, now } = &self.world;
        let mut backfills = self.histories.backfills(cluster, settings, &self.world.vpa("web"), *now);
        for backfill in &mut backfills {
            let times =
                backfill.periods.iter().flat_map(|period| (period.start + 3600..period.end).step_by(3600));
            let times: Vec<_> = times.map(|time| Timestamp::from_second(time).unwrap()).collect();
            for (resource, amount) in [(Resource::Cpu, 2000), (Resource::Memory, 2 << 30)] {
                let points = times.iter().map(|time| (*time, amount)).collect();
                backfill.add(resource, &PastSeries { pod: "web-0".into(), points });
            }
        }
        backfills
    }

    fn finish(&mut self, backfills: Vec<Backfill>) {
        for backfill in backfills {
            self.histories.finish_backfill(&Key::new("shop", "web"), backfill, self.world.now);
        }
    }

    fn minutes(&self) -> u64 {
        self.checkpoint().status.total_samples_count
    }
}

#[test]
fn an_hourly_point_weighs_an_hour_of_live_samples() {
    let mut rig = Rig::with_prometheus();
    rig.run(1, "4", "300Mi");
    assert!(rig.status().holds(Condition::FETCHING_HISTORY));
    rig.finish(rig.filled_backfills());
    rig.run(59, "4", "300Mi");
    assert!(
        !rig.status().holds(Condition::FETCHING_HISTORY) && !rig.status().holds(Condition::LOW_CONFIDENCE)
    );
    assert_eq!(rig.minutes(), 8 * 1440);
    assert_eq!([Resource::Cpu, Resource::Memory].map(|it| rig.range(it)[1].clone()), ["2406m", "2539377048"]);
}

#[test]
fn an_outage_is_filled_once_however_often_the_daemon_restarts() {
    let mut rig = Rig::with_prometheus();
    rig.run(1, "2", "2Gi");
    rig.finish(rig.filled_backfills());
    let before = rig.minutes();
    rig.world.advance("10h");
    for _ in 0..2 {
        rig.restart();
        rig.run(1, "2", "2Gi");
    }
    for _ in 0..2 {
        rig.finish(rig.filled_backfills());
        rig.restart();
        assert_eq!(rig.minutes(), before + 540 + 2);
    }
}

#[test]
fn a_backfill_is_dropped_if_a_checkpoint_arrives_while_it_runs() {
    let mut rig = Rig::with_prometheus();
    rig.run(600, "2", "2Gi");
    let checkpoint = rig.checkpoint();
    rig.histories = Histories::default();
    let overtaken = rig.filled_backfills();
    rig.restore(&checkpoint).unwrap();
    rig.finish(overtaken);
    assert!(rig.minutes() == 600 && rig.status().holds(Condition::FETCHING_HISTORY));
}
