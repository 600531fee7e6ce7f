//! Sets the sizes of groups, and reports each outcome to the planner.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use tokio::time::timeout;

use super::{Scaler, provider_set::Inventory};
use crate::{
    actors::LeaderContext,
    config::Settings,
    model::ResizeError,
    plan::{GroupResize, GroupResizeOutcome},
    providers::ResizeRequest,
};

pub struct Resized {
    pub resize: GroupResize,
    pub error: Option<ResizeError>,
    pub outcome: GroupResizeOutcome,
}

impl Scaler {
    pub(super) async fn resize(
        &self,
        context: &LeaderContext,
        settings: &Settings,
        inventory: &Inventory,
        resizes: Vec<GroupResize>,
    ) -> Vec<Resized> {
        if resizes.is_empty() {
            return Vec::new();
        }
        let _one_batch_at_a_time = self.resize_lock.lock().await;
        let calls = stream::iter(resizes).map(|resize| async move {
            let result = call(context, settings, inventory, &resize).await;
            report(&resize, &result);
            let outcome = self
                .planner
                .with(|planner| planner.record_group_resize(&resize, &result, settings, Timestamp::now()))
                .await;
            Resized { resize, error: result.err(), outcome }
        });
        let resized = calls.buffer_unordered(CONCURRENT_CALLS).collect().await;
        self.provider_set.list_again().await;
        resized
    }
}

async fn call(
    context: &LeaderContext,
    settings: &Settings,
    inventory: &Inventory,
    resize: &GroupResize,
) -> Result<(), ResizeError> {
    let GroupResize { group, to, instances, .. } = resize;
    let provider = inventory
        .providers
        .get(&group.id)
        .filter(|_| context.settings_are_current(settings))
        .ok_or(ResizeError::Changed)?;
    let may_write = || context.held_lease.is_valid();
    let call = provider.resize(
        &inventory.cluster,
        ResizeRequest { group, to: *to, to_remove: instances, may_write: &may_write },
    );
    let timed_out =
        |_| Err(ResizeError::OutcomeUnknown(format!("no answer within {}s", CALL_TIMEOUT.as_secs())));
    timeout(CALL_TIMEOUT, call).await.unwrap_or_else(timed_out)
}

fn report(resize @ GroupResize { group, to, .. }: &GroupResize, result: &Result<(), ResizeError>) {
    match result {
        Ok(()) => tracing::info!(group = %group.id, from = group.target, to, "resized"),
        Err(ResizeError::Changed) => {}
        Err(error) => tracing::warn!(group = %group.id, %error, "cannot resize a node group"),
    }
    if let (Ok(()) | Err(ResizeError::OutcomeUnknown(_)), added @ 1..) = (result, resize.nodes_added()) {
        metrics::counter!("plimsoll_nodes_added_total", "group" => group.id.to_string())
            .increment(added.into());
        metrics::counter!("cluster_autoscaler_scaled_up_nodes_total").increment(added.into());
    }
}

const CONCURRENT_CALLS: usize = 8;
const CALL_TIMEOUT: Duration = Duration::from_secs(40);
