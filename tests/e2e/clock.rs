//! Tests what happens when the clock jumps.

use serde_json::json;

use crate::support::{Parcel, Site, icelock, orders, wait_until};
use crate::upkeep::site_with;

const YEAR: i64 = 366 * 24 * 3600;

fn held_site() -> Site {
    let site = site_with(1);
    site.run("table hold sales.orders --name court --for 90d --key auditor --reason case")
        .exits(0);
    site.publish(&Parcel::new(2, orders(1..=3)));
    site.edit(
        "icelock.toml",
        "[people]",
        "[maintenance]\nevery = \"1h\"\nvault = \"30d\"\n[people]",
    );
    site
}

#[test]
fn a_clock_that_is_a_year_ahead_for_a_while_ends_nothing_and_stops_nothing() {
    let site = held_site();
    site.ask("orders");
    site.write("offset", YEAR.to_string());
    let serve = crate::support::Running::start(
        icelock(site.root(), "serve --listen 127.0.0.1:0")
            .env("ICELOCK_TEST_CLOCK", site.path("offset")),
    );
    serve.wait_for("366 days ahead");
    if !site.is_rest() {
        wait_until("compaction", || site.json("table list")[0]["files"] == 3);
    }
    serve.stop(rustix::process::Signal::TERM).exits(0);
    site.run_ahead(YEAR, "clock")
        .exits(1)
        .says("icelock clock --confirm");

    site.run("clock").exits(0);
    site.publish(&Parcel::new(3, orders(4..=6)));
    assert_eq!(
        json!([site.figures("orders --as-of court"), site.state("E-1")]),
        json!(["12", "pending"])
    );
    assert!(site.keeps(orders(12..=23).as_bytes()));
    site.run("backup copy").exits(0);
    site.run("restore copy new --key auditor").exits(0);
}

#[test]
fn a_hold_that_a_purge_moved_under_a_wrong_clock_keeps_its_end() {
    let site = held_site();
    if site.is_rest() {
        // With a REST catalog, no commit is made while the clock is far ahead.
        return;
    }
    site.run_ahead(YEAR, "purge I-1 --key auditor --reason spill")
        .exits(0);
    for reviewer in ["reviewer", "senior"] {
        site.run_ahead(YEAR, &format!("approve C-1 --key {reviewer} --reason fine"))
            .exits(0);
    }
    site.publish(&Parcel::new(3, orders(4..=6)));
    site.run("audit verify").exits(0);
    for (days, ended) in [(89, json!([])), (91, json!(["court"]))] {
        let ahead = days * 24 * 3600;
        site.run_ahead(ahead, "clock --confirm --reason checked")
            .exits(0);
        assert_eq!(
            site.run_ahead(ahead, "table maintain sales.orders --json")
                .exits(0)
                .json()["ended_holds"],
            ended
        );
    }
}

#[test]
fn once_a_person_has_confirmed_the_clock_what_has_run_out_expires() {
    let site = held_site();
    if site.is_rest() {
        // A REST catalog has a clock of its own.
        return;
    }
    assert_eq!(
        site.run_ahead(YEAR, "table maintain sales.orders --json")
            .exits(0)
            .json()["ended_holds"],
        json!([])
    );
    site.run_ahead(YEAR, "clock --confirm --reason `we were off for a year`")
        .exits(0);
    assert_eq!(
        site.run_ahead(YEAR, "table maintain sales.orders --json")
            .exits(0)
            .json()["ended_holds"],
        json!(["court"])
    );
    site.run("audit search --event clock_confirmed")
        .exits(0)
        .prints("we were off for a year");
}

#[test]
fn a_table_that_a_wrong_clock_has_dated_can_be_partitioned_anew() {
    let site = Site::with_sql_catalog();
    site.publish(&Parcel::new(1, orders(1..=3)));
    site.run_ahead(
        YEAR,
        "table hold sales.orders --name court --for 90d --key auditor --reason case",
    )
    .exits(0);
    site.edit("icelock.toml", "month(placed_at)", "day(placed_at)");
    site.run("ingest").exits(0);
    site.run("approve C-1 --key senior --reason fine")
        .exits(0)
        .prints("is published");
    site.run("audit verify").exits(0);
}

#[test]
fn less_than_a_minute_of_skew_holds_nothing_up() {
    let site = Site::with_sql_catalog();
    for (sequence, seconds) in [(1, 25), (2, -25), (3, 0)] {
        site.put(
            "inbox",
            &Parcel::new(sequence, orders(sequence * 12..=sequence * 12 + 3)),
        );
        site.run_ahead(seconds, "ingest")
            .exits(0)
            .prints("is pending");
        site.run_ahead(
            seconds,
            &format!("approve I-{sequence} --key senior --reason fine"),
        )
        .exits(0);
    }
    site.run("audit verify").exits(0);
}
