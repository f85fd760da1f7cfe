//! The Linux guest of `nsvsm demo`.
//!
//! The nonce must stay out of the measured image, so it goes in on a small disk, and the evidence comes
//! back on the same.

use anyhow::Result;
use igvm_images::LinuxImage;
use nsvsm_vm::{Parts, StockGuest};
use std::{env, fs};

const IN_GUEST: &str = r#"dmesg
nonce=$(head -c 128 /dev/vda) && nsvsm attest request --nonce "$nonce" >/dev/vda
"#;

pub fn image(parts: &Parts) -> Result<Vec<u8>> {
    let stock = StockGuest::prepare(parts)?;
    let (kernel, initrd) =
        (fs::read(stock.kernel())?, stock.initramfs(&env::current_exe()?, Some(IN_GUEST))?);
    let mut image = LinuxImage::new(&kernel);
    (image.initrd, image.append) = (&initrd, StockGuest::QUICK);
    Ok(image.build()?)
}

/// L1's command. It prints the evidence, and the guest's console goes to standard error.
pub fn command(image: &str, nonce: &str) -> String {
    format!(
        "printf {nonce} >disk && truncate -s 64K disk &&
         nsvsm guest run {image} --nonce {nonce} --disk disk >&2 && grep -q links disk && tr -d '\\0' <disk"
    )
}
