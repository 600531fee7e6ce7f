//! A kubelet's `/metrics/cadvisor`. It checks the caller's token with the API server, as a real kubelet does.
//!
//! | Annotation on the pod | Effect on each container |
//! |---|---|
//! | `sandbox/wants-cpu` | It wants this much CPU, and is throttled in every period while its limit is lower |
//! | `sandbox/peak` | It has held this much memory. The default is `sandbox/memory` |
//! | `sandbox/child-needs` | A child process is OOM-killed every second while its memory limit is lower than this |

use std::{collections::BTreeMap, fmt::Write as _, io::Write as _, sync::Arc, time::Instant};

use flate2::{Compression, write::GzEncoder};
use http_body_util::Full;
use hyper::{Request, Response, body::Bytes};
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio_rustls::TlsAcceptor;

use super::{Api, Authority, Shared, Testbed, items, objects::thousandths, server::Server, text};

/// Serves the kubelets of any number of nodes.
#[derive(Clone)]
pub struct Cadvisor {
    api: Api,
    tls: TlsAcceptor,
    /// By token, the user who may read `nodes/metrics` with it, if there is one.
    callers: Shared<BTreeMap<String, Option<String>>>,
}

/// The counters of each container, by its cgroup.
type Counters = BTreeMap<String, (Instant, [f64; 4])>;

impl Testbed {
    /// The kubelets' certificate is from the cluster's CA, or else from one that nobody knows.
    pub fn cadvisor(&self, is_trusted: bool) -> Cadvisor {
        let authority = if is_trusted { &self.control_plane.authority } else { &Authority::new() };
        Cadvisor { api: self.api.clone(), tls: authority.acceptor("127.0.0.1"), callers: Arc::default() }
    }

    /// Gives a node a kubelet address, at which the signals of its pods are served.
    pub fn serve_signals(&self, cadvisor: &Cadvisor, node: &str) {
        let (kubelets, name, counters) =
            (self.kubelets.clone(), node.to_owned(), Mutex::new(Counters::new()));
        let status = cadvisor.serve(move || {
            let pods = kubelets.running_where(|pod| pod["spec"]["nodeName"] == name);
            pods.iter().map(|pod| series_of(pod, &mut counters.lock())).collect()
        });
        self.api.patch(&format!("/api/v1/nodes/{node}/status"), json!({"status": status}));
    }
}

impl Cadvisor {
    /// Returns the fields of a node's status that lead to the new server.
    pub fn serve(&self, page: impl Fn() -> String + Send + Sync + 'static) -> Value {
        let (this, page) = (self.clone(), Arc::new(page));
        let server = Server::start(&self.api.runtime, Some(self.tls.clone()), move |request| {
            let (this, page, request) = (this.clone(), page.clone(), request.map(drop));
            async move {
                let reply = Response::builder();
                match this.is_allowed(&request).await {
                    true if request.uri() == "/metrics/cadvisor" => {
                        let mut gzip = GzEncoder::new(Vec::new(), Compression::default());
                        gzip.write_all(page().as_bytes()).unwrap();
                        reply
                            .header("content-encoding", "gzip")
                            .body(Full::<Bytes>::from(gzip.finish().unwrap()))
                    }
                    _ => reply.status(403).body(Full::default()),
                }
                .unwrap()
            }
        });
        let addresses = json!([{"type": "InternalIP", "address": "127.0.0.1"}]);
        json!({"addresses": addresses, "daemonEndpoints": {"kubeletEndpoint": {"Port": server.port}}})
    }

    /// Each token that a kubelet has been sent, with its user.
    pub fn callers(&self) -> BTreeMap<String, Option<String>> {
        self.callers.lock().clone()
    }

    async fn is_allowed(&self, request: &Request<()>) -> bool {
        let header = request.headers().get("authorization").map_or("", |value| value.to_str().unwrap());
        let token = header.trim_start_matches("Bearer ");
        if self.callers.lock().get(token).is_some_and(Option::is_some) {
            return true;
        }
        let review = async |path, spec| {
            self.api.call("POST", path, &json!({"spec": spec})).await.unwrap_or_default()["status"].take()
        };
        let user =
            review("/apis/authentication.k8s.io/v1/tokenreviews", json!({"token": token})).await["user"]
                .take();
        let attributes = json!({"verb": "get", "resource": "nodes", "subresource": "metrics"});
        let spec =
            json!({"user": user["username"], "groups": user["groups"], "resourceAttributes": attributes});
        let is_allowed =
            review("/apis/authorization.k8s.io/v1/subjectaccessreviews", spec).await["allowed"] == true;
        self.callers.lock().insert(token.into(), is_allowed.then(|| text(&user["username"]).into()));
        is_allowed
    }
}

fn series_of(pod: &Value, counters: &mut Counters) -> String {
    let (metadata, mut lines) = (&pod["metadata"], String::new());
    let stated = |key: &str| thousandths(&metadata["annotations"][format!("sandbox/{key}")]);
    for status in items(&pod["status"]["containerStatuses"]) {
        let limit =
            |resource: &str| status["resources"]["limits"].get(resource).map_or(f64::INFINITY, thousandths);
        let id = format!(
            "/kubepods/pod{}/{}-{}",
            text(&metadata["uid"]),
            text(&status["name"]),
            status["restartCount"]
        );
        let (last, [cpu, periods, throttled, kills]) =
            counters.entry(id.clone()).or_insert((Instant::now(), [0.0; 4]));
        let seconds = std::mem::replace(last, Instant::now()).elapsed().as_secs_f64();
        *cpu += seconds * stated("wants-cpu").max(stated("cpu")).min(limit("cpu")) / 1000.0;
        *periods += 10.0 * seconds;
        *throttled += if stated("wants-cpu") > limit("cpu") { 10.0 * seconds } else { 0.0 };
        *kills += if stated("child-needs") > limit("memory") { seconds } else { 0.0 };
        let peak =
            stated("peak").max(stated("memory")).max(stated("child-needs").min(limit("memory"))) / 1000.0;
        let mut values = vec![
            ("cpu_usage_seconds_total", *cpu),
            ("oom_events_total", kills.floor()),
            ("memory_max_usage_bytes", peak),
            ("memory_cache", 0.0),
            ("memory_rss", stated("memory") / 1000.0),
        ];
        if limit("cpu").is_finite() {
            values.extend([
                ("cpu_cfs_periods_total", periods.floor()),
                ("cpu_cfs_throttled_periods_total", throttled.floor()),
            ]);
        }
        let labels = format!(
            "container={},id={id:?},namespace={},pod={}",
            status["name"], metadata["namespace"], metadata["name"]
        );
        for (name, value) in values {
            writeln!(lines, "container_{name}{{{labels}}} {value:e} {}", Timestamp::now().as_millisecond())
                .unwrap();
        }
    }
    lines
}
