//! `plimsoll run`: starts the daemon's tasks in order, supervises them, and shuts them down cleanly.

mod certificate;
mod dashboard;
mod election;
mod endpoints;
mod leadership;
mod listen;
mod permissions;
mod registration;
mod server;
mod supervisor;
mod telemetry;

use std::{io, net::IpAddr, path::PathBuf, sync::Arc, time::Duration};

use futures_util::FutureExt;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::watch,
    task::JoinSet,
    time::{Instant, sleep, timeout_at},
};
use tokio_util::sync::CancellationToken;

pub use certificate::crypto_provider;
pub use election::LEASE_NAME;
pub use listen::ListenAddress;
pub use registration::WebhookUrl;

use self::{
    certificate::Certificates, endpoints::Endpoints, leadership::Leadership, registration::Registration,
    supervisor::Supervisor,
};
use crate::{
    actors::{self, ActorContext, events::Events},
    cluster::{Cluster, Kind},
    feed::{ConnectError, Connection, Store},
    model::Name,
};

/// The flags of `plimsoll run`.
pub struct Options {
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
    pub namespace: Name,
    pub config: Option<PathBuf>,
    pub webhook_listen: ListenAddress,
    pub webhook_url: Option<WebhookUrl>,
    pub pod_ip: IpAddr,
    pub http_listen: ListenAddress,
    pub dashboard_listen: ListenAddress,
}

#[derive(Debug, thiserror::Error)]
pub enum DaemonError {
    #[error(transparent)]
    Connect(#[from] ConnectError),
    #[error(transparent)]
    Permissions(#[from] permissions::PermissionError),
    #[error(transparent)]
    Certificate(#[from] certificate::CertificateError),
    #[error("cannot listen on {address}: {source}. Choose another address with {flag}")]
    Listen { flag: &'static str, address: ListenAddress, source: io::Error },
    #[error("cannot set up {0}")]
    SetUp(String),
    #[error("a task ended unexpectedly: {0}")]
    TaskEnded(String),
}

/// Runs until SIGTERM or SIGINT. If a server or a watch task ends unexpectedly, this returns an error, so that the
/// process exits and is restarted.
pub async fn run(options: Options) -> Result<(), DaemonError> {
    let listen_for =
        |kind| signal(kind).map_err(|error| DaemonError::SetUp(format!("signal handling: {error}")));
    let (mut terminate, mut interrupt) =
        (listen_for(SignalKind::terminate())?, listen_for(SignalKind::interrupt())?);
    let mut daemon = Daemon::default();
    let (outcome, drain) = tokio::select! {
        Err(error) = daemon.start_and_supervise(options) => (Err(error), Duration::ZERO),
        _ = terminate.recv() => (Ok(()), DRAIN_TIME),
        _ = interrupt.recv() => (Ok(()), Duration::ZERO),
    };
    daemon.stop(drain).await;
    outcome
}

#[derive(Default)]
struct Daemon {
    tasks: JoinSet<&'static str>,
    /// The election and the leader's actors. They stop first, while the webhook still serves.
    leadership: JoinSet<()>,
    /// Cancelled when shutdown begins. Readiness then fails, and the leader's actors finish.
    shutting_down: CancellationToken,
    /// Cancelled after the drain, to stop the servers and the watches.
    stopping: CancellationToken,
    /// Outlives the other tasks, to write their last events.
    event_writer: JoinSet<()>,
    flush_events: CancellationToken,
}

impl Daemon {
    async fn start_and_supervise(&mut self, options: Options) -> Result<(), DaemonError> {
        self.start(options).await?;
        let ended = tokio::select! {
            Some(ended) = self.tasks.join_next() => ended,
            Some(ended) = self.leadership.join_next() => ended.map(|()| "election"),
        };
        Err(DaemonError::TaskEnded(ended.map_or_else(|panic| panic.to_string(), Into::into)))
    }

    async fn start(&mut self, options: Options) -> Result<(), DaemonError> {
        let metrics =
            telemetry::install().map_err(|error| DaemonError::SetUp(format!("metrics: {error}")))?;
        let connection = Connection::open(options.kubeconfig.as_deref(), options.context.as_deref()).await?;
        tracing::info!(
            version = env!("CARGO_PKG_VERSION"),
            server = connection.server,
            kubernetes = connection.version,
            namespace = %options.namespace,
            "starting"
        );
        let (client, root_certificates) = (connection.client.clone(), connection.root_certificates.clone());
        permissions::check(&client, &options.namespace).await?;
        let http = options.http_listen.bind("--http-listen").await?;
        let webhook = options.webhook_listen.bind("--webhook-listen").await?;
        let mut address = webhook
            .local_addr()
            .map_err(|error| DaemonError::SetUp(format!("the webhook's port: {error}")))?;
        address.set_ip(if address.ip().is_unspecified() { options.pod_ip } else { address.ip() });
        let certificates =
            Certificates::obtain(&client, &options.namespace, options.webhook_url.as_ref()).await?;

        let (events, queue) = Events::new();
        self.event_writer.spawn(queue.run(client.clone(), self.flush_events.clone()));
        let context = ActorContext {
            client,
            store: Store::new(options.namespace.clone()),
            settings: watch::Sender::default(),
            settings_fault: watch::Sender::default(),
            events,
            stopping: self.stopping.clone(),
            heartbeat: Default::default(),
        };
        self.spawn("watches", actors::feeds::core(context.clone(), connection.clone()));
        let (management_sender, management) = watch::channel(None);
        self.spawn(
            "providers' watches",
            actors::feeds::providers(context.clone(), connection, management_sender),
        );
        self.spawn("settings", actors::settings::run(context.clone(), options.config.clone()));
        self.spawn("metrics upkeep", telemetry::upkeep(metrics.clone(), self.stopping.clone()));

        let (registration_sender, registration) =
            watch::channel(Err(actors::probe::WebhookError::NotRegisteredYet));
        let (supervisor, role) = (Supervisor::default(), watch::Sender::default());
        let endpoints = Arc::new(Endpoints {
            context: context.clone(),
            metrics,
            registration: registration.clone(),
            was_registered: Default::default(),
            supervisor: supervisor.clone(),
            role: role.subscribe(),
            shutting_down: self.shutting_down.clone(),
            views: Default::default(),
            peer_trust: certificates.peer_trust(),
            main_runtime: tokio::runtime::Handle::current(),
            ledgers: Default::default(),
        });
        self.spawn(
            "HTTP server",
            server::serve(http, None, endpoints.clone(), Endpoints::health_and_metrics),
        );
        let (webhook, thread) = server::move_to_own_thread(webhook)
            .map_err(|error| DaemonError::SetUp(format!("the webhook's thread: {error}")))?;
        let webhook_server =
            server::serve(webhook, Some(certificates.acceptor()?), endpoints.clone(), Endpoints::webhook);
        self.tasks.spawn_on(webhook_server.map(|()| "webhook server"), &thread);
        match options.dashboard_listen.bind("--dashboard-listen").await {
            Ok(listener) if listener.local_addr().is_ok_and(|address| address.ip().is_loopback()) => self
                .spawn(
                    "dashboard",
                    server::serve(listener, None, endpoints, Endpoints::dashboard_on_loopback),
                ),
            Ok(listener) => {
                self.spawn("dashboard", server::serve(listener, None, endpoints, Endpoints::dashboard))
            }
            Err(error) => tracing::warn!("running without the dashboard: {error}"),
        }

        let webhooks = Registration { certificates, url: options.webhook_url };
        self.spawn_when_synced(
            "registration",
            &context,
            webhooks.maintain(context.clone(), registration_sender),
        );
        self.spawn_when_synced("custom targets", &context, actors::feeds::scales(context.clone()));
        self.spawn_when_synced(
            "upstream's accounts",
            &context,
            actors::feeds::upstream_accounts(context.clone()),
        );
        let leadership = Leadership {
            context,
            supervisor,
            role,
            registration,
            management,
            address,
            config_file: options.config,
            root_certificates,
        };
        let shutting_down = self.shutting_down.clone();
        self.leadership.spawn(async move {
            // A replica joins the election only once it can act, so that it never holds the Lease in place of a working
            // replica.
            let ActorContext { store, settings, .. } = &leadership.context;
            let ready_to_lead = async {
                store.until_synced(Kind::CORE).await;
                store.when(Cluster::has_reviewed_accounts).await;
                let _ = settings.subscribe().wait_for(Option::is_some).await;
            };
            if shutting_down.run_until_cancelled(ready_to_lead).await.is_some() {
                leadership.run(shutting_down).await;
            }
        });
        Ok(())
    }

    fn spawn(&mut self, name: &'static str, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(task.map(move |()| name));
    }

    /// Starts the task only after the cache has synced, so that it never acts on a partial cache.
    fn spawn_when_synced(
        &mut self,
        name: &'static str,
        context: &ActorContext,
        task: impl Future<Output = ()> + Send + 'static,
    ) {
        let ActorContext { store, stopping, .. } = context.clone();
        self.spawn(name, async move {
            if stopping.run_until_cancelled(store.until_synced(Kind::CORE)).await.is_some() {
                task.await;
            }
        });
    }

    /// Fails readiness, but keeps serving for at least `drain`, while the Service's endpoints are updated and the
    /// leader saves its checkpoints. Then lets the requests in flight finish.
    async fn stop(mut self, drain: Duration) {
        if self.tasks.is_empty() {
            return;
        }
        tracing::info!("stopping");
        let deadline = Instant::now() + SHUTDOWN_TIMEOUT;
        self.shutting_down.cancel();
        let _ =
            tokio::join!(timeout_at(deadline - FINAL_STEP_TIME, self.leadership.join_next()), sleep(drain));
        self.stopping.cancel();
        let _ = timeout_at(deadline, async { while self.tasks.join_next().await.is_some() {} }).await;
        self.flush_events.cancel();
        let _ =
            timeout_at(deadline.min(Instant::now() + FINAL_STEP_TIME), self.event_writer.join_next()).await;
        tracing::info!("stopped");
    }
}

/// Most of this time is for saving checkpoints. It must be shorter than the pod's `terminationGracePeriodSeconds`.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(57);
/// The part of `SHUTDOWN_TIMEOUT` that the leader may not use, and also the longest wait for the last events.
const FINAL_STEP_TIME: Duration = Duration::from_secs(5);
const DRAIN_TIME: Duration = Duration::from_secs(5);
