//! Tests what reviewers are shown, and deciding on many requests at once.

use serde_json::{Value, json};

use crate::support::{HEADER, Parcel, Site, orders};

fn states(site: &Site) -> Vec<Value> {
    site.json("list")
        .as_array()
        .unwrap()
        .iter()
        .map(|request| request["state"].clone())
        .collect()
}

#[test]
fn a_delivery_is_profiled_beside_the_earlier_ones() {
    let site = Site::new();
    site.publish(&Parcel::new(1, orders(1..=50)));
    site.publish(&Parcel::new(2, orders(51..=100)));
    site.stage(&Parcel::new(
        3,
        orders(101..=130).replace("101,north,101.50", "101,o'hare,"),
    ));
    let shown = site.json("show I-3 --key reviewer");
    let profile = &shown["profile"];
    assert_eq!(
        (
            &shown["table_rows"],
            &profile["rows"],
            &profile["usual_rows"]
        ),
        (&json!(100), &json!(30), &json!(50))
    );
    assert_eq!(
        profile["drift"],
        json!([
            "40% fewer rows than usual (30 against 50)",
            "new region: \"o'hare\""
        ])
    );
    let [id, region, amount, card] = [0, 1, 2, 3].map(|column| &profile["columns"][column]);
    assert_eq!(
        (&id["range"], &id["distinct"], &id["usual"]["range"]),
        (&json!(["101", "130"]), &json!(30), &json!(["1", "100"]))
    );
    assert_eq!(
        region["bars"],
        json!([{ "label": "south", "rows": 15 }, { "label": "north", "rows": 14 }, { "label": "o'hare", "rows": 1 }])
    );
    assert_eq!(
        (&amount["null_percent"], &amount["range"]),
        (&json!(100.0 / 30.0), &json!(["102.50", "130.50"]))
    );
    assert_eq!(
        (&card["masked"], &card["range"], &card["bars"]),
        (&json!(true), &Value::Null, &json!([]))
    );
    site.run("show I-3 --key reviewer")
        .prints("40% fewer rows")
        .prints("the table has 100 today")
        .prints("[masked]")
        .hides_outside_base64("C10");
    site.run("show I-3 --key senior").prints("C101");
}

#[test]
fn a_combined_profile_names_the_delivery_that_stands_out() {
    let site = Site::new();
    site.publish(&Parcel::new(1, orders(1..=50)));
    for (sequence, ids) in [(2, 101..=150), (3, 151..=180), (4, 201..=250)] {
        site.stage(&Parcel::new(sequence, orders(ids)));
    }
    let batch = site.json("approve --feed orders --clean --dry-run --key reviewer");
    assert_eq!(
        batch["profile"]["drift"],
        json!(["I-3: 40% fewer rows than usual (30 against 50)"])
    );
    site.run("queue --key reviewer").prints("40% fewer rows");
    let bars = Vec::from_iter(
        batch["profile"]["columns"][0]["bars"]
            .as_array()
            .unwrap()
            .iter()
            .map(|bar| bar["rows"].as_u64().unwrap()),
    );
    assert!(
        bars.iter().all(|rows| *rows < 15) && bars[9] == 0,
        "{bars:?}"
    );
    site.run("approve --feed orders --clean --except I-3 --key reviewer --reason routine")
        .exits(0);
    assert_eq!(
        states(&site),
        ["published", "published", "pending", "published"]
    );
}

#[test]
fn an_export_shows_its_withheld_cells_and_earlier_releases_to_reviewers_only() {
    let site = Site::new();
    site.publish(&Parcel::new(
        1,
        orders(1..=20).replace("7,north", "7,o'hare"),
    ));
    site.json("export orders --to partner --purpose total --key analyst");
    site.release("E-1");
    site.json("export orders revenue --by region --to partner --purpose p --key analyst");
    let export = site.json("show E-2 --key reviewer")["export"].clone();
    assert_eq!(
        (
            &export["withheld"]["rows"][1][0],
            &export["earlier"][0]["id"]
        ),
        (&json!("o'hare"), &json!("E-1"))
    );
    site.run("show E-2 --key reviewer")
        .prints("Withheld")
        .prints("o'hare")
        .prints("Earlier releases");
    site.run("show E-2 --key junior --json")
        .exits(0)
        .prints("south")
        .hides("o'hare");
    let served = site.serve();
    served
        .browser("reviewer")
        .get("/requests/E-2")
        .shows("hare")
        .shows("<svg")
        .shows("SELECT");
    served
        .browser("analyst")
        .get("/requests/E-2")
        .is(200)
        .hides("hare")
        .hides("south")
        .hides("ithheld");
    site.run("reject E-2 --key senior --reason `o'hare has 1`")
        .exits(0);
    site.run("show E-2 --key junior").exits(0).hides("o'hare");
}

#[test]
fn the_second_reviewer_reads_the_first_reason_nowhere_until_deciding() {
    let site = Site::new();
    site.edit("icelock.toml", "approvals = 1", "approvals = 2");
    site.edit(
        "icelock.toml",
        "roles = [\"reviewer\"], clearance = \"CONFIDENTIAL\"",
        "roles = [\"reviewer\", \"auditor\"], clearance = \"CONFIDENTIAL\"",
    );
    site.stage(&Parcel::new(1, orders(1..=5)));
    site.run("approve I-1 --key senior --reason zebra --json")
        .prints("zebra");
    for line in [
        "show I-1",
        "list",
        "queue",
        "audit search",
        "approve --feed orders --clean --dry-run",
    ] {
        site.run(&format!("{line} --key reviewer --json"))
            .exits(0)
            .prints("I-1")
            .hides("zebra");
    }
    let served = site.serve();
    let browser = served.browser("reviewer");
    for path in [
        "/",
        "/requests/I-1",
        "/audit",
        "/api/v1/requests",
        "/api/v1/requests/I-1/evidence",
        "/api/v1/audit/report",
    ] {
        browser.get(path).is(200).shows("I-1").hides("zebra");
    }
    served
        .run("reviewer", "approve I-1 --reason okapi --json")
        .prints("zebra");
}

#[test]
fn clean_deliveries_are_approved_in_one_step_and_the_rest_are_left() {
    let site = Site::new();
    for n in 1..=3 {
        site.put("inbox", &Parcel::new(n, orders(n * 10..=n * 10 + 4)));
    }
    site.put(
        "inbox",
        &Parcel::new(4, format!("{HEADER}1,north,,C1,2024-01-01T00:00:00Z,\n")),
    );
    site.put("inbox", &Parcel::new(5, orders(2..=3)).signed_by("both"));
    site.run("ingest").exits(0);
    let batch = site.json("approve --feed orders --clean --dry-run --key both");
    assert_eq!(
        (&batch["profile"]["rows"], &batch["left_out"]),
        (&json!(15), &json!(2))
    );
    assert_eq!(batch["profile"]["columns"][0]["range"], json!(["10", "34"]));

    site.stage(&Parcel::new(6, orders(60..=61)));
    let approve = "approve --feed orders --clean --key both --reason routine";
    site.run(&format!(
        "{approve} --digest {}",
        batch["digest"].as_str().unwrap()
    ))
    .exits(1)
    .says("no longer those");
    assert_eq!(states(&site), ["pending"; 6]);
    assert_eq!(
        site.run(&format!("{approve} --json"))
            .exits(0)
            .says("Columns")
            .json()
            .as_array()
            .unwrap()
            .len(),
        4
    );
    assert_eq!(
        states(&site),
        [
            "published",
            "published",
            "published",
            "pending",
            "pending",
            "published"
        ]
    );
    assert_eq!(site.rows_on_main(), 17);
    site.run(approve).exits(0).says("0 deliveries");
    site.run("audit verify").exits(0);
}

#[test]
fn a_page_decides_only_the_digests_that_it_listed() {
    let site = Site::new();
    for n in 1..=3 {
        site.stage(&Parcel::new(n, orders(n..=n)));
    }
    let served = site.serve();
    let browser = served.browser("reviewer");
    let item = browser
        .get("/feeds/orders/batch?selected=1&id=I-2")
        .is(200)
        .hides("I-1")
        .field("item");
    let stale = format!("I-3 sha256:{}", "0".repeat(64));
    let form = format!("verdict=approve&reason=routine&item={stale}&item={item}").replace(' ', "+");
    browser
        .post("/feeds/orders/batch", form)
        .is(200)
        .shows("The digest of I-3 is");
    assert_eq!(states(&site), ["pending", "published", "pending"]);
}

#[test]
fn a_feed_can_demand_personal_signatures() {
    let site = Site::new();
    site.edit(
        "icelock.toml",
        "approvals = 1",
        "approvals = 1\npersonal_signatures = true",
    );
    let digest = site.json(&format!(
        "show {}",
        site.stage(&Parcel::new(1, orders(1..=5)))
    ))["digest"]
        .as_str()
        .unwrap()
        .to_owned();
    site.stage(&Parcel::new(2, orders(6..=9)));
    let served = site.serve();
    let browser = served.browser("reviewer");
    let command = format!(
        "icelock approve I-1 --server {} --key KEY --reason TEXT --digest {digest}",
        served.url
    );
    browser
        .get("/requests/I-1")
        .shows(&command)
        .hides("name=\"reason\"");
    browser
        .post(
            "/requests/I-1",
            format!("verdict=approve&reason=r&digest={digest}"),
        )
        .is(403)
        .shows("your own key");
    let page = browser.get("/feeds/orders/batch?selected=1&id=I-2").body;
    let command = page
        .split_once("<pre>icelock ")
        .unwrap()
        .1
        .split_once("</pre>")
        .unwrap()
        .0;
    site.run(&command.replace("KEY", "reviewer")).exits(0);
    assert_eq!(states(&site), ["pending", "published"]);
}

#[test]
fn a_lent_role_mends_an_unreachable_quorum_until_its_date() {
    let site = Site::new();
    site.edit("icelock.toml", "approvals = 1", "approvals = 3");
    site.put("inbox", &Parcel::new(1, orders(1..=5)).signed_by("both"));
    site.run("ingest")
        .exits(0)
        .prints("too few people may approve");
    site.edit(
        "icelock.toml",
        "roles = [\"auditor\"]",
        "roles = [\"auditor\"], lent = [{ role = \"reviewer\", until = 2020-01-01 }]",
    );
    site.run("approve I-1 --key auditor --reason fine").exits(1);
    site.edit("icelock.toml", "2020-01-01", "2999-01-01");
    assert_eq!(site.json("show I-1")["blocked_on"], Value::Null);
    for name in ["auditor", "senior", "reviewer"] {
        site.json(&format!("approve I-1 --key {name} --reason fine"));
    }
    assert_eq!(site.state("I-1"), "published");
    site.edit("icelock.toml", "2999-01-01", "2020-01-01");
    site.run("audit verify").exits(0);
}

#[test]
fn a_pending_export_expires() {
    let site = Site::new();
    site.publish(&Parcel::new(1, orders(1..=20)));
    site.json("export orders --to partner --purpose p --key analyst");
    assert!(site.json("approve E-1 --key senior --reason fine")["expires_at"].is_string());
    site.edit(
        "icelock.toml",
        "approvals = 2",
        "approvals = 2\nexpires_after = \"1ms\"",
    );
    site.run("approve E-1 --key reviewer --reason fine")
        .exits(1)
        .says("is expired");
    assert_eq!(
        (site.state("E-1"), site.files("outbox").len()),
        ("expired".to_owned(), 0)
    );
    site.run("audit verify").exits(0);
}
