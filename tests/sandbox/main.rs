//! `cargo sandbox`: the test cluster and the daemon, for a person to watch and then to use.

#[path = "../testbed/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the cluster tests use the rest")]
mod testbed;

use clap::Parser;

/// Starts a Kubernetes cluster on loopback, runs plimsoll against it and narrates what happens.
#[derive(Parser)]
#[command(bin_name = "cargo sandbox")]
struct Arguments {
    /// Exit after the story, with a failure if it did not happen
    #[arg(long)]
    once: bool,
}

fn main() {
    let Arguments { once } = Arguments::parse();
    let (daemon, bed) = &mut testbed::story::tell();
    println!("\nexport KUBECONFIG={}", bed.kubeconfig().display());
    if once {
        return;
    }
    println!(
        "
The cluster stays up until Ctrl-C. In another terminal, paste that line and try:
  kubectl get vpa,pods,nodes,machinedeployments
  kubectl scale deployment giraffe --replicas 3    # a node comes; scale back, and it goes
  kubectl annotate pods -l app=hamster --overwrite sandbox/cpu=800m    # what they use
  kubectl -n plimsoll edit configmap plimsoll-config
  {plimsoll} plan
  {plimsoll} explain deployment/hamster
  {plimsoll} explain node/node-1

dashboard  http://127.0.0.1:{dashboard}/
metrics    http://127.0.0.1:{http}/metrics
kubectl    {kubectl}
log        {log}",
        plimsoll = env!("CARGO_BIN_EXE_plimsoll"),
        kubectl = bed.kubectl_path().display(),
        dashboard = daemon.dashboard_port,
        http = daemon.http_port,
        log = daemon.log.display(),
    );
    // Ctrl-C simply ends this process, and the testbed's keeper clears up.
    panic!("the daemon ended: {}", daemon.child.wait().unwrap());
}
