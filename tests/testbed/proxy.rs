//! A proxy between the daemon and the API server that injects faults and records requests.

use std::{fs, path::PathBuf, sync::Arc};

use http_body_util::BodyExt;
use hyper::{Request, Response, body::Incoming};
use kube::client::Body;
use parking_lot::Mutex;
use serde_json::json;

use super::{
    Api, Shared, Testbed, control_plane,
    server::{Server, json_response},
};

pub struct Proxy {
    /// A kubeconfig that connects through the proxy, as the shipped ServiceAccount.
    pub kubeconfig: PathBuf,
    rule: Shared<Rule>,
    requests: Shared<Vec<String>>,
    server: Server,
}

/// Chooses how to handle a request from its path and query.
type Rule = Box<dyn FnMut(&str) -> Handling + Send>;

pub enum Handling {
    Forward,
    /// Forward with this path and query instead.
    ForwardAs(String),
    /// Answer with a `Status` of this code.
    Refuse(u16),
    /// Accept the watch, and then send an error event of this code.
    EndWatch(u16),
    /// Neither forward nor answer.
    Hang,
    /// Forward, and never pass the answer on.
    Swallow,
    /// Answer with status 200 and this body.
    Answer(&'static str),
}

impl Testbed {
    pub fn proxy(&self) -> Proxy {
        let upstream = Api::new(&self.kubeconfig_of("plimsoll", "plimsoll"), &self.api.runtime);
        let rule: Shared<Rule> = Arc::new(Mutex::new(Box::new(|_| Handling::Forward)));
        let requests = Shared::<Vec<String>>::default();
        let (choose, seen) = (rule.clone(), requests.clone());
        let server = Server::start(&self.api.runtime, None, move |request| {
            let target = request.uri().to_string();
            seen.lock().push(format!("{} {target}", request.method()));
            let handling = choose.lock()(&target);
            handle(upstream.clone(), request, handling)
        });
        let kubeconfig = self.scratch().join(format!("proxy-{}.kubeconfig", server.port));
        let cluster = json!({"server": format!("http://127.0.0.1:{}", server.port)});
        fs::write(&kubeconfig, control_plane::kubeconfig(cluster, "unused")).unwrap();
        Proxy { kubeconfig, rule, requests, server }
    }
}

impl Proxy {
    pub fn set_rule(&self, rule: impl FnMut(&str) -> Handling + Send + 'static) {
        *self.rule.lock() = Box::new(rule);
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.server.port)
    }

    /// Breaks every open connection, watches included.
    pub fn cut(&self) {
        self.server.cut();
    }

    /// Every request so far, as `METHOD /path?query`.
    pub fn requests(&self) -> Vec<String> {
        self.requests.lock().clone()
    }

    /// The number of requests so far that contain `text`.
    pub fn count(&self, text: &str) -> usize {
        self.requests.lock().iter().filter(|request| request.contains(text)).count()
    }
}

async fn handle(upstream: Api, request: Request<Incoming>, handling: Handling) -> Response<Body> {
    let status =
        |code: u16| json!({"kind": "Status", "status": "Failure", "code": code, "message": "injected fault"});
    let (mut head, body) = request.into_parts();
    match handling {
        Handling::Forward | Handling::Swallow => {}
        Handling::Hang => return std::future::pending().await,
        Handling::Answer(text) => return json_response(200, text),
        Handling::ForwardAs(ref target) => head.uri = target.parse().unwrap(),
        Handling::Refuse(code) => return json_response(code, status(code)),
        Handling::EndWatch(code) => {
            return json_response(200, format!("{}\n", json!({"type": "ERROR", "object": status(code)})));
        }
    }
    for header in ["authorization", "host"] {
        head.headers.remove(header);
    }
    let body = body.collect().await.map(|body| body.to_bytes()).unwrap_or_default();
    let forwarded = upstream.client.send(Request::from_parts(head, body.into())).await;
    if matches!(handling, Handling::Swallow) {
        std::future::pending::<()>().await;
    }
    forwarded.unwrap_or_else(|_| json_response(502, status(502)))
}
