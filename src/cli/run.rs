//! `plimsoll run`: starts the daemon.

use std::{net::IpAddr, path::PathBuf};

use clap::Args;

use super::{ClusterArguments, CommandError, CredentialsArguments, logging::LogFormat};
use crate::{
    actors,
    config::DEFAULT_NAMESPACE,
    daemon::{self, ListenAddress, Options, WebhookUrl},
    model::Name,
};

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    cluster: ClusterArguments,
    /// The daemon's own namespace, which holds its ConfigMap and Secret
    #[arg(long, env = "PLIMSOLL_NAMESPACE", default_value = DEFAULT_NAMESPACE, value_parser = super::namespace)]
    namespace: Name,
    /// Read settings from this file instead of the ConfigMap; edits apply without a restart
    #[arg(long, env = "PLIMSOLL_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    credentials: CredentialsArguments,
    /// Where to serve /mutate and /validate over TLS [default: :8443, or the port of --webhook-url]
    #[arg(long, env = "PLIMSOLL_WEBHOOK_LISTEN", value_name = "ADDR")]
    webhook_listen: Option<ListenAddress>,
    /// Outside the cluster: register the webhooks at this base URL, such as https://127.0.0.1:8443
    #[arg(long, env = "PLIMSOLL_WEBHOOK_URL", value_name = "URL")]
    webhook_url: Option<WebhookUrl>,
    /// The address at which the other replicas reach this one, if --webhook-listen names none
    #[arg(long, env = "PLIMSOLL_POD_IP", value_name = "IP", default_value = "127.0.0.1")]
    pod_ip: IpAddr,
    /// Where to serve /metrics, /healthz and /readyz
    #[arg(long, env = "PLIMSOLL_HTTP_LISTEN", value_name = "ADDR", default_value = ":8080")]
    http_listen: ListenAddress,
    /// Where to serve the dashboard, read-only and without authentication
    #[arg(long, env = "PLIMSOLL_DASHBOARD_LISTEN", value_name = "ADDR", default_value = "127.0.0.1:8081")]
    dashboard_listen: ListenAddress,
    /// The format of the log on stderr; set PLIMSOLL_LOG=debug for more detail
    #[arg(long, env = "PLIMSOLL_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    pub log_format: LogFormat,
}

pub async fn execute(arguments: Arguments) -> Result<(), CommandError> {
    let Arguments {
        cluster,
        namespace,
        config,
        credentials,
        webhook_listen,
        webhook_url,
        http_listen,
        pod_ip,
        dashboard_listen,
        ..
    } = arguments;
    crate::credentials::confine_to(credentials.credentials_dir);
    if let Some(path) = &config {
        if !path.is_file() {
            return Err(CommandError::BadInput(format!(
                "--config {}: there is no such regular file",
                path.display()
            )));
        }
        // Refuse to start with an invalid file. It may be a mounted ConfigMap that has been emptied, and there are
        // no earlier settings to fall back on.
        actors::settings::read_file(path).map_err(CommandError::bad_input)?;
    }
    let webhook_listen = webhook_listen.or(webhook_url.as_ref().map(WebhookUrl::listen_address));
    let options = Options {
        kubeconfig: cluster.kubeconfig,
        context: cluster.context,
        namespace,
        config,
        webhook_listen: webhook_listen.unwrap_or_else(|| ListenAddress::new("", 8443)),
        webhook_url,
        http_listen,
        pod_ip,
        dashboard_listen,
    };
    daemon::run(options).await.map_err(CommandError::at_run_time)
}
