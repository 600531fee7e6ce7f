//! The CapacityBuffers and ProvisioningRequests, each with what plimsoll does about it.

use super::{Forecast, Reason};
use crate::{cluster::Cluster, config::NodeSettings, model::Owner};

pub fn objects(cluster: &Cluster) -> impl Iterator<Item = Owner> {
    cluster.capacity_buffers().map(|it| it.id()).chain(cluster.provisioning_requests().map(|it| it.id()))
}

impl Forecast {
    pub(super) fn spare_room(&self) -> Vec<(Owner, Reason)> {
        let Some(plan) = &self.growth else {
            let reason = || match self.settings.nodes.has_provider() {
                true => Reason::new("NextPass", "the scaler looks at it in its next pass"),
                false => Reason::new("NoProvider", NodeSettings::NO_PROVIDER),
            };
            return objects(&self.cluster).map(|object| (object, reason())).collect();
        };
        plan.spare_room
            .iter()
            .map(|it| (it.object.clone(), Reason::new(it.outcome.label(), &it.outcome)))
            .collect()
    }
}
