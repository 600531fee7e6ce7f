//! The workload on the test cluster, made by the real controllers and placed by the real scheduler.

use std::{
    collections::BTreeSet,
    path::PathBuf,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use parking_lot::Mutex;

use crate::{
    Source,
    kubelets::{self, PodOnNode},
    testbed::{PodState, Testbed, text, wait_for, wait_until},
    workload::{self, App, OLD_REVISIONS, PODS_PER_NODE, REPLICAS, RIGHT},
};

pub struct Real<'a> {
    bed: &'a Testbed,
    recommended: Arc<Mutex<BTreeSet<String>>>,
}

impl<'a> Real<'a> {
    pub fn new(bed: &'a Testbed, pods: usize) -> Self {
        let cadvisor = bed.cadvisor(true);
        for at in 0..pods / PODS_PER_NODE {
            let (running, node) = (bed.kubelets.clone(), workload::node_name(at));
            let kubelet = cadvisor.serve(move || {
                kubelets::page(&running.map_running(|pod| {
                    let [namespace, name, uid] =
                        ["namespace", "name", "uid"].map(|key| text(&pod["metadata"][key]));
                    (pod["spec"]["nodeName"] == node).then(|| PodOnNode {
                        namespace: namespace.into(),
                        name: name.into(),
                        uid: uid.into(),
                    })
                }))
            });
            bed.register(workload::node(at, &kubelet));
        }
        bed.metrics.use_source(|pod, now| {
            let (name, labels) = (text(&pod["metadata"]["name"]), pod["metadata"]["labels"].to_string());
            serde_json::from_str(&App::named(name)?.usage(name, &labels, now)).ok()
        });
        let running = || bed.kubelets.map_running(|_| Some(())).len();
        for app in (0..pods / REPLICAS).map(App) {
            let uid = &bed.create(&app.deployment(OLD_REVISIONS, RIGHT))["metadata"]["uid"];
            (0..OLD_REVISIONS).for_each(|old| drop(bed.create(&app.replica_set(old, RIGHT, 0, uid))));
            bed.create(&app.vpa());
            if app.0 % 50 == 49 {
                wait_until("the pods so far", true, || running() + 500 >= app.0 * REPLICAS);
                eprint!("\r{} of {pods} pods run", running());
            }
        }
        wait_until("the pods that run", pods, running);
        let size = bed.kubelets.map_running(|pod| Some(pod.to_string().len())).iter().sum::<usize>() / pods;
        eprintln!("\r{pods} pods of {size} bytes run");

        let recommended = Arc::<Mutex<BTreeSet<_>>>::default();
        let seen = recommended.clone();
        bed.api.follow("/apis/autoscaling.k8s.io/v1/verticalpodautoscalers", move |vpa, _| {
            let has_one = vpa["status"]["recommendation"].is_object();
            seen.lock().extend(has_one.then(|| text(&vpa["metadata"]["name"]).to_owned()));
        });
        Self { bed, recommended }
    }

    pub fn with_a_day_of_history(self, pods: usize) -> Self {
        let checkpoints = (0..pods / REPLICAS).flat_map(|at| App(at).checkpoints(Timestamp::now()));
        checkpoints.for_each(|checkpoint| drop(self.bed.create(&checkpoint)));
        self
    }
}

impl Source for Real<'_> {
    fn kubeconfig(&self) -> PathBuf {
        self.bed.kubeconfig_of("plimsoll", "plimsoll")
    }

    fn recommended(&self) -> usize {
        self.recommended.lock().len()
    }

    fn replica_set(&self, app: App) -> String {
        let sets = self.bed.api.list(&format!("/apis/apps/v1/namespaces/{}/replicasets", app.namespace()));
        let names = sets
            .iter()
            .filter(|it| it["spec"]["replicas"] == REPLICAS)
            .map(|it| text(&it["metadata"]["name"]));
        names.into_iter().find(|name| name.starts_with(&app.name())).unwrap().into()
    }

    /// A new API server serves no watch from before its start, provided that something has changed since.
    fn expire_watches(&self) {
        self.bed.add_namespace("newer");
        self.bed.restart_api_server(|| {});
        self.bed.yield_the_processor();
    }

    fn strand_a_pod(&self, at: usize) -> Instant {
        let pod = workload::large_pod(at);
        self.bed.create(&pod);
        let mut last_not_marked = Instant::now();
        wait_for("the scheduler's refusal", || {
            for _ in 0..200 {
                let asked = Instant::now();
                if PodState::of(&self.bed.api.get(&pod.path())) == PodState::Unschedulable {
                    return Ok(last_not_marked);
                }
                last_not_marked = asked;
                thread::sleep(Duration::from_millis(5));
            }
            Err(())
        })
    }
}
