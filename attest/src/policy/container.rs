//! Holding a container's evidence against a policy: which app it is of, and what its statement says.

use super::Policy;
use super::file::Level;
use crate::format::format_stream;
use crate::refusal::{Check, Findings};
use crate::verified::Gaps;
use container_abi::{Receipt, Statement, Stream};
use evidence::Container;
use std::mem::discriminant;

impl Policy {
    /// Demands a receipt, with this standard input.
    #[must_use]
    pub fn expect_input(self, input: Stream) -> Self {
        self.with_run(|run| run.input = Some(input))
    }

    /// Demands a receipt, with this standard output.
    #[must_use]
    pub fn expect_output(self, output: Stream) -> Self {
        self.with_run(|run| run.output = Some(output))
    }

    /// Demands a receipt, with this standard error.
    #[must_use]
    pub fn expect_errors(self, errors: Stream) -> Self {
        self.with_run(|run| run.errors = Some(errors))
    }

    /// Demands a receipt, with this exit status. Without this call a receipt must have the status 0.
    #[must_use]
    pub fn expect_status(self, status: u8) -> Self {
        self.with_run(|run| run.status = status)
    }

    fn with_run(self, change: impl FnOnce(&mut Run)) -> Self {
        let mut run = if let Purpose::Receipt(run) = self.leaf.purpose { run } else { Run::default() };
        change(&mut run);
        self.with_purpose(Purpose::Receipt(run))
    }

    /// An earlier demand for another kind of statement still holds.
    pub(super) fn with_purpose(mut self, purpose: Purpose) -> Self {
        let earlier = &self.leaf.purpose;
        let fits = matches!(earlier, Purpose::Data) || discriminant(earlier) == discriminant(&purpose);
        self.leaf.purpose = if fits { purpose } else { Purpose::Several };
        self
    }

    /// Demands that a container's init holds the TLS key with this hash, and passes the connection on to `port`.
    /// Without a port, the app must have only one that takes TLS.
    #[must_use]
    pub fn expect_channel(self, key: [u8; 32], port: Option<u16>) -> Self {
        self.with_purpose(Purpose::Channel { key, port })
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

    /// L1 chooses a receipt's challenge, a caller a channel's and the workload its own data, so no statement may stand
    /// in for another.
    pub(super) fn check_statement(
        &self,
        container: Option<&Container>,
        gaps: &mut Gaps,
        findings: &mut Findings,
    ) {
        let purpose = &self.leaf.purpose;
        let mismatch = match purpose {
            Purpose::Receipt(_) => Check::NoReceipt,
            _ => Check::Purpose,
        };
        let Some(Container { initdata, statement }) = container else {
            if !matches!(purpose, Purpose::Data | Purpose::Key) {
                findings.fail(mismatch, purpose.name(), "evidence with no statement");
            }
            return;
        };
        match (purpose, statement) {
            (Purpose::Data, Statement::Workload(_)) | (Purpose::Key, Statement::Key(_)) => {}
            (Purpose::Receipt(run), Statement::Receipt(receipt)) => run.check(receipt, gaps, findings),
            (Purpose::Channel { key, port }, Statement::Channel(channel)) => {
                if *key != channel.key {
                    findings.fail(Check::ChannelKey, hex::encode(key), hex::encode(channel.key));
                }
                let ports = initdata.description().tls_ports.len();
                if port.map_or(ports != 1, |port| port != channel.port) {
                    let expected =
                        port.map_or(format!("a named one of {ports} ports"), |port| port.to_string());
                    findings.fail(Check::ChannelPort, expected, channel.port);
                }
            }
            (Purpose::Data, Statement::Receipt(_)) => {
                findings.fail(Check::UnexpectedReceipt, DATA, "a receipt, whose challenge L1 supplied");
            }
            (_, Statement::Receipt(_)) => findings.fail(mismatch, purpose.name(), RECEIPT),
            (_, Statement::Workload(_)) => findings.fail(mismatch, purpose.name(), DATA),
            (_, Statement::Key(_)) => findings.fail(mismatch, purpose.name(), KEY),
            (_, Statement::Channel(_)) => findings.fail(mismatch, purpose.name(), CHANNEL),
        }
    }
}

const DATA: &str = "data that a running workload chose";
const RECEIPT: &str = "a receipt";
const KEY: &str = "init's key for secrets";
const CHANNEL: &str = "init's key for a channel";

/// What the relying party takes the evidence for.
#[derive(Clone, Copy, Debug, Default)]
pub(super) enum Purpose {
    #[default]
    Data,
    Receipt(Run),
    /// A key that secrets will be encrypted to.
    Key,
    Channel {
        key: [u8; 32],
        port: Option<u16>,
    },
    /// No evidence is more than one of those.
    Several,
}

impl Purpose {
    fn name(&self) -> &'static str {
        match self {
            Self::Data => DATA,
            Self::Receipt(_) => RECEIPT,
            Self::Key => KEY,
            Self::Channel { .. } => CHANNEL,
            Self::Several => "several kinds of statement at once, which no evidence has",
        }
    }
}

/// What a receipt must say.
#[derive(Clone, Copy, Debug, Default)]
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
