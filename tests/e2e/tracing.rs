//! Tests tracing rows and files to the releases that drew on them.

use icelock_base::Digest;
use serde_json::{Value, json};

use crate::support::{HEADER, Parcel, Site, orders};

/// Creates a site where E-1 reads I-1, and E-2 reads I-1 and I-2. Also returns the parcel of I-2,
/// which has two files.
fn with_releases() -> (Site, Parcel) {
    let site = Site::new();
    let mut second = Parcel::new(2, orders(21..=25));
    second.files.push((
        "more.csv".into(),
        format!(
            "{HEADER}26,south,1,C26,2024-01-01T00:00:00Z,\"two\nlines\"\n\
             27,north,1,C27,2024-01-01T00:00:00Z,walrus\n"
        )
        .into(),
    ));
    for (parcel, export) in [(&Parcel::new(1, orders(1..=20)), "E-1"), (&second, "E-2")] {
        site.publish(parcel);
        site.json("export orders --to partner --purpose p --key analyst");
        site.release(export);
    }
    (site, second)
}

fn ids(list: &Value) -> Vec<&Value> {
    list.as_array()
        .unwrap()
        .iter()
        .map(|item| &item["id"])
        .collect()
}

#[test]
fn a_row_is_traced_to_its_line_and_on_to_releases() {
    let (site, second) = with_releases();
    let trace = site.json("trace sales.orders --where id=3,27 --where region=north --key auditor");
    let [first, last] = [0, 1].map(|n| &trace["deliveries"][n]);
    assert_eq!(
        (
            &trace["matches"],
            ids(&first["releases"]),
            ids(&last["releases"])
        ),
        (
            &json!(2),
            vec![&json!("E-1"), &json!("E-2")],
            vec![&json!("E-2")]
        )
    );
    let row = json!({ "record": 7, "file": "more.csv", "sha256": Digest::of(&second.files[1].1), "member": "more.csv", "line": 4 });
    assert_eq!(
        (&last["rows"], &last["signer"], &last["approvers"]),
        (&json!([row]), &json!("operator"), &json!(["senior"]))
    );
    assert_eq!(last["snapshot"], site.main().unwrap());

    site.run("trace sales.orders --where note=x'y --key auditor")
        .exits(0)
        .prints("0 such rows");
    site.run("trace sales.orders --where regoin=x --key auditor")
        .exits(2)
        .says("region");
    site.run("trace sales.orders --where id=1 --key senior")
        .exits(1);
    site.edit(
        "icelock.toml",
        "[\"auditor\"], clearance = \"RESTRICTED\"",
        "[\"auditor\"], clearance = \"CONFIDENTIAL\"",
    );
    site.run("trace sales.orders --where CARD=C27 --key auditor")
        .exits(1)
        .says("above your clearance");
    site.run("audit search --json")
        .prints("a trace by id, region")
        .hides_outside_base64("C27")
        .hides("north");
}

#[test]
fn a_rescan_lists_what_now_matches_and_the_releases_that_read_it() {
    let (site, _) = with_releases();
    site.run("rescan --feed nosuch").exits(1);
    site.run("rescan")
        .exits(0)
        .prints("0 of 2 published deliveries");
    site.write(
        "rules/new.yar",
        "rule tusks { strings: $a = \"walrus\" condition: $a }",
    );
    let rescan = site
        .run("rescan --key auditor --json")
        .exits(1)
        .hides("walrus")
        .json();
    assert_eq!(
        (
            ids(&rescan["matching"]),
            ids(&rescan["matching"][0]["releases"])
        ),
        (vec![&json!("I-2")], vec![&json!("E-2")])
    );
    site.run("rescan")
        .exits(1)
        .prints("tusks")
        .prints("more.csv")
        .prints("E-2 to partner");
    assert_eq!(site.state("I-2"), "published");
    site.run("audit verify").exits(0);
}

#[test]
fn lineage_joins_deliveries_to_releases_by_snapshot() {
    let (site, _) = with_releases();
    site.run("audit lineage --out events.jsonl")
        .exits(0)
        .says("8 events");
    let events = Vec::from_iter(
        site.read("events.jsonl")
            .lines()
            .map(|line| serde_json::from_str::<Value>(line).unwrap()),
    );
    assert_eq!(
        (&events[5]["outputs"], &events[5]["eventType"]),
        (&events[7]["inputs"], &json!("COMPLETE"))
    );
    assert_eq!(
        events[7]["inputs"][0]["facets"]["version"]["datasetVersion"],
        site.main().unwrap().to_string()
    );
    let served = site.serve();
    let lineage = served
        .program("auditor")
        .get("/api/v1/tables/sales.orders/lineage")
        .json();
    assert_eq!(
        (
            &lineage["snapshots"][1]["delivery"],
            ids(&lineage["snapshots"][1]["releases"])
        ),
        (&json!("I-2"), vec![&json!("E-2")])
    );
}
