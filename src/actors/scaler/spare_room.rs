//! Writes the statuses of CapacityBuffers and ProvisioningRequests.

use futures_util::{StreamExt, stream};
use kube::{
    api::{Patch, PatchParams},
    core::Request,
};

use crate::{
    actors::LeaderContext,
    cluster::Address,
    feed::ApiError,
    model::Key,
    plan::scale_up::{Plan, StatusWrite},
};

/// Each write wakes the scaler, whose next pass makes the writes that this one has left.
pub async fn write_statuses(context: &LeaderContext, plan: &Plan) {
    let verdicts = plan.spare_room.iter().filter(|_| plan.stand_by.is_none());
    let writes = Vec::from_iter(verdicts.filter_map(|it| Some((it, it.write.as_ref()?))).take(MAX_WRITES));
    stream::iter(writes)
        .for_each_concurrent(CONCURRENT_WRITES, |(verdict, status)| async move {
            let (kind, object) = (verdict.object.kind.name(), &verdict.object.key);
            match write(context, object, status).await {
                Ok(()) => {
                    tracing::info!(kind, %object, reason = verdict.outcome.label(), "{}", verdict.outcome)
                }
                // The object has changed or gone, and the next pass will see that.
                Err(failure) if failure.is(409) || failure.is(404) => {}
                Err(error) => tracing::warn!(kind, %object, %error, "cannot write the status"),
            }
        })
        .await;
}

async fn write(
    context: &LeaderContext,
    Key { namespace, name }: &Key,
    StatusWrite { kind, patch }: &StatusWrite,
) -> Result<(), ApiError> {
    let Address { group, version, plural, .. } = kind.address();
    let collection = Request::new(format!(
        "/apis/{group}/{}/namespaces/{namespace}/{plural}",
        version.unwrap_or_default()
    ));
    let request =
        collection.patch_subresource("status", name, &PatchParams::default(), &Patch::Merge(patch))?;
    Ok(context.client.request_text(request).await.map(drop)?)
}

// These keep a pass short, so that a pending pod does not wait behind statuses.
const MAX_WRITES: usize = 40;
const CONCURRENT_WRITES: usize = 4;
