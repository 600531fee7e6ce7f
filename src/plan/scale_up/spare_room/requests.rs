//! Takes each ProvisioningRequest from its first attempt to the end of its booking.
//!
//! An attempt packs all of the request's pods or none. It is made again in every pass until the nodes are Ready, so a
//! machine that fails is replaced from another group if that is possible. If it is not, the attempt is given up.

use std::{collections::BTreeMap, sync::Arc};

use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use super::{Room, RoomOutcome, RoomVerdict, StatusWrite, Wanted};
use crate::{
    api::Condition,
    capacity::{Placeholders, booked_until, placeholders_of_request},
    cluster::Kind,
    model::{ProvisioningRequest, exponential_backoff},
    plan::scale_up::{Plan, expanders::Expanders, pack::Packer},
    sizing::Sizer,
    state::{Provisioning, ProvisioningAttempt, TakeBack},
};

pub struct OpenRequest<'a> {
    request: &'a ProvisioningRequest,
    sets: Vec<Placeholders>,
    record: Provisioning,
}

impl<'a> Wanted<'a> {
    /// The requests to pack: the booked ones, those with an attempt under way, and then the oldest of the others.
    pub(super) fn open_requests(&self, sizer: &Sizer, plan: &mut Plan) -> Vec<OpenRequest<'a>> {
        let records = &self.cluster.state().provisionings;
        for (key, record) in records {
            let request = self.cluster.provisioning_request(key).filter(|request| request.uid == record.uid);
            // While the watch fails, a request that is not in the cache may still exist.
            if request.is_none() && self.cluster.watch_failure(Kind::ProvisioningRequest).is_some() {
                plan.provisionings.insert(key.clone(), record.clone());
            } else if request
                .is_none_or(|request| request.ending().is_some() && booked_until(request).is_none())
            {
                self.take_back(record.attempt.as_ref(), plan);
            }
        }
        let with_record = |request: &'a Arc<ProvisioningRequest>| {
            let record = records.get(&request.key).filter(|record| record.uid == request.uid).cloned();
            (
                &**request,
                record
                    .unwrap_or_else(|| Provisioning { uid: request.uid.clone(), ..Provisioning::default() }),
            )
        };
        let mut requests = Vec::from_iter(self.cluster.provisioning_requests().map(with_record));
        requests.sort_by_key(|(request, record)| {
            (booked_until(request).is_none(), record.attempt.is_none(), request.created)
        });
        let (mut open, mut new_attempts) = (Vec::new(), 0);
        for (request, mut record) in requests {
            let is_new = booked_until(request).is_none() && record.attempt.is_none();
            match self.pods_to_place(request, &record, sizer, is_new && new_attempts >= MAX_NEW_ATTEMPTS) {
                Ok(sets) => {
                    new_attempts += usize::from(is_new);
                    open.push(OpenRequest { request, sets, record });
                }
                Err(outcome) => {
                    if let RoomOutcome::Expired | RoomOutcome::BadTemplate { is_final: true, .. } = outcome {
                        self.take_back(record.attempt.take().as_ref(), plan);
                    }
                    self.decide(request, record, outcome, plan)
                }
            }
        }
        open
    }

    fn pods_to_place(
        &self,
        request: &ProvisioningRequest,
        record: &Provisioning,
        sizer: &Sizer,
        must_wait: bool,
    ) -> Result<Vec<Placeholders>, RoomOutcome> {
        let age = request.created.map_or(SignedDuration::ZERO, |created| self.now.duration_since(created));
        let earlier_failure = || {
            let condition = request.conditions.iter().find(|it| it.kind == ProvisioningRequest::PROVISIONED);
            condition.map(|it| it.message.clone())
        };
        match (request.ending(), booked_until(request)) {
            _ if !request.is_of_a_known_class() => {
                return Err(RoomOutcome::OtherClass(request.class.clone()));
            }
            (Some(condition), _) => return Err(RoomOutcome::Ended(condition.clone().into())),
            (None, Some(until)) if until <= self.now => return Err(RoomOutcome::BookingExpired),
            (None, Some(_)) => {}
            (None, None) if age > MAX_AGE => return Err(RoomOutcome::Expired),
            (None, None) if must_wait || record.retry_at > Some(self.now) => {
                return Err(RoomOutcome::AwaitsAttempt {
                    at: record.retry_at.filter(|at| *at > self.now),
                    earlier: earlier_failure(),
                });
            }
            (None, None) => {}
        }
        let sets = placeholders_of_request(self.cluster, sizer, request).map_err(|problem| {
            let is_final =
                self.cluster.watch_failure(Kind::PodTemplate).is_none() && age > TIME_FOR_TEMPLATES;
            match booked_until(request) {
                Some(_) if is_final => RoomOutcome::BookingLost(problem),
                _ => RoomOutcome::BadTemplate { problem, is_final },
            }
        })?;
        match booked_until(request).is_some() && sets.iter().all(|set| set.count == 0) {
            true => Err(RoomOutcome::BookingUsed),
            false => Ok(sets),
        }
    }

    pub(super) fn place_request(
        &self,
        OpenRequest { request, sets, record }: &'a OpenRequest,
        packer: &mut Packer<'a, '_>,
        expanders: &Expanders,
        has_all_groups: bool,
        plan: &mut Plan,
    ) {
        let (sets, mut record, before) = (Vec::from_iter(sets), record.clone(), packer.orders());
        let find_room = |packer: &mut Packer<'a, '_>| {
            Room::sum(self.find_room(&sets, request.adds_nodes(), packer, expanders, &plan.unusable))
        };
        if let Some(until) = booked_until(request) {
            // Other pods may have taken some of the room, and the request's own pods trigger no scale-up.
            let room = find_room(packer);
            return self.decide(request, record, RoomOutcome::Booked { until, room }, plan);
        }
        let attempt = packer.attempt(|packer| match find_room(packer) {
            room if room.missing == 0 && (request.adds_nodes() || room.coming == 0) => Ok(room),
            room => Err(room),
        });
        let outcome = match attempt {
            Ok(room) => {
                let attempt = record
                    .attempt
                    .get_or_insert(ProvisioningAttempt { began: self.now, ordered: BTreeMap::new() });
                for (group, count) in packer.orders() {
                    let more = count - before.get(&group).unwrap_or(&0);
                    attempt.ordered.extend((more > 0).then(|| {
                        (group.clone(), more.saturating_add(*attempt.ordered.get(&group).unwrap_or(&0)))
                    }));
                }
                if room.coming == 0 {
                    RoomOutcome::Provisioned { adds_nodes: request.adds_nodes(), room }
                } else {
                    RoomOutcome::AwaitsNodes(room)
                }
            }
            Err(_) if !has_all_groups && request.adds_nodes() => RoomOutcome::GroupsUnknown,
            Err(room) => {
                self.take_back(record.attempt.take().as_ref(), plan);
                record.retry_at = self
                    .now
                    .checked_add(exponential_backoff(FIRST_RETRY, record.failures, LONGEST_RETRY))
                    .ok();
                record.failures = record.failures.saturating_add(1);
                let is_final = !request.retries && !request.adds_nodes();
                record.retry_at.take_if(|_| is_final);
                RoomOutcome::NotFound { room, adds_nodes: request.adds_nodes(), is_final }
            }
        };
        self.decide(request, record, outcome, plan);
    }

    fn take_back(&self, attempt: Option<&ProvisioningAttempt>, plan: &mut Plan) {
        let Some(ProvisioningAttempt { began, ordered }) = attempt else { return };
        let time_to_come =
            self.settings.max_provision_time.0.saturating_add(self.settings.max_startup_time.0);
        let until = self.now.checked_add(time_to_come).unwrap_or(Timestamp::MAX);
        for (group, count) in ordered {
            let Some(record) = plan.records.get_mut(group) else { continue };
            let earlier = record.take_back.unwrap_or(TakeBack { since: *began, until, nodes: 0 });
            record.take_back = Some(TakeBack {
                since: earlier.since.min(*began),
                until,
                nodes: earlier.nodes.saturating_add(*count),
            });
        }
    }

    fn decide(
        &self,
        request: &ProvisioningRequest,
        record: Provisioning,
        outcome: RoomOutcome,
        plan: &mut Plan,
    ) {
        let is_open = booked_until(request).is_none() && request.ending().is_none();
        if is_open && (record.attempt.is_some() || record.retry_at.is_some()) {
            plan.provisionings.insert(request.key.clone(), record);
        }
        let mut conditions = request.conditions.clone();
        let accepted = ("Accepted", true, ("Accepted", "plimsoll has accepted the request".to_owned()));
        let latest =
            outcome.condition().map(|(kind, holds)| (kind, holds, (outcome.label(), outcome.to_string())));
        // `Provisioned` stays true, whatever has become of the request's templates since.
        let latest = latest.filter(|(kind, ..)| is_open || *kind == ProvisioningRequest::BOOKING_EXPIRED);
        for (kind, holds, why) in latest.into_iter().flat_map(|latest| [accepted.clone(), latest]) {
            let condition = Condition::new(kind, holds, why, &request.conditions, self.now);
            match conditions.iter_mut().find(|earlier| earlier.kind == kind) {
                Some(earlier) => *earlier = condition,
                None => conditions.push(condition),
            }
        }
        let write = (conditions != request.conditions).then(|| {
            StatusWrite::new(
                Kind::ProvisioningRequest,
                &request.resource_version,
                &json!({"conditions": conditions}),
            )
        });
        plan.spare_room.push(RoomVerdict { object: request.id(), outcome, write });
    }
}

// These three are cluster-autoscaler's.
const FIRST_RETRY: SignedDuration = SignedDuration::from_mins(1);
const LONGEST_RETRY: SignedDuration = SignedDuration::from_mins(10);
const MAX_AGE: SignedDuration = SignedDuration::from_hours(7 * 24);

/// A request may be created, or seen, a moment before its templates.
const TIME_FOR_TEMPLATES: SignedDuration = SignedDuration::from_mins(1);
/// Bounds the time that a pass takes.
const MAX_NEW_ATTEMPTS: usize = 20;
