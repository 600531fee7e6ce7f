//! The input of `plan` and `explain`: the cache, the settings and the usage history, read from files or a cluster.

mod history;
mod live;

use std::{collections::BTreeSet, path::PathBuf, sync::Arc};

use clap::Args;
use jiff::Timestamp;
use kube::Client;

pub use self::live::daemon_namespace;
use super::{ClusterArguments, CommandError, CredentialsArguments, print_diagnostic, with_prometheus_url};
use crate::{
    actors,
    api::Vpa,
    cluster::{Cluster, Kind, Record},
    config::{CONFIG_MAP_NAME, Settings},
    credentials,
    feed::manifests::{self, Loaded},
    generate,
    model::{Name, Owner, OwnerKind, ResizeSupport, counted, joined},
    plan::Facts,
    recommend::Histories,
    report::Forecast,
    usage::Reading,
};

#[derive(Args)]
pub struct SnapshotArguments {
    /// Read manifests or `kubectl get -o yaml|json` dumps instead of a cluster: a file, a folder, or - for stdin
    #[arg(short, long = "filename", value_name = "PATH")]
    files: Vec<PathBuf>,
    /// Use these settings instead of the ConfigMap's
    #[arg(long, env = "PLIMSOLL_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// Load the usage history that checkpoints lack from this Prometheus
    #[arg(long, value_name = "URL")]
    prometheus: Option<String>,
    #[command(flatten)]
    cluster: ClusterArguments,
    /// The daemon's namespace, which holds its ConfigMap [default: found in the cluster or the files]
    #[arg(long, env = "PLIMSOLL_NAMESPACE", value_name = "NAMESPACE", value_parser = super::namespace)]
    plimsoll_namespace: Option<Name>,
    #[command(flatten)]
    credentials: CredentialsArguments,
}

pub struct Snapshot {
    pub cluster: Cluster,
    pub settings: Settings,
    pub histories: Histories,
    pub now: Timestamp,
    /// `None` if the snapshot was read from files.
    client: Option<Client>,
    pub usage: Reading,
    resizing: ResizeSupport,
    /// A message for each invalid object in the files. The report is printed without those objects, and the command
    /// then fails.
    rejected: Vec<String>,
}

impl SnapshotArguments {
    /// The snapshot has the VPAs that the daemon would generate. An object in a file gets `namespace` if it has none.
    pub async fn read(&self, namespace: Option<&Name>) -> Result<Snapshot, CommandError> {
        let mut snapshot = self.read_as_it_is(namespace).await?;
        let Snapshot { cluster, settings, now, .. } = &mut snapshot;
        if cluster.upstream(settings, *now).is_none() {
            let has_settings = self.config.is_some() || cluster.config_map(CONFIG_MAP_NAME).is_some();
            let next = generate::applied_to(cluster, settings, has_settings || self.files.is_empty());
            if let deleted @ 1.. = cluster.vpas().filter(|vpa| next.vpa(&vpa.key).is_none()).count() {
                let vpas = counted(deleted, "generated VPA");
                print_diagnostic(
                    "note",
                    format!(
                        "this leaves out {vpas}, which plimsoll would delete under these settings and labels"
                    ),
                );
            }
            *cluster = next;
        }
        Ok(snapshot)
    }

    async fn read_as_it_is(&self, namespace: Option<&Name>) -> Result<Snapshot, CommandError> {
        // Someone else may have written the ConfigMap's settings, so they must not be able to send this machine's
        // files to a server.
        if self.config.is_none() {
            credentials::confine_to(self.credentials.credentials_dir.clone());
        }
        if self.files.is_empty() {
            return live::read(self).await;
        }
        let Loaded { cluster, usage, checkpoints, rejected, repeated, .. } =
            manifests::load(&self.files, namespace.cloned(), self.plimsoll_namespace.clone())
                .map_err(CommandError::bad_input)?;
        for Owner { kind, key } in repeated {
            print_diagnostic(
                "warning",
                format!("the files hold {} {key} more than once, and only the last counts", kind.name()),
            );
        }
        let missing: BTreeSet<_> = cluster.pods().filter_map(|pod| cluster.missing_controller(pod)).collect();
        if !missing.is_empty() {
            let examples = joined(missing.iter().take(3), ", ");
            print_diagnostic(
                "warning",
                format!(
                    "some pods belong to controllers that are not in the files, such as {examples}; \
                     add those controllers"
                ),
            );
        }
        let settings = self.settings(&cluster)?;
        let has_workloads =
            OwnerKind::BUILT_IN.into_iter().any(|kind| cluster.workloads(kind).next().is_some());
        if cluster.pods().next().is_none()
            && cluster.vpas().next().is_none()
            && !has_workloads
            && cluster.capacity_buffers().next().is_none()
            && cluster.provisioning_requests().next().is_none()
            && rejected.is_empty()
        {
            print_diagnostic("warning", "the files hold no pod, no workload and no VPA");
        }
        let mut snapshot = Snapshot {
            settings,
            cluster,
            histories: Histories::default(),
            now: Timestamp::now(),
            client: None,
            usage: Reading::of(usage),
            resizing: ResizeSupport::Full,
            rejected,
        };
        checkpoints.iter().for_each(|checkpoint| snapshot.restore(checkpoint));
        Ok(snapshot)
    }

    fn settings(&self, cluster: &Cluster) -> Result<Settings, CommandError> {
        let settings = match &self.config {
            Some(path) => actors::settings::read_file(path).map_err(CommandError::bad_input)?,
            None => cluster.settings().or_else(|(fault, last_good)| {
                let problem = format!("ConfigMap {CONFIG_MAP_NAME}: {fault}");
                let Some(last_good) = last_good else { return Err(CommandError::BadInput(problem)) };
                print_diagnostic(
                    "warning",
                    format!("{problem}. This report uses the last good settings, as the daemon does"),
                );
                Ok(*last_good)
            })?,
        };
        with_prometheus_url(self.prometheus.as_deref(), settings)
    }
}

impl Snapshot {
    /// The namespace of the kubeconfig's context, or `default` for a snapshot from files.
    pub fn default_namespace(&self) -> Name {
        self.client.as_ref().map_or("default", Client::default_namespace).into()
    }

    /// Gives a workload a placeholder VPA in mode `Off`, in this copy of the cache only.
    pub fn add_stand_in(&mut self, target: &Owner) {
        self.cluster.apply(Kind::Vpa, Record::Vpa(Vpa::stand_in(target)));
    }

    pub fn forecast(&self) -> Forecast {
        let mut facts = Facts { resizing: self.resizing, ..Facts::default() };
        facts.measure(&self.usage.samples, self.now);
        Forecast::new(&self.cluster, Arc::new(self.settings.clone()), &facts, self.now)
    }

    /// Prints an error for each invalid object in the files, and fails if there was any.
    pub fn report_rejected(&self) -> Result<(), CommandError> {
        self.rejected.iter().for_each(|rejection| print_diagnostic("error", rejection));
        match self.rejected.len() {
            0 => Ok(()),
            count => Err(CommandError::BadInput(format!(
                "the report leaves out {}",
                counted(count, "faulty object")
            ))),
        }
    }
}
