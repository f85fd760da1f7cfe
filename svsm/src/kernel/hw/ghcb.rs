//! The GHCB page protocol. Each CPU has its own page, and no handler that returns ever uses it.

use super::msr;
use super::shared::Shared;
use core::marker::PhantomData;
use core::mem::offset_of;
use core::sync::atomic::Ordering;
use snp_abi::ghcb::{
    self, DoorbellRequest, ExitCode, Field, PROTOCOL_VERSION, PageOperation, PageStateEntry, PageStateHeader,
    SaveArea, TimerRegisters,
};
use snp_abi::termination::Termination;
use snp_abi::vmsa::SevFeatures;
use snp_abi::{Frame, PageSize};
use svsm_ext::Unavailable;
use x86_64::VirtAddr;
use x86_64::registers::model_specific::GsBase;
use zerocopy::IntoBytes;

const BUFFER: usize = offset_of!(ghcb::Ghcb, shared_buffer);
const VALID_BITMAP: usize = offset_of!(SaveArea, valid);

/// The page's last word: two reserved bytes, the protocol version, and usage 0.
const TRAILER: usize = offset_of!(ghcb::Ghcb, protocol_version) - 2;

/// SW_EXITINFO1 of port I/O.
const IO_IN: u64 = 1;
const IO_BYTE: u64 = 1 << 4;
/// A repeated string instruction, with 32 bits of data and 64 of address.
const IO_STRING: u64 = 1 << 2 | 1 << 3 | 1 << 6 | 1 << 9;

/// The GHCB of the CPU that holds this value. It cannot be sent to another.
#[derive(Clone, Copy)]
pub struct Ghcb(Shared, PhantomData<*const ()>);

/// The host's answer, until the next request.
struct Reply(Shared);

impl Reply {
    fn get(&self, field: Field) -> Result<u64, Unavailable> {
        let index = field as usize / 8;
        let valid = self.0.word(VALID_BITMAP + index / 64 * 8).load(Ordering::Relaxed) >> (index % 64) & 1;
        (valid == 1).then(|| self.0.word(field as usize).load(Ordering::Relaxed)).ok_or(Unavailable)
    }
}

impl Ghcb {
    /// Makes `page` this CPU's GHCB. GS's base remembers it for [`Self::current`].
    pub fn register(page: Shared) -> Self {
        if msr::register_ghcb(page.gpa().frame()).is_err() {
            msr::terminate(Termination::SVSM_HOST_REFUSED);
        }
        GsBase::write(VirtAddr::new(page.address()));
        Self(page, PhantomData)
    }

    pub fn current() -> Option<Self> {
        let address = GsBase::read().as_u64();
        // SAFETY: every VMSA starts with a base of zero, and only `register` changes it.
        (address != 0).then(|| Self(unsafe { Shared::new(address, 1) }, PhantomData))
    }

    fn call(self, code: ExitCode, info: [u64; 2], inputs: &[(Field, u64)]) -> Result<Reply, Unavailable> {
        let event = [(Field::ExitCode, code.0), (Field::ExitInfo1, info[0]), (Field::ExitInfo2, info[1])];
        let mut valid = 0u128;
        for (field, value) in event.iter().chain(inputs) {
            self.0.word(*field as usize).store(*value, Ordering::Relaxed);
            valid |= 1 << (*field as usize / 8);
        }
        self.0.write(VALID_BITMAP, &valid.to_le_bytes());
        self.0.word(TRAILER).store(u64::from(PROTOCOL_VERSION) << 16, Ordering::Relaxed);
        msr::exit(self.0.gpa().0);
        let reply = Reply(self.0);
        (reply.get(Field::ExitInfo1)? as u32 == 0).then_some(reply).ok_or(Unavailable)
    }

    pub fn read_port(self, port: u16) -> Result<u8, Unavailable> {
        let reply = self.call(ExitCode::IOIO, [u64::from(port) << 16 | IO_BYTE | IO_IN, 0], &[])?;
        Ok(reply.get(Field::Rax)? as u8)
    }

    pub fn write_port(self, port: u16, byte: u8) -> Result<(), Unavailable> {
        self.call(ExitCode::IOIO, [u64::from(port) << 16 | IO_BYTE, 0], &[(Field::Rax, byte.into())])
            .map(drop)
    }

    /// `bytes` are whole words, and fit the GHCB's buffer.
    pub fn read_port_string(self, port: u16, bytes: &mut [u8]) -> Result<(), Unavailable> {
        self.port_string(u64::from(port) << 16 | IO_IN, bytes.len()).map(|()| self.0.read(BUFFER, bytes))
    }

    /// The same for `bytes`.
    pub fn write_port_string(self, port: u16, bytes: &[u8]) -> Result<(), Unavailable> {
        self.0.write(BUFFER, bytes);
        self.port_string(u64::from(port) << 16, bytes.len())
    }

    fn port_string(self, access: u64, bytes: usize) -> Result<(), Unavailable> {
        self.call(ExitCode::IOIO, [access | IO_STRING, bytes as u64 / 4], &[self.scratch()]).map(drop)
    }

    fn scratch(self) -> (Field, u64) {
        (Field::Scratch, self.0.gpa().0 + BUFFER as u64)
    }

    pub fn write_msr(self, msr: u32, value: u64) -> Result<(), Unavailable> {
        let inputs = [(Field::Rcx, msr.into()), (Field::Rax, value & 0xffff_ffff), (Field::Rdx, value >> 32)];
        self.call(ExitCode::MSR, [1, 0], &inputs).map(drop)
    }

    pub fn change_page_state(
        self,
        frame: Frame,
        size: PageSize,
        to: PageOperation,
    ) -> Result<(), Unavailable> {
        let mut header = PageStateHeader::default();
        self.0.write(BUFFER, header.as_bytes());
        let entry = PageStateEntry::new(frame, size, to);
        self.0.write(BUFFER + size_of_val(&header), entry.as_bytes());
        // The host may return before it has finished, and records its progress in the request.
        while header.current == 0 {
            if self.call(ExitCode::PAGE_STATE_CHANGE, [0, 0], &[self.scratch()])?.get(Field::ExitInfo2)? != 0
            {
                return Err(Unavailable);
            }
            self.0.read(BUFFER, header.as_mut_bytes());
        }
        Ok(())
    }

    pub fn apic_id_list(self, list: Shared) -> Result<(), Unavailable> {
        self.call(ExitCode::APIC_ID_LIST, [list.gpa().0, 0], &[(Field::Rax, list.pages())]).map(drop)
    }

    /// `target` comes from [`ghcb::ApRequest::exit_info`].
    pub fn create_ap(self, target: u64, vmsa: Frame, features: SevFeatures) -> Result<(), Unavailable> {
        self.call(ExitCode::AP_CREATION, [target, vmsa.start().0], &[(Field::Rax, features.0)]).map(drop)
    }

    pub fn set_doorbell(self, page: Shared) -> Result<(), Unavailable> {
        self.call(ExitCode::HV_DOORBELL, [DoorbellRequest::SET.0, page.gpa().0], &[]).map(drop)
    }

    pub fn set_hv_timer(self, lvt: u32, divide: u32, count: u32) -> Result<(), Unavailable> {
        let registers = TimerRegisters::LVT | TimerRegisters::DIVIDE | TimerRegisters::INITIAL_COUNT;
        let inputs = [(Field::Rax, lvt.into()), (Field::Rbx, divide.into()), (Field::Rcx, count.into())];
        self.call(ExitCode::HV_TIMER, [0, registers.0], &inputs).map(drop)
    }

    /// Returns the host's status in the upper half and the AMD-SP's in the lower.
    pub fn guest_request(
        self,
        request: Shared,
        response: Shared,
        certificates: Option<Shared>,
    ) -> Result<u64, Unavailable> {
        let info = [request.gpa().0, response.gpa().0];
        let reply = match certificates {
            None => self.call(ExitCode::GUEST_REQUEST, info, &[]),
            Some(table) => {
                let inputs = [(Field::Rax, table.gpa().0), (Field::Rbx, table.pages())];
                self.call(ExitCode::EXTENDED_GUEST_REQUEST, info, &inputs)
            }
        };
        reply?.get(Field::ExitInfo2)
    }
}
