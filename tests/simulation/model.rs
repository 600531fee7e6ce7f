//! The model cluster, in plain integers: millicores and bytes.

use std::collections::BTreeMap;

use fastrand::Rng;

#[derive(Default)]
pub struct Model {
    pub apps: Vec<App>,
    pub pods: Vec<Pod>,
    pub groups: Vec<Group>,
    /// The hard limit of a ResourceQuota on CPU requests.
    pub cpu_quota: Option<i64>,
    /// The maximum of a LimitRange on a container's CPU, which is also the default CPU limit.
    pub max_container_cpu: Option<i64>,
    pub name_counter: u32,
    /// The limit policy is `ratio` rather than the default.
    pub lowers_limits: bool,
    /// The kubelets are version 1.37, and so raise a pod's cgroup limit even while its container is down.
    pub has_new_kubelets: bool,
    /// The groups have prices, and consolidation is on.
    pub consolidates: bool,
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
    /// Otherwise a Deployment has the strategy `Recreate`.
    pub may_run_twice: bool,
    pub mode: &'static str,
    pub replicas: usize,
    pub revision: u32,
    /// The size in the pod template.
    pub written: Size,
    /// What each pod uses. The limits are not set.
    pub load: Size,
    /// The container's `resizePolicy` restarts it when its memory changes.
    pub restarts_for_memory: bool,
    /// The pods have a required anti-affinity to each other by hostname.
    pub one_per_node: bool,
    /// A PodDisruptionBudget with `maxUnavailable: 1`.
    pub has_pdb: bool,
    pub weakness: Option<Weakness>,
    /// When the quota last refused one of its pods.
    pub refused: Option<i64>,
}

/// How a lower memory limit hurts an app, although no sample shows that.
#[derive(Clone, Copy, PartialEq)]
pub enum Weakness {
    /// Between samples it needs nine tenths of its written limit.
    HiddenPeak,
    /// It sizes a cache from the limit that it starts with, and is unready while its limit is a fifth lower.
    SizedAtStart,
}

#[derive(Clone, PartialEq)]
pub struct Pod {
    /// A StatefulSet gives a replacement the name of the old pod.
    pub name: String,
    pub uid: String,
    /// An index into `Model::apps`.
    pub app: usize,
    pub revision: u32,
    /// A surge has taken the pod out of its ReplicaSet.
    pub is_released: bool,
    /// The size in the pod's spec.
    pub desired: Size,
    /// The size that the kubelet has applied, as the pod's status shows it.
    pub applied: Size,
    /// A resize has raised the pod's memory limit since the pod was last Ready.
    pub was_limit_raised: bool,
    /// The memory limit of the pod's cgroup, which its status does not show.
    pub cgroup_limit: Option<i64>,
    pub limit_at_start: Option<i64>,
    /// The container is in CrashLoopBackOff.
    pub is_down: bool,
    pub annotations: BTreeMap<&'static str, String>,
    pub created: i64,
    pub node: Option<String>,
    pub started: Option<i64>,
    pub is_ready: bool,
    pub ready_changed: i64,
    /// When the container was last OOM-killed.
    pub killed: Option<i64>,
    /// When the pod finishes terminating, if it has been deleted.
    pub gone_at: Option<i64>,
    /// The reason of the pod's `PodResizePending` condition, and when the condition began.
    pub pending_resize: Option<(&'static str, i64)>,
}

pub struct Group {
    pub id: &'static str,
    pub cpu: i64,
    pub max: u32,
    pub target: u32,
    pub machines: Vec<Machine>,
    pub out_of_stock_until: i64,
    /// In thousandths.
    pub price: i64,
}

pub struct Machine {
    pub name: String,
    pub created: i64,
    /// When the machine becomes a Ready node, or `None` if the machine has failed.
    pub ready_at: Option<i64>,
    /// When it was tainted for removal.
    pub tainted: Option<i64>,
    /// It has the soft taint of a candidate for removal.
    pub is_avoided: bool,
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
            may_run_twice: rng.u8(..4) > 0,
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
            weakness: rng
                .choice([Some(Weakness::HiddenPeak), Some(Weakness::SizedAtStart), None, None, None])
                .unwrap(),
            refused: None,
        }
    }
}

impl Pod {
    pub fn is_live(&self) -> bool {
        self.gone_at.is_none()
    }
}

impl Model {
    pub fn memory_needed(&self, app: usize) -> i64 {
        let App { weakness, written, load, .. } = &self.apps[app];
        let hidden = written.memory_limit.filter(|_| *weakness == Some(Weakness::HiddenPeak));
        load.memory.max(hidden.unwrap_or(0) * 9 / 10)
    }

    pub fn is_cramped(&self, pod: &Pod) -> bool {
        self.apps[pod.app].weakness == Some(Weakness::SizedAtStart)
            && pod.applied.memory_limit < pod.limit_at_start.map(|it| it * 4 / 5)
    }
}

impl Group {
    pub fn new(id: &'static str, cores: i64, max: u32) -> Self {
        Self {
            id,
            cpu: cores * 1000,
            max,
            target: 0,
            machines: Vec::new(),
            out_of_stock_until: 0,
            price: cores * 50,
        }
    }

    pub fn memory(&self) -> i64 {
        self.cpu / 1000 * 2048 * MIB
    }
}

impl Model {
    /// The pods that the app's controller counts.
    pub fn live_pods(&self, app: usize) -> impl Iterator<Item = &Pod> {
        self.pods.iter().filter(move |pod| pod.app == app && pod.is_live() && !pod.is_released)
    }

    /// The number of replicas that are Ready and are not about to be restarted by a resize.
    pub fn serving(&self, app: usize) -> usize {
        self.live_pods(app).filter(|pod| pod.is_ready && !self.will_restart(pod)).count()
    }

    pub fn will_restart(&self, pod: &Pod) -> bool {
        !matches!(pod.pending_resize, Some(("Infeasible", _))) && self.restarts(pod, pod.desired)
    }

    pub fn restarts(&self, pod: &Pod, size: Size) -> bool {
        let memory = |size: Size| (size.memory, size.memory_limit);
        self.apps[pod.app].restarts_for_memory && memory(size) != memory(pod.applied)
    }

    pub fn is_rolling_out(&self, app: usize) -> bool {
        self.live_pods(app).any(|pod| pod.revision != self.apps[app].revision)
    }

    pub fn bill(&self) -> i64 {
        self.groups.iter().map(|group| group.price * i64::from(group.target)).sum()
    }

    pub fn cpu_charged(&self) -> i64 {
        self.pods.iter().map(|pod| pod.desired.cpu).sum()
    }

    /// Each machine that has become a node, with its group.
    pub fn nodes(&self, now: i64) -> impl Iterator<Item = (&Machine, &Group)> {
        let machines = self.groups.iter().flat_map(|group| group.machines.iter().map(move |it| (it, group)));
        machines.filter(move |(machine, _)| machine.ready_at.is_some_and(|ready| ready <= now))
    }

    /// Removes a machine and its pods, and lowers its group's target size.
    pub fn remove_machine(&mut self, name: &str) {
        for group in self.groups.iter_mut().filter(|group| group.machines.iter().any(|it| it.name == name)) {
            group.machines.retain(|machine| machine.name != name);
            group.target -= 1;
        }
        self.pods.retain(|pod| pod.node.as_deref() != Some(name));
    }

    /// Whether `pod` fits `node` at `size`. `reserved_by` gives the CPU and memory that each
    /// other pod on the node takes.
    pub fn fits(
        &self,
        pod: &Pod,
        size: Size,
        node: (&Machine, &Group),
        reserved_by: fn(&Pod) -> [i64; 2],
    ) -> bool {
        self.fits_among(pod, size, node, reserved_by, |_| true)
    }

    /// As [`Self::fits`], but ignores the pods for which `is_counted` is false.
    pub fn fits_among(
        &self,
        pod: &Pod,
        size: Size,
        (node, group): (&Machine, &Group),
        reserved_by: fn(&Pod) -> [i64; 2],
        is_counted: impl Fn(&Pod) -> bool,
    ) -> bool {
        let is_neighbour =
            |it: &&Pod| it.node.as_ref() == Some(&node.name) && it.name != pod.name && is_counted(it);
        let others = || self.pods.iter().filter(is_neighbour);
        let taken = |at: usize| others().map(|it| reserved_by(it)[at]).sum::<i64>();
        taken(0) + size.cpu <= group.cpu
            && taken(1) + size.memory <= group.memory()
            && !(self.apps[pod.app].one_per_node && others().any(|it| it.app == pod.app))
    }
}

/// The CPU and memory that the scheduler counts for a pod: the larger of its spec and its status, unless
/// its resize is infeasible.
pub fn reserved_by_scheduler(pod: &Pod) -> [i64; 2] {
    let desired =
        if matches!(pod.pending_resize, Some(("Infeasible", _))) { pod.applied } else { pod.desired };
    [desired.cpu.max(pod.applied.cpu), desired.memory.max(pod.applied.memory)]
}

/// The CPU and memory that the kubelet counts for a pod.
pub fn reserved_by_kubelet(pod: &Pod) -> [i64; 2] {
    [pod.applied.cpu, pod.applied.memory]
}
