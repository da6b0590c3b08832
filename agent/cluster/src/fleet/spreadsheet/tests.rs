use keylet_kube::identity::IdentityKind;

use super::*;
use crate::api::record::Labels;
use crate::fleet::status::tests::{NOW, record, report};
use crate::fleet::{Fleet, Listing};

const CLEAN: &str = "name,identity,label:site,retired\ngw-1,device,oslo,\ngw-2,,,true\n";

/// The listings of a file, without their rows.
fn listings(text: &str) -> Vec<Listing> {
    let sheet = read(text).unwrap_or_else(|errors| panic!("{text:?}: {errors:?}"));
    sheet.listings.into_iter().map(|listing| Listing { row: None, ..listing }).collect()
}

fn labels(pairs: &[(&str, &str)]) -> Labels {
    pairs.iter().map(|&(key, value)| (key.to_owned(), value.to_owned())).collect()
}

#[test]
fn a_file_as_people_save_it_reads_as_the_clean_one() {
    let clean = listings(CLEAN);
    assert_eq!(
        (&clean[0].kind, &clean[0].labels),
        (&Some(IdentityKind::Device), &labels(&[("site", "oslo")]))
    );
    assert_eq!((clean.len(), clean[0].is_retired, clean[1].is_retired), (2, false, true));
    for text in [
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace('\n', "\r"),
        CLEAN.replace(',', ";"),
        CLEAN.replace(',', "\t"),
        CLEAN.replace(',', " ,\u{a0}"),
        CLEAN.replace('\n', "\n\n,,,\n"),
        CLEAN.replace('\n', ",,\n"),
        CLEAN.trim_end().to_owned(),
        CLEAN.to_uppercase().replace("OSLO", "oslo"),
        format!("Batch 7, by name; shipped\n\n{}", CLEAN.replace(',', ";")),
        format!("sep=;\n{}", CLEAN.replace(',', ";")),
        "Note,Retired,Label: Site,Name,identity\n\"two\nlines, \"\"x\"\"\",no,oslo,\"gw-1\",Device\n5\" wide,X,,gw-2\n".to_owned(),
    ] {
        assert_eq!(listings(&text), clean, "{text:?}");
    }
}

#[test]
fn unknown_columns_are_named() {
    assert_eq!(read("name,Site,,state\ngw-1,oslo,,listed").unwrap().ignored, ["Site"]);
}

#[test]
fn every_error_names_the_row_that_a_spreadsheet_shows() {
    let text = "Title\n\nname,identity,label:site,retired,note\ngw-1,,,,\"a\nb\"\n\n\ngw_2,devise\n,node\n\
                gw-3,,São Paulo,perhaps\nGW-1\ngw-4,,,,,x\ngw-5,,,,\"open\ngw-6\n";
    let expected = [
        "row 7: `gw_2` is not",
        "row 7: `devise` is no identity",
        "row 8: it has no name",
        "row 9: in the column label:site, `São Paulo`",
        "row 9: `retired` is true or false",
        "row 10: gw-1 is in row 4 too",
        "row 11: it has more cells",
        "row 12: a quotation mark is never closed",
    ];
    for line_end in ["\n", "\r\n", "\r"] {
        let errors = read(&text.replace('\n', line_end)).unwrap_err();
        assert_eq!(errors.len(), expected.len(), "{errors:#?}");
        for (error, expected) in errors.iter().zip(expected) {
            assert!(error.starts_with(expected), "{line_end:?}: {error}");
        }
    }
}

#[test]
fn a_header_that_cannot_be_used_is_the_only_error() {
    for (text, cause) in [
        ("", "a column called `name`"),
        ("serial\n1", "a column called `name`"),
        (&format!("{}name\na", "title\n".repeat(50)), "the first 50 rows"),
        ("name,NAME\na,b", "row 1: there are two columns `NAME`"),
        ("name,label:a,LABEL:A\na", "two columns"),
        ("name,label:keylet/record\na,b", "keylet's own"),
        ("name,label:\na,b", "is not valid"),
    ] {
        let errors = read(text).unwrap_err();
        assert!(errors.len() == 1 && errors[0].contains(cause), "{text:?}: {errors:?}");
    }
}

#[test]
fn a_sum_at_the_foot_is_not_taken_for_a_box() {
    assert!(
        read("name,count\ngw-1,1\nTotal,1\n").unwrap_err()[0].starts_with("row 3: `total` looks like a sum")
    );
    assert_eq!(listings("name\ntotal\ngw-1").len(), 2);
}

#[test]
fn reading_stops_at_the_limits() {
    use keylet_core::limits::fleet::{BOXES, ERRORS_SHOWN};
    assert_eq!(read(&format!("name\n{}", "_\n".repeat(5000))).unwrap_err().len(), ERRORS_SHOWN);
    let names: Vec<_> = (0..=BOXES).map(|number| number.to_string()).collect();
    let errors = read(&format!("name\n{}", names.join("\n"))).unwrap_err();
    assert_eq!(errors, [format!("row {}: the most boxes in one file is {BOXES}", BOXES + 2)]);
}

#[test]
fn what_is_written_reads_back_and_holds_no_formula_and_no_stranger() {
    let mut fleet = Fleet::default();
    fleet.records = vec![
        record("a", |it| it.labels = labels(&[("Site", "oslo"), ("example.com/spare", "")])),
        record("b", |it| (it.kind, it.is_retired) = ("-2:x".parse().ok(), true)),
        record("c", |it| (it.kind, it.is_listed, it.awaits_enrolment) = (None, true, true)),
    ];
    fleet.reports.push(report("a", |it| {
        (it.check_in.version, it.check_in.problem) = ("=1+1".to_owned(), Some("=cmd|x".to_owned()));
    }));
    fleet.add_waiting(crate::api::csr::WaitingBox { name: "stranger".parse().unwrap(), certified_as: None });
    let text = write(&fleet.boxes(NOW).items);
    assert!(!text.split([',', '\n']).any(|cell| cell.starts_with(['=', '+', '-', '@'])), "{text}");
    assert!(read(&text).unwrap().ignored.is_empty());
    let read: Vec<_> = listings(&text).into_iter().map(|it| (it.kind, it.labels, it.is_retired)).collect();
    let held: Vec<_> =
        fleet.records.iter().map(|it| (it.kind.clone(), it.labels.clone(), it.is_retired)).collect();
    assert_eq!(read, held);
}
