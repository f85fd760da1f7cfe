//! QEMU's IGVM loader, after `backends/igvm.c` and `target/i386/sev.c` of QEMU 11.1.

mod headers;
mod order;

pub(crate) use headers::refused_headers;
pub(crate) use order::plan;
