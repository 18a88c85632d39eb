//! Tests evidence, reports and receipts.

use std::fs;

use icelock_base::Digest;
use serde_json::{Value, json};

use crate::support::{HEADER, Parcel, Ran, Site, icelock, orders};

/// Verifies `folder` as a recipient would, on a machine with no site.
fn verify(site: &Site, folder: &str) -> Ran {
    Ran::of(&mut icelock(
        &site.path("keys"),
        &format!("verify ../{folder} --signer site.pub"),
    ))
}

fn all_text(site: &Site, folder: &str) -> String {
    site.files(folder)
        .iter()
        .map(|name| site.read(&format!("{folder}/{name}")))
        .collect()
}

#[test]
fn evidence_verifies_anywhere_and_holds_no_value() {
    let site = Site::new();
    site.stage(&Parcel::new(
        1,
        orders(1..=20).replace("Z,\n", "Z,walrus\n"),
    ));
    let served = site.serve();
    let browser = served.browser("reviewer");
    browser
        .post(
            "/requests/I-1",
            format!(
                "verdict=approve&reason=walrus&digest={}",
                browser.get("/requests/I-1").field("digest")
            ),
        )
        .is(303);
    drop(served);
    site.put(
        "inbox",
        &Parcel::new(
            2,
            format!("{HEADER}walrus,north,1,C1,2024-01-01T00:00:00Z,\n"),
        ),
    );
    site.put("inbox", &Parcel::new(3, "walrus").signed_by("stranger"));
    site.put("inbox", &Parcel::new(4, "{\"walrus\": {\"id\": 1}}\n"));
    site.disable_quiet_time();
    site.run("ingest").exits(1).says("walrus");
    site.json(
        "export orders --by note --where note=walrus --to partner --purpose walrus --key analyst",
    );
    site.release("E-1");
    for (id, state) in [
        ("I-1", "published"),
        ("I-2", "quarantined"),
        ("I-3", "quarantined"),
        ("I-4", "quarantined"),
        ("E-1", "released"),
    ] {
        site.run(&format!("audit evidence {id} --out {id} --key auditor"))
            .exits(0);
        verify(&site, id)
            .exits(0)
            .prints(&format!("{id}, which is {state}"));
        assert!(!all_text(&site, id).contains("walrus"), "{id}");
    }
    assert_eq!(
        site.read("I-1/terms.txt"),
        site.read("contracts/orders.yaml")
    );
    site.write("I-2/index.html", "");
    verify(&site, "I-2")
        .exits(1)
        .says("no manifest lists index.html");
    site.run("verify I-1 --signer keys/senior.pub").exits(1);
    site.run("audit evidence I-1 --out I-1")
        .exits(2)
        .says("nothing is overwritten");
    site.run("audit evidence I-1 --out other --key senior")
        .exits(1);
}

#[test]
fn altered_evidence_fails_even_under_a_new_manifest_by_the_site_key() {
    let site = Site::new();
    site.publish(&Parcel::new(1, orders(1..=20)));
    let without_decision = |text: &str| {
        let mut entries: Vec<Value> = serde_json::from_str(text).unwrap();
        entries.retain(|entry| !entry.to_string().contains("decided"));
        Value::from(entries).to_string()
    };
    type Alter = fn(&str) -> String;
    let alterations: [(_, Alter, _); 7] = [
        (
            "entries.json",
            |text| text.replace("senior", "junior"),
            "is not in",
        ),
        ("entries.json", without_decision, "entry"),
        (
            "dossier.json",
            |text| text.replacen("passed", "warned", 1),
            "not what was decided on",
        ),
        (
            "terms.txt",
            |text| text.replace("10000", "99999"),
            "not the file that the ledger names",
        ),
        (
            "manifest.txt",
            |text| text.replace("INTERNAL", "PUBLIC"),
            "not the file that the ledger names",
        ),
        (
            "checkpoint.txt",
            |text| text.replacen('\n', "\n1", 1),
            "checkpoint",
        ),
        (
            "decisions.json",
            |text| text.replace("senior", "junior"),
            "decisions.json",
        ),
    ];
    for (name, alter, complaint) in alterations {
        site.run("audit evidence I-1 --out evidence").exits(0);
        let path = format!("evidence/{name}");
        let manifest = "evidence/evidence-I-1.sha256";
        let before = site.read(&path);
        let after = alter(&site.read(&path));
        site.write(&path, &after);
        verify(&site, "evidence").exits(1).says(name);
        site.edit(
            manifest,
            &Digest::of(before).hex(),
            &Digest::of(after).hex(),
        );
        site.write(
            &format!("{manifest}.sig"),
            site.sign("state/site.key", &site.read(manifest)),
        );
        verify(&site, "evidence").exits(1).says(complaint);
        fs::remove_dir_all(site.path("evidence")).unwrap();
    }
}

#[test]
fn a_report_accounts_for_a_period_and_can_leave_through_review() {
    let site = Site::new();
    site.publish(&Parcel::new(1, orders(1..=20)));
    site.put("disk", &Parcel::new(3, "walrus\n"));
    site.run("ingest disk --media-id DVD-7 --brought-by courier")
        .exits(1);
    site.run("show I-2")
        .prints("media DVD-7, brought by courier");
    site.edit("icelock.toml", "junior = ", "# ");
    site.json("export orders --to partner --purpose p --key analyst");
    site.release("E-1");
    site.run("audit report --since 1d --until 2999-01-01 --out report --key auditor")
        .exits(0);
    verify(&site, "report").exits(0);
    let has = |name: &str, parts: &[&str]| {
        site.read(&format!("report/{name}.csv"))
            .lines()
            .any(|line| parts.iter().all(|part| line.contains(part)))
    };
    assert!(
        has("received", &["I-1", "published", "senior"])
            && has("received", &["I-2", "quarantined", "DVD-7"])
    );
    assert!(
        has("totals", &["deliveries received,2"])
            && has("releases", &["E-1", "analyst"])
            && !has("gaps", &["orders"])
    );
    let still_held = |name: &str| {
        site.read("report/roles.csv")
            .lines()
            .find(|line| line.starts_with(name))
            .unwrap()
            .ends_with(',')
    };
    assert_eq!(
        (still_held("senior,reviewer"), still_held("junior,reviewer")),
        (true, false)
    );
    site.run("audit report --until 2020-01-01 --out before")
        .exits(0);
    assert_eq!(
        ["received", "gaps"].map(|name| site.read(&format!("before/{name}.csv")).lines().count()),
        [1, 1]
    );
    site.run("audit report --since 2021-01-01 --until 2020-01-01 --out never")
        .exits(2);

    assert_eq!(
        site.json("audit report --since 1d --to partner --purpose yearly --key auditor")["state"],
        "pending"
    );
    assert!(!all_text(&site, "outbox").contains("DVD-7"));
    site.run("show E-2 --key reviewer").prints("DVD-7");
    site.release("E-2");
    verify(&site, "outbox/partner").exits(0);
    let left = all_text(&site, "outbox");
    assert!(left.contains("DVD-7") && !left.contains("walrus"));
    site.run("audit verify").exits(0);
}

#[test]
fn a_receipt_is_reconciled_with_the_senders_log() {
    let site = Site::new();
    let pack = |sequence: u32, content: &str, out: &str| {
        site.write("rows.csv", content);
        site.run(&format!(
            "pack --feed orders --sequence {sequence} --label INTERNAL --key operator --out {out} \
             rows.csv"
        ))
        .exits(0);
    };
    let reconciled = |export: &str, status: i32| {
        site.json("feed receipt orders --to partner --key both");
        site.release(export);
        let all = site
            .run("verify outbox/partner --signer keys/site.pub --log operator.sent.jsonl --json")
            .exits(status)
            .json();
        Value::from_iter(
            all["reconciled"]
                .as_array()
                .unwrap()
                .iter()
                .map(|row| json!([row["sequence"], row["state"], row["needs_action"]])),
        )
    };
    pack(1, &orders(1..=5), "inbox");
    pack(2, &orders(6..=9), "lost");
    pack(
        3,
        &format!("{HEADER}walrus,north,1,C1,2024-01-01T00:00:00Z,\n"),
        "inbox",
    );
    site.run("ingest").exits(1);
    site.run("status --key operator")
        .prints("Quarantined")
        .prints("is not an integer")
        .hides("walrus");
    assert_eq!(
        reconciled("E-1", 1),
        json!([
            [1, "pending", false],
            [2, "never arrived", true],
            [3, "quarantined", true]
        ])
    );
    let left = all_text(&site, "outbox");
    assert!(left.contains("is not an integer") && !left.contains("walrus"));

    site.run("ingest lost").exits(0);
    pack(3, &orders(10..=12), "inbox");
    site.run("ingest").exits(0);
    assert_eq!(
        reconciled("E-2", 0),
        json!([
            [1, "pending", false],
            [2, "pending", false],
            [3, "quarantined", false],
            [3, "pending", false]
        ])
    );
    site.stage(&Parcel::new(4, orders(20..=21)));
    site.stage(&Parcel::new(5, orders(22..=23)).signed_by("both"));
    site.edit("icelock.toml", "[\"operator\", \"trainee\", ", "[");
    assert_eq!(
        reconciled("E-3", 1).as_array().unwrap()[3..],
        [
            json!([3, "pending", false]),
            json!([4, "not in the log", true])
        ]
    );
    site.run("feed receipt orders --to partner --key outsider")
        .exits(1);
    site.run("verify lost --signer keys/operator.pub --log operator.sent.jsonl")
        .exits(2)
        .says("no receipt here");
}
