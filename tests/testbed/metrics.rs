//! `metrics.k8s.io` and `external.metrics.k8s.io`, served through the API server's aggregation layer.
//!
//! | Annotation on the pod | Effect |
//! |---|---|
//! | `sandbox/cpu`, `sandbox/memory` | What each running container uses. A pod with neither has no metrics |
//! | `sandbox/sampled-at` | A time, which every sample then carries; or `never`, to leave the pod out |
//!
//! A container that is down has no sample.

use std::{collections::BTreeSet, sync::Arc};

use http_body_util::Full;
use hyper::{Uri, body::Bytes};
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{
    Api, Kubelets, Shared, items, kills,
    pki::Authority,
    runtime,
    server::{Server, json_response},
    text, wait_for,
};

pub struct Metrics {
    state: Shared<State>,
    /// What an APIService needs to reach the server.
    registration: Value,
}

#[derive(Default)]
struct State {
    is_broken: bool,
    stopped_at: Option<Timestamp>,
    source: Option<Box<Source>>,
    times_served: BTreeSet<String>,
}

type Source = dyn Fn(&Value, Timestamp) -> Option<Value> + Send;

impl Metrics {
    pub(super) fn start(api: &Api, authority: &Authority, kubelets: &Kubelets) -> Self {
        let state = Arc::new(Mutex::default());
        let (kubelets, shared) = (kubelets.clone(), state.clone());
        let server = Server::start(
            &api.runtime,
            Some(authority.acceptor("metrics.kube-system.svc")),
            move |request| {
                let (status, body) = answer(request.uri(), &kubelets, &mut shared.lock());
                async move { json_response::<Full<Bytes>>(status, body) }
            },
        );

        // Endpoints may not hold a loopback address, but an ExternalName may.
        let service = json!({"metadata": {"name": "metrics"}, "spec": {"type": "ExternalName", "externalName": "127.0.0.1"}});
        api.post("/api/v1/namespaces/kube-system/services", &service).unwrap();
        let registration = json!({
            "version": "v1beta1", "groupPriorityMinimum": 100, "versionPriority": 100, "caBundle": authority.bundle(),
            "service": {"namespace": "kube-system", "name": "metrics", "port": server.port},
        });
        let metrics = Self { state, registration };
        metrics.register(api, "metrics.k8s.io");
        metrics
    }

    /// Registers the external metrics API. Its metric `cpu` labels each value with its pod. Its metric `memory` has no
    /// pod label, and answers only a query that selects one pod.
    pub fn serve_external(&self, api: &Api) {
        self.register(api, "external.metrics.k8s.io");
    }

    /// While broken, every list of usage fails with 503.
    pub fn set_broken(&self, broken: bool) {
        self.state.lock().is_broken = broken;
    }

    /// Freezes the sample time, so that every later list repeats the same samples.
    pub fn stop_the_clock(&self) {
        self.state.lock().stopped_at = Some(Timestamp::now());
    }

    /// Gets each pod's `PodMetrics` from `source` instead of from the pod's annotations.
    #[allow(dead_code, reason = "the sandbox does not use it")]
    pub fn use_source(&self, source: impl Fn(&Value, Timestamp) -> Option<Value> + Send + 'static) {
        self.state.lock().source = Some(Box::new(source));
    }

    /// The number of distinct sample times served so far. A pod that ran the whole time has had this many samples read.
    pub fn samples_served(&self) -> usize {
        self.state.lock().times_served.len()
    }

    pub fn register(&self, api: &Api, group: &str) {
        let mut service =
            json!({"metadata": {"name": format!("v1beta1.{group}")}, "spec": self.registration});
        service["spec"]["group"] = group.into();
        api.post("/apis/apiregistration.k8s.io/v1/apiservices", &service).unwrap();
        wait_for(group, || api.try_get(&format!("/apis/{group}/v1beta1")));
    }
}

fn answer(uri: &Uri, kubelets: &Kubelets, state: &mut State) -> (u16, Value) {
    let not_found = (404, json!({"kind": "Status", "code": 404, "message": "there is no such metric"}));
    let (group, namespace, resource) = match uri.path().split('/').skip(1).collect::<Vec<_>>()[..] {
        ["apis", group, "v1beta1"] => {
            let pods = json!({"name": "pods", "singularName": "", "namespaced": true, "kind": "PodMetrics", "verbs": ["list"]});
            let (version, resources) =
                (format!("{group}/v1beta1"), Vec::from_iter((group == "metrics.k8s.io").then_some(pods)));
            return (
                200,
                json!({"kind": "APIResourceList", "apiVersion": "v1", "groupVersion": version, "resources": resources}),
            );
        }
        _ if state.is_broken => {
            return (503, json!({"kind": "Status", "code": 503, "message": "metrics-server is down"}));
        }
        ["apis", group, _, resource] => (group, None, resource),
        ["apis", group, _, "namespaces", namespace, resource] => (group, Some(namespace), resource),
        _ => return not_found,
    };
    let is_in_scope = |pod: &Value| namespace.is_none_or(|it| pod["metadata"]["namespace"] == it);
    let now = state.stopped_at.unwrap_or_else(Timestamp::now);
    let source = state.source.as_deref().unwrap_or(&usage);
    let mut usage = kubelets.map_running(|pod| is_in_scope(pod).then(|| source(pod, now)).flatten());
    // As metrics-server does.
    usage.sort_by_cached_key(|pod| ["namespace", "name"].map(|key| text(&pod["metadata"][key]).to_owned()));
    state.times_served.extend(usage.first().map(|pod| text(&pod["timestamp"]).to_owned()));
    match (group, resource) {
        ("metrics.k8s.io", "pods") => {
            return (
                200,
                json!({"kind": "PodMetricsList", "apiVersion": "metrics.k8s.io/v1beta1", "metadata": {}, "items": usage}),
            );
        }
        ("external.metrics.k8s.io", "cpu") => {}
        ("external.metrics.k8s.io", "memory") => {
            usage.retain(|pod| {
                uri.to_string().ends_with(&format!("=pod%3D{}", text(&pod["metadata"]["name"])))
            });
        }
        _ => return not_found,
    }
    let values = usage.iter().flat_map(|pod| {
        items(&pod["containers"]).iter().map(move |container| {
            let pod_label = if resource == "cpu" { "pod" } else { "unrelated" };
            let labels = json!({"name": container["name"], pod_label: pod["metadata"]["name"]});
            json!({"metricLabels": labels, "timestamp": pod["timestamp"], "value": container["usage"][resource]})
        })
    });
    (200, json!({"kind": "ExternalMetricValueList", "items": values.collect::<Value>()}))
}

fn usage(pod: &Value, now: Timestamp) -> Option<Value> {
    let metadata = &pod["metadata"];
    let stated = |resource: &str| {
        Some((resource.to_owned(), metadata["annotations"].get(format!("sandbox/{resource}"))?.clone()))
    };
    let usage: serde_json::Map<_, _> = ["cpu", "memory"].into_iter().filter_map(stated).collect();
    let now = match metadata["annotations"]["sandbox/sampled-at"].as_str() {
        Some("never") => return None,
        Some(time) => time.parse().expect("sandbox/sampled-at"),
        None => now,
    };
    let running = runtime::containers(pod).filter(|(_, list, at)| !kills::is_down(&pod["status"][list][at]));
    let containers: Vec<_> = running.map(|(it, ..)| json!({"name": it["name"], "usage": usage})).collect();
    (!usage.is_empty() && !containers.is_empty()).then(|| {
        json!({
            "metadata": {"namespace": metadata["namespace"], "name": metadata["name"], "labels": metadata["labels"]},
            "timestamp": Timestamp::from_second(now.as_second()).unwrap(),
            "window": "15s",
            "containers": containers,
        })
    })
}
