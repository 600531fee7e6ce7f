//! The projection of the cluster that answers every "where would this pod go?".
//!
//! A [`Projection`] has the nodes and their pods. [`Arrivals`] are the pods that will need a node but have none
//! yet. Scale-up and scale-down ask only whether pods can fit, so they place those pods in the projection. An
//! eviction needs a stronger guarantee, because the scheduler may place the arrivals in any order. [`Reservations`]
//! checks that a node is left for the evicted pod's replacement in every such order.
//!
//! `prices` says what a node costs, `bill` what the cluster costs, and `packing` which nodes would cost less.

mod arrivals;
mod bill;
mod daemon_sets;
mod ephemeral_claims;
mod next_pod;
mod offer;
pub mod packing;
mod prices;
mod projection;
mod reservation;
mod reservations;
mod spare_room;
#[cfg(test)]
mod tests;

pub use self::{
    arrivals::{Arrival, ArrivalKind, Arrivals},
    bill::{Bill, WorkloadCost},
    daemon_sets::daemon_pods,
    ephemeral_claims::unsettled_claim,
    next_pod::{next_pod, replacement},
    offer::GroupOffer,
    prices::{NodePrice, estimate, invalid_prices},
    projection::{Move, Placing, Projection},
    reservations::{NotReserved, OldPod, Reservations},
    spare_room::{
        BufferProblem, BufferSize, Placeholders, SpareRoom, TemplateProblem, all_placeholders, booked_until,
        buffer_sizes, placeholders_of_request,
    },
};
