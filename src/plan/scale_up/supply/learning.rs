//! Brings a group's template up to date with the group's nodes.

use jiff::Timestamp;

use super::{
    back_off, corrections, devices,
    members::{GroupMembers, InstanceClassifier},
    template,
};
use crate::{
    cluster::Cluster,
    config::NodeSettings,
    model::NodeGroup,
    plan::scale_up::Notice,
    state::{BackoffReason, Correction, GroupRecord, NodeTemplate},
};

pub struct Learnt<'a> {
    pub members: GroupMembers<'a>,
    /// The template with the record's correction applied.
    pub template: Option<NodeTemplate>,
    pub notice: Option<Notice>,
}

/// Updates the record's `learnt` and `correction`.
pub fn learn<'a>(
    cluster: &'a Cluster,
    settings: &NodeSettings,
    group: &NodeGroup,
    record: &mut GroupRecord,
    now: Timestamp,
) -> Learnt<'a> {
    // While a look-up fails, the group is taken to have the shape that it last had.
    let last_shape =
        record.learnt.as_ref().filter(|_| group.declared.is_incomplete).map(|learnt| learnt.shape.clone());
    let has_the_same_shape = |learnt: &&mut NodeTemplate| {
        last_shape.is_some() || group.version_1_shape.as_ref() == Some(&learnt.shape)
    };
    if let Some(learnt) = record.learnt.as_mut().filter(has_the_same_shape) {
        learnt.shape = group.shape.clone();
    }
    let earlier = record.learnt.clone();
    if record.learnt.take_if(|learnt| learnt.shape != group.shape).is_some() {
        (record.correction, record.own_order) = (None, None);
    }
    // The template may have been learnt from a node whose driver never ran.
    if let Some(learnt) =
        record.learnt.as_mut().filter(|it| it.devices.is_empty() && group.present().next().is_none())
    {
        learnt.devices = devices::declared(settings, group).into();
    }
    let expected = record.learnt.clone().or_else(|| template::declared(cluster, settings, group));
    let classify = |record: &GroupRecord| {
        let expected = corrected(expected.clone(), record);
        InstanceClassifier { cluster, settings, group, record, expected: expected.as_ref(), now }.members()
    };

    if let Some((correction, expected)) = record.correction.as_mut().zip(expected.as_ref()) {
        corrections::forget_old_zone(correction, &expected.zones, settings, now);
    }
    let mut members = classify(record);
    let newest = members.newest_started(settings);
    record.correction =
        record.correction.take().and_then(|it| corrections::without_contradictions(it, newest));
    let found = corrected(expected.clone(), record)
        .and_then(|promised| corrections::find(cluster, settings, record, &members, &promised, now));
    let notice = found.map(|correction| note_correction(record, group, settings, correction, now));
    if notice.is_some() {
        members = classify(record);
    }

    let learnt =
        template::learnt(cluster, settings, group, &members, expected.as_ref(), earlier.as_ref(), now);
    record.learnt = learnt.or(record.learnt.take());
    if let Some((learnt, shape)) = record.learnt.as_mut().zip(last_shape) {
        learnt.shape = shape;
    }
    Learnt { members, template: corrected(record.learnt.clone().or(expected), record), notice }
}

fn note_correction(
    record: &mut GroupRecord,
    group: &NodeGroup,
    settings: &NodeSettings,
    mut correction: Correction,
    now: Timestamp,
) -> Notice {
    let notice = match correction.is_confirmed {
        true => Notice::TemplateCorrected(group.id.clone(), correction.clone().into()),
        false => {
            let cause = format!("{correction}, unlike the group's earlier nodes");
            Notice::BackedOff(
                group.id.clone(),
                back_off(record, settings, BackoffReason::NodeDiffers, cause, now),
            )
        }
    };
    record.correction.take().into_iter().for_each(|earlier| correction.include(earlier));
    record.correction = Some(correction);
    notice
}

fn corrected(template: Option<NodeTemplate>, record: &GroupRecord) -> Option<NodeTemplate> {
    let mut template = template?;
    record.correction.iter().filter(|it| it.is_confirmed).for_each(|it| it.apply_to(&mut template));
    Some(template)
}
