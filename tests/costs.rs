//! What a guest costs in events, counted in the emulator's trace. `--nocapture` shows the figures.

use crate::harness::Folder;
use igvm_images::GuestImage;
use std::collections::BTreeSet;
use vm::Parts;

/// A write to this unused port leaves a line in the trace.
const MARK: &str =
    "#include <sys/io.h>\nint main(void) { return ioperm(0x5f0, 1, 1) || (outb(0, 0x5f0), 0); }";
const MARK_IN_TRACE: &str = "IOIO (0x7b) 0x5f0";

/// A record for each 2 MiB, and one for each page of a 2 MiB whose pages differ.
const CHUNK_BYTES: usize = 16;
const LEAF_BYTES: usize = 512;

fn count(trace: &str, events: &[&str]) -> usize {
    trace.lines().filter(|line| events.iter().any(|event| line.contains(event))).count()
}

fn switches(trace: &str) -> usize {
    count(trace, &["RUN_VMPL"])
}

fn rmp_instructions(trace: &str) -> usize {
    count(trace, &["PVALIDATE", "RMPADJUST"])
}

/// The switches until the guest's first instruction, those until it has its memory, and the RMP instructions.
fn launch(trace: &str) -> [usize; 3] {
    let started = trace.find(" VMPL2: ").unwrap();
    let validated = trace.rfind("Size2M RDX 0x1: ").unwrap();
    let granted = validated + trace[validated..].find("RUN_VMPL").unwrap();
    [switches(&trace[..started]), switches(&trace[..granted]), rmp_instructions(&trace[..granted])]
}

/// Every 2 MiB that an instruction on a small page has touched may need a leaf.
fn most_state(boot: &str, memory_mib: usize) -> usize {
    let chunk = |line: &str| {
        let (before, _) = line.split_once(" Size4K RDX")?;
        Some(u64::from_str_radix(before.rsplit_once(" 0x")?.1, 16).ok()? >> 21)
    };
    let mixed = boot.lines().filter_map(chunk).collect::<BTreeSet<_>>().len();
    assert!(mixed > 0);
    (memory_mib / 2 * CHUNK_BYTES + mixed * LEAF_BYTES) * 1024 / memory_mib
}

#[test]
fn a_launch_takes_few_switches_and_instructions_and_a_report_no_request_to_the_hardware() {
    let folder = Folder::new();
    let elf = Parts::open().unwrap().elf("nested-guest", "sample-guest").unwrap();
    folder.compile(MARK, "mark", &[]);
    let sizes = [8, 256, 2560];
    let images = sizes.map(|mib| (format!("{mib}.igvm"), GuestImage::new(&elf, mib << 20).build().unwrap()));
    let files = images.each_ref().map(|(name, image)| (name.as_str(), image.as_slice()));
    let script = "set -e; for image in 8 256 2560; do ./mark; nsvsm guest run $image.igvm; done; ./mark";
    let options =
        ["--memory", "2814M", "--append", "memmap=2432M%256M-1+0x4e53", "--trace", "trace", "--copy", "mark"];
    assert_eq!(folder.in_l1(&options, &files, script).exits(0).stdout.matches("Measurement").count(), 3);

    let trace = folder.text("trace");
    let parts: Vec<_> = trace.split(MARK_IN_TRACE).collect();
    let [boot, small, usual, large, _] = parts[..] else { panic!("{} marks", parts.len() - 1) };
    let [base, usual_cost, large_cost] = [small, usual, large].map(launch);
    for (mib, [started, ready, instructions]) in sizes.into_iter().zip([base, usual_cost, large_cost]) {
        println!(
            "{mib} MiB: {started} switches to start, {ready} with its memory; {instructions} RMP instructions"
        );
    }
    let further = (large_cost[2] - usual_cost[2]) as f64 / ((sizes[2] - sizes[1]) / 2) as f64;
    println!("{further:.2} RMP instructions for each further 2 MiB");
    assert!(further <= 8.0);
    assert!(usual_cost[0] <= 64 && (0..3).all(|index| large_cost[index] <= 10 * usual_cost[index]));

    let requests = [small, usual, large].map(|run| count(run, &["GUEST_REQUEST"]));
    println!("Requests to the AMD-SP for three nested reports: {requests:?}");
    assert_eq!(requests[1..], [0, 0]);
    assert!(count(boot, &["GUEST_REQUEST"]) + requests[0] > 0);

    let state = most_state(boot, 2814);
    println!("Page records of a booted L1: at most {state} bytes for each GiB");
    assert!(state <= 128 << 10);
}
