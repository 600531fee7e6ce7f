//! Turns answers into events on pods: a changed one at once, and an unchanged one not again.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use foldhash::HashMap;
use tokio::time::Instant;

use crate::{
    actors::{CountsByReason, LeaderContext, events::REPEAT_AFTER},
    model::{Name, Pod},
    plan::{
        ResizeOutcome,
        scale_up::{Answer, ScaleUp},
    },
};

pub struct Answers {
    /// By the UID of each pending pod.
    told: HashMap<Name, LastReport>,
    counts_by_reason: CountsByReason,
}

struct LastReport {
    label: &'static str,
    since: Instant,
    /// The last event, by its reason and gist.
    said: Option<(&'static str, Arc<str>, Instant)>,
}

impl Default for Answers {
    fn default() -> Self {
        Self { told: HashMap::default(), counts_by_reason: CountsByReason::new("plimsoll_pending_pods") }
    }
}

impl Answers {
    pub fn tell(
        &mut self,
        context: &LeaderContext,
        answers: &[(Arc<Pod>, Arc<Answer>)],
        outcomes: &BTreeMap<Name, ResizeOutcome>,
    ) {
        self.counts_by_reason.publish(&context.gauges, answers.iter().map(|(_, answer)| answer.label()));
        let (mut earlier, now) = (std::mem::take(&mut self.told), Instant::now());
        let mut wordings = HashMap::<_, [Arc<str>; 2]>::default();
        for (pod, answer) in answers {
            let label = answer.label();
            let mut told = earlier.remove(&pod.uid).unwrap_or(LastReport { label, since: now, said: None });
            if told.label != label {
                (told.label, told.since) = (label, now);
            }
            let [wording, gist] = wordings
                .entry(Arc::as_ptr(answer))
                .or_insert_with(|| [answer.to_string(), answer.gist()].map(Into::into));
            if let Some((reason, message)) = event(pod, (answer, wording), &told, outcomes)
                && told
                    .said
                    .as_ref()
                    .is_none_or(|(was, said, at)| (*was, said) != (reason, gist) || now - *at >= REPEAT_AFTER)
                && context.events.once(&**pod, reason, &message)
            {
                told.said = Some((reason, gist.clone(), now));
            }
            self.told.insert(pod.uid.clone(), told);
        }
    }
}

/// `None` while there is nothing to say, or it is too early to say it.
fn event(
    pod: &Pod,
    (answer, wording): (&Answer, &Arc<str>),
    told: &LastReport,
    outcomes: &BTreeMap<Name, ResizeOutcome>,
) -> Option<(&'static str, Arc<str>)> {
    let has_lasted = |patience| told.since.elapsed() >= patience;
    let was_promised_a_node = told.said.as_ref().is_some_and(|(reason, ..)| *reason == TRIGGERED);
    let (reason, message) = match answer {
        Answer::Triggers(ScaleUp { group, .. }) => {
            return matches!(outcomes.get(group)?, ResizeOutcome::Done).then(|| (TRIGGERED, wording.clone()));
        }
        Answer::Refused(_) => return Some((REFUSED, wording.clone())),
        // The scheduler takes a moment to notice room. If it never does, it has a rule that we lack.
        Answer::Fits(node) => {
            let words = pod.unschedulable.as_deref().filter(|_| has_lasted(SCHEDULER_PATIENCE))?;
            let cause = format!(
                "by the default scheduler's filters it fits the existing node {node}, so another would not help"
            );
            (
                REFUSED,
                format!(
                    "pod didn't trigger scale-up: {cause}. Check the scheduler's profile and extenders; it says: {words}"
                ),
            )
        }
        _ if was_promised_a_node && !has_lasted(NODE_PATIENCE) => return None,
        Answer::AwaitsNode { .. }
        | Answer::FitsAfterOthers(_)
        | Answer::AwaitsPredecessor { .. }
        | Answer::Nominated(_) => {
            return Some(("WaitingForNode", wording.clone()));
        }
    };
    Some((reason, message.into()))
}

const TRIGGERED: &str = "TriggeredScaleUp";
const REFUSED: &str = "NotTriggerScaleUp";
/// Its longest back-off is 10 s.
const SCHEDULER_PATIENCE: Duration = Duration::from_secs(15);
const NODE_PATIENCE: Duration = Duration::from_mins(3);
