//! A running probe guest. It even reads its key out, so its messages are sealed here.

use crate::check::Refusal;
use crate::rig::{Actor, Rig};
use crate::subject::Subject;
use anyhow::{Context, Result, anyhow, bail, ensure};
use nested_guest_abi::probe::{Action, MAX_TRANSFER, NEXT_ORDER, Order};
use nested_guest_abi::{HostCall, Reply};
use snp_abi::digest::PageType;
use snp_abi::firmware::{Command, GuestRequest};
use snp_abi::message::{Message, MessageType, ReportRequest, ReportResponse};
use snp_abi::nested::{MemoryMapPage, RunExit, RunPage};
use snp_abi::report::AttestationReport;
use snp_abi::rmp::{Adjustment, RmpStatus};
use snp_abi::secrets::SecretsPage;
use snp_abi::svsm::{SvsmStatus, call_id};
use snp_abi::{Gpa, PageSize};
use std::cell::Cell;
use std::ops::Deref;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// After this many time slices without a host call, the guest has hung.
const MAX_SLICES: usize = 3000;

pub struct Puppet<'a> {
    subject: Subject<'a>,
    pub secrets: Box<SecretsPage>,
    /// The number of the last response.
    sequence: Cell<u64>,
}

impl<'a> Deref for Puppet<'a> {
    type Target = Subject<'a>;

    fn deref(&self) -> &Subject<'a> {
        &self.subject
    }
}

pub fn reply(data: &[u8]) -> RunPage {
    let mut page = RunPage { code: Reply::OK.0, length: data.len() as u32, ..RunPage::default() };
    page.data[..data.len()].copy_from_slice(data);
    page
}

impl<'a> Puppet<'a> {
    pub fn launch(rig: &'a Rig) -> Result<Self> {
        Puppet::start(Subject::new(rig)?)
    }

    /// Launches the guest and makes it wait for orders.
    pub fn start(subject: Subject<'a>) -> Result<Self> {
        subject.launch()?;
        Self::new(subject, Action::Obey)
    }

    /// Takes over a launched guest that has not run yet, and runs it until it awaits an order or prints.
    pub fn new(subject: Subject<'a>, action: Action) -> Result<Self> {
        let mut puppet = Self { subject, secrets: Box::default(), sequence: 0.into() };
        puppet.resume(&[], HostCall::NONCE)?;
        if action == Action::Obey {
            puppet.resume(&action.to_nonce(0), NEXT_ORDER)?;
            *puppet.secrets = puppet.read(puppet.launch_page(PageType::SECRETS)?)?;
        } else {
            puppet.serve_until_print(&action.to_nonce(0))?;
        }
        Ok(puppet)
    }

    /// Plays an honest VMM.
    fn serve_until_print(&self, nonce: &[u8]) -> Result<()> {
        let mut answer = nonce.to_vec();
        loop {
            answer = match self.next_call(&answer)? {
                (HostCall::PRINT, _) => return Ok(()),
                (HostCall::NONCE, _) => nonce.to_vec(),
                (HostCall::GUEST_REQUEST, request) => self.relay(&request)?.used_bytes().to_vec(),
                (HostCall::REPORT, _) => Vec::new(),
                (other, _) => bail!("the guest made host call {}", other.0),
            };
        }
    }

    pub fn resume(&self, answer: &[u8], expected: HostCall) -> Result<Vec<u8>> {
        let (call, data) = self.next_call(answer)?;
        ensure!(
            call == expected,
            "the guest made host call {} with {:?}",
            call.0,
            String::from_utf8_lossy(&data)
        );
        Ok(data)
    }

    /// Answers the open host call, and returns the next.
    fn next_call(&self, answer: &[u8]) -> Result<(HostCall, Vec<u8>)> {
        let answer = reply(answer);
        for _ in 0..MAX_SLICES {
            let page = self.run(&answer)?;
            if page.exit == RunExit::HOST_CALL {
                let data = page.data.get(..page.length as usize).context("the host call is too long")?;
                return Ok((HostCall(page.code), data.to_vec()));
            }
        }
        bail!("the guest hangs")
    }

    fn order(&self, order: Order, [a, b, c, d]: [u64; 4], payload: &[u8]) -> Result<Vec<u8>> {
        self.resume(&[[order.0, a, b, c, d].as_bytes(), payload].concat(), NEXT_ORDER)
    }

    fn status_of(&self, order: Order, operands: [u64; 4]) -> Result<u32> {
        u32::read_from_bytes(&self.order(order, operands, &[])?).ok().context("the guest sent no status")
    }

    pub fn vmpl(&self) -> u8 {
        self.secrets.svsm_guest_vmpl
    }

    /// Validates a spare page and fills its start with `value`.
    pub fn store<T: IntoBytes + Immutable>(&self, spare_page: u64, value: T) -> Result<Gpa> {
        let page = self.spare_page(spare_page);
        self.pvalidate(page, true)?;
        self.write(page, value)?;
        Ok(page)
    }

    /// Has the guest map the 2 MiB around an address of the pool, as a hostile one can. Its image maps only
    /// its window.
    pub fn map(&self, address: Gpa) -> Result<()> {
        const PRESENT_WRITABLE_HUGE: u64 = 0x83;
        let root = self.launch_vmsa()?.cr3;
        let c_bit = root & !u64::from(u32::MAX);
        let entry = |table: u64, shift: u32| Gpa((table & 0xffff_f000) + (address.0 >> shift) % 512 * 8);
        let pointers: u64 = self.read(entry(root, 39))?;
        let directory: u64 = self.read(entry(pointers, 30))?;
        let page = address.frame().align_down(PageSize::Size2M).start();
        self.write(entry(directory, 21), page.0 | c_bit | PRESENT_WRITABLE_HUGE)
    }

    /// The guest's next request.
    pub fn seal(&self, kind: MessageType, payload: &[u8]) -> Result<Message> {
        let mut message = Message::default();
        let vmpl = self.vmpl();
        let sealed = message.seal(
            &self.secrets.vmpck[usize::from(vmpl)],
            vmpl,
            self.sequence.get() + 1,
            kind,
            payload,
        );
        sealed.map(|()| message).map_err(|error| anyhow!("cannot seal a message: {error:?}"))
    }

    fn relay(&self, message: &[u8]) -> Result<Message> {
        let request = self.rig.page()?;
        let response = self.rig.page()?;
        self.rig.write_bytes(request, message)?;
        self.rig
            .command(Command::GUEST_REQUEST, GuestRequest { context: self.context, request, response })?;
        self.rig.read(response)
    }

    /// Relays a message, and opens the response.
    pub fn send<T: FromBytes>(&self, message: &Message) -> Result<T> {
        let mut response = self.relay(message.as_bytes())?;
        self.sequence.set(response.header.sequence);
        let plain = response.open(&self.secrets.vmpck[usize::from(self.vmpl())]);
        let plain = plain.map_err(|error| anyhow!("cannot open the response: {error:?}"))?;
        let padded = [plain, &vec![0; size_of::<T>().saturating_sub(plain.len())]].concat();
        T::read_from_bytes(&padded).ok().context("the response is too long")
    }

    pub fn report_request(&self, vmpl: u8) -> Result<Message> {
        let request = ReportRequest { vmpl: vmpl.into(), ..ReportRequest::default() };
        self.seal(MessageType::REPORT_REQUEST, request.as_bytes())
    }

    pub fn report_at(&self, vmpl: u8) -> Result<AttestationReport> {
        let response: ReportResponse = self.send(&self.report_request(vmpl)?)?;
        Refusal::unless_success(response.status).map(|()| response.report)
    }

    pub fn report(&self) -> Result<AttestationReport> {
        self.report_at(self.vmpl())
    }
}

impl Actor for Puppet<'_> {
    fn read_bytes(&self, address: Gpa, bytes: &mut [u8]) -> Result<()> {
        for (part, address) in bytes.chunks_mut(MAX_TRANSFER).zip((address.0..).step_by(MAX_TRANSFER)) {
            let data = self.order(Order::READ, [address, part.len() as u64, 0, 0], &[])?;
            ensure!(data.len() == part.len(), "the guest sent {} bytes, not {}", data.len(), part.len());
            part.copy_from_slice(&data);
        }
        Ok(())
    }

    fn write_bytes(&self, address: Gpa, bytes: &[u8]) -> Result<()> {
        let mut parts = bytes.chunks(MAX_TRANSFER).zip((address.0..).step_by(MAX_TRANSFER));
        parts.try_for_each(|(part, address)| self.order(Order::WRITE, [address, 0, 0, 0], part).map(drop))
    }

    fn call(&self, protocol: u32, call: u32, [rcx, rdx, r8]: [u64; 3]) -> Result<()> {
        Refusal::unless_success(SvsmStatus(
            self.status_of(Order::CALL, [call_id(protocol, call), rcx, rdx, r8])?,
        ))
    }

    fn rmpadjust(&self, page: Gpa, adjustment: Adjustment) -> Result<RmpStatus> {
        self.status_of(Order::RMPADJUST, [page.0, 0, adjustment.encode(), 0]).map(RmpStatus)
    }

    /// It runs first, so that it is not parked.
    fn can_read(&self, page: Gpa) -> Result<bool> {
        self.order(Order::READ, [self.window.start.0, 0, 0, 0], &[])?;
        self.rig.is_open(page, self.vmpl())
    }

    /// The rest of the calling area.
    fn buffer(&self) -> Result<Gpa> {
        let map =
            MemoryMapPage::read_from_bytes(self.plan.pages[0].contents()).ok().context("no memory map")?;
        Ok(Gpa(map.calling_area.0 + 8))
    }
}
