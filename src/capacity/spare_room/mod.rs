//! Room that is kept for pods which do not exist yet. Each such pod is a placeholder, which exists only in a projection.
//!
//! `buffer` and `request` turn the two kinds of object into placeholders, and [`SpareRoom`] puts those on nodes.

mod buffer;
mod placement;
mod request;

use std::sync::Arc;

use jiff::Timestamp;

pub use self::{
    buffer::{BufferProblem, BufferSize, buffer_sizes},
    placement::SpareRoom,
    request::{booked_until, placeholders_of_request},
};
use crate::{
    cluster::Cluster,
    model::{Name, Owner, Pod, ProvisioningRequest},
    sizing::Sizer,
};

/// Identical placeholders.
#[derive(Clone)]
pub struct Placeholders {
    /// A CapacityBuffer or a ProvisioningRequest.
    pub owner: Owner,
    pub pod: Arc<Pod>,
    pub count: usize,
}

/// Why no pod can be made from a PodTemplate.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum TemplateProblem {
    #[error("the PodTemplate {0} does not exist")]
    Missing(Name),
    #[error("the LimitRange {limit_range} would refuse the pods of the PodTemplate {template}")]
    Refused { template: Name, limit_range: Name },
}

impl Placeholders {
    fn new(owner: Owner, mut pod: Pod, count: usize) -> Self {
        if !pod.spec.placement.spreads.is_empty() {
            let placement = &mut Arc::make_mut(&mut pod.spec).placement;
            placement.spreads.iter_mut().for_each(|spread| spread.ignores_leaving_nodes = true);
        }
        Self { owner, pod: pod.into(), count }
    }
    pub fn is_of_a_buffer(&self) -> bool {
        self.owner.kind.name() == "CapacityBuffer"
    }
}

/// The template's pod as admission would leave it.
fn admitted(cluster: &Cluster, sizer: &Sizer, name: &Name, owner: Owner) -> Result<Pod, TemplateProblem> {
    let template = cluster
        .pod_template(&owner.key.namespace, name)
        .ok_or_else(|| TemplateProblem::Missing(name.clone()))?;
    let mut pod = template.pod.clone();
    if let Some(class) = cluster.runtime_class(&template.runtime_class) {
        class.apply_to(Arc::make_mut(&mut pod.spec));
    }
    let spec = sizer.admitted_spec(&pod);
    match sizer.refusing_limit_range(&pod, || spec.clone()) {
        Some(limit_range) => Err(TemplateProblem::Refused { template: name.clone(), limit_range }),
        None => Ok(Pod { controller: Some(owner.into()), ..pod.recreated_with(spec) }),
    }
}

/// The placeholders of each request that is booked or has nodes on their way, and then those of each buffer. That is
/// the order in which scale-up places them.
pub fn all_placeholders(cluster: &Cluster, sizer: &Sizer, now: Timestamp) -> Vec<Placeholders> {
    let holds_room = |request: &&Arc<ProvisioningRequest>| {
        let has_attempt = cluster
            .state()
            .provisionings
            .get(&request.key)
            .is_some_and(|it| it.uid == request.uid && it.attempt.is_some());
        request.ending().is_none() && booked_until(request).map_or(has_attempt, |until| now < until)
    };
    let mut requests = Vec::from_iter(
        cluster.provisioning_requests().filter(|it| it.is_of_a_known_class()).filter(holds_room),
    );
    requests.sort_by_key(|request| (booked_until(request).is_none(), request.created));
    let of_requests = requests
        .into_iter()
        .flat_map(|request| placeholders_of_request(cluster, sizer, request).unwrap_or_default());
    let of_buffers =
        buffer_sizes(cluster, sizer).into_iter().filter_map(|(_, size)| Some(size.ok()?.placeholders));
    of_requests.chain(of_buffers).filter(|it| it.count > 0).collect()
}
