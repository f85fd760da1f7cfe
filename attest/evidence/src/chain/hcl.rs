//! The claims of Azure's paravisor, the HCL.

use crate::input::parse_report_data;

/// What the guest gave the paravisor to attest. The paravisor keeps REPORT_DATA for the claims' hash.
pub fn user_data(claims: &[u8]) -> Option<[u8; 64]> {
    #[derive(serde::Deserialize)]
    struct Claims {
        #[serde(rename = "user-data")]
        user_data: String,
    }
    parse_report_data(&serde_json::from_slice::<Claims>(claims).ok()?.user_data).ok()
}
