//! `plimsoll clean-up`: removes the taints, cordons and conditions that an uninstalled daemon left on nodes and
//! VPAs, and undoes its surges.

use clap::Args;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::coordination::v1::Lease;
use kube::Api;

use super::{ClusterArguments, CommandError, print, print_diagnostic, snapshot::daemon_namespace};
use crate::{
    actors::{
        recommender::statuses::{self, Write},
        scaler::marks,
        surge,
    },
    api::VpaStatus,
    cluster::Kind,
    daemon::LEASE_NAME,
    feed::{self, ApiError, Connection, FeedState, Store},
    model::{Name, counted, printable},
    plan::StrayPod,
    recommend::without_own_conditions,
};

#[derive(Args)]
pub struct Arguments {
    /// Print what would be changed, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    cluster: ClusterArguments,
    /// The daemon's namespace, where its Lease must have expired [default: found in the cluster]
    #[arg(long, env = "PLIMSOLL_NAMESPACE", value_name = "NAMESPACE", value_parser = super::namespace)]
    plimsoll_namespace: Option<Name>,
}

pub async fn execute(
    Arguments { dry_run, cluster, plimsoll_namespace }: Arguments,
) -> Result<(), CommandError> {
    let connection = Connection::open(cluster.kubeconfig.as_deref(), cluster.context.as_deref()).await;
    let connection = connection.map_err(CommandError::at_run_time)?;
    let namespace = daemon_namespace(&connection, plimsoll_namespace).await;
    if !dry_run {
        check_daemon_has_stopped(&connection, &namespace).await?;
    }
    let (store, client) = (Store::new(namespace), &connection.client);
    for kind in [Kind::Node, Kind::Vpa, Kind::Pod, Kind::ReplicaSet, Kind::Deployment] {
        if let Some(failure) =
            feed::list_into(&store, client, kind, None).await.err().filter(|error| !error.is(404))
        {
            return Err(CommandError::at_run_time(FeedState::Failing(kind, failure)));
        }
    }
    let (cluster, mut counts) = (store.snapshot(), CleanUpCounts { dry_run, done: 0, failed: 0 });
    for (pod, stray) in cluster.pods().filter_map(|pod| Some((pod, StrayPod::of(&cluster, pod)?))) {
        let what = match stray {
            StrayPod::Evict => format!("pod {}, which a surge left behind", pod.key),
            _ => format!("a surge's marks from pod {}, which returns to its ReplicaSet", pod.key),
        };
        let change = async {
            surge::undo(client, pod, &stray).await?;
            match stray {
                // Its ReplicaSet may delete the pod as soon as it has the label.
                StrayPod::Relabel(_) => {
                    match surge::undo(client, pod, &StrayPod::unmark(&cluster, pod)).await {
                        Err(gone) if gone.is(404) => Ok(()),
                        outcome => outcome,
                    }
                }
                _ => Ok(()),
            }
        };
        counts.apply(&what, change).await?;
    }
    for node in cluster.nodes().filter(|node| node.mark().is_some()) {
        let change = async { marks::set(client, node, None).await.map(drop) };
        counts.apply(&format!("scale-down's taint and cordon from node {}", node.name), change).await?;
    }
    for vpa in cluster.vpas() {
        let status =
            VpaStatus { conditions: without_own_conditions(&vpa.status.conditions), ..vpa.status.clone() };
        if status != vpa.status {
            let change = statuses::write(client, Write::of_status(vpa, &status));
            counts.apply(&format!("plimsoll's conditions from VPA {}", vpa.key), change).await?;
        }
    }
    match counts {
        CleanUpCounts { done: 0, failed: 0, .. } => print("There is nothing to clean up."),
        CleanUpCounts { failed: 0, .. } => Ok(()),
        CleanUpCounts { failed, .. } => {
            Err(CommandError::AtRunTime(format!("{} failed; run this again", counted(failed, "change"))))
        }
    }
}

/// Fails if the daemon still renews its Lease. A running daemon undoes its own drains, and a node must not be
/// uncordoned in the middle of a drain.
async fn check_daemon_has_stopped(connection: &Connection, namespace: &str) -> Result<(), CommandError> {
    let lease = Api::<Lease>::namespaced(connection.client.clone(), namespace).get_opt(LEASE_NAME).await;
    let lease =
        lease.map_err(|error| CommandError::at_run_time(ApiError::from(error)))?.and_then(|lease| lease.spec);
    let held = lease.filter(|lease| lease.holder_identity.as_ref().is_some_and(|holder| !holder.is_empty()));
    match held.and_then(|lease| lease.renew_time) {
        Some(renewed) if Timestamp::now().duration_since(renewed.0) < LEASE_DURATION => {
            Err(CommandError::AtRunTime(format!(
                "plimsoll is still running: it has renewed the Lease {namespace}/{LEASE_NAME} in the last {}s. \
             Delete its Deployment first",
                LEASE_DURATION.as_secs()
            )))
        }
        _ => Ok(()),
    }
}

struct CleanUpCounts {
    dry_run: bool,
    done: usize,
    failed: usize,
}

impl CleanUpCounts {
    /// Makes one change, unless this is a dry run, and prints and counts the outcome. `what` names the thing
    /// removed.
    async fn apply(
        &mut self,
        what: &str,
        change: impl Future<Output = Result<(), ApiError>>,
    ) -> Result<(), CommandError> {
        match if self.dry_run { Ok(()) } else { change.await } {
            Ok(()) => {
                self.done += 1;
                print(&printable(&format!(
                    "{} {what}",
                    if self.dry_run { "Would remove" } else { "Removed" }
                )))
            }
            Err(failure) => {
                self.failed += 1;
                print_diagnostic("error", format!("cannot remove {what}: {failure}"));
                Ok(())
            }
        }
    }
}

const LEASE_DURATION: SignedDuration = SignedDuration::from_secs(15);
