//! Seeded mutations of valid inputs, through the checks that the fuzz targets use.

use std::io::{self, Read};
use std::panic;

use fastrand::Rng;
use keylet_core::limits;
use keylet_kube::json::{Filter, JsonError, Shape};
use keylet_model::hostile::http::{self, Pieces, transcript};
use keylet_model::hostile::{SECRET, Target, config, json, state, tpm, words};
use serde_json::Value;

const PUNCTUATION: &[u8] = b"\0\t\r\n \"#%&'*+,-./019:;<>?@[\\]aeu{|}~!\xc3\xff";

fn mutate(input: &mut Vec<u8>, other: &[u8], random: &mut Rng) {
    let start = random.usize(..=input.len());
    let end = (start + random.usize(..12)).min(input.len());
    let piece = &other[random.usize(..other.len())..];
    let mark = PUNCTUATION[random.usize(..PUNCTUATION.len())];
    let (replaced, replacement) = match random.u8(..12) {
        0 => (start..input.len(), Vec::new()),
        1 => (start..start, input[start..end].repeat(random.usize(..80))),
        2 | 3 => (start..end, Vec::new()),
        4 | 5 => (start..end, piece[..random.usize(..=piece.len().min(30))].to_vec()),
        6 => (start..end.min(start + 1), vec![random.u8(..)]),
        7..10 => (start..end.min(start + 1), vec![mark]),
        _ => (start..start, vec![mark]),
    };
    input.splice(replaced, replacement);
}

fn assert_survives_mutations(target: Target, cases: u64) {
    let samples = (target.samples)();
    assert!(samples.iter().all(|sample| (target.check)(sample)), "a sample is refused");
    let accepted = (0..cases).filter(|seed| {
        let mut random = Rng::with_seed(*seed);
        let mut input = random.choice(&samples).unwrap().clone();
        for _ in 0..random.u8(1..4) {
            mutate(&mut input, random.choice(&samples).unwrap(), &mut random);
        }
        panic::catch_unwind(|| (target.check)(&input))
            .unwrap_or_else(|_| panic!("seed {seed}, input \"{}\"", input.escape_ascii()))
    });
    let accepted = accepted.count() as u64;
    assert!((cases / 50..cases - cases / 50).contains(&accepted), "{accepted} of {cases} were accepted");
}

#[test]
fn http_framing_is_the_same_in_any_split() {
    assert_survives_mutations(http::TARGET, 10_000);
}

#[test]
fn the_json_filter_agrees_with_serde_json_in_any_split() {
    assert_survives_mutations(json::TARGET, 20_000);
}

#[test]
fn kubeconfigs_and_settings_round_trip_and_keep_secrets() {
    assert_survives_mutations(config::TARGET, 5000);
}

#[test]
fn tokens_pins_urls_and_pem_round_trip_and_keep_secrets() {
    assert_survives_mutations(words::TOKENS, 20_000);
}

#[test]
fn durations_and_times_round_trip() {
    assert_survives_mutations(words::DURATIONS, 20_000);
}

#[test]
fn no_contents_of_one_state_file_cost_the_identity() {
    assert_survives_mutations(state::TARGET, 1500);
}

#[test]
fn no_reply_of_a_tpm_causes_a_panic_or_a_loop() {
    assert_survives_mutations(tpm::REPLIES, 20_000);
}

#[test]
fn annotations_challenges_and_wrapped_keys_round_trip() {
    assert_survives_mutations(tpm::TEXTS, 20_000);
}

fn any_value(random: &mut Rng, depth: u8) -> Value {
    let text = |random: &mut Rng| -> String {
        let ranges = ['\0'..='\x7f', '\0'..=char::MAX];
        (0..random.u8(..10)).map(|index| random.char(ranges[usize::from(index % 2)].clone())).collect()
    };
    match random.u8(if depth == 0 { ..4 } else { ..7 }) {
        0 => random.choice([Value::Null, true.into(), false.into()]).unwrap(),
        1 => random.i64(..).into(),
        2 => f64::from_bits(random.u64(..)).into(),
        3 => text(random).into(),
        4 => (0..random.u8(..4)).map(|_| any_value(random, depth - 1)).collect(),
        _ => (0..random.u8(..4)).map(|_| (text(random), any_value(random, depth - 1))).collect(),
    }
}

#[test]
fn any_json_within_the_limits_passes_the_filter() {
    for seed in 0..3000 {
        let mut random = Rng::with_seed(seed);
        let text = format!("{:#}", Value::from(vec![any_value(&mut random, 5)]));
        assert!(json::filter(Shape::All, text.as_bytes(), 7).is_ok(), "{text}");
        assert!((json::TARGET.check)(text.as_bytes()));
    }
}

#[test]
fn an_endless_head_or_chunk_line_is_cut_off() {
    const PLENTY: u64 = 1 << 20;
    let chunked = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n";
    for (start, endless) in [
        ("", "\r\n"),
        ("", "HTTP/1.1 100 Continue\r\n\r\n"),
        ("HTTP/1.1 200 ", "a"),
        ("HTTP/1.1 200 OK\r\nA: ", "a"),
        ("HTTP/1.1 200 OK\r\n", "A: b\r\n"),
        (chunked, "0"),
        (&format!("{chunked}1;"), "a"),
        (&format!("{chunked}0\r\n"), "A: b\r\n"),
    ] {
        let source = io::Cursor::new(start.to_owned() + &endless.repeat(PLENTY as usize)).take(PLENTY);
        let mut stream = Pieces { source, most: 1000, random: Rng::with_seed(0) };
        assert!(transcript(&mut stream, false).bodies.is_empty());
        let read = PLENTY - stream.source.limit();
        assert!(read <= limits::HTTP_BUFFER_BYTES as u64, "{read} bytes of {start:?} and {endless:?}");
    }
}

#[test]
fn endless_json_is_refused_once_its_buffer_is_full() {
    for (start, endless, error) in [
        ("[\"", "a", JsonError::TooLarge),
        ("[", "1,", JsonError::TooLarge),
        ("", "[", JsonError::TooDeep),
        ("", "{\"a\":", JsonError::TooDeep),
    ] {
        let mut output = [0; 1024];
        let input = start.to_owned() + &endless.repeat(output.len());
        assert_eq!(Filter::new(Shape::All, &mut output).feed(input.as_bytes()), Err(error));
    }
}

#[test]
fn a_typing_error_beside_a_secret_does_not_show_it() {
    let marks = || PUNCTUATION.iter().map(|mark| char::from(*mark));
    for (before, after) in marks().flat_map(|before| marks().map(move |after| (before, after))) {
        let cluster = "clusters:\n- cluster:\n    server: a\n";
        config::assert_shows_no_secret(&format!(
            "{cluster}users:\n- user:\n    token: {before}{SECRET}{after}\n"
        ));
        config::assert_shows_no_secret(&format!(
            "{cluster}    proxy-url: http://me:{before}{SECRET}{after}@b\n"
        ));
    }
}
