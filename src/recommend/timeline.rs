//! One container's recent usage and sizes over time, for the dashboard's charts. No decision reads it, and it is not saved.
//!
//! There is one for every container, so it is small. It has a fixed number of slots, which grow longer until they cover
//! a day. Each slot holds its highest sample in one byte.

use jiff::Timestamp;

use crate::model::{Container, Field, PerResource, Resource};

#[derive(Clone, Debug)]
pub struct Timeline {
    /// When the first slot begins, in Unix seconds.
    start: i64,
    slot_seconds: u32,
    usage: PerResource<Levels>,
    /// Oldest first.
    sizes: Box<[SizeSince]>,
    /// The seconds of the latest OOM kills.
    kills: Box<[i64]>,
}

/// A sample's level is its logarithm, in steps of about 2%.
#[derive(Clone, Debug)]
struct Levels {
    highest: i16,
    /// By slot, how far its level is below the highest, or `NO_SAMPLE`.
    below: [u8; SLOTS],
}

#[derive(Clone, Copy, Debug)]
struct SizeSince {
    second: i64,
    /// The request and the limit. 0 means none.
    amounts: PerResource<[f32; 2]>,
}

impl Timeline {
    pub fn starting(time: Timestamp, interval_seconds: i64) -> Self {
        let usage = PerResource::from_fn(|_| Levels { highest: 0, below: [NO_SAMPLE; SLOTS] });
        let slot_seconds = interval_seconds.clamp(1, LONGEST_SLOT.into()) as u32;
        Self { start: time.as_second(), slot_seconds, usage, sizes: Box::default(), kills: Box::default() }
    }

    pub fn observe(&mut self, time: Timestamp, usage: PerResource<Option<i64>>) {
        let slot_of =
            |this: &Self| (time.as_second() - this.start).max(0) as usize / this.slot_seconds as usize;
        while slot_of(self) >= SLOTS {
            // Either pairs of slots are merged, or the oldest slots are dropped.
            let (merged, dropped) =
                if self.slot_seconds < LONGEST_SLOT { (2, 0) } else { (1, slot_of(self) + 1 - SLOTS) };
            for Levels { below, .. } in [&mut self.usage.cpu, &mut self.usage.memory] {
                let earlier = *below;
                let mut highest =
                    earlier[dropped.min(SLOTS)..].chunks(merged).flat_map(|slots| slots.iter().min());
                below.fill_with(|| highest.next().copied().unwrap_or(NO_SAMPLE));
            }
            self.start += dropped as i64 * i64::from(self.slot_seconds);
            self.slot_seconds *= merged as u32;
        }
        let slot = slot_of(self);
        for resource in Resource::ALL {
            usage[resource].into_iter().for_each(|amount| self.usage[resource].add(slot, amount));
        }
    }

    pub fn note_size(&mut self, container: &Container, now: Timestamp) {
        let amounts = PerResource::from_fn(|it| {
            [Field::Request, Field::Limit].map(|field| container.amount(field, it).unwrap_or(0) as f32)
        });
        if self.sizes.last().is_none_or(|last| last.amounts != amounts) {
            let kept = &self.sizes[self.sizes.len().saturating_sub(MAX_SIZES - 1)..];
            self.sizes =
                kept.iter().copied().chain([SizeSince { second: now.as_second(), amounts }]).collect();
        }
    }

    /// A pod's status keeps showing a kill, which is noted once.
    pub fn note_kill(&mut self, at: Timestamp) {
        if !self.kills.contains(&at.as_second()) {
            let mut kills = [&self.kills[..], &[at.as_second()]].concat();
            kills.sort_unstable();
            self.kills = kills[kills.len().saturating_sub(MAX_KILLS)..].into();
        }
    }

    pub fn kills(&self) -> &[i64] {
        &self.kills
    }

    pub fn start(&self) -> i64 {
        self.start
    }

    /// Each slot that has a sample: its first and last second, and its highest amount.
    pub fn usage(&self, resource: Resource) -> impl Iterator<Item = ([i64; 2], f64)> {
        let (Levels { highest, below }, length) = (&self.usage[resource], i64::from(self.slot_seconds));
        (0..).zip(below).filter(|(_, below)| **below != NO_SAMPLE).map(move |(slot, below)| {
            let level = f64::from(*highest) - f64::from(*below);
            ([slot, slot + 1].map(|it| self.start + it * length), (level / LEVELS_PER_DOUBLING).exp2())
        })
    }

    /// From each second on, the request or the limit, if there was one.
    pub fn sizes(&self, resource: Resource, field: Field) -> impl Iterator<Item = (i64, Option<f64>)> {
        let amount =
            move |size: &SizeSince| f64::from(size.amounts[resource][usize::from(field == Field::Limit)]);
        self.sizes.iter().map(move |size| (size.second, Some(amount(size)).filter(|it| *it > 0.0)))
    }
}

impl Levels {
    fn add(&mut self, slot: usize, amount: i64) {
        let level = ((amount.max(1) as f64).log2() * LEVELS_PER_DOUBLING).round() as i16;
        let distance = |levels: i16| levels.min(i16::from(NO_SAMPLE - 1)) as u8;
        if level > self.highest {
            let known = self.below.iter_mut().filter(|below| **below != NO_SAMPLE);
            known.for_each(|below| *below = distance(i16::from(*below) + level - self.highest));
            self.highest = level;
        }
        self.below[slot] = self.below[slot].min(distance(self.highest - level));
    }
}

const SLOTS: usize = 48;
const LONGEST_SLOT: u32 = 1800;
const MAX_SIZES: usize = 48;
const MAX_KILLS: usize = 48;
const NO_SAMPLE: u8 = u8::MAX;
const LEVELS_PER_DOUBLING: f64 = 32.0;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_the_peaks_and_the_gaps_of_the_last_day() {
        let at = |minute: i64| Timestamp::from_second(60 * minute).unwrap();
        let mut timeline = Timeline::starting(at(0), 60);
        for minute in (0..3000).filter(|minute| !(2000..2200).contains(minute)) {
            let cpu = [(100, 9000), (2500, 800)]
                .into_iter()
                .find(|(when, _)| *when == minute)
                .map_or(100, |it| it.1);
            timeline.observe(at(minute), PerResource { cpu: Some(cpu), memory: None });
        }
        let in_minute = |minute: i64| {
            let mut slots = timeline.usage(Resource::Cpu);
            slots
                .find(|([from, to], _)| (*from..*to).contains(&(60 * minute)))
                .map(|(_, it)| (it / 10.0).round() as i64 * 10)
        };
        assert_eq!(
            [100, 1500, 2100, 2500, 2999].map(in_minute),
            [None, Some(100), None, Some(810), Some(100)]
        );
        assert_eq!(timeline.usage(Resource::Memory).count(), 0);
    }
}
