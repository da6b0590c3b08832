//! `keylet tpm identify`

use keylet_kube::json;
use keylet_kube::pki::EndorsementKey;
use keylet_kube::problem::Problem;
use keylet_platform::tpm::TpmError;
use serde::Serialize;

use super::{Common, Format, print, print_line};

// The subcommands of `keylet tpm`.
#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the hash of the endorsement key, for `keylet fleet add --tpm-ek`
    Identify(IdentifyArgs),
}

// The arguments of `keylet tpm identify`.
#[derive(clap::Args)]
pub struct IdentifyArgs {
    /// The form of the output
    #[arg(long, short, value_enum, default_value_t, ignore_case = true, value_name = "FORMAT")]
    output: Format,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct TpmJson {
    ek: String,
    /// Any of these names the TPM on the inventory.
    endorsement_keys: Vec<KeyJson>,
}

#[derive(Serialize)]
struct KeyJson {
    algorithm: &'static str,
    hash: String,
}

pub fn identify(common: &Common, args: &IdentifyArgs) -> Result<(), Problem> {
    common.settings()?;
    let keys = EndorsementKey::all()?;
    let ek = keys.first().ok_or(TpmError::Locked)?.pin().to_string();
    let describe =
        |key: &EndorsementKey| KeyJson { algorithm: key.algorithm().name(), hash: key.pin().to_string() };
    match args.output {
        Format::Text => print_line(&ek),
        Format::Json => {
            print(&json::to_pretty(&TpmJson { ek, endorsement_keys: keys.iter().map(describe).collect() }))
        }
    }
}
