//! Tests repairing tables that have lost files. `tests/interop/test_repair.py` covers tables that
//! another engine changed.

use serde_json::{Value, json};

use crate::support::{Parcel, Site, orders};
use crate::upkeep::site_with;

const REPAIR: &str = "table repair sales.orders --key auditor --reason damaged";

/// Returns each row of main, with its origin.
fn rows(site: &Site) -> Vec<String> {
    let trace = site.json("trace sales.orders --where id>=0 --key auditor");
    let of_delivery = |from: &Value| {
        Vec::from_iter(
            from["rows"]
                .as_array()
                .unwrap()
                .iter()
                .map(|row| format!("{} {row}", from["id"])),
        )
    };
    let mut rows = Vec::from_iter(
        trace["deliveries"]
            .as_array()
            .unwrap()
            .iter()
            .flat_map(of_delivery),
    );
    rows.sort();
    rows
}

fn file_of(site: &Site, id: &str) -> String {
    site.data_files()
        .into_iter()
        .find(|name| name.contains(&format!("/{id}-")))
        .unwrap()
}

fn original(content: &str) -> String {
    format!(
        "state/vault/{}",
        icelock_site::Vault::name(&icelock_base::Digest::of(content))
    )
}

#[test]
fn a_sound_table_is_not_repaired_and_a_sender_cannot_ask() {
    let site = site_with(1);
    site.run(REPAIR).exits(1).says("there is nothing to repair");
    site.run(&REPAIR.replace("orders", "returns"))
        .exits(1)
        .says("nothing has been delivered");
    site.remove(&site.data_files()[0]);
    site.run(&REPAIR.replace("auditor", "operator"))
        .exits(1)
        .says("may not ask");
    site.run(&REPAIR.replace("auditor", "junior"))
        .exits(1)
        .says("there is no table");
}

#[test]
fn lost_files_come_back_from_a_backup_as_they_were() {
    let site = site_with(2);
    site.run("backup copy").exits(0);
    let file = file_of(&site, "I-1");
    let source = original(&orders(12..=23));
    let before = (site.bytes(&file), site.main());
    site.flip_a_bit(&file);
    site.remove(&source);
    site.repair()
        .prints("which was altered")
        .prints("restore the vault's copy of orders-1.csv")
        .hides("for good");
    assert_eq!((site.bytes(&file), site.main()), before);
    assert!(site.keeps(orders(12..=23).as_bytes()));
}

#[test]
fn without_a_backup_rows_are_made_again_through_corrections_retractions_and_compaction() {
    let site = Site::new();
    site.edit(
        "icelock.toml",
        "approvals = 1",
        "approvals = 1\nmode = \"upsert\"",
    );
    site.publish(&Parcel::new(1, orders(1..=12)));
    site.publish(&Parcel::new(2, orders(4..=14).replace("5.50", "5.75")));
    site.run("table hold sales.orders --name court --for 1y --key auditor --reason case")
        .exits(0);
    site.publish(&Parcel::new(3, orders(20..=22)));
    site.run("retract I-3 --key auditor --reason wrong")
        .exits(0);
    site.run("approve C-1 --key senior --reason fine").exits(0);
    site.run("table maintain --keep 0s").exits(0);
    let figures = site.figures("revenue --by region");
    site.release("E-1");
    let before = (rows(&site), site.refs());
    for name in &site.data_files() {
        site.remove(name);
    }

    site.repair()
        .prints("again from the vault")
        .hides("for good");
    assert_eq!((rows(&site), site.refs()), before);
    assert_eq!(
        [
            site.figures("revenue --by region"),
            site.figures("orders --as-of court")
        ],
        [figures, "14".to_owned()]
    );
    site.publish(&Parcel::new(4, orders(30..=31)));
    site.run("table maintain --keep 0s").exits(0);
    site.run("audit verify").exits(0);
}

#[test]
fn a_delivery_that_waited_through_a_change_of_columns_is_made_again_under_its_own() {
    let site = Site::new();
    site.edit(
        "icelock.toml",
        "approvals = 1",
        "approvals = 1\nmode = \"replace\"",
    );
    site.publish(&Parcel::new(1, orders(1..=12)));
    site.stage(&Parcel::new(2, orders(4..=14)));
    site.publish(&Parcel::new(3, orders(1..=3)));
    site.edit(
        "contracts/orders.yaml",
        "- {name: note,",
        "- {name: more, logicalType: string}\n      - {name: note,",
    );
    site.run("ingest").exits(0).says("C-1");
    site.run("approve C-1 --key senior --reason fine").exits(0);
    site.run("approve I-2 --key senior --reason fine")
        .exits(0)
        .prints("is pending");
    site.approve_after_looking("I-2", "senior")
        .exits(0)
        .prints("is published");
    let before = rows(&site);
    for name in &site.data_files() {
        site.remove(name);
    }
    site.repair().hides("for good");
    assert_eq!(rows(&site), before);
}

#[test]
fn nothing_is_exported_from_an_altered_file() {
    let site = site_with(1);
    site.flip_a_bit(&site.data_files()[0]);
    site.run("export revenue --to partner --purpose p --key analyst")
        .exits(1)
        .says("was altered")
        .says("table repair");
    site.repair();
    assert_eq!(site.figures("revenue"), "216.00");
}

#[test]
fn a_backup_that_is_out_of_reach_is_named_before_anything_is_given_up() {
    let site = site_with(1);
    site.run("backup copy").exits(0);
    std::fs::rename(site.path("copy"), site.path("unmounted")).unwrap();
    site.remove(&original(&orders(12..=23)));
    site.run(REPAIR)
        .exits(0)
        .says("/copy cannot be reached, and may have");
}

#[test]
fn a_table_that_the_catalog_has_lost_is_not_shown_as_empty() {
    let site = Site::embedded();
    site.publish(&Parcel::new(1, orders(1..=12)));
    site.sql("catalog", "DELETE FROM iceberg_tables");
    assert_eq!(
        site.run("table list --json")
            .exits(0)
            .says("missing from the catalog")
            .json()[0]["rows"],
        json!(null)
    );
    site.run("table maintain")
        .exits(1)
        .says("missing from the catalog");
}

#[test]
fn what_is_lost_for_good_is_said_first_and_more_loss_goes_back_to_the_reviewers() {
    let site = site_with(2);
    site.remove(&file_of(&site, "I-1"));
    site.remove(&original(&orders(12..=23)));
    site.run(REPAIR)
        .exits(0)
        .prints("lose 4 rows of snapshot")
        .prints("give up the vault's copy of orders-1.csv");
    site.remove(&file_of(&site, "I-1"));
    site.run("approve C-1 --key senior --reason fine")
        .exits(0)
        .prints("is pending")
        .prints("lose 8 rows of snapshot");
    site.approve_after_looking("C-1", "senior")
        .exits(0)
        .prints("is published");
    assert_eq!(site.rows_on_main(), 16);
    site.run("audit verify").exits(0);
    site.run("backup copy").exits(0);
}

#[test]
fn a_waiting_delivery_is_staged_again_or_checked_again() {
    let site = site_with(1);
    let first = site.stage(&Parcel::new(2, orders(1..=3)));
    let second = site.stage(&Parcel::new(3, orders(4..=6)));
    site.remove(&file_of(&site, "I-1"));
    site.remove(&file_of(&site, &second));
    site.repair()
        .prints("stage I-2 again")
        .prints("check I-3 again");
    assert_eq!(
        [site.state(&first), site.state(&second)],
        ["pending", "checking"]
    );
    site.run("ingest").exits(0);
    for id in [first, second] {
        site.approve_after_looking(&id, "senior")
            .exits(0)
            .prints("is published");
    }
    assert_eq!(site.rows_on_main(), 18);
}

#[test]
fn rows_that_a_backups_original_gives_back_are_not_said_to_be_lost() {
    let site = site_with(2);
    site.run("backup copy").exits(0);
    site.run("table maintain --keep 0s").exits(0);
    let before = rows(&site);
    site.remove(&site.data_files()[0]);
    site.remove(&original(&orders(12..=23)));
    site.repair()
        .prints("again from the vault")
        .hides("for good");
    assert_eq!(rows(&site), before);
}

#[test]
fn a_delivery_whose_manifest_was_given_up_can_still_be_purged() {
    let site = Site::new();
    let parcel = Parcel::new(1, orders(1..=12));
    site.publish(&parcel);
    site.remove(&original(&parcel.manifest()));
    site.repair().prints("give up the vault's copy");
    site.run("purge I-1 --key auditor --reason spill").exits(0);
    site.carry_out("C-2");
    assert!(!site.keeps(orders(1..=12).as_bytes()));
    site.run("audit verify").exits(0);
}

#[test]
fn damage_to_any_page_of_the_catalog_is_repaired() {
    const PAGE: usize = 4096;
    let site = Site::embedded();
    site.publish(&Parcel::new(1, orders(1..=12)));
    let mut catalog = site.bytes("state/catalog.db");
    for (page, id) in [(1, "C-1"), (2, "C-2")] {
        catalog[page * PAGE..][..8].fill(0xff);
        site.write("state/catalog.db", &catalog);
        site.run("backup copy")
            .exits(1)
            .says("this backup is sound all the same");
        site.run(REPAIR).exits(0);
        site.run(&format!("approve {id} --key senior --reason fine"))
            .exits(0)
            .prints("is published");
        site.run("audit verify").exits(0);
        catalog = site.bytes("state/catalog.db");
    }
}

#[test]
fn init_makes_neither_a_ledger_nor_a_vault_in_the_place_of_an_emptied_one() {
    let site = Site::embedded();
    site.publish(&Parcel::new(1, orders(1..=12)));
    std::fs::rename(site.path("state/vault"), site.path("unmounted")).unwrap();
    std::fs::create_dir(site.path("state/vault")).unwrap();
    site.run("init")
        .exits(2)
        .says("state/vault is missing or empty");
    std::fs::rename(site.path("unmounted"), site.path("state/vault")).unwrap();
    site.write("state/ledger.db", "");
    site.run("init").exits(2).says("the vault has been in use");
}

#[test]
fn a_lost_catalog_is_refused_by_init_and_rebuilt_by_a_repair() {
    for is_deleted in [true, false] {
        let site = Site::embedded();
        site.publish(&Parcel::new(1, orders(1..=12)));
        let waiting = [
            site.stage(&Parcel::new(2, orders(13..=15))),
            site.stage(&Parcel::new(3, orders(16..=17))),
        ];
        let refs = site.refs();
        if is_deleted {
            site.remove("state/catalog.db")
        } else {
            site.write("state/catalog.db", "not a database")
        }
        site.run("init")
            .exits(2)
            .says("icelock table repair sales.orders");
        for id in &waiting {
            site.run(&format!("approve {id} --key senior --reason fine"))
                .exits(1)
                .says("approved, but not carried out");
        }
        site.run("show I-3 --key reviewer")
            .exits(0)
            .prints("icelock reject I-3");
        site.run("reject I-3 --key reviewer --reason stuck");
        assert_eq!(site.state("I-3"), "rejected");

        site.repair();
        assert_eq!(site.refs(), refs);
        site.run("init").exits(0);
        site.run("ingest")
            .exits(0)
            .says("is published: 3 rows added")
            .says("it had been approved earlier");
        assert_eq!(
            json!([site.state("I-2"), site.rows_on_main(), site.refs().len()]),
            json!(["published", 15, 1])
        );
        site.run("audit verify").exits(0);
    }
}
