//! Tests recovery from a fault at every durable write. Each operation is killed before and after
//! each of its writes, and each write is also made to fail. When the operation is run again, it
//! must end as if nothing had happened.

use std::collections::BTreeMap;
use std::process::Command;

use serde_json::Value;

use crate::support::{Parcel, Ran, Site, icelock, orders};

/// The ledger events that may be repeated without changing the outcome.
const REPEATABLE: [&str; 4] = ["denied", "maintained", "backed_up", "viewed"];

#[derive(Debug, PartialEq)]
struct Outcome {
    states: Vec<String>,
    events: BTreeMap<String, usize>,
    table: Value,
    /// The number of files with each name, after numbers and random parts are removed from the
    /// names.
    files: BTreeMap<String, usize>,
}

/// Runs maintenance, verifies the audit, and then describes the state of the site.
fn outcome(site: &Site) -> Outcome {
    site.run("table maintain --keep 0s").exits(0);
    site.run("audit verify").exits(0);
    let mut events: BTreeMap<String, usize> = BTreeMap::new();
    let mut files: BTreeMap<String, usize> = BTreeMap::new();
    for entry in site.sql("ledger", "SELECT body FROM entries") {
        let entry: Value = serde_json::from_str(&entry).unwrap();
        let event = entry["event"].as_str().unwrap();
        if !REPEATABLE.contains(&event) {
            *events
                .entry(format!("{event} {}", entry["request"]))
                .or_default() += 1;
        }
    }
    let metadata = site
        .pointer()
        .map(|pointer| site.read(&pointer) + &pointer)
        .unwrap_or_default();
    let version = |name: &str| {
        name.rsplit('/')
            .next()
            .unwrap()
            .split('-')
            .next()
            .unwrap()
            .to_owned()
    };
    for name in site.files("") {
        // A version that was written for the next commit stays until that commit has been made.
        let is_version = name.starts_with("state/") && name.ends_with(".metadata.json");
        let is_due = || {
            metadata.contains(&name)
                || site
                    .pointer()
                    .is_none_or(|pointer| version(&name) >= version(&pointer))
        };
        let is_backed_up_table = name.starts_with("copy/warehouse/");
        // A catalog that was half made is kept like any other damaged one.
        let is_kept_aside = name == "state/catalog.db.damaged";
        let is_ignored = (is_version && is_due())
            || is_kept_aside
            || (is_backed_up_table && !name.ends_with(".part"));
        if !is_ignored {
            *files
                .entry(name.replace(|c: char| c.is_ascii_hexdigit(), ""))
                .or_default() += 1;
        }
    }
    let table = &site.json("table list")[0];
    Outcome {
        states: site.sql(
            "ledger",
            "SELECT id || ' ' || state FROM requests ORDER BY id",
        ),
        table: [&table["rows"], &table["files"], &table["snapshots"]]
            .map(Value::clone)
            .into(),
        events,
        files,
    }
}

fn copy(from: &std::path::Path, to: &std::path::Path) {
    std::fs::remove_dir_all(to).unwrap();
    assert!(
        Command::new("cp")
            .arg("-a")
            .args([from, to])
            .status()
            .unwrap()
            .success()
    );
}

/// Runs the command `line` with a fault at each of its failpoints in turn. `check` inspects what
/// the fault has left, and `then` does what the user would do afterwards.
fn try_each_point(site: &Site, line: &str, then: impl Fn(), check: impl Fn()) {
    let before = tempfile::tempdir().unwrap();
    let log = tempfile::NamedTempFile::new().unwrap();
    copy(site.root(), before.path());
    Ran::of(icelock(site.root(), line).env("ICELOCK_FAILPOINT_LOG", log.path())).exits(0);
    then();
    let expected = outcome(site);
    let points = std::fs::read_to_string(log.path()).unwrap();
    assert!(
        points.lines().count() >= 10 && !expected.states.concat().contains("approved"),
        "{points}"
    );
    for (name, number) in points.lines().zip(1..) {
        // A backup copies dozens of these files in the same way, so only a sample of their
        // failpoints is tried.
        if (name.contains("copy/vault/") || name.contains("/keys/")) && number % 7 != 0 {
            continue;
        }
        let is_commit = name.contains(" committing ");
        // No error is injected after a file is written. It would leave the same state as a kill at
        // that point, and an error in the next write is tried anyway.
        let mut actions = vec!["kill"];
        if name.starts_with("before") {
            actions.push("full");
        } else if is_commit {
            actions.push("lose");
        }
        for action in actions {
            eprintln!("{action} {name}");
            copy(before.path(), site.root());
            let ran = Ran::of(
                icelock(site.root(), line).env("ICELOCK_FAILPOINT", format!("{action} {number}")),
            );
            assert!(
                if action == "kill" {
                    ran.status.is_none()
                } else {
                    matches!(ran.status, Some(0 | 3))
                },
                "{ran:?}"
            );
            check();
            then();
            assert_eq!(outcome(site), expected);
        }
    }
}

/// Tries each failpoint of a decision. Repeating a decision that was already recorded is refused,
/// but still finishes carrying it out.
fn try_deciding(site: &Site, line: &str) {
    try_each_point(
        site,
        line,
        || assert!(matches!(site.run(line).status, Some(0 | 1))),
        || {},
    );
}

/// Creates a site with this many published deliveries. It has few files, because each file adds two
/// failpoints.
fn site_with(deliveries: u32) -> Site {
    let site = Site::embedded();
    site.edit("icelock.toml", "partition_by = [\"month(placed_at)\"]", "");
    site.write("rules/starter.yar", "rule never { condition: false }");
    for n in 1..=deliveries {
        site.publish(&Parcel::new(n, orders(n * 10..=n * 10 + 5)));
    }
    site
}

#[test]
fn import() {
    let site = site_with(0);
    site.put("inbox", &Parcel::new(1, orders(1..=4)));
    try_each_point(&site, "ingest", || _ = site.run("ingest").exits(0), || {});
}

#[test]
fn publish() {
    let site = site_with(1);
    site.stage(&Parcel::new(2, orders(1..=4)));
    try_deciding(&site, "approve I-2 --key senior --reason fine");
}

/// Creates a site whose one data file has twenty rows, and stages a correction of one as I-2.
fn site_with_correction(format_version: u8) -> Site {
    let site = site_with(0);
    let settings = format!("[feeds.orders]\nmode = 'upsert'\nformat_version = {format_version}");
    site.edit("icelock.toml", "[feeds.orders]", &settings);
    site.publish(&Parcel::new(1, orders(1..=20)));
    site.put("inbox", &Parcel::new(2, corrected(1)));
    site
}

fn corrected(id: u32) -> String {
    orders(id..=id).trim_end().to_owned() + "corrected\n"
}

fn count_delete_files(site: &Site) -> usize {
    let files = site.files("state/warehouse");
    files
        .iter()
        .filter(|name| name.contains("-deletes."))
        .count()
}

#[test]
fn import_with_a_deletion_vector() {
    let site = site_with_correction(3);
    let then = || {
        site.run("ingest").exits(0);
        assert!(count_delete_files(&site) > 0);
    };
    try_each_point(&site, "ingest", then, || {});
}

#[test]
fn publish_onto_a_delete_file() {
    let site = site_with_correction(2);
    site.run("ingest").exits(0);
    site.publish(&Parcel::new(3, corrected(2)));
    assert!(count_delete_files(&site) > 0);
    try_deciding(&site, "approve I-2 --key senior --reason fine");
}

#[test]
fn publish_files_to_a_folder() {
    let site = site_with(0);
    let feed = "[feeds.tools]\nkind = 'files'\ntypes = ['text']\nlabel = 'INTERNAL'\nsigners = ['operator']\nfolder = 'tools'\n";
    site.write("icelock.toml", site.read("icelock.toml") + feed);
    let files = vec![
        ("a".to_owned(), "one".into()),
        ("b".to_owned(), "two".into()),
    ];
    site.stage(&Parcel {
        files,
        ..Parcel::new(1, "").header("orders", "tools")
    });
    let line = "approve I-1 --key senior --reason fine";
    let then = || {
        site.run(line);
        site.run("ingest").exits(0);
        assert_eq!(site.read("tools/latest/b"), "two");
    };
    let check = || assert!(!site.path("tools/I-1").exists() || site.files("tools/I-1").len() == 2);
    try_each_point(&site, line, then, check);
}

#[test]
fn reject() {
    let site = site_with(1);
    site.stage(&Parcel::new(2, orders(1..=4)));
    try_deciding(&site, "reject I-2 --key senior --reason no");
}

#[test]
fn release() {
    let site = site_with(1);
    // Every folder of the vault is created first. Otherwise a file's digest would decide whether
    // its folder is created, and so how many failpoints there are.
    for start in 0..=u8::MAX {
        std::fs::create_dir_all(site.path(&format!("state/vault/{start:02x}"))).unwrap();
    }
    site.ask("orders");
    site.json("approve E-1 --key senior --reason fine");
    let line = "approve E-1 --key reviewer --reason fine";
    let then = || {
        site.run(line);
        site.run("verify outbox/partner --signer keys/site.pub")
            .exits(0);
    };
    // The signature completes a release, so it is never there without the rest.
    let check = || {
        assert!(site.files("outbox").len() == 4 || !site.files("outbox").concat().contains(".sig"))
    };
    try_each_point(&site, line, then, check);
}

#[test]
fn change_of_columns() {
    let site = site_with(1);
    site.edit(
        "contracts/orders.yaml",
        "- {name: note,",
        "- {name: more, logicalType: string}\n      - {name: note,",
    );
    site.run("ingest").exits(0).says("C-1");
    try_deciding(&site, "approve C-1 --key senior --reason fine");
}

#[test]
fn retraction() {
    let site = site_with(2);
    site.json("retract I-1 --key auditor --reason wrong");
    try_deciding(&site, "approve C-1 --key senior --reason fine");
}

#[test]
fn purge() {
    let site = site_with(2);
    site.json("purge I-1 --key auditor --reason spill");
    site.json("approve C-1 --key reviewer --reason fine");
    try_deciding(&site, "approve C-1 --key senior --reason fine");
}

#[test]
fn repair() {
    let site = site_with(1);
    site.remove(&site.data_files()[0]);
    site.remove("state/catalog.db");
    site.write(
        "state/warehouse/sales/orders/data/foreign.parquet",
        "rows of another engine",
    );
    site.json("table repair sales.orders --key auditor --reason lost");
    try_deciding(&site, "approve C-1 --key senior --reason fine");
}

#[test]
fn repair_with_an_approved_delivery_behind_it() {
    let site = site_with(1);
    site.stage(&Parcel::new(2, orders(1..=4)));
    site.remove(&site.pointer().unwrap());
    site.run("approve I-2 --key senior --reason fine").exits(1);
    site.run("table repair sales.orders --key auditor --reason lost")
        .exits(0)
        .prints("stage I-2 again");
    try_deciding(&site, "approve C-1 --key senior --reason fine");
    assert_eq!(site.state("I-2"), "pending");
}

#[test]
fn maintenance() {
    let site = site_with_correction(2);
    site.run("ingest").exits(0);
    site.json("approve I-2 --key senior --reason fine");
    assert!(count_delete_files(&site) > 0);
    try_each_point(&site, "table maintain --keep 0s", || {}, || {});
    assert_eq!(count_delete_files(&site), 0);
}

#[test]
fn backup() {
    let site = site_with(1);
    let restore = || {
        let place = tempfile::tempdir().unwrap();
        site.run(&format!(
            "restore copy {}/new --key auditor",
            place.path().display()
        ))
    };
    let then = || {
        site.run("backup copy").exits(0);
        restore().exits(0);
    };
    try_each_point(&site, "backup copy", then, || {});
}
