//! The real `plimsoll` binary, run against the testbed.

use std::{
    fs,
    io::{self, Read, Write},
    net::TcpStream,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Output},
    sync::Arc,
    time::Duration,
};

use base64::prelude::*;
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, StreamOwned,
    pki_types::{CertificateDer, pem::PemObject},
};
use serde_json::json;

use super::{Testbed, objects, pki, processes, text, wait_for, wait_until};

pub const LEASE: &str = "/apis/coordination.k8s.io/v1/namespaces/plimsoll/leases/plimsoll";

pub struct Daemon {
    pub child: Child,
    pub log: PathBuf,
    pub http_port: u16,
    pub webhook_port: u16,
    pub dashboard_port: u16,
}

impl Testbed {
    /// Starts the daemon as the shipped ServiceAccount and behind the shipped Service, and waits
    /// until the API server calls it.
    pub fn start_daemon(&self) -> Daemon {
        let daemon = self.launch(&self.kubeconfig_of("plimsoll", "plimsoll"), &[]);
        self.connect(&daemon);
        daemon
    }

    /// As [`Self::start_daemon`], for an install in another namespace.
    pub fn start_daemon_in(&self, namespace: &str) -> Daemon {
        let daemon =
            self.launch_beside(&self.kubeconfig_of(namespace, "plimsoll"), &["--namespace", namespace]);
        self.connect(&daemon);
        daemon
    }

    /// Starts a daemon and returns at once. The Lease is deleted first, so that the daemon need not wait for a killed
    /// predecessor's Lease to expire. `{webhook}` and `{dashboard}` in an argument are replaced with those ports.
    pub fn launch(&self, kubeconfig: &Path, arguments: &[&str]) -> Daemon {
        let _ = self.api.try_delete(LEASE);
        self.launch_beside(kubeconfig, arguments)
    }

    /// As [`Self::launch`], but leaves the Lease alone, for a replica that runs beside another.
    pub fn launch_beside(&self, kubeconfig: &Path, arguments: &[&str]) -> Daemon {
        let mut command = Command::new(env!("CARGO_BIN_EXE_plimsoll"));
        command.env_clear().arg("run").arg("--kubeconfig").arg(kubeconfig);
        self.launch_as(command, arguments)
    }

    /// Starts `command`, which must end in `plimsoll run`, with free ports and a log file in the scratch folder.
    pub fn launch_as(&self, mut command: Command, arguments: &[&str]) -> Daemon {
        let [http_port, webhook_port, dashboard_port] = [(); 3].map(|()| self.processes.port());
        for (flag, port) in [("http", http_port), ("webhook", webhook_port), ("dashboard", dashboard_port)] {
            command.env(format!("PLIMSOLL_{}_LISTEN", flag.to_uppercase()), format!("127.0.0.1:{port}"));
        }
        command.env("PLIMSOLL_CREDENTIALS_DIR", self.scratch());
        command.args(arguments.iter().map(|argument| {
            argument
                .replace("{webhook}", &webhook_port.to_string())
                .replace("{dashboard}", &dashboard_port.to_string())
        }));
        let log = format!("plimsoll-{http_port}.log");
        let child = self.processes.spawn(&mut command, &log);
        Daemon { child, log: self.scratch().join(log), http_port, webhook_port, dashboard_port }
    }

    /// Runs a plimsoll command as an administrator, and returns its standard output.
    pub fn plimsoll(&self, arguments: &[&str]) -> String {
        let output = self.try_plimsoll(arguments);
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    pub fn try_plimsoll(&self, arguments: &[&str]) -> Output {
        let mut command = Command::new(env!("CARGO_BIN_EXE_plimsoll"));
        command.env_clear().env("AWS_EC2_METADATA_DISABLED", "true").env("KUBECONFIG", self.kubeconfig());
        command.env("PLIMSOLL_CREDENTIALS_DIR", self.scratch()).args(arguments).output().unwrap()
    }

    /// Routes the shipped Service to a daemon, in place of kube-proxy.
    pub fn connect(&self, daemon: &Daemon) {
        daemon.wait_until_ready();
        self.route_service_to(daemon.webhook_port);
        self.wait_for_admission(daemon);
    }

    pub(super) fn route_service_to(&self, port: u16) {
        let external = json!({"spec": {"type": "ExternalName", "externalName": "127.0.0.1"}});

        for kind in ["mutating", "validating"] {
            let path = format!("/apis/admissionregistration.k8s.io/v1/{kind}webhookconfigurations/plimsoll");
            let mut webhooks = self.api.get(&path)["webhooks"].take();
            let namespace = text(&webhooks[0]["clientConfig"]["service"]["namespace"]);
            self.api.patch(&format!("/api/v1/namespaces/{namespace}/services/plimsoll"), external.clone());
            for webhook in webhooks.as_array_mut().unwrap() {
                webhook["clientConfig"]["service"]["port"] = port.into();
            }
            self.api.patch(&path, json!({"webhooks": webhooks}));
        }
    }

    /// Waits until the API server calls both webhooks. A webhook configuration takes effect a
    /// moment after it is written.
    pub fn wait_for_admission(&self, daemon: &Daemon) {
        let pod = objects::object("v1", "Pod", "probe")
            .with("spec.containers", [json!({"name": "app", "image": "app"})]);
        for (route, object) in [("mutate", pod), ("validate", objects::vpa("probe", "Off"))] {
            wait_until("the API server's use of the webhook", true, || {
                let _ = self.dry_run(&object);
                daemon.metric(&format!("plimsoll_admission_duration_seconds_count{{route=\"{route}\"}}"))
                    > 0.0
            });
        }
    }

    /// Opens a TLS connection to the webhook, trusting only the `caBundle` of the webhook configuration.
    pub fn dial_webhook(&self, daemon: &Daemon) -> impl Read + Write + use<> {
        let configuration =
            self.api.get("/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/plimsoll");
        let bundle =
            BASE64_STANDARD.decode(text(&configuration["webhooks"][0]["clientConfig"]["caBundle"])).unwrap();
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(&bundle).map(Result::unwrap));
        let builder = ClientConfig::builder_with_provider(pki::provider())
            .with_safe_default_protocol_versions()
            .unwrap();
        let config = Arc::new(builder.with_root_certificates(roots).with_no_client_auth());
        let session = ClientConnection::new(config, "plimsoll.plimsoll.svc".try_into().unwrap()).unwrap();
        StreamOwned::new(session, dial(daemon.webhook_port).unwrap())
    }
}

impl Daemon {
    pub fn wait_until_ready(&self) {
        wait_until("/readyz", Some(200), || self.get(self.http_port, "/readyz").map(|(status, _)| status));
    }

    /// The status and the body, or `None` if nothing listens.
    pub fn get(&self, port: u16, path: &str) -> Option<(u16, String)> {
        Self::exchange(
            dial(port).ok()?,
            &format!("GET {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"),
        )
    }

    pub fn exchange(mut stream: impl Read + Write, request: &str) -> Option<(u16, String)> {
        stream.write_all(request.as_bytes()).ok()?;
        let mut reply = Vec::new();
        // It is not an error if the server closes the connection abruptly after its reply.
        let _ = stream.read_to_end(&mut reply);
        let reply = String::from_utf8(reply).ok()?;
        let (head, body) = reply.split_once("\r\n\r\n")?;
        Some((head.split(' ').nth(1)?.parse().ok()?, body.to_owned()))
    }

    /// Fetches `/metrics`. It uses HTTP/1.0, so that the reply is not chunked.
    pub fn scrape(&self) -> String {
        let reply = Self::exchange(dial(self.http_port).unwrap(), "GET /metrics HTTP/1.0\r\n\r\n");
        reply.expect("the daemon serves /metrics").1
    }

    /// The sum of the series that start with `prefix`.
    pub fn metric(&self, prefix: &str) -> f64 {
        let page = self.scrape();
        let series = page.lines().filter(|line| line.starts_with(prefix));
        series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }

    pub fn leads(&self) -> bool {
        self.metric("plimsoll_leader") == 1.0
    }

    /// Waits until an actor has begun and finished `count` more passes.
    pub fn wait_for_passes(&self, actor: &str, count: u32) {
        let passes = || self.metric(&format!("plimsoll_pass_duration_seconds_count{{actor=\"{actor}\"}}"));
        let after_current_pass = passes() + 1.0;
        wait_until(&format!("{count} passes of the {actor}"), true, || {
            passes() >= after_current_pass + f64::from(count)
        });
    }

    /// Returns the first line of the log that holds `text`.
    pub fn wait_for_log(&self, text: &str) -> String {
        wait_for(&format!("{text:?} in the log"), || {
            self.logged().lines().find(|line| line.contains(text)).map(String::from).ok_or(())
        })
    }

    pub fn logged(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    pub fn signal(&self, name: &str) {
        processes::signal(self.child.id(), name);
    }

    pub fn wait_for_exit(&mut self) -> ExitStatus {
        wait_for("the daemon to exit", || self.child.try_wait().unwrap().ok_or(()))
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("{}", processes::tail(&self.log, 40));
        }
    }
}

pub(super) fn dial(port: u16) -> io::Result<TcpStream> {
    let stream = TcpStream::connect(("127.0.0.1", port))?;
    stream.set_read_timeout(Some(Duration::from_secs(60)))?;
    Ok(stream)
}
