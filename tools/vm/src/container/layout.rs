//! How an app's files and ports reach L1: the disks, the network cards, and the job that joins them up.

use crate::{Disk, Job, Machine, VIRTIO};
use anyhow::{Context, Result, ensure};
use container_abi::{GUEST_FILE, INITDATA_FILE, ROOT_FILE};
use container_run::{App, Publish, Settings};
use std::collections::BTreeSet;
use std::fmt::Write;
use std::fs::{self, File};
use std::path::Path;

/// QEMU's user network has its gateway at .2, which is also this machine's loopback, and its name server at .3. L1 must
/// answer callers there, so the way out is another card's, on which that address is closed.
const CALLERS: &str = "10.0.3";
const WAY_OUT: &str = "10.0.2";
/// The one place among the callers that L1 can connect to.
const BROKER: &str = "100:443";

/// `scratch` is a folder for the scratch disk.
pub fn arrange(machine: &mut Machine, app: &App, settings: &Settings, scratch: &Path) -> Result<Job> {
    let description = app.initdata.description();
    let Settings { memory, cpus, challenge, publish, scratch_disk, broker } = settings;
    let mut script = format!("set -e\n: >{ROOT_FILE}\n");
    let mut options = format!("--memory {}M --cpus {cpus} --nonce {}", memory >> 20, hex::encode(challenge));
    machine.disks.push(Disk { path: app.root.clone(), qcow2: false, read_only: true });
    if let Some(size) = description.scratch {
        let path = scratch_disk.clone().unwrap_or_else(|| scratch.join("scratch"));
        if scratch_disk.is_none() {
            File::create(&path)
                .and_then(|file| file.set_len(size))
                .context("cannot make the scratch disk")?;
        }
        machine.disks.push(Disk { path, qcow2: false, read_only: false });
        options += " --scratch-disk /dev/vdb";
    }

    let mut cards = Vec::new();
    if !publish.is_empty() || broker.is_some() {
        let mut backend = String::from("restrict=on");
        for Publish { address, port, .. } in publish {
            ensure!(address.is_ipv4(), "outside L1, a port can be published only at an IPv4 address");
            write!(backend, ",hostfwd=tcp:{address}-{CALLERS}.15:{port}")?;
        }
        for port in BTreeSet::from_iter(publish.iter().map(|publish| publish.port)) {
            write!(options, " --publish {CALLERS}.15:{port}:{port}")?;
        }
        if let Some(broker) = broker {
            // QEMU starts a program for each connection. Its other way to forward carries only one.
            let dial = format!("/proc/{}/exe container dial {broker}", std::process::id());
            write!(backend, ",guestfwd=tcp:{CALLERS}.{BROKER}-cmd:{dial}")?;
            write!(options, " --broker {CALLERS}.{BROKER}")?;
        }
        cards.push((CALLERS, backend));
    }
    cards.extend(description.network.then(|| (WAY_OUT, "restrict=off".into())));
    if !cards.is_empty() {
        script += "for module in /lib/modules/network/*; do insmod $module; done\n";
    }
    for (index, (network, backend)) in cards.iter().enumerate() {
        let backend = format!("user,id=net{index},ipv6=off,net={network}.0/24,{backend}");
        let device = format!("virtio-net-pci,netdev=net{index},romfile=,{VIRTIO}");
        machine.qemu_arguments.extend(["-netdev", &backend, "-device", &device].map(Into::into));
        writeln!(script, "ip address add {network}.15/24 dev eth{index}; ip link set eth{index} up")?;
    }
    if description.network {
        writeln!(
            script,
            "ip route add default via {WAY_OUT}.2; echo nameserver {WAY_OUT}.3 >/etc/resolv.conf"
        )?;
        writeln!(script, "ip route add prohibit {WAY_OUT}.2")?;
    }

    let mut job = Job::new(format!("{script}exec nsvsm container relay --root /dev/vda {options} ."));
    job.add_file(App::LABEL_FILE, App::label(app.kind).into())?;
    job.add_file(INITDATA_FILE, app.initdata.text().into())?;
    job.add_file(GUEST_FILE, fs::read(app.folder.join(GUEST_FILE)).context("cannot read the app's guest")?)?;
    Ok(job)
}
