//! Signatures, and the search for an IGVM file's launch. The `igvm` crate gives the digests of what a host did.

use crate::samples::{SNP_MASK, reference_digest, snp_file};
use igvm::IgvmDirectiveHeader as Directive;
use igvm::snp_defs::SevVmsa;
use igvm_defs::{IgvmPageDataFlags, IgvmPageDataType};
use igvm_images::{Cause, CpuSignature, Found, Launch, Launches, Loader, Reported, ZeroPages};
use snp_abi::vmsa::{LAUNCH_VMSA_GPA, SevFeatures, Vmsa};
use zerocopy::{FromBytes, IntoBytes};

#[test]
fn a_signature_is_packed_as_cpuid_has_it() {
    for (name, parts, eax) in [
        ("EPYC-v5", (23, 1, 2), 0x80_0f12),
        ("EPYC-Rome-v5", (23, 49, 0), 0x83_0f10),
        ("EPYC-Milan-v4", (25, 1, 1), 0xa0_0f11),
        ("EPYC-Genoa-v3", (25, 17, 0), 0xa1_0f10),
        ("EPYC-Turin-v2", (26, 0, 0), 0xb0_0f00),
    ] {
        let cpu = CpuSignature::of_model(name).unwrap();
        assert_eq!((cpu.0, (cpu.family(), cpu.model(), cpu.stepping())), (eax, parts));
    }
    assert_eq!(["EPYC-v0", "EPYC-v6", "EPYC-", "host"].map(CpuSignature::of_model), [None; 4]);
}

/// A launch: the file's two pages, and a VMSA for each vCPU.
fn file(is_in_file_order: bool, vmsas: &[Vmsa]) -> Vec<u8> {
    let page = |gpa, is_shared, data| Directive::PageData {
        gpa,
        compatibility_mask: SNP_MASK,
        flags: IgvmPageDataFlags::new().with_shared(is_shared),
        data_type: IgvmPageDataType::NORMAL,
        data,
    };
    let vmsas = vmsas.iter().zip(0..).map(|(vmsa, vp_index)| Directive::SnpVpContext {
        gpa: LAUNCH_VMSA_GPA.0,
        compatibility_mask: SNP_MASK,
        vp_index,
        vmsa: Box::new(SevVmsa::read_from_prefix(vmsa.as_bytes()).unwrap().0),
    });
    // QEMU measures a shared page too.
    let pages = [page(0x1000, is_in_file_order, vec![1; 4096]), page(0x3000, false, Vec::new())];
    snp_file(pages.into_iter().chain(vmsas).collect())
}

fn explain(filed: Vmsa, digest: [u8; 48]) -> Option<Found> {
    let reported = Reported { digests: vec![[0; 48], digest], chip: None };
    let explanation = reported.explain_igvm(&file(true, &[filed]), Loader::Qemu, ZeroPages::Normal).unwrap();
    assert_eq!(explanation.predicted, reference_digest(&file(false, &[filed]), SNP_MASK));
    explanation.found
}

#[test]
fn each_cause_in_an_igvm_launch_is_found_alone_and_with_another() {
    let filed = Vmsa { rip: 0x1234, cr4: 0, ..Vmsa::at_reset() };
    let with_debug_swap = SevFeatures::SNP_ACTIVE | SevFeatures::DEBUG_SWAP;
    let planted: [&[Cause]; 6] = [
        &[Cause::Loader(Loader::File)],
        &[Cause::ZeroPages(ZeroPages::Native)],
        &[Cause::Features(with_debug_swap)],
        &[Cause::ZeroFpu],
        &[Cause::ControlBits],
        &[Cause::ExtraVmsas(511), Cause::Model(CpuSignature::GENOA)],
    ];
    for chosen in (0..1u32 << planted.len()).filter(|chosen| chosen.count_ones() <= 2) {
        let [in_file_order, native, debug_swap, zero_fpu, control_bits, extra] =
            std::array::from_fn(|index| chosen >> index & 1 == 1);
        let mut vmsas = vec![Vmsa { cr4: if control_bits { 0x40 } else { 0 }, ..filed }];
        vmsas.resize(if extra { 512 } else { 1 }, Vmsa { rdx: 0xa1_0f10, ..Vmsa::at_reset() });
        for vmsa in &mut vmsas {
            vmsa.sev_features.set(SevFeatures::DEBUG_SWAP, debug_swap);
            if zero_fpu {
                vmsa.mxcsr = 0;
                vmsa.x87_fcw = 0;
            }
        }
        let launched = file(in_file_order, &vmsas);
        let digest = match native {
            true => Launches::read(&launched, ZeroPages::Native).unwrap().plan(Loader::File).measure(),
            false => reference_digest(&launched, SNP_MASK),
        };
        let found = explain(filed, digest).unwrap();
        let causes = planted.iter().enumerate().filter(|(index, _)| chosen >> index & 1 == 1);
        assert_eq!(found.causes, Vec::from_iter(causes.flat_map(|(_, causes)| *causes).copied()));
        let loader = if in_file_order { Loader::File } else { Loader::Qemu };
        let zero_pages = if native { ZeroPages::Native } else { ZeroPages::Normal };
        assert_eq!(found.launch, (chosen < 4).then_some(Launch::Igvm(loader, zero_pages)));
    }
}

#[test]
fn a_host_that_resets_the_fpu_is_found_and_other_code_is_not() {
    let filed = Vmsa { mxcsr: 0, x87_fcw: 0, ..Vmsa::at_reset() };
    let digest = |vmsa| reference_digest(&file(false, &[vmsa]), SNP_MASK);
    assert_eq!(explain(filed, digest(Vmsa::at_reset())).unwrap().causes, [Cause::ResetFpu]);
    assert_eq!(explain(filed, digest(Vmsa { rip: 1, ..filed })), None);
}
