//! Tests deliveries that replace rows, and the ways of taking a delivery back.

use serde_json::{Value, json};

use crate::support::{Parcel, Site, orders};

fn site_in(mode: &str) -> Site {
    let site = Site::new();
    site.edit(
        "icelock.toml",
        "approvals = 1",
        &format!("approvals = 1\nmode = \"{mode}\""),
    );
    site.publish(&Parcel::new(1, orders(1..=12)));
    site
}

fn effect(site: &Site, id: &str) -> Value {
    let effect = &site.json(&format!("show {id}"))["effect"];
    json!([
        effect["added"],
        effect["changed"],
        effect["removed"],
        effect["unchanged"]
    ])
}

/// Lists each delivery that has rows on main, with the number of those rows.
fn origins(site: &Site) -> String {
    let trace = site.json("trace sales.orders --where id>=0 --key auditor");
    let each = trace["deliveries"].as_array().unwrap().iter();
    Vec::from_iter(each.map(|from| {
        format!(
            "{} {}",
            from["id"].as_str().unwrap(),
            from["rows"].as_array().unwrap().len()
        )
    }))
    .join(", ")
}

#[test]
fn the_reviewer_sees_what_a_full_extract_adds_changes_and_removes() {
    let site = site_in("replace");
    let id = site.stage(&Parcel::new(2, orders(4..=14).replace("5.50", "5.75")));
    assert_eq!(effect(&site, &id), json!([2, 1, 3, 8]));
    let shown = site
        .run("show I-2 --key reviewer")
        .exits(0)
        .prints("it removes 3 of the 12 rows in the table (25.0%)")
        .hides_outside_base64("C5");
    let line = |start: &str| {
        shown
            .out
            .lines()
            .find(|line| line.trim_start().starts_with(start))
            .unwrap()
            .to_owned()
    };
    assert!(
        line("was ").contains("5.50")
            && line("now ").contains("5.75")
            && line("removed ").contains("[masked]")
    );
    site.serve()
        .browser("senior")
        .get("/requests/I-2")
        .is(200)
        .shows("Some of the rows that differ")
        .shows("C5");
    site.run("approve I-2 --key senior --reason fine")
        .exits(0)
        .prints("2 rows added, 1 changed, 3 removed, 8 unchanged on main");
    assert_eq!(origins(&site), "I-1 8, I-2 3");
    site.run("audit verify").exits(0);
}

#[test]
fn approvals_lapse_only_if_main_has_changed_what_a_correction_does() {
    let site = site_in("upsert");
    let raised = |sequence, id: u32, to: &str| {
        site.stage(&Parcel::new(sequence, orders(id..=id).replace(".50", to)))
    };
    let older = raised(2, 1, ".60");
    let apart = raised(3, 2, ".70");
    let newer = raised(4, 1, ".80");
    site.run(&format!("approve {newer} --key senior --reason fine"))
        .exits(0)
        .prints("is published");
    site.run("table maintain sales.orders --keep 0s").exits(0);
    site.run(&format!("approve {apart} --key senior --reason fine"))
        .exits(0)
        .prints("is published");

    let seen = site.json(&format!("show {older}"))["digest"]
        .as_str()
        .unwrap()
        .to_owned();
    let again = format!("approve {older} --key senior --reason fine --digest {seen}");
    site.run(&again)
        .exits(0)
        .prints("is pending")
        .says("sequence 2 is older than what it overwrites: I-4 (sequence 4)");
    site.run(&again)
        .exits(1)
        .says("what you looked at is not what you would sign");
    site.run(&format!("show {older}")).exits(0).prints("1.80");
    assert_eq!(origins(&site), "I-1 10, I-3 1, I-4 1");
    site.approve_after_looking(&older, "senior")
        .exits(0)
        .prints("is published");
    assert_eq!(origins(&site), "I-1 10, I-2 1, I-3 1");
    site.run("audit verify").exits(0);
}

#[test]
fn an_older_delivery_is_warned_about_even_where_the_newer_only_repeated_a_row() {
    let site = site_in("upsert");
    site.publish(&Parcel::new(3, orders(1..=2)));
    site.put(
        "inbox",
        &Parcel::new(2, orders(1..=1).replace(".50", ".60")),
    );
    site.run("ingest")
        .exits(0)
        .says("sequence 2 is older than what it overwrites: I-2 (sequence 3)");
}

#[test]
fn a_month_is_replaced_and_its_keys_are_held_against_the_other_months() {
    let site = site_in("replace_partitions");
    let january = site.stage(&Parcel::new(
        2,
        orders(3..=3) + orders(15..=15).lines().last().unwrap(),
    ));
    assert_eq!(effect(&site, &january), json!([1, 0, 3, 1]));
    site.put(
        "inbox",
        &Parcel::new(3, orders(1..=1).replace("2024-02", "2024-01")),
    );
    site.must_quarantine("contract", "is a primary key that main already has");
}

#[test]
fn a_correction_of_one_row_cannot_be_read_from_two_releases() {
    let site = site_in("replace");
    assert_eq!(
        site.figures("revenue --by region"),
        "north,39.00; south,45.00"
    );
    site.release("E-1");
    site.publish(&Parcel::new(2, orders(1..=12).replace("5.50", "6.50")));
    site.run("table maintain sales.orders --keep 0s").exits(0);
    assert_eq!(site.figures("revenue --by region"), "south,45.00");
}

#[test]
fn a_mode_that_lacks_its_key_or_its_partitions_is_a_mistake_in_the_configuration() {
    let site = Site::new();
    site.edit(
        "icelock.toml",
        "signers = [\"outsider\"]",
        "signers = [\"outsider\"]\nmode = \"replace_partitions\"",
    );
    site.run("ingest")
        .exits(2)
        .says("this feed has no partitions to replace");
    site.edit("icelock.toml", "replace_partitions", "upsert");
    site.edit("contracts/orders.yaml", ", primaryKey: true", "");
    site.run("ingest").exits(2).says("has no primary key");
}

#[test]
fn a_retraction_finds_its_rows_after_compaction_and_says_where_else_they_are() {
    let site = site_in("append");
    site.publish(&Parcel::new(2, orders(13..=24)));
    site.run("table hold sales.orders --name court --for 7y --key auditor --reason case")
        .exits(0);
    site.ask("orders");
    site.release("E-1");
    for (key, message) in [
        ("analyst", "there is no request I-2"),
        ("junior", "there is no request I-2"),
    ] {
        site.run(&format!("retract I-2 --key {key} --reason bad"))
            .exits(1)
            .says(message);
    }
    let asked = site.json("retract I-2 --key both --reason bad");
    assert_eq!(
        json!([asked["id"], asked["kind"], asked["rows"]]),
        json!(["C-1", "change", 12])
    );
    assert_eq!(
        json!([asked["change"]["releases"], asked["change"]["holds"]]),
        json!([["E-1"], ["court", "release_E_1"]])
    );
    site.run("retract I-2 --key auditor --reason again")
        .exits(1)
        .says("C-1 already asks for this");
    site.run("approve C-1 --key both --reason mine")
        .exits(1)
        .says("no one approves their own request");
    site.serve()
        .browser("senior")
        .get("/requests/C-1")
        .is(200)
        .shows("Holds that still contain them");

    assert_eq!(
        site.json("table maintain sales.orders --keep 0s")["compacted_files"],
        6
    );
    site.run("approve C-1 --key senior --reason fine")
        .exits(0)
        .prints("Releases that drew on them: E-1");
    assert_eq!(
        (origins(&site), site.state("I-2")),
        ("I-1 12".to_owned(), "retracted".to_owned())
    );
    assert_eq!(site.figures("orders --as-of court"), "24");
    site.run("table rollback sales.orders --to court --key auditor --reason oops")
        .exits(1)
        .says("it holds rows of I-2, which is retracted");
    site.publish(&Parcel::new(2, orders(13..=20)));
    site.run("audit evidence C-1 --out evidence --key auditor")
        .exits(0);
    site.run("verify evidence --signer keys/site.pub").exits(0);
    site.run("audit verify").exits(0);
}

#[test]
fn what_a_retraction_does_not_bring_back_a_rollback_does() {
    let site = site_in("upsert");
    let first = site.main().unwrap();
    site.publish(&Parcel::new(2, orders(12..=13).replace("12.50", "12.75")));
    site.run("retract I-2 --key operator --reason bad")
        .exits(0)
        .says("1 row of I-1 will not come back");
    site.run("withdraw C-1 --key operator").exits(0);
    site.run(&format!(
        "table rollback sales.orders --to {first} --key operator --reason bad"
    ))
    .exits(1)
    .says("may not ask");
    site.run(&format!(
        "table rollback sales.orders --to {first} --key auditor --reason bad"
    ))
    .exits(0)
    .says("it retracts I-2");
    site.publish(&Parcel::new(3, orders(14..=14)));
    site.run("table maintain sales.orders --keep 0s").exits(0);
    site.run("approve C-2 --key senior --reason fine")
        .exits(0)
        .prints("is pending")
        .says("it retracts I-2, I-3");
    site.approve_after_looking("C-2", "senior")
        .exits(0)
        .prints("is published");
    assert_eq!(
        (site.main(), origins(&site), site.state("I-3")),
        (Some(first), "I-1 12".to_owned(), "retracted".to_owned())
    );
    assert_eq!(site.figures("orders"), "12");
    site.publish(&Parcel::new(2, orders(13..=13)));
    site.run("audit verify").exits(0);
}

#[test]
fn a_purge_hides_values_at_once_and_shows_them_again_if_it_is_rejected() {
    let site = Site::new();
    let spill = Parcel::new(1, orders(71..=71));
    site.stage(&spill);
    site.run("purge I-1 --key operator --reason spill")
        .exits(0)
        .prints("it needs 2 approvals");
    site.run("show I-1")
        .exits(0)
        .hides("71.50")
        .prints("a purge of its rows awaits review");
    site.run("approve I-1 --key senior --reason fine")
        .exits(1)
        .says("C-1 asks to purge I-1");
    site.run("reject C-1 --key senior --reason harmless")
        .exits(0);
    site.run("show I-1").exits(0).prints("71.50");

    site.run("purge I-1 --key operator --reason `spill after all`")
        .exits(0);
    site.carry_out("C-2");
    site.put("inbox", &spill);
    site.run("ingest").exits(0).prints("is a duplicate");
    assert!(!site.keeps(&spill.files[0].1) && site.data_files().is_empty());
    site.run("audit verify").exits(0);
    site.stage(&Parcel::new(1, orders(1..=1)));
    site.sql(
        "ledger",
        "UPDATE annexes SET salt = '', body = (SELECT body FROM annexes WHERE salt = '' LIMIT 1) \
         WHERE request = 'I-3'",
    );
    site.run("audit verify")
        .exits(1)
        .says("no longer has its digest");
}

#[test]
fn a_retraction_that_would_now_remove_other_rows_is_decided_again_and_a_rollback_is_not_undone() {
    let site = site_in("replace");
    let first = site.main().unwrap();
    site.publish(&Parcel::new(2, orders(1..=4)));
    let second = site.main().unwrap();
    site.run("retract I-1 --key operator --reason bad")
        .exits(0)
        .prints("remove the 4 rows");
    site.run(&format!(
        "table rollback sales.orders --to {first} --key auditor --reason short"
    ))
    .exits(0);
    site.run("approve C-2 --key senior --reason fine").exits(0);
    site.run("approve C-1 --key senior --reason fine")
        .exits(0)
        .prints("is pending")
        .prints("remove the 12 rows");
    site.run(&format!(
        "table rollback sales.orders --to {second} --key auditor --reason again"
    ))
    .exits(1)
    .says("it has the effect of I-2, which C-2 rolled back");
}

#[test]
fn a_correction_that_was_only_staged_again_has_no_effect_on_the_snapshots_of_that_time() {
    let site = site_in("upsert");
    let raised =
        |sequence, id: u32, to: &str| Parcel::new(sequence, orders(id..=id).replace(".50", to));
    let waiting = site.stage(&raised(2, 1, ".60"));
    site.publish(&raised(3, 1, ".70"));
    site.run(&format!("approve {waiting} --key senior --reason fine"))
        .exits(0)
        .prints("is pending");
    site.publish(&raised(4, 2, ".80"));
    let before = site.main().unwrap();
    site.approve_after_looking(&waiting, "senior")
        .exits(0)
        .prints("is published");

    let roll_back = format!("table rollback sales.orders --to {before} --key auditor --reason bad");
    site.run(&roll_back).exits(0).says("it retracts I-2");
    site.run("approve C-1 --key senior --reason fine")
        .exits(0)
        .prints("is published");
    site.publish(&raised(5, 3, ".90"));
    site.run(&roll_back).exits(0).says("it retracts I-5");
    site.run("approve C-2 --key senior --reason fine")
        .exits(0)
        .prints("is published");
    assert_eq!(origins(&site), "I-1 10, I-3 1, I-4 1");
}

#[test]
fn a_purge_reaches_other_requests_and_is_not_held_up_by_them_or_by_a_missing_feed() {
    let site = Site::new();
    let rule = "- {id: top, type: sql, query: \"SELECT max(id) FROM {table}\", mustBe: 1, \
         severity: warning}";

    site.edit(
        "contracts/orders.yaml",
        "- {id: volume,",
        &format!("{rule}\n      - {{id: volume,"),
    );
    site.publish(&Parcel::new(
        1,
        orders(1..=4)
            .replace("\n4,", "\n987654321,")
            .replace("Z,\n", "Z,spilt\n"),
    ));
    site.publish(&Parcel::new(2, orders(5..=8)));
    let bystander = site.stage(&Parcel::new(3, orders(9..=9)));
    assert_eq!(site.figures("orders --by note"), "spilt,4; ,4");
    site.edit(
        "contracts/orders.yaml",
        "name: card",
        "id: card\n        name: plastic",
    );
    site.run("ingest").exits(0);
    site.run("approve C-1 --key senior --reason fine").exits(0);

    site.run("show I-2").prints("987654321");
    site.run("purge I-1 --key operator --reason spill").exits(0);
    site.run("show I-2").exits(0).hides("987654321");
    site.run("show E-1").exits(0).hides("spilt");
    site.run("approve E-1 --key senior --reason fine")
        .exits(1)
        .says("may have to be purged");
    site.edit("icelock.toml", "[feeds.orders]", "[feeds.renamed]");
    site.carry_out("C-2");
    assert_eq!(site.state(&bystander), "quarantined");
    site.run("show I-2")
        .exits(0)
        .prints("[erased] is the result of the rule top");
    assert!(!site.stores("987654321") && !site.stores("spilt"));
    site.run("audit verify").exits(0);
}
