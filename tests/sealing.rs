//! Sealed data across updates of signed images.
