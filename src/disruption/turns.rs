//! Shares out what pods compete for: budgets, the cluster's cap, quotas and room on nodes.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{
    Action, Hold, Motive, Patch, Scene, Standing,
    budget::{self, Budget},
    not_in_place::NotInPlace,
    pdbs::Pdbs,
    quotas::{Charges, Quotas},
};
use crate::{
    api::Vpa,
    capacity::{NotReserved, Reservations},
    cluster::Upstream,
    fit::Unmodelled,
    model::{Key, Mishap, Outlook, Owner, Phase, Pod, PodSpec},
};

pub struct Turns<'a> {
    scene: &'a Scene<'a>,
    upstream: Option<Upstream>,
    budgets: BTreeMap<Owner, Budget>,
    pdbs: Pdbs,
    under_way: u32,
    evictions: usize,
    resizes: usize,
    /// The VPAs that spend budget in this pass, and those that have a pod evicted.
    disrupting: BTreeSet<Key>,
    evicting: BTreeSet<Key>,
    /// Those that ask for a node, with the answer that they have.
    demanding: BTreeMap<Key, Hold>,
    quotas: Quotas<'a>,
    reservations: Reservations<'a>,
}

impl<'a> Turns<'a> {
    pub fn new(scene: &'a Scene<'a>) -> Self {
        let cluster = scene.cluster;
        Self {
            scene,
            upstream: cluster.upstream(scene.settings, scene.now),
            budgets: BTreeMap::new(),
            pdbs: Pdbs::default(),
            under_way: cluster.updates().under_way(),
            evictions: 0,
            resizes: 0,
            disrupting: BTreeSet::new(),
            evicting: BTreeSet::new(),
            demanding: BTreeMap::new(),
            reservations: scene.reservations(),
            quotas: Quotas::new(scene),
        }
    }

    /// Gives an action all that it needs, or nothing.
    pub fn take(&mut self, vpa: &Vpa, pod: &Arc<Pod>, action: &Action) -> Result<(), Hold> {
        let Scene { cluster, settings, now, .. } = *self.scene;
        let owner = budget::holder(cluster, pod).unwrap_or(&vpa.target);
        let budget =
            self.budgets.entry(owner.clone()).or_insert_with(|| Budget::new(cluster, settings, owner, now));
        let (costs_budget, down, stall) = (action.costs_budget(), budget.down(), budget.stall.clone());
        let unless_stalled = |hold: Hold| match stall.clone().filter(|_| hold.standing() == Standing::Waiting)
        {
            Some(cause) => Hold::Lasting(Box::new(hold), cause),
            None => hold,
        };
        if budget.is_rolling_out && !(action.is_rescue() || action.motive.takes_back()) {
            return Err(unless_stalled(Hold::Rollout));
        }
        let is_busy = self.disrupting.contains(&vpa.key)
            || cluster.updates().vpas.get(&vpa.key).is_some_and(|it| it.under_way.is_some());
        let min_replicas = budget::min_replicas(settings, vpa);
        let checked = match action.motive {
            // The workload's refused pods cannot come until this pod has given back.
            Motive::GivesBack { .. } if is_refused_by_a_quota(self.scene, owner) => {
                let under_way = cluster.updates().vpas.get(&vpa.key).and_then(|record| record.under_way);
                budget
                    .without_refused_pods(settings, under_way.map_or(0, |it| it.pods))
                    .check(pod, min_replicas)
            }
            _ => budget.check(pod, min_replicas),
        };
        match checked {
            // Its size may be why, and no turn would ever come. One such pod at a time costs nothing.
            Err(Hold::Budget { .. }) if !is_busy && budget::is_long_down(pod, now) => {}
            Err(hold) if costs_budget => return Err(unless_stalled(hold)),
            _ => {}
        }
        if let Some(earlier) = budget::earlier_ordinal(cluster, pod).filter(|_| action.patch().is_none()) {
            return Err(unless_stalled(Hold::EarlierOrdinal(earlier)));
        }
        // The API server asks a PodDisruptionBudget even about a rescue, but not about a Pending pod.
        if costs_budget || (action.patch().is_none() && pod.phase != Phase::Pending) {
            self.pdbs.check(cluster, pod, down > 0).map_err(unless_stalled)?;
        }
        self.upstream.clone().map_or(Ok(()), |upstream| Err(Hold::Upstream(upstream)))?;
        let most = self.scene.settings.updater.max_disruptions;
        let is_one_more = action.adds_a_disruption(pod);
        if is_one_more && most > 0 && self.under_way >= most {
            return Err(Hold::MaxDisruptions(most));
        }
        match action.patch() {
            Some(patch) => self.resize(pod, patch)?,
            None => self.evict(vpa, pod, action, down)?,
        }
        if costs_budget {
            self.budgets.entry(owner.clone()).and_modify(|budget| budget.spend(pod));
            self.disrupting.insert(vpa.key.clone());
            self.pdbs.spend(cluster, pod);
            self.under_way += u32::from(is_one_more);
        }
        Ok(())
    }

    fn resize(&mut self, pod: &Arc<Pod>, Patch { spec: next, must_fit, .. }: &Patch) -> Result<(), Hold> {
        let charges = Charges::of_growth(self.scene.cluster, pod, next);
        self.quotas.check(&charges)?;
        if self.resizes >= self.scene.facts.resizes {
            return Err(Hold::RateLimit);
        }
        self.reservations.resize(pod, next, *must_fit).map_err(|cause| match cause {
            NotReserved::NoNode(_) => {
                Hold::NotInPlace(NotInPlace::NoRoom(pod.node.clone().unwrap_or_default()))
            }
            NotReserved::OthersFirst => Hold::OthersFirst,
        })?;
        self.quotas.claim(charges);
        self.resizes += 1;
        Ok(())
    }

    fn evict(&mut self, vpa: &Vpa, pod: &Arc<Pod>, action: &Action, down: u32) -> Result<(), Hold> {
        let Scene { cluster, at_admission: sizer, facts, .. } = self.scene;
        let record = cluster.updates().vpas.get(&vpa.key);
        let is_replacing = self.evicting.contains(&vpa.key) || record.is_some_and(|it| it.trial.is_some());
        if is_replacing && record.is_none_or(|it| it.proven.is_none()) {
            return Err(Hold::FirstOutcome);
        }
        let set = pod.controller.as_ref().and_then(|owner| cluster.workload(owner));
        if self.evicting.contains(&vpa.key) && set.is_some_and(|set| set.ordered_from.is_some()) {
            return Err(Hold::OthersFirst);
        }
        let next = sizer.admitted_spec(pod);
        // A rescued pod can as well wait for its own share of the quota as go on failing, and one that gives
        // growth back has no other way.
        let may_wait = action.is_rescue() || matches!(action.motive, Motive::GivesBack { .. });
        let charges =
            if may_wait { Charges::of_growth } else { Charges::of_replacement }(cluster, pod, &next);
        self.quotas.check(&charges)?;
        if self.evictions >= facts.evictions {
            return Err(Hold::RateLimit);
        }
        if action.motive == Motive::Stranded {
            let gains_a_chance = || !sizer.has_node_for(pod, &pod.spec) && sizer.has_node_for(pod, &next);
            if self.reservations.fits_as_it_is(pod) {
                return Err(Hold::Unscheduled);
            }
            match self.reserve(pod, &next) {
                Err(Hold::NoPlace { .. }) if gains_a_chance() => {}
                Err(Hold::NoPlace { .. }) => return Err(Hold::Unscheduled),
                reserved => reserved?,
            }
        } else {
            self.find_place(
                vpa,
                pod,
                &sizer.largest_admitted_spec(pod),
                is_replacing,
                down == 0 || action.is_rescue(),
            )?;
        }
        self.quotas.claim(charges);
        self.evicting.insert(vpa.key.clone());
        self.evictions += 1;
        Ok(())
    }

    /// Node first: without a place, a node is asked for and the pod waits.
    fn find_place(
        &mut self,
        vpa: &Vpa,
        pod: &Arc<Pod>,
        next: &Arc<PodSpec>,
        is_replacing: bool,
        may_risk_a_wait: bool,
    ) -> Result<(), Hold> {
        let Scene { cluster, settings, at_admission: sizer, .. } = self.scene;
        let demand = cluster.updates().vpas.get(&vpa.key).and_then(|record| record.demand.as_ref());
        let reply = demand
            .and_then(|it| cluster.state().reply(&vpa.key, it))
            .filter(|_| settings.nodes.has_provider());
        let outlook = reply.map(|reply| &reply.outlook);
        // Only the scaler can tell when its node has all that the group's others have.
        if let Some(Outlook::Coming(group)) =
            outlook.filter(|_| demand.is_some_and(|it| it.pod == pod.key.name))
        {
            return Err(self.demand(vpa, Hold::AwaitsNode(Some(group.clone()))));
        }
        let no_place = match self.reserve(pod, next) {
            Err(_) if self.demanding.contains_key(&vpa.key) => return Err(self.demanding[&vpa.key].clone()),
            Err(hold @ Hold::NoPlace { .. }) => hold,
            reserved => return reserved,
        };
        let can_move = matches!(no_place, Hold::NoPlace { unmodelled: None, .. })
            && !pod.is_per_node()
            && sizer.tied_node(pod).is_none();
        if is_replacing {
            return Err(Hold::OthersFirst);
        } else if self.reservations.is_room_being_freed(pod, next) {
            return Err(Hold::RoomBeingFreed);
        } else if !can_move {
            return Err(no_place);
        }
        let is_refused = matches!(outlook, Some(Outlook::Refused(_))) || !settings.nodes.has_provider();
        if is_refused
            && settings.nodes.other_autoscaler.enabled
            && self.reservations.fits_a_node_of_another_autoscaler(pod, next)
        {
            return if may_risk_a_wait { Ok(()) } else { Err(Hold::OthersFirst) };
        }
        if let Some(pause) = cluster.updates().pause(&vpa.key, Mishap::RoomTaken) {
            return Err(Hold::BackedOff(Mishap::RoomTaken, pause.clone()));
        }
        Err(match outlook {
            _ if !settings.nodes.has_provider() && !settings.nodes.other_autoscaler.enabled => {
                let hint =
                    "if another autoscaler, such as Karpenter, adds nodes, enable nodes.otherAutoscaler";
                Hold::Lasting(Box::new(no_place), hint.into())
            }
            _ if !settings.nodes.has_provider() => no_place,
            None if self.demanding.len() >= MOST_DEMANDS => Hold::OthersFirst,
            Some(Outlook::Refused(words)) => self.demand(vpa, Hold::NoNodeCanCome(words.clone())),
            Some(Outlook::Coming(group)) => self.demand(vpa, Hold::AwaitsNode(Some(group.clone()))),
            // The scheduler leaves pods pending that seem to fit, so they remain rivals for the room that there is.
            Some(Outlook::Fits)
                if demand.is_some_and(|it| self.scene.now.duration_since(it.since) > LONGEST_RIVALRY) =>
            {
                self.demand(vpa, Hold::RoomContested)
            }
            _ => self.demand(vpa, Hold::AwaitsNode(None)),
        })
    }

    fn reserve(&mut self, pod: &Arc<Pod>, replacement: &Arc<PodSpec>) -> Result<(), Hold> {
        self.reservations.reserve(pod, replacement).map_err(|cause| match cause {
            NotReserved::NoNode(obstacles) => Hold::NoPlace {
                node: pod.node.clone().unwrap_or_default(),
                obstacles,
                unmodelled: Unmodelled::of(&pod.spec.placement, &self.scene.settings.nodes),
            },
            NotReserved::OthersFirst => Hold::OthersFirst,
        })
    }

    fn demand(&mut self, vpa: &Vpa, hold: Hold) -> Hold {
        self.demanding.entry(vpa.key.clone()).or_insert(hold).clone()
    }
}

fn is_refused_by_a_quota(scene: &Scene, workload: &Owner) -> bool {
    let owners = || scene.cluster.workloads_of(workload).map(|set| &set.id).chain([workload]);
    let mut refusals = scene.quota_refusals().get(&workload.key.namespace).into_iter().flatten();
    refusals.any(|refusal| owners().any(|owner| owner == refusal.controller))
}

/// They and their answers must fit the state ConfigMap.
const MOST_DEMANDS: usize = 200;
const LONGEST_RIVALRY: jiff::SignedDuration = jiff::SignedDuration::from_mins(10);
