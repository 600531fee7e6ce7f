//! Asks a real kube-scheduler which nodes pass its filters, without letting it place anything.
//!
//! The scheduler calls an extender with the nodes that pass its own filters. The extender here records those
//! nodes and rejects them all.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    process::Command,
    time::Duration,
};

use http_body_util::{BodyExt, Full};
use hyper::{
    Request,
    body::{Bytes, Incoming},
};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use super::{
    Api, Shared,
    control_plane::ControlPlane,
    items,
    processes::Processes,
    programs,
    server::{Server, json_response},
    text, wait_for,
};

/// A control plane without kubelets, so that every object stays as it was made.
pub struct Jury {
    pub api: Api,
    control_plane: ControlPlane,
    _runtime: Runtime,
    processes: Processes,
}

impl Jury {
    /// The `schedulerName` of the pods to be judged.
    pub const SCHEDULER: &str = "jury";

    pub fn new() -> Self {
        let processes = Processes::new();
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
        let (control_plane, api) =
            ControlPlane::start(programs::locate(), &processes, runtime.handle(), None);
        Self { api, control_plane, _runtime: runtime, processes }
    }

    /// Returns, by pod name, the feasible nodes and the scheduler's message. The scheduler is started only by this
    /// call, so it has seen every object before it tries the first pod.
    pub fn verdicts(&self) -> BTreeMap<String, (BTreeSet<String>, String)> {
        let feasible = Shared::<BTreeMap<String, BTreeSet<String>>>::default();
        let recorded = feasible.clone();
        let extender = Server::start(&self.api.runtime, None, move |request: Request<Incoming>| {
            let recorded = recorded.clone();
            async move {
                let call: Value =
                    serde_json::from_slice(&request.into_body().collect().await.unwrap().to_bytes()).unwrap();
                let nodes = items(&call["NodeNames"]).iter().map(|name| text(name).to_owned()).collect();
                recorded.lock().insert(text(&call["Pod"]["metadata"]["name"]).into(), nodes);
                json_response::<Full<Bytes>>(200, json!({"NodeNames": []}))
            }
        });
        let configuration = json!({
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "clientConnection": {"kubeconfig": self.control_plane.admin_kubeconfig, "qps": 1000, "burst": 1000},
            "leaderElection": {"leaderElect": false},
            "percentageOfNodesToScore": 100,
            "profiles": [{"schedulerName": Self::SCHEDULER, "plugins": {"postFilter": {"disabled": [{"name": "*"}]}}}],
            "extenders": [{"urlPrefix": format!("http://127.0.0.1:{}", extender.port), "filterVerb": "filter", "nodeCacheCapable": true, "httpTimeout": "60s"}],
        });
        let file = self.processes.folder().join("jury.json");
        fs::write(&file, configuration.to_string()).unwrap();
        let mut command = Command::new(programs::locate().join("kube-scheduler"));
        self.processes.keep(command.env_clear().arg("--secure-port=0").arg("--config").arg(file), "jury.log");

        let pods = wait_for("a verdict on every pod", || {
            self.processes.assert_all_running();
            // Poll slowly, because the list of pods is long and the scheduler needs the CPU.
            std::thread::sleep(Duration::from_millis(500));
            let pods = self
                .api
                .list(&format!("/api/v1/pods?fieldSelector=spec.schedulerName%3D{}", Self::SCHEDULER));
            let waiting =
                pods.iter().filter(|pod| pod["status"]["conditions"][0]["status"] != "False").count();
            if waiting == 0 { Ok(pods) } else { Err(waiting) }
        });
        let verdicts = pods.iter().map(|pod| {
            let name = text(&pod["metadata"]["name"]);
            let nodes = feasible.lock().get(name).cloned().unwrap_or_default();
            (name.to_owned(), (nodes, text(&pod["status"]["conditions"][0]["message"]).to_owned()))
        });
        verdicts.collect()
    }
}
