//! The search for an IGVM file's launch.

use super::cause::{Cause, Explanation, Found, Launch};
use super::search::{HashedVmsa, MAX_VCPUS, Reported, after, distinct, features};
use crate::kvm::{self, registers};
use crate::{
    CpuSignature, Error, Launches, Loader, OvmfLaunch, Plan, PlannedPage, VmmType, VmsaPlacement, ZeroPages,
};
use snp_abi::digest::Measurement;
use snp_abi::vmsa::Vmsa;

impl Reported {
    /// Looks for the launch of `file` that was reported, starting from the one that was expected.
    pub fn explain_igvm(
        &self,
        file: &[u8],
        loader: Loader,
        zero_pages: ZeroPages,
    ) -> Result<Explanation, Error> {
        let given = [Cause::Loader(loader), Cause::ZeroPages(zero_pages)];
        let mut tried: Vec<Vec<PlannedPage>> = Vec::new();
        let mut predicted = None;
        let mut suspects = Vec::new();
        let mut found = None;
        for zero_pages in distinct([zero_pages, ZeroPages::Normal, ZeroPages::Native]) {
            let launches = Launches::read(file, zero_pages)?;
            for loader in distinct([loader, Loader::Qemu, Loader::File]) {
                let plan = launches.plan(loader);
                let choices = [Cause::Loader(loader), Cause::ZeroPages(zero_pages)];
                suspects.extend(choices);
                if found.is_some() || tried.contains(&plan.pages) {
                    continue;
                }
                tried.push(plan.pages.clone());
                let (pages, vmsas) = plan.pages.split_at(plan.pages.len() - rebuilt_vmsas(plan));
                let pages = after(Plan::default().measure(), pages);
                let as_filed = after(pages, vmsas);
                predicted.get_or_insert(as_filed);
                let vmsas: Vec<_> = vmsas.iter().map(registers).collect();
                suspects.extend(self.suspects_of_kvm(&vmsas));
                let reached = match self.digests.contains(&as_filed) {
                    true => Some((Vec::new(), as_filed)),
                    false => self.under_kvm(pages, &vmsas),
                };
                found = reached.map(|(of_kvm, digest)| Found {
                    digest,
                    launch: of_kvm.is_empty().then_some(Launch::Igvm(loader, zero_pages)),
                    causes: choices
                        .into_iter()
                        .filter(|choice| !given.contains(choice))
                        .chain(of_kvm)
                        .collect(),
                });
            }
        }
        let predicted = predicted.expect("the given launch is always tried");
        Ok(Explanation { predicted, found, suspects: distinct(suspects), may_have_kernel: false })
    }

    fn suspects_of_kvm(&self, vmsas: &[Vmsa]) -> Vec<Cause> {
        let Some(most) = most_extra(vmsas) else { return Vec::new() };
        let models = self.signatures(CpuSignature::MILAN).into_iter().map(Cause::Model);
        let changes = changes(&vmsas[0]).into_iter().flatten();
        [Cause::ExtraVmsas(most)].into_iter().chain(models).chain(changes).collect()
    }

    /// Tries what KVM can make of `vmsas`, which follow the pages whose digest is `pages`.
    fn under_kvm(&self, pages: Measurement, vmsas: &[Vmsa]) -> Option<(Vec<Cause>, Measurement)> {
        let most = most_extra(vmsas)?;
        changes(&vmsas[0]).into_iter().find_map(|mut causes| {
            let changed = |vmsa: &Vmsa| causes.iter().fold(*vmsa, changed);
            let digest =
                vmsas.iter().fold(pages, |digest, vmsa| HashedVmsa::new(&changed(vmsa)).after(digest));
            // A vCPU that the file does not describe is as after a reset, with the features of the others.
            let vmm = if causes.contains(&Cause::ZeroFpu) { VmmType::QemuLegacy } else { VmmType::Qemu };
            let reset =
                OvmfLaunch { guest_features: changed(&vmsas[0]).sev_features, vmm, ..OvmfLaunch::new(1) };
            let (signature, (count, digest)) =
                self.signatures(reset.signature).into_iter().find_map(|signature| {
                    let extra = HashedVmsa::new(&OvmfLaunch { signature, ..reset }.vmsa(None));
                    Some((signature, self.reach(digest, &extra, most)?))
                })?;
            if count > 0 {
                causes.extend([Cause::ExtraVmsas(count), Cause::Model(signature)]);
            }
            Some((causes, digest))
        })
    }
}

/// How many pages at the end of `plan` are VMSAs that KVM builds anew. L1 takes a nested guest's as they are.
fn rebuilt_vmsas(plan: &Plan) -> usize {
    let is_rebuilt =
        |page: &&PlannedPage| page.vcpu.is_some() && VmsaPlacement::of(page) == VmsaPlacement::Fixed;
    if plan.role().is_nested() { 0 } else { plan.pages.iter().rev().take_while(is_rebuilt).count() }
}

/// How many VMSAs to try after these. `None` if there are none for KVM to build, or too many to try changing them.
fn most_extra(vmsas: &[Vmsa]) -> Option<u16> {
    MAX_VCPUS.checked_sub(vmsas.len().try_into().ok()?).filter(|_| !vmsas.is_empty())
}

/// Every combination of the changes that have an effect on `first`, the boot vCPU's VMSA. The first is empty.
fn changes(first: &Vmsa) -> Vec<Vec<Cause>> {
    let features = features(first.sev_features).into_iter().map(Cause::Features).collect();
    let mut combinations = vec![Vec::new()];
    for alternatives in [features, vec![Cause::ZeroFpu, Cause::ResetFpu], vec![Cause::ControlBits]] {
        let before = combinations.clone();
        for cause in alternatives.into_iter().filter(|cause| changed(*first, cause) != *first) {
            combinations.extend(before.iter().map(|causes| [causes.as_slice(), &[cause]].concat()));
        }
    }
    combinations
}

fn changed(vmsa: Vmsa, cause: &Cause) -> Vmsa {
    let reset = Vmsa::at_reset();
    match *cause {
        Cause::Features(sev_features) => Vmsa { sev_features, ..vmsa },
        Cause::ZeroFpu => Vmsa { mxcsr: 0, x87_fcw: 0, ..vmsa },
        Cause::ResetFpu => Vmsa { mxcsr: reset.mxcsr, x87_fcw: reset.x87_fcw, ..vmsa },
        Cause::ControlBits => kvm::rebuilt(vmsa),
        _ => vmsa,
    }
}
