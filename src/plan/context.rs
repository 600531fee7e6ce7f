//! The inputs of one planner step, and the values that its parts share so that each is computed only once.

use std::cell::{OnceCell, RefCell};

use foldhash::HashMap;
use jiff::Timestamp;

use super::{
    Facts, Inputs, WebhookProbe,
    resize::{Action, PassCaches, SkipReason},
};
use crate::{
    api::Vpa,
    capacity::{Arrivals, Placeholders, Projection, Reservations, all_placeholders, replacement},
    cluster::{Cluster, Switch, SwitchedOn},
    config::Settings,
    fit::IncomingPod,
    gate::{
        self, Allowance, Gate, QuotaRefusals, Request,
        budget::{self, Budget},
        controls,
    },
    model::{Owner, Pod},
    sizing::Sizer,
};

pub struct PlanContext<'a> {
    pub cluster: &'a Cluster,
    pub settings: &'a Settings,
    pub facts: &'a Facts,
    pub now: Timestamp,
    allowance: Allowance,
    /// Gives the size that the webhook would give a new pod.
    pub at_admission: Sizer<'a>,
    /// Gives a new pod's size without its start-up boost.
    pub once_started: Sizer<'a>,
    /// Gives the size that a running pod could be resized to.
    pub in_place: Sizer<'a>,
    /// Like `in_place`, but limited to the free room on the pod's own node.
    pub on_own_node: Sizer<'a>,
    pub caches: PassCaches,
    quota_refusals: OnceCell<QuotaRefusals<'a>>,
    replica_counts: RefCell<HashMap<Owner, u32>>,
    arrivals: OnceCell<Arrivals<'a>>,
    placeholders: OnceCell<Vec<Placeholders>>,
    restores_any_workload: OnceCell<bool>,
}

impl<'a> PlanContext<'a> {
    pub fn new(Inputs { cluster, settings, facts, now }: Inputs<'a>, allowance: Allowance) -> Self {
        let sizer = || Sizer::new(cluster, settings);
        Self {
            cluster,
            settings,
            facts,
            now,
            allowance,
            at_admission: sizer(),
            once_started: sizer().without_boosts(),
            in_place: sizer().in_place(),
            on_own_node: sizer().on_own_node(),
            caches: PassCaches::default(),
            quota_refusals: OnceCell::new(),
            replica_counts: RefCell::default(),
            arrivals: OnceCell::new(),
            placeholders: OnceCell::new(),
            restores_any_workload: OnceCell::new(),
        }
    }

    pub fn arrivals(&self) -> &Arrivals<'a> {
        self.arrivals.get_or_init(|| Arrivals::of(self.cluster, self.settings, &self.at_admission, self.now))
    }

    pub fn placeholders(&self) -> &[Placeholders] {
        self.placeholders.get_or_init(|| all_placeholders(self.cluster, &self.at_admission, self.now))
    }

    pub fn restores_any_workload(&self) -> bool {
        *self.restores_any_workload.get_or_init(|| self.cluster.restores_any_workload(self.settings))
    }

    /// Whether [`Self::restored_by`] may find something for a pod of this VPA. This is much cheaper to answer.
    pub fn may_restore(&self, vpa: &Vpa) -> bool {
        let namespace = &vpa.key.namespace;
        (self.restores_any_workload() || vpa.annotations.is_set(Vpa::RESTORE))
            && namespace != self.cluster.own_namespace()
            && self.settings.namespaces.covers(namespace)
    }

    pub fn restored_by(&self, vpa: &Vpa, pod: &Pod) -> Option<SwitchedOn> {
        self.may_restore(vpa)
            .then(|| self.cluster.switched_on(Switch::Restore, self.settings, Some(vpa), pod))?
    }

    pub fn reservations(&'a self) -> Reservations<'a> {
        let Self { cluster, settings, at_admission, now, .. } = self;
        let projection = Projection::new(cluster, settings, at_admission, cluster.nodes().cloned(), *now);
        Reservations::new(projection, at_admission, self.arrivals(), *now)
    }

    /// The pod's replacement, at the largest size that it may be admitted with.
    pub fn replacement(&self, pod: &Pod) -> IncomingPod {
        IncomingPod::new(self.cluster, replacement(self.cluster, &self.at_admission, pod).into())
    }

    pub fn quota_refusals(&self) -> &QuotaRefusals<'a> {
        self.quota_refusals.get_or_init(|| gate::quota_refusals(self.cluster, self.now))
    }

    pub fn gate_inputs(&self) -> gate::Inputs<'_> {
        let Self { cluster, settings, facts, now, .. } = self;
        let webhook_failure = match &facts.webhook {
            WebhookProbe::Failed(cause) => Some(&**cause),
            WebhookProbe::NotMade | WebhookProbe::Passed => None,
        };
        gate::Inputs { cluster, settings, webhook_failure, now: *now }
    }

    pub fn gate(&self) -> Gate<'_> {
        Gate::new(self.gate_inputs(), self.arrivals(), self.quota_refusals(), self.allowance)
    }

    /// Runs the checks that depend on this pod alone, such as pauses, annotations and update windows.
    pub fn check_controls(&self, vpa: &Vpa, pod: &Pod, action: &Action) -> Result<(), SkipReason> {
        if !action.meets_eviction_requirements(vpa) {
            return Err(SkipReason::EvictionRequirements);
        }
        controls::blocks(self.gate_inputs(), action.request(vpa, pod))
            .next()
            .map_or(Ok(()), |blocked| Err(blocked.into()))
    }

    /// Whether the workload has enough replicas for the request, or a surge is possible.
    pub fn has_min_replicas(&self, vpa: &Vpa, request: Request) -> bool {
        let Self { cluster, settings, now, .. } = *self;
        let Some(floor) = self.gate_inputs().prefer_surge(request).replica_floor(settings) else {
            return true;
        };
        let (owner, mut counts) = (
            budget::budget_owner(cluster, request.pod).unwrap_or(&vpa.target),
            self.replica_counts.borrow_mut(),
        );
        let replicas = counts
            .entry(owner.clone())
            .or_insert_with(|| Budget::new(cluster, settings, owner, now).replicas);
        floor.check(*replicas).is_ok()
    }
}
