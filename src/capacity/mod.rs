//! The one projection of the cluster, which answers every "where would this pod go?".
//!
//! A [`Projection`] has the nodes and their pods. [`Arrivals`] are the pods that will need a node but have
//! none yet. Scale-up and the review of nodes ask whether pods can fit, and so place them in the projection.
//! An eviction needs more, because the scheduler may place the arrivals in any order: [`Reservations`] finds
//! a replacement a node that no order can take from it.

mod arrivals;
mod daemon_sets;
mod projection;
mod reservation;
mod reservations;
#[cfg(test)]
mod tests;

pub use self::{
    arrivals::{Arrival, ArrivalKind, Arrivals},
    daemon_sets::daemon_pods,
    projection::{Move, Projection},
    reservations::{NotReserved, Reservations},
};
