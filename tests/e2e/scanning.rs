//! Tests what the scanners see, and waivers for what they wrongly flag.

use serde_json::json;

use crate::support::{HEADER, Parcel, Running, Site, eicar, orders, tool, wait_until};

fn noted(sequence: u32, note: &str) -> Parcel {
    Parcel::new(
        sequence,
        orders(sequence..=sequence).replace("Z,", &format!("Z,{note}")),
    )
}

#[test]
fn two_reviewers_waive_one_rule_on_one_file() {
    let site = Site::new();
    let parcel = noted(1, "<script> is a tag").signed_by("both");
    site.put("inbox", &parcel);
    site.must_quarantine("scan", "icelock waive");
    let waive = |key: &str, rule: &str| {
        site.run(&format!(
            "waive I-1 --rule {rule} --key {key} --reason prose"
        ))
    };
    waive("both", "script")
        .exits(1)
        .says("no one approves their own");
    waive("junior", "script").exits(1).says("clearance");
    waive("senior", "private_key")
        .exits(1)
        .says("--rule rules/starter.yar:script --file sha256:");
    waive("senior", "script").exits(0);
    waive("senior", "script")
        .exits(1)
        .says("one person counts once");
    site.run("recheck I-1").exits(1);
    site.run("show I-1")
        .prints("by senior; it needs a second reviewer");

    waive("reviewer", "script").exits(0).prints("is pending");
    let request = site.json("show I-1");
    assert_eq!(
        json!([
            request["waivers"][0]["by"],
            request["findings"][0]["severity"]
        ]),
        json!([["senior", "reviewer"], "warning"])
    );
    site.run("reject I-1 --key senior --reason later").exits(0);
    site.put("inbox", &noted(2, "<script> is another tag"));
    site.must_quarantine("scan", "the rule script");
    let again = site.stage(&Parcel {
        files: parcel.files.clone(),
        ..Parcel::new(3, "")
    });
    site.run(&format!("reject {again} --key senior --reason later"))
        .exits(0);

    site.write(
        "rules/more.yar",
        "rule other { strings: $a = \"is a tag\" condition: $a }",
    );
    site.put(
        "inbox",
        &Parcel {
            files: parcel.files,
            ..Parcel::new(4, "")
        },
    );
    site.must_quarantine("scan", "the rule other");
    site.run("audit verify").exits(0);
}

#[test]
fn a_checksum_or_an_unfinished_scan_cannot_be_waived() {
    let site = Site::new();
    site.disable_quiet_time();
    site.put("inbox", &noted(1, ""));
    site.write("inbox/orders-1.csv", HEADER);
    site.must_quarantine("checksum", "does not match");
    site.write("rules/endless.yar", crate::support::ENDLESS_RULE);
    site.edit(
        "icelock.toml",
        "[inspection]",
        "[inspection]\ntimeout = \"1s\"",
    );
    site.put("inbox", &noted(1, ""));
    site.must_quarantine("scan", "did not finish");
    for id in ["I-1", "I-2"] {
        site.run(&format!(
            "waive {id} --rule endless --key senior --reason x"
        ))
        .exits(1)
        .says("can be waived");
    }
}

#[test]
fn rules_on_a_whole_file_work_on_a_large_one_and_at_any_offset() {
    let site = Site::new();
    site.write(
        "rules/whole.yar",
        "import \"elf\" import \"hash\" import \"math\" import \"pe\"
         rule large { strings: $a = \"NEEDLE\" condition: filesize > 32MB and uint16(0) == 0x6469 and #a == 6
            and math.entropy(0, 100) > 1 and hash.md5(0, 2) == \"b80bb7740288fda1f201890375a60c8f\" and not pe.is_pe and not defined elf.type }",
    );
    let mut content = [HEADER.as_bytes(), &vec![b'\n'; 33 << 20]].concat();
    for edge in [64 << 10, 1 << 20, 4 << 20, 8 << 20, 16 << 20, 32 << 20] {
        content[edge - 3..edge + 3].copy_from_slice(b"NEEDLE");
    }
    site.put("inbox", &Parcel::new(1, content));
    site.must_quarantine("scan", "the rule large");
}

#[test]
fn a_large_file_is_read_while_it_is_scanned_and_the_scan_still_decides() {
    let site = Site::new();
    site.write(
        "rules/own.yar",
        "rule odd : review { strings: $a = \"ODDITY\" condition: $a }",
    );
    let large = |sequence, note: &str| {
        let padded = orders(1..=90).replace("Z,", &format!("Z,{}", "x".repeat(100_000)));
        Parcel::new(
            sequence,
            padded
                + orders(91..=91)
                    .replace("Z,", &format!("Z,{note}"))
                    .trim_start_matches(HEADER),
        )
    };
    site.put("inbox", &large(1, &eicar()));
    let request = site.must_quarantine("scan", "the rule eicar");
    assert_eq!(
        (
            &request["rows"],
            request["findings"].as_array().unwrap().len()
        ),
        (&json!(null), 1),
        "{request:#}"
    );

    let request = site.json(&format!("show {}", site.stage(&large(1, "ODDITY"))));
    let scans = request["checks"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|record| record["check"] == "scan");
    assert_eq!(
        Vec::from_iter(scans.map(|record| &record["outcome"])),
        ["warned"],
        "{request:#}"
    );
    assert!(
        request["findings"].to_string().contains("the rule odd") && request["rows"] == 91,
        "{request:#}"
    );
}

#[test]
fn doubled_quotes_hide_nothing_and_no_match_spans_two_cells() {
    let site = Site::new();
    site.write(
        "rules/own.yar",
        "rule quoted { strings: $a = \"run(\\\"x\\\")\" $b = /left.{0,3}right/s condition: any of \
         them }",
    );
    site.put("inbox", &noted(1, "\"run(\"\"x\"\")\""));
    site.must_quarantine("scan", "the rule quoted");
    let two = orders(1..=2)
        .replacen("Z,", "Z,\"\"\"left\"", 1)
        .replacen("Z,\n", "Z,right\n", 1);
    site.stage(&Parcel::new(1, two));
}

#[test]
fn clamav_must_answer_in_full() {
    let Some(mut clamd) = tool("clamd") else {
        return;
    };
    let site = Site::new();
    let socket = site.path("clamd.sock");
    let marker: String = "OUR-MARKER"
        .bytes()
        .map(|byte| format!("{byte:02x}"))
        .collect();
    site.write(
        "signatures/ours.ndb",
        format!("Ours.Marker:0:*:{marker}\nOurs.Other:0:*:{marker}21\n"),
    );
    let socket_path = socket.display();
    let database = site.path("signatures");
    site.write(
        "clamd.conf",
        format!(
            "Foreground yes\nLocalSocket {socket_path}\nDatabaseDirectory {}\nStreamMaxLength 1M\n\
             MaxFileSize 100K\n",
            database.display()
        ),
    );
    site.edit(
        "icelock.toml",
        "[inspection]",
        "[clamav]\nconfig = \"clamd.conf\"",
    );
    site.put("inbox", &noted(1, ""));
    site.run("ingest").exits(2).says("AlertExceedsMax yes");
    site.edit(
        "clamd.conf",
        "Foreground",
        "AlertExceedsMax yes\nForeground",
    );
    site.run("ingest").exits(3).says("does not answer in full");
    assert_eq!(site.state("I-1"), "checking");

    let _clamd = Running::start(clamd.arg("--config-file").arg(site.path("clamd.conf")));
    wait_until("clamd's socket", || socket.exists());
    let request = &site.json("ingest")[0];
    let second = &request["inspection"]["second_scanner"];
    assert!(
        request["state"] == "pending"
            && second["scanner"].as_str().unwrap().starts_with("ClamAV ")
            && second["rules_digest"].is_string()
    );

    let in_utf16: Vec<u8> = format!("\u{feff}{}", orders(2..=2).replace("Z,", "Z,OUR-MARKER"))
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    for (parcel, message) in [
        (Parcel::new(2, in_utf16), "Ours.Marker"),
        (noted(2, &eicar()), "eicar_test_file"),
        (noted(2, &"x".repeat(300_000)), "Limits.Exceeded"),
        (noted(2, &"x".repeat(2_000_000)), "StreamMaxLength"),
    ] {
        site.put("inbox", &parcel);
        site.must_quarantine("scan", message);
    }
    site.run("waive I-2 --rule Ours.Marker.UNOFFICIAL --key senior --reason ours")
        .exits(0);
    site.run("waive I-2 --rule Ours.Marker.UNOFFICIAL --key reviewer --reason ours")
        .exits(0)
        .prints("is pending");

    site.put("inbox", &noted(3, "OUR-MARKER!"));
    let request = site.must_quarantine("scan", "Ours.");
    let waive = |key| {
        site.run(&format!(
            "waive I-6 --rule {} --key {key} --reason ours",
            request["findings"][0]["rule"].as_str().unwrap()
        ))
    };
    waive("senior").exits(0);
    waive("reviewer").exits(1).says("ClamAV's signature Ours.");

    // A model is larger than clamd takes, so it is scanned in pieces.
    let feed = "[feeds.models]\nkind = 'files'\ntypes = ['binary']\nlabel = 'INTERNAL'\nsigners = ['operator']\n";
    site.write("icelock.toml", site.read("icelock.toml") + feed);
    let model = |sequence, middle: &str| {
        let padding = "\x01".repeat(200_000);
        Parcel::new(sequence, format!("{padding}{middle}{padding}")).header("orders", "models")
    };
    site.put("inbox", &model(1, ""));
    site.run("ingest")
        .exits(0)
        .says("ClamAV scanned it in pieces");
    site.put("inbox", &model(2, "OUR-MARKER"));
    site.must_quarantine("scan", "Ours.Marker");
}

#[test]
fn a_marking_above_the_label_quarantines_and_a_bare_word_warns() {
    let site = Site::new();
    let escaped = r#"{"id": 1, "region": "north", "card": "C1", "placed_at": "2024-01-01T00:00:00Z", "note": "RESTRICTED\/\/HR"}"#;
    let far = format!(
        "{}{}CONFIDENTIAL//HR\n",
        HEADER,
        "\n".repeat((1 << 20) - HEADER.len() - 6)
    );
    for (parcel, message) in [
        (
            noted(1, "RESTRICTED//ZEBRA"),
            "orders-1.csv:2  the content is marked RESTRICTED,",
        ),
        (noted(1, "internal//hr"), "marked INTERNAL//HR"),
        (
            Parcel::new(1, format!("CONFIDENTIAL//HR\n{}", orders(1..=4))),
            "orders-1.csv:1",
        ),
        (Parcel::new(1, escaped), "marked RESTRICTED"),
        (Parcel::new(1, far), "marked CONFIDENTIAL"),
    ] {
        site.put("inbox", &parcel);
        site.must_quarantine("label", message);
    }
    for key in ["senior", "reviewer"] {
        site.run(&format!(
            "waive I-1 --rule marking --key {key} --reason `a film`"
        ))
        .exits(0);
    }
    assert_eq!(site.state("I-1"), "pending");
    site.put(
        "inbox",
        &noted(2, "CONFIDENTIAL//FILM and RESTRICTED//REAL"),
    );
    site.must_quarantine("label", "marked RESTRICTED");
    site.run("waive I-6 --rule marking --key senior --reason x")
        .exits(2)
        .says("marking:CONFIDENTIAL");
    site.run("waive I-6 --rule marking:CONFIDENTIAL --key senior --reason x")
        .exits(0);
    site.run("waive I-6 --rule marking:CONFIDENTIAL --key reviewer --reason x")
        .exits(0)
        .prints("is quarantined");
    let findings = |parcel| site.json(&format!("show {}", site.stage(&parcel)))["findings"].clone();
    assert_eq!(
        findings(noted(
            2,
            "a restricted area; PUBLIC; https://x/confidential//y"
        )),
        json!([])
    );
    assert_eq!(findings(noted(3, "RESTRICTED area"))[0]["check"], "label");
}

#[test]
fn each_rows_label_must_be_covered_and_nothing_of_such_a_delivery_is_quoted() {
    let site = Site::new();
    site.edit("icelock.toml", "approvals = 1", "label_column = \"notes\"");
    site.run("init").exits(2).says("did you mean `note`?");
    site.edit("icelock.toml", "\"notes\"", "\"note\"");
    site.put(
        "inbox",
        &Parcel::new(
            1,
            orders(1..=1)
                .replace("Z,", "Z,confidential")
                .replace("1.50", "-77"),
        ),
    );
    assert!(
        !site
            .must_quarantine("label", "this row is labelled CONFIDENTIAL")
            .to_string()
            .contains("-77.")
    );
    site.put("inbox", &noted(1, "secret"));
    site.must_quarantine("label", "not one of the site's levels");
    site.stage(&noted(1, "public"));
    site.stage(&noted(2, ""));
}

#[test]
fn a_preset_declares_the_levels_and_its_markings_are_ranked() {
    let site = Site::new();
    site.edit(
        "icelock.toml",
        "levels = [\"PUBLIC\", \"INTERNAL\", \"CONFIDENTIAL\", \"RESTRICTED\"]",
        "preset = \"tlp\"\naliases = { PUBLIC = \"TLP:CLEAR\", INTERNAL = \"TLP:GREEN\", \
         CONFIDENTIAL = \"TLP:AMBER\", RESTRICTED = \"TLP:RED\" }",
    );
    site.put("inbox", &noted(1, "see TLP:AMBER"));
    site.must_quarantine(
        "label",
        "marked TLP:AMBER, which the label TLP:GREEN does not cover",
    );
    site.stage(&noted(1, "see TLP:AMBER").header("INTERNAL", "tlp:amber"));
}
