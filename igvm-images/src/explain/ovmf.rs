//! The search for a plain OVMF's launch.

use super::cause::{Cause, Explanation, Found, Launch};
use super::search::{HashedVmsa, MAX_VCPUS, Reported, after, distinct, features};
use crate::ovmf::Ovmf;
use crate::{Error, KernelHashes, OvmfLaunch, Plan, VmmType};
use snp_abi::PAGE_SIZE;
use snp_abi::digest::Measurement;
use std::iter::repeat;

const VMMS: [VmmType; 5] =
    [VmmType::Qemu, VmmType::QemuLegacy, VmmType::Ec2, VmmType::Ec2Legacy, VmmType::Gce];

impl Reported {
    /// Looks for the launch of `firmware` that was reported, starting from the one that was expected.
    pub fn explain_ovmf(&self, firmware: &[u8], given: &OvmfLaunch) -> Result<Explanation, Error> {
        let ovmf = Ovmf::parse(firmware)?;
        let plan = Plan::from_ovmf(firmware, given)?;
        let (flash, rest) = plan.pages.split_at(firmware.len() / PAGE_SIZE);
        let flash = after(Plan::default().measure(), flash);
        let most = given.vcpus.max(MAX_VCPUS);
        let kernels = kernels(given.kernel);
        let vmms = distinct([given.vmm].into_iter().chain(VMMS));

        let mut found = None;
        for ((kernel, causes), &vmm) in kernels.iter().flat_map(|kernel| repeat(kernel).zip(&vmms)) {
            let launch = OvmfLaunch { vmm, kernel: *kernel, ..*given };
            let mut sections = Plan::default();
            launch.push_sections(&ovmf, &mut sections)?;
            if let Some((launch, digest)) = self.vcpus(&ovmf, after(flash, &sections.pages), &launch, most) {
                let causes = [differences(given, &launch), causes.clone()].concat();
                found = Some(Found { digest, causes, launch: Some(Launch::Ovmf(launch)) });
                break;
            }
        }

        let mut suspects = vec![Cause::Vcpus(most)];
        suspects.extend(self.signatures(given.signature).into_iter().map(Cause::Model));
        suspects.extend(features(given.guest_features).into_iter().map(Cause::Features));
        suspects.extend(vmms.into_iter().map(Cause::Vmm));
        suspects.extend(distinct(kernels.into_iter().flat_map(|(_, causes)| causes)));
        let may_have_kernel = given.kernel.is_none() && ovmf.hash_table.is_some();
        Ok(Explanation { predicted: after(flash, rest), found, suspects, may_have_kernel })
    }

    /// Tries every kind and number of vCPUs after the pages whose digest is `pages`.
    fn vcpus(
        &self,
        ovmf: &Ovmf,
        pages: Measurement,
        launch: &OvmfLaunch,
        most: u16,
    ) -> Option<(OvmfLaunch, Measurement)> {
        let mut signatures = self.signatures(launch.signature);
        if !launch.vmm.measures_signature() {
            signatures.truncate(1);
        }
        features(launch.guest_features).into_iter().find_map(|guest_features| {
            signatures.iter().find_map(|&signature| {
                let launch = OvmfLaunch { guest_features, signature, ..*launch };
                let [first, further] =
                    [None, Some(ovmf.ap_entry)].map(|at| HashedVmsa::new(&launch.vmsa(at)));
                let (count, digest) = self.reach(first.after(pages), &further, most - 1)?;
                Some((OvmfLaunch { vcpus: count + 1, ..launch }, digest))
            })
        })
    }
}

/// `given`, and what is left of it if the host leaves something out.
fn kernels(given: Option<KernelHashes>) -> Vec<(Option<KernelHashes>, Vec<Cause>)> {
    let mut all = vec![(given, Vec::new())];
    let Some(hashes) = given else { return all };
    for (kernel, causes) in [
        (None, vec![Cause::NoKernelHashes]),
        (Some(hashes.without_initrd()), vec![Cause::NoInitrd]),
        (Some(hashes.without_command_line()), vec![Cause::NoCommandLine]),
        (Some(hashes.without_initrd().without_command_line()), vec![Cause::NoInitrd, Cause::NoCommandLine]),
    ] {
        if all.iter().all(|(known, _)| *known != kernel) {
            all.push((kernel, causes));
        }
    }
    all
}

/// The values of `real` that are not those of `given`, the kernel apart.
fn differences(given: &OvmfLaunch, real: &OvmfLaunch) -> Vec<Cause> {
    let values = |launch: &OvmfLaunch| {
        let OvmfLaunch { vcpus, signature, guest_features, vmm, kernel: _ } = *launch;
        [Cause::Vcpus(vcpus), Cause::Model(signature), Cause::Features(guest_features), Cause::Vmm(vmm)]
    };
    values(real).into_iter().filter(|value| !values(given).contains(value)).collect()
}
