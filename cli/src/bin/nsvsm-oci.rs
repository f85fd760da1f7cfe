//! The OCI runtime. It is a program of this package so that it is built and installed wherever `nsvsm` is.

fn main() -> std::process::ExitCode {
    nsvsm_oci::main()
}
