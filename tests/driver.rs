//! The driver, against the kernels that users run.
