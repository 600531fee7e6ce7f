//! What the updater carries from one pass to the next.

use std::{collections::BTreeMap, sync::Arc};

use jiff::{SignedDuration, Timestamp};

use super::{Action, Hold, Motive, Standing, Verdict, lessons};
use crate::{
    api::Vpa,
    cluster::{Cluster, Kind, Originals, Record},
    config::Settings,
    gate::{
        Blocked,
        budget::{self, Budget},
    },
    model::{Key, Name, Pod, PodSpec, Resize, ResizeState},
    sizing::Change,
    state::{Demand, Mishap, Trial, UnderWay, UpdateRecord, Updates},
};

pub struct UpdaterState {
    /// Read from the cluster once. After that this is the original, and the ConfigMap its copy.
    pub updates: Updates,
    /// Its own writes, until the cache shows them.
    writes: BTreeMap<Key, Write>,
    /// The pods whose eviction for a drain has just failed: when, and with what words.
    immovable: BTreeMap<Key, (Timestamp, String)>,
    /// By namespace, when a pod last gave growth back.
    pub(super) gave_back: BTreeMap<Name, Timestamp>,
}

struct Write {
    at: Timestamp,
    before: Arc<Pod>,
    /// The spec after a resize, or `None` after an eviction.
    spec: Option<Arc<PodSpec>>,
    /// The record of written values, if the resize came with a new one.
    originals: Option<Arc<Originals>>,
}

impl UpdaterState {
    pub fn recall(cluster: &Cluster) -> Self {
        Self {
            updates: cluster.updates().clone(),
            writes: BTreeMap::new(),
            immovable: BTreeMap::new(),
            gave_back: BTreeMap::new(),
        }
    }

    /// Learns from what has happened, and returns the cluster as it will be once the cache has caught up.
    pub fn review(&mut self, cluster: &Cluster, settings: &Settings, now: Timestamp) -> Cluster {
        let published = cluster.updates();
        let mut cluster = cluster.with_updates(self.updates.clone());
        self.writes.retain(|key, Write { at, before, spec, originals }| {
            let is_unseen = |pod: &&Arc<Pod>| {
                pod.uid == before.uid && pod.is_live() && (spec.is_none() || pod.spec == before.spec)
            };
            let unseen = cluster.pod(key).filter(is_unseen).filter(|_| now.duration_since(*at) < LONGEST_LAG);
            let Some(mut pod) = unseen.map(|pod| Pod::clone(pod)) else { return false };
            if let Some(originals) = originals {
                pod.annotations = pod.annotations.with(Originals::ANNOTATION, originals.to_json());
            }
            match spec {
                None => pod.deleted = Some(now),
                Some(spec) => {
                    let mut demand = pod.demand();
                    demand.add(&spec.demand().beyond(&demand));
                    let (state, applied) = (ResizeState::Asked, pod.applied().clone());
                    pod.resize =
                        Some(Box::new(Resize { state, since: Some(*at), message: "".into(), applied }));
                    (pod.spec, pod.resizing_demand) = (spec.clone(), Some(Box::new(demand)));
                }
            }
            cluster.apply(Kind::Pod, Record::Pod(pod));
            true
        });
        lessons::learn(&mut self.updates, published, &cluster, settings, now);
        self.immovable.retain(|_, (at, _)| now.duration_since(*at) < EVICTION_RETRY);
        self.gave_back.retain(|_, at| now.duration_since(*at) < LONGEST_CONTROLLER_BACKOFF);
        self.updates.moving.retain_mut(|(owner, UnderWay { at, pods })| {
            *pods = Budget::new(&cluster, settings, owner, now).down().min(*pods);
            *pods > 0 && now.duration_since(*at) < lessons::LONGEST_WAIT
        });
        self.updates.drains.retain(|node, _| cluster.state().removals.under_way.contains_key(node));
        // Admission goes by what is published, so until it hears that a refusal has lapsed, a
        // replacement would come back as written.
        let mut updates = self.updates.clone();
        for (vpa, record) in &mut updates.vpas {
            let standing = published.pause(vpa, Mishap::PodsRefused);
            record.pauses.extend(standing.map(|pause| (Mishap::PodsRefused, pause.clone())));
        }
        cluster.with_updates(updates)
    }

    /// A demand lasts while its pod waits for a node, or only for its turn, so that it is served once.
    pub fn note_demands(&mut self, verdicts: &[Verdict], now: Timestamp) {
        let mut standing = BTreeMap::new();
        for Verdict { pod, vpa, decision, .. } in verdicts {
            let Err(hold) = decision else { continue };
            let earlier = self.updates.vpas.get(&vpa.key).and_then(|record| record.demand.as_ref());
            let is_its_pod = earlier.is_some_and(|demand| demand.pod == pod.key.name);
            let demand = Demand { pod: pod.key.name.clone(), since: earlier.map_or(now, |it| it.since) };
            let keeps_it = hold.is_demand()
                || (hold.standing() == Standing::Waiting && *hold != Hold::Gate(Blocked::Rollout));
            if is_its_pod && keeps_it {
                standing.insert(&vpa.key, (vpa, demand));
            } else if hold.is_demand() {
                standing.entry(&vpa.key).or_insert((vpa, demand));
            }
        }
        self.updates.vpas.values_mut().for_each(|record| record.demand = None);
        standing
            .into_values()
            .for_each(|(vpa, demand)| record_of(&mut self.updates, vpa).demand = Some(demand));
    }

    /// Also for a call that got no answer, which may have landed. `cluster` is the one that was planned on.
    pub fn note_done(
        &mut self,
        cluster: &Cluster,
        vpa: &Vpa,
        pod: &Arc<Pod>,
        action: &Action,
        now: Timestamp,
    ) {
        let spec = action.patch().map(|patch| patch.spec.clone());
        if spec.as_ref() == Some(&pod.spec) {
            return;
        }
        let originals = action.patch().and_then(|patch| patch.originals.clone());
        self.writes.insert(pod.key.clone(), Write { at: now, before: pod.clone(), spec, originals });
        if matches!(action.motive, Motive::GivesBack { .. }) {
            self.gave_back.insert(pod.key.namespace.clone(), now);
        }
        let record = record_of(&mut self.updates, vpa);
        if action.request(vpa, pod).adds_a_disruption() {
            record.under_way = Some(UnderWay { at: now, pods: record.under_way.map_or(0, |it| it.pods) + 1 });
        }
        let Some(lead) = action.lead.as_ref().filter(|_| action.patch().is_none()) else {
            record.pauses.remove(&Mishap::ResizeRefused);
            return;
        };
        record.pauses.remove(&Mishap::EvictionRefused);
        if record.demand.take().is_some() {
            record.pauses.remove(&Mishap::RoomTaken);
        }
        let Change { container, resource, field, from: value, .. } = lead.clone();
        let pods = cluster.pods_under(vpa).count().max(record.trial.as_ref().map_or(0, |trial| trial.pods));
        let mut trial = Trial { at: now, container, resource, field, value, pods, alike: 0 };
        let stays = |pod: &&Arc<Pod>| self.writes.get(&pod.key).is_none_or(|write| write.spec.is_some());
        trial.alike =
            cluster.pods_under(vpa).filter(stays).filter(|pod| lessons::is_alike(&trial, pod)).count();
        record.trial = Some(trial);
    }

    /// An eviction for a drain. Also for one that got no answer.
    pub fn note_moved(&mut self, cluster: &Cluster, pod: &Arc<Pod>, now: Timestamp) {
        self.writes
            .insert(pod.key.clone(), Write { at: now, before: pod.clone(), spec: None, originals: None });
        if let Some(owner) = budget::holder(cluster, pod).filter(|_| pod.ready) {
            let earlier: u32 =
                self.updates.moving.extract_if(.., |(it, _)| it == owner).map(|(_, it)| it.pods).sum();
            self.updates.moving.push((owner.clone(), UnderWay { at: now, pods: earlier.saturating_add(1) }));
        }
    }

    pub fn note_immovable(&mut self, pod: &Pod, words: String, now: Timestamp) {
        self.immovable.insert(pod.key.clone(), (now, words));
    }

    pub fn refusal_to_move(&self, pod: &Pod) -> Option<&str> {
        self.immovable.get(&pod.key).map(|(_, words)| &**words)
    }

    /// Whether a call like this has just been refused for another pod of the VPA.
    pub fn is_refused(&self, vpa: &Vpa, action: &Action) -> bool {
        self.updates.pause(&vpa.key, refusal_of(action)).is_some()
    }

    pub fn note_refusal(
        &mut self,
        verdict: &Verdict,
        action: &Action,
        (code, words): (u16, &str),
        now: Timestamp,
    ) {
        let (record, mishap) = (record_of(&mut self.updates, &verdict.vpa), refusal_of(action));
        lessons::pause(record, mishap, words.into(), now);
        let is_passing = action.patch().is_some() && matches!(code, 401 | 408 | 429);
        record
            .pauses
            .entry(mishap)
            .and_modify(|it| it.pod = (!is_passing).then(|| verdict.pod.key.name.clone()));
    }
}

fn refusal_of(action: &Action) -> Mishap {
    if action.patch().is_some() { Mishap::ResizeRefused } else { Mishap::EvictionRefused }
}

pub fn record_of<'a>(updates: &'a mut Updates, vpa: &Vpa) -> &'a mut UpdateRecord {
    let blank =
        || UpdateRecord { uid: vpa.uid.clone(), spec_hash: Some(vpa.spec_hash), ..UpdateRecord::default() };
    updates.vpas.entry(vpa.key.clone()).or_insert_with(blank)
}

/// A write that the cache has not shown by then did not land.
const LONGEST_LAG: SignedDuration = SignedDuration::from_mins(1);
const EVICTION_RETRY: SignedDuration = SignedDuration::from_secs(10);
const LONGEST_CONTROLLER_BACKOFF: SignedDuration = SignedDuration::from_mins(17);
