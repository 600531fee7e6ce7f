//! `metrics.k8s.io`, served through the API server's aggregation layer.
//!
//! Each container of a running pod uses what the pod's annotations `sandbox/cpu` and
//! `sandbox/memory` say. A pod with neither has no metrics.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use http_body_util::Full;
use hyper::body::Bytes;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{
    Api, Kubelets, items,
    pki::Authority,
    server::{Server, json_response},
    wait_for,
};

pub struct Metrics {
    broken: Arc<AtomicBool>,
}

const ROOT: &str = "/apis/metrics.k8s.io/v1beta1";

impl Metrics {
    pub(super) fn start(api: &Api, authority: &Authority, kubelets: &Kubelets) -> Self {
        let metrics = Self { broken: Arc::default() };
        let (kubelets, broken) = (kubelets.clone(), metrics.broken.clone());
        let server = Server::start(
            &api.runtime,
            Some(authority.acceptor("metrics.kube-system.svc")),
            move |request| {
                let (status, body) = answer(request.uri().path(), &kubelets, broken.load(Ordering::SeqCst));
                async move { json_response::<Full<Bytes>>(status, body) }
            },
        );

        // Endpoints may not hold a loopback address, but an ExternalName may.
        let service = json!({"metadata": {"name": "metrics"}, "spec": {"type": "ExternalName", "externalName": "127.0.0.1"}});
        api.post("/api/v1/namespaces/kube-system/services", &service).unwrap();
        let registration = json!({
            "metadata": {"name": "v1beta1.metrics.k8s.io"},
            "spec": {
                "group": "metrics.k8s.io", "version": "v1beta1", "groupPriorityMinimum": 100, "versionPriority": 100,
                "service": {"namespace": "kube-system", "name": "metrics", "port": server.port},
                "caBundle": authority.bundle(),
            },
        });
        api.post("/apis/apiregistration.k8s.io/v1/apiservices", &registration).unwrap();
        wait_for("the metrics API", || api.try_get(ROOT));
        metrics
    }

    /// While broken, every list of usage fails with 503.
    pub fn set_broken(&self, broken: bool) {
        self.broken.store(broken, Ordering::SeqCst);
    }
}

fn answer(path: &str, kubelets: &Kubelets, broken: bool) -> (u16, Value) {
    let namespace = match path
        .strip_prefix(ROOT)
        .map(|rest| rest.split('/').skip(1).collect::<Vec<_>>())
        .as_deref()
    {
        Some([]) => {
            let pods = json!({"name": "pods", "singularName": "", "namespaced": true, "kind": "PodMetrics", "verbs": ["list"]});
            return (
                200,
                json!({"kind": "APIResourceList", "apiVersion": "v1", "groupVersion": "metrics.k8s.io/v1beta1", "resources": [pods]}),
            );
        }
        Some(_) if broken => {
            return (503, json!({"kind": "Status", "code": 503, "message": "metrics-server is down"}));
        }
        Some(["pods"]) => None,
        Some(["namespaces", namespace, "pods"]) => Some((*namespace).to_owned()),
        _ => return (404, json!({"kind": "Status", "code": 404})),
    };
    let pods = kubelets.running();
    let in_scope =
        pods.iter().filter(|pod| namespace.as_ref().is_none_or(|it| pod["metadata"]["namespace"] == **it));
    let usage: Vec<_> = in_scope.filter_map(usage).collect();
    (
        200,
        json!({"kind": "PodMetricsList", "apiVersion": "metrics.k8s.io/v1beta1", "metadata": {}, "items": usage}),
    )
}

fn usage(pod: &Value) -> Option<Value> {
    let metadata = &pod["metadata"];
    let stated = |resource: &str| {
        Some((resource.to_owned(), metadata["annotations"].get(format!("sandbox/{resource}"))?.clone()))
    };
    let usage: serde_json::Map<_, _> = ["cpu", "memory"].into_iter().filter_map(stated).collect();
    let sidecars = items(&pod["spec"]["initContainers"]).iter().filter(|it| it["restartPolicy"] == "Always");
    let containers = sidecars
        .chain(items(&pod["spec"]["containers"]))
        .map(|it| json!({"name": it["name"], "usage": usage}));
    (!usage.is_empty()).then(|| {
        json!({
            "metadata": {"namespace": metadata["namespace"], "name": metadata["name"], "labels": metadata["labels"]},
            "timestamp": Timestamp::from_second(Timestamp::now().as_second()).unwrap(),
            "window": "15s",
            "containers": containers.collect::<Vec<_>>(),
        })
    })
}
