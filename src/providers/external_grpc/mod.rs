//! The groups of a server that speaks cluster-autoscaler's `externalgrpc` protocol.

mod client;
mod details;
mod wire;

use std::{collections::BTreeMap, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use k8s_openapi::api::core::v1::Node;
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
    model::{Declared, Instance, Name, NodeGroup, NodeGroups, root_cause, shortened},
};

pub struct ExternalGrpc {
    client: Client,
    nodes: kube::Api<Node>,
    default_options: wire::Options,
    /// By group.
    details: Mutex<BTreeMap<String, Details>>,
}

/// The answers to the optional calls, which are made less often.
#[derive(Clone)]
struct Details {
    asked: Instant,
    template: Result<Declared, GroupError>,
    options: Result<Option<wire::Options>, CallError>,
}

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
        }
    }

    async fn list(&self) -> Result<NodeGroups, CallError> {
        self.refresh().await?;
        let wire::Groups { groups: mut listed } = self.client.call("NodeGroups", Id::default()).await?;
        listed.retain(|group| !group.id.is_empty());
        listed.sort_by(|a, b| a.id.cmp(&b.id));
        listed.dedup_by(|a, b| a.id == b.id);
        self.details.lock().await.retain(|id, _| listed.iter().any(|group| group.id == *id));
        let mut groups = NodeGroups::default();
        for group in &listed {
            match self.group(group).await {
                Err(GroupError::Call(fault)) if fault.kind == CallErrorKind::NotTaken => return Err(fault),
                read => groups.add((*group.id).into(), read),
            }
        }
        Ok(groups)
    }

    async fn group(
        &self,
        wire::Group { id, min_size, max_size }: &wire::Group,
    ) -> Result<NodeGroup, GroupError> {
        let bounds =
            u32::try_from(*min_size).ok().zip(u32::try_from(*max_size).ok()).filter(|(min, max)| min <= max);
        let (min, max) = bounds.ok_or(GroupError::InvalidSizes { min: *min_size, max: *max_size })?;
        let (target, instances) = (self.target(id).await?, self.instances(id).await?);
        let Details { template, options, .. } = self.details(id).await;
        if matches!(options, Ok(Some(options)) if options.is_zero_or_max) {
            return Err(GroupError::ZeroOrMax);
        }
        let advice = "have the server give it in NodeGroupTemplateNodeInfo";
        let declared = match template {
            Ok(template) => Declared { advice: advice.into(), ..template },
            Err(cause) => Declared { advice: format!("{advice} ({cause})"), ..Declared::default() },
        };
        Ok(NodeGroup {
            id: (**id).into(),
            min,
            max,
            target,
            instances,
            shape: shape_of(&(&declared.capacity, &declared.labels, &declared.taints)),
            declared,
            version: target.to_string().into(),
            options: options
                .clone()
                .ok()
                .flatten()
                .map(|it| details::options(it, &self.default_options))
                .unwrap_or_default(),
            failure: None,
            unsettled: options.err().map(|cause| format!("has options that cannot be read ({cause})")),
        })
    }

    /// The last good answer outlasts a failure to renew it.
    async fn details(&self, id: &str) -> Details {
        let earlier = self.details.lock().await.get(id).cloned();
        if let Some(fresh) = earlier.clone().filter(|it| it.asked.elapsed() < DETAILS_LIFE) {
            return fresh;
        }
        let template = self.client.call("NodeGroupTemplateNodeInfo", Id { id: id.into() }).await;
        let template = template.map_err(GroupError::Call).and_then(details::declared);
        let ask = wire::OptionsRequest { id: id.into(), defaults: Some(self.default_options) };
        let options = match self.client.call("NodeGroupGetOptions", ask).await {
            Ok(wire::OptionsReply { options }) => Ok(options),
            Err(fault) if fault.kind == CallErrorKind::Unimplemented => Ok(None),
            Err(fault) => Err(fault),
        };
        let earlier = earlier.as_ref();
        let latest = Details {
            asked: Instant::now(),
            template: template.or_else(|cause| earlier.and_then(|it| it.template.clone().ok()).ok_or(cause)),
            options: options.or_else(|cause| earlier.and_then(|it| it.options.clone().ok()).ok_or(cause)),
        };
        self.details.lock().await.insert(id.into(), latest.clone());
        latest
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
            let error = error.filter(|it| state != InstanceStatus::UNSPECIFIED && !it.code.is_empty());
            Instance {
                id: id.into(),
                failure: error
                    .map(|it| shortened(format!("{}: {}", it.code, it.message).trim_end_matches(": "))),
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
        let read = |fault: CallError| match fault.kind {
            CallErrorKind::Unanswered | CallErrorKind::NotTaken => ResizeError::Passing(fault.message),
            CallErrorKind::Refused | CallErrorKind::Unimplemented => ResizeError::Refused(fault.message),
        };
        // Every write is relative to a target that a lost one may yet change.
        let write = |fault: CallError| match fault.kind {
            CallErrorKind::Unanswered => ResizeError::LowConfidence(fault.message),
            _ => read(fault),
        };
        let delta = |from: u32, to: u32| Delta {
            delta: i32::try_from(i64::from(to) - i64::from(from)).unwrap_or(0),
            id: group.id.to_string(),
        };
        self.refresh().await.map_err(read)?;
        if self.target(&group.id).await.map_err(read)? != group.target {
            return Err(ResizeError::Changed);
        }
        if to > group.target {
            return self
                .client
                .call_if("NodeGroupIncreaseSize", delta(group.target, to), may_write)
                .await
                .map_err(write);
        }
        let ScaleIn { remove, lower } =
            ScaleIn::new(resize, &self.instances(&group.id).await.map_err(read)?)?;
        let mut deletion = Deletion { nodes: Vec::new(), id: group.id.to_string() };
        for id in remove {
            deletion.nodes.push(self.named(group, id).await?);
        }
        if !deletion.nodes.is_empty() {
            self.client.call_if::<_, ()>("NodeGroupDeleteNodes", deletion, may_write).await.map_err(write)?;
        }
        let Some((from, to)) = lower else { return Ok(()) };
        self.client.call_if("NodeGroupDecreaseTargetSize", delta(from, to), may_write).await.map_err(write)
    }

    /// Servers may go by any label or annotation, and the cache holds only some.
    async fn named(&self, group: &NodeGroup, id: &Name) -> Result<NamedNode, ResizeError> {
        let instance = group.instances.iter().find(|it| it.id == *id).ok_or(ResizeError::Changed)?;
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
        let node = self.nodes.get(name).await.map_err(|error| ResizeError::Passing(root_cause(&error)))?;
        Ok(NamedNode {
            provider_id: node.spec.and_then(|spec| spec.provider_id).unwrap_or_else(|| id.to_string()),
            name: name.to_string(),
            labels: node.metadata.labels.unwrap_or_default(),
            annotations: node.metadata.annotations.unwrap_or_default(),
        })
    }
}

const DETAILS_LIFE: Duration = Duration::from_mins(1);
