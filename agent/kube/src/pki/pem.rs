//! Reads and writes PEM. Reading tolerates what editors and mail clients do to a file.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rustls::pki_types::pem::{PemObject, SectionKind};
use zeroize::Zeroizing;

use super::PkiError;

/// One decoded block of a PEM file.
pub struct Block {
    pub kind: SectionKind,
    pub der: Zeroizing<Vec<u8>>,
}

/// Decodes every block. One that does not end is an error, since the file may be half written.
pub fn blocks(bytes: &[u8]) -> Result<Vec<Block>, PkiError> {
    let text = crate::text::decode(bytes)?;
    // Files that were joined with `cat` keep their byte-order marks, and may lack a last line break.
    let text = Zeroizing::new(text.replace('\u{feff}', "").replace("----------", "-----\n-----"));
    if text.contains("BEGIN ENCRYPTED PRIVATE KEY") || text.contains("4,ENCRYPTED") {
        return Err(PkiError::EncryptedKey);
    }
    let mut tidy = Zeroizing::new(String::with_capacity(text.len() + 1));
    for line in text.split(['\n', '\r']).map(str::trim).filter(|line| !line.is_empty()) {
        // rustls would skip a key of a TPM. The contents of a key decide its form, whatever its label.
        match line.split_once("TSS2 ") {
            Some((before, after)) => tidy.extend([before, after, "\n"]),
            None => tidy.extend([line, "\n"]),
        }
    }
    <(SectionKind, Vec<u8>)>::pem_slice_iter(tidy.as_bytes())
        .map(|block| {
            block.map(|(kind, der)| Block { kind, der: der.into() }).map_err(|_| PkiError::BrokenPem)
        })
        .collect()
}

/// Encodes one block.
pub fn encode(label: &str, der: &[u8]) -> String {
    let mut text = String::with_capacity(der.len() * 3 / 2 + 2 * label.len() + 40);
    text.extend(["-----BEGIN ", label, "-----\n"]);
    for line in der.chunks(48) {
        BASE64_STANDARD.encode_string(line, &mut text);
        text.push('\n');
    }
    text.extend(["-----END ", label, "-----\n"]);
    text
}
