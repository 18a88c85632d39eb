//! Tests that the audit detects changes to the ledger, the stored files and the tables, and that
//! the ledger can be searched.

use serde_json::{Value, json};

use crate::support::{Parcel, Site, orders};

/// Creates a site where I-1 and I-2 are published, I-3 is pending, and E-1 is released.
fn site() -> Site {
    in_use(Site::new())
}

fn in_use(site: Site) -> Site {
    site.publish(&Parcel::new(1, orders(1..=4)));
    site.publish(&Parcel::new(2, orders(5..=8)));
    site.stage(&Parcel::new(3, orders(9..=9)));
    site.run("export orders --to partner --purpose planning --key analyst")
        .exits(0);
    site.run("approve E-1 --key junior --reason safe").exits(0);
    site.run("approve E-1 --key reviewer --reason safe")
        .exits(0);
    site.run("audit verify")
        .exits(0)
        .prints("4 signed decisions, 2 snapshots, 7 data files");
    site
}

/// Requires the audit to notice a change to one file, and then puts the file back.
#[track_caller]
fn must_notice(site: &Site, file: &str, change: impl FnOnce(), message: &str) {
    let original = site.bytes(file);
    change();
    let audit = site
        .run("audit verify --json")
        .exits(1)
        .says(message)
        .json();
    assert_eq!(audit["verified"], false);
    site.write(file, original);
}

#[test]
fn every_edit_of_the_ledger_is_detected() {
    let site = site();
    site.run("audit checkpoint").exits(0);
    let last = "(SELECT MAX(position) FROM entries)";
    for (statement, message) in [
        (
            "UPDATE entries SET body = replace(body, 'operator', 'outsider') WHERE position = 2",
            "are not those that the ledger's head signed",
        ),
        (
            "UPDATE entries SET body = replace(body, '\"approve\"', '\"reject\"')",
            "does not match its signature",
        ),
        (
            "UPDATE entries SET body = 'nonsense' WHERE position = 3",
            "entry 3",
        ),
        (
            "DELETE FROM entries WHERE position = 4",
            "the ledger was cut back",
        ),
        (
            &format!("DELETE FROM entries WHERE position = {last}"),
            "the ledger was cut back",
        ),
        (
            &format!(
                "INSERT INTO entries SELECT {last} + 1, time_ms, body FROM entries WHERE position \
                 = 1"
            ),
            "without the site's signature",
        ),
        (
            "PRAGMA ignore_check_constraints = 1; INSERT INTO entries SELECT -1, time_ms, body \
             FROM entries WHERE position = 4",
            "entry -1",
        ),
        (
            "UPDATE requests SET seal = '' WHERE id = 'I-2'",
            "I-2 is not what its entries say",
        ),
        ("DELETE FROM head", "it has no signed head"),
        (
            "UPDATE checkpoints SET note = replace(note, CAST(size AS TEXT), CAST(size - 1 AS \
             TEXT))",
            "not signed by this site's key",
        ),
        (
            "DELETE FROM entry_terms WHERE term = 'actor=senior'",
            "a search could miss it",
        ),
        (
            "UPDATE requests SET body = replace(body, 'pending', 'approved') WHERE id = 'I-3'",
            "I-3 is not what its entries say",
        ),
        (
            "UPDATE requests SET sequence = 9 WHERE id = 'I-1'",
            "I-1 is not what its entries say",
        ),
        (
            "DELETE FROM requests WHERE id = 'E-1'",
            "E-1 is not what its entries say",
        ),
        (
            "UPDATE annexes SET body = '\"other\"' WHERE body = '\"safe\"'",
            "no longer has its digest",
        ),
        (
            "DELETE FROM annexes WHERE body LIKE '%planning%'",
            "is missing",
        ),
    ] {
        if !statement.starts_with("PRAGMA") || site.is_embedded() {
            must_notice(
                &site,
                "state/ledger.db",
                || drop(site.sql("ledger", statement)),
                message,
            );
        }
    }
    site.run("audit verify").exits(0);
}

#[test]
fn editing_the_database_publishes_and_releases_nothing() {
    let site = site();
    let main = site.main();
    site.sql(
        "ledger",
        "UPDATE requests SET state = 'approved', body = replace(body, 'pending', 'approved') \
         WHERE id = 'I-3'",
    );
    site.run("ingest")
        .exits(1)
        .says("the stored request I-3 was edited");
    assert_eq!(site.main(), main);

    site.run("export revenue --to partner --purpose planning --key analyst")
        .exits(0);
    site.run("approve E-2 --key junior --reason safe").exits(0);
    site.sql(
        "ledger",
        "UPDATE annexes SET body = replace(body, '40.00', '99.00')",
    );
    site.run("approve E-2 --key senior --reason safe")
        .exits(1)
        .says("no longer has its digest");
    assert_eq!(site.files("outbox").len(), 4);

    site.sql(
        "ledger",
        "DELETE FROM entries WHERE position = (SELECT MAX(position) FROM entries)",
    );
    site.run("reject E-2 --key senior --reason no")
        .exits(1)
        .says("the ledger was altered");
    if site.is_embedded() {
        site.write("state/ledger.db", "not a database".repeat(100));
    } else {
        site.sql("ledger", "DROP TABLE entries");
    }
    site.run("audit verify")
        .exits(1)
        .says("the ledger was altered or is damaged");
}

#[test]
fn only_a_checkpoint_kept_elsewhere_shows_that_the_ledger_was_put_back() {
    let site = site();
    site.write("early.txt", site.run("audit checkpoint").out);
    let earlier_ledger = site.bytes("state/ledger.db");
    site.run("export nothing --to partner --purpose p --key analyst")
        .exits(1);
    site.write(
        "late.txt",
        site.run("audit checkpoint --key auditor")
            .exits(0)
            .out
            .replace('\n', "\r\n"),
    );
    site.run("audit verify --checkpoint early.txt").exits(0);
    site.run("audit verify --checkpoint late.txt").exits(0);

    site.write("state/ledger.db", earlier_ledger);
    site.run("audit verify").exits(0);
    site.run("audit verify --checkpoint late.txt")
        .exits(1)
        .says("the ledger was cut back");
    site.run("export other --to partner --purpose p --key analyst")
        .exits(1);
    site.run("audit verify --checkpoint late.txt")
        .exits(1)
        .says("are not those that the given checkpoint signed");

    site.write("foreign.txt", Site::new().run("audit checkpoint").out);
    site.run("audit verify --checkpoint foreign.txt")
        .exits(1)
        .says("not signed by this site's key");
}

#[test]
fn a_changed_or_missing_file_is_detected() {
    let site = site();
    let find = |folder: &str, part: &str, ending: &str| {
        format!(
            "{folder}/{}",
            site.files(folder)
                .into_iter()
                .find(|name| name.contains(part) && name.ends_with(ending))
                .unwrap()
        )
    };
    let original = icelock_base::Digest::of(orders(1..=4)).hex();
    for (file, message) in [
        (find("state/warehouse", "/I-1-", ".parquet"), "(from I-1)"),
        (find("state/warehouse", "/I-3-", ".parquet"), "(from I-3)"),
        (
            find(
                "state/warehouse",
                &format!("snap-{}", site.main().unwrap()),
                ".avro",
            ),
            "(from I-2)",
        ),
        (
            find("state/vault", &original, ""),
            "the vault's copy of orders-1.csv",
        ),
    ] {
        must_notice(&site, &file, || site.write(&file, "other"), message);
        must_notice(&site, &file, || site.remove(&file), message);
    }
}

#[test]
fn a_table_that_was_changed_around_the_ledger_is_detected() {
    let site = in_use(Site::with_sql_catalog());
    let pointer = site.pointer().unwrap();
    let edit = |change: &dyn Fn(&mut Value)| {
        let mut metadata: Value = serde_json::from_slice(&site.bytes(&pointer)).unwrap();
        change(&mut metadata);
        site.write(&pointer, metadata.to_string());
    };
    let move_main = |to: &Value| {
        edit(&|metadata| {
            metadata["current-snapshot-id"] = to.clone();
            metadata["refs"]["main"]["snapshot-id"] = to.clone();
        });
    };
    let first = site.json("show I-1")["snapshot"].clone();
    let staged = json!(site.refs()[2].1);
    must_notice(
        &site,
        &pointer,
        || move_main(&first),
        "I-2 was published as snapshot",
    );
    let export_from_unreviewed_rows = || {
        move_main(&staged);
        site.run("export orders --to partner --purpose p --key analyst")
            .exits(1)
            .says("which the ledger does not account for");
    };
    must_notice(
        &site,
        &pointer,
        export_from_unreviewed_rows,
        "the ledger does not account for it",
    );
    let repeat_a_snapshot = |metadata: &mut Value| {
        let twin = metadata["snapshots"][0].clone();
        metadata["snapshots"].as_array_mut().unwrap().push(twin);
    };
    must_notice(&site, &pointer, || edit(&repeat_a_snapshot), "stands twice");
    let miscount = |metadata: &mut Value| {
        for snapshot in metadata["snapshots"].as_array_mut().unwrap() {
            snapshot["summary"]["total-records"] = json!("9");
        }
    };
    must_notice(
        &site,
        &pointer,
        || edit(&miscount),
        "what the metadata says of snapshot",
    );
    must_notice(
        &site,
        &pointer,
        || edit(&|metadata| metadata["properties"]["icelock.label"] = json!("PUBLIC")),
        "changed without review",
    );
    must_notice(
        &site,
        &pointer,
        || edit(&|metadata| metadata["refs"]["staging_I_3"]["snapshot-id"] = first.clone()),
        "staging_I_3 was moved",
    );
    must_notice(
        &site,
        &pointer,
        || edit(&|metadata| metadata["schemas"][0]["fields"][1]["name"] = json!("area")),
        "changed without review",
    );
    must_notice(
        &site,
        "state/catalog.db",
        || drop(site.sql("catalog", "DELETE FROM iceberg_tables")),
        "missing from the catalog",
    );
}

#[test]
fn each_filter_narrows_the_search() {
    let site = site();
    let events = |filter: &str| {
        let entries = site.json(&format!("audit search {filter} --key auditor"));
        let describe = |entry: &Value| {
            format!(
                "{} {}",
                entry["request"].as_str().unwrap_or("-"),
                entry["event"].as_str().unwrap()
            )
        };
        entries
            .as_array()
            .unwrap()
            .iter()
            .map(describe)
            .collect::<Vec<_>>()
            .join(", ")
    };
    assert_eq!(
        events("--request I-1"),
        "I-1 received, I-1 staged, I-1 decided, I-1 approved, I-1 published"
    );
    assert_eq!(events("--actor senior"), "I-1 decided, I-2 decided");
    assert_eq!(
        events("--actor operator --feed orders --table sales.orders"),
        "I-1 received, I-2 received, I-3 received"
    );
    assert_eq!(events("--metric orders --actor junior"), "E-1 decided");
    assert!(
        events(&format!("--snapshot {}", site.main().unwrap()))
            .starts_with("I-2 published, E-1 requested")
    );
    assert_eq!(
        events("--since 1d --until 2999-01-01 --event released"),
        "E-1 released"
    );
    for nothing in [
        "--feed returns",
        "--until 1d",
        "--since 2999-01-01T00:00:00Z",
    ] {
        assert_eq!(events(nothing), "");
    }
    let history = site.json("table history sales.orders");
    assert_eq!(
        json!([
            history[1]["request"],
            history[1]["approvers"],
            history[1]["total_rows"]
        ]),
        json!(["I-2", ["senior"], 8])
    );
}
