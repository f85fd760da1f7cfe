//! The app's secrets: from its broker, through L1, into files in memory.

use crate::system::mount;
use crate::{attest, link, root};
use anyhow::{Context, Result};
use container_abi::{Initdata, SecretName, Secrets, Statement, protocol};
use rustix::mount::{MountFlags, mount_move, mount_remount};
use std::fs::{self, DirBuilder, File};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use wire::kbs::{Client, Session};

/// Where they wait in the container's root, since the way to their own folder may lead through the image's links.
const WAITING: &str = "/dev/secrets";

/// Proves this guest to the app's broker. The token reports on the policy of `name`.
pub async fn introduce(initdata: &Initdata, name: Option<&SecretName>) -> Result<Session> {
    let secrets = initdata.description().secrets.as_ref().context("the app was built with no broker")?;
    let link = link::asynchronous(link::connect(protocol::BROKER)?)?;
    let client = Client::connect(link, &secrets.broker_key).await?;
    client.introduce(name, |binding| attest::evidence(initdata, Statement::Key(binding))).await
}

/// Fetches all that the description names.
pub fn fetch(initdata: &Initdata, Secrets { names, .. }: &Secrets) -> Result<()> {
    let folder = format!("{}{WAITING}", root::FOLDER);
    let plain = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    // The scratch disk is swap.
    mount("tmpfs", &folder, plain, "mode=755,noswap")?;
    wire::block_on(async {
        let Some(first) = names.first() else { return Ok(()) };
        let mut session = introduce(initdata, Some(first)).await.context("cannot get the secrets")?;
        for name in names {
            let secret =
                session.secret(name).await.with_context(|| format!("cannot get the secret {name}"))?;
            store(&Path::new(&folder).join(name.as_str()), &secret).context("cannot store the secrets")?;
        }
        Ok(())
    })?;
    Ok(mount_remount(&folder, plain | MountFlags::BIND | MountFlags::RDONLY, "")?)
}

/// As under Docker, each of the workload's users can read it: images commonly start as root and then drop it.
fn store(path: &Path, secret: &[u8]) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o755).create(path.parent().context("it has no folder")?)?;
    Ok(File::options().write(true).create_new(true).mode(0o444).open(path)?.write_all(secret)?)
}

/// Puts them where the workload looks. The caller is inside the container's root.
pub fn reveal() -> Result<()> {
    fs::create_dir_all(Secrets::FOLDER)?;
    mount_move(WAITING, Secrets::FOLDER)?;
    Ok(fs::remove_dir(WAITING)?)
}
