//! Evicts the pods that `disruption` chooses, through the Eviction API.

use std::future;

use jiff::Timestamp;
use kube::core::Request;
use serde_json::json;
use tokio::{sync::watch, task::block_in_place, time::Instant};

use super::{Census, Context, record_pass};
use crate::{
    api::Vpa,
    cluster::{Cluster, Kind},
    config::Settings,
    disruption::{self, Eviction, Hold, Recent, Verdict},
    feed::Failure,
    model::{Key, Pod, joined},
};

struct Updater {
    context: Context,
    recent: Recent,
    census: Census,
}

/// `webhook` holds what stops admission from working. An evicted pod would come back unchanged then.
pub async fn run(context: Context, webhook: watch::Receiver<Result<(), String>>) {
    let mut updater = Updater {
        context: context.clone(),
        recent: Recent::default(),
        census: Census::new("plimsoll_updater_pods"),
    };
    // The first interval gives the API server time to take up the webhook's registration.
    let mut last = Instant::now();
    while let Some(settings) =
        context.next_pass(Some(last), |settings| settings.updater.interval, future::pending()).await
    {
        last = Instant::now();
        let fit_to_act =
            webhook.borrow().clone().and(context.store.live(Kind::CORE).map_err(|state| state.to_string()));
        match fit_to_act {
            Ok(()) => updater.pass(&settings).await,
            Err(cause) => tracing::warn!(cause, "evicting nothing"),
        }
        record_pass("updater", last.elapsed());
    }
}

impl Updater {
    async fn pass(&mut self, settings: &Settings) {
        let cluster = self.context.store.snapshot();
        let now = Timestamp::now();
        self.recent.forget_what_has_passed(&cluster, now);
        let verdicts = block_in_place(|| disruption::plan(&cluster, settings, &self.recent, now));
        self.census.publish(
            verdicts.iter().map(|verdict| verdict.decision.as_ref().map_or_else(Hold::label, |_| "Evict")),
        );

        for Verdict { pod, vpa, decision } in &verdicts {
            match decision {
                _ if self.context.stopping.is_cancelled() => return,
                Ok(Eviction { motive, changes }) if settings.dry_run => {
                    let message =
                        format!("would be evicted but for dryRun: {motive}; {}", joined(changes, ", "));
                    self.context.events.normal(&**pod, "DryRunEviction", message);
                }
                Ok(eviction) => self.evict(&cluster, pod, vpa, eviction).await,
                Err(hold) if hold.is_stuck() => {
                    self.context.events.normal(&**pod, "NotEvicted", format!("Pod keeps its size: {hold}."));
                }
                Err(_) => {}
            }
        }
    }

    async fn evict(
        &mut self,
        cluster: &Cluster,
        pod: &Pod,
        vpa: &Vpa,
        Eviction { motive, changes }: &Eviction,
    ) {
        let events = &self.context.events;
        let result = match request_eviction(&self.context, pod).await {
            Ok(()) => {
                self.recent.note_eviction(cluster, pod, Timestamp::now());
                let why = format!(
                    "to apply resource recommendation: {motive}. Its replacement should get {}.",
                    joined(changes, ", ")
                );
                tracing::info!(pod = %pod.key, vpa = %vpa.key.name, "evicted {why}");
                events.normal(pod, "EvictedByVPA", format!("Pod was evicted by VPA Updater {why}"));
                events.normal(vpa, "EvictedPod", format!("VPA Updater evicted Pod {} {why}", pod.key.name));
                "evicted"
            }
            Err(failure) if failure.is(404) || failure.is(409) => "gone",
            Err(error) => {
                tracing::warn!(pod = %pod.key, %error, "eviction failed");
                events.warning(
                    pod,
                    "EvictionFailed",
                    format!("Pod could not be evicted to change its size: {error}"),
                );
                if error.is(429) { "refused" } else { "failed" }
            }
        };
        metrics::counter!("plimsoll_evictions_total", "result" => result, "reason" => motive.label())
            .increment(1);
        let Key { namespace, name } = &vpa.key;
        let labels = [
            ("update_mode", vpa.mode().to_string()),
            ("vpa_name", name.to_string()),
            ("vpa_namespace", namespace.to_string()),
        ];
        match result {
            "evicted" => metrics::counter!("vpa_updater_evicted_pods_total", &labels).increment(1),
            "gone" => {}
            _ => metrics::counter!("vpa_updater_failed_eviction_attempts_total", &labels).increment(1),
        }
    }
}

async fn request_eviction(context: &Context, pod: &Pod) -> Result<(), Failure> {
    let Key { namespace, name } = &pod.key;
    let body = json!({
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"namespace": namespace, "name": name},
        // A StatefulSet's next pod has the same name.
        "deleteOptions": {"preconditions": {"uid": pod.uid}},
    });
    let pods = Request::new(format!("/api/v1/namespaces/{namespace}/pods"));
    let request =
        pods.create_subresource("eviction", name, &Default::default(), body.to_string().into_bytes())?;
    context.client.request_text(request).await?;
    Ok(())
}
