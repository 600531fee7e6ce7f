use super::*;
use crate::{
    api::Model,
    cluster::Record,
    model::{PerResource, joined},
};

impl Rig {
    fn adaptive() -> Self {
        let mut rig = Self::new();
        rig.world.add(vpa("web").annotated(Model::ANNOTATION, "adaptive"));
        rig
    }

    /// One sample every ten minutes, with the status published after each. Returns the targets.
    fn run_hours(&mut self, hours: u32, usage: impl Fn(u32) -> (u32, u32)) -> Vec<PerResource<i64>> {
        let step = |at| {
            let (millicores, mebibytes) = usage(at);
            self.world.advance("10m");
            self.sample_at(self.world.now, &format!("{millicores}m"), &format!("{mebibytes}Mi"));
            let published = Vpa { status: self.status(), ..Vpa::clone(&self.world.vpa("web")) };
            let target = published.status.container("app").unwrap().target.amounts();
            self.world.cluster.apply(Kind::Vpa, Record::Vpa(published));
            PerResource { cpu: target.cpu.unwrap(), memory: target.memory.unwrap() >> 20 }
        };
        (0..hours * 6).map(step).collect()
    }
}

#[test]
fn classic_is_used_for_the_first_day_and_then_steady_usage_gets_a_narrow_margin() {
    let targets = Rig::adaptive().run_hours(23, |_| (500, 1000));
    assert_eq!(targets[21 * 6], PerResource { cpu: 587, memory: 1181 });
    assert_eq!(targets[23 * 6 - 1], PerResource { cpu: 522, memory: 1065 });
    assert_eq!(Rig::new().run_hours(23, |_| (500, 1000))[23 * 6 - 1].cpu, 587, "the model is chosen per VPA");
}

#[test]
fn noise_moves_no_target_and_a_real_change_does_within_the_hour() {
    let (mut rig, noisy) = (Rig::adaptive(), |at| (450 + at * 37 % 100, 990 + at * 7 % 10));
    rig.run_hours(24, noisy);
    let mut targets = rig.run_hours(72, noisy);
    targets.dedup();
    assert_eq!(targets.len(), 1, "{targets:?}");
    let after = rig.run_hours(2, |_| (1500, 1200));
    assert!(after[0].memory > 1200 && after[11].cpu > 1500, "{after:?}");
}

#[test]
fn a_weekly_memory_peak_is_remembered_for_the_week_and_no_longer() {
    let mut rig = Rig::adaptive();
    let targets = rig.run_hours(9 * 24, |at| (500, if at == 0 { 4000 } else { 1000 }));
    assert!(targets[7 * 144].memory > 4000 && targets[9 * 144 - 1].memory < 1100);
}

#[test]
fn a_memory_limit_keeps_its_margin_whatever_its_ratio_to_the_request() {
    for (limit, request) in [("50Mi", 1200), ("52Mi", 1154), ("100Mi", 1065)] {
        let mut rig = Rig::adaptive();
        rig.world.deployment_of("web", 1, &pod("web").requests("100m", "50Mi").limits("1", limit));
        let target = rig.run_hours(23, |_| (500, 1000)).pop().unwrap().memory;
        assert!((request - 1..=request).contains(&target), "{limit}: {target}");
    }
}

#[test]
fn the_profile_survives_a_restart_in_a_checkpoint_that_upstream_can_read() {
    let (mut rig, mut classic, usage) =
        (Rig::adaptive(), Rig::new(), |at| (400 + at % 7 * 50, 1000 + at % 50));
    rig.run_hours(30, usage);
    classic.run_hours(30, usage);
    assert_eq!(rig.checkpoint().status, classic.checkpoint().status);
    let before = rig.status().recommendation;
    rig.restart();
    assert_eq!(rig.status().recommendation, before);

    let damaged = rig.checkpoint().profile.map(|json| json.replace("\"peak\":", "\"peak\":-"));
    let damaged = Checkpoint { profile: damaged, ..rig.checkpoint() };
    rig.histories = Histories::default();
    rig.restore(&damaged).unwrap();
    assert_eq!(rig.range(Resource::Cpu), classic.range(Resource::Cpu));
}

#[test]
fn two_samples_a_day_apart_are_not_a_day_of_history() {
    let mut rig = Rig::adaptive();
    rig.run(1, "500m", "1000Mi");
    rig.world.advance("23h");
    rig.run(1, "500m", "1000Mi");
    assert_eq!(rig.range(Resource::Cpu)[1], "587m");
}

#[test]
fn after_a_switch_classic_is_used_for_memory_until_a_whole_week_is_known() {
    let mut rig = Rig::new();
    rig.run_hours(48, |_| (500, 4000));
    rig.world.add(vpa("web").annotated(Model::ANNOTATION, "adaptive"));
    let targets = rig.run_hours(7 * 24 + 1, |_| (500, 500));
    assert!(targets[23 * 6].cpu == 522 && targets[23 * 6].memory > 4000, "{:?}", targets[23 * 6]);
    assert_eq!(targets.last().unwrap().memory, 523);
}

#[test]
fn a_profile_that_upstream_left_out_of_date_is_dropped() {
    let (mut rig, mut upstream) = (Rig::adaptive(), Rig::new());
    rig.run_hours(30, |_| (500, 500));
    upstream.run_hours(60, |at| (500, if at < 180 { 500 } else { 4000 }));
    let carried = Checkpoint { profile: rig.checkpoint().profile, ..upstream.checkpoint() };
    (rig.histories, rig.world.now) = (Histories::default(), upstream.world.now);
    rig.restore(&carried).unwrap();
    assert!(rig.run_hours(1, |_| (500, 500))[5].memory > 4000);
}

#[test]
fn earlier_usage_does_not_close_a_gap_that_only_the_histograms_cover() {
    let profile = |hours: std::ops::Range<i64>| {
        let mut profile = super::super::adaptive::Profile::starting(hours.start * 3600);
        hours.for_each(|hour| profile.add(Resource::Memory, 1, 1.0, hour * 3600));
        profile
    };
    for (histograms_began, is_ready) in [(192, true), (120, false)] {
        let mut live = profile(192..220);
        live.merge(&profile(0..120), histograms_began * 3600);
        assert_eq!(live.is_ready(Resource::Memory, 0), is_ready);
    }
}

#[test]
fn the_steps_of_an_explanation_end_at_the_published_target() {
    for (mut rig, expected) in [
        (Rig::new(), ["Percentile Margin MaxAllowed", "Percentile Margin PodMinimum"]),
        (Rig::adaptive(), ["Cheapest MaxAllowed", "Peak Spread Margin PodMinimum"]),
    ] {
        let mut capped = Vpa::clone(&rig.world.vpa("web"));
        capped.container_policies =
            serde_json::from_value(json!([{"containerName": "*", "maxAllowed": {"cpu": "300m"}}])).unwrap();
        rig.world.cluster.apply(Kind::Vpa, Record::Vpa(capped));
        rig.run_hours(23, |at| (500, 50 + at % 2 * 50));
        let World { cluster, settings, now } = &rig.world;
        let steps = rig.histories.evidence(cluster, settings, &rig.world.vpa("web"), *now).remove(0).steps;
        let labels =
            Resource::ALL.map(|resource| joined(steps[resource].iter().map(|(step, _)| step.label()), " "));
        assert_eq!(labels, expected);
        assert_eq!(Resource::ALL.map(|resource| steps[resource].last().unwrap().1), [300, 250 << 20]);
    }
}
