//! The engine that images have.

#![no_std]
#![no_main]

program_runtime::program!(tpm_engine::serve, heap = 0);
