//! Tests that a label travels with a value through joins, renames and raises, and into what is
//! released. The marker test in `leaks` covers who is shown what.

use serde_json::json;

use crate::support::{Parcel, Site, orders};

const CODES: &str = include_str!("support/codes.yaml");

fn published() -> Site {
    let site = Site::new();
    site.publish(&Parcel::new(1, orders(1..=12)));
    site
}

#[test]
fn a_joined_dimension_takes_the_label_of_its_key() {
    let site = published();
    let feed = "[feeds.codes]\ncontract = 'contracts/codes.yaml'\ntable = 'sales.codes'\nlabel = \
         'INTERNAL'\n";
    site.write(
        "icelock.toml",
        site.read("icelock.toml") + feed + "signers = ['operator']\n",
    );
    site.write("contracts/codes.yaml", CODES);
    let codes: String = (1..=12).map(|id| format!("C{id},gold\n")).collect();
    let parcel = Parcel::new(1, format!("code,meaning\n{codes}")).header("orders", "codes");
    site.publish(&Parcel {
        name: "codes".to_owned(),
        ..parcel
    });
    let join = "joins: [{name: codes, table: sales.codes, on: {card: code}}]\ndimensions:";
    site.edit(
        "metrics/sales.yaml",
        "dimensions:",
        &format!("{join}\n  - {{name: tier, join: codes, expr: meaning}}"),
    );

    site.run("metrics show orders --key analyst")
        .exits(0)
        .prints("region")
        .hides("tier");
    site.run("export orders --by zzz --to partner --purpose p --key analyst")
        .exits(1)
        .says("region")
        .hides("tier");
    site.run("metrics show card --key analyst")
        .exits(1)
        .hides("cards");
    for question in ["--by tier", "--where tier=gold"] {
        site.run(&format!(
            "export orders {question} --to partner --purpose p --key analyst"
        ))
        .exits(1)
        .hides("gold");
        site.run(&format!(
            "export orders {question} --to partner --purpose p --key both"
        ))
        .exits(1)
        .says("RESTRICTED");
    }
}

#[test]
fn a_column_that_is_renamed_and_classified_in_one_edit_is_masked_at_once() {
    let site = Site::new();
    site.publish(&Parcel::new(1, orders(1..=4).replace("Z,\n", "Z,tender\n")));
    site.run("show I-1 --key reviewer")
        .exits(0)
        .prints("tender");
    let classified = "{name: remark, id: note, classification: restricted, logicalType: string}";
    site.edit(
        "contracts/orders.yaml",
        "{name: note, logicalType: string}",
        classified,
    );
    site.edit("metrics/sales.yaml", "  - name: note\n", "");
    site.run("show I-1 --key reviewer").exits(0).hides("tender");
    site.run("show I-1 --key senior").exits(0).prints("tender");
}

#[test]
fn the_banner_rises_with_its_feed() {
    let site = published();
    let served = site.serve();
    let senior = served.browser("senior");
    let banners =
        || ["/feeds", "/requests", "/tables"].map(|path| senior.get(path).is(200).banner());
    assert_eq!(banners(), ["CONFIDENTIAL"; 3]);
    site.edit(
        "icelock.toml",
        "label = \"CONFIDENTIAL\"",
        "label = \"RESTRICTED\"",
    );
    assert_eq!(banners(), ["RESTRICTED"; 3]);
}

#[test]
fn a_reviewer_who_is_not_cleared_for_the_table_cannot_subtract_one_export_from_the_next() {
    for (viewer, expected) in [("junior", "south,6"), ("senior", "north,7; south,6")] {
        let site = published();
        site.ask("orders --by region");
        assert_eq!(
            site.json(&format!("show E-1 --key {viewer}"))["export"]["result"]["rows"][0],
            json!(["north", "6"])
        );
        site.json("withdraw E-1 --key analyst");
        assert!(site.json("show E-1 --key junior")["export"]["result"].is_null());

        site.publish(&Parcel::new(2, orders(13..=13)));
        assert_eq!(site.figures("orders --by region"), expected);
        site.run("show E-2 --key junior")
            .exits(0)
            .hides("would reveal")
            .hides("group of");
        site.run("audit verify").exits(0);
    }
}

#[test]
fn a_row_filter_does_not_leave_with_the_release() {
    let site = Site::new();
    site.publish(&Parcel::new(1, orders(1..=12).replace("Z,\n", "Z,plain\n")));
    let filter = "row_filters: [{destinations: [partner], where: note <> 'Naval Intelligence'}]\n\
         dimensions:";
    site.edit("metrics/sales.yaml", "dimensions:", filter);
    site.ask("orders --by region");
    site.run("show E-1 --key senior")
        .exits(0)
        .prints("Naval Intelligence");
    site.release("E-1");
    let left: String = site
        .files("outbox")
        .iter()
        .map(|name| site.read(&format!("outbox/{name}")))
        .collect();
    assert!(
        left.contains("a row filter, which is not disclosed") && !left.contains("Naval"),
        "{left}"
    );
    site.run("show E-1 --key analyst")
        .exits(0)
        .prints("north")
        .hides("Naval");
}

#[test]
fn evidence_leaves_out_a_contract_that_is_above_its_auditor_and_still_verifies() {
    let site = published();
    site.edit(
        "icelock.toml",
        "[\"auditor\"], clearance = \"RESTRICTED\"",
        "[\"auditor\"], clearance = \"CONFIDENTIAL\"",
    );
    site.run("audit evidence I-1 --out low --key auditor")
        .exits(0);
    site.run("audit evidence I-1 --out whole").exits(0);
    for (folder, has_contract) in [("low", false), ("whole", true)] {
        assert_eq!(
            site.files(folder).contains(&"terms.txt".to_owned()),
            has_contract
        );
        site.run(&format!("verify {folder} --signer keys/site.pub"))
            .exits(0);
    }
}

#[test]
fn a_table_does_not_leave_whole_for_a_destination_that_a_row_filter_names() {
    let site = published();
    let far = "[destinations.far]\npath = 'outbox/far'\nlabel = 'RESTRICTED'\nraw_tables = true\n";
    site.write("icelock.toml", site.read("icelock.toml") + far);
    let transfer = "table export sales.orders --to far --purpose copy --key auditor";
    site.run(transfer).exits(0);
    site.edit(
        "metrics/sales.yaml",
        "dimensions:",
        "row_filters: [{destinations: [far], where: id > 3}]\ndimensions:",
    );
    for line in [transfer, "approve E-1 --key senior --reason fine"] {
        site.run(line)
            .exits(1)
            .says("metrics/sales.yaml keeps some rows of sales.orders");
    }
}

#[test]
fn the_bound_of_a_rule_on_a_classified_column_is_masked() {
    let site = Site::new();
    let rule = "{id: card_once, type: sql, query: 'SELECT max(length(card)) FROM {object}', mustBeGreaterThan: 4711}";
    site.edit(
        "contracts/orders.yaml",
        "{id: card_once, metric: duplicateValues, mustBe: 0}",
        rule,
    );
    site.put("inbox", &Parcel::new(1, orders(1..=4)));
    site.run("ingest").exits(1);
    site.run("show I-1 --key senior")
        .prints("must be more than 4711");
    site.run("show I-1 --key reviewer")
        .prints("is out of bounds")
        .hides("than 4711");
}
