//! The rules for the shape of the source. Each is tried on the tree, and on a small input that breaks it.

#[path = "layout/circles.rs"]
mod circles;

use serde_json::{Value, json};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use syn::spanned::Spanned;
use syn::visit::{self, Visit};
use syn::{Expr, Pat};

/// A top-level folder may depend only on those before it.
const ORDER: [&str; 15] = [
    "snp-abi",
    "common",
    "guests",
    "svsm-ext",
    "svsm",
    "svsm-programs",
    "igvm-images",
    "ovmf-build",
    "emulator",
    "attest",
    "nested-host",
    "container",
    "tools",
    "cli",
    "tests",
];

/// What runs at VMPL0 shares no code with the guests that it distrusts.
const APART: [[&str; 2]; 2] = [["svsm", "guests"], ["svsm-ext", "guests"]];

/// The folders whose own names would say too little outside this tree.
const RENAMED: [[&str; 2]; 3] =
    [["cli", "nsvsm"], ["attest", "nsvsm-attest"], ["svsm-ext/model", "svsm-model"]];

static METADATA: LazyLock<Value> = LazyLock::new(|| {
    let arguments = ["metadata", "--no-deps", "--offline", "--format-version", "1"];
    let output = Command::new(env!("CARGO")).args(arguments).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
});

fn list<'a>(value: &'a Value, key: &str) -> &'a [Value] {
    value[key].as_array().unwrap()
}

fn path(value: &Value) -> &Path {
    Path::new(value.as_str().unwrap())
}

fn relative<'a>(metadata: &Value, file: &'a Path) -> &'a Path {
    file.strip_prefix(path(&metadata["workspace_root"])).unwrap()
}

fn folder<'a>(metadata: &Value, package: &'a Value) -> &'a Path {
    relative(metadata, path(&package["manifest_path"]).parent().unwrap())
}

/// The first source file of each target of these kinds.
fn roots(kinds: &[&str]) -> Vec<&'static Path> {
    let targets = list(&METADATA, "packages").iter().flat_map(|package| list(package, "targets"));
    let wanted = targets.filter(|target| kinds.iter().any(|kind| target["kind"][0] == *kind));
    wanted.map(|target| path(&target["src_path"])).collect()
}

fn parse(file: &Path) -> syn::File {
    let text = fs::read_to_string(file).unwrap_or_else(|error| panic!("{}: {error}", file.display()));
    syn::parse_file(&text).unwrap_or_else(|error| panic!("{}: {error}", file.display()))
}

#[track_caller]
fn assert_none(faults: impl IntoIterator<Item = String>) {
    let faults = Vec::from_iter(faults);
    assert!(faults.is_empty(), "\n{}\n", faults.join("\n"));
}

/// The metadata of a workspace with one package, which depends on those in `dependencies`.
fn workspace(folder: &str, name: &str, dependencies: &[&str]) -> Value {
    let local = dependencies.iter().map(|folder| json!({ "path": format!("/w/{folder}"), "kind": "dev" }));
    let dependencies = Vec::from_iter(local.chain([json!({ "name": "serde" })]));
    let manifest = format!("/w/{folder}/Cargo.toml");
    json!({
        "workspace_root": "/w",
        "packages": [{ "name": name, "manifest_path": manifest, "dependencies": dependencies }],
    })
}

fn upward_dependencies(metadata: &Value) -> Vec<String> {
    let top = |folder: &Path| folder.iter().next().unwrap_or_default().to_str().unwrap().to_owned();
    let rank = |top: &str| ORDER.iter().position(|known| *known == top);
    let mut faults = Vec::new();
    for package in list(metadata, "packages") {
        let user = folder(metadata, package);
        if rank(&top(user)).is_none() {
            faults.push(format!("{} has no place in the order", top(user)));
            continue;
        }
        for dependency in list(package, "dependencies").iter().filter_map(|dependency| dependency.get("path"))
        {
            let used = relative(metadata, path(dependency));
            if rank(&top(used)) > rank(&top(user)) || APART.contains(&[&top(user), &top(used)]) {
                faults.push(format!("{} depends on {}", user.display(), used.display()));
            }
        }
    }
    faults
}

#[test]
fn folders_depend_only_on_those_below_them() {
    let faults = |folder, dependencies| upward_dependencies(&workspace(folder, "any", dependencies));
    assert_eq!(faults("tools/vm", &["attest", "cli", "tools/bench"]), ["tools/vm depends on cli"]);
    assert_eq!(faults("svsm", &["snp-abi", "guests/a"]), ["svsm depends on guests/a"]);
    assert_eq!(faults("new/a", &[]), ["new has no place in the order"]);
    assert_none(upward_dependencies(&METADATA));
}

fn misnamed_crates(metadata: &Value) -> Vec<String> {
    let fault = |package: &Value| {
        let folder = folder(metadata, package);
        let renamed = RENAMED.iter().find(|[known, _]| folder == Path::new(known)).map(|[_, name]| *name);
        let wanted = renamed.or(folder.file_name()?.to_str())?;
        (package["name"] != wanted).then(|| format!("{} is not named {wanted}", package["name"]))
    };
    list(metadata, "packages").iter().filter_map(fault).collect()
}

#[test]
fn each_crate_is_named_after_its_folder() {
    assert_eq!(misnamed_crates(&workspace("tools/vm", "nsvsm-vm", &[])), ["\"nsvsm-vm\" is not named vm"]);
    assert_eq!(misnamed_crates(&workspace("tools/cli", "nsvsm", &[])), ["\"nsvsm\" is not named cli"]);
    assert_none(misnamed_crates(&METADATA));
}

#[test]
fn modules_import_in_no_circle() {
    let found = |source| circles::find(&syn::parse_str(source).unwrap(), Path::new(""));
    for source in [
        "mod a { use crate::b::B; } mod b { fn f() { super::a::g() } }",
        "pub use a::A; pub use b::B as C; mod a { use crate::C; } mod b { use crate::{A, other}; }",
        "pub use a::*; mod a { pub struct A(crate::b::B); } mod b { use super::*; fn f(_: A) {} }",
        "mod a { mod inner { fn f() { use crate::b; } } } mod b { fn f() { println!(\"{}\", crate::a::A) } }",
    ] {
        let [circle] = &found(source)[..] else { panic!("not one circle in {source}") };
        assert!(circle.contains("a uses b") && circle.contains("b uses a"), "{circle}");
    }
    assert_eq!(
        found(
            "mod p { mod a { use super::b; } mod b { use super::c::C; } mod c { use crate::p::a::A; } mod d { use super::a; } }"
        ),
        ["  p::a uses p::b (super::b)\n  p::b uses p::c (super::c::C)\n  p::c uses p::a (crate::p::a::A)"]
    );
    for source in [
        "use a::A; pub struct Root; mod a { use crate::Root; use inner::I; mod inner { use super::A; } }",
        "mod a { use crate::b::B; } mod b { #[cfg(test)] mod tests { use crate::a::A; } }",
        "mod a { use crate::b::B; } mod b { use super::*; fn f(a: u8) -> u8 { a } }",
    ] {
        assert_eq!(found(source), [""; 0], "{source}");
    }
    assert_none(roots(&["lib", "cdylib", "bin"]).into_iter().flat_map(|root| {
        let circles = circles::find(&parse(root), root.parent().unwrap());
        circles.into_iter().map(|circle| format!("{}:\n{circle}", relative(&METADATA, root).display()))
    }));
}

fn denies_missing_docs(root: &syn::File) -> bool {
    let lists = root.attrs.iter().filter_map(|attribute| attribute.meta.require_list().ok());
    let mut lints = lists.filter(|list| list.path.is_ident("deny")).flat_map(|list| list.tokens.clone());
    lints.any(|lint| lint.to_string() == "missing_docs")
}

#[test]
fn each_library_denies_missing_docs() {
    let sources =
        ["#![deny(unsafe_code, missing_docs)]", "#![warn(missing_docs)]", "// #![deny(missing_docs)]"];
    assert_eq!(
        sources.map(|source| denies_missing_docs(&syn::parse_file(source).unwrap())),
        [true, false, false]
    );
    let lacking = roots(&["lib", "cdylib"]).into_iter().filter(|root| !denies_missing_docs(&parse(root)));
    assert_none(
        lacking.map(|root| format!("{} lacks #![deny(missing_docs)]", relative(&METADATA, root).display())),
    );
}

/// The lines that give several names a value each.
#[derive(Default)]
struct Packed(Vec<usize>);

/// The text of each element of a tuple or an array that has several, sorted.
fn elements(expression: &Expr) -> Option<Vec<Option<String>>> {
    let (Expr::Tuple(syn::ExprTuple { elems, .. }) | Expr::Array(syn::ExprArray { elems, .. })) = expression
    else {
        return None;
    };
    let mut texts = Vec::from_iter(elems.iter().map(|element| element.span().source_text()));
    texts.sort();
    (texts.len() > 1).then_some(texts)
}

impl Visit<'_> for Packed {
    fn visit_local(&mut self, local: &syn::Local) {
        let pattern = if let Pat::Type(typed) = &local.pat { &typed.pat } else { &local.pat };
        // With an `else`, it is one test of several values.
        let value = local.init.as_ref().filter(|init| init.diverge.is_none());
        if matches!(pattern, Pat::Tuple(_) | Pat::Slice(_))
            && value.is_some_and(|init| elements(&init.expr).is_some())
        {
            self.0.push(local.let_token.span.start().line);
        }
        visit::visit_local(self, local);
    }

    fn visit_expr_assign(&mut self, assignment: &syn::ExprAssign) {
        // A swap has the same elements on both sides.
        if elements(&assignment.left)
            .zip(elements(&assignment.right))
            .is_some_and(|(left, right)| left != right)
        {
            self.0.push(assignment.span().start().line);
        }
        visit::visit_expr_assign(self, assignment);
    }
}

fn packed_lines(file: &syn::File) -> Vec<usize> {
    let mut packed = Packed::default();
    packed.visit_file(file);
    packed.0
}

fn rust_files(path: PathBuf) -> Vec<PathBuf> {
    match path.read_dir() {
        Ok(entries) => entries.flat_map(|entry| rust_files(entry.unwrap().path())).collect(),
        Err(_) => Vec::from_iter(path.extension().is_some_and(|ending| ending == "rs").then_some(path)),
    }
}

#[test]
fn no_line_packs_several_assignments() {
    let source = "fn f() {
        let (a, mut b) = (1, 2);
        let (a, b): (u8, u8) = (1, 2);
        let [a, b] = [1, 2];
        match a { _ => (a.x, a.y) = (x, y) }
        (a.x, b) = (b, a.x);
        let (a, b) = pair();
        let pair = (1, 2);
        let (Some(a), Some(b)) = (x, y) else { return };
    }";
    assert_eq!(packed_lines(&syn::parse_file(source).unwrap()), [2, 3, 4, 5]);
    let files = ORDER.iter().flat_map(|folder| rust_files(path(&METADATA["workspace_root"]).join(folder)));
    assert_none(files.flat_map(|file| {
        let lines = packed_lines(&parse(&file)).into_iter();
        lines.map(move |line| format!("{}:{line}", relative(&METADATA, &file).display()))
    }));
}
