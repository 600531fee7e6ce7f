//! Boots real nodes.

use std::{env, fs, process::Command, sync::atomic::Ordering};

use serde_json::Value;

use super::{Cluster, cgroups, script, tools, wait_for};
use crate::testbed::{control_plane::Network, items, programs};

/// The addresses that `network.sh` sets up.
pub const NETWORK: Network =
    Network { api_server: "198.18.0.1", services: "198.18.1.0/24", api_service: "198.18.1.1" };

/// A node to boot. Its kubelet sees the whole machine, so everything beyond this size is set as system-reserved.
pub struct Node {
    pub name: String,
    pub millicores: u64,
    pub mebibytes: u64,
    pub kubelet_flags: Vec<String>,
}

impl Node {
    pub fn named(name: &str) -> Self {
        Self { name: name.into(), millicores: 1900, mebibytes: 6144, kubelet_flags: Vec::new() }
    }

    pub fn with_flag(mut self, flag: &str) -> Self {
        self.kubelet_flags.push(flag.into());
        self
    }

    fn reservation(&self) -> String {
        let cores = fs::read_to_string("/proc/cpuinfo")
            .unwrap()
            .lines()
            .filter(|it| it.starts_with("processor"))
            .count();
        let memory = fs::read_to_string("/proc/meminfo").unwrap();
        let kibibytes: u64 = memory.split_whitespace().nth(1).unwrap().parse().unwrap();
        let spare = (cores as u64 * 1000)
            .checked_sub(self.millicores)
            .zip(kibibytes.checked_sub(self.mebibytes * 1024));
        let (millicores, kibibytes) = spare.expect("real nodes need a machine with 2 cores and over 6 GiB");
        format!("--system-reserved=cpu={millicores}m,memory={kibibytes}Ki")
    }
}

impl Cluster {
    /// Boots the nodes, and returns once all of them are Ready and untainted.
    pub fn add_nodes(&self, nodes: &[Node]) {
        nodes.iter().for_each(|node| self.boot(node));
        for node in nodes {
            wait_for(&format!("{} to be Ready", node.name), || {
                let node = self.api.try_get(&format!("/api/v1/nodes/{}", node.name)).unwrap_or_default();
                let takes_pods = is_ready(&node) && items(&node["spec"]["taints"]).is_empty();
                takes_pods.then_some(()).ok_or_else(|| node["status"]["conditions"].to_string())
            });
        }
    }

    fn boot(&self, node: &Node) {
        let number = self.nodes_booted.fetch_add(1, Ordering::Relaxed) + 1;
        let root = self.scratch().join(&node.name);
        fs::create_dir_all(root.join("etc")).unwrap();
        fs::copy(self.kubeconfig(), root.join("etc/kubeconfig")).unwrap();
        let cgroups = cgroups::below_own(&node.name);
        cgroups::create(&cgroups);

        let mut command = cgroups::command_in(&cgroups);
        with_tools(&mut command).env("KUBERNETES", programs::locate()).env("IMAGES", &self.images.0);
        command.arg("sh").arg(script("node.sh")).arg(&node.name).arg(number.to_string()).arg(root);
        // By default a kubelet measures its containers only every 10 to 15 s.
        command.args(["--housekeeping-interval=2s", &node.reservation()]).args(&node.kubelet_flags);
        self.keep_running(&mut command, &format!("{}.node.log", node.name));
        self.usage.scrape(&self.api, &node.name);
    }
}

pub fn create_network() {
    programs::run(with_tools(&mut Command::new("sh")).arg(script("network.sh"))).unwrap();
}

pub fn is_ready(node: &Value) -> bool {
    items(&node["status"]["conditions"]).iter().any(|it| it["type"] == "Ready" && it["status"] == "True")
}

/// Gives a command the node tools and otherwise an empty environment, so that no proxy setting reaches a node.
fn with_tools(command: &mut Command) -> &mut Command {
    let tools = tools::node_programs();
    let path = env::join_paths([tools.join("bin"), "/usr/sbin".into(), "/usr/bin".into()]).unwrap();
    command.env_clear().env("PATH", path).env("LD_LIBRARY_PATH", tools.join("lib")).env("TOOLS", tools)
}
