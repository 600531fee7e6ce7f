//! The groups of a server that speaks cluster-autoscaler's `externalgrpc` protocol.

mod client;
mod details;
mod wire;

use std::{collections::BTreeMap, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use k8s_openapi::api::core::v1::Node;
use prost::Message;
use tokio::{sync::Mutex, time::Instant};

pub use self::client::check_transport;
use self::{
    client::Client,
    wire::{Deletion, Delta, Id, InstanceStatus, NamedNode},
};
use super::{
    CallError, CallErrorKind, GroupError, ListError, Provider, ResizeError, ResizeRequest, scale_in::ScaleIn,
    shape_of,
};
use crate::{
    cluster::Cluster,
    config::NodeSettings,
    model::{
        Declared, GroupPrices, Instance, Labels, Name, NodeGroup, NodeGroups, Price, root_cause, shortened,
    },
};

pub struct ExternalGrpc {
    client: Client,
    nodes: kube::Api<Node>,
    default_options: wire::Options,
    /// The cached details of each group, by its id.
    details: Mutex<BTreeMap<String, Details>>,
    /// Set after a call for a price has gone unanswered, since each such call delays a listing.
    no_prices_until: Mutex<Option<Instant>>,
}

/// The results of the optional calls, which are cached for `DETAILS_TTL`.
#[derive(Clone)]
struct Details {
    fetched_at: Instant,
    template: Result<Declared, GroupError>,
    options: Result<Option<wire::Options>, CallError>,
    price: Option<Price>,
}

/// By method, the error of the optional call that got no answer.
type Unanswered = BTreeMap<&'static str, CallError>;

impl Provider for ExternalGrpc {
    fn groups<'a>(&'a self, _: &'a Cluster) -> BoxFuture<'a, Result<NodeGroups, ListError>> {
        async { Ok(self.list().await?) }.boxed()
    }

    fn resize<'a>(
        &'a self,
        _: &'a Cluster,
        resize: ResizeRequest<'a>,
    ) -> BoxFuture<'a, Result<(), ResizeError>> {
        self.change(resize).boxed()
    }
}

impl ExternalGrpc {
    pub fn new(settings: &NodeSettings, client: kube::Client) -> Self {
        Self {
            client: Client::new(settings.external_grpc.clone()),
            nodes: kube::Api::all(client),
            default_options: details::defaults(settings),
            details: Mutex::default(),
            no_prices_until: Mutex::default(),
        }
    }

    async fn list(&self) -> Result<NodeGroups, CallError> {
        self.refresh().await?;
        let wire::Groups { groups: mut listed } = self.client.call("NodeGroups", Id::default()).await?;
        listed.retain(|group| !group.id.is_empty());
        listed.sort_by(|a, b| a.id.cmp(&b.id));
        listed.dedup_by(|a, b| a.id == b.id);
        self.details.lock().await.retain(|id, _| listed.iter().any(|group| group.id == *id));
        let (mut groups, mut unanswered) = (NodeGroups::default(), Unanswered::new());
        for group in &listed {
            match self.group(group, &mut unanswered).await {
                Err(GroupError::Call(error)) if error.kind == CallErrorKind::NotApplied => return Err(error),
                read => groups.add((*group.id).into(), read),
            }
        }
        Ok(groups)
    }

    async fn group(
        &self,
        wire::Group { id, min_size, max_size }: &wire::Group,
        unanswered: &mut Unanswered,
    ) -> Result<NodeGroup, GroupError> {
        let bounds =
            u32::try_from(*min_size).ok().zip(u32::try_from(*max_size).ok()).filter(|(min, max)| min <= max);
        let (min, max) = bounds.ok_or(GroupError::InvalidSizes { min: *min_size, max: *max_size })?;
        let (target, instances) = (self.target(id).await?, self.instances(id).await?);
        let Details { template, options, price, .. } = self.details(id, unanswered).await;
        if matches!(options, Ok(Some(options)) if options.is_zero_or_max) {
            return Err(GroupError::ZeroOrMax);
        }
        let advice = "make the server return it from NodeGroupTemplateNodeInfo";
        let declared = match template {
            Ok(template) => Declared { advice: advice.into(), ..template },
            Err(cause) => Declared {
                advice: format!("{advice} ({cause})"),
                is_incomplete: !matches!(&cause, GroupError::Call(error) if error.kind == CallErrorKind::Unimplemented),
                ..Declared::default()
            },
        };
        let shape = |labels: &Labels| shape_of(&(&declared.capacity, labels, &declared.taints));
        // For a group that spans zones, a server may name another zone in each reply.
        let (shape, shape_with_zone) =
            (shape(&declared.labels.filtered(|key, _| !key.contains("zone"))), shape(&declared.labels));
        Ok(NodeGroup {
            id: (**id).into(),
            min,
            max,
            target,
            instances,
            version_1_shape: Some(shape_with_zone).filter(|with_zone| *with_zone != shape),
            shape,
            declared,
            prices: GroupPrices {
                annotated: None,
                types: price.map(|price| (Name::default(), Some(price.into()))).into_iter().collect(),
            },
            version: target.to_string().into(),
            options: options
                .clone()
                .ok()
                .flatten()
                .map(|options| details::options(options, &self.default_options))
                .unwrap_or_default(),
            unsettled: options.err().map(|cause| format!("has options that cannot be read ({cause})")),
            ..NodeGroup::default()
        })
    }

    /// Returns the cached details, and fetches them again once they expire. If a call fails, its last successful
    /// result is kept.
    async fn details(&self, id: &str, unanswered: &mut Unanswered) -> Details {
        let earlier = self.details.lock().await.get(id).cloned();
        if let Some(fresh) = earlier.clone().filter(|details| details.fetched_at.elapsed() < DETAILS_TTL) {
            return fresh;
        }
        let template =
            self.optional_call("NodeGroupTemplateNodeInfo", Id { id: id.into() }, unanswered).await;
        let template = template.map_err(GroupError::Call).and_then(details::declared);
        let request = wire::OptionsRequest { id: id.into(), defaults: Some(self.default_options) };
        let options = match self.optional_call("NodeGroupGetOptions", request, unanswered).await {
            Ok(wire::OptionsReply { options }) => Ok(options),
            Err(error) if error.kind == CallErrorKind::Unimplemented => Ok(None),
            Err(error) => Err(error),
        };
        let (earlier, price) = (earlier.as_ref(), self.price(id, template.as_ref().ok()).await);
        let latest = Details {
            fetched_at: Instant::now(),
            price: price.or(earlier.and_then(|details| details.price)),
            template: template
                .or_else(|cause| earlier.and_then(|details| details.template.clone().ok()).ok_or(cause)),
            options: options
                .or_else(|cause| earlier.and_then(|details| details.options.clone().ok()).ok_or(cause)),
        };
        self.details.lock().await.insert(id.into(), latest.clone());
        latest
    }

    /// A server that leaves the price unset sends 0, which is no price.
    async fn price(&self, id: &str, template: Option<&Declared>) -> Option<Price> {
        let (mut paused_until, request) =
            (self.no_prices_until.lock().await, details::price_request(id, template?));
        if paused_until.is_some_and(|until| Instant::now() < until) {
            return None;
        }
        match self.client.call("PricingNodePrice", request).await {
            Ok(wire::PriceReply { price }) => {
                Price::try_from(price).ok().filter(|price| *price > Price::ZERO)
            }
            Err(error) => {
                *paused_until = (error.kind != CallErrorKind::Refused).then(|| Instant::now() + PRICE_PAUSE);
                None
            }
        }
    }

    /// Once a method has gone unanswered, it is not called again in the same listing. Otherwise each group would add a
    /// timeout to the listing.
    async fn optional_call<Body: Message + 'static, Reply: Message + Default + 'static>(
        &self,
        method: &'static str,
        body: Body,
        unanswered: &mut Unanswered,
    ) -> Result<Reply, CallError> {
        if let Some(error) = unanswered.get(method) {
            return Err(error.clone());
        }
        let result = self.client.call(method, body).await;
        let error = result.as_ref().err().filter(|error| error.kind == CallErrorKind::Unanswered);
        unanswered.extend(error.map(|error| (method, error.clone())));
        result
    }

    async fn refresh(&self) -> Result<(), CallError> {
        self.client.call("Refresh", Id::default()).await
    }

    async fn target(&self, id: &str) -> Result<u32, CallError> {
        let wire::TargetSize { size } = self.client.call("NodeGroupTargetSize", Id { id: id.into() }).await?;
        size.try_into().map_err(|_| CallError::refused(format!("its target size is {size}")))
    }

    async fn instances(&self, id: &str) -> Result<Vec<Instance>, CallError> {
        let wire::Instances { instances } = self.client.call("NodeGroupNodes", Id { id: id.into() }).await?;
        let instances = instances.into_iter().map(|wire::Instance { id, status }| {
            let InstanceStatus { state, error } = status.unwrap_or_default();
            let error = error.filter(|info| state != InstanceStatus::UNSPECIFIED && !info.code.is_empty());
            Instance {
                id: id.into(),
                failure: error
                    .map(|info| shortened(format!("{}: {}", info.code, info.message).trim_end_matches(": "))),
                terminating: state == InstanceStatus::DELETING,
                ..Instance::default()
            }
        });
        let mut instances: Vec<_> = instances.collect();
        instances.sort_by(|a, b| a.id.cmp(&b.id));
        Ok(instances)
    }

    async fn change(&self, resize: ResizeRequest<'_>) -> Result<(), ResizeError> {
        let ResizeRequest { group, to, may_write, .. } = resize;
        let read_error = |error: CallError| match error.kind {
            CallErrorKind::Unanswered | CallErrorKind::NotApplied => ResizeError::Transient(error.message),
            CallErrorKind::Refused | CallErrorKind::Unimplemented => ResizeError::Refused(error.message),
        };
        // Writes are relative to the current target, and an unanswered write may still change that. So it must not
        // be retried.
        let write_error = |error: CallError| match error.kind {
            CallErrorKind::Unanswered => ResizeError::OutcomeUnknown(error.message),
            _ => read_error(error),
        };
        let delta = |from: u32, to: u32| Delta {
            delta: i32::try_from(i64::from(to) - i64::from(from)).unwrap_or(0),
            id: group.id.to_string(),
        };
        self.refresh().await.map_err(read_error)?;
        if self.target(&group.id).await.map_err(read_error)? != group.target {
            return Err(ResizeError::Changed);
        }
        if to > group.target {
            return self
                .client
                .call_if("NodeGroupIncreaseSize", delta(group.target, to), may_write)
                .await
                .map_err(write_error);
        }
        let ScaleIn { remove, lower } =
            ScaleIn::new(resize, &self.instances(&group.id).await.map_err(read_error)?)?;
        let mut deletion = Deletion { nodes: Vec::new(), id: group.id.to_string() };
        for id in remove {
            deletion.nodes.push(self.node_to_delete(group, id).await?);
        }
        if !deletion.nodes.is_empty() {
            self.client
                .call_if::<_, ()>("NodeGroupDeleteNodes", deletion, may_write)
                .await
                .map_err(write_error)?;
        }
        let Some((from, to)) = lower else { return Ok(()) };
        self.client
            .call_if("NodeGroupDecreaseTargetSize", delta(from, to), may_write)
            .await
            .map_err(write_error)
    }

    /// Describes an instance's node for a deletion request. The node is fetched from the API server, because the
    /// gRPC server may use any label or annotation and the cache holds only some.
    async fn node_to_delete(&self, group: &NodeGroup, id: &Name) -> Result<NamedNode, ResizeError> {
        let instance =
            group.instances.iter().find(|instance| instance.id == *id).ok_or(ResizeError::Changed)?;
        let Some(name) = &instance.node else {
            let reason = if instance.failure.is_some() { "create-error" } else { "unregistered" };
            let annotations = [("k8s.io/cluster-autoscaler/fake-node-reason".into(), reason.into())].into();
            return Ok(NamedNode {
                provider_id: id.to_string(),
                name: id.to_string(),
                annotations,
                ..Default::default()
            });
        };
        let node = self.nodes.get(name).await.map_err(|error| ResizeError::Transient(root_cause(&error)))?;
        Ok(NamedNode {
            provider_id: node.spec.and_then(|spec| spec.provider_id).unwrap_or_else(|| id.to_string()),
            name: name.to_string(),
            labels: node.metadata.labels.unwrap_or_default(),
            annotations: node.metadata.annotations.unwrap_or_default(),
        })
    }
}

const PRICE_PAUSE: Duration = Duration::from_mins(30);
const DETAILS_TTL: Duration = Duration::from_mins(1);
