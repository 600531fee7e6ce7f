//! The volumes that a drained node has yet to release.

use std::collections::BTreeSet;

use crate::{
    cluster::Cluster,
    model::{Key, Name, Node, PersistentVolume, Pod},
};

/// The volumes that are attached to the node or mounted on it, and that none of its live pods uses. If the machine
/// went first, such a volume could lose writes, and its next pod would wait minutes for a forced detach.
pub fn being_released(cluster: &Cluster, node: &Node) -> Vec<Name> {
    let live = cluster.pods_on(&node.name).filter(|pod| pod.is_live());
    let in_use: Vec<_> = live.flat_map(|pod| volumes_of(cluster, pod)).collect();
    let attached: BTreeSet<_> =
        cluster.attachments().filter(|it| it.node == node.name).map(|it| &it.volume).collect();
    let unused = attached.iter().filter(|name| in_use.iter().all(|volume| volume.key.name != ***name));
    // The node's status has a CSI volume's handle, and not its name.
    let accounted_for =
        || in_use.iter().copied().chain(attached.iter().filter_map(|name| Some(&**cluster.volume(name)?)));
    let is_unaccounted_for = |listed: &&Name| {
        let handle = listed.rsplit('^').next();
        accounted_for().all(|volume| volume.csi.as_ref().map(|(_, handle)| &**handle) != handle)
    };
    unused.copied().chain(node.volumes.iter().filter(is_unaccounted_for)).cloned().collect()
}

fn volumes_of<'a>(cluster: &'a Cluster, pod: &'a Pod) -> impl Iterator<Item = &'a PersistentVolume> {
    pod.volumes.iter().filter_map(|volume| {
        let claim = cluster.claim(&Key::new(pod.key.namespace.clone(), volume.claim_name(&pod.key.name)?))?;
        Some(&**cluster.volume(claim.volume.as_ref()?)?)
    })
}
