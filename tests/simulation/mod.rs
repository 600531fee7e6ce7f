//! Days of a cluster's life in a moment: the real recommender, sizing, updater and scaler against
//! a model that shares no code with them.
//!
//! Each seed makes a cluster, upsets it for two days, and then leaves it in peace for two. Two in
//! three have scale-down on. Half have the limit policy `ratio`, and half the kubelets of 1.34.
//! `PLIMSOLL_TEST_CASES` sets how many seeds, and `PLIMSOLL_TEST_SEED` the first. With one case, its
//! whole story is printed.

mod control_plane;
mod daemon;
mod model;
mod referee;
mod watch;

use std::collections::BTreeMap;

use fastrand::Rng;

use self::{
    daemon::Daemon,
    model::{App, Group, Model, Size},
    referee::Referee,
    watch::Watch,
};

/// Times are minutes from the start.
struct Simulation {
    rng: Rng,
    now: i64,
    model: Model,
    watch: Watch,
    daemon: Daemon,
    referee: Referee,
    story: Vec<String>,
    /// How often each kind of thing has happened.
    tally: BTreeMap<&'static str, u64>,
    last_happening: i64,
}

const HOUR: i64 = 60;
const PEACE_BEGINS: i64 = 48 * HOUR;
const STILLNESS_BEGINS: i64 = 90 * HOUR;
const END: i64 = 96 * HOUR;
const MAX_DISRUPTIONS: usize = 3;

#[test]
fn for_days_no_promise_is_broken_and_then_all_is_still() {
    let setting =
        |name: &str, default| std::env::var(name).map_or(default, |value| value.parse().expect(name));
    let (first, cases): (u64, u64) = (setting("PLIMSOLL_TEST_SEED", 0), setting("PLIMSOLL_TEST_CASES", 36));
    let (mut total, mut failed) = (BTreeMap::<_, u64>::new(), Vec::new());
    let run = |seed| {
        let Simulation { referee, story, tally, .. } = Simulation::new(seed).run();
        (seed, referee, story, tally)
    };
    let outcomes = std::thread::scope(|scope| {
        let half = |skip| {
            scope.spawn(move || (first..first + cases).skip(skip).step_by(2).map(run).collect::<Vec<_>>())
        };
        [half(0), half(1)].map(|thread| thread.join().unwrap())
    });
    for (seed, referee, story, tally) in outcomes.into_iter().flatten() {
        if cases == 1 {
            println!("{}", story.join("\n"));
        }
        tally.into_iter().for_each(|(kind, count)| *total.entry(kind).or_default() += count);
        let replay = format!("PLIMSOLL_TEST_SEED={seed} PLIMSOLL_TEST_CASES=1 cargo test --lib simulation");
        failed.extend(referee.faults.first().map(|fault| format!("{fault}\n  replay: {replay}")));
    }
    println!("{cases} runs: {total:?}");
    assert!(failed.is_empty(), "{} failed:\n{}", failed.len(), failed.join("\n"));
    let expected = [
        "eviction",
        "resize",
        "rescue",
        "node first",
        "OOM kill",
        "stock-out",
        "restart",
        "on target",
        "move",
        "removal",
        "undoing",
    ];
    for kind in expected.into_iter().filter(|_| cases >= 36) {
        assert!(total.contains_key(kind), "no {kind} was tried");
    }
}

impl Simulation {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let apps: Vec<_> = (0..rng.usize(2..=4)).map(|at| App::generate(&mut rng, at)).collect();
        let max = if rng.u8(..5) == 0 { rng.u32(2..5) } else { 60 };
        let groups = [("small", 4), ("large", 8)].map(|(id, cores)| Group::new(id, cores, max));
        let written: i64 = apps.iter().map(|app| app.written.cpu * (app.replicas as i64 + 1)).sum();
        let model = Model {
            cpu_quota: (rng.u8(..3) == 0).then(|| written + rng.i64(1000..30_000)),
            largest_cpu: (rng.u8(..3) == 0).then(|| rng.i64(1000..3000)),
            apps,
            groups: groups.into(),
            lowers_limits: seed % 4 >= 2,
            has_new_kubelets: seed % 2 == 1,
            ..Model::default()
        };
        let ((watch, referee), daemon) =
            (Default::default(), Daemon::new(!seed.is_multiple_of(3), model.lowers_limits));
        Self {
            rng,
            now: 0,
            model,
            watch,
            daemon,
            referee,
            story: Vec::new(),
            tally: BTreeMap::new(),
            last_happening: 0,
        }
    }

    fn run(mut self) -> Self {
        while self.now < END && self.referee.faults.is_empty() {
            let step = if self.now - self.last_happening < 7 { 1 } else { 30 };
            self.now += step;
            if self.now < PEACE_BEGINS && self.rng.i64(..).rem_euclid(2 * HOUR) < step {
                self.upset();
            }
            self.run_machines();
            self.run_kubelets();
            self.run_controllers();
            self.run_scheduler();
            self.check_promises();
            self.run_daemon();
        }
        if self.referee.faults.is_empty() {
            self.check_sizes();
        }
        self
    }

    fn upset(&mut self) {
        let (rng, now) = (&mut self.rng, self.now);
        let (at, group) = (rng.usize(..self.model.apps.len()), rng.usize(..self.model.groups.len()));
        let app = &mut self.model.apps[at];
        let (kind, detail) = match rng.u8(..10) {
            0..4 => {
                app.load = Size::of_load(rng);
                ("load", format!("{} now uses {:?}", app.name, app.load))
            }
            4 => {
                app.revision += 1;
                self.referee.excuse_promises();
                ("rollout", app.name.clone())
            }
            5 => {
                app.replicas = rng.usize(1..=6);
                self.referee.excuse_promises();
                ("scaling", format!("{} to {}", app.name, app.replicas))
            }
            6 => {
                let machines = &mut self.model.groups[group].machines;
                let Some(lost) = rng.choice(0..machines.len()).map(|at| machines.remove(at)) else { return };
                self.model.groups[group].target -= 1;
                self.model.pods.retain(|pod| pod.node.as_ref() != Some(&lost.name));
                self.referee.excuse_promises();
                ("node loss", lost.name)
            }
            7 => {
                self.model.groups[group].out_of_stock_until = now + rng.i64(10..5 * HOUR);
                ("provider outage", self.model.groups[group].id.into())
            }
            _ => {
                self.daemon.restart();
                ("restart", String::new())
            }
        };
        if kind != "restart" {
            self.referee.last_news = now;
        }
        self.tell(kind, detail);
    }

    fn tell(&mut self, kind: &'static str, detail: impl AsRef<str>) {
        self.story.push(format!("{:>2}:{:02} {kind}: {}", self.now / HOUR, self.now % HOUR, detail.as_ref()));
        *self.tally.entry(kind).or_default() += 1;
        self.last_happening = self.now;
    }
}
