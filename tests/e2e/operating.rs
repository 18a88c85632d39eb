//! Tests what operators do between deliveries.

use std::fs;

use serde_json::json;

use crate::support::{Parcel, Site, orders};

#[test]
fn status_shows_the_last_delivery_gaps_arrivals_and_lateness() {
    let site = Site::new();
    assert_eq!(
        json!([
            site.json("status")[0]["last"],
            site.json("status")[0]["late"]
        ]),
        json!([null, false])
    );
    site.publish(&Parcel::new(1, orders(1..=1)));
    site.stage(&Parcel::new(4, orders(4..=4)));
    site.put("inbox", &Parcel::new(5, orders(5..=5)));
    fs::remove_file(site.path("inbox/orders-5.csv")).unwrap();
    site.put("inbox", &Parcel::new(6, "id\nx\n"));
    site.put(
        "inbox",
        &Parcel::new(900, orders(9..=9)).signed_by("outsider"),
    );
    site.run("ingest").exits(1);

    let orders = &site.json("status --key operator")[0];
    assert_eq!(
        json!([
            orders["missing"],
            orders["last"]["sequence"],
            orders["pending"]
        ]),
        json!([[[2, 3], [6, 6]], 900, 1])
    );
    site.run("status")
        .prints("2-3, 6")
        .prints("waiting for orders-5.csv to arrive");
    assert_eq!(site.json("status --key analyst"), json!([]));

    let contract = site.read("contracts/orders.yaml");
    for (frequency, is_late) in [("1, unit: d", false), ("0.001, unit: seconds", true)] {
        site.write(
            "contracts/orders.yaml",
            format!("{contract}slaProperties: [{{property: frequency, value: {frequency}}}]\n"),
        );
        assert_eq!(site.json("status")[0]["late"], is_late);
    }
}

#[test]
fn a_refused_number_that_was_mistyped_troubles_a_feed_only_until_the_next_delivery() {
    let site = Site::new();
    site.stage(&Parcel::new(2000, orders(1..=1)));
    site.run("reject I-1 --reason mistyped --key senior")
        .exits(0);
    site.put("inbox", &Parcel::new(3000, "id\nx\n"));
    site.run("ingest").exits(1);
    assert_eq!(
        site.json("status")[0]["problems"],
        json!(["has quarantines", "awaits a replacement"])
    );
    site.publish(&Parcel::new(1, orders(1..=1)));
    assert_eq!(site.json("status")[0]["problems"], json!([]));
}

#[test]
fn a_backlog_is_checked_again_once_the_contract_is_corrected() {
    let site = Site::new();
    let in_the_west = |sequence, ids| Parcel::new(sequence, orders(ids).replace("south", "west"));
    for parcel in [
        in_the_west(1, 1..=2),
        in_the_west(1, 1..=3),
        in_the_west(2, 4..=5),
        in_the_west(3, 6..=7),
    ] {
        site.put("inbox", &parcel);
        site.run("ingest").exits(1);
    }
    site.stage(&Parcel::new(3, orders(6..=7)));
    site.run("recheck I-3")
        .exits(1)
        .says("I-3 (orders, sequence 2) is quarantined");

    site.edit("contracts/orders.yaml", "[north,", "[west, north,");
    let judged = site.json("recheck --feed orders");
    assert_eq!(
        json!([
            judged[0]["id"],
            judged[0]["state"],
            judged[1]["id"],
            judged[1]["findings"],
            judged[2]
        ]),
        json!(["I-2", "pending", "I-3", [], null])
    );
    site.run("approve I-2 --key senior --reason fine").exits(0);
    site.run("recheck I-2")
        .exits(1)
        .says("only a quarantined delivery");
    site.run("recheck I-1")
        .exits(1)
        .says("sequence 1 is already used by I-2");
    site.run("audit verify").exits(0);
}

#[test]
fn a_recheck_adopts_a_late_file_whose_digest_matches_and_never_an_unsigned_delivery() {
    let site = Site::new();
    site.disable_quiet_time();
    site.put("inbox", &Parcel::new(1, orders(1..=4)));
    fs::remove_file(site.path("inbox/orders-1.csv")).unwrap();
    site.run("ingest").exits(1);
    site.write("inbox/orders-1.csv", orders(1..=3));
    site.run("recheck I-1")
        .exits(1)
        .says("does not match the manifest");
    site.write("inbox/orders-1.csv", orders(1..=4));
    site.run("ingest").exits(0).says("moved to");
    site.run("recheck I-1")
        .exits(0)
        .prints("is pending: 4 rows");

    site.put(
        "inbox",
        &Parcel::new(2, orders(5..=8)).signed_by("stranger"),
    );
    site.run("ingest").exits(1);
    site.run("recheck I-2")
        .exits(1)
        .says("its signature or its manifest was not accepted");
}

#[test]
fn pack_takes_the_next_number_from_its_log() {
    let site = Site::new();
    site.write("rows.csv", orders(1..=4));
    let pack = |feed, sequence| {
        site.run(&format!(
            "pack --feed {feed} --sequence {sequence} --label INTERNAL --key operator --out out \
             rows.csv"
        ))
    };
    pack("orders", "next")
        .exits(0)
        .prints("orders-000001.sha256");
    pack("orders", "41").exits(0);
    pack("orders", "next")
        .exits(0)
        .prints("orders-000042.sha256");
    pack("returns", "next")
        .exits(0)
        .prints("returns-000001.sha256");
    site.write(
        "operator.sent.jsonl",
        site.read("operator.sent.jsonl") + "oops\n",
    );
    pack("orders", "next")
        .exits(2)
        .says("operator.sent.jsonl:5");
}

#[test]
fn lint_explains_a_contract_or_its_mistake() {
    let site = Site::new();
    site.run("contract lint contracts/orders.yaml")
        .exits(0)
        .prints("amount     decimal(7,2)")
        .prints("6 quality rules");
    site.edit(
        "contracts/orders.yaml",
        "WHERE placed_at",
        "WHERE plased_at",
    );
    site.run("contract lint contracts/orders.yaml")
        .exits(2)
        .says("contracts/orders.yaml:33: the query of the rule no_future");
}
