//! A service passes the same policy and certificates with every call, and parsing them is a sixth of the work.

use std::sync::Mutex;

/// What was last made, and from which bytes.
pub struct Last<K, T>(Mutex<Option<(K, T)>>);

impl<K: PartialEq, T: Clone> Last<K, T> {
    pub const fn new() -> Self {
        Self(Mutex::new(None))
    }

    /// It never waits: after a fork, the thread that holds the lock may be gone.
    pub fn or_make<E>(&self, key: K, make: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
        match self.0.try_lock().as_deref_mut() {
            Ok(Some((known, value))) if *known == key => Ok(value.clone()),
            Ok(last) => Ok(last.insert((key, make()?)).1.clone()),
            Err(_) => make(),
        }
    }
}
