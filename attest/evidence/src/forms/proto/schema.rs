//! The messages of go-sev-guest's package `sevsnp`.

use super::super::fields::{Field, field};
use prost_reflect::prost_types::field_descriptor_proto::{Label, Type};
use prost_reflect::prost_types::{
    DescriptorProto, EnumDescriptorProto, EnumValueDescriptorProto, FieldDescriptorProto,
    FileDescriptorProto, MessageOptions,
};
use prost_reflect::{DescriptorPool, MessageDescriptor};
use snp_abi::cert_table::{ARK, ASK, Guid, VCEK, VLEK};
use snp_abi::report::AttestationReport;
use std::sync::LazyLock;

/// The fields of `Report` that are also the firmware's, with their numbers.
pub const REPORT: [(i32, &str, Field); 30] = [
    (1, "version", field!(version)),
    (2, "guest_svn", field!(guest_svn)),
    (3, "policy", field!(policy)),
    (4, "family_id", field!(family_id)),
    (5, "image_id", field!(image_id)),
    (6, "vmpl", field!(vmpl)),
    (7, "signature_algo", field!(signature_algo)),
    (8, "current_tcb", field!(current_tcb)),
    (9, "platform_info", field!(platform_info)),
    (10, "signer_info", field!(key_info)),
    (11, "report_data", field!(report_data)),
    (12, "measurement", field!(measurement)),
    (13, "host_data", field!(host_data)),
    (14, "id_key_digest", field!(id_key_digest)),
    (15, "author_key_digest", field!(author_key_digest)),
    (16, "report_id", field!(report_id)),
    (17, "report_id_ma", field!(report_id_ma)),
    (18, "reported_tcb", field!(reported_tcb)),
    (19, "chip_id", field!(chip_id)),
    (20, "committed_tcb", field!(committed_tcb)),
    (21, "current_build", field!(current_version.build)),
    (22, "current_minor", field!(current_version.minor)),
    (23, "current_major", field!(current_version.major)),
    (24, "committed_build", field!(committed_version.build)),
    (25, "committed_minor", field!(committed_version.minor)),
    (26, "committed_major", field!(committed_version.major)),
    (27, "launch_tcb", field!(launch_tcb)),
    (28, "signature", field!(signature)),
    (30, "launch_mit_vector", field!(launch_mit_vector)),
    (31, "current_mit_vector", field!(current_mit_vector)),
];

/// The one other field: family, model and stepping, packed as in CPUID's leaf 1.
pub const CPUID: &str = "cpuid1eax_fms";

/// The fields of `CertificateChain` that are entries of a certificate table.
pub const CERTIFICATES: [(i32, &str, Guid); 4] =
    [(1, "vcek_cert", VCEK), (2, "ask_cert", ASK), (3, "ark_cert", ARK), (6, "vlek_cert", VLEK)];

/// The two messages that a file can be.
pub struct Schema {
    pub attestation: MessageDescriptor,
    pub report: MessageDescriptor,
}

pub static SCHEMA: LazyLock<Schema> = LazyLock::new(|| {
    let mut pool = DescriptorPool::global();
    let file = FileDescriptorProto {
        name: Some("sevsnp.proto".into()),
        package: Some("sevsnp".into()),
        syntax: Some("proto3".into()),
        dependency: vec!["google/protobuf/wrappers.proto".into()],
        message_type: vec![attestation(), report(), chain(), product()],
        ..Default::default()
    };
    pool.add_file_descriptor_proto(file).expect("the schema is valid");
    let find = |name| pool.get_message_by_name(name).expect("the schema has it");
    Schema { attestation: find("sevsnp.Attestation"), report: find("sevsnp.Report") }
});

fn attestation() -> DescriptorProto {
    let parts =
        [(1, "report", "Report"), (2, "certificate_chain", "CertificateChain"), (3, "product", "SevProduct")];
    message("Attestation", parts.map(|(number, name, kind)| of_type(number, name, kind)))
}

fn report() -> DescriptorProto {
    let kind = |field: Field| match field(&mut AttestationReport::default()).len() {
        ..=4 => Type::Uint32,
        8 => Type::Uint64,
        _ => Type::Bytes,
    };
    let fields = REPORT.map(|(number, name, field)| scalar(number, name, kind(field)));
    message("Report", fields.into_iter().chain([scalar(29, CPUID, Type::Uint32)]))
}

fn chain() -> DescriptorProto {
    let mut entry = message("ExtrasEntry", [scalar(1, "key", Type::String), scalar(2, "value", Type::Bytes)]);
    entry.options = Some(MessageOptions { map_entry: Some(true), ..Default::default() });
    let mut extras = of_type(7, "extras", "ExtrasEntry");
    extras.set_label(Label::Repeated);
    let certificates = CERTIFICATES.map(|(number, name, _)| scalar(number, name, Type::Bytes));
    let fields = certificates.into_iter().chain([scalar(4, "firmware_cert", Type::Bytes), extras]);
    DescriptorProto { nested_type: vec![entry], ..message("CertificateChain", fields) }
}

/// Nobody signs it, so it is parsed and never used.
fn product() -> DescriptorProto {
    let value = |(name, number)| EnumValueDescriptorProto {
        name: Some(format!("SEV_PRODUCT_{name}")),
        number: Some(number),
        options: None,
    };
    let names = EnumDescriptorProto {
        name: Some("SevProductName".into()),
        value: ["UNKNOWN", "MILAN", "GENOA", "TURIN"].into_iter().zip(0..).map(value).collect(),
        ..Default::default()
    };
    let fields = [
        of_type(1, "name", "SevProductName"),
        scalar(2, "stepping", Type::Uint32),
        of_type(3, "machine_stepping", ".google.protobuf.UInt32Value"),
    ];
    DescriptorProto { enum_type: vec![names], ..message("SevProduct", fields) }
}

fn message(name: &str, fields: impl IntoIterator<Item = FieldDescriptorProto>) -> DescriptorProto {
    DescriptorProto { name: Some(name.into()), field: fields.into_iter().collect(), ..Default::default() }
}

fn untyped(number: i32, name: &str) -> FieldDescriptorProto {
    let label = Some(Label::Optional.into());
    FieldDescriptorProto { name: Some(name.into()), number: Some(number), label, ..Default::default() }
}

fn scalar(number: i32, name: &str, kind: Type) -> FieldDescriptorProto {
    FieldDescriptorProto { r#type: Some(kind.into()), ..untyped(number, name) }
}

fn of_type(number: i32, name: &str, kind: &str) -> FieldDescriptorProto {
    FieldDescriptorProto { type_name: Some(kind.into()), ..untyped(number, name) }
}
