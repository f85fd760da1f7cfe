//! Layers and OCI layouts, entry by entry.

use crate::harness::Folder;
use flate2::write::GzEncoder;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use std::fs;
use std::io::Write;
use std::path::PathBuf;
use tar::{Builder, EntryType, Header};

pub const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub const INDEX: &str = "application/vnd.oci.image.index.v1+json";

#[derive(Clone)]
pub struct Entry {
    pub header: Header,
    path: Vec<u8>,
    target: Vec<u8>,
    data: Vec<u8>,
    records: Vec<(String, Vec<u8>)>,
}

pub fn entry(kind: EntryType, path: impl AsRef<[u8]>) -> Entry {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mtime(1_600_000_000);
    header.set_size(0);
    let entry = Entry { header, path: path.as_ref().into(), target: vec![], data: vec![], records: vec![] };
    entry.mode(0o755).owner(0, 0)
}

pub fn file(path: impl AsRef<[u8]>, data: impl AsRef<[u8]>) -> Entry {
    let mut entry = entry(EntryType::Regular, path).mode(0o644);
    entry.data = data.as_ref().into();
    entry.header.set_size(entry.data.len() as u64);
    entry
}

pub fn dir(path: impl AsRef<[u8]>) -> Entry {
    entry(EntryType::Directory, path)
}

pub fn symlink(path: impl AsRef<[u8]>, target: impl AsRef<[u8]>) -> Entry {
    Entry { target: target.as_ref().into(), ..entry(EntryType::Symlink, path) }
}

pub fn link(path: impl AsRef<[u8]>, target: impl AsRef<[u8]>) -> Entry {
    Entry { target: target.as_ref().into(), ..entry(EntryType::Link, path) }
}

impl Entry {
    pub fn mode(mut self, mode: u32) -> Self {
        self.header.set_mode(mode);
        self
    }

    pub fn owner(mut self, uid: u64, gid: u64) -> Self {
        self.header.set_uid(uid);
        self.header.set_gid(gid);
        self
    }

    pub fn device(mut self, major: u32, minor: u32) -> Self {
        self.header.set_device_major(major).unwrap();
        self.header.set_device_minor(minor).unwrap();
        self
    }

    /// Adds a PAX record.
    pub fn with(mut self, key: &str, value: impl AsRef<[u8]>) -> Self {
        self.records.push((key.into(), value.as_ref().into()));
        self
    }

    pub fn xattr(self, name: &str, value: impl AsRef<[u8]>) -> Self {
        self.with(&format!("SCHILY.xattr.{name}"), value)
    }
}

/// Names go in as they are, however wrong.
pub fn layer(entries: &[Entry]) -> Vec<u8> {
    let mut archive = Builder::new(Vec::new());
    for Entry { header, path, target, data, records } in entries {
        archive.append_pax_extensions(records.iter().map(|(key, value)| (&key[..], &value[..]))).unwrap();
        let mut header = header.clone();
        let fields = header.as_old_mut();
        for (field, text, kind) in [
            (&mut fields.name, path, EntryType::GNULongName),
            (&mut fields.linkname, target, EntryType::GNULongLink),
        ] {
            field.iter_mut().zip(text).for_each(|(place, byte)| *place = *byte);
            if text.len() > field.len() {
                let mut long = file("", text).header;
                long.set_entry_type(kind);
                archive.append_data(&mut long, "long", &text[..]).unwrap();
            }
        }
        header.set_cksum();
        archive.append(&header, &data[..]).unwrap();
    }
    archive.into_inner().unwrap()
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub fn digest(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(bytes)))
}

/// An OCI layout, as the folder `layout` of a working directory.
pub struct Layout(pub Folder);

impl Layout {
    pub fn new() -> Self {
        let layout = Self(Folder::new());
        fs::create_dir_all(layout.0.path("layout/blobs/sha256")).unwrap();
        layout.0.write("layout/oci-layout", r#"{"imageLayoutVersion":"1.0.0"}"#);
        layout
    }

    /// With one image of plain layers, named `app`.
    pub fn of(layers: &[Vec<u8>]) -> Self {
        let layout = Self::new();
        layout.offer(&[("app", &layout.image(layers, json!({}), <[u8]>::to_vec))]);
        layout
    }

    pub fn path(&self) -> PathBuf {
        self.0.path("layout")
    }

    pub fn blob_path(&self, descriptor: &Value) -> PathBuf {
        self.path().join("blobs").join(descriptor["digest"].as_str().unwrap().replace(':', "/"))
    }

    pub fn document(&self, descriptor: &Value) -> Value {
        serde_json::from_slice(&fs::read(self.blob_path(descriptor)).unwrap()).unwrap()
    }

    /// Returns its descriptor, as do the following.
    pub fn blob(&self, media_type: &str, bytes: &[u8]) -> Value {
        let descriptor = json!({ "mediaType": media_type, "digest": digest(bytes), "size": bytes.len() });
        fs::write(self.blob_path(&descriptor), bytes).unwrap();
        descriptor
    }

    /// `fields` replace those of a plain configuration.
    pub fn image(&self, layers: &[Vec<u8>], fields: Value, compress: impl Fn(&[u8]) -> Vec<u8>) -> Value {
        let diff_ids = Vec::from_iter(layers.iter().map(|layer| digest(layer)));
        let mut config = json!({ "os": "linux", "architecture": "amd64", "rootfs": { "type": "layers", "diff_ids": diff_ids } });
        config.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        let config = self.blob("application/vnd.oci.image.config.v1+json", config.to_string().as_bytes());
        let layers =
            layers.iter().map(|layer| self.blob("application/vnd.oci.image.layer.v1.tar", &compress(layer)));
        let manifest = json!({ "schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": Vec::from_iter(layers) });
        self.blob(MANIFEST, manifest.to_string().as_bytes())
    }

    pub fn index(&self, manifests: &[Value]) -> Value {
        let index = json!({ "schemaVersion": 2, "mediaType": INDEX, "manifests": manifests });
        self.blob(INDEX, index.to_string().as_bytes())
    }

    /// Writes `index.json`.
    pub fn offer(&self, images: &[(&str, &Value)]) {
        let named = images.iter().map(|&(name, descriptor)| {
            let mut descriptor = descriptor.clone();
            descriptor["annotations"] = json!({ "org.opencontainers.image.ref.name": name });
            descriptor
        });
        let index = json!({ "schemaVersion": 2, "manifests": Vec::from_iter(named) });
        self.0.write("layout/index.json", index.to_string());
    }
}

/// A descriptor as an index has it, for `OS/ARCHITECTURE[/VARIANT]`.
pub fn for_platform(descriptor: &Value, platform: &str) -> Value {
    let mut descriptor = descriptor.clone();
    descriptor["platform"] = ["os", "architecture", "variant"].into_iter().zip(platform.split('/')).collect();
    descriptor
}
