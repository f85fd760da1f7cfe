//! Linux's configfs-tsm: a request is a directory, and reading `outblob` sends it.

use super::{Answer, Error, io_error};
use snp_abi::chain::SERVICE_GUID_TEXT;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::{fs, io};

pub const ROOT: &str = "/sys/kernel/config/tsm/report";

const PROVIDER: &str = "sev_guest";

/// The SVSM gives up on a busy host after a few seconds, and resumes when asked again with the same nonce.
const ANCHOR_TRIES: usize = 5;

pub fn report(nonce: &[u8; 64]) -> Result<Answer, Error> {
    let request = Request::new(nonce)?;
    // The VMPL starts at 0, which the AMD-SP refuses to a guest that runs above it.
    request.write("privlevel", &request.read("privlevel_floor")?)?;
    request.send()
}

/// The answer and the manifest with the SVSM's key.
pub fn anchor(nonce: &[u8; 64]) -> Result<(Answer, Vec<u8>), Error> {
    service_report(SERVICE_GUID_TEXT, nonce)?.ok_or(Error::NoAnchor)
}

/// The answer and the service's manifest. `None` if no SVSM gives them.
pub fn service_report(guid: &str, nonce: &[u8; 64]) -> Result<Option<(Answer, Vec<u8>)>, Error> {
    let request = Request::new(nonce)?;
    // The kernel shows these attributes only under an SVSM.
    if !request.folder.join("service_provider").exists() {
        return Ok(None);
    }
    request.write("service_provider", b"svsm")?;
    request.write("service_guid", guid.as_bytes())?;
    for _ in 0..ANCHOR_TRIES {
        match request.send() {
            // The kernel turns every refusal by the SVSM into EINVAL.
            Err(Error::Io { source, .. }) if source.kind() == io::ErrorKind::InvalidInput => {}
            answer => return Ok(Some((answer?, request.read("manifestblob")?))),
        }
    }
    Ok(None)
}

/// Whether this kernel runs at VMPL1, where no `vmpl` guest does.
pub fn is_at_vmpl1() -> Result<bool, Error> {
    Ok(Request::new(&[0; 64])?.read("privlevel_floor")?.trim_ascii() == b"1")
}

/// Whether this kernel runs on our VMM, whose ACPI tables say so.
pub fn is_nested_linux() -> bool {
    const OEM_FIELDS: Range<usize> = 10..24;
    fs::read("/sys/firmware/acpi/tables/APIC")
        .is_ok_and(|table| table.get(OEM_FIELDS) == Some(b"NSVSM NESTED  "))
}

struct Request {
    folder: PathBuf,
}

impl Request {
    fn new(nonce: &[u8; 64]) -> Result<Self, Error> {
        let root = Path::new(ROOT);
        if !root.exists() {
            return Err(Error::Unavailable("configfs-tsm under /sys/kernel/config"));
        }
        let unique = super::random_nonce().map_err(io_error(root))?;
        let folder = root.join(format!("nsvsm-{}", hex::encode(&unique[..8])));
        fs::create_dir(&folder).map_err(io_error(root))?;
        let request = Self { folder };
        if !request.read("provider").is_ok_and(|name| name.trim_ascii() == PROVIDER.as_bytes()) {
            return Err(Error::Unavailable("SEV-SNP provider behind configfs-tsm"));
        }
        request.write("inblob", nonce)?;
        Ok(request)
    }

    fn send(&self) -> Result<Answer, Error> {
        Ok(Answer { report: self.read("outblob")?, table: self.read("auxblob")? })
    }

    fn read(&self, attribute: &str) -> Result<Vec<u8>, Error> {
        let path = self.folder.join(attribute);
        fs::read(&path).map_err(io_error(&path))
    }

    fn write(&self, attribute: &str, value: &[u8]) -> Result<(), Error> {
        let path = self.folder.join(attribute);
        fs::write(&path, value).map_err(io_error(&path))
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        // A directory that stays behind costs the kernel a few pages and harms no later request.
        let _ = fs::remove_dir(&self.folder);
    }
}
