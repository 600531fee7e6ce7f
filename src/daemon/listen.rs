//! Parses and binds the addresses of the `--*-listen` flags.

use std::{fmt, str::FromStr};

use tokio::net::TcpListener;

use super::DaemonError;

/// `HOST:PORT`, or `:PORT` for every interface.
#[derive(Clone, Debug)]
pub struct ListenAddress {
    host: String,
    port: u16,
}

impl ListenAddress {
    pub fn new(host: &str, port: u16) -> Self {
        Self { host: host.into(), port }
    }

    pub(super) async fn bind(&self, flag: &'static str) -> Result<TcpListener, DaemonError> {
        let bound = match &*self.host {
            // `::` accepts IPv4 connections as well. `0.0.0.0` is the fallback for hosts without IPv6.
            "" => match TcpListener::bind(("::", self.port)).await {
                Err(_) => TcpListener::bind(("0.0.0.0", self.port)).await,
                bound => bound,
            },
            _ => TcpListener::bind(self.to_string()).await,
        };
        let listener = bound.map_err(|source| DaemonError::Listen { flag, address: self.clone(), source })?;
        if let Ok(address) = listener.local_addr() {
            tracing::info!(%address, flag, "listening");
        }
        Ok(listener)
    }
}

impl FromStr for ListenAddress {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parsed = text.rsplit_once(':').and_then(|(host, port)| Some(Self::new(host, port.parse().ok()?)));
        parsed.ok_or("write it as HOST:PORT, or as :PORT for every interface")
    }
}

impl fmt::Display for ListenAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}
