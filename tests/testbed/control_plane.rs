//! etcd and the three Kubernetes servers, as child processes.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use parking_lot::Mutex;
use rcgen::CertificateParams;
use serde_json::json;
use tokio::runtime::Handle;

use super::{Api, pki::Authority, processes::Processes, wait_for};

pub struct ControlPlane {
    pub authority: Authority,
    pub admin_kubeconfig: PathBuf,
    pub url: String,
    /// The process id of kube-controller-manager.
    pub controller_manager: u32,
    /// The API server's process id, and the program and flags with which to restart it.
    api_server: Mutex<(u32, PathBuf, String)>,
}

/// The addresses of a cluster with real nodes. A cluster without a `Network` runs entirely on loopback.
pub struct Network {
    pub api_server: &'static str,
    /// The CIDR range of Service addresses.
    pub services: &'static str,
    /// The first address in `services`, at which pods reach the API server.
    pub api_service: &'static str,
}

impl ControlPlane {
    pub fn start(
        programs: &Path,
        processes: &Processes,
        runtime: &Handle,
        network: Option<&Network>,
    ) -> (Self, Api) {
        let folder = processes.folder();
        let write = |name: &str, content: &str| fs::write(folder.join(name), content).unwrap();
        let run = |program: &str, flags: &str| {
            processes.keep(&mut command(&programs.join(program), folder, flags), &format!("{program}.log"))
        };

        let [clients, peers] = [(); 2].map(|()| format!("http://127.0.0.1:{}", processes.port()));
        run(
            "etcd",
            &format!(
                "--name=t --data-dir=etcd --listen-client-urls={clients} --advertise-client-urls={clients}
             --listen-peer-urls={peers} --initial-advertise-peer-urls={peers} --initial-cluster=t={peers}
             --heartbeat-interval=20 --election-timeout=200 --unsafe-no-fsync"
            ),
        );

        let port = processes.port();
        let (address, services) =
            network.map_or(("127.0.0.1", "127.77.0.0/16"), |it| (it.api_server, it.services));
        let mut this = Self {
            authority: Authority::new(),
            admin_kubeconfig: folder.join("admin.kubeconfig"),
            url: format!("https://{address}:{port}"),
            controller_manager: 0,
            api_server: Mutex::default(),
        };
        let names = [address].into_iter().chain(network.map(|it| it.api_service)).map(String::from);
        let (certificate, key) = this.authority.sign(CertificateParams::new(Vec::from_iter(names)).unwrap());
        // Other users of the machine can reach loopback too, so the token must not be guessable.
        let token = super::programs::sha256(&rcgen::KeyPair::generate().unwrap().serialize_der());
        write("ca.crt", &this.authority.pem());
        write("server.crt", &certificate.pem());
        write("server.key", &key.serialize_pem());
        write("tokens.csv", &format!("{token},admin,admin,system:masters\n"));
        write("admin.kubeconfig", &this.kubeconfig(&token));
        // The reconciler publishes the API server's address in Endpoints, which may not hold a loopback address.
        let reconciler = if network.is_some() { "lease" } else { "none" };
        let flags = format!(
            "--etcd-servers={clients} --secure-port={port} --bind-address={address} --advertise-address={address}
             --endpoint-reconciler-type={reconciler} --service-cluster-ip-range={services}
             --kubelet-preferred-address-types=InternalIP
             --tls-cert-file=server.crt --tls-private-key-file=server.key
             --service-account-key-file=server.crt --service-account-signing-key-file=server.key
             --service-account-issuer=https://localhost --token-auth-file=tokens.csv --authorization-mode=Node,RBAC"
        );
        *this.api_server.lock() = (run("kube-apiserver", &flags), programs.join("kube-apiserver"), flags);
        let api = Api::new(&this.admin_kubeconfig, runtime);
        wait_for("the API server", || {
            processes.assert_all_running();
            api.try_get("/readyz").and_then(|_| api.try_get("/api/v1/namespaces/default"))
        });

        run("kube-scheduler", CLIENT_FLAGS);
        let controllers = if network.is_some() { "*".into() } else { CONTROLLERS.join(",") };
        this.controller_manager = run(
            "kube-controller-manager",
            &format!(
                "{CLIENT_FLAGS} --flex-volume-plugin-dir=flex --root-ca-file=ca.crt --controllers={controllers}"
            ),
        );
        api.wait_for_service_account("default");
        (this, api)
    }

    pub fn restart_api_server(&self, processes: &Processes, api: &Api, meanwhile: impl FnOnce()) {
        let (id, program, flags) = &mut *self.api_server.lock();
        processes.end(*id);
        meanwhile();
        *id = processes.keep(&mut command(program, processes.folder(), flags), "kube-apiserver.log");
        wait_for("the API server", || api.try_get("/readyz"));
    }

    pub fn kubeconfig(&self, token: &str) -> String {
        kubeconfig(json!({"server": self.url, "certificate-authority-data": self.authority.bundle()}), token)
    }
}

fn command(program: &Path, folder: &Path, flags: &str) -> Command {
    let mut command = Command::new(program);
    command.current_dir(folder).env_clear().args(flags.split_whitespace());
    command
}

pub fn kubeconfig(cluster: serde_json::Value, token: &str) -> String {
    json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "sandbox",
        "contexts": [{"name": "sandbox", "context": {"cluster": "sandbox", "user": "sandbox"}}],
        "clusters": [{"name": "sandbox", "cluster": cluster}],
        "users": [{"name": "sandbox", "user": {"token": token}}],
    })
    .to_string()
}

/// For the scheduler and the controller manager. Without `--secure-port=0`, each listens on a fixed port of every
/// interface.
pub const CLIENT_FLAGS: &str = "--kubeconfig=admin.kubeconfig --leader-elect=false --secure-port=0 --kube-api-qps=400 --kube-api-burst=800";

/// The controllers for a cluster of simulated nodes. `nodelifecycle` is left out, so that the nodes need no heartbeat.
const CONTROLLERS: [&str; 13] = [
    "deployment",
    "replicaset",
    "replicationcontroller",
    "statefulset",
    "daemonset",
    "job",
    "cronjob",
    "garbagecollector",
    "podgc",
    "namespace",
    "serviceaccount",
    "resourcequota",
    "disruption",
];
