//! Tests holds, maintenance, and operations on whole tables.

use serde_json::{Value, json};

use crate::support::{Parcel, Site, orders, wait_until};

const HOLD: &str = "table hold sales.orders --reason case --key auditor --name";

pub fn site_with(deliveries: u32) -> Site {
    let site = Site::new();
    for sequence in 1..=deliveries {
        site.publish(&Parcel::new(
            sequence,
            orders(sequence * 12..=sequence * 12 + 11),
        ));
    }
    site
}

fn health(site: &Site) -> Value {
    let table = &site.json("table list")[0];
    json!([
        table["rows"],
        table["files"],
        table["small_files"],
        table["snapshots"]
    ])
}

#[test]
fn maintenance_keeps_the_rows_the_holds_and_the_pending_branches() {
    let site = site_with(2);
    site.run(&format!("{HOLD} court --for 7y")).exits(0);
    site.publish(&Parcel::new(3, orders(36..=47)));
    let pending = site.stage(&Parcel::new(4, orders(48..=59)));
    site.write(
        "state/warehouse/sales/orders/data/left-by-a-crash/00000.parquet",
        "half a file",
    );
    let before = site.files("state/warehouse");
    let fresh = site.json("metrics show orders")["freshness"]["as_of"].clone();
    site.run("table maintain sales.orders --keep 0s --dry-run")
        .exits(0)
        .prints("9 small files compacted into 3");
    assert_eq!(
        (site.files("state/warehouse"), health(&site)),
        (before, json!([36, 9, 9, 3]))
    );

    site.run("table maintain sales.orders")
        .exits(0)
        .prints("9 small files compacted into 3");
    assert_eq!(health(&site), json!([36, 3, 0, 4]));
    site.run("table maintain --keep 0s")
        .exits(0)
        .prints("2 snapshots expired");
    site.run("table maintain sales.orders --keep 0s")
        .exits(0)
        .prints("nothing to do");
    assert_eq!(
        (health(&site), site.data_files().len()),
        (json!([36, 3, 0, 2]), 15)
    );
    assert_eq!(
        site.json("metrics show orders")["freshness"]["as_of"],
        fresh
    );
    assert_eq!(site.figures("orders --as-of court"), "24");
    site.run(&format!("approve {pending} --key senior --reason fine"))
        .exits(0)
        .prints("is published");
    site.run("trace sales.orders --where id=25 --key auditor")
        .exits(0)
        .prints("From I-2")
        .prints("orders-2.csv");
    site.run("audit verify").exits(0);
}

#[test]
fn maintenance_passes_off_nothing_that_was_changed_around_the_ledger() {
    let site = site_with(2);
    site.run(&format!("{HOLD} court --for 7y")).exits(0);
    let files = site.data_files();
    let pointer = site.pointer().unwrap();
    let own = site.bytes(&files[0]);
    let metadata = site.read(&pointer);
    let mut altered = own.clone();
    let creator = altered
        .windows(10)
        .rposition(|window| window == b"parquet-rs")
        .unwrap();
    altered[creator] = b'P';
    site.write(&files[0], altered);
    site.run("table maintain sales.orders")
        .exits(1)
        .says("was altered");
    site.write(&files[0], own);

    if site.is_rest() {
        return;
    }
    let mut backdated: Value = serde_json::from_str(&metadata).unwrap();
    for entry in backdated["snapshot-log"].as_array_mut().unwrap() {
        entry["timestamp-ms"] = json!(1_000_000_000_000_i64);
    }
    site.write(&pointer, backdated.to_string());
    site.run("table maintain sales.orders")
        .exits(1)
        .says("snapshot log of sales.orders were changed without review");

    site.write(&pointer, metadata.replace("\"court\"", "\"other\""));
    site.run("table maintain sales.orders --keep 0s")
        .exits(1)
        .says("the hold court of sales.orders was changed or removed");
    site.run("audit verify")
        .exits(1)
        .says("the hold court was changed or removed")
        .says("another tool made the tag other");
}

#[test]
fn a_hold_only_grows_until_it_ends_or_its_lifting_is_approved() {
    let site = site_with(1);
    site.run(&format!("{HOLD} court --for 1y")).exits(0);
    site.run(&format!("{HOLD} brief --for 1ms")).exits(0);
    site.publish(&Parcel::new(2, orders(1..=3)));
    site.run(&format!("{HOLD} court --for 1d"))
        .exits(1)
        .says("can only be made longer");
    site.run(&format!("{HOLD} main --for 1d"))
        .exits(2)
        .says("cannot be the name of a hold");
    site.run(&format!("{HOLD} later --for soon"))
        .exits(2)
        .says("is not a length of time");
    site.run(&format!("{HOLD} later --for 1d").replace("auditor", "senior"))
        .exits(1)
        .says("the role auditor");
    assert_eq!(
        site.serve().json(
            "auditor",
            "table hold sales.orders --name court --for 2y --reason appeal"
        )["snapshot"],
        site.json("show I-1")["snapshot"]
    );
    assert_eq!(
        site.json("table maintain sales.orders --keep 0s")["ended_holds"],
        json!(["brief"])
    );

    site.run("table lift sales.orders --name court --key auditor --reason settled")
        .exits(0);
    assert_eq!(
        site.json("table maintain sales.orders --keep 0s")["expired_snapshots"],
        0
    );
    site.run("approve C-1 --key senior --reason settled")
        .exits(0);
    assert_eq!(
        site.json("table maintain sales.orders --keep 0s")["expired_snapshots"],
        1
    );
    site.run("audit verify").exits(0);
}

#[test]
fn originals_leave_the_vault_when_their_time_is_up_unless_something_still_needs_them() {
    let site = site_with(1);
    site.run(&format!("{HOLD} court --for 1y")).exits(0);
    site.publish(&Parcel::new(2, orders(1..=3)));
    site.run(&format!(
        "reject {} --key senior --reason no",
        site.stage(&Parcel::new(3, orders(4..=6)))
    ))
    .exits(0);
    site.stage(&Parcel::new(4, orders(4..=6)));
    site.edit(
        "icelock.toml",
        "[people]",
        "[maintenance]\nvault = \"0s\"\n[people]",
    );
    site.run("table maintain sales.orders")
        .exits(0)
        .prints("1 original deleted from the vault");
    assert_eq!(
        [12..=23, 1..=3, 4..=6].map(|ids| site.keeps(orders(ids).as_bytes())),
        [true, false, true]
    );
    site.run("rescan")
        .exits(0)
        .says("no longer has the files of 1 delivery");
    site.run("trace sales.orders --where id=2 --key auditor")
        .exits(0)
        .prints("orders-2.csv");
    site.run("audit verify").exits(0);
}

#[test]
fn deliveries_backups_and_scheduled_maintenance_go_on_side_by_side() {
    let site = site_with(1);
    site.edit(
        "icelock.toml",
        "[people]",
        "[maintenance]\nevery = \"1ms\"\nkeep = \"0s\"\n[people]",
    );
    let served = site.serve();
    for sequence in 2..=8 {
        site.put(
            "inbox",
            &Parcel::new(sequence, orders(sequence * 12..=sequence * 12 + 11)),
        );
        let backup = site.start("backup copy");
        wait_until("the delivery", || {
            served
                .run("senior", &format!("approve I-{sequence} --reason fine"))
                .out
                .contains("is published")
        });
        backup.finish().exits(0);
        site.run(&format!("restore copy restored-{sequence} --key auditor"))
            .exits(0)
            .prints("Verified");
    }
    wait_until("compaction", || health(&site) == json!([96, 3, 0, 1]));
    site.run("audit verify").exits(0);
}

#[test]
fn a_whole_table_leaves_only_to_a_destination_that_is_made_for_it() {
    let site = site_with(1);
    let ask = |key: &str| {
        site.run(&format!(
            "table export sales.orders --to partner --purpose p --key {key}"
        ))
    };
    ask("auditor").exits(1).says("takes only aggregates");
    site.edit(
        "icelock.toml",
        "label = \"INTERNAL\"\napprovals = 2",
        "label = \"CONFIDENTIAL\"\napprovals = 1\nraw_tables = true",
    );
    ask("auditor").exits(1).says("is labelled RESTRICTED");
    site.edit(
        "icelock.toml",
        "label = \"CONFIDENTIAL\"\napprovals = 1\nraw",
        "label = \"RESTRICTED\"\napprovals = 1\nraw",
    );
    ask("senior")
        .exits(1)
        .says("neither an analyst nor an auditor");
    ask("analyst").exits(1).says("there is no table");
    ask("auditor")
        .exits(0)
        .prints("it needs 2 approvals from both, senior")
        .says("with no disclosure control");
    site.run("approve E-1 --key senior --reason fine")
        .exits(0)
        .prints("is pending");
    site.run("approve E-1 --key both --reason fine")
        .exits(0)
        .prints("is released");
    site.run("verify outbox/partner --signer keys/site.pub")
        .exits(0);
    site.run("audit verify").exits(0);
}

#[test]
fn within_keep_main_can_return_to_every_published_state() {
    let site = Site::new();
    site.edit(
        "icelock.toml",
        "approvals = 1",
        "approvals = 1\nmode = \"replace\"",
    );
    site.edit(
        "icelock.toml",
        "[people]",
        "[maintenance]\nmax_snapshots = 1\n[people]",
    );
    for sequence in 1..=4 {
        site.publish(&Parcel::new(
            sequence,
            orders(sequence * 12..=sequence * 12 + sequence),
        ));
        site.run("table maintain").exits(0);
    }
    let first = &site.json("show I-1")["snapshot"];
    site.run(&format!(
        "table rollback sales.orders --to {first} --key auditor --reason wrong"
    ))
    .exits(0);
    site.run("approve C-1 --key senior --reason fine").exits(0);
    assert_eq!(site.rows_on_main(), 2);
}
