//! Reports the scale-up plan's answer for each pending pod as an event on that pod. A changed answer is reported at
//! once, and an unchanged answer only every `REPEAT_AFTER`.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use foldhash::HashMap;
use tokio::time::Instant;

use crate::{
    actors::{CountsByReason, LeaderContext, events::REPEAT_AFTER},
    model::{Name, Pod},
    plan::{
        GroupResizeOutcome,
        scale_up::{Answer, ScaleUp},
    },
};

pub struct Answers {
    /// By the UID of each pending pod.
    last_reports: HashMap<Name, LastReport>,
    counts_by_reason: CountsByReason,
}

struct LastReport {
    label: &'static str,
    /// When the pod's answer first had this label.
    since: Instant,
    /// The last event that was queued for the pod.
    last_event: Option<SentEvent>,
}

struct SentEvent {
    reason: &'static str,
    /// The answer without the figures that vary while its cause stays the same.
    dedup_key: Arc<str>,
    at: Instant,
}

impl Default for Answers {
    fn default() -> Self {
        Self {
            last_reports: HashMap::default(),
            counts_by_reason: CountsByReason::new("plimsoll_pending_pods"),
        }
    }
}

impl Answers {
    pub fn report(
        &mut self,
        context: &LeaderContext,
        answers: &[(Arc<Pod>, Arc<Answer>)],
        outcomes: &BTreeMap<Name, GroupResizeOutcome>,
    ) {
        self.counts_by_reason.publish(&context.gauges, answers.iter().map(|(_, answer)| answer.label()));
        let (mut earlier, now) = (std::mem::take(&mut self.last_reports), Instant::now());
        let mut texts = HashMap::<_, [Arc<str>; 2]>::default();
        for (pod, answer) in answers {
            let label = answer.label();
            let mut last_report =
                earlier.remove(&pod.uid).unwrap_or(LastReport { label, since: now, last_event: None });
            if last_report.label != label {
                (last_report.label, last_report.since) = (label, now);
            }
            let [answer_text, dedup_key] = texts
                .entry(Arc::as_ptr(answer))
                .or_insert_with(|| [answer.to_string(), answer.dedup_key()].map(Into::into));
            if let Some((reason, message)) = event(pod, answer, answer_text, &last_report, outcomes)
                && last_report.last_event.as_ref().is_none_or(|sent| {
                    sent.reason != reason || sent.dedup_key != *dedup_key || now - sent.at >= REPEAT_AFTER
                })
                && context.events.normal_always(&**pod, reason, &message)
            {
                last_report.last_event = Some(SentEvent { reason, dedup_key: dedup_key.clone(), at: now });
            }
            self.last_reports.insert(pod.uid.clone(), last_report);
        }
    }
}

/// The reason and message of the pod's event, or `None` if there is nothing to report yet.
fn event(
    pod: &Pod,
    answer: &Answer,
    answer_text: &Arc<str>,
    last_report: &LastReport,
    outcomes: &BTreeMap<Name, GroupResizeOutcome>,
) -> Option<(&'static str, Arc<str>)> {
    let has_lasted = |delay| last_report.since.elapsed() >= delay;
    let was_promised_a_node = last_report.last_event.as_ref().is_some_and(|sent| sent.reason == TRIGGERED);
    let (reason, message) = match answer {
        Answer::Triggers(ScaleUp { group, .. }) => {
            return matches!(outcomes.get(group)?, GroupResizeOutcome::Done)
                .then(|| (TRIGGERED, answer_text.clone()));
        }
        Answer::Refused(_) => return Some((REFUSED, answer_text.clone())),
        // The scheduler takes a moment to notice free room. If the pod stays unschedulable, the scheduler applies a
        // rule that plimsoll does not know.
        Answer::Fits(node) => {
            let scheduler_message = pod.unschedulable.as_deref().filter(|_| has_lasted(SCHEDULER_DELAY))?;
            let cause = format!(
                "it passes the default scheduler's filters on the existing node {node}, so a new node would not help"
            );
            (
                REFUSED,
                format!(
                    "pod didn't trigger scale-up: {cause}. Check the scheduler's profile and extenders. The scheduler says: {scheduler_message}"
                ),
            )
        }
        _ if was_promised_a_node && !has_lasted(NODE_START_DELAY) => return None,
        Answer::AwaitsNode { .. }
        | Answer::FitsAfterOthers(_)
        | Answer::AwaitsPredecessor { .. }
        | Answer::Nominated(_) => {
            return Some(("WaitingForNode", answer_text.clone()));
        }
    };
    Some((reason, message.into()))
}

const TRIGGERED: &str = "TriggeredScaleUp";
const REFUSED: &str = "NotTriggerScaleUp";
/// How long a pod that fits may stay unschedulable before that is reported. The scheduler's longest back-off is 10 s.
const SCHEDULER_DELAY: Duration = Duration::from_secs(15);
/// How long a pod that triggered a scale-up waits before it also gets a WaitingForNode event.
const NODE_START_DELAY: Duration = Duration::from_mins(3);
