//! The JSON of `image check`, `diff` and `inspect`, and the command lines that the last two show.

use crate::harness::released::{nsvsm, recorded, released};
use crate::harness::{Folder, tiny_image};
use igvm_images::Plan;
use serde_json::{Value, json};
use snp_abi::PAGE_SIZE;
use snp_abi::digest::PageType;

fn launch(folder: &Folder, file: &str) -> Value {
    nsvsm(folder, &format!("image inspect {file} --json")).exits(0).document("image")["launch"].take()
}

#[test]
fn check_gives_each_line_of_its_text_an_id_and_a_status() {
    let folder = released();
    let digest = recorded(&folder, "svsm.igvm");
    for (options, status, findings) in [
        ("probe.igvm", 0, "launch:skipped id-block-signature:skipped measurement:skipped policy:skipped"),
        (
            &format!("signed-svsm.igvm --expect {digest} --policy 0xb0000"),
            1,
            "launch:failed host:needs id-block-signature:passed id-block-measurement:failed measurement:failed \
             policy:failed",
        ),
        (
            &format!("signed-svsm.igvm --expect {digest} --loader file"),
            0,
            "launch:passed qemu-loader:skipped host:needs id-block-signature:passed id-block-measurement:passed \
             measurement:passed policy:passed",
        ),
    ] {
        let text = nsvsm(&folder, &format!("image check {options}")).exits(status).stdout;
        let found = nsvsm(&folder, &format!("image check {options} --json")).exits(status).document("check");
        let each = |key| {
            found["findings"].as_array().unwrap().iter().map(move |one: &Value| one[key].as_str().unwrap())
        };
        let pairs = each("id").zip(each("status")).map(|(id, status)| format!("{id}:{status}"));
        assert_eq!(Vec::from_iter(pairs).join(" "), findings);
        assert!(text.lines().map(|line| &line[13..]).eq(each("message")), "{text}");
        assert_eq!(found["passed"], status == 0);
        assert_eq!(found["policy"], "0x30000");
        assert_eq!(found["expected_measurement"], json!(options.contains("--expect").then_some(&digest)));
    }
}

#[test]
fn inspect_has_a_field_for_each_fact() {
    let folder = released();
    let svsm = launch(&folder, "signed-svsm.igvm --loader file");
    assert_eq!(svsm["measurement"], recorded(&folder, "svsm.igvm"));
    for (field, value) in [
        ("/policy", json!("0x30000")),
        ("/policy_flags", json!(["SMT"])),
        ("/role", json!("svsm")),
        ("/command_line", json!(null)),
        ("/svsm", json!({ "l1_vmpl": 1, "log_level": "info", "memory_mib": 16 })),
        ("/host/vmsa", json!("fixed")),
        ("/id_block/guest_svn", json!(1)),
    ] {
        assert_eq!(svsm.pointer(field), Some(&value), "{field}");
    }
    folder.write("tiny.igvm", tiny_image(&[]));
    let tiny = launch(&folder, "tiny.igvm");
    let page =
        json!({ "first": "0xfffff000", "last": "0xffffffff", "pages": 1, "type": "NORMAL", "vmsa": null });
    assert_eq!(tiny["layout"][0], page);
    assert_eq!(tiny["layout"][1]["vmsa"]["entry"], "0xfffff000");
}

#[test]
fn inspect_and_check_name_a_plain_ovmf() {
    let folder = Folder::new();
    folder.write("OVMF.fd", vm::Parts::open().unwrap().ovmf().unwrap());
    for command in ["inspect", "check"] {
        let run = nsvsm(&folder, &format!("image {command} OVMF.fd --json")).exits(2);
        assert_eq!(run.complains("it is a plain OVMF").stdout, "");
    }
}

#[test]
fn diff_gives_the_step_the_field_and_both_values() {
    let folder = Folder::new();
    let diff = |first: &Plan, second: &Plan, status| {
        folder.write("a", first.to_igvm().unwrap());
        folder.write("b", second.to_igvm().unwrap());
        let mut found = nsvsm(&folder, "image diff a b --json").exits(status).document("diff");
        assert_eq!(found["equal"], status == 0);
        assert_eq!(found["second"]["measurement"], hex::encode(second.measure()));
        assert_eq!(found["second"]["policy"], format!("{:#x}", second.policy.0));
        found["difference"].take()
    };
    let plan = Plan::from_igvm(&tiny_image(&[1])).unwrap();
    assert_eq!(diff(&plan, &plan, 0), Value::Null);
    let mut other = plan.clone();
    other.policy.0 = 0xb0000;
    assert_eq!(diff(&plan, &other, 1), Value::Null);

    let mut vmsa = *plan.pages[1].contents();
    vmsa[0x179] = 0xe0;
    other.pages[1].set_contents(&vmsa);
    let rip = json!({ "structure": "vmsa", "field": "rip", "offset": "0x178", "values": ["0xf000", "0xe000"], "other_bytes": 0 });
    assert_eq!(diff(&plan, &other, 1)["change"], rip);
    other.pages.pop();
    let ended = json!({ "step": 1, "pages": [{ "address": "0xfffffffff000", "type": "VMSA" }, null], "change": null });
    let mut found = diff(&plan, &other, 1);
    found.as_object_mut().unwrap().remove("message").unwrap();
    assert_eq!(found, ended);
}

#[test]
fn each_kind_of_linux_image_shows_the_command_line_that_it_was_built_with() {
    let folder = Folder::new();
    folder.hostile_kernel();
    let build = |file: &str, options: &str, append: &str| {
        let options = format!("--kernel hostile {options}");
        folder.linux_image(file, &Vec::from_iter(options.split(' ').chain(["--append", append]))).exits(0);
        let manifest: Value = folder.text(&format!("{file}.manifest.json")).parse().unwrap();
        manifest["settings"]["command_line"].clone()
    };
    for options in ["--keyed --memory 128M", "--relocatable", "--keyed --relocatable", "--memory 128M"] {
        let line = build("a.igvm", options, "a=\"b c\" \x1b[2J\n\\ é");
        assert_eq!(launch(&folder, "a.igvm")["command_line"], line, "{options}");
        nsvsm(&folder, "image inspect a.igvm").prints(r#" a="b c" \x1b[2J\n\\ \xc3\xa9"#);
    }

    // These part at their first page, long before the command line.
    let line = build("b.igvm", "--memory 256M", "other");
    nsvsm(&folder, "image diff a.igvm b.igvm")
        .exits(1)
        .prints("They part at step 0")
        .prints("\\xc3\\xa9\n")
        .prints(&format!("\nsecond  {}\n", line.as_str().unwrap()));
    assert_eq!(
        nsvsm(&folder, "image diff a.igvm b.igvm --json").document("diff")["second"]["command_line"],
        line
    );
    build("c.igvm", "--memory 128M", "other");
    assert!(!nsvsm(&folder, "image diff b.igvm c.igvm").exits(1).stdout.contains("command line"));
}

#[test]
fn a_malformed_command_line_is_shown_as_far_as_it_is_measured() {
    let folder = released();
    let plan = Plan::from_igvm(&folder.read("linux.igvm")).unwrap();
    let index = plan.pages.iter().position(|page| page.contents().starts_with(b"console=")).unwrap();
    let lines = |edit: &dyn Fn(&mut Plan)| {
        let mut edited = plan.clone();
        edit(&mut edited);
        folder.write("edited.igvm", edited.to_igvm().unwrap());
        let text = nsvsm(&folder, "image diff linux.igvm edited.igvm").exits(1).prints("command lines");
        assert!(text.stdout.is_ascii());
        let launch = launch(&folder, "edited.igvm");
        json!([launch["command_line"], launch["dedicated_command_line"]])
    };
    let endless = lines(&|plan| plan.pages[index].set_contents(&[0xff; PAGE_SIZE]));
    assert_eq!(endless, json!(["\u{fffd}".repeat(2048), null]));
    assert_eq!(lines(&|plan| plan.pages[index].page_type = PageType::UNMEASURED), json!([null, null]));
    assert_eq!(lines(&|plan| plan.pages.truncate(2)), json!([null, null]));
    let with_second_line = |plan: &mut Plan| {
        let board = nested_guest_abi::board::Description { dedicable: true, ..plan.board().unwrap() };
        let mut page = [0; PAGE_SIZE];
        page[..30].copy_from_slice(&board.to_bytes());
        plan.pages[1].set_contents(&page);
        let mut page = *plan.pages[index].contents();
        page[2048..2051].copy_from_slice(b"two");
        plan.pages[index].set_contents(&page);
    };
    assert_eq!(lines(&with_second_line)[1], "two");
}
