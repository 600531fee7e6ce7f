//! Simulated providers outside the cluster. Each is a Python server that shares no code with plimsoll. Each of their
//! machines becomes a Node of 16Gi, labelled `pool=GROUP`. Each group declares 4 cores, whatever its nodes have.

use std::{collections::BTreeSet, fs, path::Path, process::Command, time::Duration};

use serde_json::{Value, json};

use super::{Api, Authority, Daemon, Testbed, items, kubelet, objects, programs, text, wait_for};

pub struct RemoteCloud {
    /// The provider's entry under `nodes` in the settings.
    pub settings: String,
    control: Api,
    process: u32,
}

impl Testbed {
    /// Starts a simulated AWS in which the daemon's IAM user has the policy from `docs/aws.md`.
    pub fn start_aws(&self) -> RemoteCloud {
        let policy = include_str!("../../../docs/aws.md")
            .split("```json")
            .nth(1)
            .and_then(|it| it.split("```").next());
        let settings = |_| "aws: {enabled: true, tags: [k8s.io/cluster-autoscaler/prod=owned]}".into();
        self.start_cloud("aws.py", policy.unwrap(), settings)
    }

    pub fn start_external_grpc(&self) -> RemoteCloud {
        let (authority, folder) = (Authority::new(), self.scratch().to_str().unwrap());
        fs::write(format!("{folder}/ca.pem"), authority.pem()).unwrap();
        for party in ["server", "client"] {
            let (certificate, key) = authority.issue("127.0.0.1");
            fs::write(format!("{folder}/{party}.pem"), certificate.pem()).unwrap();
            fs::write(format!("{folder}/{party}.key"), key.serialize_pem()).unwrap();
        }
        self.start_cloud("external_grpc.py", folder, |port| {
            let files = format!(
                "caFile: {folder}/ca.pem, certFile: {folder}/client.pem, keyFile: {folder}/client.key"
            );
            format!("externalGrpc: {{enabled: true, address: '127.0.0.1:{port}', {files}}}")
        })
    }

    /// As [`Self::start_daemon`], with the credentials for a cloud.
    pub fn start_daemon_for(&self, cloud: &RemoteCloud) -> Daemon {
        self.start_daemon_with(cloud.ask("environment", json!({})))
    }

    /// As [`Self::start_daemon`], with the environment variables of a JSON object.
    pub fn start_daemon_with(&self, environment: Value) -> Daemon {
        let mut command = Command::new(env!("CARGO_BIN_EXE_plimsoll"));
        command
            .env_clear()
            .envs(environment.as_object().unwrap().iter().map(|(key, value)| (key, text(value))));
        command.arg("run").arg("--kubeconfig").arg(self.kubeconfig_of("plimsoll", "plimsoll"));
        let _ = self.api.try_delete(super::LEASE);
        let daemon = self.launch_as(command, &[]);
        self.connect(&daemon);
        daemon
    }

    pub fn stop(&self, cloud: &RemoteCloud) {
        self.processes.end(cloud.process);
    }

    fn start_cloud(&self, script: &str, argument: &str, settings: impl Fn(u16) -> String) -> RemoteCloud {
        let [control_port, port] = [(); 2].map(|()| self.processes.port());
        let mut command = Command::new(programs::python());
        command.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/testbed/clouds")).env_clear();
        command.envs([("PYTHONDONTWRITEBYTECODE", "1"), ("AWS_EC2_METADATA_DISABLED", "true")]);
        // moto would take seconds to load its default AMIs.
        command.env("MOTO_EC2_LOAD_DEFAULT_AMIS", "false");
        command.args([script, &control_port.to_string(), &port.to_string(), argument]);
        let process = self.processes.keep(&mut command, &format!("{script}.log"));
        let control = Api::plain(control_port, self.runtime.handle());
        wait_for(script, || {
            self.processes.assert_all_running();
            control.post("/groups", &json!({}))
        });
        self.runtime.spawn(mirror_machines(control.clone(), self.api.clone()));
        RemoteCloud { settings: settings(port), control, process }
    }
}

impl RemoteCloud {
    /// Calls a method of the script's `Cloud`.
    pub fn ask(&self, method: &str, arguments: Value) -> Value {
        self.control.post(&format!("/{method}"), &arguments).unwrap_or_else(|it| panic!("{method}: {it:?}"))
    }
}

/// Keeps one Node in the cluster for each machine of the cloud, until the cloud stops answering.
async fn mirror_machines(cloud: Api, cluster: Api) {
    let mut known = BTreeSet::new();
    while let Ok(Value::Object(groups)) = cloud.call("POST", "/groups", &json!({})).await {
        let mut present = BTreeSet::new();
        for (group, state) in &groups {
            for id in items(&state["machines"]) {
                let name = text(id).rsplit('/').next().unwrap().to_owned();
                if !known.contains(&name) {
                    kubelet::register_node(
                        &cluster,
                        node(&name, text(id), group, &state["cores"].to_string()),
                    )
                    .await
                    .unwrap();
                }
                present.insert(name);
            }
        }
        for gone in known.difference(&present) {
            let _ = cluster.call("DELETE", &format!("/api/v1/nodes/{gone}"), &Value::Null).await;
            // The pod garbage collector would do this too, a minute later.
            let pods = format!("/api/v1/namespaces/default/pods?fieldSelector=spec.nodeName%3D{gone}");
            let _ = cluster.call("DELETE", &pods, &Value::Null).await;
        }
        known = present;
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}

fn node(name: &str, id: &str, group: &str, cores: &str) -> Value {
    let mut node =
        objects::node(name, cores, "16Gi").with("spec.providerID", id).with("metadata.labels.pool", group).0;
    if let Some((zone, _)) = id.strip_prefix("aws:///").and_then(|it| it.split_once('/')) {
        let labels = &mut node["metadata"]["labels"];
        labels["node.kubernetes.io/instance-type"] = "m5.xlarge".into();
        labels["topology.kubernetes.io/region"] = zone[..zone.len() - 1].into();
        labels["topology.kubernetes.io/zone"] = zone.into();
        labels["topology.ebs.csi.aws.com/zone"] = zone.into();
    }
    node
}
