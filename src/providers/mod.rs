//! Sources of node groups, behind one trait.

mod aws;
pub mod cluster_api;
mod cut;
mod external_grpc;
mod node_ids;
mod notes;

use std::{sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use kube::Client;

pub use self::{external_grpc::check_transport as check_grpc_transport, node_ids::NodeIds};
use crate::{
    cluster::Cluster,
    config::{AwsSettings, NodeSettings},
    model::{Name, NodeGroup, NodeGroups},
};

pub trait Provider: Send + Sync {
    /// A faulty group is listed as broken, and hides no other. An instance whose id is a node's
    /// provider id need not name that node: [`NodeIds::join`] does.
    fn groups<'a>(&'a self, cluster: &'a Cluster) -> BoxFuture<'a, Result<NodeGroups, String>>;

    /// Sets a group's target, unless that has changed since it was listed. No instance with a node
    /// goes but the doomed ones.
    fn resize<'a>(
        &'a self,
        cluster: &'a Cluster,
        resize: Resize<'a>,
    ) -> BoxFuture<'a, Result<(), ResizeError>>;
}

#[derive(Clone, Copy)]
pub struct Resize<'a> {
    pub group: &'a NodeGroup,
    pub to: u32,
    /// The ids of instances.
    pub doomed: &'a [Name],
    /// Asked as each write leaves, since leadership may have been lost meanwhile.
    pub may_write: &'a (dyn Fn() -> bool + Sync),
}

/// With the provider's own words.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ResizeError {
    #[error("the group changed meanwhile")]
    Changed,
    #[error("{0}")]
    Refused(String),
    /// It may have landed, and it is safe to try again.
    #[error("{0}")]
    Passing(String),
    /// It may have landed, and must not be tried again.
    #[error("{0}")]
    InDoubt(String),
}

/// A provider whose groups are not in the cache, and so must be asked for.
#[derive(Clone, PartialEq)]
pub enum Remote {
    Aws(AwsSettings),
    /// With all the settings, as its server is told the defaults of a group's options.
    ExternalGrpc(Box<NodeSettings>),
}

impl Resize<'_> {
    fn check_mandate(&self) -> Result<(), ResizeError> {
        (self.may_write)()
            .then_some(())
            .ok_or_else(|| ResizeError::Passing("this replica no longer leads".into()))
    }
}

impl Remote {
    pub fn enabled(settings: &NodeSettings) -> Vec<Self> {
        let NodeSettings { aws, external_grpc: grpc, .. } = settings;
        let all = [
            aws.enabled.then(|| Self::Aws(aws.clone())),
            grpc.enabled.then(|| Self::ExternalGrpc(settings.clone().into())),
        ];
        all.into_iter().flatten().collect()
    }

    /// Its key in the settings.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Aws(_) => "aws",
            Self::ExternalGrpc(_) => "externalGrpc",
        }
    }

    /// How many intervals pass between two listings while no node is coming or going.
    pub fn intervals_at_rest(&self) -> u32 {
        match self {
            // An account's rate limits are shared with all else that runs in it.
            Self::Aws(_) => 6,
            Self::ExternalGrpc(_) => 1,
        }
    }

    /// Connects on first use. `client` reaches the cluster that has the nodes.
    pub fn open(&self, client: Client) -> Arc<dyn Provider> {
        match self {
            Self::Aws(own) => Arc::new(aws::Aws::new(own.clone())),
            Self::ExternalGrpc(settings) => Arc::new(external_grpc::ExternalGrpc::new(settings, client)),
        }
    }
}

/// [`Provider::groups`] within a deadline. Its calls have their own, but there may be many.
pub async fn list(provider: &dyn Provider, cluster: &Cluster) -> Result<NodeGroups, String> {
    let listed = tokio::time::timeout(Duration::from_mins(2), provider.groups(cluster)).await;
    listed.unwrap_or_else(|_| Err("listing its groups took over 2m".into()))
}

/// The groups as any replica can know them: from the cache, and as the leader last published them.
pub fn known_groups(cluster: &Cluster, settings: &NodeSettings) -> NodeGroups {
    let mut groups = NodeGroups::default();
    if settings.cluster_api.enabled {
        groups = cluster_api::groups(cluster, &settings.cluster_api);
    }
    if let Some(remote) = Remote::enabled(settings).first() {
        let unknown =
            || NodeGroups::outage(remote.name(), "the daemon has not published this provider's groups");
        groups.merge(cluster.published_groups().cloned().unwrap_or_else(unknown));
    }
    groups
}

/// A short text that changes when a declaration does, and is the same in every replica and release.
fn shape_of(declaration: &impl serde::Serialize) -> Name {
    let mut checksum = flate2::Crc::new();
    checksum.update(&serde_json::to_vec(declaration).unwrap_or_default());
    format!("{:08x}", checksum.sum()).into()
}
