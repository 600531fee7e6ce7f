//! `plimsoll plan`: prints the decisions that the daemon would make now.

use clap::Args;

use super::{CommandError, output::Output, print_diagnostic, snapshot::SnapshotArguments};
use crate::{
    cluster::Cluster,
    model::{Name, Owner, OwnerKind, Workload},
    report::Plan,
};

#[derive(Args)]
#[command(after_help = "Examples:
  plimsoll plan -n shop
  plimsoll plan --all-workloads --prometheus http://127.0.0.1:9090
  plimsoll plan -f dump.json -o json")]
pub struct Arguments {
    /// Show only these namespaces [default: all]
    #[arg(short, long = "namespace", value_name = "NAMESPACE", value_delimiter = ',', value_parser = super::namespace)]
    namespaces: Vec<Name>,
    /// Leave these namespaces out
    #[arg(long = "exclude-namespace", value_name = "NAMESPACE", value_delimiter = ',', value_parser = super::namespace)]
    excluded: Vec<Name>,
    /// Accepted for kubectl users; all namespaces is already the default
    #[arg(short = 'A', long, hide = true, conflicts_with = "namespaces")]
    all_namespaces: bool,
    /// Also propose sizes for the workloads that have no VPA
    #[arg(long)]
    all_workloads: bool,
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Output,
    #[command(flatten)]
    source: SnapshotArguments,
}

pub async fn execute(arguments: Arguments) -> Result<(), CommandError> {
    let Arguments { namespaces, excluded, all_workloads, output, source, .. } = arguments;
    let is_shown =
        |name: &Name| (namespaces.is_empty() || namespaces.contains(name)) && !excluded.contains(name);
    let mut snapshot = source.read().await?;
    for namespace in namespaces.iter().filter(|name| snapshot.cluster.pods_in(name).next().is_none()) {
        print_diagnostic("warning", format!("namespace {namespace} has no pod"));
    }
    if all_workloads {
        let mut targets = without_a_vpa(&snapshot.cluster);
        targets.retain(|target| {
            is_shown(&target.key.namespace) && snapshot.settings.namespaces.covers(&target.key.namespace)
        });
        targets.iter().for_each(|target| snapshot.add_stand_in(target));
    }
    let vpas = snapshot
        .cluster
        .vpas()
        .filter(|vpa| is_shown(&vpa.key.namespace) && snapshot.needs_new_status(&source, vpa));
    snapshot.recommend(&source, vpas.cloned().collect()).await?;
    snapshot
        .cluster
        .upstream(&snapshot.settings, snapshot.now)
        .into_iter()
        .for_each(|warning| print_diagnostic("warning", warning));
    output.print(
        &Plan::new(&snapshot.forecast(), &snapshot.usage.samples, all_workloads, is_shown),
        Plan::document,
    )?;
    snapshot.report_rejected()
}

/// The workloads that a user could give a VPA: those that have no built-in controller, want at least one replica,
/// have no VPA yet, and are outside plimsoll's namespace.
fn without_a_vpa(cluster: &Cluster) -> Vec<Owner> {
    let is_top_level =
        |workload: &Workload| workload.controller.as_ref().is_none_or(|owner| !owner.kind.is_built_in());
    let has_vpa = |workload: &Workload| {
        cluster.vpas_above(&workload.id).next().is_some()
            || cluster.pods_of(&workload.id).iter().any(|pod| cluster.vpa_for(pod).is_some())
    };
    let workloads = OwnerKind::BUILT_IN.into_iter().flat_map(|kind| cluster.workloads(kind));
    let wanted =
        workloads.filter(|workload| is_top_level(workload) && workload.replicas > 0 && !has_vpa(workload));
    wanted
        .filter(|workload| workload.id.key.namespace != *cluster.own_namespace())
        .map(|workload| workload.id.clone())
        .collect()
}
