//! Holding a container's evidence against a policy: which app it is of, and what its statement says.

use super::Policy;
use super::file::Level;
use crate::format::format_stream;
use crate::refusal::{Check, Findings};
use crate::verified::Gaps;
use container_abi::{Receipt, Statement, Stream};
use evidence::Container;

impl Policy {
    /// Demands a receipt, with this standard input.
    #[must_use]
    pub fn expect_input(mut self, input: Stream) -> Self {
        self.leaf.run.get_or_insert_default().input = Some(input);
        self
    }

    /// Demands a receipt, with this standard output.
    #[must_use]
    pub fn expect_output(mut self, output: Stream) -> Self {
        self.leaf.run.get_or_insert_default().output = Some(output);
        self
    }

    /// Demands a receipt, with this standard error.
    #[must_use]
    pub fn expect_errors(mut self, errors: Stream) -> Self {
        self.leaf.run.get_or_insert_default().errors = Some(errors);
        self
    }

    /// Demands a receipt, with this exit status. Without this call a receipt must have the status 0.
    #[must_use]
    pub fn expect_status(mut self, status: u8) -> Self {
        self.leaf.run.get_or_insert_default().status = status;
        self
    }

    /// Waives the need for a container's `host_data`. It may be anybody's app.
    #[must_use]
    pub fn any_host_data(mut self) -> Self {
        self.leaf.any_host_data = true;
        self
    }

    /// Demands that the level and the evidence agree on whether a link is a container, and that the app is named.
    /// Returns whether the latter was waived.
    pub(super) fn require_app(
        &self,
        level: &Level,
        container: Option<&Container>,
        findings: &mut Findings,
    ) -> bool {
        let Some(Container { initdata, .. }) = container else {
            if level.container {
                findings.fail(Check::NoContainer, "an app's description and a statement", "neither");
            }
            return false;
        };
        // Any other guest may attest bytes of L1's choosing, and so any statement.
        if !level.container {
            findings.fail(Check::UnexpectedContainer, "a guest that is no container", "a container");
        }
        if level.host_data.is_some() {
            return false;
        }
        let is_waived = self.leaf.any_host_data || level.any_host_data;
        if !is_waived {
            let found = format!("host data {}", hex::encode(initdata.host_data()));
            findings.fail(Check::NoHostData, "an app that the policy names", found);
        }
        is_waived
    }

    /// L1 chooses a receipt's challenge and the workload its own data, so neither may stand in for the other.
    pub(super) fn check_statement(
        &self,
        container: Option<&Container>,
        gaps: &mut Gaps,
        findings: &mut Findings,
    ) {
        match (&self.leaf.run, container.map(|container| &container.statement)) {
            (Some(run), Some(Statement::Receipt(receipt))) => run.check(receipt, gaps, findings),
            (Some(_), Some(Statement::Workload(_))) => {
                findings.fail(Check::NoReceipt, "a receipt", "data that a running workload chose");
            }
            (Some(_), None) => findings.fail(Check::NoReceipt, "a receipt", "evidence with no statement"),
            (None, Some(Statement::Receipt(_))) => {
                let found = "a receipt, whose challenge L1 supplied";
                findings.fail(Check::UnexpectedReceipt, "data that a running workload chose", found);
            }
            (None, _) => {}
        }
    }
}

/// What a receipt must say.
#[derive(Clone, Debug, Default)]
pub(super) struct Run {
    input: Option<Stream>,
    output: Option<Stream>,
    errors: Option<Stream>,
    status: u8,
}

impl Run {
    fn check(&self, receipt: &Receipt, gaps: &mut Gaps, findings: &mut Findings) {
        for (check, expected, found, gap) in [
            (Check::Input, self.input, receipt.input, &mut gaps.input),
            (Check::Output, self.output, receipt.output, &mut gaps.output),
            (Check::Errors, self.errors, receipt.errors, &mut gaps.errors),
        ] {
            *gap = expected.is_none();
            if let Some(expected) = expected.filter(|&expected| expected != found) {
                findings.fail(check, format_stream(&expected), format_stream(&found));
            }
        }
        if receipt.status != self.status {
            findings.fail(Check::Status, self.status, receipt.status);
        }
    }
}
