//! The `keyed` guests of `nsvsm demo`: OVMF and Linux, alone or under an SVSM of their own.
//!
//! Their kernel and initramfs come through fw_cfg, unmeasured, so the nonce can be part of the initramfs.
//! The evidence comes back on a small disk.

use anyhow::Result;
use igvm_images::Plan;
use nested_guest_abi::POOL_KERNEL_ARGUMENT;
use nsvsm_vm::{Job, Parts, StockGuest, StockL1};
use snp_abi::digest::PageType;
use std::{env, fs};

pub const CPUS: u16 = 2;

const KEYED_IMAGE: &str = "keyed.igvm";

/// Plain OVMF, with a VMSA for each vCPU.
pub fn ovmf_image(parts: &Parts) -> Result<Vec<u8>> {
    let mut plan = Plan::from_ovmf(&parts.ovmf()?, CPUS)?;
    // IGVM has no such type, so these become measured pages of zeros.
    let blank = plan.pages.iter_mut().filter(|page| page.page_type == PageType::ZERO);
    blank.for_each(|page| page.page_type = PageType::NORMAL);
    Ok(plan.to_igvm()?)
}

/// L1's job, which runs `image` and has Linux in it attest.
pub fn keyed(parts: &Parts, image: Vec<u8>, nonce: &str) -> Result<Job> {
    let stock = StockGuest::prepare(parts)?;
    let script = format!("echo \"$(nproc) CPUs\"; nsvsm attest request --nonce {nonce} >/dev/vda");
    let initrd = stock.initramfs(&env::current_exe()?, Some(&script))?;
    let options = format!("--cpus {CPUS} --append '{}'", StockGuest::QUICK);
    job(&stock, image, initrd, &options, nonce)
}

/// L1's job, which runs the SVSM's image again, and has Linux in it launch `innermost`.
pub fn three_level(parts: &Parts, l1: &StockL1, innermost: &[u8], nonce: &str) -> Result<Job> {
    let stock = StockGuest::prepare(parts)?;
    let script = format!(
        "nsvsm guest run /guest.igvm --nonce {nonce} --evidence /evidence && cat /evidence >/dev/vda"
    );
    let initrd = [
        stock.initramfs(&env::current_exe()?, Some(&script))?,
        l1.driver_archive(&[("guest.igvm", innermost)])?,
    ];
    let options = format!("--memory 416M --append '{} {POOL_KERNEL_ARGUMENT}'", StockGuest::QUICK);
    job(&stock, parts.svsm_image()?, initrd.concat(), &options, nonce)
}

/// It prints the evidence, and the guest's console goes to standard error.
fn job(stock: &StockGuest, image: Vec<u8>, initrd: Vec<u8>, options: &str, nonce: &str) -> Result<Job> {
    let mut job = Job::new(format!(
        "truncate -s 64K disk &&
         nsvsm guest run --keyed {KEYED_IMAGE} --kernel kernel --initrd initrd --disk disk --nonce {nonce} \
         {options} >&2 && grep -q links disk && tr -d '\\0' <disk"
    ));
    job.add_file(KEYED_IMAGE, image)?;
    job.add_file("kernel", fs::read(stock.kernel())?)?;
    job.add_file("initrd", initrd)?;
    Ok(job)
}
