//! Relocatable Linux images. `scripts/soak-guests` has the large and the many.

use crate::harness::{Folder, assert_contains};
use vm::StockGuest;

/// It waits for the disk to change, so that replicas overlap.
const JOB: &str = r#"echo "$(nproc) $(grep -c 'System RAM' /proc/iomem) $(awk '/MemTotal/ { print int($2 / 102400) }' /proc/meminfo)"
[ ! -e /dev/vda ] || until dd if=/dev/vda bs=512 count=1 iflag=direct 2>/dev/null | grep -q go; do sleep 1; done"#;

/// The replicas start at the same moment. The second has most of its memory above 4 GiB.
const SCRIPT: &str = r#"truncate -s 1M disk
nsvsm guest run vmpl.igvm --disk disk:ro --evidence 1.json >1.log 2>&1 &
first=$!
nsvsm guest run vmpl.igvm --disk disk:ro --evidence 2.json --memory 600M --cpus 2 >2.log 2>&1 &
until [ -s 1.log ] && [ -s 2.log ]; do kill -0 $first $! && sleep 1 || exit; done
echo "at-once=$(nsvsm guest list | grep -c igvm)"
echo "no-room=$(nsvsm guest run vmpl.igvm --memory 4G 2>&1)"
echo go | dd of=disk conv=notrunc 2>/dev/null
wait $! && wait $first || exit
nsvsm guest run --keyed keyed.igvm --evidence 3.json --memory 400M >3.log 2>&1 || exit
for guest in 1 2 3; do
    echo "machine-$guest=$(cat $guest.log)"
    echo "evidence-$guest=$(xargs -0 echo <$guest.json | tr -d '\n')"
done
echo "after=$(nsvsm guest status | grep Pool)""#;

#[test]
fn replicas_run_at_once_on_different_machines_and_meet_one_policy() {
    let folder = Folder::new();
    folder.write("job", JOB);
    let options = ["--relocatable", "--job", "job", "--evidence", "--append", StockGuest::QUICK];
    folder.linux_image("vmpl.igvm", &options).exits(0);
    folder.linux_image("keyed.igvm", &[&options[..], &["--keyed"]].concat()).exits(0);
    let boot = "--host nested --memory 3G --copy vmpl.igvm --copy keyed.igvm";
    let run = folder.in_l1(&Vec::from_iter(boot.split(' ')), &[], SCRIPT).exits(0);

    // The vCPUs, the ranges of RAM with the slice, and its size in hundreds of MiB.
    assert_eq!(["machine-1", "machine-2", "machine-3"].map(|it| run.value(it)), ["1 2 2", "2 3 5", "1 2 3"]);
    assert_eq!(run.value("at-once"), "2");
    assert_contains(run.value("no-room"), "needs 4096 MiB");
    assert_contains(run.value("no-room"), "1192 of 2048 MiB are free");
    assert_contains(run.value("after"), "2048 of 2048 MiB are free");

    let parts = vm::Parts::open().unwrap();
    folder.write("svsm.igvm", parts.svsm_image().unwrap());
    let svsm = igvm_images::Plan::from_igvm(&folder.read("svsm.igvm")).unwrap();
    folder.write("root.pem", parts.emulator(svsm).unwrap().root_pem());
    let nsvsm = |command: &str| folder.nsvsm(&Vec::from_iter(command.split(' '))).exits(0);
    nsvsm("attest policy svsm.igvm vmpl.igvm -o vmpl.toml");
    nsvsm("attest policy svsm.igvm keyed.igvm --allow-keyed -o keyed.toml");
    for (evidence, kind) in [("evidence-1", "vmpl"), ("evidence-2", "vmpl"), ("evidence-3", "keyed")] {
        folder.write("evidence", run.value(evidence));
        nsvsm(&format!("attest verify evidence --policy {kind}.toml --trust-root root.pem --any-challenge"));
    }
}
