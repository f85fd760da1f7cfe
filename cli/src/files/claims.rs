//! Which files this process reads and writes.

use crate::failure::{Failure, OrBadInput};
use anyhow::anyhow;
use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, Mutex, PoisonError};

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Input,
    Output,
}

/// A file by what it is and by where it is. Either may be unknown.
#[derive(Default)]
pub struct Identity {
    inode: Option<(u64, u64)>,
    place: Option<PathBuf>,
}

struct Claim {
    identity: Identity,
    role: Role,
    name: PathBuf,
    /// Keeps a replaced file's inode number from going to another.
    _pin: Option<File>,
}

static CLAIMS: Mutex<Vec<Claim>> = Mutex::new(Vec::new());

/// Inputs of every command that has an output.
static OWN_FILES: LazyLock<Vec<Claim>> = LazyLock::new(|| {
    let input =
        |name: PathBuf| Claim { identity: Identity::of_path(&name), role: Role::Input, name, _pin: None };
    vm::Parts::own_files().into_iter().map(input).collect()
});

/// Where `path` leads, even if nothing is there yet.
pub fn destination(path: &Path) -> io::Result<PathBuf> {
    let mut path = std::path::absolute(path)?;
    for _ in 0..confine::MAX_LINKS {
        let Some((folder, name)) = path.parent().zip(path.file_name()) else { return Ok(path) };
        let folder = folder.canonicalize()?;
        match folder.join(name).read_link() {
            Ok(target) => path = folder.join(target),
            Err(_) => return Ok(folder.join(name)),
        }
    }
    Err(io::Error::other("it leads through too many links"))
}

impl Identity {
    /// Pipes, terminals and `/dev/null` hold nothing that a write could destroy, and so have none.
    pub fn of_file(metadata: &Metadata) -> Self {
        let stores = metadata.is_file() || metadata.file_type().is_block_device();
        Self { inode: stores.then(|| (metadata.dev(), metadata.ino())), place: None }
    }

    pub fn of_path(path: &Path) -> Self {
        match path.metadata().map(|metadata| Self::of_file(&metadata)) {
            Ok(Self { inode: None, .. }) => Self::default(),
            found => Self { place: destination(path).ok(), ..found.unwrap_or_default() },
        }
    }

    /// Two outputs would be mixed there.
    pub fn of_standard_output(metadata: &Metadata) -> Self {
        Self { place: Some("-".into()), ..Self::of_file(metadata) }
    }

    fn is(&self, other: &Self) -> bool {
        (self.inode.is_some() && self.inode == other.inode)
            || (self.place.is_some() && self.place == other.place)
    }
}

fn check(claims: &[Claim], identity: &Identity, role: Role, name: &Path) -> Result<(), Failure> {
    let clashes = |claim: &&Claim| [role, claim.role].contains(&Role::Output) && claim.identity.is(identity);
    let own = if role == Role::Output { &OWN_FILES[..] } else { &[] };
    let Some(other) = own.iter().chain(claims).find(clashes) else { return Ok(()) };
    let [name, other_name] = [name, &other.name].map(Path::display);
    Err(match (role, other.role) {
        (Role::Output, Role::Output) => {
            anyhow!("{other_name} and {name} are one file, and two things would go there")
        }
        (Role::Output, Role::Input) => anyhow!("writing {name} would overwrite an input, {other_name}"),
        (Role::Input, _) => anyhow!("writing {other_name} would overwrite an input, {name}"),
    })
    .or_bad_input()
}

/// Notes a file, unless that would have one written over another.
pub fn claim(identity: Identity, role: Role, name: &Path) -> Result<(), Failure> {
    let mut claims = CLAIMS.lock().unwrap_or_else(PoisonError::into_inner);
    check(&claims, &identity, role, name)?;
    let pin = identity.inode.and(identity.place.as_ref()).and_then(|place| File::open(place).ok());
    claims.push(Claim { identity, role, name: name.into(), _pin: pin });
    Ok(())
}

/// Notes an input that something else reads, such as QEMU.
pub fn protect(path: &Path) -> Result<(), Failure> {
    claim(Identity::of_path(path), Role::Input, path)
}

/// Notes the file behind a standard stream that carries a workload's bytes.
pub fn protect_stream(stream: &File) -> Result<(), Failure> {
    claim(Identity::of_file(&stream.metadata()?), Role::Input, "a standard stream's file".as_ref())
}

/// Fails if `path` is an input. This is for a file that is appended to, and read again later.
pub fn refuse_input(path: &Path) -> Result<(), Failure> {
    let claims = CLAIMS.lock().unwrap_or_else(PoisonError::into_inner);
    check(&claims, &Identity::of_path(path), Role::Output, path)
}
