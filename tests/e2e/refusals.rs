//! Tests each way in which a delivery is refused before its rows are read.

use std::fs;

use crate::support::{Parcel, Site, eicar, orders};

/// Creates a site that has rows on main, so that "main did not move" is a meaningful check.
fn site() -> Site {
    let site = Site::new();
    site.publish(&Parcel::new(1, orders(1..=4)));
    site.disable_quiet_time();
    site
}

fn second() -> Parcel {
    Parcel::new(2, orders(5..=8))
}

#[test]
fn a_missing_signature() {
    let site = site();
    site.put("inbox", &second());
    fs::remove_file(site.path("inbox/orders-2.sha256.sig")).unwrap();
    let request = site.must_quarantine("signature", "its .sig file is missing");
    assert!(
        request["feed"].is_null(),
        "an unauthenticated manifest was read"
    );
}

#[test]
fn a_wrong_signature() {
    let site = site();
    site.put("inbox", &second());
    site.edit("inbox/orders-2.sha256", "Sequence: 2", "Sequence: 3");
    site.must_quarantine("signature", "the signed file was changed after signing");

    site.put("inbox", &second());
    site.write(
        "inbox/orders-2.sha256.sig",
        &site.read("inbox/orders-2.sha256.sig")[..100],
    );
    site.must_quarantine("signature", "is cut short");
}

#[test]
fn a_signer_who_is_unknown_or_not_this_feeds() {
    let site = site();
    for (signer, message) in [
        ("stranger", "signed by an unknown key, SHA256:"),
        ("senior", "senior, who is not a signer of any feed"),
        ("outsider", "outsider is not a signer of the feed orders"),
    ] {
        site.put("inbox", &second().signed_by(signer));
        site.must_quarantine("signature", message);
    }
    site.put("inbox", &second().header("orders", "ordres"));
    site.must_quarantine("signature", "did you mean `orders`?");
}

#[test]
fn a_changed_byte() {
    let site = site();
    site.put("inbox", &second());
    site.edit("inbox/orders-2.csv", "5.50", "5.51");
    let request = site.must_quarantine("checksum", "does not match the manifest");
    assert_eq!(request["findings"][0]["file"], "orders-2.csv");
}

#[test]
fn a_missing_file() {
    let site = site();
    let mut parcel = second();
    parcel.files.push(("more.csv".into(), orders(9..=9).into()));
    site.put("inbox", &parcel);
    fs::remove_file(site.path("inbox/more.csv")).unwrap();
    site.must_quarantine(
        "checksum",
        "more.csv  the manifest lists this file, but it is missing",
    );
}

#[test]
fn a_link_or_a_path_that_leaves_the_folder() {
    let site = site();
    site.write("elsewhere.csv", orders(5..=8));
    site.put("inbox", &second());
    fs::remove_file(site.path("inbox/orders-2.csv")).unwrap();
    std::os::unix::fs::symlink(site.path("elsewhere.csv"), site.path("inbox/orders-2.csv"))
        .unwrap();
    site.must_quarantine("checksum", "a link or a device");

    site.put(
        "inbox",
        &Parcel {
            files: vec![("../elsewhere.csv".into(), orders(5..=8).into())],
            ..second()
        },
    );
    site.must_quarantine("checksum", "is not a file inside the manifest's folder");
    assert!(site.path("elsewhere.csv").exists());
}

#[test]
fn a_wrong_row_count() {
    let site = site();
    site.put("inbox", &second().header("# Label", "# Rows: 5\n# Label"));
    site.must_quarantine(
        "checksum",
        "the manifest states 5 rows, and the files hold 4",
    );
}

#[test]
fn a_replay_is_a_duplicate_and_changes_nothing() {
    let site = site();
    let before = (site.refs(), site.data_files());
    site.put("inbox", &Parcel::new(1, orders(1..=4)));
    site.run("ingest")
        .exits(0)
        .prints("I-2 (orders, sequence 1) is a duplicate")
        .says("the same manifest as I-1, which is published");
    assert_eq!((site.refs(), site.data_files()), before);
    assert!(site.files("inbox").is_empty() && site.keeps(orders(1..=4).as_bytes()));
}

#[test]
fn a_sequence_number_that_is_in_use() {
    let site = site();
    site.put("inbox", &Parcel::new(1, orders(5..=8)));
    site.must_quarantine("sequence", "sequence 1 is already used by I-1");
}

#[test]
fn the_number_of_a_quarantined_or_rejected_delivery_is_free_again() {
    let site = site();
    site.put("inbox", &second());
    site.edit("inbox/orders-2.csv", "5.50", "5.51");
    site.must_quarantine("checksum", "does not match");
    let resent = site.stage(&second());
    site.run(&format!("reject {resent} --key senior --reason no"))
        .exits(0);
    site.put("inbox", &second());
    assert_eq!(site.json("ingest")[0]["state"], "duplicate");
    site.stage(&Parcel::new(2, orders(5..=9)));
}

#[test]
fn a_gap_is_a_warning_and_can_be_filled_later() {
    let site = site();
    let findings = |id: String| site.json(&format!("show {id}"))["findings"].clone();
    let gap = findings(site.stage(&Parcel::new(4, orders(5..=8))));
    assert_eq!(
        (&gap[0]["check"], &gap[0]["severity"]),
        (&"sequence".into(), &"warning".into())
    );
    assert!(
        gap[0]["message"]
            .as_str()
            .unwrap()
            .contains("sequences 2 to 3")
    );
    assert_eq!(
        findings(site.stage(&Parcel::new(2, orders(9..=9)))),
        serde_json::json!([])
    );
}

#[test]
fn a_label_that_is_too_high_or_unknown() {
    let site = site();
    for (parcel, message) in [
        (
            second().header("INTERNAL", "restricted").signed_by("both"),
            "labelled RESTRICTED, which the feed's label CONFIDENTIAL does not cover",
        ),
        (
            second().header("INTERNAL", "INTERNAL//HR"),
            "labelled INTERNAL//HR",
        ),
        (
            second().signed_by("trainee"),
            "the clearance of trainee (PUBLIC) does not cover",
        ),
        (
            second().header("INTERNAL", "INTERNL"),
            "did you mean `INTERNAL`?",
        ),
        (
            second().header("# Label: INTERNAL\n", ""),
            "no line `# Label: LEVEL`",
        ),
    ] {
        site.put("inbox", &parcel);
        site.must_quarantine("label", message);
    }
}

#[test]
fn each_starter_rule_matches_what_it_names() {
    let site = site();
    let in_a_cell =
        |text: &str| (orders(5..=5).trim_end().to_owned() + &format!("\"{text}\"\n")).into_bytes();
    for (content, rule) in [
        (in_a_cell(&eicar()), "eicar_test_file"),
        (fs::read("/bin/sh").unwrap(), "elf_executable"),
        (
            [&b"MZ"[..], &[0; 58], &[64, 0, 0, 0], b"PE\0\0"].concat(),
            "windows_executable",
        ),
        (b"\xcf\xfa\xed\xfe".to_vec(), "macos_or_java_executable"),
        (b"#!/opt/ruby\nputs 1\n".to_vec(), "script"),
        (in_a_cell("<script>alert(1)</script>"), "script"),
        (in_a_cell(&site.read("stranger")), "private_key"),
    ] {
        site.put("inbox", &Parcel::new(2, content));
        site.must_quarantine(
            "scan",
            &format!("the rule {rule} (rules/starter.yar) matches"),
        );
    }
}

#[test]
fn the_sites_own_rules_apply_to_attachments_too() {
    let site = site();
    let mut parcel = second();
    parcel.files.push((
        "x.provenance.json".into(),
        b"{\"project\": \"bluebird\"}".to_vec(),
    ));
    site.write(
        "rules/own/words.yar",
        "rule codeword { strings: $a = \"bluebird\" condition: $a }",
    );
    site.put("inbox", &parcel);
    site.must_quarantine(
        "scan",
        "x.provenance.json  the rule codeword (rules/own/words.yar) matches, at byte 13",
    );

    fs::remove_file(site.path("rules/own/words.yar")).unwrap();
    let id = site.stage(&parcel);
    assert_eq!(site.stored_rows(&id).len(), 4);
}
