//! What a broker remembers of its callers, within a time and a size.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

pub type Id = [u8; 32];

/// When it is full the oldest entries go, so that a flood cannot shut new callers out.
pub struct Ledger<T> {
    lifetime: Duration,
    capacity: usize,
    used: usize,
    entries: HashMap<Id, T>,
    /// Each entry's end and weight, oldest first. One that was taken keeps its place.
    queue: VecDeque<(Id, Instant, usize)>,
}

impl<T> Ledger<T> {
    pub fn new(lifetime: Duration, capacity: usize) -> Self {
        Self { lifetime, capacity, used: 0, entries: HashMap::new(), queue: VecDeque::new() }
    }

    pub fn insert(&mut self, id: Id, value: T, weight: usize, now: Instant) {
        self.entries.insert(id, value);
        self.queue.push_back((id, now + self.lifetime, weight));
        self.used += weight;
        self.forget(now);
    }

    pub fn get(&mut self, id: &Id, now: Instant) -> Option<&T> {
        self.forget(now);
        self.entries.get(id)
    }

    pub fn take(&mut self, id: &Id, now: Instant) -> Option<T> {
        self.forget(now);
        self.entries.remove(id)
    }

    fn forget(&mut self, now: Instant) {
        while let Some((id, _, weight)) =
            self.queue.pop_front_if(|(_, end, _)| *end <= now || self.used > self.capacity)
        {
            self.entries.remove(&id);
            self.used -= weight;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_goes_when_it_is_taken_or_old_or_the_oldest_of_too_many() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut ledger = Ledger::new(Duration::from_secs(60), 10);
        (1..=3).for_each(|id| ledger.insert([id; 32], id, 3, at(id.into())));
        assert_eq!(ledger.take(&[2; 32], at(4)), Some(2));
        assert_eq!(ledger.take(&[2; 32], at(4)), None);
        assert_eq!(ledger.get(&[1; 32], at(4)), Some(&1));
        ledger.insert([4; 32], 4, 3, at(4));
        assert_eq!(ledger.get(&[1; 32], at(4)), None);
        assert_eq!(ledger.get(&[3; 32], at(62)), Some(&3));
        assert_eq!(ledger.get(&[3; 32], at(63)), None);
        assert_eq!((ledger.entries.len(), ledger.used), (1, 3));
    }
}
