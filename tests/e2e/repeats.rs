//! Tests deliveries that repeat the same files under another sequence number.

use serde_json::Value;

use crate::support::{Parcel, Site, orders};

/// Creates a site whose contract has no key and no unique column, so that nothing else would stop
/// the same rows from loading twice.
fn keyless() -> Site {
    let site = Site::new();
    site.edit("contracts/orders.yaml", ", primaryKey: true", "");
    site.edit(
        "contracts/orders.yaml",
        "          - {id: card_once, metric: duplicateValues, mustBe: 0}\n",
        "",
    );
    site
}

fn judge(site: &Site, parcel: &Parcel) -> Value {
    site.put("inbox", parcel);
    site.run("ingest --json").json()[0].clone()
}

#[test]
fn files_that_are_pending_or_on_main_are_a_duplicate_until_they_are_taken_back() {
    let site = keyless();
    site.stage(&Parcel::new(1, orders(1..=5)));
    assert_eq!(
        judge(&site, &Parcel::new(2, orders(1..=5)))["state"],
        "duplicate"
    );
    site.json("approve I-1 --key senior --reason fine");
    assert_eq!(
        judge(&site, &Parcel::new(3, orders(1..=5)))["state"],
        "duplicate"
    );
    site.run("show I-3")
        .prints("all its files came with I-1 already")
        .prints("allow_repeats = true");
    assert_eq!(site.rows_on_main(), 5);

    site.json("retract I-1 --key auditor --reason wrong");
    site.json("approve C-1 --key senior --reason fine");
    site.publish(&Parcel::new(4, orders(1..=5)));
    assert_eq!(site.rows_on_main(), 5);
    site.run("audit verify").exits(0);
}

#[test]
fn a_delivery_that_repeats_some_files_is_not_clean() {
    let site = keyless();
    site.publish(&Parcel::new(1, orders(1..=5)));
    let mut parcel = Parcel::new(2, orders(1..=5));
    parcel
        .files
        .push(("new.csv".to_owned(), orders(6..=9).into()));
    let id = site.stage(&parcel);
    site.run(&format!("show {id}"))
        .prints("this file came with I-1 already, so its rows would count twice");
    site.run("approve --feed orders --clean --reason routine --key senior");
    assert_eq!(site.state(&id), "pending");
}

#[test]
fn a_feed_can_say_that_repeats_are_real_and_a_file_without_rows_is_none() {
    let site = keyless();
    site.publish(&Parcel::new(1, crate::support::HEADER));
    site.publish(&Parcel::new(2, crate::support::HEADER));
    site.edit("icelock.toml", "approvals = 1", "allow_repeats = true");
    site.publish(&Parcel::new(3, orders(1..=5)));
    site.publish(&Parcel::new(4, orders(1..=5)));
    assert_eq!(site.rows_on_main(), 10);
}
