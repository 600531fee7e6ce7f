//! Reads the nodes' signals into the cache, from their kubelets or else from Prometheus.

use std::{future, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

use super::{LeaderContext, record_pass};
use crate::{
    cluster::Observation,
    config::Settings,
    model::{CgroupReading, Node, SignalsFailure, shortened},
    recommend::{QUICK_INTERVAL, nodes_to_read},
    usage::{
        kubelet::{Access, Kubelets},
        prometheus::{PrometheusError, signals::SignalQueries},
    },
};

/// The observations that the recommender has not taken yet.
#[derive(Clone, Default)]
pub struct Observations(watch::Sender<Vec<Observation>>);

impl Observations {
    pub fn take(&self) -> Vec<Observation> {
        self.0.send_replace(Vec::new())
    }

    pub async fn until_one_is_urgent(&self) {
        let _ = self.0.subscribe().wait_for(|all| all.iter().any(|observation| observation.is_starved)).await;
    }

    /// Drops them if the recommender is far behind. Peaks and lasting throttling show again in the node's next reading.
    fn add(&self, mut more: Vec<Observation>) {
        self.0.send_if_modified(|all| {
            let is_urgent = more.iter().any(|observation| observation.is_starved);
            if all.len() < MAX_OBSERVATIONS {
                all.append(&mut more);
            }
            is_urgent
        });
    }
}

pub async fn run(context: LeaderContext, cluster_certificates: Arc<[Vec<u8>]>, observations: Observations) {
    let (mut kubelets, mut last, mut last_source) =
        (Kubelets::new(cluster_certificates), None::<Instant>, None);
    let quick_pass = async |last: Option<Instant>| match last {
        Some(last) => sleep_until(last + QUICK_INTERVAL.unsigned_abs()).await,
        None => future::pending().await,
    };
    while let Some(settings) =
        context.next_pass(last, |settings| settings.recommender.interval, quick_pass(last)).await
    {
        let began = *last.insert(Instant::now());
        // After an edit every node is asked again soon, so that a condition does not outlive its cause for long.
        let source = (settings.recommender.kubelet.clone(), settings.recommender.prometheus.clone());
        if last_source.replace(source.clone()).is_some_and(|earlier| earlier != source) {
            context.store.forget_signals();
        }
        if settings.recommender.reads_signals() {
            context
                .stopping
                .run_until_cancelled(pass(&context, &settings, &mut kubelets, &observations))
                .await;
            record_pass("signals", began.elapsed());
        }
    }
}

async fn pass(
    context: &LeaderContext,
    settings: &Settings,
    kubelets: &mut Kubelets,
    observations: &Observations,
) {
    let (cluster, recommender) = (context.store.snapshot(), &settings.recommender);
    let (nodes, namespace) =
        (nodes_to_read(&cluster, settings, Timestamp::now()), cluster.own_namespace().clone());
    drop(cluster);
    if nodes.is_empty() {
        return;
    }
    let sources = Sources {
        kubelets: match recommender.kubelet.enabled {
            true => Some(kubelets.access(&context.client, &namespace, &recommender.kubelet).await),
            false => None,
        },
        prometheus: recommender.prometheus.is_enabled().then(|| SignalQueries::open(&recommender.prometheus)),
    };
    // Nodes that hang must not hold up the canaries' next reading. The nodes that are left go first in the next pass.
    let (sources, began) = (&sources, Instant::now());
    let in_time = stream::iter(nodes).take_while(|_| future::ready(began.elapsed() < MAX_PASS_TIME));
    in_time
        .for_each_concurrent(CONCURRENT_READS, |node| async move {
            let outcome = sources.read(context, &node).await;
            let result = outcome.as_ref().map_or_else(SignalsFailure::label, |_| "Read");
            metrics::counter!("plimsoll_signal_reads_total", "result" => result).increment(1);
            let observed = context.store.apply_readings(&node.name, outcome, Timestamp::now());
            observed.iter().filter(|it| it.counts_as_kill).for_each(|kill| report_kill(context, kill));
            observations.add(observed);
        })
        .await;
}

/// A source that is not configured is `None`.
struct Sources<'a> {
    kubelets: Option<Result<Access, SignalsFailure>>,
    prometheus: Option<Result<SignalQueries<'a>, PrometheusError>>,
}

impl Sources<'_> {
    async fn read(&self, context: &LeaderContext, node: &Node) -> Result<Vec<CgroupReading>, SignalsFailure> {
        let kubelet = match &self.kubelets {
            Some(Ok(access)) => match access.read(node).await {
                Ok(readings) => return Ok(readings),
                Err(failure) => Some(failure),
            },
            Some(Err(failure)) => Some(failure.clone()),
            None => None,
        };
        let outcome = match &self.prometheus {
            Some(Ok(queries)) => {
                let pods: Vec<_> =
                    context.store.snapshot().pods_on(&node.name).map(|pod| pod.key.clone()).collect();
                queries.read(&pods).await
            }
            Some(Err(error)) => Err(error.clone()),
            None => return Err(kubelet.unwrap_or(SignalsFailure::Disabled)),
        };
        outcome.map_err(|error| SignalsFailure::Prometheus {
            cause: shortened(&error.to_string()).into(),
            kubelet: kubelet.map(Box::new),
        })
    }
}

/// Nothing else shows such a kill, since the container does not restart.
fn report_kill(context: &LeaderContext, Observation { pod, container, is_kill_reported, .. }: &Observation) {
    let message = match is_kill_reported {
        true => format!(
            "The kernel has OOM-killed a process of {container}. That counts as an OOM kill of the container."
        ),
        false => format!(
            "{container} keeps filling its memory limit and then freeing the memory, as when a child process is \
             OOM-killed. That counts as an OOM kill of the container."
        ),
    };
    context
        .store
        .snapshot()
        .pod(pod)
        .into_iter()
        .for_each(|pod| context.events.warning(&**pod, "ChildOomKilled", &message));
}

const CONCURRENT_READS: usize = 4;
const MAX_PASS_TIME: Duration = Duration::from_secs(15);
const MAX_OBSERVATIONS: usize = 100_000;
