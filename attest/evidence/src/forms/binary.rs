//! The forms that are not text.

use super::supplied::Supplied;
use super::{foreign, hcl, proto};
use crate::Evidence;
use crate::input::{InputError, bail};
use snp_abi::report::{AttestationReport, REPORT_SIZE};
use zerocopy::FromBytes;

/// Linux's `struct snp_report_resp`, which SNP_GET_REPORT fills.
const IOCTL_REPLY_SIZE: usize = 4000;

/// What the firmware's MSG_REPORT_RSP has before the report.
#[derive(FromBytes)]
#[repr(C)]
struct ReplyHeader {
    status: u32,
    report_size: u32,
    /// Where a bare report has its guest policy, which is never zero.
    reserved: [u8; 24],
}

/// `size_is` begins the message about a wrong size.
pub fn read(bytes: &[u8], size_is: &str) -> Result<Evidence, InputError> {
    if bytes.starts_with(hcl::MAGIC) {
        let (report, claims) = hcl::read(bytes)?;
        return Supplied::default().with_claims(report, claims);
    } else if let Some(evidence) = proto::read_binary(bytes) {
        return evidence;
    } else if let Ok(report) = AttestationReport::read_from_bytes(bytes) {
        return Supplied::default().with(report);
    } else if let Ok((header, rest)) = ReplyHeader::read_from_prefix(bytes)
        && header.reserved == [0; 24]
        && (header.report_size as usize == REPORT_SIZE || bytes.len() == IOCTL_REPLY_SIZE)
    {
        return read_reply(&header, rest, bytes.len());
    } else if let Some(name) = foreign::binary(bytes) {
        return foreign::refuse(name);
    }
    let wrong_size = format!("{size_is} {} bytes, and a report has {REPORT_SIZE}", bytes.len());
    match AttestationReport::read_from_prefix(bytes) {
        Ok((report, table)) if (1..=0xff).contains(&report.version) => Supplied::from_table(table)
            .or_else(|error| bail!("{wrong_size}. The rest is no certificate table: {error}"))?
            .with(report),
        _ => bail!("{wrong_size}"),
    }
}

fn read_reply(header: &ReplyHeader, rest: &[u8], size: usize) -> Result<Evidence, InputError> {
    let ReplyHeader { status, report_size, .. } = *header;
    if status != 0 {
        bail!(
            "it is the firmware's reply with the status {status:#x}: the request failed, so there is no report"
        );
    } else if report_size as usize != REPORT_SIZE {
        bail!(
            "it is the firmware's reply with a report of {report_size} bytes, and a report has {REPORT_SIZE}"
        );
    }
    match AttestationReport::read_from_prefix(rest) {
        // Linux promises nothing about the rest of its buffer.
        Ok((report, padding)) if size == IOCTL_REPLY_SIZE || padding.iter().all(|&byte| byte == 0) => {
            Supplied::default().with(report)
        }
        Ok(_) => bail!("it starts as the firmware's reply, but has {size} bytes and not {IOCTL_REPLY_SIZE}"),
        Err(_) => bail!("the firmware's reply is cut short at {size} bytes"),
    }
}
