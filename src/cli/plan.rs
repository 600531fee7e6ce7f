//! `plimsoll plan`: prints the decisions that the daemon would make now.

use clap::Args;

use super::{CommandError, complain, output::Output, snapshot::SnapshotArguments};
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
    /// The default, and accepted out of habit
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
    let is_shown = |it: &Name| (namespaces.is_empty() || namespaces.contains(it)) && !excluded.contains(it);
    let mut snapshot = source.read().await?;
    for namespace in namespaces.iter().filter(|it| snapshot.cluster.pods_in(it).next().is_none()) {
        complain("warning", format!("namespace {namespace} has no pod"));
    }
    if all_workloads {
        let mut targets = without_a_vpa(&snapshot.cluster);
        targets.retain(|it| {
            is_shown(&it.key.namespace) && snapshot.settings.namespaces.covers(&it.key.namespace)
        });
        targets.iter().for_each(|target| snapshot.add_stand_in(target));
    }
    let vpas = snapshot
        .cluster
        .vpas()
        .filter(|vpa| is_shown(&vpa.key.namespace) && snapshot.wants_a_status(&source, vpa));
    snapshot.recommend(&source, vpas.cloned().collect()).await?;
    snapshot
        .cluster
        .upstream(&snapshot.settings, snapshot.now)
        .into_iter()
        .for_each(|it| complain("warning", it));
    output.print(&Plan::new(&snapshot.forecast(), is_shown), Plan::document)?;
    snapshot.report_faults()
}

/// The workloads that a person would give a VPA: those at the top that are meant to have pods.
fn without_a_vpa(cluster: &Cluster) -> Vec<Owner> {
    let is_on_top = |it: &Workload| it.controller.as_ref().is_none_or(|above| !above.kind.is_built_in());
    let has_vpa = |it: &Workload| {
        cluster.vpas_above(&it.id).next().is_some()
            || cluster.pods_of(&it.id).iter().any(|pod| cluster.vpa_for(pod).is_some())
    };
    let workloads = OwnerKind::BUILT_IN.into_iter().flat_map(|kind| cluster.workloads(kind));
    let wanted = workloads.filter(|it| is_on_top(it) && it.replicas > 0 && !has_vpa(it));
    wanted.filter(|it| it.id.key.namespace != *cluster.own_namespace()).map(|it| it.id.clone()).collect()
}
