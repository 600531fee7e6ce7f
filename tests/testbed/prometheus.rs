//! A real Prometheus, filled by remote write, behind a TLS proxy that checks credentials.

use std::{collections::BTreeMap, fs, ops::Range, path::PathBuf, process::Command, sync::Arc};

use http_body_util::BodyExt;
use hyper::{Request, body::Incoming};
use jiff::Timestamp;
use parking_lot::Mutex;

use super::{
    Api, Shared, Testbed, programs,
    server::{Server, json_response},
    wait_for,
};

pub struct Prometheus {
    /// The URL of the proxy, which serves Prometheus under a base path.
    pub url: String,
    pub ca_file: PathBuf,
    /// A client that reaches Prometheus directly, without the proxy.
    pub api: Api,
    required_headers: Shared<Option<BTreeMap<String, String>>>,
}

impl Testbed {
    /// Starts Prometheus. Its proxy answers 503 until [`Prometheus::admit`] is called.
    pub fn start_prometheus(&self, flags: &[&str]) -> Prometheus {
        self.start_prometheus_with("{}", flags)
    }

    pub fn start_prometheus_with(&self, configuration: &str, flags: &[&str]) -> Prometheus {
        let port = self.processes.port();
        fs::write(self.scratch().join("prometheus.yml"), configuration).unwrap();
        let mut command = Command::new(programs::prometheus());
        command.current_dir(self.scratch()).env_clear().args(flags);
        command
            .args(["--web.enable-remote-write-receiver", &format!("--web.listen-address=127.0.0.1:{port}")]);
        // Prometheus accepts only samples that are at most half a block duration older than its newest sample.
        command.args(["--storage.tsdb.min-block-duration=30d", "--storage.tsdb.max-block-duration=30d"]);
        self.processes.keep(&mut command, "prometheus.log");

        let api = Api::plain(port, self.runtime.handle());
        let client = api.client.clone();
        wait_for("Prometheus", || {
            self.processes.assert_all_running();
            api.try_get("/-/ready")
        });

        let required_headers: Shared<Option<BTreeMap<String, String>>> = Arc::new(Mutex::new(None));
        let (authority, required) = (&self.control_plane.authority, required_headers.clone());
        let proxy = Server::start(
            &api.runtime,
            Some(authority.acceptor("127.0.0.1")),
            move |request: Request<Incoming>| {
                let (client, (mut head, body)) = (client.clone(), request.into_parts());
                let has =
                    |(name, value): (&String, &String)| head.headers.get(name).is_some_and(|it| it == value);
                let is_admitted = required.lock().as_ref().map(|headers| headers.iter().all(has));
                async move {
                    match (is_admitted, head.uri.to_string().strip_prefix("/base")) {
                        (None, _) => json_response(503, ""),
                        (Some(false), _) => json_response(401, ""),
                        (_, None) => json_response(404, ""),
                        (_, Some(path)) => {
                            head.uri = path.parse().unwrap();
                            let body = body.collect().await.unwrap().to_bytes();
                            client.send(Request::from_parts(head, body.into())).await.unwrap()
                        }
                    }
                }
            },
        );
        let ca_file = self.scratch().join("prometheus-ca.pem");
        fs::write(&ca_file, authority.pem()).unwrap();
        Prometheus { url: format!("https://127.0.0.1:{}/base/", proxy.port), ca_file, api, required_headers }
    }
}

impl Prometheus {
    /// Makes the proxy forward requests that have these headers, and answer others with 401.
    pub fn admit(&self, headers: &[(&str, &str)]) {
        *self.required_headers.lock() =
            Some(headers.iter().map(|(name, value)| ((*name).into(), (*value).into())).collect());
    }

    /// Runs an instant query and returns its series. Panics if the query is invalid.
    pub fn query(&self, query: &str) -> Vec<serde_json::Value> {
        let encoded = form_urlencoded::Serializer::new(String::new()).append_pair("query", query).finish();
        super::items(&self.api.get(&format!("/api/v1/query?{encoded}"))["data"]["result"]).to_vec()
    }

    /// Records constant usage for a pod's container `app`, with kube-prometheus's labels, over a range of hours ago.
    pub fn record_usage(&self, pod: &str, hours_ago: Range<i64>, cores: f64, bytes: i64) {
        let labels =
            [("container", "app"), ("job", "kubelet"), ("metrics_path", "/metrics/cadvisor"), ("pod", pod)];
        self.record("container_cpu_usage_seconds_total", &labels, &hours_ago, |seconds| {
            cores * seconds as f64
        });
        self.record("container_memory_working_set_bytes", &labels, &hours_ago, |_| bytes as f64);
    }

    pub fn record(
        &self,
        name: &str,
        labels: &[(&str, &str)],
        hours_ago: &Range<i64>,
        value: impl Fn(i64) -> f64,
    ) {
        self.record_seconds(name, labels, hours_ago.start * 3600..hours_ago.end * 3600, value);
    }

    /// Records a series in the namespace `default`, with a sample every 30 s. `value` gets the
    /// seconds since the first sample.
    pub fn record_seconds(
        &self,
        name: &str,
        labels: &[(&str, &str)],
        seconds_ago: Range<i64>,
        value: impl Fn(i64) -> f64,
    ) {
        let labels: BTreeMap<_, _> =
            [("__name__", name), ("namespace", "default")].iter().chain(labels).copied().collect();
        let mut series = Vec::new();
        for (name, value) in labels {
            series.extend(field(1, &[field(1, name.as_bytes()), field(2, value.as_bytes())].concat()));
        }
        let start = Timestamp::now().as_second() - seconds_ago.end;
        for seconds in (0..=seconds_ago.end - seconds_ago.start).step_by(30) {
            let time = varint((start + seconds) as usize * 1000);
            series.extend(field(2, &[&[0x09][..], &value(seconds).to_le_bytes(), &[0x10], &time].concat()));
        }
        let body = snap::raw::Encoder::new().compress_vec(&field(1, &series)).unwrap();
        let request = Request::post("/api/v1/write").header("content-encoding", "snappy").body(body).unwrap();
        self.api.runtime.block_on(self.api.client.request_text(request)).unwrap();
    }
}

/// A length-delimited field of a protocol buffer.
fn field(number: u8, content: &[u8]) -> Vec<u8> {
    [&[number << 3 | 2], &varint(content.len())[..], content].concat()
}

fn varint(number: usize) -> Vec<u8> {
    if number < 0x80 { vec![number as u8] } else { [vec![number as u8 | 0x80], varint(number >> 7)].concat() }
}
