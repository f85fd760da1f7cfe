//! Verified evidence, as Python's values.

use nsvsm_attest::{Link, LinkKind, Verified};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyDict;

/// What `nested_svsm.Verified` is made from.
#[pyclass(frozen, module = "nested_svsm._native")]
pub struct Verdict(pub Verified);

#[pymethods]
impl Verdict {
    /// For each link, the fields of a `nested_svsm.Level`. Each TCB is still its eight bytes.
    fn levels<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyDict>>> {
        self.0.links().iter().map(|link| level(py, link)).collect()
    }

    fn product(&self) -> String {
        self.0.product().to_string().to_lowercase()
    }

    fn is_amd_rooted(&self) -> bool {
        self.0.is_amd_rooted()
    }

    fn note_codes(&self) -> Vec<&'static str> {
        self.0.note_codes()
    }

    fn to_json(&self) -> String {
        self.0.to_json()
    }

    fn to_text(&self) -> String {
        self.0.to_string()
    }
}

fn level<'py>(py: Python<'py>, link: &Link) -> PyResult<Bound<'py, PyDict>> {
    let fields = PyDict::new(py);
    macro_rules! set {
        ($($name:ident: $value:expr,)*) => { $(fields.set_item(intern!(py, stringify!($name)), $value)?;)* };
    }
    let report = link.report();
    set! {
        kind: LinkKind::of(link).name(),
        measurement: report.measurement,
        host_data: report.host_data,
        vmpl: report.vmpl,
        report_data: report.report_data,
        data: link.data(),
        claims: if let Link::Report { claims, .. } = link { claims.as_deref() } else { None },
        guest_policy: report.policy.0,
        guest_svn: report.guest_svn,
        family_id: report.family_id,
        image_id: report.image_id,
        id_key_digest: report.id_key_digest,
        author_key_digest: report.author_key_digest,
        report_id: report.report_id,
        chip_id: report.chip_id,
        platform_info: report.platform_info.0,
        version: report.version,
        reported_tcb: report.reported_tcb.bytes,
        committed_tcb: report.committed_tcb.bytes,
        launch_tcb: report.launch_tcb.bytes,
        current_tcb: report.current_tcb.bytes,
    }
    Ok(fields)
}
