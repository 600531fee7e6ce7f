//! Runs the actors that change the cluster, for as long as this replica holds the Lease.

use std::{net::SocketAddr, path::PathBuf, pin::pin, sync::Arc};

use kube::Client;
use tokio::sync::{Mutex, watch};
use tokio_util::sync::CancellationToken;

use super::{
    election::{Election, Holder},
    supervisor::Supervisor,
};
use crate::{
    actors::probe::RegistrationStatus,
    actors::{
        self, ActorContext, LeaderContext,
        decisions::Decisions,
        gauges::Gauges,
        held_lease::{Heartbeat, HeldLease},
        history::HistoryWriter,
        planner::SharedPlanner,
        scaler::Scaler,
        signals::Observations,
    },
    providers::Clients,
    recommend::Histories,
    state::State,
};

#[derive(Clone, Default)]
pub enum Role {
    /// Not leading, and no leader is known.
    #[default]
    Candidate,
    Follower(Holder),
    Leader {
        decisions: Decisions,
        gauges: Gauges,
        histories: Arc<Mutex<Histories>>,
    },
}

pub struct Leadership {
    pub context: ActorContext,
    pub supervisor: Supervisor,
    pub role: watch::Sender<Role>,
    pub registration: RegistrationStatus,
    /// A client for Cluster API's management cluster, while that provider is enabled.
    pub management: watch::Receiver<Option<Client>>,
    /// Where the other replicas reach this one's webhook port.
    pub address: SocketAddr,
    pub config_file: Option<PathBuf>,
    /// The cluster's CA, which the kubelets' certificates are checked against.
    pub root_certificates: Arc<[Vec<u8>]>,
}

impl Leadership {
    /// Takes part in the election until `draining` is cancelled. A leader then keeps renewing the Lease while its
    /// actors finish, and releases the Lease afterwards.
    pub async fn run(self, shutting_down: CancellationToken) {
        let mut election = Election::new(
            self.context.client.clone(),
            self.context.store.snapshot().own_namespace(),
            self.address,
        );
        let mut histories = Arc::default();
        loop {
            let follow = |leader: Holder| {
                if !matches!(&*self.role.borrow(), Role::Follower(known) if *known == leader) {
                    tracing::info!(leader = leader.identity, "following");
                    histories = Arc::default();
                }
                self.role.send_replace(Role::Follower(leader));
            };
            let Some(held_lease) = shutting_down.run_until_cancelled(election.acquire(follow)).await else {
                return;
            };
            tracing::info!("leading");
            let (gauges, decisions) = (Gauges::default(), Decisions::default());
            self.role.send_replace(Role::Leader {
                gauges: gauges.clone(),
                decisions: decisions.clone(),
                histories: Arc::clone(&histories),
            });
            let lost = {
                let acting =
                    pin!(self.run_actors(&held_lease, &gauges, &decisions, &histories, &shutting_down));
                tokio::select! {
                    biased;
                    cause = election.keep_renewing(&held_lease) => Some(cause),
                    () = acting => None,
                }
            };
            held_lease.revoke();
            self.role.send_replace(Role::Candidate);
            self.context.store.set_blocked_updates(None);
            self.context.store.set_probe_failure(None);
            self.context.store.forget_signals();
            match lost {
                Some(cause) => tracing::warn!(cause, "no longer leading"),
                None => return election.release().await,
            }
        }
    }

    async fn run_actors(
        &self,
        held_lease: &HeldLease,
        gauges: &Gauges,
        decisions: &Decisions,
        histories: &Arc<Mutex<Histories>>,
        shutting_down: &CancellationToken,
    ) {
        let leader_context = |heartbeat: Heartbeat| {
            let client = held_lease.guard(self.context.client.clone(), &heartbeat);
            let context =
                ActorContext { client, heartbeat, stopping: shutting_down.clone(), ..self.context.clone() };
            LeaderContext {
                context,
                held_lease: held_lease.clone(),
                gauges: gauges.clone(),
                decisions: decisions.clone(),
            }
        };
        let Self { supervisor, registration, management, .. } = self;
        let planner = SharedPlanner::new(&actors::state::with_latest(&self.context, State::CONFIG_MAP).await);
        decisions.record(|decided| decided.planner = Some(planner.clone()));
        let history = Arc::new(Mutex::new(HistoryWriter::load(&self.context).await));
        let observations = Observations::default();
        let clients = Clients { own: self.context.client.clone(), management: management.clone() };
        let scaler = Scaler::new(planner.clone(), clients);
        tokio::join!(
            supervisor.run("recommender", |heartbeat| actors::recommender::run(
                leader_context(heartbeat),
                histories.clone(),
                observations.clone()
            )),
            supervisor.run("generator", |heartbeat| actors::generator::run(leader_context(heartbeat))),
            supervisor.run("signals", |heartbeat| actors::signals::run(
                leader_context(heartbeat),
                self.root_certificates.clone(),
                observations.clone()
            )),
            supervisor
                .run("history", |heartbeat| actors::history::run(leader_context(heartbeat), history.clone())),
            supervisor.run("updater", |heartbeat| actors::updater::run(
                leader_context(heartbeat),
                planner.clone(),
                registration.clone()
            )),
            supervisor.run("probe", |heartbeat| actors::probe::run(
                leader_context(heartbeat),
                registration.clone()
            )),
            supervisor.run("scaler", |heartbeat| actors::scaler::add_nodes(
                leader_context(heartbeat),
                scaler.clone()
            )),
            supervisor.run("scale-down", |heartbeat| actors::scaler::remove_nodes(
                leader_context(heartbeat),
                scaler.clone()
            )),
            async {
                if self.config_file.is_none() {
                    supervisor
                        .run("settings", |heartbeat| {
                            actors::settings::keep_last_good(leader_context(heartbeat))
                        })
                        .await;
                }
            },
        );
        history.lock().await.finish(&leader_context(Heartbeat::default())).await;
    }
}
