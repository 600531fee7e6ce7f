//! Keeps each CapacityBuffer's room, as far as that is possible, and derives its status.

use super::{RoomOutcome, RoomVerdict, StatusWrite, Wanted};
use crate::{
    api::Condition,
    capacity::{BufferProblem, BufferSize},
    cluster::Kind,
    model::{BufferStatus, CapacityBuffer, TemplateReference},
    plan::scale_up::{Plan, expanders::Expanders, pack::Packer},
};

impl<'a> Wanted<'a> {
    pub(super) fn place_buffers(
        &'a self,
        packer: &mut Packer<'a, '_>,
        expanders: &Expanders,
        plan: &mut Plan,
    ) {
        let sets = Vec::from_iter(
            self.buffers.iter().filter_map(|(_, size)| Some(&size.as_ref().ok()?.placeholders)),
        );
        let mut rooms = self.find_room(&sets, true, packer, expanders, &plan.unusable).into_iter();
        for (buffer, size) in &self.buffers {
            let outcome = match size {
                Ok(BufferSize { quota, .. }) => {
                    RoomOutcome::Buffered { room: rooms.next().unwrap_or_default(), quota: quota.clone() }
                }
                Err(problem) => RoomOutcome::InvalidBuffer(problem.clone()),
            };
            let status =
                self.status(buffer, size.as_ref().ok(), &outcome).filter(|status| *status != buffer.status);
            let write = status
                .map(|status| StatusWrite::new(Kind::CapacityBuffer, &buffer.resource_version, &status));
            plan.spare_room.push(RoomVerdict { object: buffer.id(), outcome, write });
        }
    }

    /// `None` if the status is another controller's to write.
    fn status(
        &self,
        buffer: &CapacityBuffer,
        size: Option<&BufferSize>,
        outcome: &RoomOutcome,
    ) -> Option<BufferStatus> {
        let condition = |kind, holds, reason, message: String| {
            Condition::new(kind, holds, (reason, message), &buffer.status.conditions, self.now)
        };
        let mut conditions = match outcome {
            RoomOutcome::InvalidBuffer(BufferProblem::OtherStrategy(_)) => return None,
            RoomOutcome::Buffered { room, .. } => vec![
                condition(READY, true, "AttributesSetSuccessfully", "its pod and its count are known".into()),
                condition(
                    PROVISIONING,
                    room.missing == 0 && room.free + room.coming > 0,
                    outcome.label(),
                    outcome.to_string(),
                ),
            ],
            _ => vec![
                condition(READY, false, outcome.label(), outcome.to_string()),
                condition(PROVISIONING, false, "NotReadyForProvisioning", outcome.to_string()),
            ],
        };
        conditions.extend(size.and_then(|size| size.quota.as_ref()).map(|(quota, wanted)| {
            condition(
                LIMITED,
                true,
                "ResourceQuotasAllocated",
                format!("the ResourceQuota {quota} has no room for all {wanted} pods"),
            )
        }));
        let of_others =
            buffer.status.conditions.iter().filter(|it| ![READY, PROVISIONING, LIMITED].contains(&&*it.kind));
        conditions.extend(of_others.cloned());
        let template =
            buffer.template.as_ref().and_then(|name| self.cluster.pod_template(&buffer.key.namespace, name));
        Some(BufferStatus {
            replicas: size.map(|size| size.placeholders.count as u32),
            pod_template_ref: template.map(|it| TemplateReference { name: it.key.name.clone() }),
            pod_template_generation: template.map(|it| it.generation),
            provisioning_strategy: Some(buffer.strategy.clone()),
            conditions,
        })
    }
}

const READY: &str = "ReadyForProvisioning";
const PROVISIONING: &str = "Provisioning";
const LIMITED: &str = "LimitedByQuotas";
