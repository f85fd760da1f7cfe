//! Counting what each caller does, against a limit.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

/// Whom a limit applies to: an IPv4 address, or the /64 that one IPv6 machine commonly has.
pub fn caller(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        address => address,
    }
}

/// All counts start again with each period.
pub struct Meter {
    period: Duration,
    limit: u32,
    counts: Mutex<(Instant, HashMap<IpAddr, u32>)>,
}

impl Meter {
    pub fn new(period: Duration, limit: u32) -> Self {
        Self { period, limit, counts: Mutex::new((Instant::now(), HashMap::new())) }
    }

    /// Counts one, and returns by how many the caller is then over the limit.
    pub fn excess(&self, address: IpAddr, now: Instant) -> u32 {
        let (start, counts) = &mut *self.counts.lock().unwrap_or_else(PoisonError::into_inner);
        if now.saturating_duration_since(*start) >= self.period {
            *start = now;
            *counts = HashMap::new();
        }
        let count = counts.entry(caller(address)).or_default();
        *count = count.saturating_add(1);
        count.saturating_sub(self.limit)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_caller_has_its_own_count_in_each_period() {
        let meter = Meter::new(Duration::from_secs(60), 1);
        let now = Instant::now();
        let callers = ["10.0.0.1", "10.0.0.2", "::ffff:10.0.0.1", "fd00::1", "fd00::2", "fd00:0:0:1::1"];
        assert_eq!(callers.map(|address| meter.excess(address.parse().unwrap(), now)), [0, 0, 1, 0, 1, 0]);
        assert_eq!(meter.excess("10.0.0.1".parse().unwrap(), now + Duration::from_secs(60)), 0);
    }
}
