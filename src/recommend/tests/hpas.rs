//! A service under an HPA, with a model of the HPA and of the updater.

use super::*;

struct Service {
    rig: Rig,
    /// The containers `app` and `proxy`, in millicores.
    requests: [i64; 2],
    replicas: i64,
    resizes: u32,
    /// What each replica uses when idle.
    idle: i64,
}

const ON_THE_POD: &str = "{resource: {name: cpu, target: {averageUtilization: 70}}}";

fn replica([app, proxy]: [i64; 2], memory: &str) -> Draft {
    let container = |name, cpu| json!({"name": name, "resources": {"requests": {"cpu": format!("{cpu}m"), "memory": memory}}});
    pod("").with("spec.containers", [container("app", app), container("proxy", proxy)])
}

impl Service {
    /// Written with 4 to 20 replicas of 1 core, a tenth of which is the proxy's.
    fn new(metric: &str) -> Self {
        let mut rig = Rig::new();
        let spec = format!(
            "{{scaleTargetRef: {{kind: Deployment, name: web}}, minReplicas: 4, maxReplicas: 20, metrics: [{metric}]}}"
        );
        rig.world.add(
            object("autoscaling/v2", "HorizontalPodAutoscaler", "keda-hpa-web").with_yaml("spec", &spec),
        );
        let mut service = Self { rig, requests: [900, 100], replicas: 4, resizes: 0, idle: 0 };
        service.create_pods("100Mi");
        service
    }

    fn create_pods(&mut self, memory: &str) {
        let world = &mut self.rig.world;
        (0..20).for_each(|at| world.cluster.remove(Kind::Pod, &Key::new("shop", format!("web-{at}"))));
        let written = json!({"app": {"requests": {"cpu": "900m"}}, "proxy": {"requests": {"cpu": "100m"}}});
        let pod = replica(self.requests, memory).annotated(Originals::ANNOTATION, &written.to_string());
        world.deployment_of("web", self.replicas as u32, &pod);
    }

    /// One sample every ten minutes.
    fn run(&mut self, samples: u32, demand: i64, memory: &str) {
        for _ in 0..samples {
            let (total, request) = (demand + self.idle * self.replicas, self.requests.iter().sum::<i64>());
            let wanted = total as f64 / (0.7 * request as f64);
            if (wanted / self.replicas as f64 - 1.0).abs() > 0.1 {
                self.replicas = (wanted.ceil() as i64).clamp(4, 20);
            }
            self.create_pods(memory);
            let (each, now) = (demand / self.replicas + self.idle, self.rig.world.advance("10m").now);
            let usage =
                |name, cpu: i64| json!({"name": name, "usage": {"cpu": format!("{cpu}m"), "memory": "10Mi"}});
            let samples = (0..self.replicas).map(|at| {
                let containers = [usage("app", each - each / 10), usage("proxy", each / 10)];
                let metadata = json!({"namespace": "shop", "name": format!("web-{at}")});
                serde_json::from_value(
                    json!({"metadata": metadata, "timestamp": now, "containers": containers}),
                )
                .unwrap()
            });
            let World { cluster, settings, .. } = &self.rig.world;
            self.rig.histories.observe(cluster, settings, &samples.collect::<Vec<_>>(), now);
            let status = self.rig.status();
            let published = Vpa { status: status.clone(), ..Vpa::clone(&self.rig.world.vpa("web")) };
            self.rig.world.cluster.apply(Kind::Vpa, crate::cluster::Record::Vpa(published));
            let next = [0, 1].map(|at| {
                let Some(entry) = status.container(["app", "proxy"][at]) else { return self.requests[at] };
                let [lower, target, upper] = [&entry.lower_bound, &entry.target, &entry.upper_bound]
                    .map(|it| it.amount(Resource::Cpu).unwrap());
                if (lower..=upper).contains(&self.requests[at]) { self.requests[at] } else { target }
            });
            self.resizes += u32::from(std::mem::replace(&mut self.requests, next) != next);
        }
    }

    fn run_days(&mut self, days: u32, [night, day]: [i64; 2], memory: &str) {
        (0..days).for_each(|_| [day, night].into_iter().for_each(|demand| self.run(72, demand, memory)));
    }

    fn request(&self) -> i64 {
        self.requests.iter().sum()
    }
}

#[test]
fn a_quiet_service_shrinks_in_steps_after_min_history_and_by_half_at_most_on_its_first_day() {
    let mut service = Service::new(ON_THE_POD);
    service.run(6, 600, "100Mi");
    assert_eq!(service.requests, [900, 100]);
    service.run(1, 600, "100Mi");
    assert_eq!(service.requests, [630, 70]);
    service.run(100, 600, "100Mi");
    assert_eq!((service.requests, service.replicas), ([450, 50], 4));
    assert!(
        service.rig.status().is_sized_for_hpa(Resource::Cpu)
            && !service.rig.status().is_sized_for_hpa(Resource::Memory)
    );
}

#[test]
fn over_many_days_the_request_settles_and_the_peak_stays_below_the_maximum() {
    for idle in [0, 100] {
        let mut service = Service { idle, ..Service::new(ON_THE_POD) };
        service.run_days(3, [600, 3000], "100Mi");
        let settled = (service.request(), service.resizes);
        service.run_days(10, [600, 3000], "100Mi");
        assert_eq!(((service.request(), service.resizes), service.replicas), (settled, 4));
        service.run(3, 3000, "100Mi");
        assert!(
            service.request() <= 700 && service.replicas <= 13,
            "{:?}",
            (service.request(), service.replicas)
        );
    }
}

#[test]
fn a_service_at_its_maximum_and_over_its_target_grows_at_once_even_above_the_written_request() {
    let mut service = Service::new(ON_THE_POD);
    service.run(300, 600, "100Mi");
    for demand in [5000, 20_000] {
        service.run(if demand < 14_000 { 1 } else { 2 }, demand, "100Mi");
        assert!(service.request() * 14 > demand, "{:?}", service.requests);
    }
}

#[test]
fn one_spike_raises_nothing_above_the_written_request_and_a_busy_loop_at_most_fourfold() {
    let mut service = Service::new(ON_THE_POD);
    service.run(10, 600, "100Mi");
    service.run(1, 200_000, "100Mi");
    service.run(10, 600, "100Mi");
    assert_eq!(service.request(), 1000);
    (0..20).for_each(|_| service.run(1, 20 * service.request(), "100Mi"));
    assert!((3700..=4000).contains(&service.request()), "{:?}", service.requests);
}

#[test]
fn neither_a_floor_on_one_container_nor_a_large_pod_nor_a_weekend_without_pods_raises_the_others() {
    let mut service = Service::new(ON_THE_POD);
    let policies = "[{containerName: proxy, minAllowed: {cpu: 1}}]";
    service.rig.world.add(vpa("web").with_yaml("spec.resourcePolicy.containerPolicies", policies));
    service.run(200, 600, "100Mi");
    let settled = service.requests;
    assert!(settled[0] < 270 && settled[1] == 1000, "{settled:?}");
    let target = |service: &Service| {
        service.rig.status().container("app").unwrap().target.amount(Resource::Cpu).unwrap()
    };
    for at in 4..9 {
        let large = replica([900, 100], "100Mi").named(&format!("web-{at}"));
        service.rig.world.add(large.owned_by("ReplicaSet", "web-1").running_on("a"));
    }
    assert_eq!(target(&service), settled[0]);
    service.replicas = 0;
    service.create_pods("100Mi");
    service.rig.world.advance("60h");
    assert_eq!(target(&service), settled[0]);
    service.replicas = 4;
    service.run(2, 600, "100Mi");
    assert_eq!(service.requests, settled);
}

#[test]
fn grown_pods_keep_their_size_while_the_demand_is_learnt_again() {
    let mut service = Service { requests: [2700, 300], ..Service::new(ON_THE_POD) };
    service.run(3, 600, "100Mi");
    assert_eq!(service.requests, [2700, 300]);
}

#[test]
fn a_new_sidecar_takes_no_growth_away() {
    let mut service = Service::new(ON_THE_POD);
    service.run(5, 35_000, "100Mi");
    let mut next = replica([900, 100], "100Mi").named("new").owned_by("ReplicaSet", "web-1");
    next.0["spec"]["containers"][1]["name"] = "mesh".into();
    service.rig.world.add(next);
    let status = service.rig.status();
    assert!(status.is_sized_for_hpa(Resource::Cpu) && status.container("mesh").is_none());
    assert!(status.container("app").unwrap().target.amount(Resource::Cpu) > Some(2400));
}

#[test]
fn nothing_shrinks_that_is_never_at_its_minimum_or_whose_added_replicas_would_cost_more_memory() {
    for (load, memory) in [([4000, 8000], "100Mi"), ([1500, 3000], "16Gi")] {
        let mut service = Service::new(ON_THE_POD);
        service.run_days(3, load, memory);
        assert!(service.request() >= 950, "{load:?}: {:?}", service.requests);
    }
}

#[test]
fn a_container_metric_sizes_only_its_container_and_an_unsized_sidecar_still_counts() {
    let mut service =
        Service::new("{containerResource: {name: cpu, container: app, target: {averageUtilization: 70}}}");
    service.run(30, 600, "100Mi");
    let target = |name| service.rig.status().container(name).unwrap().target.amount(Resource::Cpu).unwrap();
    assert!(target("app") == 450 && target("proxy") < 30);

    let mut service = Service::new(ON_THE_POD);
    service.rig.world.add(
        vpa("web")
            .with_yaml("spec.resourcePolicy.containerPolicies", "[{containerName: proxy, mode: 'Off'}]"),
    );
    service.run(30, 600, "100Mi");
    assert_eq!(service.requests, [400, 100]);
}

#[test]
fn a_memory_request_that_an_hpa_scales_on_stays_above_what_a_replica_uses() {
    let mut service = Service::new("{resource: {name: memory, target: {averageUtilization: 200}}}");
    service.rig.world.add(vpa("web").mode("Off")).configure("recommender: {memory: {podMinimum: 0}}");
    service.run(200, 600, "100Mi");
    let status = service.rig.status();
    let memory = status.container("app").unwrap().target.amount(Resource::Memory).unwrap();
    assert!(status.is_sized_for_hpa(Resource::Memory) && (20 << 20..30 << 20).contains(&memory), "{memory}");
}

#[test]
fn the_demand_and_its_peak_survive_a_restart_and_the_steps_end_at_the_target() {
    let mut service = Service::new(ON_THE_POD);
    service.run(2, 4000, "100Mi");
    service.run(400, 600, "100Mi");
    let (Rig { world: World { cluster, settings, now }, histories }, mut restarted) =
        (&service.rig, Histories::default());
    for id in histories.unsaved(Unsaved::Samples) {
        let object = serde_json::from_str::<serde_json::Value>(
            &histories.checkpoint(&id, *now).unwrap().to_json("name", None),
        )
        .unwrap();
        let object = Draft(object).with("metadata.namespace", "shop").with("metadata.resourceVersion", "1");
        restarted.restore(&serde_json::from_value(object.0).unwrap(), &settings.recommender, *now).unwrap();
    }
    let steps =
        restarted.evidence(cluster, settings, &service.rig.world.vpa("web"), *now).remove(0).steps.cpu;
    let text: Vec<_> = steps.iter().map(|(step, _)| step.to_string()).collect();
    assert!(
        text[0].contains("peak of 4 plus") && text.last().unwrap().contains("85% would save"),
        "{text:?}"
    );
    assert_eq!(steps.last().unwrap().1, service.requests[0]);
}
