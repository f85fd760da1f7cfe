//! One emulated chip: its id, its keys and its certificates.

use crate::authority::seeded;
use crate::{Authority, Endorsement, Model, Role};
use rand_core::{OsRng, RngCore};
use sha2::{Digest, Sha256};
use snp_abi::cert_table;
use snp_abi::report::TcbVersion;
use x509_cert::Certificate;
use x509_cert::der::Decode;
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes};

const MAGIC: [u8; 16] = *b"snp test chip\0\0\0";
const VERSION: u32 = 1;

/// A saved chip is this, the three certificates, and the SHA-256 of all that.
#[derive(Clone, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    magic: [u8; 16],
    version: U32,
    id: [u8; 64],
    tcb: [u8; 8],
    vcek_scalar: [u8; 48],
    secret: [u8; 32],
    certificate_sizes: [U32; 3],
}

/// The identity of an emulated chip, under a test root of its own. All but a [`Chip::sibling`] are Milans.
#[derive(Clone, PartialEq, Eq)]
pub struct Chip {
    model: &'static Model,
    header: Header,
    /// The VCEK, the ASK and the ARK.
    certificates: [Vec<u8>; 3],
}

/// Why saved bytes are not a [`Chip`].
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant has its message")]
pub enum LoadError {
    #[error("it is not a saved chip identity")]
    Foreign,
    #[error("it is a chip identity of version {0}, and only version {VERSION} is known")]
    Version(u32),
    #[error("the chip identity is cut short or damaged")]
    Damaged,
}

impl Chip {
    /// A new chip under RSA keys of AMD's size. This takes seconds, so save the result.
    pub fn generate() -> Self {
        let mut seed = [0; 32];
        OsRng.fill_bytes(&mut seed);
        Self::from_seed(&seed, Authority::AMD_KEY_BITS)
    }

    /// The same chip for the same arguments.
    ///
    /// RSA keys of 1024 bits keep a test quick, but a verifier needs 2048.
    pub fn from_seed(seed: &[u8], rsa_bits: usize) -> Self {
        let mut chip = Self::uncertified(Model::MILAN, seed);
        let certificates = chip.certify(seed, rsa_bits);
        chip.header.certificate_sizes = certificates.each_ref().map(|der| (der.len() as u32).into());
        Self { certificates, ..chip }
    }

    /// The chip of another model that follows from this one, with an id, keys and a root of its own.
    ///
    /// `certificates` gets a function that makes the VCEK, the ASK and the ARK. That takes as long as
    /// [`Self::generate`], and they hold no secret, so it may answer with those of an earlier call.
    pub fn sibling<E>(
        &self,
        model: &'static Model,
        certificates: impl FnOnce(&dyn Fn() -> [Vec<u8>; 3]) -> Result<[Vec<u8>; 3], E>,
    ) -> Result<Self, E> {
        let seed = [format!("sibling {:?}", model.product).as_bytes(), &self.secret()].concat();
        let root = Certificate::from_der(self.ark_der());
        let rsa_bits = root.map_or(Authority::AMD_KEY_BITS, |root| root.signature.bit_len());
        let chip = Self::uncertified(model, &seed);
        Ok(Self { certificates: certificates(&|| chip.certify(&seed, rsa_bits))?, ..chip })
    }

    fn uncertified(model: &'static Model, seed: &[u8]) -> Self {
        let mut rng = seeded(seed);
        let mut id = [0; 64];
        let mut secret = [0; 32];
        rng.fill_bytes(&mut id[..model.id_bytes]);
        rng.fill_bytes(&mut secret);
        // snpguest takes an id that begins with 02 or 04 for DER, and panics.
        id[0] |= 0x80;
        let header = Header {
            magic: MAGIC,
            version: VERSION.into(),
            id,
            tcb: model.tcb,
            vcek_scalar: p384::SecretKey::random(&mut rng).to_bytes().into(),
            secret,
            certificate_sizes: Default::default(),
        };
        Self { model, header, certificates: Default::default() }
    }

    fn certify(&self, seed: &[u8], rsa_bits: usize) -> [Vec<u8>; 3] {
        let Model { product, root_serial, id_bytes, .. } = *self.model;
        let ark = Authority::numbered_root(&format!("TEST-ARK-{product:?}"), root_serial, rsa_bits, seed);
        let ask =
            ark.subordinate(&format!("TEST-SEV-{product:?}"), root_serial + 1, Role::Intermediate, seed);
        let contents = Endorsement::vcek(product, self.tcb(), &self.id()[..id_bytes]);
        let vcek = ask.endorse(&self.vcek().public_key(), &contents);
        [vcek, ask.certificate().to_vec(), ark.certificate().to_vec()]
    }

    pub(crate) fn vcek(&self) -> p384::SecretKey {
        p384::SecretKey::from_slice(&self.vcek_scalar()).expect("the scalar is a key's")
    }

    /// The bytes that [`Self::load`] reads. They hold the private keys in the clear.
    ///
    /// # Panics
    ///
    /// On a sibling, which is made again from the chip that it follows from.
    pub fn save(&self) -> Vec<u8> {
        assert_eq!(self.model, Model::MILAN);
        let mut bytes = [self.header.as_bytes(), &self.certificates.concat()].concat();
        bytes.extend(Sha256::digest(&bytes));
        bytes
    }

    /// Accepts only the very bytes that [`Self::save`] would write.
    pub fn load(bytes: &[u8]) -> Result<Self, LoadError> {
        let after_magic = bytes.strip_prefix(&MAGIC).ok_or(LoadError::Foreign)?;
        let version = u32::from_le_bytes(*after_magic.first_chunk().ok_or(LoadError::Damaged)?);
        if version != VERSION {
            return Err(LoadError::Version(version));
        }
        let (header, mut rest) = Header::read_from_prefix(bytes).map_err(|_| LoadError::Damaged)?;
        let certificates = header
            .certificate_sizes
            .map(|size| rest.split_off(..size.get() as usize).unwrap_or_default().to_vec());
        let chip = Self { model: Model::MILAN, header, certificates };
        if chip.save() == bytes { Ok(chip) } else { Err(LoadError::Damaged) }
    }

    /// Which processor it is.
    pub fn model(&self) -> &'static Model {
        self.model
    }

    /// The CHIP_ID of its reports.
    pub fn id(&self) -> [u8; 64] {
        self.header.id
    }

    /// The TCB that the VCEK is certified for.
    pub fn tcb(&self) -> TcbVersion {
        TcbVersion { bytes: self.header.tcb }
    }

    /// The VCEK's private P-384 scalar, big-endian.
    pub fn vcek_scalar(&self) -> [u8; 48] {
        self.header.vcek_scalar
    }

    /// The root of its derived keys.
    pub fn secret(&self) -> [u8; 32] {
        self.header.secret
    }

    /// The leaf, which certifies [`Self::vcek_scalar`].
    pub fn vcek_der(&self) -> &[u8] {
        &self.certificates[0]
    }

    /// The intermediate, which signs the VCEK.
    pub fn ask_der(&self) -> &[u8] {
        &self.certificates[1]
    }

    /// The self-signed root.
    pub fn ark_der(&self) -> &[u8] {
        &self.certificates[2]
    }

    /// The ARK, as a verifier's user would name it.
    pub fn root_pem(&self) -> String {
        crate::pem(self.ark_der())
    }

    /// The three certificates as the host's answer to an extended guest request, unpadded.
    pub fn certificate_table(&self) -> Vec<u8> {
        crate::certificate_table(&[
            (cert_table::VCEK, self.vcek_der()),
            (cert_table::ASK, self.ask_der()),
            (cert_table::ARK, self.ark_der()),
        ])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seed_fixes_the_chip() {
        assert!(Chip::from_seed(b"one", 1024) == Chip::from_seed(b"one", 1024));
        assert_ne!(Chip::from_seed(b"one", 1024).ark_der(), Chip::from_seed(b"two", 1024).ark_der());
    }

    /// Users pin these roots and seal data to these secrets, and no file holds either.
    #[test]
    fn siblings_never_change_and_share_no_key() {
        let milan = Chip::from_seed(b"one", 1024);
        let [genoa, turin] = [Model::GENOA, Model::TURIN]
            .map(|model| milan.sibling(model, |make| Ok::<_, ()>(make())).unwrap());
        assert!(milan.secret() != genoa.secret() && genoa.secret() != turin.secret());
        assert!(milan.vcek_scalar() != genoa.vcek_scalar() && genoa.vcek_scalar() != turin.vcek_scalar());
        let digests = [milan, genoa, turin].map(|chip| {
            format!("{:.16x}", Sha256::digest([&chip.secret()[..], &chip.certificate_table()].concat()))
        });
        assert_eq!(digests, ["A", "B", "C"]);
    }

    #[test]
    fn only_an_intact_file_loads() {
        let chip = Chip::from_seed(b"saved", 1024);
        let saved = chip.save();
        assert!(Chip::load(&saved).unwrap() == chip);
        for index in 0..saved.len() {
            let mut changed = saved.clone();
            changed[index] ^= 2;
            assert!(Chip::load(&changed).is_err() && Chip::load(&saved[..index]).is_err(), "byte {index}");
        }
        let later = [&MAGIC[..], &2u32.to_le_bytes()].concat();
        assert_eq!(Chip::load(&later).err(), Some(LoadError::Version(2)));
    }
}
