//! Tests what a purge leaves behind, and what it reports about that. `tests/interop/test_purge.py`
//! searches for what a purge should have removed.

use serde_json::json;

use crate::support::{Parcel, Site, orders};

fn with_file(mut parcel: Parcel, name: &str, content: impl Into<Vec<u8>>) -> Parcel {
    parcel.files.push((name.to_owned(), content.into()));
    parcel
}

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

#[test]
fn files_that_a_published_delivery_or_the_configuration_needs_stay() {
    let site = Site::new();
    let clean = orders(1..=6);
    let spill = "not,the,header\nzz-spill,1,2\n";
    let contract = site.read("contracts/orders.yaml");
    let both = with_file(Parcel::new(1, clean.clone()), "spill.csv", spill);
    site.put("inbox", &with_file(both, "contract.yaml", contract.clone()));
    site.run("ingest").exits(1);
    site.publish(&Parcel::new(2, clean.clone()));
    site.run("purge I-1 --key auditor --reason spill")
        .exits(0)
        .prints("keep orders-1.csv in the vault, for I-2")
        .prints("keep contract.yaml in the vault, for the configuration")
        .says("it leaves 2 files that others need");
    site.run("show C-1")
        .exits(0)
        .prints("if the spill is in one, this purge does not remove it");
    site.carry_out("C-1");
    assert_eq!(
        [&*clean, &*contract, spill].map(|content| site.keeps(content.as_bytes())),
        [true, true, false]
    );
    site.run("audit verify").exits(0);

    site.run("purge I-2 --key auditor --reason spill")
        .exits(0)
        .hides("in the vault, for");
    site.carry_out("C-2");
    assert!(!site.keeps(clean.as_bytes()));
    site.run("audit verify").exits(0);
}

#[test]
fn the_reviewers_are_told_if_the_spill_itself_must_stay() {
    let site = site_in("replace");
    site.stage(&Parcel::new(2, orders(1..=12)));
    site.run("purge I-2 --key auditor --reason spill")
        .exits(0)
        .says("every file of I-2 stays in the vault, and so does the spill");
}

#[test]
fn on_a_replace_feed_the_earlier_extracts_are_named_and_purged_together() {
    let site = site_in("replace");
    let spilled = |last: u32| orders(1..=last).replace("13.50,C13", "13.50,C7734");
    for sequence in 2..=4 {
        site.publish(&Parcel::new(sequence, spilled(11 + sequence)));
    }
    let asked = site
        .run("purge I-4 --key auditor --reason spill --json")
        .exits(0)
        .json();
    assert_eq!(asked["change"]["also_in"], json!(["I-1", "I-2", "I-3"]));
    site.run("show C-1")
        .exits(0)
        .prints("leave the rows that came with I-1, I-2, I-3 first")
        .prints("icelock purge I-4 ID...");
    site.run("withdraw C-1 --key auditor").exits(0);

    site.run("purge I-2 E-1 --key auditor --reason spill")
        .exits(1);
    site.run("purge I-2 I-3 I-4 I-3 --key auditor --reason spill")
        .exits(0)
        .prints("delete their 3 rows from main");
    site.carry_out("C-2");
    assert_eq!((site.rows_on_main(), site.stores("C7734")), (12, false));
    assert_eq!(
        ["I-1", "I-2", "I-3", "I-4"].map(|id| site.state(id)),
        ["published", "purged", "purged", "purged"]
    );
    site.run("audit verify").exits(0);
}

#[test]
fn rows_that_a_purged_correction_overwrote_are_said_to_be_lost() {
    let site = site_in("replace");
    site.publish(&Parcel::new(2, orders(21..=25)));
    site.run("purge I-2 --key auditor --reason spill")
        .exits(0)
        .prints("lose the 12 rows of I-1 that I-2 overwrote or removed")
        .prints("leave sales.orders empty");
}

#[test]
fn a_purge_whose_effect_has_changed_goes_back_to_its_reviewers() {
    let site = site_in("replace");
    site.run("purge I-1 --key auditor --reason spill")
        .exits(0)
        .prints("delete its 12 rows");
    site.publish(&Parcel::new(2, orders(11..=14)));
    site.run("approve C-1 --key reviewer --reason fine")
        .exits(0);
    site.run("approve C-1 --key senior --reason fine")
        .exits(0)
        .prints("is pending")
        .prints("delete its 2 rows");
    assert_eq!(
        json!([site.state("I-1"), site.rows_on_main()]),
        json!(["published", 4])
    );
    site.approve_after_looking("C-1", "reviewer").exits(0);
    site.approve_after_looking("C-1", "senior")
        .exits(0)
        .prints("is published");
    assert_eq!(site.rows_on_main(), 2);
}

#[test]
fn a_resend_makes_no_other_delivery_suspect() {
    let site = site_in("upsert");
    let parcel = Parcel::new(2, orders(13..=15));
    site.publish(&parcel);
    site.put("inbox", &parcel);
    site.run("ingest").prints("duplicate");
    let asked = site
        .run("purge I-2 --key auditor --reason spill")
        .exits(0)
        .prints("I-2, I-3");
    asked.hides("I-1");
}

#[test]
fn a_release_that_read_none_of_the_purged_rows_stays_exactly_remembered() {
    let site = site_in("replace");
    site.publish(&Parcel::new(2, orders(21..=32)));
    site.ask("orders");
    site.release("E-1");
    site.run("purge I-1 --key auditor --reason spill").exits(0);
    site.carry_out("C-1");
    site.ask("orders");
    site.run("show E-2").exits(0).hides("lost rows");
}

#[test]
fn a_refused_attempt_under_the_same_number_is_listed() {
    let site = Site::new();
    site.put("inbox", &Parcel::new(1, orders(1..=6) + "not,an,order\n"));
    site.run("ingest").exits(1);
    site.publish(&Parcel::new(1, orders(1..=6)));

    site.run("purge I-2 --key auditor --reason spill")
        .exits(0)
        .says("I-1 came under the same sequence number");

    assert_eq!(site.json("show C-1")["change"]["also_in"], json!(["I-1"]));
}
