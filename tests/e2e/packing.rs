//! Tests compressed files and archives. Every member must be scanned, loaded once, and within the
//! limits.

use std::io::{Cursor, Write};

use flate2::write::GzEncoder;
use zip::write::SimpleFileOptions;

use crate::support::{Parcel, Site, eicar, orders};

fn gzip(content: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::best());
    encoder.write_all(content.as_ref()).unwrap();
    encoder.finish().unwrap()
}

fn zip(members: &[(&str, &[u8])]) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, content) in members {
        archive
            .start_file(*name, SimpleFileOptions::default())
            .unwrap();
        archive.write_all(content).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

fn tar(name: &str, kind: tar::EntryType, content: impl AsRef<[u8]>) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    let mut header = tar::Header::new_gnu();
    header.set_size(content.as_ref().len() as u64);
    header.set_entry_type(kind);
    archive
        .append_data(&mut header, name, content.as_ref())
        .unwrap();
    archive.into_inner().unwrap()
}

fn delivery(content: Vec<u8>) -> Parcel {
    Parcel {
        files: vec![("data".into(), content)],
        ..Parcel::new(1, "")
    }
}

#[test]
fn every_member_is_loaded_in_order_and_litter_is_noted() {
    let site = Site::new();
    let first = orders(1..=4);
    let rest = |ids| tar("more.csv", tar::EntryType::Regular, orders(ids));
    let in_two_gzip_members = [gzip(&first[..50]), gzip(&first[50..])].concat();
    let two_tars_joined = gzip([rest(5..=6), rest(7..=8)].concat());
    let archive = zip(&[
        ("a.csv.gz", &in_two_gzip_members),
        ("__MACOSX/._a.csv.gz", b"\0\x05\x16\x07"),
        ("b.tgz", &two_tars_joined),
    ]);
    let id = site.stage(&delivery(archive));
    assert!(
        site.stored_rows(&id)
            .iter()
            .map(|row| row[0].clone().unwrap())
            .eq((1..=8).map(|id| id.to_string()))
    );
    site.run(&format!("show {id}"))
        .prints("1 file of litter")
        .prints("data/b.tgz/more.csv: zip, gzip, tar, CSV");
    assert!(site.files("state/scratch").is_empty());
}

#[test]
fn no_wrapping_hides_anything_from_the_scan() {
    let site = Site::new();
    let infected = orders(1..=1).replace("Z,", &format!("Z,{}", eicar()));
    let in_utf16: Vec<u8> = format!("\u{feff}{infected}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    let escaped = format!(
        r#"{{"id": 1, "region": "north", "note": "\u0045{}"}}"#,
        &eicar()[1..]
    );
    for (content, message) in [
        (gzip(gzip(&infected)), "eicar_test_file"),
        (in_utf16, "eicar_test_file"),
        (escaped.into(), "eicar_test_file"),
        (
            zip(&[
                ("a.csv", orders(1..=4).as_bytes()),
                ("__MACOSX/x", &gzip("#!/opt/ruby\n")),
            ]),
            "data/__MACOSX/x  the rule script",
        ),
    ] {
        site.put("inbox", &delivery(content));
        site.must_quarantine("scan", message);
    }
}

#[test]
fn a_rule_tagged_review_warns_instead_of_quarantining() {
    let site = Site::new();
    site.write(
        "rules/own.yar",
        "import \"math\"\nimport \"pe\"\nrule northern : review { strings: $a = \"north\" \
         condition: $a and not pe.is_pe }",
    );
    let finding = &site.json(&format!(
        "show {}",
        site.stage(&delivery(gzip(orders(1..=40))))
    ))["findings"][0];
    assert_eq!(
        (&finding["check"], &finding["severity"]),
        (&"scan".into(), &"warning".into())
    );
}

#[test]
fn an_archive_from_which_something_would_be_lost_is_refused() {
    let site = Site::new();
    let rows = orders(1..=40);
    let mut same_name_twice = zip(&[("a.csv", rows.as_bytes()), ("b.csv", rows.as_bytes())]);
    while let Some(at) = same_name_twice
        .windows(5)
        .position(|window| window == b"b.csv")
    {
        same_name_twice[at] = b'a';
    }
    for (content, message) in [
        (gzip(&rows)[..100].to_vec(), "the file cannot be unpacked"),
        (
            tar("a.csv", tar::EntryType::Regular, &rows)[..600].to_vec(),
            "the file cannot be unpacked",
        ),
        (tar("a.csv", tar::EntryType::Symlink, ""), "a.csv is a link"),
        (
            [
                zip(&[("a.csv", rows.as_bytes())]),
                zip(&[("b.csv", rows.as_bytes())]),
            ]
            .concat(),
            "its directory does not list",
        ),
        (
            tar("a.csv", tar::EntryType::Regular, orders(1..=1))[..1024].to_vec(),
            "the two empty blocks",
        ),
        (same_name_twice, "two of its members have the same name"),
        (b"BZh91AY&SY".to_vec(), "the file is bzip2-compressed"),
    ] {
        site.put("inbox", &delivery(content));
        site.must_quarantine("format", message);
    }
}

#[test]
fn a_feed_takes_only_the_formats_that_it_allows() {
    let site = Site::new();
    site.edit(
        "icelock.toml",
        "approvals = 1",
        "formats = [\"csv\", \"gzip\"]",
    );
    for (content, format) in [
        (zip(&[("a.csv", orders(1..=4).as_bytes())]), "zip"),
        (gzip("{\"id\": 1}"), "json"),
    ] {
        site.put("inbox", &delivery(content));
        site.must_quarantine(
            "format",
            &format!("the file is {format}, which this feed does not allow"),
        );
    }
    site.stage(&delivery(gzip(orders(1..=4))));
}

#[test]
fn each_limit_names_its_setting() {
    let site = Site::new();
    let settings = site.read("icelock.toml");
    let rows = orders(1..=4);
    for (setting, value, content) in [
        ("file_size", "\"150B\"", gzip(&rows)),
        (
            "files",
            "2",
            zip(&[("a.csv", rows.as_bytes()), ("b.csv", b"")]),
        ),
        ("nesting", "1", gzip(gzip(&rows))),
        (
            "expansion_ratio",
            "200",
            gzip(vec![b'\n'; 1 << 20]).repeat(300),
        ),
        ("record_size", "\"20B\"", rows.clone().into()),
        ("cell_size", "\"4B\"", rows.clone().into()),
        ("columns", "5", rows.clone().into()),
        ("partitions", "2", rows.clone().into()),
    ] {
        site.write(
            "icelock.toml",
            format!("{settings}\n[limits]\n{setting} = {value}\n"),
        );
        site.put("inbox", &delivery(content));
        site.must_quarantine("limit", &format!("`{setting}` raised under [limits]"));
    }
}
