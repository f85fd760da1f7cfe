//! How much a broker takes from its callers. docs/reference/broker.md states the defaults.

use std::time::Duration;

/// Each bounds what one careless or hostile caller can cost the others.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The bytes of a request's body.
    pub body: usize,
    /// The time for the TLS handshake, for a request's head, and for its body.
    pub patience: Duration,
    /// Open connections. One more closes the oldest of the caller that has most.
    pub connections: usize,
    /// A caller's connections and requests together, in a second.
    pub rate: u32,
    /// A caller's refusals in a minute. Each takes a line of the audit log.
    pub refusals: u32,
    /// How long a challenge can be answered.
    pub challenge_lifetime: Duration,
    /// Open challenges. One caller at the full rate cannot push another's out before its time.
    pub challenges: usize,
    /// How long a session and a token last.
    pub session_lifetime: Duration,
    /// The bytes of all sessions' evidence.
    pub sessions: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            body: 1 << 20,
            patience: Duration::from_secs(60),
            connections: 512,
            rate: 2000,
            refusals: 1200,
            challenge_lifetime: Duration::from_secs(60),
            challenges: 125_000,
            session_lifetime: Duration::from_secs(300),
            sessions: 32 << 20,
        }
    }
}
