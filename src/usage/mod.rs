//! Reads usage samples from the metrics API, an external metrics adapter, or Prometheus, and the signals
//! that those samples lack from the kubelets.

mod external_metrics;
pub mod kubelet;
mod metrics_api;
pub mod prometheus;

use std::collections::BTreeSet;

use futures_util::future::join_all;
use kube::Client;

use crate::{
    cluster::Cluster,
    config::Settings,
    model::{Name, PodUsage, root_cause, shortened},
};

/// The latest usage of the pods that could be measured.
#[derive(Default)]
pub struct Reading {
    pub samples: Vec<PodUsage>,
    failures: Vec<ReadFailure>,
}

struct ReadFailure {
    /// The namespace that could not be read. `None` means all namespaces.
    namespace: Option<Name>,
    message: String,
}

impl Reading {
    pub fn of(samples: Vec<PodUsage>) -> Self {
        Self { samples, failures: Vec::new() }
    }

    /// The message of the first failure in any namespace.
    pub fn failure(&self) -> Option<&str> {
        self.failures.first().map(|failure| &*failure.message)
    }

    /// The message of the first failure that affects this namespace.
    pub fn failure_in(&self, namespace: &Name) -> Option<&str> {
        let applies =
            |failure: &&ReadFailure| failure.namespace.as_ref().is_none_or(|failed| failed == namespace);
        self.failures.iter().find(applies).map(|failure| &*failure.message)
    }
}

/// Reads the latest usage from the source that the settings choose. `only` limits the namespaces.
pub async fn read(
    client: &Client,
    cluster: &Cluster,
    settings: &Settings,
    only: Option<&BTreeSet<Name>>,
) -> Reading {
    if settings.recommender.external_metrics.enabled {
        return external_metrics::read(client, cluster, settings, only).await;
    }
    let scopes = only.map_or(vec![None], |namespaces| namespaces.iter().map(Some).collect());
    let answers = join_all(scopes.iter().map(|scope| metrics_api::pod_usage(client, cluster, *scope))).await;
    let mut reading = Reading::default();
    for (scope, answer) in scopes.into_iter().zip(answers) {
        match answer {
            Ok(samples) if reading.samples.is_empty() => reading.samples = samples,
            Ok(samples) => reading.samples.extend(samples),
            Err(error) => reading.failures.push(ReadFailure {
                namespace: scope.cloned(),
                message: format!(
                    "usage cannot be read from metrics.k8s.io ({}); check that `kubectl top pod` works",
                    error_message(error)
                ),
            }),
        }
    }
    reading
}

fn error_message(error: kube::Error) -> String {
    match error {
        kube::Error::Api(status) => shortened(&status.message),
        other => shortened(&root_cause(&other)),
    }
}
