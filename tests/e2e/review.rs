//! Tests who may see and decide what, and what a decision does.

use std::fs;

use serde_json::json;

use crate::support::{Parcel, Site, orders};

/// Creates a site where I-1 is on main and I-2 is pending.
fn site_with_pending(signer: &'static str) -> Site {
    let site = Site::new();
    site.publish(&Parcel::new(1, orders(1..=4)));
    site.stage(&Parcel::new(2, orders(5..=8)).signed_by(signer));
    site
}

#[track_caller]
fn must_refuse(site: &Site, line: &str, message: &str) {
    let denials = || {
        site.json("audit search --event denied")
            .as_array()
            .unwrap()
            .len()
    };
    let before = (site.refs(), denials() + 1);
    let request = site
        .run(&format!("{line} --reason fine --json"))
        .exits(1)
        .says(message)
        .says("hint: ")
        .json();
    assert_eq!(
        json!([request["id"], request["state"]]),
        json!(["I-2", "pending"])
    );
    assert_eq!((site.refs(), denials()), before);
    assert!(site.keeps(orders(5..=8).as_bytes()));
}

#[test]
fn no_one_approves_what_they_sent() {
    let site = site_with_pending("both");
    must_refuse(
        &site,
        "approve I-2 --key both",
        "both sent I-2, and no one approves their own request",
    );
    site.edit("icelock.toml", "both = {", "renamed = {");
    site.edit("icelock.toml", "\"both\"]", "\"renamed\"]");
    must_refuse(
        &site,
        "approve I-2 --key both",
        "no one approves their own request",
    );
}

#[test]
fn only_a_cleared_and_named_reviewer_decides() {
    let site = site_with_pending("operator");
    must_refuse(
        &site,
        "approve I-2 --key junior",
        "the clearance of junior (INTERNAL) does not cover",
    );
    must_refuse(&site, "reject I-2 --key junior", "does not cover");
    must_refuse(
        &site,
        "approve I-2 --key auditor",
        "auditor does not have the role reviewer",
    );
    must_refuse(
        &site,
        "approve I-2 --key stranger",
        "belongs to no one at this site",
    );
    site.edit("icelock.toml", "approvals = 1", "reviewers = [\"senior\"]");
    must_refuse(
        &site,
        "approve I-2 --key reviewer",
        "reviewer is not among the reviewers",
    );
    site.run("approve I-2 --reason fine")
        .exits(2)
        .says("a personal key is needed");
    site.run("approve I-2 --key senior --reason ` `")
        .exits(2)
        .says("a decision needs a reason");
}

#[test]
fn one_reviewer_counts_once() {
    let site = site_with_pending("operator");
    site.edit("icelock.toml", "approvals = 1", "approvals = 2");
    let once = site.json("approve I-2 --key senior --reason fine");
    let approvals =
        ["needed", "given", "can_approve", "yours"].map(|field| &once["approvals"][field]);
    assert_eq!(
        json!(approvals),
        json!([2, ["senior"], ["both", "reviewer"], ["reject"]])
    );
    must_refuse(
        &site,
        "approve I-2 --key senior",
        "senior has already approved I-2",
    );

    fs::remove_file(site.path("senior")).unwrap();
    site.run("keygen senior").exits(0);
    site.write("keys/senior.pub", site.read("senior.pub"));
    assert_eq!(
        site.json("approve I-2 --key senior --reason `new key`")["approvals"]["given"],
        json!(["senior"])
    );
    assert_eq!(
        site.json("approve I-2 --key reviewer --reason fine")["state"],
        "published"
    );
    site.run("audit verify").exits(0);
}

#[test]
fn a_stale_digest_signs_nothing() {
    let site = site_with_pending("operator");
    let digest = |id| {
        site.json(&format!("show {id}"))["digest"]
            .as_str()
            .unwrap()
            .to_owned()
    };
    must_refuse(
        &site,
        &format!("approve I-2 --key senior --digest {}", digest("I-1")),
        "what you looked at is not what you would sign",
    );
    site.run(&format!(
        "approve I-2 --key senior --reason fine --digest {}",
        digest("I-2")
    ))
    .exits(0)
    .prints("is published");
    site.run("approve I-2 --key reviewer --reason fine")
        .exits(1)
        .says("I-2 is published, and only a pending request can be decided");
    assert_eq!(site.rows_on_main(), 8);
}

#[test]
fn a_staged_file_that_was_altered_never_reaches_main() {
    for (ending, damage) in [
        (".parquet", "was altered"),
        (".avro", "was altered"),
        (".parquet", "is missing"),
    ] {
        let site = site_with_pending("operator");
        let main = site.main();
        let data = site
            .data_files()
            .into_iter()
            .find(|name| name.contains("/I-2-"))
            .unwrap();
        let is_its = |name: &String| {
            icelock_ledger::write_id_of_file(name.trim_start_matches("sales/orders/"))
                .is_some_and(|id| data.contains(id))
        };
        let staged = site
            .files("state/warehouse")
            .into_iter()
            .find(|name| is_its(name) && name.ends_with(ending) && !name.contains("snap-"));
        let staged = format!("state/warehouse/{}", staged.unwrap());
        let mut content = site.bytes(&staged);
        content[10] ^= 1;
        if damage == "is missing" {
            site.remove(&staged)
        } else {
            site.write(&staged, content)
        }

        let request = site
            .run("approve I-2 --key senior --reason fine --json")
            .exits(1)
            .says(&format!("this staged file {damage}"))
            .json();
        assert_eq!(
            json!([request["state"], request["findings"][0]["check"]]),
            json!(["quarantined", "checksum"])
        );
        assert_eq!(site.refs(), [("main".to_owned(), main.unwrap())]);
        assert!(site.keeps(orders(5..=8).as_bytes()));
        site.run("audit verify").exits(0);
        site.publish(&Parcel::new(2, orders(5..=8)));
    }
}

#[test]
fn one_rejection_removes_the_staged_files_and_keeps_the_original() {
    let site = site_with_pending("operator");
    let main = site.main().unwrap();
    site.edit("icelock.toml", "approvals = 1", "approvals = 2");
    site.run("approve I-2 --key senior --reason fine").exits(0);
    let rejected = site.json("reject I-2 --key senior --reason `on second thought`");
    assert_eq!(
        json!([
            rejected["state"],
            rejected["branch"],
            rejected["decisions"][1]["reason"]
        ]),
        json!(["rejected", null, "on second thought"])
    );
    assert_eq!(site.refs(), [("main".to_owned(), main)]);
    assert!(
        !site
            .files("state/warehouse")
            .iter()
            .any(|name| name.contains("I-2"))
    );
    assert!(site.keeps(orders(5..=8).as_bytes()));
    site.run("approve I-2 --key reviewer --reason fine")
        .exits(1)
        .says("I-2 is rejected");
    site.run("audit verify").exits(0);
}

#[test]
fn a_key_that_reached_main_meanwhile_stops_the_second_delivery() {
    let site = site_with_pending("operator");
    site.publish(&Parcel::new(3, orders(8..=9)));
    let main = site.main().unwrap();
    site.run("approve I-2 --key senior --reason fine")
        .exits(1)
        .says("(8) is a primary key that main already has, from I-3");
    assert_eq!(
        (site.state("I-2"), site.refs()),
        ("quarantined".to_owned(), vec![("main".to_owned(), main)])
    );
}

#[test]
fn processes_that_approve_different_deliveries_at_once_all_succeed() {
    let site = Site::new();
    for sequence in 1..=6 {
        site.put(
            "inbox",
            &Parcel::new(sequence, orders(sequence * 10..=sequence * 10 + 2)),
        );
    }
    site.run("ingest").exits(0);
    let approvals = Vec::from_iter(
        (1..=6).map(|number| site.start(&format!("approve I-{number} --key senior --reason fine"))),
    );
    for approval in approvals {
        approval.finish().exits(0).prints("is published");
    }
    assert_eq!((site.rows_on_main(), site.refs().len()), (18, 1));
    assert_eq!(site.json("audit verify")["snapshots"], 6);
}

#[test]
fn races_publish_a_delivery_once_and_a_key_once() {
    let site = Site::new();
    for sequence in 1..=2 {
        site.put("inbox", &Parcel::new(sequence, orders(1..=3)));
    }
    site.run("ingest").exits(0);
    let racers = [
        "I-1 --key senior",
        "I-1 --key reviewer",
        "I-2 --key senior",
        "I-2 --key reviewer",
    ]
    .map(|who| site.start(&format!("approve {who} --reason fine")));
    let mut statuses = racers.map(|racer| racer.finish().status.unwrap());
    statuses.sort_unstable();
    assert_eq!((statuses, site.rows_on_main()), ([0, 1, 1, 1], 3));
    site.run("audit verify").exits(0);
}

#[test]
fn show_says_what_was_checked_with_what_and_who_can_approve() {
    let site = site_with_pending("both");
    let contract = icelock_base::Digest::of(site.read("contracts/orders.yaml")).short();
    site.run("show I-2 --key reviewer")
        .exits(0)
        .prints("4 rows on the branch staging_I_2")
        .prints(&format!("orders 2.0.0, contracts/orders.yaml ({contract})"))
        .prints("Rule set   6 rules (")
        .prints("passed  contract   primary key (id) against main")
        .prints("passed  quality    volume: 4 rows; must be at most 100")
        .prints("Can still approve: reviewer, senior\n");
    site.edit("icelock.toml", "approvals = 1", "approvals = 3");
    site.run("show I-2")
        .prints("too few people may approve this");
}

#[test]
fn people_see_only_what_their_role_and_clearance_allow() {
    let site = site_with_pending("operator");
    for (person, requests, tables) in [
        ("operator", 2, 1),
        ("reviewer", 2, 2),
        ("auditor", 2, 2),
        ("outsider", 0, 1),
        ("junior", 0, 0),
        ("analyst", 0, 0),
    ] {
        let count = |line: &str| {
            site.json(&format!("{line} --key {person}"))
                .as_array()
                .unwrap()
                .len()
        };
        assert_eq!(
            (count("list"), count("table list")),
            (requests, tables),
            "{person}"
        );
    }
    let hidden = site.run("show I-2 --key junior").exits(1);
    let absent = site.run("show I-9 --key junior").exits(1);
    assert_eq!(hidden.err.replace("I-2", "I-9"), absent.err);
    site.run("table history sales.orders --key junior").exits(1);
    site.run("audit search --key senior")
        .exits(1)
        .says("senior does not have the role auditor");
}

#[test]
fn a_classified_value_is_masked_below_its_level_and_is_never_on_the_ledger() {
    let site = Site::new();
    site.put(
        "inbox",
        &Parcel::new(
            1,
            orders(1..=4)
                .replace("C2", "secret")
                .replace("C3", "secret")
                .replace("1.50", "-1.25"),
        ),
    );
    site.run("ingest").exits(1);
    site.run("show I-1 --key senior")
        .prints("\"secret\" does not match")
        .prints("(secret) repeats");
    for line in ["show I-1", "show I-1 --json", "list --json"] {
        site.run(&format!("{line} --key reviewer"))
            .prints("[masked] does not match")
            .prints("-1.25")
            .hides("secret");
    }
    site.edit("contracts/orders.yaml", "classification: restricted", "");
    site.run("show I-1 --key reviewer").hides("secret");
    assert!(
        !site
            .sql("ledger", "SELECT body FROM entries")
            .concat()
            .contains("secret")
    );
}
