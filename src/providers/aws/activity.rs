//! What AWS is doing to a group at the moment: failing to launch instances, or replacing them.

use jiff::{SignedDuration, Timestamp};

use super::{
    CallError,
    access::Service,
    catalog::describe_nodegroup,
    client::Client,
    parameters,
    wire::{Activity, Group, InstanceRefresh, Reply},
};
use crate::model::{GroupFailure, shortened};

/// Returns the failure of the group's latest launch, if that launch failed. Raising the desired capacity succeeds
/// even if EC2 can launch nothing, so failures show only in the scaling activities.
pub async fn last_failure(client: &Client, group: &Group) -> Result<Option<GroupFailure>, CallError> {
    let request = parameters([("AutoScalingGroupName", &group.name), ("MaxRecords", "20")]);
    let read = client.read(Service::AutoScaling, "DescribeScalingActivities", &request);
    let reply: Reply<Activity> = client.look_ups.run("autoscaling:DescribeScalingActivities", read).await?;
    let mut launches = reply.page.split().0;
    launches
        .retain(|it| it.description.starts_with("Launching") && !it.description.contains("into warm pool"));
    let has_failed = |activity: &Activity| matches!(&*activity.status_code, "Failed" | "Cancelled");
    launches.sort_by_key(|activity| (activity.start_time, has_failed(activity)));
    let failures: Vec<_> = launches.into_iter().rev().take_while(has_failed).collect();
    // After a failure in one zone, AWS tries the group's other zones.
    let failing_since = failures.last().and_then(|activity| activity.start_time);
    let has_tried_every_zone = failures.len() >= group.availability_zones.items.len()
        || failing_since.is_some_and(|since| Timestamp::now().duration_since(since) >= TIME_FOR_OTHER_ZONES);
    Ok(failures.first().filter(|_| has_tried_every_zone).map(|activity| GroupFailure {
        words: shortened(if activity.status_message.is_empty() {
            &activity.description
        } else {
            &activity.status_message
        }),
        at: activity.start_time,
    }))
}

/// Whether EKS is updating the managed node group, or an instance refresh is under way.
pub async fn is_rolling_out(client: &Client, group: &Group) -> Result<bool, CallError> {
    if let Some(name) = group.nodegroup() {
        return Ok(describe_nodegroup(client, name).await?.status.as_deref() == Some("UPDATING"));
    }
    // The newest refresh comes first, and only one can run at a time.
    let request = parameters([("AutoScalingGroupName", &group.name), ("MaxRecords", "1")]);
    let read = client.read(Service::AutoScaling, "DescribeInstanceRefreshes", &request);
    let reply: Reply<InstanceRefresh> =
        client.look_ups.run("autoscaling:DescribeInstanceRefreshes", read).await?;
    let running = ["Pending", "InProgress", "Baking", "Cancelling", "RollbackInProgress"];
    Ok(reply.page.split().0.iter().any(|refresh| running.contains(&&*refresh.status)))
}

const TIME_FOR_OTHER_ZONES: SignedDuration = SignedDuration::from_mins(2);
