//! Comparing, signing and checking.

use crate::samples::{SNP_MASK, generated, reference_digest, svsm_plan};
use igvm::{IgvmDirectiveHeader, IgvmFile};
use igvm_images::{IdentityError, Loader, Plan, PlannedPage, Signer};
use p384::ecdsa::SigningKey;
use snp_abi::image::{KERNEL_START, VCPU_COUNT_PAGE};
use snp_abi::vmsa::{LAUNCH_VMSA_GPA, SevFeatures, Vmsa};
use snp_abi::{Gpa, Vmpl};
use zerocopy::FromBytes;

fn changed(change: impl FnOnce(&mut Plan)) -> Plan {
    let mut plan = svsm_plan(|_| {}).unwrap();
    change(&mut plan);
    plan
}

fn with_vmsa(change: impl FnOnce(&mut Vmsa)) -> Plan {
    changed(|plan| {
        let page = plan.pages.last_mut().unwrap();
        let mut vmsa = Vmsa::read_from_bytes(page.contents()).unwrap();
        change(&mut vmsa);
        *page = PlannedPage::vmsa(page.frame, 0, &vmsa);
    })
}

fn in_memory(address: u64, change: impl FnOnce(&mut Vmsa)) -> Plan {
    let mut plan = with_vmsa(change);
    plan.pages.last_mut().unwrap().frame = Gpa(address).frame();
    plan
}

fn and_vcpu_1(mut plan: Plan, address: Gpa, features: u64) -> Plan {
    let vmsa = Vmsa { sev_features: SevFeatures(features), ..Vmsa::at_reset() };
    plan.pages.push(PlannedPage::vmsa(address.frame(), 1, &vmsa));
    plan
}

fn with_bytes(address: Gpa, offsets: &[usize]) -> Plan {
    changed(|plan| {
        let page = plan.pages.iter_mut().find(|page| page.frame == address.frame()).unwrap();
        let mut contents = *page.contents();
        offsets.iter().for_each(|offset| contents[*offset] = 7);
        page.set_contents(&contents);
    })
}

#[test]
fn a_difference_names_the_first_page_or_field() {
    let original = changed(|_| {});
    let cases = [
        (
            with_vmsa(|vmsa| vmsa.rdx = 0x1200),
            "in the VMSA at 0xfffffffff000, rdx is 0x0 in the first and 0x1200 in the second",
        ),
        (with_vmsa(|vmsa| vmsa.cs.limit = 1), "cs.limit is 0xffffffff in the first and 0x1 in the second"),
        (
            svsm_plan(|image| image.l1_vmpl = Vmpl::Vmpl2).unwrap(),
            "l1_vmpl is 0x1 in the first and 0x2 in the second",
        ),
        (
            with_bytes(KERNEL_START, &[9, 99]),
            "byte 0x9 is 0x0 in the first and 0x7 in the second; other bytes that differ in this page: 1",
        ),
        (
            changed(|plan| plan.pages.swap(3, 4)),
            "step 3: the first has a NORMAL page at 0x801000, the second a NORMAL page at 0x802000",
        ),
        (changed(|plan| drop(plan.pages.pop())), "the second no further page"),
    ];
    for (plan, ending) in cases {
        let difference = original.first_difference(&plan).unwrap();
        assert!(difference.to_string().ends_with(ending), "{difference}");
        let agreeing = original.trace().zip(plan.trace()).take_while(|(a, b)| a.1 == b.1).count();
        assert_eq!(difference.step, agreeing);
    }
    assert!(original.first_difference(&with_bytes(VCPU_COUNT_PAGE, &[0])).is_none());
}

#[test]
fn each_of_kvms_constraints_is_checked() {
    let cases = [
        (changed(|plan| plan.policy.0 = 0x1_0000), "lacks bit 17"),
        (changed(|plan| plan.policy.0 |= 1 << 40), "reserved bits"),
        (changed(|plan| plan.policy.0 |= 1 << 18), "migration agent"),
        (changed(|plan| plan.pages.rotate_right(1)), "follows a VMSA"),
        (changed(|plan| drop(plan.pages.pop())), "there must be VMSAs"),
        (in_memory(2 << 20, |_| {}), "is at 0x200000, on a 2 MiB boundary"),
        (in_memory(0x5000, |vmsa| vmsa.vmpl = 1), "is for VMPL1"),
        (in_memory(0x5000, |vmsa| vmsa.efer = 0), "SVME"),
        (and_vcpu_1(in_memory(0x5000, |_| {}), Gpa(0x5000), 9), "share the page at 0x5000"),
        (and_vcpu_1(in_memory(0x5000, |_| {}), LAUNCH_VMSA_GPA, 9), "either every VMSA"),
        (and_vcpu_1(changed(|_| {}), LAUNCH_VMSA_GPA, 1), "differ in SEV_FEATURES"),
        (with_vmsa(|vmsa| vmsa.cr4 = 0x20), "KVM makes it 0x60"),
        (with_vmsa(|vmsa| vmsa.cr0 = 0x11), "KVM makes it 0x31"),
        (with_vmsa(|vmsa| vmsa.efer = 0), "SVME"),
        (with_vmsa(|vmsa| vmsa.sev_features.0 = 8), "SNPActive"),
        (with_vmsa(|vmsa| vmsa.lstar = 1), "sets lstar"),
        (with_vmsa(|vmsa| vmsa.fpreg_xmm[1] = 1), "sets byte 0x471"),
    ];
    for (plan, problem) in cases {
        let problems = plan.kvm_problems();
        assert!(problems.len() == 1 && problems[0].contains(problem), "{problems:?}");
    }
    // KVM takes a VMSA in memory as it is, wherever the file has it.
    let mut untouched = in_memory(0x5000, |vmsa| *vmsa = Vmsa { lstar: 1, cr0: 1, cr4: 0, ..*vmsa });
    untouched.pages.rotate_right(1);
    assert_eq!(untouched.kvm_problems(), [""; 0]);
}

fn signer() -> Signer {
    let key = |byte| SigningKey::from_slice(&[byte; 48]).unwrap();
    let mut signer = Signer::new(key(1));
    signer.author_key = Some(key(2));
    signer.guest_svn = 5;
    signer.image_id = [6; 16];
    signer.loader = Loader::File;
    signer
}

#[test]
fn signing_adds_one_id_block_and_keeps_all_else() {
    for file in [generated(0), generated(1)] {
        let signed = signer().sign(&file).unwrap();
        let directives = |file| IgvmFile::new_from_binary(file, None).unwrap().directives().to_vec();
        let mut after = directives(&signed);
        let Some(IgvmDirectiveHeader::SnpIdBlock { ld, compatibility_mask, guest_svn, .. }) = after.pop()
        else {
            panic!("the last directive is no ID block");
        };
        assert!(after == directives(&file));
        assert_eq!((ld, compatibility_mask, guest_svn), (reference_digest(&file, SNP_MASK), SNP_MASK, 5));
        assert_eq!(Plan::from_igvm(&signed).unwrap().identity().unwrap().verify(), Ok(()));

        let other = Signer::new(SigningKey::from_slice(&[3; 48]).unwrap());
        assert!(signer().sign(&other.sign(&file).unwrap()).unwrap() == signed);
    }
}

#[test]
fn a_changed_id_block_or_policy_fails_its_signature() {
    let signed = Plan::from_igvm(&signer().sign(&generated(0)).unwrap()).unwrap();
    let verify = |change: fn(&mut igvm_images::IdBlock, &mut u64)| {
        let mut plan = signed.clone();
        change(plan.id_block.as_mut().unwrap(), &mut plan.policy.0);
        plan.identity().unwrap().verify().unwrap_err()
    };
    assert_eq!(verify(|_, policy| *policy |= 1 << 19), IdentityError::IdSignature);
    assert_eq!(verify(|block, _| block.ld[0] ^= 1), IdentityError::IdSignature);
    assert_eq!(verify(|block, _| block.guest_svn += 1), IdentityError::IdSignature);
    assert_eq!(verify(|block, _| block.id_key_signature.r_comp[60] = 1), IdentityError::IdSignature);
    assert_eq!(
        verify(|block, _| block.author_public_key = block.id_public_key),
        IdentityError::AuthorSignature
    );
    assert_eq!(verify(|block, _| block.version = 2), IdentityError::Version(2));
}
