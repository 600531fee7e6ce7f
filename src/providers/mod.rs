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
    /// Lists the groups. An invalid group is listed as broken, and does not affect the others. If an instance's id
    /// is a provider id, its `node` may be left empty for [`NodeIds::join`] to fill in.
    fn groups<'a>(&'a self, cluster: &'a Cluster) -> BoxFuture<'a, Result<NodeGroups, ListError>>;

    /// Sets a group's target size, unless the target has changed since the group was listed. An instance that has a
    /// node is removed only if it is in `to_remove`.
    fn resize<'a>(
        &'a self,
        cluster: &'a Cluster,
        resize: ResizeRequest<'a>,
    ) -> BoxFuture<'a, Result<(), ResizeError>>;
}

#[derive(Clone, Copy)]
pub struct ResizeRequest<'a> {
    pub group: &'a NodeGroup,
    /// The new target size.
    pub to: u32,
    /// The ids of the instances to remove.
    pub to_remove: &'a [Name],
    /// Checked just before each write, because this replica may have lost leadership in the meantime.
    pub may_write: &'a (dyn Fn() -> bool + Sync),
}

#[derive(Debug, thiserror::Error)]
pub enum ListError {
    /// The provider's objects are still being loaded. This is brief, and nothing should be concluded about its
    /// groups meanwhile.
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
    /// Holds all the node settings, because the server is sent the defaults for a group's options.
    ExternalGrpc(Box<NodeSettings>),
}

#[derive(Clone)]
pub struct Clients {
    /// A client for the cluster that plimsoll scales.
    pub own: Client,
    /// A client for the management cluster, which holds Cluster API's objects. `None` until it has connected.
    pub management: watch::Receiver<Option<Client>>,
}

impl ResizeRequest<'_> {
    fn check_lease(&self) -> Result<(), ResizeError> {
        (self.may_write)()
            .then_some(())
            .ok_or_else(|| ResizeError::Transient("this replica no longer leads".into()))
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

    /// The provider's key under `nodes` in the settings.
    pub fn name(&self) -> &'static str {
        match self {
            Self::ClusterApi(_) => "clusterApi",
            Self::Aws(_) => "aws",
            Self::ExternalGrpc(_) => "externalGrpc",
        }
    }

    /// Whether listing the groups takes calls to the provider. If not, the groups are read from the cache.
    pub fn is_polled(&self) -> bool {
        !matches!(self, Self::ClusterApi(_))
    }

    /// How many `nodes.interval`s pass between two listings while no node is being added or removed.
    pub fn idle_poll_intervals(&self) -> u32 {
        match self {
            // AWS's rate limits are shared with everything else in the account.
            Self::Aws(_) => 6,
            Self::ClusterApi(_) | Self::ExternalGrpc(_) => 1,
        }
    }

    /// Creates the provider, which connects on first use.
    pub fn open(&self, Clients { own: client, management }: &Clients) -> Arc<dyn Provider> {
        match self {
            Self::ClusterApi(settings) => Arc::new(cluster_api::ClusterApi {
                client: management.borrow().clone(),
                settings: settings.clone(),
            }),
            Self::Aws(settings) => Arc::new(aws::Aws::new(settings.clone())),
            Self::ExternalGrpc(settings) => {
                Arc::new(external_grpc::ExternalGrpc::new(settings, client.clone()))
            }
        }
    }
}

/// Calls [`Provider::groups`] with an overall deadline. Each call to a provider has its own, but a listing may make
/// many calls.
pub async fn list(provider: &dyn Provider, cluster: &Cluster) -> Result<NodeGroups, ListError> {
    let listed = tokio::time::timeout(Duration::from_mins(2), provider.groups(cluster)).await;
    listed.unwrap_or(Err(ListError::TimedOut))
}

/// The groups that any replica can know without calling a provider: Cluster API's from the cache, and those of
/// polled providers as the leader last published them.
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

/// A checksum of a group's declaration, for `NodeGroup::shape`. It must be the same in every replica and release.
fn shape_of(declaration: &impl serde::Serialize) -> Name {
    let mut checksum = flate2::Crc::new();
    checksum.update(&serde_json::to_vec(declaration).unwrap_or_default());
    format!("{:08x}", checksum.sum()).into()
}
