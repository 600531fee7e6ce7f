//! A real Prometheus, filled by remote write, behind a TLS gate that checks credentials.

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
    /// The gate, which serves Prometheus under a base path.
    pub url: String,
    pub ca_file: PathBuf,
    /// Prometheus itself.
    pub api: Api,
    demanded: Shared<Option<BTreeMap<String, String>>>,
}

impl Testbed {
    /// The gate answers 503 until [`Prometheus::admit`].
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
        // Samples may be up to half of this older than the newest.
        command.args(["--storage.tsdb.min-block-duration=30d", "--storage.tsdb.max-block-duration=30d"]);
        self.processes.keep(&mut command, "prometheus.log");

        let api = Api::plain(port, self.runtime.handle());
        let client = api.client.clone();
        wait_for("Prometheus", || {
            self.processes.assert_all_running();
            api.try_get("/-/ready")
        });

        let demanded: Shared<Option<BTreeMap<String, String>>> = Arc::new(Mutex::new(None));
        let (authority, rule) = (&self.control_plane.authority, demanded.clone());
        let gate = Server::start(
            &api.runtime,
            Some(authority.acceptor("127.0.0.1")),
            move |request: Request<Incoming>| {
                let (client, (mut head, body)) = (client.clone(), request.into_parts());
                let has =
                    |(name, value): (&String, &String)| head.headers.get(name).is_some_and(|it| it == value);
                let is_admitted = rule.lock().as_ref().map(|headers| headers.iter().all(has));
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
        Prometheus { url: format!("https://127.0.0.1:{}/base/", gate.port), ca_file, api, demanded }
    }
}

impl Prometheus {
    /// Opens the gate to requests with these headers.
    pub fn admit(&self, headers: &[(&str, &str)]) {
        *self.demanded.lock() =
            Some(headers.iter().map(|(name, value)| ((*name).into(), (*value).into())).collect());
    }

    /// The series of an instant query, which must be valid.
    pub fn query(&self, query: &str) -> Vec<serde_json::Value> {
        let encoded = form_urlencoded::Serializer::new(String::new()).append_pair("query", query).finish();
        super::items(&self.api.get(&format!("/api/v1/query?{encoded}"))["data"]["result"]).to_vec()
    }

    /// Records a steady container `app` as kube-prometheus would, between so many hours ago.
    pub fn record_usage(&self, pod: &str, hours_ago: Range<i64>, cores: f64, bytes: i64) {
        let labels =
            [("container", "app"), ("job", "kubelet"), ("metrics_path", "/metrics/cadvisor"), ("pod", pod)];
        self.record("container_cpu_usage_seconds_total", &labels, &hours_ago, |seconds| {
            cores * seconds as f64
        });
        self.record("container_memory_working_set_bytes", &labels, &hours_ago, |_| bytes as f64);
    }

    /// A series of the namespace `default`, scraped every 30 s. `value` is given the seconds since its start.
    pub fn record(
        &self,
        name: &str,
        labels: &[(&str, &str)],
        hours_ago: &Range<i64>,
        value: impl Fn(i64) -> f64,
    ) {
        let labels: BTreeMap<_, _> =
            [("__name__", name), ("namespace", "default")].iter().chain(labels).copied().collect();
        let mut series = Vec::new();
        for (name, value) in labels {
            series.extend(field(1, &[field(1, name.as_bytes()), field(2, value.as_bytes())].concat()));
        }
        let start = Timestamp::now().as_second() - hours_ago.end * 3600;
        for seconds in (0..=(hours_ago.end - hours_ago.start) * 3600).step_by(30) {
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
