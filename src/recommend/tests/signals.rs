//! From the kubelets' readings to limit evidence.

use super::*;
use crate::{
    api::LimitEvidence,
    cluster::fixture::node,
    model::{CgroupReading, Resize, Series, SignalsFailure, Values},
};

const MIB: f64 = 1048576.0;

fn guaranteed(cpu: &str, memory: &str) -> Draft {
    pod("web-0").requests(cpu, memory).limits(cpu, memory).owned_by("ReplicaSet", "web-1").running_on("a")
}

impl Rig {
    fn with(member: Draft) -> Self {
        let mut rig = Self::new();
        rig.world.add(node("a", "8", "32Gi")).add(member);
        rig
    }

    /// Reads the node 20 s later.
    fn read(&mut self, series: &[(Series, f64)]) {
        let (mut values, at) = (Values::UNKNOWN, self.world.advance("20s").now);
        series.iter().for_each(|(series, value)| values.set(*series, *value));
        let reading = CgroupReading {
            pod: Key::new("shop", "web-0"),
            container: "app".into(),
            cgroup: "/kubepods/poduid-web-0/1".into(),
            at,
            values,
        };
        let World { cluster, settings, .. } = &mut self.world;
        let observations = cluster.apply_readings(&"a".into(), Ok(vec![reading]), at);
        self.histories.observe_signals(cluster, settings, &observations, at);
        self.histories.observe_kills(cluster, settings, 0, at);
    }

    /// Readings between which the container uses so many millicores, and is throttled in this share of its periods.
    fn throttle(&mut self, readings: u32, millicores: f64, share: f64) {
        for _ in 0..readings {
            let seconds = self.world.now.duration_since(World::default().now).as_secs_f64() + 20.0;
            let periods = 10.0 * seconds;
            self.read(&[
                (Series::CpuSeconds, seconds * millicores / 1000.0),
                (Series::Periods, periods),
                (Series::ThrottledPeriods, periods * share),
            ]);
        }
    }

    fn least_cpu(&mut self) -> Option<i64> {
        self.app_evidence().throttling.map(|throttling| throttling.least_limit)
    }

    fn was_killed(&mut self) -> bool {
        self.app_evidence().oom_kill.is_some()
    }
}

#[test]
fn a_starved_container_gets_three_times_its_limit_after_a_minute_but_bursts_only_hold_the_limit() {
    for (used, share, expected) in [(50.0, 1.0, Some(150)), (10.0, 0.5, Some(50)), (50.0, 0.05, None)] {
        let mut rig = Rig::with(guaranteed("50m", "100Mi"));
        rig.run(1, "50m", "50Mi");
        rig.throttle(3, used, share);
        assert!(rig.least_cpu() <= Some(50));
        rig.throttle(1, used, share);
        assert_eq!(rig.least_cpu(), expected);
        assert_eq!(rig.range(Resource::Cpu)[1] == "150m", expected == Some(150));
    }
}

#[test]
fn throttling_while_a_pod_starts_or_under_its_earlier_limit_raises_nothing() {
    let mut rig = Rig::with(guaranteed("50m", "100Mi").with("status.conditions.0.status", "False"));
    rig.throttle(10, 50.0, 1.0);
    let resized = rig.world.now + SignedDuration::from_secs(45);
    rig.world.add(guaranteed("150m", "100Mi").annotated(Resize::ANNOTATION, &resized.to_string()));
    rig.throttle(3, 150.0, 1.0);
    assert_eq!(rig.least_cpu(), None);
}

#[test]
fn a_killed_child_counts_as_a_kill_and_page_cache_does_not() {
    let at_limit = |cache: f64, faults: f64| {
        [
            (Series::Peak, 400.0 * MIB),
            (Series::Cache, cache * MIB),
            (Series::Anonymous, 10.0 * MIB),
            (Series::PageFaults, faults),
        ]
    };
    let cases = [
        ([[(Series::OomEvents, 0.0); 4], [(Series::OomEvents, 1.0); 4]], true),
        ([at_limit(1.0, 1e5), at_limit(1.0, 2e5)], true),
        ([at_limit(1.0, 1e5), at_limit(1.0, 1.01e5)], false),
        ([at_limit(380.0, 1e5), at_limit(1.0, 2e5)], false),
        ([[(Series::Peak, 400.0 * MIB); 4]; 2], false),
    ];
    for (at, (readings, is_kill)) in cases.into_iter().enumerate() {
        let mut rig = Rig::with(guaranteed("1", "400Mi"));
        readings.iter().for_each(|reading| rig.read(reading));
        assert_eq!(rig.was_killed(), is_kill, "case {at}");
    }
}

#[test]
fn a_guaranteed_container_may_shrink_to_its_peak_only_with_signals_and_enough_history() {
    let mut rig = Rig::with(guaranteed("2", "1000Mi"));
    rig.world.configure("sizing: {lowerLimitsAfter: 1h}");
    let lowest = |rig: &mut Rig| Resource::ALL.map(|resource| rig.limit_evidence().lowest("app", resource));
    rig.read(&[(Series::Peak, 400.0 * MIB), (Series::Cache, 0.0)]);
    rig.run(30, "10m", "20Mi");
    assert_eq!((lowest(&mut rig), rig.least_limit()), ([None, None], None));
    rig.run(31, "10m", "20Mi");
    assert_eq!(
        (lowest(&mut rig)[0], rig.least_limit()),
        (None, Some(460)),
        "a missing series proves nothing"
    );
    rig.throttle(1, 10.0, 0.0);
    assert_eq!(lowest(&mut rig)[0], Some(500));

    // Page cache that comes later does not hide the peak that is known.
    rig.read(&[(Series::Peak, 1000.0 * MIB), (Series::Cache, 900.0 * MIB)]);
    assert_eq!(rig.least_limit(), Some(460));

    // A new leader keeps the proof until it has had a day to read the signals.
    let published = rig.limit_evidence();
    rig.world.add(vpa("web").annotated(LimitEvidence::ANNOTATION, &published.to_json().unwrap()));
    rig.histories.0.values_mut().for_each(|history| history.limit_evidence = Default::default());
    assert_eq!(rig.limit_evidence(), published);
    rig.run(24 * 60, "10m", "20Mi");
    assert_eq!(lowest(&mut rig), [None, None]);
}

#[test]
fn a_peak_that_may_be_page_cache_keeps_a_limit_but_raises_neither_limit_nor_target() {
    let mut rig = Rig::with(guaranteed("1", "1000Mi").annotated(
        Originals::ANNOTATION,
        r#"{"app": {"requests": {"memory": "500Mi"}, "limits": {"memory": "500Mi"}}}"#,
    ));
    rig.world.configure("sizing: {lowerLimitsAfter: 0s}");
    rig.read(&[
        (Series::Peak, 1000.0 * MIB),
        (Series::Cache, 900.0 * MIB),
        (Series::ActiveCache, 880.0 * MIB),
        (Series::Anonymous, 100.0 * MIB),
    ]);
    assert_eq!(rig.least_limit(), Some(500));
    rig.run(5, "10m", "980Mi");
    assert!(rig.status().container("app").unwrap().target.amount(Resource::Memory) < Some(620 << 20));
}

#[test]
fn the_condition_names_a_node_and_the_remedy_and_only_for_containers_with_limits() {
    let mut rig = Rig::with(guaranteed("1", "1Gi"));
    let condition = |rig: &Rig| {
        rig.status()
            .condition(Condition::SIGNALS_UNAVAILABLE)
            .map(|it| (it.reason.clone(), it.message.clone()))
    };
    assert_eq!(condition(&rig), None);
    rig.world.cluster.apply_readings(&"a".into(), Err(SignalsFailure::Forbidden), rig.world.now);
    assert!(
        condition(&rig).is_some_and(|(reason, message)| reason == "KubeletForbidden"
            && message.contains("Node a: its kubelet refuses"))
    );
    rig.read(&[]);
    assert_eq!(condition(&rig), None);
    rig.world.configure("recommender: {kubelet: {enabled: false}}");
    assert_eq!(condition(&rig).unwrap().0, "SignalsDisabled");
    rig.world.deployment("web", 1, "100m", "50Mi");
    assert_eq!(condition(&rig), None);
}

#[test]
fn a_large_cluster_is_read_in_turns_and_a_node_without_limited_pods_never() {
    let mut world = World::default();
    world.deployment("web", 0, "1", "1Gi").add(vpa("web")).add(node("idle", "8", "32Gi"));
    for name in (0..600).map(|at| format!("node-{at}")) {
        world.add(node(&name, "8", "32Gi")).add(guaranteed("1", "1Gi").named(&name).running_on(&name));
    }
    let mut read = BTreeSet::new();
    for _ in 0..75 {
        let World { cluster, settings, now } = world.advance("20s");
        let nodes = nodes_to_read(cluster, settings, *now);
        assert_eq!(nodes.len(), 8);
        nodes.iter().for_each(|node| drop(cluster.apply_readings(&node.name, Ok(Vec::new()), *now)));
        read.extend(nodes.iter().map(|node| node.name.clone()));
    }
    assert!(read.len() == 600 && !read.contains("idle"));
}

#[test]
fn a_raise_that_only_the_replica_sets_show_is_published_for_eight_days() {
    let mut rig = Rig::new();
    let template = pod("").requests("2", "50Mi").0["spec"].take();
    let set = object("apps/v1", "ReplicaSet", "web-2")
        .owned_by("Deployment", "web")
        .with("spec.template.spec", template);
    rig.world.cluster.remove(Kind::Vpa, &Key::new("shop", "web"));
    let created = rig.world.advance("1h").now;
    rig.world.add(set.with("metadata.creationTimestamp", created)).add(vpa("web"));
    assert!(matches!(*rig.app_evidence().raises, [raise] if raise.value == 2000 && raise.at == created));
    rig.world.advance("192h");
    assert_eq!(rig.limit_evidence(), LimitEvidence::default());
}
