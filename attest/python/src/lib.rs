//! The compiled part of the Python package `nested_svsm`. The package checks its caller's arguments and gives the
//! results their types. `nested_svsm/_native.pyi` describes this module.

#![cfg(feature = "extension")]
#![deny(missing_docs)]

mod last;
mod request;
mod verdict;

use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use request::Request;
use verdict::Verdict;

pyo3::create_exception!(nested_svsm._native, Refusal, PyException, "Its argument is the refusal as JSON.");

/// Reads and verifies the evidence, while other threads of the interpreter run.
#[pyfunction]
fn verify(py: Python<'_>, request: Request) -> PyResult<Verdict> {
    py.detach(|| {
        let evidence = request.evidence()?;
        let verdict = request.verifier()?.verify(&evidence, &request.policy()?);
        verdict.map(Verdict).map_err(|refusal| Refusal::new_err(refusal.to_json()))
    })
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add("Refusal", module.py().get_type::<Refusal>())?;
    module.add_class::<Verdict>()?;
    module.add_function(wrap_pyfunction!(verify, module)?)
}
