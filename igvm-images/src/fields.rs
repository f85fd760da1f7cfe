//! Names for the bytes of the two structures that people most often have to compare.

use snp_abi::image::BootParameters;
use snp_abi::vmsa::Vmsa;
use std::mem::offset_of;
use std::ops::Range;

pub(crate) struct Field {
    pub name: &'static str,
    pub bytes: Range<usize>,
}

const fn size_of_field<T, F>(_: fn(&T) -> &F) -> usize {
    size_of::<F>()
}

macro_rules! fields {
    ($type:ty: $($($part:ident).+),* $(,)?) => {
        &[$({
            let start = offset_of!($type, $($part).+);
            let size = size_of_field(|value: &$type| &value.$($part).+);
            Field { name: stringify!($($part).+), bytes: start..start + size }
        }),*]
    };
}

macro_rules! vmsa_fields {
    ($($segment:ident),*; $($field:ident),*) => {
        fields!(Vmsa: $($segment.selector, $segment.attributes, $segment.limit, $segment.base,)* $($field),*)
    };
}

/// What QEMU's IGVM loader passes on to KVM. It refuses a VMSA in which any other byte is set.
pub(crate) const VMSA_LOADED: &[Field] = vmsa_fields!(
    es, cs, ss, ds, fs, gs, gdtr, ldtr, idtr, tr;
    efer, cr0, cr3, cr4, xcr0, dr6, dr7, rflags, rip, g_pat, sev_features, mxcsr, x87_fcw,
    rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15
);

const VMSA_OTHER: &[Field] = fields!(Vmsa:
    u_cet, vmpl, cpl, xss, s_cet, ssp, isst_addr, star, lstar, cstar, sfmask, kernel_gs_base, sysenter_cs,
    sysenter_esp, sysenter_eip, cr2, dbgctl, spec_ctrl, pkru, tsc_aux, tsc_scale, tsc_offset, reg_prot_nonce,
    vintr_ctrl, guest_exit_code, virtual_tom, event_inj, x87_dp, x87_ftw, x87_fsw, x87_fop, x87_ds, x87_cs,
    x87_rip
);

pub(crate) const BOOT_PARAMETERS: &[Field] = fields!(BootParameters:
    version, l1_vmpl, log_level, firmware_count, memory_size, l1_secrets, l1_cpuid, l1_calling_area
);

pub(crate) fn find(fields: &'static [Field], offset: usize) -> Option<&'static Field> {
    fields.iter().find(|field| field.bytes.contains(&offset))
}

pub(crate) fn in_vmsa(offset: usize) -> Option<&'static Field> {
    find(VMSA_LOADED, offset).or_else(|| find(VMSA_OTHER, offset))
}

impl Field {
    /// No field here is wider than 64 bits.
    pub fn value(&self, page: &[u8]) -> u64 {
        page[self.bytes.clone()].iter().rev().fold(0, |value, byte| value << 8 | u64::from(*byte))
    }
}
