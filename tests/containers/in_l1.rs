//! `nsvsm container` in L1, on apps that were built outside.

use super::apps::Apps;
use super::{archive, words};
use crate::harness::linux::host_or;
use crate::harness::{assert_contains, images};
use container_abi::protocol::{self, Order};
use container_abi::{Digester, Receipt, Statement};
use serde_json::{Value, json};
use std::fs;

/// A receipt that the probe would like to have.
fn forged() -> Statement {
    let empty = Digester::default().finish();
    let mut challenge = [0; 64];
    challenge[..2].copy_from_slice(&[0x4c, 0x31]);
    Statement::Receipt(Receipt {
        challenge,
        input: empty,
        output: empty,
        errors: empty,
        status: 0,
        memory: 1,
        cpus: 1,
        unread: 0,
        ended_first: false,
    })
}

#[test]
fn containers_behave_like_processes() {
    const FETCH: &str = "wget -qO- http://any.test:8080/; timeout 3 wget -qO- http://192.168.127.1:8081/ 2>/dev/null || echo closed; grep NoNewPrivs /proc/self/status";
    let apps = Apps::new();
    let busybox = archive(images::busybox());
    apps.build("compile", &archive(images::compiler()), &["-i", "--", "sh", "-c", "cc -x c - -o /a && /a"]);
    apps.build("missing", &busybox, &["--entrypoint", "/nowhere"]);
    apps.build(
        "network",
        &busybox,
        &["--network", "--security-opt=no-new-privileges:true", "--", "timeout", "600", "sh", "-c", FETCH],
    );
    apps.build("probe", "apps/workload", &["--stdin", "--", "probe"]);
    apps.build("first", "apps/workload", &["--stdin", "--", "first"]);
    for name in ["hog", "fault", "serve"] {
        apps.build(name, "apps/workload", &["--", name]);
    }
    apps.0.write("apps/hello.c", "#include <stdio.h>\nint main(void) { printf(\"%d\\n\", 6 * 7); }\n");
    let wanted = hex::encode(forged().report_data());
    apps.0.write("apps/forged", format!("{wanted}\n"));
    let results = apps.run(&host_or("standard"), 3, include_str!("processes.sh"));

    assert_eq!(results.ends("compile", 0), "42\n");
    apps.0.write("out", "42\n");
    let right = "--report-data 4c31 --input apps/hello.c --output out";
    apps.verify("compile", &results.text("compile-receipt"), right).exits(0);
    results.fails("missing", 127, "the entry point \"/nowhere\" is not in the image");
    assert_eq!(results.fails("hog", 137, "the workload ran out of memory"), "before\n");
    results.fails("fault", 125, "a process died of a fault");
    assert_eq!(results.ends("network", 0), "from the network\nclosed\nNoNewPrivs:\t1\n");

    // The workload gets evidence over any data, and no way to have a receipt's attested.
    let tries = results.ends("probe", 0);
    assert!(tries.lines().count() == 17 && !tries.contains("ALLOWED"), "{tries}");
    let evidence = results.text("probe-errors");
    apps.verify("probe", &evidence, &format!("--report-data {wanted}")).exits(0);
    apps.verify("probe", &evidence, &format!("--report-data {wanted} --status 0"))
        .exits(1)
        .prints("[no-receipt]");
    let mut relabelled: Value = serde_json::from_str(&evidence).unwrap();
    relabelled["container"]["statement"] = json!(forged());
    let refused = apps.verify("probe", &relabelled.to_string(), "--report-data 4c31 --status 0");
    refused.exits(1).prints("[statement-binding]");

    assert_eq!(results.0.value("started"), "first");
    assert_eq!(
        results.0.value("sockets"),
        "vsock_1 vsock_3 vsock_4",
        "an app without input has a way to some"
    );
    assert_eq!(results.json("second")["cpus"], 2);
    let column = |list, key: &str| {
        Value::from_iter(
            results.json(list)["containers"].as_array().unwrap().iter().map(|row| row[key].clone()),
        )
    };
    assert_eq!(column("both", "state"), json!(["running", "running"]));
    assert_eq!(column("both", "identity")[0], column("both", "identity")[1]);
    assert_contains(results.0.value("taken"), "125 error: a container is named first already");
    assert_contains(results.0.value("busy"), "1 error: first is running");
    assert_eq!(results.text("logs-output"), "ready\nsignal 10\nsignal 15\n");
    assert_eq!(results.text("logs-errors"), "to errors\n");
    assert_eq!(column("ended", "status"), json!([0, 125]));
    assert_eq!(column("ended", "receipt"), json!([null, null]));

    assert_eq!(results.ends("inside", 5), "inside\n");
    assert_contains(&results.text("inside-errors"), "Verified (emulated)");
    let files = "emulator-root.pem guest.igvm initdata.toml nsvsm-app.toml policy.toml receipt.json root.img svsm.igvm";
    assert_eq!(results.0.value("inside-files"), files);
    apps.build("outside", "apps/workload", &words("--stdin -- filter 5"));
    assert_eq!(results.text("inside-policy"), apps.0.text("apps/outside/policy.toml"));
    assert_eq!(results.ends("endless", 0), "one line is enough\n");
    assert_contains(&results.text("endless-errors"), "Verified (emulated)");
    assert_eq!(results.0.value("left"), "");
}

#[test]
fn l1_changes_no_result_and_finds_nothing() {
    const TARGET: &[u8] = b"a block to alter";
    let apps = Apps::new();
    fs::create_dir(apps.0.path("tree")).unwrap();
    fs::copy(apps.0.path("apps/workload"), apps.0.path("tree/workload")).unwrap();
    apps.0.write("tree/data", [&vec![1; 8 << 20], TARGET, &[1; 8192]].concat());
    apps.build("count", "tree", &words("-- /workload count /data"));
    let offset = apps.0.read("apps/count/root.img").windows(TARGET.len()).position(|bytes| bytes == TARGET);
    apps.0.write("apps/offset", offset.unwrap().to_string());
    apps.build("hold", "apps/workload", &words("--stdin --scratch 16M -- hold"));
    apps.build("filter", "apps/workload", &words("--stdin -- filter 3"));
    let own = apps.0.text("apps/filter/initdata.toml");
    let altered = own.replace("\"3\"", "\"0\"");
    apps.0.write("apps/altered.toml", &altered);
    for (file, initdata) in [("apps/early.json", own), ("apps/lie.json", altered)] {
        let order = Order::Start { initdata, challenge: [0; 64] };
        protocol::send(fs::File::create(apps.0.path(file)).unwrap(), &order).unwrap();
    }
    let results = apps.run(&host_or("nested"), 2, include_str!("meddling.sh"));

    results.fails("root", 125, "a block of the root does not match the app's hash");
    assert_contains(&results.text("early"), "a disk failed");
    assert_contains(&results.text("lie"), "the description is not the one that the guest was launched for");
    results.ends("description", 0);
    let refused =
        apps.verify("filter", &results.text("description-receipt"), "--report-data 4c31 --status 0");
    refused.exits(1).prints("[host-data]");

    assert_eq!(results.ends("honest", 0), "public-line\npublic-line\nintact\n");
    apps.verify("hold", &results.text("honest-receipt"), "--report-data 4c31 --status 0").exits(0);
    for case in ["altered", "replayed"] {
        let output =
            results.fails(case, 125, "a block of the scratch disk is not what the guest wrote there");
        assert!(!output.contains("CHANGED"), "{case}: {output}");
    }

    // Each search read something, and found what the workload printed wherever that had passed.
    for (place, least_pages, has_public_line) in [
        ("in-guest", 256, true),
        ("in-vmm", 16, false),
        ("in-supervisor", 16, true),
        ("on-scratch", 512, false),
        ("on-root", 64, true),
    ] {
        let [pages, secret, public] = results.search(place);
        assert!(pages >= least_pages && secret == 0, "{place}: {secret} of {pages} pages");
        assert!(public > 0 || !has_public_line, "{place}");
    }
    assert_contains(results.0.value("dump"), "does not allow debugging");
}
