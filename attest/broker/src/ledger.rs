//! What a broker remembers of its callers, within a time and a size.

use crate::meter;
use std::collections::{HashMap, VecDeque};
use std::net::IpAddr;
use std::time::{Duration, Instant};

pub type Id = [u8; 32];

const SWEEP_PERIOD: Duration = Duration::from_secs(1);

/// One caller's entries with their ends and weights, oldest first. One that was taken keeps its place.
#[derive(Default)]
struct Share {
    queue: VecDeque<(Id, Instant, usize)>,
    used: usize,
}

impl Share {
    /// Forgets the oldest if it ends by `time`, or whatever its end. Returns its weight.
    fn forget<T>(&mut self, entries: &mut HashMap<Id, T>, time: Option<Instant>) -> Option<usize> {
        let (id, _, weight) = self.queue.pop_front_if(|(_, end, _)| time.is_none_or(|time| *end <= time))?;
        entries.remove(&id);
        self.used -= weight;
        Some(weight)
    }
}

/// When it is full, the caller that holds most loses its oldest, so that a flood shuts nobody else out.
pub struct Ledger<T> {
    lifetime: Duration,
    capacity: usize,
    used: usize,
    entries: HashMap<Id, (Instant, T)>,
    shares: HashMap<IpAddr, Share>,
    swept: Instant,
}

impl<T> Ledger<T> {
    pub fn new(lifetime: Duration, capacity: usize) -> Self {
        Self {
            lifetime,
            capacity,
            used: 0,
            entries: HashMap::new(),
            shares: HashMap::new(),
            swept: Instant::now(),
        }
    }

    pub fn insert(&mut self, caller: IpAddr, id: Id, value: T, weight: usize, now: Instant) {
        self.sweep(now);
        let end = now + self.lifetime;
        self.entries.insert(id, (end, value));
        let share = self.shares.entry(meter::caller(caller)).or_default();
        share.queue.push_back((id, end, weight));
        share.used += weight;
        self.used += weight;
        while self.used > self.capacity
            && let Some(largest) = self.shares.values_mut().max_by_key(|share| share.used)
            && let Some(weight) = largest.forget(&mut self.entries, None)
        {
            self.used -= weight;
        }
    }

    pub fn get(&self, id: &Id, now: Instant) -> Option<&T> {
        self.entries.get(id).filter(|(end, _)| now < *end).map(|(_, value)| value)
    }

    pub fn take(&mut self, id: &Id, now: Instant) -> Option<T> {
        self.entries.remove(id).filter(|(end, _)| now < *end).map(|(_, value)| value)
    }

    fn sweep(&mut self, now: Instant) {
        if now < self.swept + SWEEP_PERIOD {
            return;
        }
        self.swept = now;
        self.shares.retain(|_, share| {
            while let Some(weight) = share.forget(&mut self.entries, Some(now)) {
                self.used -= weight;
            }
            !share.queue.is_empty()
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_goes_when_it_is_taken_or_old_or_the_oldest_of_the_greediest_caller() {
        let mut ledger = Ledger::new(Duration::from_secs(60), 12);
        let start = Instant::now();
        let at = |seconds: u8| start + Duration::from_secs(seconds.into());
        for (id, host) in [(1, 1), (2, 2), (3, 2), (4, 2), (5, 2)] {
            ledger.insert([10, 0, 0, host].into(), [id; 32], id, 3, at(id));
        }
        assert_eq!([1, 2, 3].map(|id| ledger.get(&[id; 32], at(5)).is_some()), [true, false, true]);
        assert_eq!([(); 2].map(|()| ledger.take(&[4; 32], at(5))), [Some(4), None]);
        assert_eq!([62, 63].map(|time| ledger.get(&[3; 32], at(time))), [Some(&3), None]);
        assert_eq!(ledger.take(&[5; 32], at(65)), None);
        ledger.insert([10, 0, 0, 3].into(), [6; 32], 6, 1, at(65));
        assert_eq!([ledger.entries.len(), ledger.shares.len(), ledger.used], [1; 3]);
    }
}
