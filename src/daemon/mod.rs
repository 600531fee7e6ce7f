//! `plimsoll run`: starts everything in order, watches over it, and stops it cleanly.

mod certificate;
mod endpoints;
mod listen;
mod permissions;
mod registration;
mod server;
mod telemetry;

use std::{io, path::PathBuf, time::Duration};

use tokio::{
    signal::unix::{SignalKind, signal},
    sync::watch,
    task::JoinSet,
    time::timeout,
};
use tokio_util::sync::CancellationToken;

pub use certificate::crypto_provider;
pub use listen::ListenAddress;
pub use registration::WebhookUrl;

use self::{endpoints::Endpoints, registration::Registration};
use crate::{
    actors::{self, Context, events::Events},
    cluster::Kind,
    feed::{ConnectError, Connection, Store},
    model::Name,
};

pub struct Options {
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
    pub namespace: Name,
    pub config: Option<PathBuf>,
    pub webhook_listen: ListenAddress,
    pub webhook_url: Option<WebhookUrl>,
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

/// Runs until SIGTERM or SIGINT, or until a task dies, which ends the process so that it restarts.
pub async fn run(options: Options) -> Result<(), DaemonError> {
    let listen_for =
        |kind| signal(kind).map_err(|error| DaemonError::SetUp(format!("signal handling: {error}")));
    let (mut terminate, mut interrupt) =
        (listen_for(SignalKind::terminate())?, listen_for(SignalKind::interrupt())?);
    let mut daemon = Daemon::default();
    let outcome = tokio::select! {
        Err(error) = daemon.start_and_supervise(options) => Err(error),
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    };
    daemon.stop().await;
    outcome
}

#[derive(Default)]
struct Daemon {
    tasks: JoinSet<&'static str>,
    stopping: CancellationToken,
    /// Outlives the other tasks, to write their last events.
    event_writer: JoinSet<()>,
    flush_events: CancellationToken,
}

impl Daemon {
    async fn start_and_supervise(&mut self, options: Options) -> Result<(), DaemonError> {
        self.start(options).await?;
        let ended = self
            .tasks
            .join_next()
            .await
            .map(|ended| ended.map_or_else(|panic| panic.to_string(), Into::into));
        Err(DaemonError::TaskEnded(ended.unwrap_or_default()))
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
        let client = connection.client.clone();
        permissions::check(&client, &options.namespace).await?;
        let http = options.http_listen.bind("--http-listen").await?;
        let webhook = options.webhook_listen.bind("--webhook-listen").await?;
        let certificate =
            certificate::obtain(&client, &options.namespace, options.webhook_url.as_ref()).await?;

        let (events, queue) = Events::new();
        self.event_writer.spawn(queue.run(client.clone(), self.flush_events.clone()));
        let context = Context {
            client,
            store: Store::new(options.namespace.clone()),
            settings: watch::Sender::default(),
            events,
            stopping: self.stopping.clone(),
        };
        self.spawn("watches", actors::feeds::core(context.clone(), connection.clone()));
        let (reached, management) = watch::channel(None);
        self.spawn("Cluster API watches", actors::feeds::cluster_api(context.clone(), connection, reached));
        self.spawn("settings", actors::settings::run(context.clone(), options.config));
        self.spawn("metrics upkeep", telemetry::upkeep(metrics.clone(), self.stopping.clone()));

        let (registered, registration) = watch::channel(Err("the webhook is not registered yet".to_owned()));
        let endpoints = Endpoints { context: context.clone(), metrics, registration: registration.clone() };
        self.spawn("HTTP server", server::serve(http, None, endpoints.clone(), Endpoints::operations));
        self.spawn(
            "webhook server",
            server::serve(webhook, Some(certificate.acceptor), endpoints.clone(), Endpoints::webhook),
        );
        match options.dashboard_listen.bind("--dashboard-listen").await {
            Ok(listener) => {
                self.spawn("dashboard", server::serve(listener, None, endpoints, Endpoints::dashboard))
            }
            Err(error) => tracing::warn!("running without the dashboard: {error}"),
        }

        let webhooks = Registration { ca_bundle: certificate.authority, url: options.webhook_url };
        self.spawn_when_synced("registration", &context, webhooks.maintain(context.clone(), registered));
        self.spawn_when_synced("custom targets", &context, actors::feeds::scales(context.clone()));
        self.spawn_when_synced("recommender", &context, actors::recommender::run(context.clone()));
        self.spawn_when_synced("updater", &context, actors::updater::run(context.clone(), registration));
        self.spawn_when_synced("scaler", &context, actors::scaler::run(context.clone(), management));
        Ok(())
    }

    fn spawn(&mut self, name: &'static str, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(async move {
            task.await;
            name
        });
    }

    /// Nothing acts on a cache that is still filling.
    fn spawn_when_synced(
        &mut self,
        name: &'static str,
        context: &Context,
        task: impl Future<Output = ()> + Send + 'static,
    ) {
        let Context { store, stopping, .. } = context.clone();
        self.spawn(name, async move {
            if stopping.run_until_cancelled(store.until_synced(Kind::CORE)).await.is_some() {
                task.await;
            }
        });
    }

    /// Lets requests and writes in flight finish, within a pod's grace period.
    async fn stop(mut self) {
        if self.tasks.is_empty() {
            return;
        }
        tracing::info!("stopping");
        self.stopping.cancel();
        let _ = timeout(GRACE_FOR_TASKS, async { while self.tasks.join_next().await.is_some() {} }).await;
        self.flush_events.cancel();
        let _ = timeout(GRACE_FOR_EVENTS, self.event_writer.join_next()).await;
        tracing::info!("stopped");
    }
}

/// Mostly for saving checkpoints. Together these stay within the default 30 s.
const GRACE_FOR_TASKS: Duration = Duration::from_secs(22);
const GRACE_FOR_EVENTS: Duration = Duration::from_secs(5);
