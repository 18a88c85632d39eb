//! Tests how mistakes in a site's configuration, and mismatches with what the site has stored, are
//! handled.

use std::fs;

use crate::support::{Parcel, Ran, Site, icelock, orders};

#[test]
fn a_mistake_is_named_with_its_place_and_its_remedy() {
    let site = Site::new();
    let toml = "icelock.toml";
    let contract = "contracts/orders.yaml";
    let metrics = "metrics/sales.yaml";
    for (file, good, bad, place_and_cause, remedy) in [
        (
            toml,
            "signers =",
            "singers =",
            "icelock.toml:33: unknown key `singers`",
            "did you mean `signers`?",
        ),
        (
            toml,
            "[\"analyst\"]",
            "[\"analist\"]",
            "icelock.toml:26: unknown value `analist`",
            "did you mean `analyst`?",
        ),
        (
            toml,
            "\"1h\"",
            "\"soon\"",
            "icelock.toml:8: \"soon\" is not a length of time",
            "\"10m\"",
        ),
        (
            toml,
            "approvals = 1",
            "approvals = 0",
            "icelock.toml:34: nothing passes without review",
            "1 or more",
        ),
        (
            toml,
            "keys/junior.pub",
            "keys/senior.pub",
            "have the same key",
            "give each their own key",
        ),
        (
            toml,
            "keys/junior.pub",
            "junior",
            "icelock.toml:25: junior: this is a private key",
            ".pub",
        ),
        (
            toml,
            "[\"outsider\"]",
            "[\"senior\"]",
            "icelock.toml:41: senior does not have the role operator",
            "[people.senior]",
        ),
        (
            toml,
            "outbox/partner",
            "outbox/../state",
            "icelock.toml:44: \"outbox/../state\" overlaps",
            "a folder of its own",
        ),
        (
            toml,
            "month(placed_at)",
            "hour(region)",
            "hour(region) does not apply to a column of type string",
            "need a date or timestamp",
        ),
        (
            toml,
            "month(placed_at)",
            "card",
            "would copy values of a classified column",
            "bucket",
        ),
        (
            contract,
            "restricted",
            "restrictd",
            "contracts/orders.yaml:22: the classification of card",
            "did you mean `RESTRICTED`?",
        ),
        (
            contract,
            "nullTokens",
            "nullToken",
            "contracts/orders.yaml:35: unknown custom property",
            "did you mean `nullTokens`?",
        ),
        (
            metrics,
            "agg: sum",
            "agg: max",
            "metrics/sales.yaml:14: \"max\" is not one of",
            "a single record",
        ),
        (
            metrics,
            "min_units",
            "min_unit",
            "metrics/sales.yaml:4: unknown key `min_unit`",
            "did you mean `min_units`?",
        ),
    ] {
        let sound = site.read(file);
        site.edit(file, good, bad);
        site.run("ingest")
            .exits(2)
            .says(place_and_cause)
            .says(remedy);
        site.write(file, sound);
    }
    fs::remove_file(site.path("rules/starter.yar")).unwrap();
    site.run("ingest").exits(2).says("there are no scan rules");
}

#[test]
fn a_contract_that_no_longer_matches_its_table_holds_deliveries_without_refusing_them() {
    let site = Site::new();
    site.publish(&Parcel::new(1, orders(1..=4)));
    site.edit("contracts/orders.yaml", "decimal(7,2)", "decimal(9,3)");
    site.put("inbox", &Parcel::new(2, orders(5..=8)));
    site.run("ingest")
        .exits(2)
        .says("amount is decimal(7,2), which cannot become decimal(9,3)");
    site.edit("contracts/orders.yaml", "decimal(9,3)", "decimal(7,2)");
    site.run("ingest")
        .exits(0)
        .prints("I-2 (orders, sequence 2) is pending");
}

#[test]
fn each_stored_format_refuses_a_newer_version() {
    let site = Site::embedded();
    site.publish(&Parcel::new(1, orders(1..=4)));
    let table = site.pointer().unwrap();
    let changes: [(&str, &dyn Fn()); 6] = [
        ("icelock.toml", &|| {
            site.edit("icelock.toml", "name =", "format = 2\nnovelty = 1\nname =")
        }),
        ("metrics/sales.yaml", &|| {
            site.edit(
                "metrics/sales.yaml",
                "name:",
                "format: 2\nnovelty: 1\nname:",
            )
        }),
        ("state/vault/FORMAT", &|| {
            site.write("state/vault/FORMAT", "2\n")
        }),
        ("state/ledger.db", &|| {
            drop(site.sql("ledger", "PRAGMA user_version = 2"))
        }),
        ("state/catalog.db", &|| {
            drop(site.sql("catalog", "PRAGMA user_version = 2"))
        }),
        (&table, &|| {
            site.edit(
                &table,
                "icelock.format-version\":\"1",
                "icelock.format-version\":\"3",
            )
        }),
    ];
    for (file, change) in changes {
        let sound = fs::read(site.path(file)).unwrap();
        change();
        let known = if file == table { 2 } else { 1 };
        site.run("table list").exits(2).says(&format!(
            "has format version {}, and this icelock reads up to version {known}",
            known + 1
        ));
        site.write(file, sound);
    }
}

#[test]
fn a_site_at_another_path_does_not_touch_the_old_warehouse() {
    let site = Site::embedded();
    let elsewhere = tempfile::tempdir().unwrap();
    site.stage(&Parcel::new(1, orders(1..=4)));
    for name in site.files("") {
        fs::create_dir_all(elsewhere.path().join(&name).parent().unwrap()).unwrap();
        fs::copy(site.path(&name), elsewhere.path().join(&name)).unwrap();
    }
    fs::create_dir(elsewhere.path().join("state/scratch")).unwrap();
    Ran::of(&mut icelock(
        elsewhere.path(),
        "reject I-1 --key senior --reason no",
    ))
    .exits(2)
    .says("outside this site's warehouse");
    site.run("audit verify").exits(0);
}

#[test]
fn a_table_whose_only_delivery_was_rejected_takes_a_corrected_contract() {
    let site = Site::new();
    site.stage(&Parcel::new(1, orders(1..=4)));
    site.run("reject I-1 --key senior --reason `ids are text`")
        .exits(0);
    site.edit(
        "contracts/orders.yaml",
        "logicalType: integer",
        "logicalType: string",
    );
    site.publish(&Parcel::new(1, orders(1..=4).replace("\n1,", "\n001,")));
    assert_eq!(site.stored_rows("I-2")[0][0].as_deref(), Some("001"));
    site.run("audit verify").exits(0);
}

#[test]
fn init_finds_a_metric_on_a_column_that_does_not_exist() {
    let site = Site::new();
    site.edit("metrics/sales.yaml", "expr: amount", "expr: amont");
    site.run("init")
        .exits(2)
        .says("metrics/sales.yaml:14: the table has no column amont")
        .says("did you mean `amount`?");
}
