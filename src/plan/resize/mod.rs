//! Which pods to resize or evict so that they get a better size, and why the rest stay.
//!
//! `choice` looks at one pod: whether it has a [`Motive`], and by which [`Means`] it can change.
//! `turns` then takes the pods in order. Each needs leave from the gate and a node for its replacement, or
//! else gets a [`Hold`].
//! [`UpdaterState`] carries what was done, and the lessons of it, to the next pass.
//!
//! `scale_down` decides by the same rules which nodes go, and which of their pods may be evicted now.

pub(super) mod action;
mod advice;
mod boost;
pub(super) mod choice;
mod give_back;
mod hold;
mod in_place;
mod keep;
mod last;
mod lessons;
mod limit_motive;
mod motive;
mod not_in_place;
mod refusals;
mod suspicions;
#[cfg(test)]
mod tests;
mod turns;
mod updater_state;
mod wake_ups;

use std::{
    cell::{OnceCell, RefCell},
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use foldhash::HashMap;
use jiff::Timestamp;

pub use self::{
    action::{Action, Means, Motive, Patch},
    hold::Hold,
    updater_state::UpdaterState,
    wake_ups::WAKE_UP_ANNOTATION,
};
use self::{last::Last, turns::Turns};
pub use crate::gate::Standing;
use crate::{
    api::Vpa,
    capacity::{Arrivals, Projection, Reservations},
    cluster::{Cluster, Kind},
    config::Settings,
    gate::{
        self, Allowance, Blocked, Gate, Inputs, QuotaRefusals, Request,
        budget::{self, Budget},
        controls,
    },
    model::{Amounts, Key, Name, Owner, Pod, PodUsage, ResizeSupport},
    sizing::Sizer,
};

pub struct Verdict {
    pub pod: Arc<Pod>,
    pub vpa: Arc<Vpa>,
    /// Boxed, since there is one of these for every pod and few have an action.
    pub decision: Result<Box<Action>, Hold>,
    /// What will be done when its turn comes.
    pub postponed: Option<Box<Action>>,
}

/// What the cache does not hold. The default is the best case.
pub struct Facts {
    pub resizing: ResizeSupport,
    /// What keeps the API server from calling the webhook.
    pub webhook: Result<(), String>,
    /// Bytes, by pod and container. `None` until [`Hold::Unmeasured`] has shown that it is needed.
    pub memory_in_use: Option<BTreeMap<(Key, Name), i64>>,
    /// How many the rate limit allows now.
    pub evictions: usize,
    pub resizes: usize,
    /// A drain that began earlier was another leader's, and is undone.
    pub leading_since: Timestamp,
}

impl Default for Facts {
    fn default() -> Self {
        Self {
            resizing: ResizeSupport::Full,
            webhook: Ok(()),
            memory_in_use: None,
            evictions: usize::MAX,
            resizes: usize::MAX,
            leading_since: Timestamp::MIN,
        }
    }
}

impl Facts {
    pub fn measure(&mut self, samples: &[PodUsage], now: Timestamp) {
        let recent = samples.iter().filter(|sample| !sample.is_stale(now));
        let containers = recent.flat_map(|pod| pod.containers.iter().map(move |it| (pod, it)));
        let used =
            containers.filter_map(|(pod, it)| Some(((pod.pod.clone(), it.name.clone()), it.usage.memory?)));
        self.memory_in_use = Some(used.collect());
    }
}

/// All that one pass decides from.
pub(super) struct Scene<'a> {
    pub cluster: &'a Cluster,
    pub settings: &'a Settings,
    pub facts: &'a Facts,
    pub now: Timestamp,
    pub at_admission: Sizer<'a>,
    pub once_started: Sizer<'a>,
    in_place: Sizer<'a>,
    on_own_node: Sizer<'a>,
    assessed: Last<motive::Question, Result<Action, Hold>>,
    recorded: in_place::Recorded,
    quota_refusals: OnceCell<QuotaRefusals<'a>>,
    replica_counts: RefCell<HashMap<Owner, u32>>,
    give_backs: OnceCell<give_back::GiveBacks>,
    arrivals: OnceCell<Arrivals<'a>>,
    /// By node, as the pass found it.
    free: RefCell<HashMap<Name, Amounts>>,
}

impl<'a> Scene<'a> {
    pub fn new(cluster: &'a Cluster, settings: &'a Settings, facts: &'a Facts, now: Timestamp) -> Self {
        let sizer = || Sizer::new(cluster, settings);
        Self {
            cluster,
            settings,
            facts,
            now,
            at_admission: sizer(),
            once_started: sizer().without_boosts(),
            in_place: sizer().in_place(),
            on_own_node: sizer().on_own_node(),
            assessed: Last::default(),
            recorded: Last::default(),
            quota_refusals: OnceCell::new(),
            replica_counts: RefCell::default(),
            give_backs: OnceCell::new(),
            arrivals: OnceCell::new(),
            free: RefCell::default(),
        }
    }

    pub fn arrivals(&self) -> &Arrivals<'a> {
        self.arrivals.get_or_init(|| Arrivals::of(self.cluster, self.settings, &self.at_admission, self.now))
    }

    pub fn reservations(&'a self) -> Reservations<'a> {
        let Self { cluster, settings, at_admission, now, .. } = self;
        let projection = Projection::new(cluster, settings, at_admission, cluster.nodes().cloned(), *now);
        Reservations::new(projection, at_admission, self.arrivals(), *now)
    }

    pub fn quota_refusals(&self) -> &QuotaRefusals<'a> {
        self.quota_refusals.get_or_init(|| gate::quota_refusals(self.cluster, self.now))
    }

    pub fn inputs(&self) -> Inputs<'_> {
        let Self { cluster, settings, facts, now, .. } = self;
        Inputs {
            cluster,
            settings,
            webhook_failure: facts.webhook.as_ref().err().map(String::as_str),
            now: *now,
        }
    }

    pub fn gate(&self) -> Gate<'_> {
        let allowance = Allowance { evictions: self.facts.evictions, resizes: self.facts.resizes };
        Gate::new(self.inputs(), self.arrivals(), self.quota_refusals(), allowance)
    }

    /// What forbids an action whatever becomes of other pods.
    pub fn check_controls(&self, vpa: &Vpa, pod: &Pod, action: &Action) -> Result<(), Hold> {
        if !action.meets_eviction_requirements(vpa) {
            return Err(Hold::EvictionRequirements);
        }
        controls::blocks(self.inputs(), action.request(vpa, pod))
            .next()
            .map_or(Ok(()), |blocked| Err(blocked.into()))
    }

    pub fn has_min_replicas(&self, vpa: &Vpa, request: Request) -> bool {
        let Self { cluster, settings, now, .. } = *self;
        let Some(floor) = request.replica_floor(settings) else { return true };
        let (owner, mut counts) =
            (budget::holder(cluster, request.pod).unwrap_or(&vpa.target), self.replica_counts.borrow_mut());
        let replicas = counts
            .entry(owner.clone())
            .or_insert_with(|| Budget::new(cluster, settings, owner, now).replicas);
        floor.check(*replicas).is_ok()
    }
}

/// A verdict on every live pod that a VPA governs, with the actions in the order to take them.
/// `cluster` is as [`UpdaterState::review`] returns it.
pub fn plan(cluster: &Cluster, settings: &Settings, facts: &Facts, now: Timestamp) -> Vec<Verdict> {
    let scene = Scene::new(cluster, settings, facts, now);
    let mut verdicts = Vec::with_capacity(cluster.count(Kind::Pod));
    for vpa in cluster.vpas() {
        verdicts.extend(cluster.pods_under(vpa).map(|pod| judge(&scene, vpa, pod)));
    }
    take_turns(&scene, verdicts)
}

/// As [`plan`], but only for the pods of these VPAs that need a rescue, which does not wait for the next pass.
pub fn plan_rescues(
    cluster: &Cluster,
    settings: &Settings,
    facts: &Facts,
    vpas: &BTreeSet<Key>,
    now: Timestamp,
) -> Vec<Verdict> {
    let scene = Scene::new(cluster, settings, facts, now);
    let mut verdicts = Vec::new();
    for vpa in vpas.iter().filter_map(|key| cluster.vpa(key)) {
        let crashing = cluster.pods_under(vpa).filter(|pod| !pod.ready && !pod.restarts.is_empty());
        verdicts.extend(crashing.map(|pod| judge(&scene, vpa, pod)));
    }
    verdicts.retain(|verdict| verdict.decision.as_ref().ok().is_none_or(|action| action.is_rescue()));
    take_turns(&scene, verdicts)
}

fn judge(scene: &Scene, vpa: &Arc<Vpa>, pod: &Arc<Pod>) -> Verdict {
    let decision = choice::choose(scene, vpa, pod)
        .and_then(|action| scene.check_controls(vpa, pod, &action).map(|()| Box::new(action)));
    Verdict { pod: pod.clone(), vpa: vpa.clone(), decision, postponed: None }
}

/// Puts the actions in order, and holds back those for which there is no budget, quota or room.
fn take_turns<'a>(scene: &'a Scene<'a>, mut verdicts: Vec<Verdict>) -> Vec<Verdict> {
    let cluster = scene.cluster;
    // A pod that the API server has refused must not stand in its siblings' way.
    let was_refused = |Verdict { pod, vpa, .. }: &Verdict| {
        let mut pauses = cluster.updates().vpas.get(&vpa.key).into_iter().flat_map(|it| it.pauses.values());
        pauses.any(|pause| pause.pod.as_ref() == Some(&pod.key.name))
    };
    verdicts.sort_by_cached_key(|it| {
        it.decision.as_ref().ok().map(|action| Box::new((was_refused(it), action.turn())))
    });

    let mut turns = None;
    for Verdict { pod, vpa, decision, postponed } in &mut verdicts {
        if let Ok(action) = decision
            && let Err(hold) = turns.get_or_insert_with(|| Turns::new(scene)).take(vpa, pod, action)
        {
            let is_waiting = hold.standing() == Standing::Waiting;
            let hold = match hold {
                Hold::Gate(Blocked::TooFewReplicas { .. })
                    if vpa.has_missed(pod) && !scene.settings.dry_run =>
                {
                    Hold::Lasting(Box::new(hold), Motive::Unsized.to_string())
                }
                hold => hold,
            };
            *postponed = std::mem::replace(decision, Err(hold)).ok().filter(|_| is_waiting);
        }
    }
    verdicts
}
