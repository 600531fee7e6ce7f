//! PodDisruptionBudgets, with the disruptions that their status does not show yet.

use std::collections::BTreeMap;

use super::{Hold, budget::will_restart};
use crate::{
    cluster::Cluster,
    model::{Key, Pdb, Pod},
};

#[derive(Default)]
pub struct Pdbs(BTreeMap<Key, Unseen>);

/// Pods that a status counts as healthy.
struct Unseen {
    gone: i32,
    restarting: i32,
}

impl Pdbs {
    /// `is_recovering` says that the workload has pods on their way back.
    pub fn check(&mut self, cluster: &Cluster, pod: &Pod, is_recovering: bool) -> Result<(), Hold> {
        match &cluster.pdbs_of(pod).collect::<Vec<_>>()[..] {
            [] => Ok(()),
            [pdb] => {
                let Unseen { gone, restarting } = self.unseen(cluster, pdb);
                let spent = *gone + if will_restart(pod) { 0 } else { *restarting };
                let is_passing = spent > 0 || (is_recovering && pod.ready);
                let hold = || Hold::Pdb { name: pdb.key.name.clone(), status: pdb.status, is_passing };
                pdb.allows(pod, spent).then_some(()).ok_or_else(hold)
            }
            several => Err(Hold::SeveralPdbs(several.iter().map(|pdb| pdb.key.name.clone()).collect())),
        }
    }

    pub fn spend(&mut self, cluster: &Cluster, pod: &Pod) {
        for pdb in cluster.pdbs_of(pod).filter(|_| pod.ready) {
            let unseen = self.unseen(cluster, pdb);
            unseen.gone += 1;
            unseen.restarting -= i32::from(will_restart(pod));
        }
    }

    fn unseen(&mut self, cluster: &Cluster, pdb: &Pdb) -> &mut Unseen {
        self.0.entry(pdb.key.clone()).or_insert_with(|| {
            let pods =
                cluster.pods_in(&pdb.key.namespace).filter(|it| it.ready && it.is_live() && pdb.selects(it));
            let (healthy, restarting) =
                pods.fold((0, 0), |(all, some), it| (all + 1, some + i32::from(will_restart(it))));
            Unseen { gone: pdb.status.current_healthy.saturating_sub(healthy).max(0), restarting }
        })
    }
}
