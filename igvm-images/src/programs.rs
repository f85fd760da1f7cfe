//! The TPM and the variable store in the SVSM's image.

use crate::executable::Executable;
use crate::{Error, Plan};
use snp_abi::image::{BootParameters, PARAMETERS_PAGE};
use snp_abi::program::{BASE, MAX_MESSAGE, Program, Role, SecureBoot};
use snp_abi::{Gpa, PAGE_SIZE};
use std::mem::offset_of;
use x86_64::structures::paging::PageTableFlags as Flags;
use zerocopy::IntoBytes;

/// What the SVSM runs in user mode.
#[derive(Clone, Copy, Debug)]
pub struct Programs<'a> {
    /// The executable of the `tpm-engine` package.
    pub tpm: &'a [u8],
    /// The executable of the `variable-store` package.
    pub variables: &'a [u8],
    /// Turns Secure Boot on, with these DER certificates in `db`, or without any with Microsoft's.
    pub secure_boot: Option<&'a [Vec<u8>]>,
}

/// Whose certificates an image enrols for Secure Boot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SecureBootKeys {
    /// Those that sign distributions' shims.
    Microsoft,
    /// The recipe's.
    Own,
}

impl Programs<'_> {
    /// Adds their pages to `plan`, from `start` on.
    pub(crate) fn place(&self, plan: &mut Plan, start: Gpa) -> Result<[Program; 2], Error> {
        let tpm = place(plan, start, self.tpm, &[])?;
        let argument = self.secure_boot.map(secure_boot).transpose()?.unwrap_or_default();
        Ok([tpm, place(plan, tpm.end(), self.variables, &argument)?])
    }
}

fn secure_boot(certificates: &[Vec<u8>]) -> Result<Vec<u8>, Error> {
    let header = SecureBoot { version: SecureBoot::VERSION, certificates: certificates.len() as u32 };
    let mut argument = header.as_bytes().to_vec();
    for certificate in certificates {
        argument.extend((certificate.len() as u32).to_le_bytes());
        argument.extend(certificate);
    }
    // The variable that holds them must fit a message too, and has a header for each.
    if argument.len() > MAX_MESSAGE / 2 {
        return Err(Error::Layout("the certificates for Secure Boot take more than 32 KiB".into()));
    }
    Ok(argument)
}

fn place(plan: &mut Plan, start: Gpa, elf: &[u8], argument: &[u8]) -> Result<Program, Error> {
    let executable = Executable::parse(elf)?;
    let pages: Vec<_> = executable.pages.values().collect();
    let mut rest = pages.as_slice();
    let [code, constants, data] = [Flags::empty(), Flags::NO_EXECUTE, Flags::NO_EXECUTE | Flags::WRITABLE]
        .map(|flags| {
            let run;
            (run, rest) = rest.split_at(rest.iter().take_while(|page| page.flags == flags).count());
            run
        });
    if !rest.is_empty()
        || executable.start() != BASE
        || executable.end() != BASE + (pages.len() * PAGE_SIZE) as u64
    {
        return Err(Error::Executable("it is not linked as a program of the SVSM".into()));
    }
    let zero_pages = data.iter().rev().take_while(|page| *page.contents == [0; PAGE_SIZE]).count();
    let program = Program {
        start,
        entry: executable.entry,
        code_pages: code.len() as u32,
        constant_pages: constants.len() as u32,
        data_pages: (data.len() - zero_pages) as u32,
        zero_pages: zero_pages as u32,
        argument_size: argument.len() as u32,
        reserved: 0,
    };
    for (frame, page) in start.frame().span((pages.len() - zero_pages) as u64).zip(pages) {
        plan.push_data(frame.start(), page.contents.as_slice());
    }
    plan.push_data(program.argument(), argument);
    Ok(program)
}

impl Plan {
    /// Whether this is an image of the SVSM with a TPM and UEFI variables.
    pub fn has_tpm(&self) -> bool {
        self.boot_parameters()
            .is_some_and(|parameters| parameters.programs[Role::Tpm as usize].code_pages != 0)
    }

    /// Names the key whose updates may open the TPM's state, in a page that is measured.
    pub(crate) fn set_state_signer(&mut self, signer: [u8; 48]) {
        for page in self.pages.iter_mut().filter(|page| page.frame == PARAMETERS_PAGE.frame()) {
            let mut contents = *page.contents();
            contents[offset_of!(BootParameters, state_signer)..][..signer.len()].copy_from_slice(&signer);
            page.set_contents(&contents);
        }
    }

    /// `None` unless the image turns Secure Boot on.
    pub fn secure_boot(&self) -> Option<SecureBootKeys> {
        match self.boot_parameters()?.programs[Role::Variables as usize].argument_size as usize {
            0 => None,
            size if size == size_of::<SecureBoot>() => Some(SecureBootKeys::Microsoft),
            _ => Some(SecureBootKeys::Own),
        }
    }
}
