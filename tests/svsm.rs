//! The SVSM's kernel on the emulator: other recipes and firmware, and hosts that lack something.

use crate::harness::{Folder, NSVSM, assert_contains, debian_ovmf, report};
use igvm_images::{GuestImage, Plan};
use nested_guest_abi::probe::Action;
use nested_guest_abi::{POOL, WINDOW_SIZE};
use nsvsm_attest::{Evidence, Link};
use snp_abi::ghcb::HypervisorFeatures;
use snp_abi::image::{BootParameters, PARAMETERS_PAGE, SVSM_BASE};
use snp_abi::termination::Termination;
use std::time::Duration;
use vm::{Host, Job, Machine, Parts, Session, StockL1};
use zerocopy::{FromBytes, IntoBytes};

/// Runs a job on an emulated host without some features. Returns its output or error, and the console.
fn without(
    features: HypervisorFeatures,
    image: &[u8],
    vcpus: u16,
    job: &Job,
) -> (Result<String, String>, String) {
    let parts = Parts::open().unwrap();
    let mut emulator = parts.emulator(Plan::from_igvm(image).unwrap()).unwrap();
    emulator.options.withheld_features = features.0;
    let mut machine = Machine::new(Host::Emulated(Box::new(emulator)));
    machine.vcpus = vcpus;
    machine.memory = StockL1::MIN_MEMORY;
    let mut console = Vec::new();
    let mut output = Vec::new();
    let mut errors = Vec::new();
    let mut session = Session::new(&machine);
    session.log = Box::new(&mut console);
    session.timeout = Some(Duration::from_secs(600));
    let l1 = StockL1::prepare(&parts, NSVSM.as_ref()).unwrap();
    let result = session.run(&l1, job, &mut output, &mut errors);
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    (result.map(|_| text(&[output, errors].concat())).map_err(|error| format!("{error:#}")), text(&console))
}

#[test]
fn a_missing_host_feature_is_named_to_the_host_and_on_the_console() {
    let image = Parts::open().unwrap().svsm_image().unwrap();
    for (feature, reason) in [
        (HypervisorFeatures::AP_CREATION, Termination::SVSM_NO_AP_CREATION),
        (HypervisorFeatures::RESTRICTED_INJECTION, Termination::SVSM_NO_RESTRICTED_INJECTION),
        (HypervisorFeatures::MULTI_VMPL, Termination::SVSM_NO_MULTI_VMPL),
        (HypervisorFeatures::APIC_ID_LIST, Termination::SVSM_NO_APIC_ID_LIST),
    ] {
        let (result, console) = without(feature, &image, 1, &Job::new("true"));
        assert_contains(result.unwrap_err().lines().next().unwrap(), &reason.to_string());
        assert_contains(&console, &format!("svsm: {reason}"));
    }
}

#[test]
fn unusable_boot_parameters_are_named() {
    let folder = Folder::new();
    let original = Plan::from_igvm(&Parts::open().unwrap().svsm_image().unwrap()).unwrap();
    let kernel_end = original.pages.iter().rfind(|page| page.vcpu.is_none()).unwrap().frame.start().0;
    let just_a_ghcb = kernel_end - SVSM_BASE.0 + (64 << 10);
    for (version, reason) in [(2, Termination::SVSM_BAD_IMAGE), (1, Termination::SVSM_OUT_OF_MEMORY)] {
        let mut plan = original.clone();
        let page = plan.pages.iter_mut().find(|page| page.frame == PARAMETERS_PAGE.frame()).unwrap();
        let mut contents = *page.contents();
        let (parameters, _) = BootParameters::read_from_prefix(&contents).unwrap();
        let changed = BootParameters { version, memory_size: just_a_ghcb, ..parameters };
        changed.write_to_prefix(&mut contents).unwrap();
        page.set_contents(&contents);
        folder.write("svsm.igvm", plan.to_igvm().unwrap());
        folder.in_l1(&["svsm.igvm"], &[], "true").exits(1).complains(&reason.to_string());
    }
}

#[test]
fn newer_ovmf_boots_at_vmpl2_and_a_spinning_guest_is_preempted_without_the_hv_timer() {
    let folder = Folder::new();
    let parts = Parts::open().unwrap();
    folder.write("newer.fd", debian_ovmf("forky", "ovmf-generic"));
    folder.write("r.toml", "version = 1\nl1_vmpl = 2\nlog_level = 'debug'\novmf = 'newer.fd'");
    folder.nsvsm(&["image", "build", "r.toml", "-o", "svsm.igvm"]).exits(0);

    let spin = hex::encode(Action::Spin.to_nonce(0));
    let mut job = Job::new(format!(
        "set -e
        echo 0 >/sys/devices/system/cpu/cpu1/online; echo alone=$(nproc)
        nsvsm guest run probe.igvm --nonce {spin} 2>&1 | grep -o 'just one online'
        echo 1 >/sys/devices/system/cpu/cpu1/online; echo again=$(nproc)
        taskset -p 1 $$ >/dev/null
        nsvsm guest run probe.igvm --nonce {spin} >spin.txt &
        until grep -qs spinning spin.txt; do kill -0 $!; usleep 100000; done
        sleep 1; kill -0 $!; echo beside=spinner"
    ));
    let probe = parts.elf("nested-guest", "probe-guest").unwrap();
    let mut probe = GuestImage::new(&probe, WINDOW_SIZE);
    probe.base = Some(POOL.start);
    job.add_file("probe.igvm", probe.build().unwrap()).unwrap();
    let (output, console) =
        without(HypervisorFeatures::RESTRICTED_INJECTION_TIMER, &folder.read("svsm.igvm"), 2, &job);
    assert_eq!(output.unwrap(), "alone=1\njust one online\nagain=2\nbeside=spinner\n");
    for line in ["L1 at VMPL2", "host features 0x37", "SEV: SNP running at VMPL2"] {
        assert_contains(&console, line);
    }
}

/// Defines `ask`, which gets one report from the SVSM with nothing but configfs-tsm.
const ASK_SVSM: &str = "
    request=/sys/kernel/config/tsm/report/test
    mkdir $request && echo -n svsm >$request/service_provider && head -c 64 /dev/zero >$request/inblob
    ask() { cat $request/outblob >report; }";

#[test]
fn under_a_throttling_host_a_request_gives_the_anchor_or_fails_and_the_channel_survives() {
    let script = format!(
        "{ASK_SVSM}
        for nonce in 01 02; do
            if nsvsm attest request --nonce $nonce -o $nonce; then echo $nonce=$(tr -d '\\n' <$nonce)
            else echo $nonce=failed$(cat $nonce 2>/dev/null); fi
        done
        until ask; do :; done; echo report=$(xxd -p report | tr -d '\\n')"
    );
    let folder = Folder::new();
    let run = folder.in_l1(&["--throttle", "1/6s", "--memory", "512M"], &[], &script).exits(0);
    assert_ne!(run.value("01"), "failed");
    for evidence in ["01", "02"].map(|nonce| run.value(nonce)).iter().filter(|text| **text != "failed") {
        let evidence = Evidence::parse(evidence.as_bytes()).unwrap();
        assert!(matches!(evidence.links(), [Link::Anchor { .. }]), "{}", run.stderr);
    }
    // The AMD-SP answers only the very next sequence number.
    assert_eq!(report(run.value("report")).vmpl, 0);
}

/// Also the one boot of Linux with gaps in its APIC ids, 0, 1, 2 and 4, since it needs several vCPUs too.
#[test]
fn a_host_that_is_always_busy_fails_the_call_and_every_vcpu_goes_on() {
    let script = format!(
        "{ASK_SVSM}
        nsvsm attest request -o evidence; echo asked=$?$(cat evidence 2>/dev/null)
        cpu=/sys/devices/system/cpu/cpu3/online; echo 0 >$cpu; echo 1 >$cpu
        echo ids=$(awk '/^apicid/ {{ print $3 }}' /proc/cpuinfo)
        taskset -c 3 cat $request/outblob || echo again=failed"
    );
    let folder = Folder::new();
    let options =
        "--throttle 0/1s --memory 512M --smp 4 --exit-counts counts -- -smp 4,sockets=2,cores=3,maxcpus=6";
    let run = folder.in_l1(&options.split(' ').collect::<Vec<_>>(), &[], &script).exits(0);
    assert_eq!(["asked", "ids", "again"].map(|name| run.value(name)), ["1", "0 1 2 4", "failed"]);
    assert_contains(&folder.text("console.log"), "svsm: the host stays busy");
    assert_contains(&run.stderr, "busy");
    // Each of six calls sends at most 25 times: the pauses before that add up to the SVSM's patience.
    let counts: serde_json::Value = serde_json::from_slice(&folder.read("counts")).unwrap();
    let sent = counts["page_requests"]["EXTENDED_GUEST_REQUEST"].as_u64().unwrap();
    assert!((12..=150).contains(&sent), "{sent}");
}

#[test]
fn measured_direct_boot_starts_only_what_the_image_names() {
    let folder = Folder::new();
    let l1 = StockL1::prepare(&Parts::open().unwrap(), NSVSM.as_ref()).unwrap();
    let mut kernel = std::fs::read(l1.kernel()).unwrap();
    folder.write("vmlinuz", &kernel);
    *kernel.last_mut().unwrap() ^= 1;
    folder.write("changed", kernel);
    folder.write("initrd", l1.initramfs(None).unwrap());
    let append = r#"console=ttyS0 quiet panic=-1 rdinit=/bin/busybox -- sh -c "echo booted-$((6*7)); busybox poweroff -f""#;
    let named = ["--kernel", "vmlinuz", "--initrd", "initrd", "--append", append];
    folder.nsvsm(&[&["image", "build", "measured", "-o", "svsm.igvm"][..], &named].concat()).exits(0);
    folder.nsvsm(&["attest", "policy", "svsm.igvm"]).exits(0).prints("anchor");
    folder.nsvsm(&["attest", "policy", "svsm.igvm", "svsm.igvm", "--allow-keyed"]).exits(2).complains("ACPI");

    let boot = |options: &[&str]| {
        folder.nsvsm(&[&["boot", "svsm.igvm", "--memory", "512M", "--timeout", "600"], options].concat())
    };
    boot(&named).exits(0).prints("booted-42");
    let with = |index: usize, value| {
        let mut options = named.to_vec();
        options[index] = value;
        options
    };
    let unnamed_shim = [&named[..], &["--", "-fw_cfg", "name=etc/boot/shim,file=changed"]].concat();
    for options in [with(1, "changed"), with(3, "changed"), with(5, "console=ttyS0"), unnamed_shim] {
        boot(&options).exits(1).complains(&Termination::OVMF_KERNEL_HASHES.to_string());
    }
}
