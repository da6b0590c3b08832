#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    (keylet_model::hostile::tpm::REPLIES.check)(input);
});
