//! What the AMD-SP keeps for one guest: its digest and secrets, and its encrypted requests (56860 chapter 7).

use crate::hw::{cpu::random, launcher::boot_info, physical};
use hkdf::Hkdf;
use p384::ecdsa::{self, SigningKey, signature::Signer};
use sha2::Sha384;
use snp_abi::cpuid::CpuidPage;
use snp_abi::digest::{LaunchDigest, PageInfo, PageType};
use snp_abi::firmware::Status;
use snp_abi::message::{
    KeyFields, KeyRequest, KeyResponse, Message, MessageError, MessageType, ReportRequest, ReportResponse,
};
use snp_abi::report::{AttestationReport, REPORT_SIZE, Signature, VMPL_HOST};
use snp_abi::secrets::{SecretsPage, Vmpck};
use snp_abi::{Frame, Gpa, Page};
use spin::{Mutex, Once};
use zerocopy::{FromBytes, IntoBytes};

/// In ROOT_KEY_SELECT, below KEY_SEL.
const ROOT_IS_VMRK: u32 = 1;

pub struct Context {
    /// The fields that every report has. During the launch, the measurement is the digest so far.
    pub report: AttestationReport,
    /// GOSVW, which the host chooses and the guest finds in its secrets page.
    pub workarounds: [u8; 16],
    /// VCEK_DIS. No report shows it.
    pub vcek_disabled: bool,
    vmpck: [Vmpck; 4],
    /// The sequence number of the last response under each key.
    sequence: [u64; 4],
    /// The root key that belongs to this launch alone.
    vmrk: [u8; 32],
}

/// Half of a firmware's pages are padding, so the last one's hash is kept.
fn hashed(page_type: PageType, contents: Page) -> PageInfo {
    static LAST: Mutex<Option<(PageInfo, Page)>> = Mutex::new(None);
    match &mut *LAST.lock() {
        Some((info, last)) if info.page_type == page_type && *last == contents => *info,
        last => last.insert((PageInfo::new(page_type, Gpa(0), &contents), contents)).0,
    }
}

fn vcek() -> &'static SigningKey {
    static VCEK: Once<SigningKey> = Once::new();
    VCEK.call_once(|| {
        SigningKey::from_slice(&boot_info().vcek_scalar).expect("the launcher gives a valid key")
    })
}

impl Context {
    pub fn new(report: AttestationReport) -> Self {
        Self {
            report: AttestationReport {
                report_id: random(),
                measurement: LaunchDigest::default().0,
                ..report
            },
            workarounds: [0; 16],
            vcek_disabled: false,
            vmpck: [(); 4].map(|()| random()),
            sequence: [0; 4],
            vmrk: random(),
        }
    }

    /// Does to the page at `address` what its type calls for, and measures it as the guest's `frame`.
    pub fn add_page(&mut self, page_type: PageType, frame: Frame, address: u64) -> Result<(), Status> {
        let secrets = || SecretsPage {
            version: 3,
            fms: boot_info().chip_signature,
            gosvw: self.workarounds,
            vmpck: self.vmpck,
            ..Default::default()
        };
        match page_type {
            PageType::ZERO => physical::fill_pages(address, 1, 0),
            PageType::SECRETS => physical::write(address, secrets().as_bytes()),
            PageType::CPUID => {
                _ = physical::read_value::<CpuidPage>(address).entries().ok_or(Status::INVALID_PARAM)?
            }
            _ => {}
        }
        let page = hashed(page_type, physical::read_value(address));
        self.report.measurement =
            LaunchDigest(self.report.measurement).with(PageInfo { gpa: frame.start(), ..page }).0;
        Ok(())
    }

    pub fn host_report(&self) -> ReportResponse {
        self.sign(VMPL_HOST, [0; 64])
    }

    /// Replaces a request with its response. After an error, `message` must be thrown away.
    pub fn answer(&mut self, message: &mut Message) -> Result<(), Status> {
        let header = message.header;
        let index = usize::from(header.vmpck);
        let key = self.vmpck.get(index).ok_or(Status::INVALID_PARAM)?;
        let payload = message.open(key).map_err(|error| match error {
            MessageError::BadTag => Status::BAD_MEASUREMENT,
            _ => Status::INVALID_PARAM,
        })?;
        let sequence = self.sequence[index] + 2;
        if header.sequence != sequence - 1 {
            return Err(Status::AEAD_OFLOW);
        }
        let (report, derived);
        let (response_type, response) = match (header.message_type, header.message_version) {
            (MessageType::REPORT_REQUEST, 1) => {
                report = self
                    .report(&request(payload)?, header.vmpck.into())
                    .unwrap_or_else(|status| ReportResponse { status, ..Default::default() });
                (MessageType::REPORT_RESPONSE, report.as_bytes())
            }
            (MessageType::KEY_REQUEST, 1) => {
                derived = match self.derive_key(&request(payload)?, header.vmpck.into()) {
                    Ok(key) => KeyResponse { key, ..Default::default() },
                    Err(status) => KeyResponse { status, ..Default::default() },
                };
                (MessageType::KEY_RESPONSE, derived.as_bytes())
            }
            _ => return Err(Status::INVALID_PARAM),
        };
        message.seal(key, header.vmpck, sequence, response_type, response).expect("a response fits a page");
        self.sequence[index] = sequence;
        Ok(())
    }

    fn report(&self, request: &ReportRequest, caller: u32) -> Result<ReportResponse, Status> {
        check(request.vmpl, caller, request.key_select, request.reserved == [0; 24])?;
        self.select_vcek(request.key_select)?;
        Ok(self.sign(request.vmpl, request.report_data))
    }

    /// KEY_SEL 0 takes any key and 1 the VCEK. The chip has no other, so VCEK_DIS leaves a guest none.
    fn select_vcek(&self, key_select: u32) -> Result<(), Status> {
        if key_select <= 1 && !self.vcek_disabled { Ok(()) } else { Err(Status::INVALID_KEY) }
    }

    fn sign(&self, vmpl: u32, report_data: [u8; 64]) -> ReportResponse {
        let mut report = AttestationReport { vmpl, report_data, ..self.report };
        let signature: ecdsa::Signature = vcek().sign(report.signed_bytes());
        let mut pair = [0; 96];
        pair.copy_from_slice(&signature.to_bytes());
        report.signature = Signature::from_big_endian(&pair);
        ReportResponse { report, report_size: REPORT_SIZE as u32, ..Default::default() }
    }

    fn derive_key(&self, request: &KeyRequest, caller: u32) -> Result<[u8; 32], Status> {
        let guest = &self.report;
        let fields = request.fields;
        let tcb_is_old_enough =
            request.tcb_version.bytes.iter().zip(guest.launch_tcb.bytes).all(|(a, b)| *a <= b);
        let valid = request.reserved == 0
            && KeyFields::all().contains(fields)
            && request.guest_svn <= guest.guest_svn
            && tcb_is_old_enough;
        check(request.vmpl, caller, request.root_key_select >> 1, valid)?;

        let owner =
            if guest.author_key_digest == [0; 48] { &guest.id_key_digest } else { &guest.author_key_digest };
        let chosen = |field, bytes| if fields.contains(field) { bytes } else { &[][..] };
        let context = [
            request.vmpl.as_bytes(),
            fields.as_bytes(),
            &guest.host_data,
            owner,
            chosen(KeyFields::POLICY, guest.policy.as_bytes()),
            chosen(KeyFields::IMAGE_ID, &guest.image_id),
            chosen(KeyFields::FAMILY_ID, &guest.family_id),
            chosen(KeyFields::MEASUREMENT, &guest.measurement),
            chosen(KeyFields::GUEST_SVN, request.guest_svn.as_bytes()),
            chosen(KeyFields::TCB_VERSION, request.tcb_version.as_bytes()),
        ];
        let root = if request.root_key_select & ROOT_IS_VMRK == 0 {
            self.select_vcek(request.root_key_select >> 1)?;
            &boot_info().chip_secret
        } else {
            &self.vmrk
        };
        let mut key = [0; 32];
        Hkdf::<Sha384>::new(None, root).expand_multi_info(&context, &mut key).expect("the key is short");
        Ok(key)
    }
}

fn request<T: FromBytes>(payload: &[u8]) -> Result<T, Status> {
    T::read_from_prefix(payload).map(|(request, _)| request).map_err(|_| Status::INVALID_PARAM)
}

/// The checks that both requests share. A VMPL may speak for itself and for those below it.
fn check(vmpl: u32, caller: u32, key_select: u32, rest_is_valid: bool) -> Result<(), Status> {
    let is_valid = (caller..=3).contains(&vmpl) && key_select <= 3 && rest_is_valid;
    if is_valid { Ok(()) } else { Err(Status::INVALID_PARAM) }
}
