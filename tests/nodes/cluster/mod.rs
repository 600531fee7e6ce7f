//! The testbed's control plane with real nodes, and plimsoll as pods on them.

pub mod cgroups;
pub mod images;
pub mod isolation;
pub mod node;
pub mod pods;
mod report;
mod tools;
mod usage;

use std::{
    fmt::Debug,
    ops::Deref,
    path::{Path, PathBuf},
    sync::atomic::AtomicU8,
    thread,
    time::Duration,
};

use serde_json::Value;

use self::{images::Images, node::Node, usage::Usage};
use crate::testbed::{Testbed, items, objects, text, waiting::poll};

pub struct Cluster {
    bed: Testbed,
    pub images: Images,
    usage: Usage,
    nodes_booted: AtomicU8,
}

impl Cluster {
    /// Runs a test on a cluster that has no nodes yet. The test function is started again in an isolated process, so
    /// any code before this call runs twice.
    pub fn test(test: impl FnOnce(&Self)) {
        isolation::isolated(|| {
            node::create_network();
            let bed = Testbed::without_kubelets(Some(&node::NETWORK));
            let images = Images(bed.scratch().join("images"));
            images.add_workload();
            images.add_plimsoll();
            test(&Self { usage: Usage::serve(&bed), images, bed, nodes_booted: AtomicU8::new(0) });
        });
    }

    /// Adds one node, and installs plimsoll on it.
    pub fn set_up(&self, settings: Option<&str>) {
        self.add_nodes(&[Node::named("node-1")]);
        self.install(settings);
    }

    /// Installs as the README says, and waits until a replica leads and the API server calls the webhook.
    pub fn install(&self, settings: Option<&str>) {
        self.kubectl(&["apply", "-k", "manifests"]);
        if let Some(settings) = settings {
            self.configure(settings);
        }
        self.wait_for_rollout();
        let probe = pods::bare_pod("probe");
        wait_for("a leader, and the API server's use of the webhook", || {
            let _ = self.dry_run(&probe);
            let seen = ["plimsoll_leader", "plimsoll_admission_duration_seconds_count{route=\"mutate\"}"]
                .map(|it| self.metric(it));
            seen.iter().all(|it| *it > 0.0).then_some(()).ok_or(seen)
        });
    }

    /// Waits until plimsoll's pods are all new and available, and the old ones are gone.
    pub fn wait_for_rollout(&self) -> Vec<Value> {
        wait_for("plimsoll's rollout", || {
            let deployment = self.api.get("/apis/apps/v1/namespaces/plimsoll/deployments/plimsoll");
            let (status, wanted, replicas) =
                (&deployment["status"], &deployment["spec"]["replicas"], self.replicas());
            let is_done = status["observedGeneration"] == deployment["metadata"]["generation"]
                && ["replicas", "updatedReplicas", "availableReplicas"]
                    .iter()
                    .all(|it| status[it] == *wanted)
                && *wanted == replicas.len();
            is_done.then_some(replicas).ok_or_else(|| status.to_string())
        })
    }

    /// plimsoll's own pods.
    pub fn replicas(&self) -> Vec<Value> {
        items(&self.api.try_get("/api/v1/namespaces/plimsoll/pods").unwrap_or_default()["items"]).to_vec()
    }

    pub fn log_of(&self, pod: &Value) -> String {
        match self.api.try_get(&format!("{}/log", pods::path(pod))).unwrap_or_default() {
            Value::String(lines) => lines,
            one_line_of_json => one_line_of_json.to_string(),
        }
    }

    /// The sum over plimsoll's replicas of the series that start with `prefix`.
    fn metric(&self, prefix: &str) -> f64 {
        let of_replica = |pod: &Value| -> f64 {
            let page =
                self.api.try_get(&format!("{}:8080/proxy/metrics", pods::path(pod))).unwrap_or_default();
            let series = text(&page).lines().filter(|line| line.starts_with(prefix));
            series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
        };
        self.replicas().iter().map(of_replica).sum()
    }

    /// Runs `check` again and again, until the updater has begun and finished `count` more passes.
    pub fn during_passes(&self, count: u32, mut check: impl FnMut()) {
        let passes = || self.metric("plimsoll_pass_duration_seconds_count{actor=\"updater\"}");
        let enough = passes() + 1.0 + f64::from(count);
        wait_for(&format!("{count} passes of the updater"), || {
            let passed = passes();
            check();
            (passed >= enough).then_some(()).ok_or(passed)
        });
    }

    /// Waits until a VPA has a True condition whose message contains all of `words`. `kind`
    /// limits the condition's type.
    pub fn wait_for_message(&self, vpa: &str, kind: Option<&str>, words: &[&str]) {
        wait_for(&format!("{} of {vpa} to say {words:?}", kind.unwrap_or("a condition")), || {
            let conditions = self.vpa(vpa)["status"]["conditions"].take();
            let is_selected =
                |it: &&Value| it["status"] == "True" && kind.is_none_or(|kind| it["type"] == kind);
            let has_all_words = |it: &Value| words.iter().all(|word| text(&it["message"]).contains(word));
            items(&conditions)
                .iter()
                .filter(is_selected)
                .any(has_all_words)
                .then_some(())
                .ok_or_else(|| conditions.to_string())
        });
    }

    /// Waits until a VPA has a target and is not under `LowConfidence`.
    pub fn wait_for_confident_target(&self, vpa: &str) -> pods::Size {
        wait_for(&format!("a confident target for {vpa}"), || {
            let status = self.vpa(vpa)["status"].take();
            let target = &status["recommendation"]["containerRecommendations"][0]["target"];
            let is_low_confidence = |it: &Value| it["type"] == "LowConfidence" && it["status"] == "True";
            let is_confident = objects::thousandths(&target["memory"]) > 0.0
                && !items(&status["conditions"]).iter().any(is_low_confidence);
            is_confident.then(|| pods::Size::of(target)).ok_or_else(|| status.to_string())
        })
    }
}

impl Deref for Cluster {
    type Target = Testbed;

    fn deref(&self) -> &Testbed {
        &self.bed
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if thread::panicking() {
            self.report();
        }
    }
}

/// Waits longer and polls less often than the testbed's `wait_for`, because real containers are slower than
/// simulated ones and need the CPU.
pub fn wait_for<T, Seen: Debug>(what: &str, probe: impl FnMut() -> Result<T, Seen>) -> T {
    wait_at_most(150, what, probe)
}

pub fn wait_at_most<T, Seen: Debug>(seconds: u64, what: &str, probe: impl FnMut() -> Result<T, Seen>) -> T {
    poll(what, Duration::from_secs(seconds), Duration::from_millis(500), probe)
}

fn script(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/nodes/cluster").join(name)
}
