mod adaptive;
mod backfills;
mod checkpoints;
mod confidence;
mod hpas;
mod kills;
mod limit_evidence;
mod orders;
mod publishing;
mod replays;
mod signals;

use serde_json::json;

use super::*;
use crate::{
    api::{Checkpoint, CheckpointStatus, Condition, HistoryId, VpaStatus},
    cluster::{
        Kind,
        fixture::{Draft, RATIO, World, object, pod, vpa},
    },
    model::Resource,
};

struct Rig {
    world: World,
    histories: Histories,
}

impl Rig {
    fn new() -> Self {
        let mut world = World::default();
        world.deployment("web", 1, "100m", "50Mi").add(vpa("web"));
        Self { world, histories: Histories::default() }
    }

    fn sample_at(&mut self, time: Timestamp, cpu: &str, memory: &str) {
        self.sample_of("app", time, cpu, memory);
    }

    fn sample_of(&mut self, container: &str, time: Timestamp, cpu: &str, memory: &str) {
        let sample = json!({
            "metadata": {"namespace": "shop", "name": "web-0"},
            "timestamp": time,
            "containers": [{"name": container, "usage": {"cpu": cpu, "memory": memory}}],
        });
        let World { cluster, settings, now } = &self.world;
        self.histories.observe(cluster, settings, &[serde_json::from_value(sample).unwrap()], *now);
        cluster.vpas().for_each(|vpa| self.histories.expire(cluster, settings, vpa, *now));
        self.histories.expire_orphans(cluster, settings, *now);
    }

    /// One sample a minute.
    fn run(&mut self, minutes: u32, cpu: &str, memory: &str) {
        for _ in 0..minutes {
            self.world.advance("1m");
            self.sample_at(self.world.now, cpu, memory);
        }
    }

    fn status(&self) -> VpaStatus {
        let World { cluster, settings, now } = &self.world;
        self.histories.status(cluster, settings, &self.world.vpa("web"), None, *now)
    }

    /// Lower bound, target and upper bound.
    fn range(&self, resource: Resource) -> [String; 3] {
        let status = self.status();
        let app = status.container("app").unwrap();
        [&app.lower_bound, &app.target, &app.upper_bound].map(|list| list.get(resource).unwrap().exact())
    }
}

#[test]
fn the_pod_minimum_raises_no_request_that_is_enough() {
    for (usage, target) in [("20Mi", "180Mi"), ("160Mi", "203699302"), ("200Mi", "250Mi")] {
        let mut rig = Rig::new();
        rig.world.deployment("web", 1, "100m", "180Mi");
        rig.run(5, "1m", usage);
        assert_eq!([&rig.range(Resource::Cpu)[1], &rig.range(Resource::Memory)[1]], ["25m", target]);
    }
}

#[test]
fn a_written_vpa_inherits_the_history_of_the_generated_one_once() {
    let mut rig = Rig::new();
    rig.world.cluster.remove(Kind::Vpa, &Key::new("shop", "web"));
    rig.world.add(vpa("web").named("plimsoll-deployment-web").annotated(Vpa::GENERATED, "a label"));
    rig.run(90, "500m", "1Gi");
    rig.world.add(vpa("web"));
    let World { cluster, settings, now } = &rig.world;
    (0..2).for_each(|_| rig.histories.inherit(cluster, settings, &rig.world.vpa("web"), *now));
    assert_eq!(rig.histories.container(&Key::new("shop", "web"), "app").unwrap().samples, 90);
    assert!(rig.range(Resource::Cpu)[1] == "587m" && !rig.status().holds(Condition::LOW_CONFIDENCE));
}

#[test]
fn no_samples_means_no_recommendation() {
    let status = Rig::new().status();
    assert_eq!(status.recommendation, None);
    let provided = status.condition(Condition::RECOMMENDATION_PROVIDED).unwrap();
    assert_eq!((&*provided.status, &*provided.reason), ("False", "NoSamples"));
}

#[test]
fn one_sample_gives_bounds_that_a_person_can_use() {
    let mut rig = Rig::new();
    rig.run(1, "500m", "130Mi");
    assert_eq!(rig.range(Resource::Cpu), ["25m", "587m", "5870m"]);
    assert_eq!(rig.range(Resource::Memory), ["250Mi", "250Mi", "2500Mi"]);
}

#[test]
fn confidence_is_low_until_there_is_an_hour_of_history() {
    let mut rig = Rig::new();
    rig.run(60, "500m", "130Mi");
    let status = rig.status();
    assert!(
        status
            .condition(Condition::LOW_CONFIDENCE)
            .unwrap()
            .message
            .starts_with("over 30m of history (since 2026-01-01T09:01:00Z)")
    );
    rig.run(1, "500m", "130Mi");
    assert!(!rig.status().holds(Condition::LOW_CONFIDENCE));
}

#[test]
fn a_repeated_sample_counts_once() {
    let mut rig = Rig::new();
    rig.run(30, "500m", "130Mi");
    (0..100).for_each(|_| rig.sample_at(rig.world.now, "4", "4Gi"));
    assert_eq!(rig.range(Resource::Cpu)[1], "587m");
}

#[test]
fn a_sample_from_the_future_is_ignored() {
    let mut rig = Rig::new();
    rig.sample_at("2099-01-01T00:00:00Z".parse().unwrap(), "40", "40Gi");
    rig.run(1, "500m", "130Mi");
    assert_eq!(rig.range(Resource::Cpu)[1], "587m");
}

#[test]
fn any_peak_replaces_a_first_memory_sample_of_zero() {
    let mut rig = Rig::new();
    rig.run(1, "500m", "0");
    rig.run(1, "500m", "1Gi");
    assert_eq!(rig.range(Resource::Memory)[1], "1238659775");
}

#[test]
fn the_policy_bounds_all_but_the_uncapped_target() {
    let mut rig = Rig::new();
    rig.world.add(
        vpa("web").policy("controlledResources: [cpu], minAllowed: {cpu: 50m}, maxAllowed: {cpu: 300m}"),
    );
    rig.run(1, "500m", "1Gi");
    assert_eq!(rig.range(Resource::Cpu), ["50m", "300m", "300m"]);
    assert_eq!(json!(rig.status().container("app").unwrap().uncapped_target), json!({"cpu": "587m"}));
}

#[test]
fn history_outlasts_a_missing_target() {
    let mut rig = Rig::new();
    rig.run(5, "500m", "130Mi");
    rig.world.cluster.remove(Kind::Deployment, &Key::new("shop", "web"));
    rig.run(120, "1m", "1Mi");
    let status = rig.status();
    assert!(status.holds(Condition::CONFIG_UNSUPPORTED) && status.holds(Condition::NO_PODS_MATCHED));

    rig.world.deployment("web", 1, "100m", "50Mi");
    assert!(!rig.status().holds(Condition::NO_PODS_MATCHED));
    assert_eq!(rig.range(Resource::Cpu)[1], "587m");
}

#[test]
fn foreign_conditions_and_unchanged_transition_times_are_kept() {
    let mut rig = Rig::new();
    rig.world.add(vpa("web").with_yaml(
        "status.conditions",
        "[{type: Audited, status: 'True'}, {type: NoPodsMatched, status: 'True'},
          {type: RecommendationProvided, status: 'True', lastTransitionTime: '2020-01-01T00:00:00Z'}]",
    ));
    rig.run(1, "500m", "130Mi");
    let status = rig.status();
    assert!(status.holds("Audited") && !status.holds(Condition::NO_PODS_MATCHED));
    let since = status.condition(Condition::RECOMMENDATION_PROVIDED).unwrap().last_transition_time;
    assert_eq!(since, "2020-01-01T00:00:00Z".parse().ok());
}

#[test]
fn a_misspelt_kind_is_reported_rather_than_missing_pods() {
    let mut rig = Rig::new();
    rig.world.add(vpa("web").with("spec.targetRef.kind", "deployment"));
    assert_eq!(rig.status().condition(Condition::RECOMMENDATION_PROVIDED).unwrap().reason, "UnknownKind");
}

impl Rig {
    fn checkpoint(&self) -> Checkpoint {
        let subject = HistoryId { vpa: Key::new("shop", "web"), container: "app".into() };
        let mut object = serde_json::from_str::<serde_json::Value>(
            &self.histories.checkpoint(&subject, self.world.now).unwrap().to_json("web-app", Some("1")),
        )
        .unwrap();
        object["metadata"]["namespace"] = "shop".into();
        serde_json::from_value(object).unwrap()
    }

    fn restore(&mut self, checkpoint: &Checkpoint) -> Result<(), checkpoint::CheckpointError> {
        self.histories.restore(checkpoint, &self.world.settings.recommender, self.world.now)
    }

    fn restart(&mut self) {
        let checkpoint = self.checkpoint();
        self.histories = Histories::default();
        self.restore(&checkpoint).unwrap();
    }
}

#[test]
fn rounding_whole_cores_and_the_global_maximum_apply_in_upstreams_order() {
    let mut rig = Rig::new();
    rig.world.configure(
        "recommender: {cpu: {containerMaximum: 4}, memory: {roundUpTo: 256Mi, containerMaximum: 1Gi}}",
    );
    rig.world.add(
        vpa("web")
            .annotated("vpa-post-processor.kubernetes.io/app_integerCPU", "true")
            .policy("maxAllowed: {memory: 2Gi}"),
    );
    rig.run(1, "500m", "1Gi");
    assert_eq!(rig.range(Resource::Cpu), ["1", "1", "4"]);
    assert_eq!(rig.range(Resource::Memory), ["256Mi", "1280Mi", "2Gi"]);
}

#[test]
fn of_two_overlapping_vpas_the_newer_reports_the_overlap() {
    let mut rig = Rig::new();
    assert!(!rig.status().holds(Condition::OVERLAP));
    rig.world.add(vpa("web").named("older").with("metadata.creationTimestamp", "2020-01-01T00:00:00Z"));
    assert!(rig.status().condition(Condition::OVERLAP).unwrap().message.starts_with("the VPA older governs"));
}

#[test]
fn drifting_bounds_are_not_worth_a_write_but_a_new_target_is() {
    let mut rig = Rig::new();
    rig.run(1440, "500m", "1Gi");
    let published = rig.status();
    rig.world.add(vpa("web").with("status", &published));
    rig.run(60, "500m", "1Gi");
    assert!(rig.status() != published && !rig.status().supersedes(&published));
    rig.run(1, "500m", "1100Mi");
    assert!(rig.status().supersedes(&published));
}

#[test]
fn a_renamed_container_leaves_the_status_and_its_share_of_the_minimum() {
    let mut rig = Rig::new();
    let renamed = |name| pod("").with("spec.containers.0.name", name);
    rig.world.deployment_of("web", 1, &renamed("old"));
    rig.sample_of("old", rig.world.now, "1m", "1Mi");
    assert!(rig.status().container("old").is_some());
    rig.world.deployment_of("web", 1, &renamed("app"));
    rig.run(1, "1m", "1Mi");
    assert_eq!((rig.status().containers().len(), &*rig.range(Resource::Memory)[1]), (1, "250Mi"));
}

#[test]
fn a_native_sidecar_is_recommended_for_and_an_init_container_is_not() {
    let mut rig = Rig::new();
    let containers = "[{name: setup}, {name: proxy, restartPolicy: Always}]";
    rig.world.deployment_of("web", 1, &pod("").with_yaml("spec.initContainers", containers));
    ["setup", "proxy"].into_iter().for_each(|name| rig.sample_of(name, rig.world.now, "200m", "1Mi"));
    let listed = rig
        .status()
        .containers()
        .iter()
        .map(|entry| (entry.container_name.clone(), json!(entry.target)["cpu"].take()))
        .collect::<Vec<_>>();
    assert_eq!(listed, [("proxy".into(), json!("247m"))]);
}

#[test]
fn humanized_memory_has_two_decimals_of_its_unit() {
    let mut rig = Rig::new();
    rig.world.configure("recommender: {humanizeMemory: true}");
    rig.run(1, "500m", "1Gi");
    assert_eq!(rig.range(Resource::Memory)[1], "1234803098", "1.15Gi");
}

#[test]
fn samples_of_memory_alone_build_confidence() {
    let mut rig = Rig::new();
    rig.run(61, "-1", "1Gi");
    assert!(!rig.status().holds(Condition::LOW_CONFIDENCE));
    assert_eq!(json!(rig.status().container("app").unwrap().target), json!({"memory": "1238659775"}));
}
