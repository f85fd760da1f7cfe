//! Linux's `/dev/sev-guest`.
//!
//! The `sev` crate wraps the same call, but follows the offsets in the host's certificate table unchecked.

#![allow(unsafe_code)]

use super::{Answer, Error, io_error};
use snp_abi::firmware::Status;
use snp_abi::message::{ReportRequest, ReportResponse};
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use zerocopy::{FromBytes, IntoBytes};

pub const PATH: &str = "/dev/sev-guest";

/// Since Linux 6.11.
const OWN_VMPL: &str = "/sys/devices/system/cpu/sev/vmpl";

/// `_IOWR('S', 2, struct snp_guest_request_ioctl)`.
const SNP_GET_EXT_REPORT: u32 = 0xc020_5302;

/// The size of `struct snp_report_resp`.
const RESPONSE_SIZE: usize = 4000;

/// The most that the driver accepts.
const TABLE_SIZE: usize = 16 << 10;

/// `struct snp_guest_request_ioctl`.
#[repr(C)]
struct Call {
    message_version: u8,
    request: u64,
    response: u64,
    /// The host's error above the firmware's.
    exit_info: u64,
}

/// `struct snp_ext_report_req`.
#[repr(C)]
struct ExtendedRequest {
    request: ReportRequest,
    table: u64,
    table_size: u32,
}

/// A report at the most privileged VMPL that this guest may name.
pub fn report(nonce: &[u8; 64]) -> Result<Answer, Error> {
    let device = File::open(PATH).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => Error::Unavailable(PATH),
        _ => io_error(Path::new(PATH))(error),
    })?;
    let mut vmpl = fs::read_to_string(OWN_VMPL).ok().and_then(|text| text.trim().parse().ok()).unwrap_or(0);
    loop {
        let (response, table) =
            call(&device, ReportRequest { report_data: *nonce, vmpl, ..Default::default() })?;
        match response.status {
            Status::SUCCESS => return Ok(Answer { report: response.report.as_bytes().to_vec(), table }),
            Status::INVALID_PARAM if vmpl < 3 => vmpl += 1,
            status => return Err(Error::Answer(format!("the firmware answered {status}"))),
        }
    }
}

fn call(device: &File, request: ReportRequest) -> Result<(ReportResponse, Vec<u8>), Error> {
    let mut response = [0; RESPONSE_SIZE];
    let mut table = vec![0u8; TABLE_SIZE];
    let mut request =
        ExtendedRequest { request, table: table.as_mut_ptr() as u64, table_size: TABLE_SIZE as u32 };
    let mut call = Call {
        message_version: 1,
        request: &raw mut request as u64,
        response: <[u8]>::as_mut_ptr(&mut response) as u64,
        exit_info: 0,
    };
    // SAFETY: the structures have the kernel's layout. The driver writes only to them and to the two
    // buffers, within the sizes above, and all four outlive the call.
    if unsafe { libc::ioctl(device.as_raw_fd(), SNP_GET_EXT_REPORT as _, &raw mut call) } != 0 {
        let error = io::Error::last_os_error();
        let host = call.exit_info >> 32;
        let firmware = Status(call.exit_info as u32);
        return Err(Error::Answer(format!("{error}, host error {host}, firmware status {firmware}")));
    }
    let (response, _) = ReportResponse::read_from_prefix(&response).expect("the buffer is the larger");
    Ok((response, table))
}
