//! The rules for replacing nodes by cheaper ones.

use std::collections::BTreeMap;

use super::{Referee, Rule};
use crate::run::{HOUR, SETTLED_BY, Simulation};

#[derive(Default)]
pub struct Consolidations {
    /// When the first node was ordered that no pod needed, and the bill before that order.
    purchase: Option<(i64, i64)>,
    /// By the app's index, how many of its pods have been drained since the last upset.
    moves: BTreeMap<usize, usize>,
}

impl Referee {
    /// Exempt: what a consolidation had planned on has changed, such as a price, a size, a replica count or a template.
    /// Judging starts anew.
    pub fn note_upset(&mut self) {
        self.consolidations = Consolidations::default();
    }
}

impl Simulation {
    /// Called just before a consolidation's order is placed.
    pub fn judge_consolidation_order(&mut self, group: &str) {
        self.require(Rule::NothingMovesUnderASteadyLoad, self.now < SETTLED_BY, || format!("{group} grows"));
        self.judge_buying_back(group);
        self.referee.consolidations.purchase.get_or_insert((self.now, self.model.bill()));
    }

    pub(super) fn judge_move(&mut self, app: usize) {
        let moves = self.referee.consolidations.moves.entry(app).or_default();
        *moves += 1;
        let (moves, replicas) = (*moves, self.model.apps[app].replicas);
        self.require(Rule::PodsAreNotMovedAgainAndAgain, moves <= MAX_MOVES * replicas, || {
            format!("the {replicas} pods of app{app} have moved {moves} times")
        });
    }

    pub fn judge_bill(&mut self) {
        let (bill, purchase) = (self.model.bill(), &mut self.referee.consolidations.purchase);
        purchase.take_if(|(_, before)| bill < *before);
        if let Some((at, before)) = purchase.take_if(|(at, _)| self.now - *at > TIME_TO_SAVE) {
            // Exempt: a purchase that was taken back whole, as after a stock-out. It may not be repeated for ever, since
            // nothing may be ordered under a steady load.
            *self.tally.entry("purchase taken back").or_default() += 1;
            self.require(Rule::PurchasesLowerTheBill, bill == before, || {
                format!("the bill was {before} in minute {at}, and is {bill}")
            });
        }
    }
}

/// A pod may be moved by a scale-down, by a consolidation, and by one more that improves on both.
const MAX_MOVES: usize = 3;
const TIME_TO_SAVE: i64 = 4 * HOUR;
