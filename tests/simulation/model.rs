//! The model cluster, in plain integers: millicores and bytes.

use std::collections::BTreeMap;

use fastrand::Rng;

#[derive(Default)]
pub struct Model {
    pub apps: Vec<App>,
    pub pods: Vec<Pod>,
    pub groups: Vec<Group>,
    /// A ResourceQuota on CPU requests, and a LimitRange on a container's CPU.
    pub cpu_quota: Option<i64>,
    pub largest_cpu: Option<i64>,
    pub names_given: u32,
    /// The limit policy is `ratio` rather than the default.
    pub lowers_limits: bool,
    /// The kubelets are of 1.37, and so raise a pod's cgroup even while its container is down.
    pub has_new_kubelets: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Size {
    pub cpu: i64,
    pub memory: i64,
    pub cpu_limit: Option<i64>,
    pub memory_limit: Option<i64>,
}

pub struct App {
    pub name: String,
    /// A StatefulSet, here a `Parallel` one, creates a replacement only when the old pod has gone.
    pub is_stateful: bool,
    pub mode: &'static str,
    pub replicas: usize,
    pub revision: u32,
    pub written: Size,
    pub load: Size,
    pub restarts_for_memory: bool,
    pub one_per_node: bool,
    /// A PodDisruptionBudget with `maxUnavailable: 1`.
    pub has_pdb: bool,
    /// When the quota last refused one of its pods.
    pub refused: Option<i64>,
}

#[derive(Clone, PartialEq)]
pub struct Pod {
    pub name: String,
    pub app: usize,
    pub revision: u32,
    pub asked: Size,
    pub applied: Size,
    /// A resize has raised its memory limit since it was last Ready.
    pub was_given_more: bool,
    /// The memory limit of the pod's cgroup, which its status does not show.
    pub cgroup_limit: Option<i64>,
    /// It is in CrashLoopBackOff.
    pub is_down: bool,
    pub annotations: BTreeMap<&'static str, String>,
    pub created: i64,
    pub node: Option<String>,
    pub started: Option<i64>,
    pub is_ready: bool,
    pub ready_changed: i64,
    pub killed: Option<i64>,
    pub gone_at: Option<i64>,
    /// The reason of its `PodResizePending`, and since when.
    pub pending_resize: Option<(&'static str, i64)>,
}

pub struct Group {
    pub id: &'static str,
    pub cpu: i64,
    pub max: u32,
    pub target: u32,
    pub machines: Vec<Machine>,
    pub out_of_stock_until: i64,
}

pub struct Machine {
    pub name: String,
    pub created: i64,
    /// `None` if it has failed.
    pub ready_at: Option<i64>,
    /// When it was tainted for removal.
    pub tainted: Option<i64>,
}

const MIB: i64 = 1 << 20;

impl Size {
    pub fn of_load(rng: &mut Rng) -> Self {
        Self { cpu: rng.i64(50..3000), memory: rng.i64(200..4000) * MIB, cpu_limit: None, memory_limit: None }
    }
}

impl App {
    pub fn generate(rng: &mut Rng, at: usize) -> Self {
        let (cpu, memory) = (rng.i64(1..=10) * 100, rng.i64(1..=8) * 256 * MIB);
        Self {
            name: format!("app{at}"),
            is_stateful: rng.u8(..4) == 0,
            mode: rng
                .choice(["Recreate", "Recreate", "InPlaceOrRecreate", "InPlaceOrRecreate", "InPlace"])
                .unwrap(),
            replicas: rng.usize(1..=6),
            revision: 1,
            written: Size {
                cpu,
                memory,
                cpu_limit: None,
                memory_limit: rng.bool().then_some(memory * 5 / 4),
            },
            load: Size::of_load(rng),
            restarts_for_memory: rng.u8(..3) == 0,
            one_per_node: rng.u8(..5) == 0,
            has_pdb: rng.u8(..3) == 0,
            refused: None,
        }
    }
}

impl Pod {
    pub fn is_live(&self) -> bool {
        self.gone_at.is_none()
    }
}

impl Group {
    pub fn new(id: &'static str, cores: i64, max: u32) -> Self {
        Self { id, cpu: cores * 1000, max, target: 0, machines: Vec::new(), out_of_stock_until: 0 }
    }

    pub fn memory(&self) -> i64 {
        self.cpu / 1000 * 2048 * MIB
    }
}

impl Model {
    pub fn live_pods(&self, app: usize) -> impl Iterator<Item = &Pod> {
        self.pods.iter().filter(move |pod| pod.app == app && pod.is_live())
    }

    /// The replicas that serve, and are not about to be restarted by a resize.
    pub fn serving(&self, app: usize) -> usize {
        self.live_pods(app).filter(|pod| pod.is_ready && !self.will_restart(pod)).count()
    }

    pub fn will_restart(&self, pod: &Pod) -> bool {
        !matches!(pod.pending_resize, Some(("Infeasible", _))) && self.restarts(pod, pod.asked)
    }

    pub fn restarts(&self, pod: &Pod, size: Size) -> bool {
        let memory = |size: Size| (size.memory, size.memory_limit);
        self.apps[pod.app].restarts_for_memory && memory(size) != memory(pod.applied)
    }

    pub fn is_rolling_out(&self, app: usize) -> bool {
        self.live_pods(app).any(|pod| pod.revision != self.apps[app].revision)
    }

    pub fn cpu_charged(&self) -> i64 {
        self.pods.iter().map(|pod| pod.asked.cpu).sum()
    }

    /// Each node, with its CPU and memory.
    pub fn nodes(&self, now: i64) -> impl Iterator<Item = (&Machine, &Group)> {
        let machines = self.groups.iter().flat_map(|group| group.machines.iter().map(move |it| (it, group)));
        machines.filter(move |(machine, _)| machine.ready_at.is_some_and(|ready| ready <= now))
    }

    /// With its pods.
    pub fn remove_machine(&mut self, name: &str) {
        for group in self.groups.iter_mut().filter(|group| group.machines.iter().any(|it| it.name == name)) {
            group.machines.retain(|machine| machine.name != name);
            group.target -= 1;
        }
        self.pods.retain(|pod| pod.node.as_deref() != Some(name));
    }

    /// Whether a pod of this size fits a node beside the node's pods, each of which takes what `holds` says.
    pub fn fits(&self, pod: &Pod, size: Size, node: (&Machine, &Group), holds: fn(&Pod) -> [i64; 2]) -> bool {
        self.fits_among(pod, size, node, holds, |_| true)
    }

    /// As [`Self::fits`], beside only the pods that `counts`.
    pub fn fits_among(
        &self,
        pod: &Pod,
        size: Size,
        (node, group): (&Machine, &Group),
        holds: fn(&Pod) -> [i64; 2],
        counts: impl Fn(&Pod) -> bool,
    ) -> bool {
        let is_neighbour =
            |it: &&Pod| it.node.as_ref() == Some(&node.name) && it.name != pod.name && counts(it);
        let others = || self.pods.iter().filter(is_neighbour);
        let taken = |at: usize| others().map(|it| holds(it)[at]).sum::<i64>();
        taken(0) + size.cpu <= group.cpu
            && taken(1) + size.memory <= group.memory()
            && !(self.apps[pod.app].one_per_node && others().any(|it| it.app == pod.app))
    }
}

pub fn held_for_the_scheduler(pod: &Pod) -> [i64; 2] {
    let asked = if matches!(pod.pending_resize, Some(("Infeasible", _))) { pod.applied } else { pod.asked };
    [asked.cpu.max(pod.applied.cpu), asked.memory.max(pod.applied.memory)]
}

pub fn held_for_the_kubelet(pod: &Pod) -> [i64; 2] {
    [pod.applied.cpu, pod.applied.memory]
}
