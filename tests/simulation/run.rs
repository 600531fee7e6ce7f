//! One seed's run. It generates a cluster, disturbs it at random for two days, and then leaves it alone for two days.
//!
//! Two runs in three have scale-down enabled, and half of those have consolidation and changing prices too. Half of all
//! runs have the limit policy `ratio`, and half have 1.34 kubelets.

use std::collections::BTreeMap;

use fastrand::Rng;

use crate::{
    daemon::Daemon,
    defects::Defect,
    model::{App, Group, Model, Size},
    referee::{Referee, Rule},
    watch::Watch,
};

/// Times are minutes from the start.
pub struct Simulation {
    pub rng: Rng,
    pub now: i64,
    pub model: Model,
    pub watch: Watch,
    pub daemon: Daemon,
    pub defect: Option<Defect>,
    pub referee: Referee,
    /// One line for each event of the run.
    pub story: Vec<String>,
    /// The number of events of each kind.
    pub tally: BTreeMap<&'static str, u64>,
    pub last_event_at: i64,
}

pub const HOUR: i64 = 60;
const STEADY_LOAD_BEGINS: i64 = 48 * HOUR;
/// From this time on, no pod may be resized or evicted.
pub const SETTLED_BY: i64 = 90 * HOUR;
const END: i64 = 96 * HOUR;
pub const MAX_DISRUPTIONS: usize = 3;

impl Simulation {
    pub fn new(seed: u64, defect: Option<Defect>) -> Self {
        let mut rng = Rng::with_seed(seed);
        let apps: Vec<_> = (0..rng.usize(2..=4)).map(|at| App::generate(&mut rng, at)).collect();
        let max = if rng.u8(..5) == 0 { rng.u32(2..5) } else { 60 };
        let consolidates = seed % 3 == 2;
        let sizes = [("small", 4), ("large", 8), ("spot", 8)].into_iter().take(2 + usize::from(consolidates));
        let groups = sizes.map(|(id, cores)| Group::new(id, cores, max)).collect();
        let written: i64 = apps.iter().map(|app| app.written.cpu * (app.replicas as i64 + 1)).sum();
        let model = Model {
            cpu_quota: (rng.u8(..3) == 0).then(|| written + rng.i64(1000..30_000)),
            max_container_cpu: (rng.u8(..3) == 0).then(|| rng.i64(1000..3000)),
            apps,
            groups,
            consolidates,
            lowers_limits: seed % 4 >= 2,
            has_new_kubelets: seed % 2 == 1,
            ..Model::default()
        };
        Self {
            daemon: Daemon::new(!seed.is_multiple_of(3), &model, defect),
            rng,
            now: 0,
            model,
            watch: Watch::default(),
            defect,
            referee: Referee::default(),
            story: Vec::new(),
            tally: BTreeMap::new(),
            last_event_at: 0,
        }
    }

    /// Runs to the end, or until a rule is broken for which `stops_at` is true.
    pub fn run(mut self, stops_at: impl Fn(Rule) -> bool) -> Self {
        while self.now < END {
            let step = if self.now - self.last_event_at < 7 { 1 } else { 30 };
            self.now += step;
            if self.now < STEADY_LOAD_BEGINS && self.rng.i64(..).rem_euclid(2 * HOUR) < step {
                self.disturb();
            }
            self.disturb_canaries();
            self.run_machines();
            self.run_kubelets();
            self.run_controllers();
            self.run_scheduler();
            self.judge_replacements();
            self.note_proven_sizes();
            self.run_daemon();
            self.judge_canaries();
            self.judge_bill();
            self.act_on_defect();
            if self.referee.faults.iter().any(|(rule, _)| stops_at(*rule)) {
                return self;
            }
        }
        self.judge_the_end();
        self
    }

    fn disturb(&mut self) {
        let (rng, now) = (&mut self.rng, self.now);
        let (at, group) = (rng.usize(..self.model.apps.len()), rng.usize(..self.model.groups.len()));
        let app = &mut self.model.apps[at];
        let (kind, detail) = match rng.u8(..if self.model.consolidates { 13 } else { 10 }) {
            0..4 => {
                app.load = Size::of_load(rng);
                ("load", format!("{} now uses {:?}", app.name, app.load))
            }
            4 => {
                app.revision += 1;
                self.referee.note_app_change(at);
                ("rollout", app.name.clone())
            }
            5 => {
                app.replicas = rng.usize(1..=6);
                self.referee.note_app_change(at);
                ("scaling", format!("{} to {}", app.name, app.replicas))
            }
            6 => {
                let Some(lost) = rng.choice(0..self.model.groups[group].machines.len()) else { return };
                let name = self.model.groups[group].machines[lost].name.clone();
                self.referee.note_node_loss(&self.model, &name, now);
                self.model.remove_machine(&name);
                ("node loss", name)
            }
            7 => {
                self.model.groups[group].out_of_stock_until = now + rng.i64(10..5 * HOUR);
                ("provider outage", self.model.groups[group].id.into())
            }
            8 | 9 => {
                self.daemon.restart();
                ("restart", String::new())
            }
            _ => {
                let group = &mut self.model.groups[group];
                group.price = group.cpu * rng.i64(15..80) / 1000;
                ("price", format!("{} costs {}", group.id, group.price))
            }
        };
        if matches!(kind, "scaling" | "node loss" | "price") {
            self.referee.note_change_of_demand(now);
        }
        self.log_event(kind, detail);
    }

    /// A trial is too short to meet many of the other disturbances by chance.
    fn disturb_canaries(&mut self) {
        for at in 0..self.model.apps.len() {
            if self.now >= STEADY_LOAD_BEGINS || !self.has_a_new_canary(at) {
                continue;
            }
            let app = &mut self.model.apps[at];
            match self.rng.u8(..4) {
                0 if app.replicas < 6 => {
                    app.replicas += 1;
                    let detail = format!("{} to {}", app.name, app.replicas);
                    self.referee.note_app_change(at);
                    self.referee.note_change_of_demand(self.now);
                    self.log_event("scaling", detail);
                }
                1 => {
                    self.daemon.restart();
                    self.log_event("restart", "");
                }
                _ => {}
            }
        }
    }

    pub fn log_event(&mut self, kind: &'static str, detail: impl AsRef<str>) {
        self.story.push(format!("{:>2}:{:02} {kind}: {}", self.now / HOUR, self.now % HOUR, detail.as_ref()));
        *self.tally.entry(kind).or_default() += 1;
        self.last_event_at = self.now;
    }
}
