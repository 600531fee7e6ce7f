use serde_json::json;

use super::*;
use crate::{
    api::{Checkpoint, CheckpointStatus, Condition, Subject, VpaStatus},
    cluster::{
        Kind,
        fixture::{Draft, World, object, pod, vpa},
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
        let sample = json!({
            "metadata": {"namespace": "shop", "name": "web-0"},
            "timestamp": time,
            "containers": [{"name": "app", "usage": {"cpu": cpu, "memory": memory}}],
        });
        let World { cluster, settings, now } = &self.world;
        self.histories.observe(
            cluster,
            &settings.recommender,
            &[serde_json::from_value(sample).unwrap()],
            *now,
        );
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
        self.histories.status(cluster, &settings.recommender, &self.world.vpa("web"), None, *now)
    }

    /// Lower bound, target and upper bound.
    fn range(&self, resource: Resource) -> [String; 3] {
        let status = self.status();
        let app = status.container("app").unwrap();
        [&app.lower_bound, &app.target, &app.upper_bound].map(|list| list.get(resource).unwrap().to_string())
    }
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
    assert!(status.condition(Condition::LOW_CONFIDENCE).unwrap().message.starts_with("59m of history"));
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
fn a_misspelt_kind_is_blamed_rather_than_the_pods() {
    let mut rig = Rig::new();
    rig.world.add(vpa("web").with("spec.targetRef.kind", "deployment"));
    assert_eq!(rig.status().condition(Condition::RECOMMENDATION_PROVIDED).unwrap().reason, "UnknownKind");
}

impl Rig {
    fn checkpoint(&self) -> Checkpoint {
        let subject = Subject { vpa: Key::new("shop", "web"), container: "app".into() };
        let mut object =
            self.histories.checkpoint(&subject, self.world.now).unwrap().to_object("web-app", Some("1"));
        object["metadata"]["namespace"] = "shop".into();
        serde_json::from_value(object).unwrap()
    }

    fn restore(&mut self, checkpoint: &Checkpoint) -> Result<(), String> {
        self.histories.restore(checkpoint, &self.world.settings.recommender, self.world.now)
    }

    fn restart(&mut self) {
        let checkpoint = self.checkpoint();
        self.histories = Histories::default();
        self.restore(&checkpoint).unwrap();
    }
}

#[test]
fn an_open_memory_peak_survives_restarts_and_counts_once() {
    let (mut steady, mut restarted) = (Rig::new(), Rig::new());
    for memory in ["1Gi", "3Gi", "2Gi"] {
        steady.run(30, "500m", memory);
        restarted.run(30, "500m", memory);
        restarted.restart();
        assert_eq!(restarted.status().recommendation, steady.status().recommendation);
    }
    assert_eq!(restarted.checkpoint().status.memory_histogram, steady.checkpoint().status.memory_histogram);
}

#[test]
fn a_checkpoint_found_late_adds_to_the_history_or_yields_to_a_longer_one() {
    let mut rig = Rig::new();
    rig.run(100, "2", "4Gi");
    let old = rig.checkpoint();
    rig.histories = Histories::default();
    rig.run(5, "500m", "500Mi");
    for _ in 0..2 {
        rig.restore(&old).unwrap();
        assert_eq!(rig.checkpoint().status.total_samples_count, 105);
        assert_eq!(rig.range(Resource::Cpu)[1], "2406m");
    }
}

#[test]
fn a_checkpoint_that_would_poison_the_history_is_refused() {
    let mut rig = Rig::new();
    rig.run(5, "500m", "1Gi");
    let damages: [fn(&mut CheckpointStatus); 5] = [
        |it| it.version = "v2".into(),
        |it| it.cpu_histogram.total_weight = -1.0,
        |it| it.memory_histogram.bucket_weights = [(176, 1)].into(),
        |it| it.cpu_histogram.reference_timestamp = Some(Timestamp::MAX),
        |it| it.last_sample_start = Some(Timestamp::MAX),
    ];
    for damage in damages {
        let mut checkpoint = rig.checkpoint();
        damage(&mut checkpoint.status);
        assert!(rig.restore(&checkpoint).is_err(), "{checkpoint:?}");
    }
}

#[test]
fn history_is_dropped_an_hour_after_its_vpa_and_not_before() {
    let mut rig = Rig::new();
    rig.run(5, "500m", "1Gi");
    let subject = rig.checkpoint().subject;
    rig.world.cluster.remove(Kind::Vpa, &subject.vpa);
    rig.run(59, "500m", "1Gi");
    assert!(rig.histories.holds(&subject));
    rig.run(1, "500m", "1Gi");
    assert!(!rig.histories.holds(&subject));
}

fn limited(name: &str, memory: &str) -> Draft {
    pod(name).requests("100m", memory).limits("1", memory).owned_by("ReplicaSet", "web-1").running_on("a")
}

impl Rig {
    /// `state` is `state` or `lastState`.
    fn kill(&mut self, victim: Draft, state: &str) {
        let end = json!({"terminated": {"reason": "OOMKilled", "finishedAt": self.world.now}});
        self.world.add(victim.with("status.containerStatuses", [json!({"name": "app", state: end})]));
    }

    /// Reads the whole journal, as a new daemon does, and returns the memory target in MiB.
    fn target_after_kills(&mut self) -> i64 {
        let World { cluster, settings, now } = &self.world;
        self.histories.observe_kills(cluster, &settings.recommender, 0, *now);
        self.status().container("app").unwrap().target.amount(Resource::Memory).unwrap() >> 20
    }
}

#[test]
fn a_kill_counts_without_metrics_and_after_its_pod_is_gone() {
    let mut rig = Rig::new();
    rig.kill(limited("brief", "1Gi"), "state");
    rig.world.cluster.remove(Kind::Pod, &Key::new("shop", "brief"));
    assert_eq!(rig.target_after_kills(), 1483);
}

#[test]
fn kills_at_one_size_do_not_compound_even_across_restarts() {
    let mut rig = Rig::new();
    rig.kill(limited("web-0", "995347778"), "lastState");
    let first = rig.target_after_kills();
    for _ in 0..250 {
        rig.run(4, "10m", "900Mi");
        rig.restart();
        rig.kill(limited("web-0", "995347778"), "lastState");
        assert_eq!(rig.target_after_kills(), first);
    }
}

#[test]
fn one_kill_that_moves_no_percentile_still_lifts_the_limit_for_eight_days() {
    let mut rig = Rig::new();
    rig.world.configure("recommender: {memory: {lowerPercentile: 0.1, targetPercentile: 0.1}}");
    rig.run(2 * 1440, "10m", "300Mi");
    rig.kill(limited("other", "1000Mi"), "lastState");
    assert_eq!(rig.target_after_kills(), 1200);
    rig.restart();
    rig.world.advance("191h");
    assert_eq!(rig.target_after_kills(), 1200);
    rig.world.advance("1h");
    assert!(rig.target_after_kills() < 400);
}

#[test]
fn a_node_pressure_eviction_counts_at_its_usage_with_the_vpas_own_bump() {
    let mut rig = Rig::new();
    rig.world.add(vpa("web").policy("oomBumpUpRatio: 2"));
    let event = object("v1", "Event", "e")
        .with("involvedObject.name", "web-0")
        .annotated("starved_resource", "memory");
    rig.world.add(
        event
            .annotated("offending_containers", "proxy,app")
            .annotated("offending_containers_usage", "9Gi,1048576Ki"),
    );
    assert_eq!(rig.target_after_kills(), 2421);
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
fn of_two_vpas_the_one_that_loses_says_so() {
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
