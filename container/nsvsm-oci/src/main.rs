//! The first process of the generic guest.

fn main() {}
