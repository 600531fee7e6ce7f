//! The workloads that `plan` and `export` cover, each with its recommendation.

use clap::Args;

use super::{
    CommandError, print_diagnostic,
    snapshot::{Snapshot, SnapshotArguments},
};
use crate::{
    cluster::Cluster,
    model::{Name, Owner, OwnerKind, Workload},
};

#[derive(Args)]
pub struct Selection {
    /// Show only the workloads of these namespaces; nodes and costs are still the whole cluster's. With one, objects in files that have no namespace get it [default: all]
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
    pub all_workloads: bool,
    #[command(flatten)]
    source: SnapshotArguments,
}

impl Selection {
    pub fn shows(&self, namespace: &Name) -> bool {
        (self.namespaces.is_empty() || self.namespaces.contains(namespace))
            && !self.excluded.contains(namespace)
    }

    pub async fn read(&self) -> Result<Snapshot, CommandError> {
        let mut snapshot =
            self.source.read(self.namespaces.first().filter(|_| self.namespaces.len() == 1)).await?;
        let Snapshot { cluster, settings, .. } = &snapshot;
        for namespace in self.namespaces.iter().filter(|name| cluster.pods_in(name).next().is_none()) {
            if !workloads(cluster).any(|workload| workload.id.key.namespace == *namespace) {
                print_diagnostic("warning", format!("namespace {namespace} has no pod and no workload"));
            }
        }
        if self.all_workloads {
            let mut targets = without_a_vpa(cluster);
            targets
                .retain(|it| self.shows(&it.key.namespace) && settings.namespaces.covers(&it.key.namespace));
            targets.iter().for_each(|target| snapshot.add_stand_in(target));
        }
        let vpas = snapshot.cluster.vpas().filter(|vpa| self.shows(&vpa.key.namespace));
        snapshot.recommend(&self.source, vpas.cloned().collect()).await?;
        if let Some(warning) = snapshot.cluster.upstream(&snapshot.settings, snapshot.now) {
            print_diagnostic("warning", warning);
        }
        Ok(snapshot)
    }
}

fn workloads(cluster: &Cluster) -> impl Iterator<Item = &Workload> {
    OwnerKind::BUILT_IN.into_iter().flat_map(|kind| cluster.workloads(kind)).map(|workload| &**workload)
}

/// The workloads that a user could give a VPA: those that have no built-in controller, want at least one replica,
/// have no VPA yet, and are outside plimsoll's namespace.
fn without_a_vpa(cluster: &Cluster) -> Vec<Owner> {
    let is_wanted = |workload: &&Workload| {
        workload.controller.as_ref().is_none_or(|owner| !owner.kind.is_built_in())
            && cluster.planned_replicas(&workload.id).unwrap_or(workload.replicas) > 0
            && cluster.vpas_above(&workload.id).next().is_none()
            && cluster.pods_of(&workload.id).iter().all(|pod| cluster.vpa_for(pod).is_none())
            && workload.id.key.namespace != *cluster.own_namespace()
    };
    workloads(cluster).filter(is_wanted).map(|workload| workload.id.clone()).collect()
}
