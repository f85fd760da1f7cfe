//! The driver, against the kernels that users run. The stock L1's tests load it into 6.12.

mod headers;
mod page_zero;
mod toolchain;

use artifacts::{Cache, Key, tool};
use headers::Headers;
use std::fs;
use std::path::Path;
use toolchain::Toolchain;

/// Builds the modules, unless the cache has them from the same source and headers.
fn builds_without_a_word(fetch: impl FnOnce(&Cache, &Toolchain) -> anyhow::Result<Headers>) -> String {
    let cache = Cache::open().unwrap();
    let toolchain = Toolchain::fetch(&cache).unwrap();
    let headers = fetch(&cache, &toolchain).unwrap();
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../nested-host/driver");
    let key = Key::default().with(headers.folder.as_os_str().as_encoded_bytes()).with_tree(&source).unwrap();
    let build = |entry: &Path| {
        let folder = tool::build_folder("driver")?;
        let tree = folder.path().join("linux");
        let module = folder.path().join("module");
        // The cache's path may have spaces, which make cannot take.
        tool::run(tool::isolated("cp").arg("-a").arg(&headers.folder).arg(&tree))?;
        tool::run(tool::isolated("cp").arg("-R").arg(&source).arg(&module))?;
        let tools = toolchain.install(folder.path())?;
        let mut make = headers.make(&tools, &tree)?;
        let output = make.arg(format!("M={}", module.display())).arg("modules").output()?;
        let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        anyhow::ensure!(output.status.success() && said.is_empty(), "Linux {}:\n{said}", headers.release);
        for name in MODULES {
            fs::copy(module.join(name), entry.join(name))?;
        }
        Ok(())
    };
    let built = cache.entry("driver-check", &key, build).unwrap();
    for name in MODULES {
        let module = String::from_utf8_lossy(&fs::read(built.join(name)).unwrap()).into_owned();
        assert!(module.contains(&format!("vermagic={}", headers.release)), "{name}");
    }
    println!("The driver builds for Linux {}", headers.release);
    headers.release
}

const MODULES: [&str; 3] = ["nested_svsm.ko", "nested_svsm_test.ko", "nested_svsm_tpm.ko"];

#[test]
fn the_driver_builds_for_linux_6_12() {
    let release = builds_without_a_word(|cache, _| Headers::packaged(cache, "trixie", 0));
    assert!(release.starts_with("6.12."), "{release}");
}

#[test]
fn the_driver_builds_for_linux_6_18() {
    let release = builds_without_a_word(|cache, tools| Headers::from_source(cache, tools, "6.18"));
    assert!(release.starts_with("6.18."), "{release}");
}

/// Debian is asked again each week.
#[test]
fn the_driver_builds_for_debians_newest_linux() {
    let week = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() / (7 * 24 * 60 * 60);
    let release = builds_without_a_word(|cache, _| Headers::packaged(cache, headers::BACKPORTS, week));
    let series: Vec<u32> = release.split(['.', '+', '-']).take(2).map(|part| part.parse().unwrap()).collect();
    assert!(series > vec![6, 18], "{release}");
}
