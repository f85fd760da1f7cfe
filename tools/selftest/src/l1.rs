//! What L1's kernel can do, unchecked, through driver/test.c.

#![allow(unsafe_code)]

use crate::check::Refusal;
use anyhow::{Context, Result};
use rustix::ioctl::{Opcode, Updater, ioctl, opcode};
use snp_abi::rmp::{Adjustment, RmpStatus};
use snp_abi::svsm::{SvsmStatus, call_id};
use snp_abi::{Gpa, Page};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

const PATH: &str = "/dev/nested-svsm-test";
const CALL: Opcode = opcode::read_write::<[u64; 4]>(0xb9, 0x80);
const RMPADJUST: Opcode = opcode::read_write::<[u64; 4]>(0xb9, 0x81);
const GHCB_MSR: Opcode = opcode::read_write::<[u64; 4]>(0xb9, 0x82);
const WATCHED_RUN: Opcode = opcode::read_write::<[u64; 4]>(0xb9, 0x83);
/// In an offset of the file: the access is a shared one.
const AS_HOST: u64 = 1 << 62;

/// How long a call may stay busy or incomplete.
const PATIENCE: Duration = Duration::from_secs(60);

/// The file's contents are the VM's memory.
pub struct L1(pub File);

impl L1 {
    pub fn open() -> Result<Self> {
        let file = File::options().read(true).write(true).open(PATH);
        file.map(Self).with_context(|| format!("cannot open {PATH}"))
    }

    /// Takes and returns RAX, RCX, RDX and R8.
    fn request<const OPCODE: Opcode>(&self, mut registers: [u64; 4]) -> Result<[u64; 4]> {
        // SAFETY: every request updates four words. What it does to the VM is the point of the test.
        unsafe { ioctl(&self.0, Updater::<OPCODE, _>::new(&mut registers)) }?;
        Ok(registers)
    }

    /// Takes and returns RCX, RDX and R8.
    pub fn call_once(
        &self,
        protocol: u32,
        call: u32,
        [rcx, rdx, r8]: [u64; 3],
    ) -> Result<(SvsmStatus, [u64; 3])> {
        let [rax, results @ ..] = self.request::<CALL>([call_id(protocol, call), rcx, rdx, r8])?;
        Ok((SvsmStatus(rax as u32), results))
    }

    /// Repeats a call until it is complete.
    pub fn call(&self, protocol: u32, call: u32, mut arguments: [u64; 3]) -> Result<[u64; 3]> {
        let start = Instant::now();
        loop {
            match self.call_once(protocol, call, arguments)? {
                (SvsmStatus::BUSY | SvsmStatus::INCOMPLETE, [_, rdx, r8]) if start.elapsed() < PATIENCE => {
                    arguments = [arguments[0], rdx, r8];
                }
                (status, results) => return Refusal::unless_success(status).map(|()| results),
            }
        }
    }

    /// RUN_VCPU for a guest at `vmpl` that may never yield. The driver ends its time slice from another CPU.
    pub fn watched_run(&self, vmpl: u32, [context, vmsa, page]: [u64; 3]) -> Result<()> {
        let [status, ..] = self.request::<WATCHED_RUN>([vmpl.into(), context, vmsa, page])?;
        Refusal::unless_success(SvsmStatus(status as u32))
    }

    /// The page must be shared, or the host would make it so.
    pub fn read_as_host(&self, page: Gpa) -> Result<Page> {
        let mut bytes = [0; _];
        Ok(self.0.read_exact_at(&mut bytes, AS_HOST | page.0).map(|()| bytes)?)
    }

    /// One request and response of the GHCB MSR protocol.
    pub fn ask_hypervisor(&self, request: u64) -> Result<u64> {
        Ok(self.request::<GHCB_MSR>([request, 0, 0, 0])?[0])
    }

    pub fn rmpadjust(&self, page: Gpa, adjustment: Adjustment) -> Result<RmpStatus> {
        Ok(RmpStatus(self.request::<RMPADJUST>([page.0, 0, adjustment.encode(), 0])?[0] as u32))
    }
}
