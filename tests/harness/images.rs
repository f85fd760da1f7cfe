//! Container images that buildah makes from Debian's packages, as cached OCI archives, and a registry on loopback.

use artifacts::{Apt, Cache, Key, Scratch, local_suite, tool, unpack_deb};
use std::fs::{self, File};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

/// Of every file in an image, and of the image itself.
const TIMESTAMP: &str = "1700000000";
const PASSWD: &str =
    "root:x:0:0::/root:/bin/sh\nredis:x:999:999::/data:/bin/false\nnobody:x:65534:65534::/:/bin/false\n";
const GROUP: &str = "root:x:0:\nredis:x:999:\nnogroup:x:65534:\n";

/// The interpreter and its minimal library, precompiled. The entry point is `python3`.
pub fn python() -> PathBuf {
    from_debian("python", &["python3-minimal"], r#"ENTRYPOINT ["python3"]"#, |tree| {
        // This machine's Python is of the same suite. Modules that go by a hash survive the change of their times.
        let mut compile = tool::isolated("/usr/bin/python3");
        compile.args(["-m", "compileall", "-q", "--invalidation-mode", "unchecked-hash", "-s"]);
        tool::run(compile.arg(tree).args(["-p", "/"]).arg(tree.join("usr/lib"))).unwrap();
    })
}

/// `gcc` or `cc`, the C library's headers, dash and coreutils. The command is `sh`.
pub fn compiler() -> PathBuf {
    from_debian("compiler", &["gcc", "libc6-dev", "dash", "coreutils"], r#"CMD ["sh"]"#, |tree| {
        symlink("gcc", tree.join("usr/bin/cc")).unwrap();
    })
}

/// Redis on port 6379 of all addresses, as the user `redis` (999) in its own `/data`.
pub fn redis() -> PathBuf {
    let instructions = r#"COPY --chown=999:999 data /data
        USER redis
        WORKDIR /data
        EXPOSE 6379
        CMD ["redis-server", "--protected-mode", "no", "--save", ""]"#;
    from_debian("redis", &["redis-server"], instructions, |tree| {
        fs::create_dir(tree.with_file_name("data")).unwrap();
        fs::write(tree.with_file_name("data").join(".keep"), "").unwrap();
    })
}

/// A static busybox with its applets in `/bin`. The command is `sh`.
pub fn busybox() -> PathBuf {
    from_debian("busybox", &["busybox-static"], r#"CMD ["sh"]"#, |tree| {
        let applets = tool::output(Command::new(tree.join("bin/busybox")).arg("--list")).unwrap();
        for applet in applets.lines().filter(|applet| *applet != "busybox") {
            symlink("busybox", tree.join("bin").join(applet)).unwrap();
        }
    })
}

/// Nothing but a static program, `/program`, which is the entry point.
pub fn scratch(program: &[u8]) -> PathBuf {
    image("scratch", Key::default().with(program), r#"ENTRYPOINT ["/program"]"#, |_, tree| {
        fs::write(tree.join("program"), program).unwrap();
        fs::set_permissions(tree.join("program"), PermissionsExt::from_mode(0o755)).unwrap();
    })
}

fn from_debian(name: &str, packages: &[&str], instructions: &str, finish: impl FnOnce(&Path)) -> PathBuf {
    image(name, Key::default().with(local_suite()).with(packages.join(" ")), instructions, |cache, tree| {
        let apt = Apt::binaries(cache, local_suite()).unwrap();
        let debs = apt.download_with_dependencies(packages, &tree.with_file_name("debs")).unwrap();
        drop(apt);
        debs.iter().for_each(|deb| unpack_deb(deb, tree).unwrap());
        // From Debian 13 on, packages count on these links and do not bring them.
        for name in ["bin", "lib", "lib64", "sbin"] {
            if !tree.join(name).exists() && tree.join("usr").join(name).exists() {
                symlink(format!("usr/{name}"), tree.join(name)).unwrap();
            }
        }
        for (name, mode) in [("etc", 0o755), ("root", 0o700), ("tmp", 0o1777)] {
            fs::create_dir_all(tree.join(name)).unwrap();
            fs::set_permissions(tree.join(name), PermissionsExt::from_mode(mode)).unwrap();
        }
        fs::write(tree.join("etc/passwd"), PASSWD).unwrap();
        fs::write(tree.join("etc/group"), GROUP).unwrap();
        finish(tree);
    })
}

/// An image of the tree that `fill` makes. Raise the number in the key when a tree changes.
fn image(name: &str, key: Key, instructions: &str, fill: impl FnOnce(&Cache, &Path)) -> PathBuf {
    let cache = Cache::open().unwrap();
    let key = key.with("1").with(instructions).with(PASSWD).with(GROUP);
    let entry = cache.entry(&format!("image-{name}"), &key, |entry| {
        let folder = tool::build_folder("image")?;
        let context = folder.path().join("context");
        fs::create_dir_all(context.join("tree"))?;
        fill(&cache, &context.join("tree"));
        fs::write(context.join("Containerfile"), format!("FROM scratch\nCOPY tree /\n{instructions}\n"))?;
        let buildah = || {
            let mut buildah = Command::new("buildah");
            buildah.current_dir(&folder).env("TMPDIR", folder.path()).args(["--storage-driver", "vfs"]);
            buildah
                .arg("--root")
                .arg(folder.path().join("storage"))
                .arg("--runroot")
                .arg(folder.path().join("run"));
            buildah
        };
        let options = ["--isolation", "chroot", "--pull-never", "--timestamp", TIMESTAMP, "--tag", name];
        tool::run(buildah().arg("build").args(options).arg(&context))?;
        tool::run(buildah().args(["push", name, &format!("oci-archive:image.tar:{name}")]))?;
        // Only buildah can remove what it has stored under an ordinary user's other ids.
        tool::run(buildah().args(["rmi", "--all"]))?;
        fs::copy(folder.path().join("image.tar"), entry.join("image.tar"))?;
        Ok(())
    });
    entry.unwrap().join("image.tar")
}

/// Debian's `docker-registry` on a free port of loopback, until this is dropped.
pub struct Registry {
    /// `127.0.0.1:PORT`.
    pub host: String,
    server: Child,
    folder: Scratch,
}

impl Registry {
    /// What [`Self::with_password`] takes, as `USER:PASSWORD`.
    pub const CREDENTIALS: &str = "tester:open sesame";

    /// With plain HTTP, for anyone.
    pub fn start() -> Self {
        Self::serve(Scratch::new("registry").unwrap(), "")
    }

    /// With HTTPS under its own [`Self::certificate`], and only for [`Self::CREDENTIALS`].
    pub fn with_password() -> Self {
        let folder = Scratch::new("registry").unwrap();
        // The password's bcrypt hash.
        fs::write(
            folder.path().join("passwords"),
            "tester:$2b$04$nestedsvsmtestsaltabcuc7fbdNT1gqy99SXFTmH9rynX5xJmOi6\n",
        )
        .unwrap();
        let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out certificate.pem \
                       -subj /CN=registry -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
        tool::run(Command::new("openssl").args(request.split(' ')).current_dir(&folder)).unwrap();
        let settings = "  tls: {certificate: certificate.pem, key: key.pem}\n\
                        auth: {htpasswd: {realm: tests, path: passwords}}\n";
        Self::serve(folder, settings)
    }

    pub fn certificate(&self) -> PathBuf {
        self.folder.path().join("certificate.pem")
    }

    /// `settings` continue the section `http`.
    fn serve(folder: Scratch, settings: &str) -> Self {
        let storage = "storage: {filesystem: {rootdirectory: storage}}";
        let settings = format!("version: 0.1\n{storage}\nhttp:\n  addr: 127.0.0.1:0\n{settings}");
        fs::write(folder.path().join("config.yml"), settings).unwrap();
        let log = folder.path().join("log");
        let mut command = Command::new(registry_program());
        command.args(["serve", "config.yml"]).current_dir(&folder).env("OTEL_TRACES_EXPORTER", "none");
        let server = command.stdout(Stdio::null()).stderr(File::create(&log).unwrap()).spawn().unwrap();
        let mut registry = Self { host: String::new(), server, folder };
        let start = Instant::now();
        loop {
            let text = fs::read_to_string(&log).unwrap();
            if let Some((host, _)) =
                text.split_once("listening on ").and_then(|(_, rest)| rest.split_once(['"', ',']))
            {
                registry.host = host.into();
                return registry;
            }
            let is_starting = registry.server.try_wait().unwrap().is_none() && start.elapsed().as_secs() < 60;
            assert!(is_starting, "the registry did not start:\n{text}");
            sleep(Duration::from_millis(20));
        }
    }

    /// Copies an OCI archive to `name`, which may have a tag, and returns the reference.
    pub fn push(&self, archive: impl AsRef<Path>, name: &str) -> String {
        let reference = format!("{}/{name}", self.host);
        let mut skopeo = Command::new("skopeo");
        skopeo.args([
            "--insecure-policy",
            "copy",
            "--all",
            "--dest-tls-verify=false",
            "--dest-creds",
            Self::CREDENTIALS,
        ]);
        skopeo
            .arg(format!("oci-archive:{}", archive.as_ref().display()))
            .arg(format!("docker://{reference}"));
        tool::run(&mut skopeo).unwrap();
        reference
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        let _ = self.server.kill();
        let _ = self.server.wait();
    }
}

/// Installing the package would start a service.
fn registry_program() -> PathBuf {
    let cache = Cache::open().unwrap();
    let entry = cache.entry("docker-registry", &Key::default().with(local_suite()), |entry| {
        let folder = tool::build_folder("deb")?;
        let deb = folder.path().join("registry.deb");
        Apt::binaries(&cache, local_suite())?.download("docker-registry", &deb)?;
        unpack_deb(&deb, folder.path())?;
        fs::copy(folder.path().join("usr/bin/docker-registry"), entry.join("docker-registry"))?;
        Ok(())
    });
    entry.unwrap().join("docker-registry")
}
