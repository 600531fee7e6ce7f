//! Simulates days of a cluster in about a second. The real recommender, sizing and planner run against a model cluster
//! that shares no code with them, and a referee checks the model against a list of rules.
//!
//! `PLIMSOLL_TEST_CASES` sets how many seeds run, and `PLIMSOLL_TEST_SEED` sets the first seed. If only one seed runs,
//! all its events are printed.

mod control_plane;
mod daemon;
mod defects;
mod model;
#[allow(dead_code, reason = "the cluster tests use the rest")]
#[path = "../testbed/objects.rs"]
mod objects;
mod referee;
mod run;
mod watch;

use std::collections::{BTreeMap, BTreeSet};

use strum::IntoEnumIterator;

use self::{defects::Defect, referee::Rule, run::Simulation};

/// About one run in seventeen hurts a canary.
const USUAL_CASES: u64 = 72;
/// These run too, since only they hurt a canary in a way that one of the rules needs.
const RARE_SEEDS: [u64; 2] = [39, 116];

#[test]
fn for_days_no_rule_is_broken_and_then_nothing_moves() {
    let setting =
        |name: &str, default| std::env::var(name).map_or(default, |value| value.parse().expect(name));
    let (first, cases) = (setting("PLIMSOLL_TEST_SEED", 0), setting("PLIMSOLL_TEST_CASES", USUAL_CASES));
    let run = |seed| {
        let Simulation { referee, story, tally, .. } = Simulation::new(seed, None).run(|_| true);
        if cases == 1 {
            println!("{}", story.join("\n"));
        }
        let fault = referee.faults.first().map(|(rule, fault)| format!("seed {seed}: {rule:?}: {fault}"));
        (fault, tally)
    };
    let rare = RARE_SEEDS.into_iter().filter(|_| cases >= USUAL_CASES);
    let seeds = &BTreeSet::from_iter((first..first + cases).chain(rare));
    let outcomes = std::thread::scope(|scope| {
        let half = |skip| {
            scope.spawn(move || seeds.iter().copied().skip(skip).step_by(2).map(run).collect::<Vec<_>>())
        };
        [half(0), half(1)].map(|thread| thread.join().unwrap())
    });
    let (mut total, mut faults) = (BTreeMap::<_, u64>::new(), Vec::new());
    for (fault, tally) in outcomes.into_iter().flatten() {
        tally.into_iter().for_each(|(kind, count)| *total.entry(kind).or_default() += count);
        faults.extend(fault);
    }
    println!("{cases} runs: {total:?}");
    let replay = "PLIMSOLL_TEST_SEED=N PLIMSOLL_TEST_CASES=1 cargo test --test simulation for_days";
    assert!(faults.is_empty(), "{} failed; replay one with {replay}\n{}", faults.len(), faults.join("\n"));
    if cases >= USUAL_CASES {
        assert_enough_was_tested(&total);
    }
}

fn assert_enough_was_tested(total: &BTreeMap<&str, u64>) {
    let expected = [
        "eviction",
        "resize",
        "rescue",
        "node first",
        "OOM kill",
        "stock-out",
        "restart",
        "move",
        "removal",
        "undoing",
        "canary",
        "put-back",
        "hurt canary",
        "surge",
        "end of a surge",
        "consolidation order",
        "finished consolidation",
        "abandoned consolidation",
    ];
    for kind in expected {
        assert!(total.contains_key(kind), "no {kind} happened");
    }
    let excused: u64 = total.iter().filter(|(kind, _)| kind.starts_with("excused: ")).map(|(_, n)| n).sum();
    let on_target = total.get("on target").copied().unwrap_or(0);
    assert!(on_target > 2 * excused, "{on_target} pods ended on target, and {excused} were excused");
}

#[test]
fn the_referee_catches_a_planner_that_breaks_any_one_rule() {
    for rule in Rule::iter() {
        let is_caught = |seed| {
            let run = Simulation::new(seed, Some(Defect::that_breaks(rule))).run(|broken| broken == rule);
            run.referee.faults.iter().any(|(broken, _)| *broken == rule)
        };
        assert!(
            RARE_SEEDS.into_iter().chain(0..USUAL_CASES).any(is_caught),
            "no run was caught breaking {rule:?}"
        );
    }
}

/// The `objects` module, which is shared with the testbed, imports this function from its parent.
fn text(value: &serde_json::Value) -> &str {
    value.as_str().unwrap_or_default()
}
