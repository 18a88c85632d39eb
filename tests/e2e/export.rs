//! Tests requesting, reviewing and releasing exports.

use std::fs;

use icelock_base::Digest;
use serde_json::{Value, json};

use crate::support::{Parcel, Site, eicar, orders};

/// Creates a site where north has ids 1, 3, 5 and 7, and o'hare has 9 and 10. South has 2, 4, 6 and
/// 8, of which only two have an amount.
fn site() -> Site {
    let site = Site::new();
    let rows = orders(1..=10)
        .replace("9,north", "9,o'hare")
        .replace("10,south", "10,o'hare")
        .replace("2.50", "")
        .replace("4.50", "");
    site.publish(&Parcel::new(1, rows));
    site
}

fn ask(site: &Site, question: &str) -> String {
    site.json(&format!(
        "export {question} --to partner --purpose planning --key analyst"
    ))["id"]
        .as_str()
        .unwrap()
        .to_owned()
}

fn rows(site: &Site, question: &str) -> Value {
    site.json(&format!("show {} --key junior", ask(site, question)))["export"]["result"]["rows"]
        .clone()
}

fn release(site: &Site, id: &str) -> Value {
    site.run(&format!("approve {id} --key junior --reason safe"))
        .exits(0);
    site.json(&format!("approve {id} --key senior --reason safe"))
}

#[test]
fn a_release_holds_the_reviewed_bytes_signed_and_with_their_provenance() {
    let site = site();
    let id = ask(&site, "orders revenue mean_amount --by region");
    let snapshot = site.main();
    site.run(&format!("show {id} --key senior"))
        .prints("GROUP BY 1")
        .prints("north   4       18.00    4.5")
        .prints("1 cell withheld")
        .prints(&snapshot.unwrap().to_string());
    // Neither new rows nor a new definition may change what was frozen.
    site.publish(&Parcel::new(2, orders(11..=20)));
    let definition = Digest::of(site.read("metrics/sales.yaml"));
    site.edit("metrics/sales.yaml", "min_units: 3", "min_units: 1");

    site.run(&format!("approve {id} --key junior --reason safe"))
        .exits(0)
        .prints("it needs 1 more approval");
    assert!(site.files("outbox").is_empty());
    site.run(&format!("approve {id} --key senior --reason safe"))
        .exits(0)
        .prints("is released");
    assert_eq!(
        site.files("outbox/partner"),
        ["csv", "provenance.json", "sha256", "sha256.sig"]
            .map(|ending| format!("partner-000001.{ending}"))
    );
    assert_eq!(
        site.read("outbox/partner/partner-000001.csv"),
        "region,orders,revenue,mean_amount\nnorth,4,18.00,4.5\nsouth,4,,\n"
    );
    assert!(
        site.read("outbox/partner/partner-000001.sha256")
            .starts_with("# Feed: partner\n# Sequence: 1\n# Label: INTERNAL\n# Rows: 2\n")
    );
    site.run("verify outbox/partner --signer keys/site.pub")
        .exits(0);

    let text = site.read("outbox/partner/partner-000001.provenance.json");
    let provenance: Value = serde_json::from_str(&text).unwrap();
    let facts = [
        "snapshot",
        "label",
        "purpose",
        "requester",
        "approvers",
        "sequence",
    ]
    .map(|key| provenance[key].clone());
    assert_eq!(
        json!(facts),
        json!([
            snapshot,
            "INTERNAL",
            "planning",
            "analyst",
            ["junior", "senior"],
            1
        ])
    );
    assert_eq!(
        (
            &provenance["definition"]["digest"],
            &provenance["definition"]["metrics"][1]
        ),
        (
            &json!(definition),
            &json!({"name": "revenue", "agg": "sum", "expr": "amount"})
        )
    );
    assert!(
        !text.contains("hare"),
        "a withheld key left in the provenance"
    );
}

#[test]
fn releases_are_numbered_as_they_leave_and_a_rejected_export_leaves_nothing() {
    let site = site();
    let ids = ["orders", "revenue", "regions"].map(|metric| ask(&site, metric));
    site.run(&format!("reject {} --key junior --reason no", ids[0]))
        .exits(0);
    assert!(site.files("outbox").is_empty());
    assert_eq!(
        [
            release(&site, &ids[2])["sequence"].clone(),
            release(&site, &ids[1])["sequence"].clone()
        ],
        [1, 2]
    );
    assert_eq!(
        site.read("outbox/partner/partner-000001.csv"),
        "regions\n3\n"
    );
}

#[test]
fn the_requester_sees_nothing_of_the_result_until_release_and_cannot_approve_it() {
    let site = site();
    let asked = site
        .run("export revenue --by region --to partner --purpose p --key both --json")
        .exits(0)
        .hides("18.00")
        .hides("disclosure")
        .json();
    assert_eq!(
        json!([
            asked["rows"],
            asked["export"]["result"],
            asked["export"]["withheld"],
            asked["findings"]
        ]),
        json!([null, null, null, []])
    );
    site.run("approve E-1 --key both --reason mine --json")
        .exits(1)
        .says("both asked for E-1")
        .hides("18.00");
    site.run("approve E-1 --key junior --reason `18.00 is harmless`")
        .exits(0);
    for line in ["show E-1", "show E-1 --json", "list --json"] {
        site.run(&format!("{line} --key both"))
            .exits(0)
            .hides("18.00")
            .hides("Withheld")
            .hides("withheld\": {")
            .hides("disclosure");
    }
    site.run("show E-1 --key analyst").exits(1);
    site.run("approve E-1 --key senior --reason safe").exits(0);
    site.run("show E-1 --key both")
        .prints("north   18.00")
        .hides("withheld");
}

#[test]
fn filters_compare_typed_literals() {
    let site = site();
    site.edit("metrics/sales.yaml", "min_units: 3", "min_units: 1");
    for (filter, count) in [
        ("region=north,o'hare", 6),
        ("region!=north", 6),
        ("note!=x", 10),
        ("amount>=8.5", 3),
        ("amount=1.5,3.50", 2),
        ("day<=2024-02-15", 7),
        ("placed_at=2024-01-15T13:00:00+01:00", 3),
        ("region>=o` --where `day=2024-02-15", 2),
    ] {
        assert_eq!(
            rows(&site, &format!("orders --where `{filter}`")),
            json!([[count.to_string()]]),
            "{filter}"
        );
    }
    for filter in [
        "region=x' OR '1'='1",
        "region=x') OR (1=1) --",
        "region=\\' OR 1=1 --",
        "region=region",
    ] {
        assert_eq!(
            rows(&site, &format!("orders --where `{filter}`")),
            json!([]),
            "{filter}"
        );
    }
    site.run("export orders --where `amount=1 OR 1=1` --to partner --purpose p --key analyst")
        .exits(2)
        .says("\"1 OR 1=1\" is not a number");
}

#[test]
fn a_sum_does_not_wrap_and_rows_are_sorted_by_value() {
    let site = Site::new();
    site.edit("metrics/sales.yaml", "min_units: 3", "min_units: 1");
    let huge = |id: i64| format!("\n{},", i64::MAX - id);
    site.publish(&Parcel::new(
        1,
        orders(9..=10)
            .replace("\n9,", &huge(0))
            .replace("\n10,", &huge(1)),
    ));
    assert_eq!(rows(&site, "id_total"), json!([["18446744073709551613"]]));
    assert_eq!(
        rows(&site, "orders --by amount"),
        json!([["9.50", "1"], ["10.50", "1"]])
    );
}

#[test]
fn what_is_not_allowed_makes_a_denial_and_no_request() {
    let site = site();
    let refusals = [
        (
            "revenu --to partner --key analyst",
            "did you mean `revenue`?",
        ),
        (
            "orders --by card --to partner --key analyst",
            "sales declares no dimension \"card\"",
        ),
        (
            "orders --where card=C1 --to partner --key analyst",
            "sales declares no dimension \"card\"",
        ),
        (
            "orders --to press --key analyst",
            "no destination \"press\" is declared",
        ),
        (
            "orders --to partner --key senior",
            "senior does not have the role analyst",
        ),
        (
            "orders --by card_kind --to partner --key analyst",
            "RESTRICTED, because card_kind reads the classified column card; the clearance of \
             analyst",
        ),
        (
            "orders --where card_kind=C1 --to partner --key analyst",
            "RESTRICTED, because card_kind",
        ),
        (
            "cards --to partner --key both",
            "the label of the destination partner (INTERNAL) does not cover",
        ),
    ];
    for (line, message) in refusals {
        site.run(&format!("export {line} --purpose p"))
            .exits(1)
            .says(message);
    }
    assert_eq!(site.json("list --kind export"), json!([]));
    assert_eq!(
        site.json("audit search --event denied")
            .as_array()
            .unwrap()
            .len(),
        refusals.len()
    );
    assert_eq!(
        site.json("audit search --metric revenu")[0]["actor"],
        "analyst"
    );
    Site::new()
        .run("export orders --to partner --purpose p --key analyst")
        .exits(1)
        .says("nothing has been published");
}

#[test]
fn the_result_and_the_purpose_are_scanned() {
    let site = site();
    site.write(
        "rules/words.yar",
        r#"rule compass { strings: $a = "north" $b = "CORP\\admin" condition: $a or $b }"#,
    );
    for (question, rule) in [
        ("orders --by region --purpose p".to_owned(), "compass"),
        (
            "orders --where note!=CORP\\admin --purpose p".to_owned(),
            "compass",
        ),
        (format!("orders --purpose {}", eicar()), "eicar_test_file"),
    ] {
        let request = site
            .run(&format!(
                "export {question} --to partner --key analyst --json"
            ))
            .exits(1)
            .says(rule)
            .hides("at byte")
            .json();
        assert_eq!(request["state"], "quarantined");
        site.run(&format!(
            "approve {} --key senior --reason safe",
            request["id"].as_str().unwrap()
        ))
        .exits(1);
    }
}

#[test]
fn a_release_is_another_sites_delivery() {
    let near = site();
    let far = Site::new();
    near.edit(
        "icelock.toml",
        "approvals = 2",
        "approvals = 2\nfeed = \"returns\"",
    );
    release(&near, &ask(&near, "orders --by region"));
    far.write("keys/outsider.pub", near.read("keys/site.pub"));
    far.write("contracts/counts.yaml", "apiVersion: v3.1.0\nschema: \
         [{name: t, properties: [{name: region, logicalType: string}, {name: orders, logicalType: integer}]}]");
    far.edit(
        "icelock.toml",
        "orders.yaml\"\ntable = \"sales.returns",
        "counts.yaml\"\ntable = \"sales.returns",
    );
    for name in &near.files("outbox/partner") {
        far.write(
            &format!("inbox/{name}"),
            fs::read(near.path("outbox/partner").join(name)).unwrap(),
        );
    }
    let judged = far.json("ingest");
    assert_eq!(
        json!([judged[0]["state"], judged[0]["rows"]]),
        json!(["pending", 2])
    );
}

#[test]
fn a_label_that_is_raised_while_an_export_waits_hides_it_and_stops_it() {
    let site = site();
    let id = ask(&site, "revenue --by region");
    site.run(&format!("approve {id} --key junior --reason safe"))
        .exits(0);
    site.edit(
        "contracts/orders.yaml",
        "- name: amount\n",
        "- name: amount\n        classification: confidential\n",
    );
    site.run(&format!("show {id} --key junior"))
        .exits(0)
        .prints("is now classified above your clearance")
        .hides("18.00");
    site.run(&format!("approve {id} --key senior --reason safe"))
        .exits(1)
        .says("is now classified CONFIDENTIAL");
    site.run(&format!("reject {id} --key senior --reason stale"))
        .exits(0);
    assert!(site.files("outbox").is_empty());
}

#[test]
fn a_quorum_that_was_lowered_is_completed_by_approving_again() {
    let site = site();
    let approve = format!(
        "approve {} --key junior --reason safe",
        ask(&site, "orders")
    );
    site.run(&approve).exits(0);
    site.edit("icelock.toml", "approvals = 2", "approvals = 1");
    site.run("list")
        .prints("one of its approvers must approve again");
    site.run(&approve).exits(0).prints("is released");
    site.run("audit verify").exits(0);
}
