//! Sources of node groups, behind one trait.

pub mod aws;
pub mod cluster_api;
mod error;
mod external_grpc;
mod group_metadata;
mod node_ids;
mod scale_in;

use std::{sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use kube::Client;
use tokio::sync::watch;

use self::error::{CallError, CallErrorKind, GroupError};
pub use self::{external_grpc::check_transport as check_grpc_transport, node_ids::NodeIds};
use crate::{
    cluster::Cluster,
    config::{AwsSettings, ClusterApiSettings, NodeSettings},
    model::{Name, NodeGroup, NodeGroups, ResizeError},
};

pub trait Provider: Send + Sync {
    /// A faulty group is listed as broken, and hides no other. An instance whose id is a node's
    /// provider id need not name that node: [`NodeIds::join`] does.
    fn groups<'a>(&'a self, cluster: &'a Cluster) -> BoxFuture<'a, Result<NodeGroups, ListError>>;

    /// Sets a group's target, unless that has changed since it was listed. No instance with a node
    /// goes but the doomed ones.
    fn resize<'a>(
        &'a self,
        cluster: &'a Cluster,
        resize: ResizeRequest<'a>,
    ) -> BoxFuture<'a, Result<(), ResizeError>>;
}

#[derive(Clone, Copy)]
pub struct ResizeRequest<'a> {
    pub group: &'a NodeGroup,
    pub to: u32,
    /// The ids of instances.
    pub to_remove: &'a [Name],
    /// Asked as each write leaves, since leadership may have been lost meanwhile.
    pub may_write: &'a (dyn Fn() -> bool + Sync),
}

#[derive(Debug, thiserror::Error)]
pub enum ListError {
    /// Only for a moment, and no group should be judged meanwhile.
    #[error("its groups are still being read")]
    NotReady,
    #[error("{0}")]
    WatchFailing(Name),
    #[error(transparent)]
    Call(#[from] CallError),
    #[error("listing its groups took over 2m")]
    TimedOut,
}

/// A provider that the settings enable, with its settings.
#[derive(Clone, PartialEq)]
pub enum ProviderSettings {
    ClusterApi(ClusterApiSettings),
    Aws(AwsSettings),
    /// With all the settings, as its server is told the defaults of a group's options.
    ExternalGrpc(Box<NodeSettings>),
}

#[derive(Clone)]
pub struct Clients {
    /// For the cluster that has the nodes.
    pub own: Client,
    /// For the cluster that holds Cluster API's objects, once that has been reached.
    pub management: watch::Receiver<Option<Client>>,
}

impl ResizeRequest<'_> {
    fn check_lease(&self) -> Result<(), ResizeError> {
        (self.may_write)()
            .then_some(())
            .ok_or_else(|| ResizeError::Passing("this replica no longer leads".into()))
    }
}

impl ProviderSettings {
    pub fn enabled(settings: &NodeSettings) -> Vec<Self> {
        let NodeSettings { cluster_api, aws, external_grpc: grpc, .. } = settings;
        let all = [
            cluster_api.enabled.then(|| Self::ClusterApi(cluster_api.clone())),
            aws.enabled.then(|| Self::Aws(aws.clone())),
            grpc.enabled.then(|| Self::ExternalGrpc(settings.clone().into())),
        ];
        all.into_iter().flatten().collect()
    }

    /// Its key in the settings.
    pub fn name(&self) -> &'static str {
        match self {
            Self::ClusterApi(_) => "clusterApi",
            Self::Aws(_) => "aws",
            Self::ExternalGrpc(_) => "externalGrpc",
        }
    }

    /// Otherwise its groups are read from the cache, and listing them takes no call.
    pub fn is_polled(&self) -> bool {
        !matches!(self, Self::ClusterApi(_))
    }

    /// How many intervals pass between two listings while no node is coming or going.
    pub fn intervals_at_rest(&self) -> u32 {
        match self {
            // An account's rate limits are shared with all else that runs in it.
            Self::Aws(_) => 6,
            Self::ClusterApi(_) | Self::ExternalGrpc(_) => 1,
        }
    }

    /// Connects on first use.
    pub fn open(&self, Clients { own: client, management }: &Clients) -> Arc<dyn Provider> {
        match self {
            Self::ClusterApi(own) => Arc::new(cluster_api::ClusterApi {
                client: management.borrow().clone(),
                settings: own.clone(),
            }),
            Self::Aws(own) => Arc::new(aws::Aws::new(own.clone())),
            Self::ExternalGrpc(settings) => {
                Arc::new(external_grpc::ExternalGrpc::new(settings, client.clone()))
            }
        }
    }
}

/// [`Provider::groups`] within a deadline. Its calls have their own, but there may be many.
pub async fn list(provider: &dyn Provider, cluster: &Cluster) -> Result<NodeGroups, ListError> {
    let listed = tokio::time::timeout(Duration::from_mins(2), provider.groups(cluster)).await;
    listed.unwrap_or(Err(ListError::TimedOut))
}

/// The groups as any replica can know them: from the cache, and as the leader last published them.
pub fn known_groups(cluster: &Cluster, settings: &NodeSettings) -> NodeGroups {
    let mut groups = NodeGroups::default();
    if settings.cluster_api.enabled {
        groups = cluster_api::groups(cluster, &settings.cluster_api);
    }
    if let Some(remote) = ProviderSettings::enabled(settings).into_iter().find(ProviderSettings::is_polled) {
        let unknown =
            || NodeGroups::outage(remote.name(), "the daemon has not published this provider's groups");
        groups.merge(cluster.state().polled_groups.as_deref().cloned().unwrap_or_else(unknown));
    }
    groups
}

/// A short text that changes when a declaration does, and is the same in every replica and release.
fn shape_of(declaration: &impl serde::Serialize) -> Name {
    let mut checksum = flate2::Crc::new();
    checksum.update(&serde_json::to_vec(declaration).unwrap_or_default());
    format!("{:08x}", checksum.sum()).into()
}
