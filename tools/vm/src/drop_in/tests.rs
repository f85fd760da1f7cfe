use super::*;

fn words(line: &str) -> Vec<OsString> {
    line.split_whitespace().map(Into::into).collect()
}

fn parse(line: &str) -> Result<CommandLine> {
    CommandLine::parse(&words(line))
}

const GUEST: &str = "-machine confidential-guest-support=s -object sev-snp-guest,id=s";

fn launch(options: &str) -> Launch {
    parse(&format!("{GUEST} {options}")).unwrap().launch.unwrap()
}

fn passed(line: &CommandLine) -> Vec<OsString> {
    line.qemu.passed.words().collect()
}

#[test]
fn every_spelling_means_the_same_launch() {
    let common = "-enable-kvm -cpu EPYC-v4 -smp sockets=2,cores=2 -append -m -nographic disk.img -no-hpet \
                  -object memory-backend-memfd,id=ram,size=2147483648 --object memory-backend-ram,id=other,size=1M";
    let [new, old, json] = [
        "-machine q35,confidential-guest-support=s,memory-backend=ram,igvm-cfg=i,device-plane=1,vmport=off \
         -object sev-snp-guest,id=s,cbitpos=51,policy=0x30001,vcek-disabled -object igvm-cfg,id=i,file=a,,b='c",
        "-M pc-q35-8.2,memory-encryption=s,hpet=off -machine vmport=off -numa node,memdev=ram -object sev-guest,id=unused \
         -object sev-snp-guest,id=s,init-flags=5,igvm-file=a,,b='c,policy=196609,vcek-disabled=yes",
        r#"-machine {"type":"q35","memory":{"size":2147483648},"memory-backend":"ram","vmport":false,"hpet":false}
           -machine {"confidential-guest-support":"s","igvm-cfg":"i"}
           -object {'qom-type':'sev-snp-guest','id':'s','policy':196609,'vcek-disabled':true}
           -object {"file":"a,b='c","qom-type":"igvm-cfg","id":"i"}"#,
    ]
    .map(|line| parse(&format!("{line} {common}")).unwrap());
    assert_eq!([&old, &json], [&new; 2]);
    let rest = "-nographic disk.img -object memory-backend-ram,id=other,size=1M \
                -smp 4,sockets=2,dies=1,modules=1,cores=2,threads=1,maxcpus=4 -machine vmport=off -machine append=-m";
    assert_eq!(passed(&new), words(rest));
    let Launch { firmware, guest, cpu, vcpus, memory, .. } = new.launch.unwrap();
    assert_eq!((firmware, guest.policy), (Firmware::Igvm("a,b='c".into()), Some(0x30001)));
    assert_eq!((cpu.0, vcpus, memory), (0x80_0f12, 4, 2 << 30));
}

#[test]
fn the_hosts_part_of_a_launch_reaches_the_emulator() {
    let object = format!("{GUEST},vcek-disabled=on,guest-visible-workarounds=AQEBAQEBAQEBAQEBAQEBAQ==");
    let mut host = emulator::Options::default();
    parse(&format!("-bios a {object}")).unwrap().launch.unwrap().guest.configure(&mut host);
    assert_eq!((host.vcek_disabled, host.workarounds), (true, [1; 16]));
}

#[test]
fn flash_is_found_however_it_is_named_and_kept_from_qemu() {
    for flash in [
        "-drive if=pflash,unit=1,file=vars -drive file=code,if=pflash,format=raw,readonly=on",
        "-pflash code -pflash vars",
        "-bios code -drive if=pflash,index=0,file=vars",
        r#"-machine pflash0=c,pflash1=v -drive if=none,id=v,file=vars -blockdev driver=raw,node-name=c,file=f
           -blockdev {"driver":"file","node-name":"f","filename":"code"}"#,
        "-machine pflash0=c -pflash vars -blockdev raw,node-name=c,file.driver=file,file.filename=code",
    ] {
        let line = parse(&format!("{GUEST} {flash}")).unwrap();
        assert_eq!(passed(&line).len(), 2, "{flash}");
        let expected = Firmware::Ovmf { code: "code".into(), variables: Some("vars".into()) };
        assert_eq!(line.launch.unwrap().firmware, expected, "{flash}");
    }
}

#[test]
fn a_topology_keeps_its_apic_ids_and_loses_its_empty_places() {
    for (given, vcpus, [sockets, dies, cores, threads]) in [
        ("4,maxcpus=255", 4, [1, 1, 4, 1]),
        ("1,cores=1,threads=1,sockets=240,maxcpus=240", 1, [1, 1, 1, 1]),
        ("5,sockets=4,maxcpus=12", 5, [2, 1, 3, 1]),
        ("3,cores=4,threads=2,maxcpus=16", 3, [1, 1, 2, 2]),
        ("8,sockets=2,cores=2", 8, [2, 1, 2, 2]),
        ("dies=2,threads=2", 4, [1, 2, 1, 2]),
        ("maxcpus=3", 3, [1, 1, 3, 1]),
    ] {
        let line = parse(&format!("{GUEST} -bios a -smp {given}")).unwrap();
        let slots = sockets * dies * cores * threads;
        let smp = format!(
            "-smp {vcpus},sockets={sockets},dies={dies},modules=1,cores={cores},threads={threads},maxcpus={slots}"
        );
        assert_eq!((passed(&line), line.launch.unwrap().vcpus), (words(&smp), vcpus), "{given}");
    }
}

#[test]
fn the_last_cpu_counts_with_its_numbers() {
    assert_eq!(launch("-bios a -cpu EPYC,family=26 -cpu EPYC-Genoa-v1,-avx").cpu, CpuSignature::GENOA);
    assert_eq!(launch("-bios a -cpu host,family=26,model=0,stepping=0").cpu, CpuSignature::TURIN);
}

#[test]
fn only_options_are_taken_for_our_own() {
    let mut line = words("--seed 1 -append --seed -seed 2 -S --seed=3");
    assert_eq!(
        take_own_options(&mut line, |name| (name == "seed").then_some(true)),
        words("--seed 1 --seed=3")
    );
    assert_eq!(line, words("-append --seed -seed 2 -S"));
    assert!(Question::among(&words("-append -version -name help")).is_none());
}

#[test]
fn a_line_that_qemu_would_launch_otherwise_is_refused() {
    for (line, message) in [
        ("-bios a -object sev-snp-guest,id=s".into(), "an ordinary VM"),
        (format!("{GUEST} -object igvm-cfg,id=i,file=a"), "ignores -object igvm-cfg"),
        (format!("{GUEST},id-block=A -machine igvm-cfg=i -object igvm-cfg,id=i,file=a"), "discards id-block"),
        (format!("{GUEST} -bios a -action reboot=reset"), "-action reboot=reset: it cannot"),
    ] {
        let error = format!("{:#}", parse(&line).unwrap_err());
        assert!(error.contains(message), "{line}: {error}");
    }
}

#[test]
fn what_cannot_be_emulated_is_refused_by_name() {
    let refusal = |line: &str| format!("{:#}", parse(line).unwrap_err());
    for (properties, message) in [
        ("kernel-hashes=on", "kernel-hashes=on needs -kernel"),
        ("kernel-hashes=on -kernel k -dtb d", "-dtb cannot"),
        ("kernel-hashes=1", "kernel-hashes must be on or off"),
        ("secure-tsc=on", "secure-tsc cannot"),
        ("init-flags=1", "init-flags can"),
        ("tsc-frequency=1G", "tsc-frequency cannot"),
        ("host-data=AAAA", "host-data must be 32 bytes"),
        ("guest-visible-workarounds=AAAA", "must be 16 bytes"),
        ("policy=high", "\"high\" is not a number"),
        ("igvm-file=b", "name one firmware"),
    ] {
        let error = refusal(&format!("-bios a -object sev-snp-guest,{properties}"));
        assert!(error.contains(message), "{properties}: {error}");
    }
    for property in ["kernel-hashes", "debug-swap"] {
        let error = refusal(&format!("-object sev-snp-guest,igvm-file=a,{property}=on"));
        assert!(error.contains(&format!("{property} is for a plain OVMF")), "{error}");
    }
    for (option, message) in [
        ("-object sev-guest,id=t -machine memory-encryption=t", "sev-guest cannot"),
        ("-object tdx-guest", "must name one of them"),
        ("-machine igvm-cfg=i", "names the object i"),
        ("-object {\"qom-type\":", "-object: its JSON is malformed"),
        ("-machine pc", "only q35"),
        ("-machine smm=on", "no SMM"),
        ("-machine x-svsm-virtio-mmio=on", "x-svsm-virtio-mmio cannot"),
        ("-drive if=pflash,format=qcow2,file=b", "format=qcow2 cannot"),
        ("-drive if=pflash,unit=1,file=b", "unit 1 needs unit 0"),
        ("-pflash b -pflash c", "name one firmware"),
        ("-machine pflash0=n -blockdev raw,node-name=n,file=n", "no -drive or -blockdev is named n"),
        ("-numa node -numa node", "-numa: only a single node"),
        ("-cpu Skylake-Server", "Skylake-Server cannot"),
        ("-cpu EPYC,family=27", "none is of family 27"),
        ("-cpu EPYC,stepping=16", "stepping is at most 15"),
        ("-global max-x86_64-cpu.stepping=2", "stepping=2: it cannot"),
        ("-global driver=x86_64-cpu,property=model,value=2", "value=2: it cannot"),
        ("-global sev-snp-guest.policy=1", "policy=1: it cannot"),
        ("-global cfi.pflash01.secure=on", "secure=on: it cannot"),
        ("-set object.s.policy=1", "policy=1: it cannot"),
        ("-device EPYC-v4-x86_64-cpu,core-id=1", "core-id=1: it cannot"),
        ("-device {\"driver\":\"vfio-pci\"}", "it cannot"),
        ("-incoming defer", "-incoming defer: it cannot"),
        ("-smp 0", "vCPUs"),
        ("-smp 17", "1 to 16 vCPUs"),
        ("-smp 6,sockets=2,cores=2,threads=1", "does not multiply"),
        ("-smp 1,sockets=2", "does not multiply"),
        ("-smp 4,maxcpus=2", "maxcpus is less"),
        ("-m 1", "-m: "),
        ("-kernel", "-kernel needs a value"),
    ] {
        let error = refusal(&format!("-object sev-snp-guest -bios a {option}"));
        assert!(error.contains(message), "{option}: {error}");
    }
    assert!(refusal("-bios a").contains("no -object sev-snp-guest"));
}
