//! Writes the linker script of a release build, which makes the binary and its resident memory smaller.
//!
//! The kernel maps a program 64 KiB at a time, so code that a box never runs costs it memory when it
//! lies between code that it does run. The script gathers such code, which it finds by mangled name.
//! A rename would undo that unnoticed, so the link of the full x86_64 build fails if a pattern matches nothing.
//! The other builds are not checked, since each inlines different functions.

use keylet_release_tests::Variant;

/// The parts of the script that depend on no Rust name. They add to the linker's default script.
const FIXED: &str = include_str!("../../link/size.ld");

/// True in a script unless the target is x86_64, the only one whose pages cannot be larger than 4 KiB.
const IS_ARM: &str = "CONSTANT(MAXPAGESIZE) > 4096";

// In a pattern, each name of a Rust path follows its length, and the first pattern that matches wins.

/// Functions that a daemon runs although their feature is off, and that the later patterns would take.
const ALWAYS_RUN: &[&str] = &[
    "*12NodeReporter7observe*",
    "*3tpm6device10set_device*",
    "*7tpm_key6decode*",
    "*7KeyFile*6Decode*",
    "*7KeyFile*11DecodeValue*",
];

/// Small functions that the later patterns must not take. Equal functions are merged, so the daemon may run
/// a generic one whichever type it is named after.
const SHARED: &[&str] = &[
    "*3ptr13drop_in_place*",
    "*5alloc7raw_vec*",
    "_RNv*5alloc3vec*3Vec*",
    "*7Display3fmt*",
    "*9call_once*",
    "*4Drop4drop*",
    "*9size_hint*",
    "*5Error6source*",
    "*9to_string*",
];

/// The code of volumes. It comes next, so that a box which has some maps no more than it must.
const VOLUMES: &[&str] = &[
    "*7handoff7volumes*",
    "*3api6volume*",
    "*8protobuf*",
    "*12placeholders*",
    "*11read_labels*",
    "*16decode_with_maps*",
    "*10list_watch*8RawValue*",
    "*7parsing8parsable*",
    "*10dir_of_app*",
    "*5Field4read*7AppName*",
];

/// Code of both builds that a daemon with the default configuration never runs.
const SELDOM_RUN: &[&str] = &[
    // Help and usage errors.
    "*13help_template*",
    "*12clap_builder5error*",
    "*did_you_mean*",
    "*15match_arg_error*",
    "*5Usage10write_args*",
    "*_build_bin_names*",
    "*18stylize_arg_suffix*",
    "*7anstyle*",
    "*12format_group*",
    "*16write_help_usage*",
    "*6strsim4jaro*",
    "*5btree*12clap_builder*",
    "*3fmt5Debug3fmt*",
    "*20RangedI64ValueParser*",
    // Parts of TLS that are not used with an API server. ChaCha20 is preferred to AES.
    "*5tls12*",
    "*6client3ech*",
    "*hello_retry_request*",
    "*17HelloRetryRequest*",
    "*17PresharedKeyOffer*",
    "*18ClientHelloPayload*4read*",
    "*23ServerKeyExchangeParams*",
    "*ExpectCompressedCertificate*",
    "*EchConfig*",
    "*6webpki3crl*",
    "*37extract_trust_anchor_from_v1*",
    "*4aead7aes_gcm*",
    "*16ClientExtensions19read_extension_body*",
    "*4quic*",
    "*9BmpString*",
    "*9clone_one*",
    "*6client5handy5cache*",
    "*22verify_tls12_signature*",
    "*42check_presented_id_conforms_to_constraints*",
    // YAML that no kubeconfig has.
    "*14scan_directive*",
    "*18fetch_block_scalar*",
    "*9fetch_tag*",
    // P-256 with SHA-512.
    "*_4p256*",
    "*13crypto_bigint*",
    // A box's own key is ECDSA in PKCS #8, so it never signs with RSA or Ed25519.
    "*3rsa7keypair*",
    "*3pki4sec1*",
    "*9RsaSigner*",
    "*24elem_exp_consttime_inner*",
    "*x25519_sc_*",
    "*_scalarmult_vartime",
    // Features that are off by default.
    "*3sys7process*",
    "*5btree*8OsString*",
    "*7handoff6Listen*",
    "*11EventObject*",
    "*5child3run*",
    "*5child5spawn*",
    "*11exec_plugin3run*",
    "*3jwt*",
    "*21credential_other_than*",
    "*20ExecCredentialStatus*",
    "*13table_address*",
    "*5lease5claim*",
    "*5lease3get*",
    "*19rotate_recovery_key*",
    "*18recovery_fallbacks*",
    "*8settings8webhooks*7service*",
    "*7UintRef*",
    "*8tcp_peer*",
    "*13address_range*",
    "*33write_extension_request_attribute*",
    "*20write_x509_extension*",
    "*7AppName*",
    "*13dial_loopback*",
    "*7machine8describe*",
    "*7handoff5proxy*",
    "*7handoff6tokens*",
    "*7handoff8webhooks*",
    "*7manager5extra*",
    "*13rotate_extras*",
    "*8settings12certificates*",
    "*6keylet7metrics*",
    "*3api4node*",
    "*9reporting4node*",
    "*5lease9heartbeat*",
    "*3api5event*",
    "*3api13token_request*",
    "*9transport6tunnel*",
    "*10kubeconfig6plugin*",
    "*9transport5roots*",
    "*7manager7updates*",
    "*12RecoveryFile*",
    "*14write_recovery*",
    "*9reporting8recovery*",
    "*3api14recovery_token*",
    "*3api6record*",
    "*4pkix4name*",
    "*keylet_platform3tpm*",
    "*3pki7tpm_key*",
    "*3pki11endorsement*",
    "*20handshake_on_threads*",
    // Following a change of CA or of address.
    "*3pki4link*",
    "*3api5links*",
    "*12LinkFollower6search*",
    "*15dial_unverified*",
    "*13ServerUpdater5prove*",
    // Commands that run in a process of their own.
    "*6doctor*",
    "*5Stdin*",
    "*3api13access_review*",
    "*12StatusReport*",
    "*10from_value*6status6report*",
    "*7private2de7content*",
    "*11ExtraReport*",
    "*17DaemonEnvironment*",
    "*18KubeconfigReloader*",
    "*3cli4join*",
    "*3cli6status*",
    "*3cli10credential*",
    "*3cli5proxy*",
    "*3cli5reset*",
    "*5Store5reset*",
    "*10Connection8exchange*",
    "*3cli6config*check*",
    "*3cli6rotate*",
    "*3cli3tpm8identify*",
    "*13kubeadm_flags*",
    "*13hide_argument*",
    "*4join6portal*",
    "*7request18wait_with_progress*",
    "*3cli7request*",
    "*7manager4join*",
    "*4join9discovery*",
];

/// The object files of ring's AES-GCM, which is written in C and assembly.
const AES_OBJECTS: [&str; 2] = ["*aes*.o(.text .text.*)", "*ghash*.o(.text)"];

/// Code that only the full build has, and that its daemon never runs.
///
/// The digit asks for a path inside the crate. A name also ends with the crate that instantiated it,
/// and the daemon shares such instances of generic functions.
const CLUSTER: &[&str] = &[
    "*14keylet_cluster[0-9]*",
    "*3cli5admin*",
    // Reading lists, objects' metadata and CSRs, and removing from a cache.
    "*3api6object*",
    "*11ListedLease*",
    "*11CheckInJson*11Deserialize*",
    "*12link_signing*",
    "*10list_pages*",
    "*7lenient*",
    "*8der_sort*",
    "*_3aes*",
    "*8csv_core*",
    "*3csv6reader*",
    "*8BTreeSet*",
    "*11byte_record*",
    "*5btree*8Internal*",
    "*5Lease8check_in*",
    "*4yaml5block*",
    "*3api5write*",
    "*3api*7StrRead*",
    "*7StrRead*3api*",
    "*5slice4sort6stable*",
    "*9x509_cert7request*",
    "*16BalancingContext*",
    "*5btree3map*14keylet_cluster",
    "*7StrRead*14keylet_cluster",
];

/// The text of the script for `variant`.
pub fn text(variant: Variant) -> String {
    let cluster = if variant == Variant::Full { CLUSTER } else { &[] };
    let names = [ALWAYS_RUN, SHARED, VOLUMES, cluster, SELDOM_RUN]
        .concat()
        .into_iter()
        .map(|name| format!("*(.text.{name})"));
    let patterns = names.chain(AES_OBJECTS.map(String::from));
    let (mut groups, mut checks) = (String::new(), String::new());
    for (index, pattern) in patterns.enumerate() {
        groups += &format!("    start{index} = .; {pattern} end{index} = .;\n");
        if variant == Variant::Full {
            let message = format!("no code matches {pattern}: update {}", file!());
            checks += &format!("ASSERT({IS_ARM} || end{index} > start{index}, {message:?});\n");
        }
    }
    format!("{FIXED}\nSECTIONS {{ .text.groups : {{\n{groups}}} }} INSERT AFTER .text;\n{checks}")
}
