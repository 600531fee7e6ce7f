//! Chooses devices for all of a pod's claims together. Like the scheduler, it tries every choice until one works.

use std::collections::BTreeSet;

use foldhash::HashMap;

use super::Candidate;
use crate::model::{Attribute, DeviceClaim, DeviceConstraint, DeviceRequest, ExactRequest};

/// One request of one claim.
pub struct Request<'a> {
    /// An index into the pod's claims that need devices.
    pub claim: usize,
    pub spec: &'a DeviceClaim,
    pub request: &'a DeviceRequest,
    /// Each alternative, with the indexes of the devices that match it.
    pub alternatives: Vec<(&'a ExactRequest, Vec<usize>)>,
}

/// The rules that a search can leave out, to find out which of them is in the way.
#[derive(Clone, Copy)]
pub struct Rules {
    pub heeds_other_claims: bool,
    pub heeds_constraints: bool,
}

pub struct Choice<'a> {
    pub claim: usize,
    pub device: usize,
    request: &'a DeviceRequest,
    pub alternative: &'a ExactRequest,
}

pub struct TooManySteps;

struct Search<'a, 'b> {
    devices: &'b [Candidate<'b>],
    rules: Rules,
    /// By device, a number that is the same for devices which no request and no constraint can tell apart.
    classes: Vec<usize>,
    chosen: Vec<Choice<'a>>,
    steps_left: usize,
}

/// `None` if no choice works.
pub fn choose<'a>(
    requests: &[Request<'a>],
    devices: &[Candidate],
    rules: Rules,
) -> Result<Option<Vec<Choice<'a>>>, TooManySteps> {
    if requests.len() > MAX_REQUESTS {
        return Err(TooManySteps);
    }
    let classes = classes(requests, devices);
    let mut search = Search { devices, rules, classes, chosen: Vec::new(), steps_left: MAX_STEPS };
    // If the last requests cannot be met even alone, no choice for the earlier ones needs to be tried.
    for first in (0..requests.len()).rev() {
        search.chosen.clear();
        if !(search.has_enough_in_total(&requests[first..]) && search.meet_all(&requests[first..])?) {
            return Ok(None);
        }
    }
    Ok(Some(search.chosen))
}

fn classes(requests: &[Request], devices: &[Candidate]) -> Vec<usize> {
    let mut suited = vec![Vec::new(); devices.len()];
    for (number, (_, matching)) in requests.iter().flat_map(|request| &request.alternatives).enumerate() {
        matching.iter().for_each(|at| suited[*at].push(number));
    }
    let constraints = requests.iter().flat_map(|request| &request.spec.constraints);
    let names = BTreeSet::from_iter(constraints.map(DeviceConstraint::attribute));
    let mut known = HashMap::default();
    let class = |(Candidate { id, device, is_taken, .. }, suited): (&Candidate, _)| {
        let values = Vec::from_iter(names.iter().map(|name| device.attribute(&id.driver, name).cloned()));
        let next = known.len();
        *known.entry((suited, *is_taken, values)).or_insert(next)
    };
    devices.iter().zip(suited).map(class).collect()
}

impl<'a> Search<'a, '_> {
    /// Without this, a node that lacks one device would be given up only after every combination of the others.
    fn has_enough_in_total(&self, requests: &[Request]) -> bool {
        let (mut is_usable, mut needed) = (vec![false; self.devices.len()], 0_usize);
        for Request { alternatives, .. } in
            requests.iter().filter(|it| it.alternatives.iter().all(|(it, _)| !it.admin_access))
        {
            let counts = alternatives.iter().map(|(it, matching)| it.count().unwrap_or(matching.len()));
            needed = needed.saturating_add(counts.min().unwrap_or(0));
            alternatives
                .iter()
                .flat_map(|(_, matching)| matching)
                .for_each(|at| is_usable[*at] = self.is_free(*at));
        }
        needed <= is_usable.into_iter().filter(|it| *it).count()
    }

    fn is_free(&self, device: usize) -> bool {
        !(self.rules.heeds_other_claims && self.devices[device].is_taken)
    }

    fn meet_all(&mut self, requests: &[Request<'a>]) -> Result<bool, TooManySteps> {
        let Some((request, later)) = requests.split_first() else { return Ok(true) };
        for (alternative, matching) in &request.alternatives {
            let count = alternative.count().unwrap_or(matching.len());
            let in_claim = self.chosen.iter().filter(|choice| choice.claim == request.claim).count();
            let usable = Vec::from_iter(
                matching.iter().copied().filter(|at| alternative.admin_access || self.is_free(*at)),
            );
            if (1..=MAX_DEVICES_IN_A_CLAIM - in_claim).contains(&count)
                && self.pick(request, alternative, &usable, count, later)?
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Picks `count` of the `usable` devices in such a way that the `later` requests can be met too.
    fn pick(
        &mut self,
        request: &Request<'a>,
        alternative: &'a ExactRequest,
        usable: &[usize],
        count: usize,
        later: &[Request<'a>],
    ) -> Result<bool, TooManySteps> {
        if count == 0 {
            return self.meet_all(later);
        } else if self.chosen.len() >= MAX_DEVICES {
            return Err(TooManySteps);
        }
        let mut tried = Vec::new();
        for at in 0..(usable.len() + 1).saturating_sub(count) {
            // An unused device fails if another of its class has.
            let is_unused = self.chosen.iter().all(|choice| choice.device != usable[at]);
            let class = is_unused.then_some(self.classes[usable[at]]);
            if class.is_some_and(|class| tried.contains(&class)) {
                continue;
            }
            tried.extend(class);
            self.steps_left = self.steps_left.checked_sub(1).ok_or(TooManySteps)?;
            let choice =
                Choice { claim: request.claim, device: usable[at], request: request.request, alternative };
            if self.allows(request.spec, &choice) {
                self.chosen.push(choice);
                if self.pick(request, alternative, &usable[at + 1..], count - 1, later)? {
                    return Ok(true);
                }
                self.chosen.pop();
            }
        }
        Ok(false)
    }

    fn allows(&self, spec: &DeviceClaim, next: &Choice) -> bool {
        let has_it = |other: &Choice| {
            other.device == next.device && (other.claim == next.claim || !next.alternative.admin_access)
        };
        let value = |choice: &Choice, name: &str| -> Option<&Attribute> {
            let Candidate { id, device, .. } = &self.devices[choice.device];
            device.attribute(&id.driver, name)
        };
        let mut constraints = spec
            .constraints
            .iter()
            .filter(|it| self.rules.heeds_constraints && it.applies_to(next.request, next.alternative));
        !self.chosen.iter().any(has_it)
            && constraints.all(|constraint| {
                let must_match = constraint.match_attribute.is_some();
                let name = constraint.attribute();
                let mut others = self
                    .chosen
                    .iter()
                    .filter(|it| it.claim == next.claim && constraint.applies_to(it.request, it.alternative));
                value(next, name)
                    .is_some_and(|own| others.all(|other| (value(other, name) == Some(own)) == must_match))
            })
    }
}

/// The API server's limit.
const MAX_DEVICES_IN_A_CLAIM: usize = 32;

// These bound the time and the depth of a search.
const MAX_STEPS: usize = 20_000;
const MAX_REQUESTS: usize = 128;
const MAX_DEVICES: usize = 256;
