//! Damaged input gives an error of its own, and never a panic.

use crate::samples::{self, SECTIONS, generated};
use igvm_images::{Error, FileInfo, Launches, Plan, Signer, SvsmImage, ZeroPages};
use p384::ecdsa::SigningKey;
use rand_chacha::ChaCha8Rng;
use rand_core::{RngCore, SeedableRng};

fn error(file: &[u8]) -> Error {
    Plan::from_igvm(file).unwrap_err()
}

fn headers_end(file: &[u8]) -> usize {
    let word = |at: usize| u32::from_le_bytes(file[at..at + 4].try_into().unwrap()) as usize;
    word(8) + word(12)
}

/// Changes a file of format 1 and makes its checksum right again.
pub fn edited(file: &[u8], edit: impl FnOnce(&mut [u8])) -> Vec<u8> {
    let end = headers_end(file);
    let mut file = file.to_vec();
    edit(&mut file);
    file[20..24].fill(0);
    let checksum = crc32fast::hash(&file[..end]);
    file[20..24].copy_from_slice(&checksum.to_le_bytes());
    file
}

#[test]
fn each_kind_of_damage_has_its_own_error() {
    let file = generated(0);
    assert_eq!(error(b""), Error::NotIgvm);
    assert_eq!(error(&samples::svsm_elf()), Error::NotIgvm);
    assert_eq!(error(&samples::native_only()), Error::NotSnp);
    assert_eq!(error(&edited(&file, |file| file[4] = 3)), Error::UnsupportedVersion(3));
    assert!(matches!(error(&[file.as_slice(), b"more"].concat()), Error::Corrupt(_)));
    for length in (4..200).chain([headers_end(&file), file.len() - 1]) {
        assert!(matches!(error(&file[..length]), Error::Truncated { .. }), "{length}");
    }
    for offset in 20..headers_end(&file) {
        let mut flipped = file.clone();
        flipped[offset] ^= 0x10;
        assert_eq!(error(&flipped), Error::BadChecksum, "{offset}");
    }
    // The header after two platforms and the policy.
    let directive = 24 + 3 * 24;
    assert_eq!(error(&edited(&file, |file| file[directive] = 0xff)), Error::UnsupportedHeader(0x3ff));
}

#[test]
fn a_platform_that_is_cut_short_is_noticed_after_that_of_snp_too() {
    let file = samples::with_parameters(1);
    // The last header, which inserts the area, becomes a platform of 12 bytes. The padding stays.
    let last = headers_end(&file) - 24;
    let damaged = edited(&file, |file| file[last..last + 8].copy_from_slice(&[1, 0, 0, 0, 12, 0, 0, 0]));
    assert!(error(&damaged).to_string().contains("type 0x1 is too short"));
    assert_eq!(FileInfo::read(&damaged).unwrap_err(), error(&damaged));
}

#[test]
fn a_file_may_ask_for_256_parameters() {
    assert_eq!(Plan::from_igvm(&samples::with_parameters(256)).unwrap().pages.len(), 1);
    assert_eq!(error(&samples::with_parameters(257)), Error::TooManyParameters);
}

/// Each input gets a right checksum, or hardly any would come far.
#[test]
fn fuzz_igvm() {
    let signer = Signer::new(SigningKey::random(&mut ChaCha8Rng::seed_from_u64(1)));
    let small = samples::with_parameters(3);
    let seeds = [generated(2), signer.sign(&small).unwrap(), small];
    fuzzing::files(&seeds, |input| {
        let has_headers = input.len() >= 24 && (24..=input.len()).contains(&headers_end(input));
        let file = if has_headers { edited(input, |_| ()) } else { input.into() };
        let info = FileInfo::read(&file);
        let Ok(mut plan) = Plan::from_igvm(&file) else { return false };
        assert!(info.is_ok());
        // A few bytes can ask for gigabytes of zeros, which take seconds to measure.
        if plan.pages.len() < 1000 {
            let launches = Launches::read(&file, ZeroPages::Normal).unwrap();
            let _ = (plan.kvm_problems(), launches.qemu_problems());
            if input.len() % 16 == 0
                && let Ok(signed) = signer.sign(&file)
            {
                assert_eq!(Plan::from_igvm(&signed).unwrap().pages, plan.pages);
            }
        }
        let _ = plan.fill_parameters(1, &[]);
        true
    });
}

#[test]
fn damaged_firmware_and_executables_never_panic() {
    let mut random = ChaCha8Rng::seed_from_u64(2);
    let mut refused = 0;
    for round in 0..600 {
        let mut elf = samples::svsm_elf();
        let mut ovmf = samples::ovmf(&SECTIONS, 0);
        let part = match round % 3 {
            0 => &mut elf[..],
            1 => &mut ovmf[0x2000..0x2064],
            _ => &mut ovmf[0x3f80..],
        };
        part[random.next_u32() as usize % part.len()] ^= [1, 0x80][round % 2];
        refused += usize::from(SvsmImage::new(&elf, &ovmf).plan().is_err());
    }
    assert!((100..600).contains(&refused), "{refused}");
}

#[test]
fn headers_with_a_right_checksum_and_wrong_contents_never_panic() {
    let mut random = ChaCha8Rng::seed_from_u64(1);
    let file = generated(2);
    let signer = Signer::new(SigningKey::random(&mut random));
    let mut read = 0;
    let mut refused = 0;
    for round in 0..3000 {
        let damaged = edited(&file, |bytes| {
            let offset = 8 + random.next_u32() as usize % (headers_end(&file) - 8);
            bytes[offset] = [0, 0xff, 0x80, random.next_u32() as u8][round % 4];
        });
        let info = FileInfo::read(&damaged);
        let Ok(mut plan) = Plan::from_igvm(&damaged) else {
            refused += 1;
            continue;
        };
        read += 1;
        assert!(info.is_ok() && !plan.kvm_problems().is_empty());
        assert!(!Launches::read(&damaged, ZeroPages::Normal).unwrap().qemu_problems().is_empty());
        if round % 25 == 0
            && plan.pages.len() < 1000
            && let Ok(signed) = signer.sign(&damaged)
        {
            assert_eq!(Plan::from_igvm(&signed).unwrap().pages, plan.pages, "round {round}");
        }
        let _ = plan.fill_parameters(1, &[]);
    }
    assert!(read > 300 && refused > 300, "{read} read, {refused} refused");
}
