//! The model's machines, kubelets, controllers and scheduler.

use crate::{
    model::{Machine, Model, Pod, Size, reserved_by_kubelet, reserved_by_scheduler},
    referee::Change,
    run::Simulation,
};

pub const RELEASED_FROM: &str = "plimsoll.dev/released-from";

impl Simulation {
    pub fn run_machines(&mut self) {
        for at in 0..self.model.groups.len() {
            while let group = &mut self.model.groups[at]
                && group.machines.len() < group.target as usize
            {
                self.model.name_counter += 1;
                let name = format!("{}-{}", group.id, self.model.name_counter);
                let ready_at = (self.now >= group.out_of_stock_until).then(|| self.now + self.rng.i64(1..=5));
                group.machines.push(Machine {
                    name: name.clone(),
                    created: self.now,
                    ready_at,
                    tainted: None,
                    is_avoided: false,
                });
                if ready_at.is_none() {
                    self.referee.note_need_of_one_node(self.now);
                }
                self.log_event(if ready_at.is_some() { "machine" } else { "stock-out" }, name);
            }
        }
    }

    pub fn run_kubelets(&mut self) {
        let now = self.now;
        self.model.pods.retain(|pod| pod.gone_at.is_none_or(|gone| gone > now));
        for at in 0..self.model.pods.len() {
            let (model, mut pod) = (&self.model, self.model.pods[at].clone());
            let Some(node) = model.nodes(now).find(|(it, _)| Some(&it.name) == pod.node.as_ref()) else {
                continue;
            };
            let mut restarts = false;
            if pod.desired != pod.applied && model.fits(&pod, pod.desired, node, reserved_by_kubelet) {
                restarts = model.restarts(&pod, pod.desired);
                pod.was_limit_raised |= pod.desired.memory_limit > pod.applied.memory_limit;
                (pod.applied, pod.pending_resize) = (pod.desired, None);
                if !pod.is_down || model.has_new_kubelets {
                    pod.cgroup_limit = pod.applied.memory_limit;
                }
                pod.killed.take_if(|_| restarts);
            } else if pod.desired != pod.applied {
                let is_too_large = pod.desired.cpu > node.1.cpu || pod.desired.memory > node.1.memory();
                pod.pending_resize.get_or_insert((if is_too_large { "Infeasible" } else { "Deferred" }, now));
            }
            let limit = pod.applied.memory_limit.min(pod.cgroup_limit);
            let is_killed = limit.is_some_and(|it| it < model.memory_needed(pod.app));
            if restarts || is_killed || pod.started.is_none() {
                pod.limit_at_start = pod.applied.memory_limit;
            }
            let is_cramped = model.is_cramped(&pod);
            pod.is_down = is_killed;
            let is_first_kill = is_killed && (pod.is_ready || pod.killed.is_none());
            if is_killed && pod.killed.is_none_or(|last| now - last >= 5) {
                pod.killed = Some(now);
            }
            pod.is_ready = pod.started.is_some() && !restarts && !is_killed && !is_cramped;
            pod.was_limit_raised &= !pod.is_ready;
            if pod.is_ready != self.model.pods[at].is_ready {
                pod.ready_changed = now;
            }
            pod.started.get_or_insert(now);
            if is_first_kill {
                self.log_event("OOM kill", &pod.name);
            }
            if is_first_kill || (is_cramped && self.model.pods[at].is_ready) {
                self.note_hurt_pod(&pod);
            }
            self.model.pods[at] = pod;
        }
    }

    pub fn run_controllers(&mut self) {
        for at in 0..self.model.apps.len() {
            let (app, model) = (&self.model.apps[at], &self.model);
            // Delete one pod at a time, an unready one first. A rollout proceeds only while the app has all its
            // replicas and every pod of the new revision is Ready.
            let is_surplus = model.live_pods(at).count() > app.replicas;
            let all_new_serve = model.live_pods(at).all(|pod| pod.revision != app.revision || pod.is_ready);
            let may_roll = all_new_serve && model.live_pods(at).count() == app.replicas;
            let deletable =
                model.live_pods(at).filter(|pod| is_surplus || (may_roll && pod.revision != app.revision));
            if let Some(name) = deletable.min_by_key(|pod| pod.is_ready).map(|pod| pod.name.clone()) {
                self.delete(&name);
                if !is_surplus {
                    self.referee.note_need_of_one_node(self.now);
                } else if self.model.cpu_quota.is_some() {
                    self.referee.note_larger_quota_shares(&self.model);
                }
                self.log_event("deletion", name);
            }
            let is_counted = |pod: &&Pod, model: &Model| {
                pod.app == at && !pod.is_released && (pod.is_live() || model.apps[at].is_stateful)
            };
            while self.model.pods.iter().filter(|it| is_counted(it, &self.model)).count()
                < self.model.apps[at].replicas
                && self.create(at)
            {}
        }
    }

    /// Has the referee judge a resize or an eviction, and then carries it out as the API server would.
    pub fn change(&mut self, name: &str, change: Change) {
        let at = self.model.pods.iter().position(|pod| pod.name == name).unwrap();
        self.judge_change(&self.model.pods[at].clone(), change);
        self.judge_shrink(&self.model.pods[at].clone(), change);
        match change {
            Change::Resize(size) => {
                (self.model.pods[at].desired, self.model.pods[at].pending_resize) = (size, None)
            }
            Change::Evict | Change::Drain => self.delete(name),
        }
    }

    /// Takes the pod out of its ReplicaSet, instead of making the eviction `change`.
    pub fn begin_surge(&mut self, name: &str, change: Change) {
        let at = self.model.pods.iter().position(|pod| pod.name == name).unwrap();
        self.model.pods[at].is_released = true;
        let pod = self.model.pods[at].clone();
        self.judge_change(&pod, change);
        self.judge_shrink(&pod, change);
        self.model.pods[at]
            .annotations
            .insert(RELEASED_FROM, format!("{}-r{}", self.model.apps[pod.app].name, pod.revision));
    }

    pub fn end_surge(&mut self, name: &str) {
        self.judge_end_of_surge(name);
        self.delete(name);
    }

    pub fn remove_node(&mut self, name: &str) {
        self.judge_removal(name);
        self.model.remove_machine(name);
        self.log_event("removal", name);
    }

    fn delete(&mut self, name: &str) {
        let gone_at = self.now + self.rng.i64(1..=3);
        self.model.pods.retain(|pod| pod.name != name || pod.node.is_some());
        self.model.pods.iter_mut().filter(|pod| pod.name == name).for_each(|pod| pod.gone_at = Some(gone_at));
    }

    /// Returns whether the pod was admitted.
    fn create(&mut self, app: usize) -> bool {
        self.model.name_counter += 1;
        let spec = &self.model.apps[app];
        let written = Size { cpu_limit: self.model.max_container_cpu, ..spec.written };
        let name = |number| format!("{}-{number:04}", spec.name);
        let is_free = |name: &String| self.model.pods.iter().all(|pod| pod.name != *name);
        let mut pod = Pod {
            name: if spec.is_stateful {
                (0..).map(name).find(is_free).unwrap()
            } else {
                name(self.model.name_counter)
            },
            uid: self.model.name_counter.to_string(),
            app,
            revision: spec.revision,
            is_released: false,
            desired: written,
            applied: written,
            was_limit_raised: false,
            cgroup_limit: None,
            limit_at_start: None,
            is_down: false,
            annotations: Default::default(),
            created: self.now,
            node: None,
            started: None,
            is_ready: false,
            ready_changed: self.now,
            killed: None,
            gone_at: None,
            pending_resize: None,
        };
        self.admit(&mut pod);
        pod.cgroup_limit = pod.desired.memory_limit;
        let refusal = self.refusal(pod.desired, 0);
        self.judge_creation(&pod, written);
        self.judge_new_pods_limit(&pod);
        self.model.apps[app].refused = refusal.map(|_| self.now);
        if refusal.is_none() {
            self.log_event("creation", format!("{} at {:?}", pod.name, pod.desired));
            self.model.pods.push(pod);
        }
        refusal.is_none()
    }

    /// Why the API server would refuse `size`, if it would. `charged` is the CPU that the quota
    /// already counts for the pod.
    pub fn refusal(&self, size: Size, charged: i64) -> Option<&'static str> {
        let model = &self.model;
        if size.cpu_limit.is_some_and(|it| it < size.cpu)
            || size.memory_limit.is_some_and(|it| it < size.memory)
        {
            Some("a request above its limit")
        } else if model.max_container_cpu.is_some_and(|most| size.cpu_limit.is_none_or(|it| it > most)) {
            Some("the LimitRange")
        } else if size.cpu > charged
            && model.cpu_quota.is_some_and(|it| model.cpu_charged() - charged + size.cpu > it)
        {
            Some("the quota")
        } else {
            None
        }
    }

    /// Binds pending pods in random order, each to a random node that fits, which covers the
    /// worst that a scheduler may do.
    pub fn run_scheduler(&mut self) {
        let mut queue: Vec<_> =
            (0..self.model.pods.len()).filter(|at| self.model.pods[*at].node.is_none()).collect();
        self.rng.shuffle(&mut queue);
        for at in queue {
            let (model, pod) = (&self.model, &self.model.pods[at]);
            let fitting = model.nodes(self.now).filter(|node| {
                node.0.tainted.is_none() && model.fits(pod, pod.desired, *node, reserved_by_scheduler)
            });
            let (avoided, preferred): (Vec<_>, Vec<_>) =
                fitting.map(|(it, _)| it).partition(|it| it.is_avoided);
            if let Some(node) = self
                .rng
                .choice(if preferred.is_empty() { avoided } else { preferred })
                .map(|it| it.name.clone())
            {
                self.log_event("binding", format!("{} to {node}", self.model.pods[at].name));
                self.model.pods[at].node = Some(node);
            }
        }
    }
}
