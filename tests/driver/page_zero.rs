//! L1's page 0, which Linux guests write to and must not share.

use crate::harness::kernel_log::assert_no_trouble;
use crate::harness::released::released;

const FLAGS: &str = "-ffreestanding -nostdlib -static -no-pie -fpie -mgeneral-regs-only -fno-stack-protector \
                     -fno-delete-null-pointer-checks";

/// `reports FILE COUNT` waits until a guest has printed that many more lines.
const SCRIPT: &str = r#"
    insmod /lib/modules/nested_svsm_test.ko
    page() { dd if=/dev/nested-svsm-test bs=4096 count=1 2>/dev/null | md5sum; }
    reports() {
        wanted=$(($(wc -l <$1) + $2))
        until [ $(wc -l <$1) -ge $wanted ]; do grep error $1 && exit 9; usleep 300000; done
    }
    yes "L1's secret" | head -c 4096 | dd of=/dev/nested-svsm-test 2>/dev/null
    echo before=$(page)
    touch a.txt b.txt
    nsvsm guest run a.igvm --cpus 1 >>a.txt 2>&1 & a=$!
    reports a.txt 1
    nsvsm guest run b.igvm --cpus 1 >>b.txt 2>&1 & b=$!
    reports b.txt 2; reports a.txt 2
    nsvsm guest stop $b
    reports a.txt 1

    # A stopped VMM's guest is alive and is not running.
    kill -STOP $a
    while grep -h ^State /proc/$a/task/*/status | grep -qv stopped; do usleep 300000; done
    echo after=$(page)
    echo a=$(grep -e clean -e leak a.txt | sort -u)
    echo b=$(grep -e clean -e leak b.txt | sort -u)
    dmesg | sed '2,/Run .init/d'
    # With no other vCPU left to rescue it, the emulator reports a guest that faults for ever.
    echo 0 >/sys/devices/system/cpu/cpu1/online
    sleep 1; nsvsm guest run reader.igvm
"#;

/// It maps page 0 and reads it. Nested run would stop that whatever the RMP says, so the test boots the released
/// SVSM, which enters a cooperating guest itself.
const READER: &str = r#"
    void _start(void) {
        unsigned long *table;
        asm("mov %%cr3, %0" : "=r"(table));
        for (int level = 0; level < 2; level++)
            table = (unsigned long *)(*(unsigned long *)((unsigned long)table & 0xfffff000) & 0xfffff000);
        *(volatile unsigned long *)table = 1UL << 51 | 0x83;
        asm volatile("mov 0, %%eax; ud2" ::: "rax");
    }
"#;

#[test]
fn guests_that_use_page_0_see_neither_each_other_nor_l1() {
    let folder = released();
    let flags: Vec<_> = FLAGS.split(' ').collect();
    folder.compile(include_str!("scribbler.c"), "kernel", &flags);
    folder.compile(READER, "reader", &[&flags[..], &["-Wl,-Ttext-segment=0x18100000"]].concat());
    for build in [
        "image build --kernel kernel --memory 128M --base 0x8000000 -o a.igvm",
        "image build --kernel kernel --memory 128M --base 0x10000000 -o b.igvm",
        "image build reader --window 2 -o reader.igvm",
    ] {
        folder.nsvsm(&build.split(' ').collect::<Vec<_>>()).exits(0);
    }
    let options =
        "svsm.igvm --loader file --host nested --smp 2 --copy a.igvm --copy b.igvm --copy reader.igvm";
    let run = folder.in_l1(&options.split(' ').collect::<Vec<_>>(), &[], SCRIPT);
    assert_eq!(["a", "b"].map(|it| run.value(it)), ["clean", "clean"], "{run:#?}");
    // The VM ends in a violation, so the saved log has only the boot.
    assert_no_trouble(&(folder.text("console.log") + &run.stdout));
    assert_eq!(run.stdout.matches("nested_svsm: this SVSM is too old").count(), 1);
    assert_eq!(run.value("after"), run.value("before"));
    // The first guest is at VMPL2, and has just granted the page to VMPL3.
    run.exits(1).complains("RMP violation: VMPL3 tried to read page 0x0:");
}
