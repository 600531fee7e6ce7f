//! A Kubernetes cluster on loopback, for the cluster tests and for `cargo sandbox`.
//!
//! etcd, kube-apiserver, kube-controller-manager and kube-scheduler are real. Kubelets, the metrics
//! API's numbers and the machines behind a node group are simulated, unless a test of `tests/nodes`
//! brings real ones. The interface is blocking, and panics with a description of whatever went wrong.

mod api;
pub mod cadvisor;
mod clouds;
pub mod control_plane;
mod daemon;
mod injector;
pub mod jury;
mod kills;
mod kubelet;
mod machines;
mod metrics;
pub mod objects;
mod pki;
pub mod processes;
pub mod programs;
mod prometheus;
pub mod proxy;
mod resizes;
mod runtime;
pub mod server;
mod service;
pub mod slots;
mod state;
pub mod story;
pub mod waiting;

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, Output},
    sync::Arc,
    time::Duration,
};

use serde_json::{Value, json};
use tokio::runtime::Runtime;

pub use self::{
    api::{Api, Refusal},
    clouds::RemoteCloud,
    daemon::{Daemon, LEASE},
    kubelet::{Kubelets, PodState},
    machines::Cloud,
    pki::Authority,
    service::Service,
    state::STATE,
    waiting::{wait_for, wait_until},
};
use self::{
    control_plane::{ControlPlane, Network},
    metrics::Metrics,
    objects::Object,
    processes::Processes,
};

pub struct Testbed {
    pub api: Api,
    pub kubelets: Kubelets,
    pub metrics: Metrics,
    control_plane: ControlPlane,
    // Dropped in this order, so that the simulations stop before their cluster does.
    runtime: Runtime,
    processes: Processes,
}

impl Testbed {
    /// A cluster with the shipped manifests applied, and one node of 8 cores and 32Gi.
    pub fn new() -> Self {
        let bed = Self::empty();
        bed.install();
        bed.add_node("node-1", "8", "32Gi");
        bed
    }

    /// A cluster without plimsoll and without nodes.
    pub fn empty() -> Self {
        let bed = Self::without_kubelets(None);
        bed.kubelets.simulate(&bed.api);
        bed
    }

    /// No pod starts until the caller adds real nodes. `kubelets` still records what happens to pods.
    pub fn without_kubelets(network: Option<&Network>) -> Self {
        let programs = programs::locate();
        let processes = Processes::new();
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
        let (control_plane, api) = ControlPlane::start(programs, &processes, runtime.handle(), network);
        let kubelets = Kubelets::watch(&api);
        let metrics = Metrics::start(&api, &control_plane.authority, &kubelets);
        Self { api, kubelets, metrics, control_plane, runtime, processes }
    }

    /// Two empty clusters. The number of clusters is limited, so tests take turns here. Otherwise each could hold one
    /// cluster and wait for ever for its second.
    pub fn pair() -> (Self, Self) {
        static PAIR_LOCK: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
        let _guard = PAIR_LOCK.lock();
        (Self::empty(), Self::empty())
    }

    /// Applies the shipped manifests. The Deployment is scaled to zero, because the tests run the
    /// daemon as a local process.
    pub fn install(&self) {
        // Building the OpenAPI documents would take a third of a short test's time. The `lifecycle` tests apply the
        // manifests without these flags.
        self.kubectl(&["apply", "-k", "manifests", "--validate=false", "--openapi-patch=false"]);
        self.api.patch(
            "/apis/apps/v1/namespaces/plimsoll/deployments/plimsoll",
            json!({"spec": {"replicas": 0}}),
        );
        wait_for("the VPA CRD to be served", || {
            self.api.try_get("/apis/autoscaling.k8s.io/v1/verticalpodautoscalers")
        });
    }

    /// Installs Cluster API's CRDs, and from then on gives each group its nodes.
    pub fn install_cluster_api(&self, boot_time: Duration) {
        Cloud { management: self.api.clone(), workload: self.api.clone(), version: "v1beta1", boot_time }
            .start();
    }

    /// Starts a second kube-controller-manager, for controllers that most tests do without. Flags may follow their names.
    pub fn start_controllers(&self, names: &str) {
        let mut command = Command::new(programs::locate().join("kube-controller-manager"));
        command.env_clear().current_dir(self.scratch()).args(format!("--controllers={names}").split(' '));
        command.args(control_plane::CLIENT_FLAGS.split(' ')).arg("--flex-volume-plugin-dir=flex");
        self.processes.keep(&mut command, "more-controllers.log");
    }

    /// Kills the API server, which ends every watch, runs `meanwhile`, and starts the API server again.
    pub fn restart_api_server(&self, meanwhile: impl FnOnce()) {
        self.control_plane.restart_api_server(&self.processes, &self.api, meanwhile);
    }

    /// Suspends kube-controller-manager while `meanwhile` runs, to simulate lagging controllers.
    pub fn freeze_controllers(&self, meanwhile: impl FnOnce()) {
        processes::signal(self.control_plane.controller_manager, "STOP");
        meanwhile();
        processes::signal(self.control_plane.controller_manager, "CONT");
    }

    /// Gives the control plane the lowest priority, as if it had machines of its own.
    #[allow(dead_code, reason = "for the benchmark")]
    pub fn yield_the_processor(&self) {
        self.processes.renice();
    }

    /// Runs a program for as long as the cluster lives, with its output in `log` in the scratch folder.
    #[allow(dead_code, reason = "for the real nodes")]
    pub fn keep_running(&self, command: &mut Command, log: &str) {
        self.processes.keep(command, log);
    }

    pub fn configure(&self, settings: &str) {
        let path = "/api/v1/namespaces/plimsoll/configmaps/plimsoll-config";
        self.api.patch(path, json!({"data": {"config.yaml": settings}}));
    }

    pub fn create(&self, object: &Object) -> Value {
        self.api
            .post(&object.collection(), &object.0)
            .unwrap_or_else(|refusal| panic!("creating {}: {refusal:?}", object.0))
    }

    /// The object as the API server would store it.
    pub fn dry_run(&self, object: &Object) -> Result<Value, Refusal> {
        self.api.post(&format!("{}?dryRun=All", object.collection()), &object.0)
    }

    /// Creates a VPA that names another recommender, and writes its status as that recommender would. `targets` is a
    /// YAML map from container name to target.
    pub fn recommend(&self, vpa: Object, targets: &str) {
        let vpa = vpa.with("spec.recommenders", [json!({"name": "test"})]);
        self.create(&vpa);
        self.retarget(&vpa, targets);
    }

    /// Writes new targets to a VPA's status. The lower and upper bounds equal the target.
    pub fn retarget(&self, vpa: &Object, targets: &str) {
        let targets = objects::yaml(targets);
        let entries = targets
            .as_object()
            .unwrap()
            .iter()
            .map(|(name, target)| json!({"containerName": name, "target": target, "lowerBound": target, "upperBound": target}));
        let status =
            json!({"status": {"recommendation": {"containerRecommendations": entries.collect::<Value>()}}});
        self.api.patch(&format!("{}/status", vpa.path()), status);
    }

    pub fn add_namespace(&self, name: &str) {
        self.api.add_namespace(name);
    }

    pub fn add_node(&self, name: &str, cpu: &str, memory: &str) {
        self.register(objects::node(name, cpu, memory));
    }

    pub fn register(&self, node: Object) {
        self.runtime.block_on(kubelet::register_node(&self.api, node.0)).unwrap();
    }

    /// The pods of an app in the namespace `default` that are not being deleted.
    pub fn pods(&self, app: &str) -> Vec<Value> {
        let mut pods = self.api.list(&format!("/api/v1/namespaces/default/pods?labelSelector=app%3D{app}"));
        pods.retain(|pod| pod["metadata"]["deletionTimestamp"].is_null());
        pods
    }

    pub fn wait_until_ready(&self, app: &str, replicas: usize) -> Vec<Value> {
        wait_for(&format!("{replicas} Ready pods of {app}"), || {
            let pods = self.pods(app);
            let states: Vec<_> = pods.iter().map(PodState::of).collect();
            if states == vec![PodState::Ready; replicas] { Ok(pods) } else { Err(states) }
        })
    }

    /// The messages of all events with this reason.
    pub fn events(&self, reason: &str) -> Vec<String> {
        let events = self.api.list(&format!("/api/v1/events?fieldSelector=reason%3D{reason}"));
        events.iter().map(|event| text(&event["message"]).to_owned()).collect()
    }

    pub fn wait_for_event(&self, reason: &str, containing: &str) -> String {
        wait_for(&format!("a {reason} event containing {containing:?}"), || {
            let events = self.events(reason);
            events.iter().find(|message| message.contains(containing)).cloned().ok_or(events)
        })
    }

    pub fn vpa(&self, name: &str) -> Value {
        self.api.get(&format!("/apis/autoscaling.k8s.io/v1/namespaces/default/verticalpodautoscalers/{name}"))
    }

    /// The messages of the events with this reason about objects of a kind.
    pub fn events_on(&self, kind: &str, reason: &str) -> Vec<String> {
        let events = self
            .api
            .list(&format!("/api/v1/events?fieldSelector=reason%3D{reason},involvedObject.kind%3D{kind}"));
        events.iter().map(|event| text(&event["message"]).to_owned()).collect()
    }

    /// The recommendation for a VPA's first container.
    pub fn target(&self, vpa: &str) -> Value {
        self.vpa(vpa)["status"]["recommendation"]["containerRecommendations"][0]["target"].clone()
    }

    /// The `totalSamplesCount` of a checkpoint, or 0 if the checkpoint does not exist.
    pub fn samples_saved(&self, checkpoint: &str) -> usize {
        let path =
            objects::object("autoscaling.k8s.io/v1", "VerticalPodAutoscalerCheckpoint", checkpoint).path();
        self.api.try_get(&path).unwrap_or_default()["status"]["totalSamplesCount"].as_u64().unwrap_or(0)
            as usize
    }

    /// Installs a CRD that accepts any fields. With `scales`, the CRD has the `scale` subresource.
    pub fn define(&self, api_version: &str, kind: &str, scales: bool) {
        self.api.define(api_version, kind, scales);
    }

    /// Waits for a condition of a VPA to have a status, and returns its message.
    pub fn wait_for_condition(&self, vpa: &str, kind: &str, status: &str) -> String {
        wait_for(&format!("{kind}={status} on {vpa}"), || {
            let conditions = self.vpa(vpa)["status"]["conditions"].take();
            let found = items(&conditions).iter().find(|it| it["type"] == kind && it["status"] == status);
            found.map(|it| text(&it["message"]).to_owned()).ok_or(conditions.to_string())
        })
    }

    /// Runs kubectl as an administrator from the repository's root, and returns what it prints.
    pub fn kubectl(&self, arguments: &[&str]) -> String {
        let Output { status, stdout, stderr } = self.try_kubectl(arguments);
        assert!(status.success(), "kubectl {arguments:?}: {}", String::from_utf8_lossy(&stderr));
        String::from_utf8(stdout).unwrap()
    }

    pub fn try_kubectl(&self, arguments: &[&str]) -> Output {
        Command::new(self.kubectl_path())
            .current_dir(env!("CARGO_MANIFEST_DIR"))
            .env("KUBECONFIG", self.kubeconfig())
            .env("KUBECACHEDIR", self.scratch().join("kubectl-cache"))
            .args(arguments)
            .output()
            .unwrap()
    }

    pub fn kubectl_path(&self) -> PathBuf {
        programs::locate().join("kubectl")
    }

    /// An administrator's kubeconfig.
    pub fn kubeconfig(&self) -> &Path {
        &self.control_plane.admin_kubeconfig
    }

    /// A kubeconfig for a ServiceAccount, with only the rights that RBAC gives it.
    pub fn kubeconfig_of(&self, namespace: &str, account: &str) -> PathBuf {
        let path = format!("/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token");
        let issued = self.api.post(&path, &json!({"spec": {"expirationSeconds": 365 * 86_400}})).unwrap();
        let file = self.scratch().join(format!("{namespace}-{account}.kubeconfig"));
        fs::write(&file, self.control_plane.kubeconfig(text(&issued["status"]["token"]))).unwrap();
        file
    }

    /// The API server's URL, and its CA certificate in PEM.
    pub fn server(&self) -> (&str, String) {
        (&self.control_plane.url, self.control_plane.authority.pem())
    }

    /// A folder that is removed with the cluster.
    pub fn scratch(&self) -> &Path {
        self.processes.folder()
    }
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

type Shared<T> = Arc<parking_lot::Mutex<T>>;
