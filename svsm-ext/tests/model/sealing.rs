//! Which derived keys outlast an update of the SVSM and the guest, and who else can get them.

use crate::firmware;
use snp_abi::firmware::Status;
use snp_abi::message::{KeyFields, KeyRequest, KeyResponse, MessageType};
use snp_abi::report::{GuestPolicy, TcbVersion};
use snp_abi::sealing::SecurityVersions;
use std::collections::HashSet;
use svsm_model::{Channel, Guest, Options, Refusal, Signing, Vm};
use zerocopy::IntoBytes;

type Key = Result<[u8; 32], Refusal>;

/// An SVSM, and a guest under it.
#[derive(Clone)]
struct Release {
    svsm: Options,
    guest: Guest,
    guest_signing: Option<Signing>,
    host_data: [u8; 32],
}

/// Signed images with these security versions. Each version has a digest of its own.
fn release(svsm: u32, guest: u32) -> Release {
    let signing = |id_key, svn| Some(Signing { id_key, author_key: None, family: 3, image: 4, svn });
    Release {
        svsm: Options { svsm_version: svsm as u8, svsm_signing: signing(1, svsm), ..Options::default() },
        guest: Guest { code: guest.into(), ..Guest::new(0) },
        guest_signing: signing(2, guest),
        host_data: [0; 32],
    }
}

impl Release {
    fn with(&self, change: impl FnOnce(&mut Self)) -> Self {
        let mut changed = self.clone();
        change(&mut changed);
        changed
    }

    fn svsm_block(&mut self) -> &mut Signing {
        self.svsm.svsm_signing.as_mut().unwrap()
    }

    fn guest_block(&mut self) -> &mut Signing {
        self.guest_signing.as_mut().unwrap()
    }

    fn boot(&self) -> Running {
        let vm = Vm::boot(self.svsm.clone());
        self.guest.prepare(vm.cpu(0)).unwrap();
        match self.guest_signing {
            Some(signing) => signing.finish(&vm, &self.guest, self.host_data).unwrap(),
            None => self.guest.finish(vm.cpu(0)).unwrap(),
        }
        Running { channel: Channel::open(&self.guest, vm.cpu(0)).unwrap(), vm }
    }

    fn default_key(&self) -> [u8; 32] {
        self.boot().key(KeyRequest::default()).unwrap()
    }
}

struct Running {
    vm: Vm,
    channel: Channel,
}

impl Running {
    fn key(&mut self, request: KeyRequest) -> Key {
        let request = KeyRequest { vmpl: self.channel.vmpl.into(), ..request };
        let response = self.channel.request(self.vm.cpu(0), MessageType::KEY_REQUEST, request.as_bytes());
        response.map(|response: KeyResponse| response.key)
    }

    fn versions(&mut self) -> Option<SecurityVersions> {
        SecurityVersions::from_report(&self.channel.report(self.vm.cpu(0), [0; 64]).unwrap())
    }

    /// The keys for every choice of fields, with each version up to 3 and with none for the SVSM.
    fn every_key(&mut self) -> HashSet<[u8; 32]> {
        let numbers = (0..=4).flat_map(|high| (0..=3).map(move |low| high << 16 | low));
        let requests = numbers.flat_map(|guest_svn| {
            (0..64).map(move |bits| KeyRequest { fields: KeyFields(bits), guest_svn, ..Default::default() })
        });
        let keys: HashSet<_> = requests.filter_map(|request| self.key(request).ok()).collect();
        assert!(!keys.is_empty());
        keys
    }
}

fn naming(svsm: u32, guest: u32) -> KeyRequest {
    let guest_svn = SecurityVersions::new(svsm, guest).unwrap().to_field();
    KeyRequest { fields: KeyFields::GUEST_SVN, guest_svn, ..KeyRequest::default() }
}

#[test]
fn signed_images_get_the_keys_of_older_versions_and_never_of_newer_ones() {
    let pairs: Vec<_> = (0..3).flat_map(|svsm| (0..3).map(move |guest| (svsm, guest))).collect();
    let defaults: Vec<_> = pairs.iter().map(|&(svsm, guest)| release(svsm, guest).default_key()).collect();
    assert_eq!(defaults.iter().collect::<HashSet<_>>().len(), pairs.len());
    for &(svsm, guest) in &pairs {
        let mut running = release(svsm, guest).boot();
        assert_eq!(running.versions(), SecurityVersions::new(svsm, guest));
        let within_reach = running.every_key();
        for (&(then_svsm, then_guest), key) in pairs.iter().zip(&defaults) {
            let is_older = then_svsm <= svsm && then_guest <= guest;
            let expected = if is_older { Ok(*key) } else { firmware(Status::INVALID_PARAM) };
            assert_eq!(running.key(naming(then_svsm, then_guest)), expected);
            assert_eq!(within_reach.contains(key), is_older);
        }
    }
}

#[test]
fn an_update_that_keeps_the_security_versions_keeps_the_default_key() {
    let updated = release(2, 2).with(|it| {
        it.svsm.svsm_version = 77;
        it.svsm.guest_vmpls = &[snp_abi::Vmpl::Vmpl3];
        it.guest.code = 99;
    });
    assert_eq!(updated.default_key(), release(2, 2).default_key());
}

#[test]
fn another_signer_family_image_or_policy_gets_none_of_the_keys() {
    let keys = release(2, 2).boot().every_key();
    let changes: [fn(&mut Release); 13] = [
        |it| it.svsm_block().id_key = 9,
        |it| it.svsm_block().author_key = Some(1),
        |it| it.svsm_block().family = 9,
        |it| it.svsm_block().image = 9,
        |it| it.svsm.policy |= GuestPolicy::DEBUG,
        |it| it.svsm.svsm_signing = None,
        |it| it.guest_block().id_key = 9,
        |it| it.guest_block().author_key = Some(2),
        |it| it.guest_block().family = 9,
        |it| it.guest_block().image = 9,
        |it| it.guest.policy |= GuestPolicy::DEBUG,
        |it| it.guest_signing = None,
        |it| it.host_data = [9; 32],
    ];
    for (index, change) in changes.into_iter().enumerate() {
        assert!(release(3, 3).with(change).boot().every_key().is_disjoint(&keys), "change {index}");
    }
}

#[test]
fn an_author_key_lets_the_id_keys_change() {
    let signed_by = |id_key, author| {
        let release = release(1, 1).with(|it| {
            *it.svsm_block() = Signing { id_key, author_key: Some(author), ..*it.svsm_block() };
            *it.guest_block() = Signing { id_key, author_key: Some(author), ..*it.guest_block() };
        });
        release.default_key()
    };
    assert_eq!(signed_by(1, 7), signed_by(2, 7));
    assert_ne!(signed_by(1, 7), signed_by(1, 8));
}

#[test]
fn a_request_that_names_only_the_guests_version_is_bound_to_the_running_svsms() {
    let as_on_hardware = KeyRequest { guest_svn: 1, ..naming(0, 0) };
    assert_eq!(release(2, 2).boot().key(as_on_hardware), Ok(release(2, 1).default_key()));
    let unselected = KeyRequest { fields: KeyFields::empty(), ..naming(1, 1) };
    assert_eq!(release(2, 2).boot().key(unselected), Ok(release(2, 2).default_key()));
}

#[test]
fn keys_stay_bound_to_both_digests_unless_both_images_are_signed() {
    let measured = KeyRequest { fields: KeyFields::MEASUREMENT, ..KeyRequest::default() };
    let too_high = u32::from(SecurityVersions::MAX) + 1;
    for (pair, request) in [
        (release(1, 1).with(|it| it.svsm.svsm_signing = None), KeyRequest::default()),
        (release(1, 1).with(|it| it.guest_signing = None), KeyRequest::default()),
        (release(1, 1).with(|it| it.svsm.svsm_signing.as_mut().unwrap().image = 0), KeyRequest::default()),
        (release(1, 1).with(|it| it.guest_signing.as_mut().unwrap().image = 0), KeyRequest::default()),
        (release(too_high, 1), KeyRequest::default()),
        (release(1, too_high), KeyRequest::default()),
        (release(1, 1), measured),
    ] {
        let mut running = pair.boot();
        let key = running.key(request).unwrap();
        assert_eq!(running.versions().is_some(), request == measured);
        assert_eq!(pair.boot().key(request), Ok(key));
        for updated in [pair.with(|it| it.svsm.svsm_version = 77), pair.with(|it| it.guest.code = 99)] {
            assert!(!updated.boot().every_key().contains(&key));
        }
    }
}

#[test]
fn a_key_that_names_a_tcb_outlasts_an_update_of_the_platform() {
    let tcb = |microcode| TcbVersion { bytes: [3, 0, 0, 0, 0, 0, 8, microcode] };
    let at = |microcode| {
        let fields = KeyFields::GUEST_SVN | KeyFields::TCB_VERSION;
        KeyRequest { fields, tcb_version: tcb(microcode), ..naming(1, 1) }
    };
    let mut old = release(1, 1).with(|it| it.svsm.tcb = tcb(115)).boot();
    let mut new = release(2, 2).with(|it| it.svsm.tcb = tcb(116)).boot();
    assert_eq!(new.key(at(115)), Ok(old.key(at(115)).unwrap()));
    assert_ne!(new.key(at(116)).unwrap(), old.key(at(115)).unwrap());
    assert_eq!(old.key(at(116)), firmware(Status::INVALID_PARAM));
}

#[test]
fn a_host_that_withholds_the_amd_sp_gets_no_weaker_key() {
    let mut running = release(1, 1).boot();
    running.vm.set_amd_sp_answers(false);
    assert_eq!(running.key(KeyRequest::default()), firmware(Status::HWERROR_PLATFORM));
}

/// Users' data is sealed under these derivations.
#[test]
fn the_derivations_never_change() {
    let unsigned = release(1, 1).with(|it| it.guest_signing = None);
    let starts =
        [unsigned, release(1, 1)].map(|it| u64::from_be_bytes(*it.default_key().first_chunk().unwrap()));
    assert_eq!(starts, [0x7b28_0ccf_5b4d_2392, 0x4e20_45ae_e8f6_e9c8]);
}

#[test]
fn a_request_may_name_the_vcek_and_no_vlek() {
    let mut running = release(1, 1).boot();
    let mut key =
        |select: u32| running.key(KeyRequest { root_key_select: select << 1, ..Default::default() });
    assert_eq!(key(1), Ok(release(1, 1).default_key()));
    assert_eq!(key(2), firmware(Status::INVALID_KEY));
}
