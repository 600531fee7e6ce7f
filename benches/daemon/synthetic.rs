//! A list-and-watch source that makes up a large cluster as it is asked for it, over plain HTTP.
//!
//! It serves pods, nodes, workloads, VPAs, checkpoints and usage. Everything else, such as the
//! Lease and the settings, is passed on to the test cluster.

use std::{
    collections::BTreeMap,
    fs,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use base64::prelude::*;
use futures_util::stream;
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::{
    Request, Response,
    body::{Bytes, Frame, Incoming},
};
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use crate::{
    Source,
    kubelets::{self, PodOnNode},
    testbed::{Api, Testbed, control_plane::kubeconfig, objects::Object, server::Server},
    workload::{self, App, OLD_REVISIONS, PODS_PER_NODE, REPLICAS, RIGHT, UID, WRITTEN},
};

type Body = UnsyncBoxBody<Bytes, kube::Error>;

pub struct Synthetic {
    state: Arc<State>,
    kubeconfig: PathBuf,
}

struct State {
    upstream: Api,
    apps: usize,
    started: Timestamp,
    /// The current revision, and the size of its pods.
    revision: Mutex<(usize, f64)>,
    statuses: Mutex<BTreeMap<usize, Value>>,
    /// By node, the fields of its status that lead to its kubelet.
    kubelets: Mutex<Vec<Value>>,
    watches: BTreeMap<&'static str, Watch>,
}

struct Watch {
    sender: mpsc::Sender<String>,
    receiver: Arc<tokio::sync::Mutex<mpsc::Receiver<String>>>,
}

impl Synthetic {
    pub fn new(bed: &Testbed, pods: usize) -> Self {
        let watch = |plural| {
            let (sender, receiver) = mpsc::channel(16);
            (plural, Watch { sender, receiver: Arc::new(receiver.into()) })
        };
        let state = Arc::new(State {
            upstream: Api::new(&bed.kubeconfig_of("plimsoll", "plimsoll"), &bed.api.runtime),
            apps: pods / REPLICAS,
            started: Timestamp::from_second(Timestamp::now().as_second()).unwrap(),
            revision: Mutex::new((OLD_REVISIONS, RIGHT)),
            statuses: Mutex::default(),
            kubelets: Mutex::default(),
            watches: ["pods", "nodes", "deployments", "replicasets", "verticalpodautoscalers"]
                .map(watch)
                .into(),
        });
        let cadvisor = bed.cadvisor(true);
        for node in 0..pods / PODS_PER_NODE {
            let shared = state.clone();
            let kubelet = cadvisor.serve(move || kubelets::page(&shared.pods_on(node)));
            state.kubelets.lock().push(kubelet);
        }
        let shared = state.clone();
        let server = Server::start(&bed.api.runtime, None, move |request| shared.clone().answer(request));
        let path = bed.scratch().join("synthetic.kubeconfig");
        fs::write(
            &path,
            kubeconfig(json!({"server": format!("http://127.0.0.1:{}", server.port), "certificate-authority-data": BASE64_STANDARD.encode(bed.server().1)}), "unused"),
        )
        .unwrap();
        eprintln!("{pods} synthetic pods of {} bytes", state.pods(App(0), (0, RIGHT))[0].len());
        Self { state, kubeconfig: path }
    }

    /// Replaces every pod by one of a new ReplicaSet, and returns when the daemon has read nearly all of that.
    pub fn roll_out(&self, share: f64) {
        let state = &self.state;
        let old = *state.revision.lock();
        let new = (old.0 + 1, share);
        for app in (0..state.apps).map(App) {
            let set = |revision| replica_set(app, revision, new.0);
            let [gone, come] = [("DELETED", old), ("ADDED", new)].map(|(kind, revision)| {
                state.pods(app, revision).iter().map(|pod| event(kind, pod)).collect::<String>()
            });
            let sets = [("ADDED", new.0), ("MODIFIED", old.0), ("DELETED", old.0 - OLD_REVISIONS)];
            state.send("replicasets", sets.map(|(kind, revision)| event(kind, &set(revision))).concat());
            state.send("pods", come + &gone);
        }
        *state.revision.lock() = new;
    }

    pub fn replace_a_pod(&self, app: App) {
        let pod = &self.state.pods(app, *self.state.revision.lock())[0];
        self.state.send("pods", event("DELETED", pod) + &event("ADDED", pod));
    }
}

impl Source for Synthetic {
    fn kubeconfig(&self) -> PathBuf {
        self.kubeconfig.clone()
    }

    fn recommended(&self) -> usize {
        self.state.statuses.lock().len()
    }

    fn replica_set(&self, app: App) -> String {
        format!("{}-{}", app.name(), app.hash(self.state.revision.lock().0))
    }

    fn expire_watches(&self) {
        let expired =
            json!({"kind": "Status", "code": 410, "message": "too old resource version"}).to_string();
        self.state.watches.keys().for_each(|plural| self.state.send(plural, event("ERROR", &expired)));
    }

    fn strand_a_pod(&self, at: usize) -> Instant {
        let refusal = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable"});
        let pod = workload::large_pod(at).with("status.conditions", [refusal]);
        self.state.send("pods", event("ADDED", &stored(pod)));
        Instant::now()
    }
}

impl State {
    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Response<Body> {
        let (mut head, body) = request.into_parts();
        let body = body.collect().await.unwrap().to_bytes();
        let query: BTreeMap<_, _> =
            form_urlencoded::parse(head.uri.query().unwrap_or("").as_bytes()).collect();
        let path: Vec<_> = head.uri.path().split('/').collect();
        let reply = match (head.method.as_str(), &path[..]) {
            ("GET", [_, _, "metrics.k8s.io", ..]) => return self.usage(path.get(5).map(|it| it.to_string())),
            ("GET", [.., plural]) if query.contains_key("watch") && self.watches.contains_key(plural) => {
                return self.watch(plural).await;
            }
            ("GET", [.., plural]) if self.watches.contains_key(plural) || plural.ends_with("checkpoints") => {
                let from = query.get("continue").map_or(0, |token| token.parse().unwrap());
                tokio::task::block_in_place(|| self.page(plural, from, query["limit"].parse().unwrap()))
            }
            ("PATCH", [.., "verticalpodautoscalers", name, "status"]) => {
                let app = App::named(name).unwrap();
                self.statuses
                    .lock()
                    .insert(app.0, serde_json::from_slice::<Value>(&body).unwrap()["status"].take());
                self.watches["verticalpodautoscalers"]
                    .sender
                    .send(event("MODIFIED", &self.vpa(app)))
                    .await
                    .unwrap();
                self.vpa(app)
            }
            ("PUT", [.., "verticalpodautoscalercheckpoints", _]) | ("POST", [.., "events"]) => {
                String::from_utf8(body.into()).unwrap()
            }
            ("POST", [.., "eviction"]) => panic!("the daemon evicts {}, which has the right size", head.uri),
            _ => {
                ["authorization", "host"].into_iter().for_each(|name| drop(head.headers.remove(name)));
                let forwarded = self.upstream.client.send(Request::from_parts(head, body.into())).await;
                return forwarded.unwrap().map(BodyExt::boxed_unsync);
            }
        };
        Response::new(Full::from(reply).map_err(|never| match never {}).boxed_unsync())
    }

    fn page(&self, plural: &str, from: usize, limit: usize) -> String {
        let revision = *self.revision.lock();
        let objects = |at| match plural {
            "nodes" => vec![stored(workload::node(at, &self.kubelets.lock()[at]))],
            "pods" => self.pods(App(at), revision),
            "deployments" => vec![stored(App(at).deployment(revision.0, WRITTEN))],
            "replicasets" => {
                (0..=OLD_REVISIONS).map(|age| replica_set(App(at), revision.0 - age, revision.0)).collect()
            }
            "verticalpodautoscalers" => vec![self.vpa(App(at))],
            _ => App(at).checkpoints(self.started).map(stored).into(),
        };
        let end = if plural == "nodes" { self.apps * REPLICAS / PODS_PER_NODE } else { self.apps };
        let (mut page, mut next) = (Vec::new(), from);
        while next < end && page.len() < limit {
            page.extend(objects(next));
            next += 1;
        }
        let metadata = json!({"resourceVersion": "1", "continue": (next < end).then(|| next.to_string())});
        format!(r#"{{"metadata":{metadata},"items":[{}]}}"#, page.join(","))
    }

    async fn watch(&self, plural: &str) -> Response<Body> {
        let receiver = self.watches[plural].receiver.clone().lock_owned().await;
        let frames = stream::unfold(receiver, async |mut receiver| {
            let bookmark = || event("BOOKMARK", r#"{"metadata":{"resourceVersion":"1"}}"#);
            let lines = tokio::time::timeout(Duration::from_secs(60), receiver.recv()).await;
            Some((Ok(Frame::data(lines.unwrap_or_else(|_| Some(bookmark()))?.into())), receiver))
        });
        Response::new(StreamBody::new(frames).boxed_unsync())
    }

    fn usage(&self, namespace: Option<String>) -> Response<Body> {
        let (revision, now) = (self.revision.lock().0, Timestamp::now());
        let apps = (0..self.apps)
            .map(App)
            .filter(move |app| namespace.as_ref().is_none_or(|it| *it == app.namespace()));
        let items = apps.enumerate().map(move |(at, app)| {
            let labels = app.labels(Some(&app.hash(revision))).to_string();
            let pods: Vec<_> =
                (0..REPLICAS).map(|it| app.usage(&pod_name(app, revision, it), &labels, now)).collect();
            format!("{}{}", if at == 0 { "" } else { "," }, pods.join(","))
        });
        let parts = [r#"{"kind":"PodMetricsList","items":["#.to_owned()]
            .into_iter()
            .chain(items)
            .chain(["]}".into()]);
        Response::new(
            StreamBody::new(stream::iter(parts.map(|part| Ok(Frame::data(part.into()))))).boxed_unsync(),
        )
    }

    fn vpa(&self, app: App) -> String {
        let status = self.statuses.lock().get(&app.0).cloned().unwrap_or(json!({}));
        stored(app.vpa().with("status", status))
    }

    fn pods(&self, app: App, (revision, share): (usize, f64)) -> Vec<String> {
        let pod = app
            .running_pod(revision, share, self.started)
            .with("metadata.name", "@NAME")
            .with("spec.nodeName", "@NODE");
        let text = stored(pod);
        let (head, rest) = text.split_once("@NAME").unwrap();
        let (middle, tail) = rest.split_once("@NODE").unwrap();
        let nodes = self.apps * REPLICAS / PODS_PER_NODE;
        let node = |replica| workload::node_name((app.0 * REPLICAS + replica) % nodes);
        (0..REPLICAS)
            .map(|it| [head, &pod_name(app, revision, it), middle, &node(it), tail].concat())
            .collect()
    }

    fn pods_on(&self, node: usize) -> Vec<PodOnNode> {
        let (pods, revision) = (self.apps * REPLICAS, self.revision.lock().0);
        let on_node =
            (node..pods).step_by(pods / PODS_PER_NODE).map(|at| (App(at / REPLICAS), at % REPLICAS));
        on_node
            .map(|(app, replica)| PodOnNode {
                namespace: app.namespace(),
                name: pod_name(app, revision, replica),
                uid: UID.into(),
            })
            .collect()
    }

    fn send(&self, plural: &str, lines: String) {
        self.watches[plural].sender.blocking_send(lines).unwrap();
    }
}

fn pod_name(app: App, revision: usize, replica: usize) -> String {
    format!("{}-{}-{replica:05}", app.name(), app.hash(revision))
}

fn replica_set(app: App, revision: usize, current: usize) -> String {
    stored(app.replica_set(revision, WRITTEN, if revision == current { REPLICAS } else { 0 }, &json!(UID)))
}

fn stored(object: Object) -> String {
    object
        .with("metadata.uid", UID)
        .with("metadata.resourceVersion", "1")
        .with("metadata.generation", 1)
        .0
        .to_string()
}

fn event(kind: &str, object: &str) -> String {
    format!("{{\"type\":\"{kind}\",\"object\":{object}}}\n")
}
