//! The state file on a disk that loses power, fails and is tampered with.

use snp_abi::program::{MAX_STATE, Role};
use snp_abi::report::{AttestationReport, KeyInfo};
use snp_abi::state::{FILE_SIZE, Header, SECTOR, slot_offset};
use snp_abi::termination::Termination;
use std::cell::{Cell, RefCell};
use svsm_ext::Unavailable;
use svsm_logic::state::{Buffer, Change, Chip, Disk, Keys, Store};
use zerocopy::{FromBytes, IntoBytes};

type States = [Vec<u8>; 2];

/// A disk with a write cache. It fails for good after `steps` more sectors and flushes.
struct Drive {
    durable: RefCell<Vec<u8>>,
    cached: RefCell<Vec<(usize, Vec<u8>)>>,
    steps: Cell<usize>,
}

impl Drive {
    fn with(contents: Vec<u8>) -> Self {
        Self { durable: contents.into(), cached: RefCell::default(), steps: usize::MAX.into() }
    }

    fn blank() -> Self {
        let mut contents = vec![0; FILE_SIZE];
        Header::blank().write_to_prefix(&mut contents).unwrap();
        Self::with(contents)
    }

    fn step(&self) -> Result<(), Unavailable> {
        self.steps.set(self.steps.get().checked_sub(1).ok_or(Unavailable)?);
        Ok(())
    }

    /// The contents after a loss of power, in which the cached sectors that `kept` has a bit for reached the disk.
    fn after_loss(&self, kept: usize) -> Vec<u8> {
        let mut contents = self.durable.borrow().clone();
        for (_, (offset, sector)) in
            self.cached.borrow().iter().enumerate().filter(|(n, _)| kept >> (n % 64) & 1 == 1)
        {
            contents[*offset..][..SECTOR].copy_from_slice(sector);
        }
        contents
    }
}

impl Disk for Drive {
    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<(), Unavailable> {
        bytes.copy_from_slice(self.durable.borrow().get(offset..offset + bytes.len()).ok_or(Unavailable)?);
        Ok(())
    }

    fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), Unavailable> {
        assert!(offset.is_multiple_of(SECTOR) && bytes.len().is_multiple_of(SECTOR));
        bytes.chunks(SECTOR).enumerate().try_for_each(|(index, sector)| {
            self.step().map(|()| self.cached.borrow_mut().push((offset + index * SECTOR, sector.into())))
        })
    }

    fn flush(&self) -> Result<(), Unavailable> {
        self.step()?;
        self.durable.replace(self.after_loss(!0));
        self.cached.take();
        Ok(())
    }
}

/// An image: who it is, and its security version.
struct Image(u8, u32);

const IMAGE: Image = Image(1, 0);

impl Keys for Image {
    fn running_version(&self) -> u32 {
        self.1
    }

    fn derive(&self, version: u32) -> Result<[u8; 32], Unavailable> {
        assert!(version <= self.1, "the hardware would refuse it");
        Ok([self.0 << 4 | version as u8; 32])
    }

    fn nonce(&self) -> Result<[u8; 12], Unavailable> {
        thread_local!(static COUNT: Cell<u8> = 0.into());
        Ok([COUNT.replace(COUNT.get() + 1); 12])
    }
}

/// It is full of what an earlier, longer state left.
fn buffer(state: &[u8]) -> Box<Buffer> {
    let mut buffer: Box<Buffer> = vec![b'#'; MAX_STATE].try_into().unwrap();
    buffer[..state.len()].copy_from_slice(state);
    buffer
}

fn open(drive: &Drive, image: &Image) -> Result<(Store, States), Termination> {
    let mut buffers = [buffer(&[]), buffer(&[])];
    let (store, sizes) = Store::open(drive, image, buffers.each_mut().map(|buffer| &mut **buffer))?;
    assert!(drive.cached.borrow().is_empty());
    Ok((store, [0, 1].map(|index| buffers[index][..sizes[index]].to_vec())))
}

fn read(contents: Vec<u8>, image: &Image) -> Result<States, Termination> {
    open(&Drive::with(contents), image).map(|(_, states)| states)
}

fn commit(store: &mut Store, drive: &Drive, image: &Image, roles: &[Role], states: &States) -> bool {
    let mut buffers = states.each_ref().map(|state| buffer(state));
    let changes = Role::ALL.into_iter().zip(&mut buffers).filter(|(role, _)| roles.contains(role));
    let changes = changes.map(|(role, buffer)| Change { role, buffer, size: states[role as usize].len() });
    store.commit(drive, image, &mut changes.collect::<Vec<_>>()).is_ok()
}

fn states(tpm: u8, variables: u8) -> States {
    [vec![tpm; 700], vec![variables; 512]]
}

/// The file after one boot.
fn stored(image: &Image, states: &States) -> Vec<u8> {
    let drive = Drive::blank();
    let (mut store, found) = open(&drive, image).unwrap();
    assert!(found.iter().all(Vec::is_empty) && commit(&mut store, &drive, image, &Role::ALL, states));
    drive.after_loss(0)
}

#[test]
fn a_loss_of_power_at_any_moment_leaves_the_old_state_or_the_new() {
    let history =
        [(&Role::ALL[..], states(1, 2)), (&[Role::Tpm], states(3, 2)), (&[Role::Variables], states(3, 4))];
    for steps in 0.. {
        let drive = Drive::blank();
        let (mut store, mut acknowledged) = open(&drive, &IMAGE).unwrap();
        drive.steps.set(steps);
        let interrupted = history.iter().find(|(roles, next)| {
            let is_stored = commit(&mut store, &drive, &IMAGE, roles, next);
            is_stored.then(|| acknowledged.clone_from(next)).is_none()
        });
        for kept in 0..1 << drive.cached.borrow().len() {
            let found = read(drive.after_loss(kept), &IMAGE).unwrap();
            assert!(found == acknowledged || interrupted.is_some_and(|(_, next)| found == *next), "{steps}");
        }
        if interrupted.is_none() {
            return assert_eq!((steps, acknowledged), (15, states(3, 4)));
        }
        // The disk may have either header by now, so no slot is safe to write.
        drive.steps.set(usize::MAX);
        assert!(!commit(&mut store, &drive, &IMAGE, &Role::ALL, &states(5, 6)));
        assert_eq!(drive.steps.get(), usize::MAX);
    }
}

#[test]
fn any_damage_is_refused_and_never_taken_for_an_older_or_a_new_state() {
    let drive = Drive::with(stored(&IMAGE, &states(1, 2)));
    let (mut store, _) = open(&drive, &IMAGE).unwrap();
    assert!(commit(&mut store, &drive, &IMAGE, &Role::ALL, &states(3, 4)));
    let whole = drive.after_loss(0);
    let live = Role::ALL.map(|role| slot_offset(role, 0));
    let damaged = |change: &dyn Fn(&mut Vec<u8>)| {
        let mut contents = whole.clone();
        change(&mut contents);
        read(contents, &IMAGE).unwrap_err()
    };
    for offset in (0..SECTOR).step_by(3).chain([live[0], live[0] + 699, live[1], live[1] + 511]) {
        assert_eq!(damaged(&|file| file[offset] ^= 1), Termination::SVSM_STATE_DAMAGED, "{offset}");
    }
    let older = slot_offset(Role::Tpm, 1);
    assert_eq!(
        damaged(&|file| file.copy_within(older..older + 700, live[0])),
        Termination::SVSM_STATE_DAMAGED
    );
    assert_eq!(damaged(&|file| file.fill(0)), Termination::SVSM_STATE_DAMAGED);
    assert_eq!(damaged(&|file| file[0x20..SECTOR].fill(0)), Termination::SVSM_STATE_DAMAGED);
    assert_eq!(damaged(&|file| file.truncate(live[1])), Termination::SVSM_STATE_DISK);
    assert_eq!(read(whole, &IMAGE), Ok(states(3, 4)));
}

#[test]
fn a_host_that_mends_the_checksum_cannot_mix_two_states() {
    use sha2::Digest;
    let first = stored(&IMAGE, &states(1, 2));
    let mut file = stored(&IMAGE, &states(3, 4));
    let mut forge = |change: &dyn Fn(&mut Header)| {
        let (mut header, _) = Header::read_from_prefix(&file).unwrap();
        change(&mut header);
        header.checksum = sha2::Sha384::digest(&header.as_bytes()[..0x1d0]).into();
        header.write_to_prefix(&mut file).unwrap();
        let slot = slot_offset(Role::Tpm, 1);
        file[slot..][..700].copy_from_slice(&first[slot..][..700]);
        read(file.clone(), &IMAGE)
    };
    let part = Header::read_from_prefix(&first).unwrap().0.parts[0];
    assert_eq!(forge(&|header| header.parts[0] = part), Err(Termination::SVSM_STATE_FOREIGN));
    assert_eq!(forge(&|header| header.version = 2), Err(Termination::SVSM_STATE_NEWER));
}

#[test]
fn the_host_sees_nothing_of_a_state_or_of_what_lay_after_it() {
    let file = stored(&IMAGE, &[vec![b'#'; 700], vec![b'#'; MAX_STATE]]);
    assert!(!file.windows(8).any(|window| window == b"########"));
    assert_eq!(read(file, &IMAGE).unwrap()[1].len(), MAX_STATE);
}

#[test]
fn an_update_takes_the_state_over_and_no_other_image_opens_it() {
    let drive = Drive::with(stored(&Image(1, 1), &states(1, 2)));
    assert_eq!(open(&drive, &Image(2, 1)).err(), Some(Termination::SVSM_STATE_FOREIGN));
    let update = Image(1, 2);
    let (mut store, found) = open(&drive, &update).unwrap();
    assert!(found == states(1, 2) && commit(&mut store, &drive, &update, &Role::ALL, &found));
    assert_eq!(read(drive.after_loss(0), &update), Ok(found));
    assert_eq!(open(&drive, &Image(1, 1)).err(), Some(Termination::SVSM_STATE_NEWER));
}

#[test]
fn the_key_follows_only_the_signer_that_the_digest_names() {
    let signed =
        AttestationReport { id_key_digest: [1; 48], image_id: [7; 16], guest_svn: 3, ..Default::default() };
    let by_author = AttestationReport { author_key_digest: [2; 48], key_info: KeyInfo::AUTHOR_KEY, ..signed };
    let versions = |report| [0, 1, 2].map(|signer| Chip::signed_version(&report, &[signer; 48]));
    assert_eq!(versions(signed), [None, Some(3), None]);
    assert_eq!(versions(by_author), [None, None, Some(3)]);
    assert_eq!(versions(AttestationReport { image_id: [0; 16], ..signed }), [None; 3]);
    assert_eq!(versions(AttestationReport { id_key_digest: [0; 48], ..signed }), [None; 3]);
}
