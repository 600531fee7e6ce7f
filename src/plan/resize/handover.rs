//! Hands what is known of a workload's shrinks on when a generated VPA replaces another VPA, or is replaced.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};

use crate::{
    api::Vpa,
    cluster::Cluster,
    config::Settings,
    generate,
    model::Key,
    state::{UpdateRecord, Updates},
};

/// Returns the deleted VPAs whose record is kept, because the next VPA is yet to come.
pub fn hand_on_shrinks<'a>(
    updates: &mut Updates,
    cluster: &'a Cluster,
    settings: &Settings,
    now: Timestamp,
) -> BTreeSet<&'a Key> {
    let mut kept = BTreeSet::new();
    for (target, deleted) in cluster.deleted_vpas() {
        let is_orphan =
            |record: &&mut UpdateRecord| cluster.vpa(deleted).is_none_or(|vpa| !record.is_about(vpa));
        let Some(record) = updates.vpas.get_mut(deleted).filter(is_orphan) else { continue };
        match cluster.vpas_above(target).next() {
            Some(next) if next.is_generated() || *deleted == Vpa::generated_key(target) => {
                let earlier = updates.vpas.remove(deleted).unwrap_or_default();
                inherit(updates.record_of(next), earlier);
            }
            None if cluster.vpa(deleted).is_none() => {
                let is_coming = generate::choice_for(cluster, settings, target).is_some();
                // A canary that nobody watches must not count against `maxCanaries` for ever.
                record.shrink.take_if(|it| {
                    !is_coming || (it.is_on_trial() && now.duration_since(it.progressed) > MAX_GAP)
                });
                record.put_back.take_if(|put_back| now >= put_back.until);
                record.under_way = None;
                kept.extend((is_coming || record.put_back.is_some()).then_some(deleted));
            }
            _ => {}
        }
    }
    kept
}

fn inherit(record: &mut UpdateRecord, earlier: UpdateRecord) {
    record.put_back = record.put_back.take().or(earlier.put_back);
    if record.shrink.is_none() {
        (record.shrink, record.earlier_shrink) = (earlier.shrink, earlier.earlier_shrink);
    }
    if record.proven_limits.is_empty() {
        record.proven_limits = earlier.proven_limits;
    }
}

const MAX_GAP: SignedDuration = SignedDuration::from_hours(1);
