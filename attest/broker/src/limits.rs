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
    /// The refusals of one caller that the audit log takes in an hour. Of all callers it takes ten times as many.
    pub refusals: u32,
    /// How long a challenge can be answered.
    pub challenge_lifetime: Duration,
    /// Open challenges. One more ends the oldest of the caller that has most.
    pub challenges: usize,
    /// How long a session and a token last.
    pub session_lifetime: Duration,
    /// The bytes of all sessions' evidence, which end in the same way.
    pub sessions: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            body: 1 << 20,
            patience: Duration::from_secs(60),
            connections: 512,
            rate: 2000,
            refusals: 3600,
            challenge_lifetime: Duration::from_secs(60),
            challenges: 100_000,
            session_lifetime: Duration::from_secs(300),
            sessions: 32 << 20,
        }
    }
}
