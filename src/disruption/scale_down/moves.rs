//! Whether it is a pod's turn to move, by the budgets and quotas that the updater spends too.

use std::collections::BTreeMap;

use super::anchor::{self, Anchor};
use crate::{
    disruption::{
        Hold, Scene, Standing,
        budget::{self, Budget},
        pdbs::Pdbs,
        quotas::{Charges, Quotas},
    },
    model::{Owner, Phase, Pod, PodSpec},
};

pub struct Moves<'a> {
    scene: &'a Scene<'a>,
    budgets: BTreeMap<Owner, Budget>,
    pdbs: Pdbs,
    quotas: Quotas<'a>,
}

impl<'a> Moves<'a> {
    pub fn new(scene: &'a Scene<'a>) -> Self {
        Self { scene, budgets: BTreeMap::new(), pdbs: Pdbs::default(), quotas: Quotas::new(scene) }
    }

    /// What lasts is found before what passes.
    pub fn check(&mut self, pod: &Pod) -> Result<(), Anchor> {
        let Scene { cluster, settings, at_admission, now, .. } = self.scene;
        anchor::check(self.scene, pod)?;
        let (mut holds, mut is_recovering, mut stall) = (Vec::new(), false, None);
        if let Some(owner) = budget::holder(cluster, pod) {
            let budget = self
                .budgets
                .entry(owner.clone())
                .or_insert_with(|| Budget::new(cluster, settings, owner, *now));
            let written = cluster.vpa_for(pod).and_then(|vpa| vpa.update_policy.as_ref()?.min_replicas);
            let floors = [
                (settings.nodes.scale_down.min_replicas, "nodes.scaleDown.minReplicas"),
                (written.map_or(0, |it| it.max(0) as u32), "its VPA's updatePolicy.minReplicas"),
            ];
            if let Some((least, setting)) = floors.into_iter().find(|(least, _)| budget.replicas < *least) {
                return Err(Anchor::FewReplicas { replicas: budget.replicas, least, setting });
            }
            (is_recovering, stall) = (budget.down() > 0, budget.stall.clone());
            // A stalled rollout would keep its nodes for ever, and the tolerance still guards it.
            holds.extend((budget.is_rolling_out && stall.is_none()).then_some(Hold::Rollout));
            holds.extend(budget.check(pod, 0).err().filter(|_| pod.ready));
            holds.extend(budget::earlier_ordinal(cluster, pod).map(Hold::EarlierOrdinal));
            let charges = Charges::of_replacement(cluster, pod, &at_admission.admitted_spec(pod));
            holds.extend(self.quotas.check(&charges).err());
        }
        if pod.phase != Phase::Pending {
            holds.extend(self.pdbs.check(cluster, pod, is_recovering).err());
        }
        match (holds.into_iter().min_by_key(|hold| hold.standing() == Standing::Waiting), stall) {
            (None, _) => Ok(()),
            (Some(hold), Some(cause)) if hold.standing() == Standing::Waiting => {
                Err(Hold::Lasting(hold.into(), cause).into())
            }
            (Some(hold), _) => Err(hold.into()),
        }
    }

    pub fn spend(&mut self, pod: &Pod, replacement: &PodSpec) {
        let cluster = self.scene.cluster;
        if let Some(budget) = budget::holder(cluster, pod).and_then(|owner| self.budgets.get_mut(owner)) {
            budget.spend(pod);
            self.quotas.claim(Charges::of_replacement(cluster, pod, replacement));
        }
        self.pdbs.spend(cluster, pod);
    }
}
