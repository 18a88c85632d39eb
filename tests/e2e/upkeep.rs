//! Holds, maintenance, backups and whole tables.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Parcel, Ran, Site, eventually, icelock, orders};

const HOLD: &str = "table hold sales.orders --reason case --key auditor --name";

fn site_with(deliveries: u32) -> Site {
    let site = Site::new();
    (1..=deliveries)
        .for_each(|sequence| _ = site.publish(&Parcel::new(sequence, orders(sequence * 12..=sequence * 12 + 11))));
    site
}

fn health(site: &Site) -> Value {
    let table = &site.json("table list")[0];
    json!([table["rows"], table["files"], table["small_files"], table["snapshots"]])
}

#[test]
fn maintenance_keeps_the_rows_the_holds_and_the_pending_branches() {
    let site = site_with(2);
    site.run(&format!("{HOLD} court --for 7y")).exits(0);
    site.publish(&Parcel::new(3, orders(36..=47)));
    let pending = site.stage(&Parcel::new(4, orders(48..=59)));
    site.write("state/warehouse/sales/orders/data/left-by-a-crash/00000.parquet", "half a file");
    let (before, fresh) =
        (site.files("state/warehouse"), site.json("metrics show orders")["freshness"]["as_of"].clone());
    site.run("table maintain sales.orders --keep 0s --dry-run").exits(0).prints("9 small files compacted into 3");
    assert_eq!((site.files("state/warehouse"), health(&site)), (before, json!([36, 9, 9, 3])));

    site.run("table maintain sales.orders").exits(0).prints("9 small files compacted into 3");
    assert_eq!(health(&site), json!([36, 3, 0, 4]));
    site.run("table maintain --keep 0s").exits(0).prints("2 snapshots expired");
    site.run("table maintain sales.orders --keep 0s").exits(0).prints("nothing to do");
    assert_eq!((health(&site), site.data_files().len()), (json!([36, 3, 0, 2]), 15));
    assert_eq!(site.json("metrics show orders")["freshness"]["as_of"], fresh);
    assert_eq!(site.figures("orders --as-of court"), "24");
    site.run(&format!("approve {pending} --key senior --reason fine")).exits(0).prints("is published");
    site.run("trace sales.orders --where id=25 --key auditor").exits(0).prints("From I-2").prints("orders-2.csv");
    site.run("audit verify").exits(0);
}

#[test]
fn maintenance_passes_off_nothing_that_was_changed_around_the_ledger() {
    let site = site_with(2);
    site.run(&format!("{HOLD} court --for 7y")).exits(0);
    let (files, pointer) = (site.data_files(), site.pointer().unwrap());
    let (own, metadata) = (site.bytes(&files[0]), site.read(&pointer));
    let mut altered = own.clone();
    let creator = altered.windows(10).rposition(|window| window == b"parquet-rs").unwrap();
    altered[creator] = b'P';
    site.write(&files[0], altered);
    site.run("table maintain sales.orders").exits(1).says("was altered");
    site.write(&files[0], own);

    if site.is_rest() {
        return;
    }
    let mut backdated: Value = serde_json::from_str(&metadata).unwrap();
    backdated["snapshot-log"]
        .as_array_mut()
        .unwrap()
        .iter_mut()
        .for_each(|entry| entry["timestamp-ms"] = json!(1_000_000_000_000_i64));
    site.write(&pointer, backdated.to_string());
    site.run("table maintain sales.orders").exits(1).says("snapshot log of sales.orders were changed without review");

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
    site.run(&format!("{HOLD} court --for 1d")).exits(1).says("can only be made longer");
    site.run(&format!("{HOLD} main --for 1d")).exits(2).says("cannot be the name of a hold");
    site.run(&format!("{HOLD} later --for soon")).exits(2).says("is not a length of time");
    site.run(&format!("{HOLD} later --for 1d").replace("auditor", "senior")).exits(1).says("the role auditor");
    assert_eq!(
        site.serve().json("auditor", "table hold sales.orders --name court --for 2y --reason appeal")["snapshot"],
        site.json("show I-1")["snapshot"]
    );
    assert_eq!(site.json("table maintain sales.orders --keep 0s")["ended_holds"], json!(["brief"]));

    site.run("table lift sales.orders --name court --key auditor --reason settled").exits(0);
    assert_eq!(site.json("table maintain sales.orders --keep 0s")["expired_snapshots"], 0);
    site.run("approve C-1 --key senior --reason settled").exits(0);
    assert_eq!(site.json("table maintain sales.orders --keep 0s")["expired_snapshots"], 1);
    site.run("audit verify").exits(0);
}

#[test]
fn originals_leave_the_vault_when_their_time_is_up_unless_something_still_needs_them() {
    let site = site_with(1);
    site.run(&format!("{HOLD} court --for 1y")).exits(0);
    site.publish(&Parcel::new(2, orders(1..=3)));
    site.run(&format!("reject {} --key senior --reason no", site.stage(&Parcel::new(3, orders(4..=6))))).exits(0);
    site.stage(&Parcel::new(4, orders(4..=6)));
    site.edit("icelock.toml", "[people]", "[maintenance]\nvault = \"0s\"\n[people]");
    site.run("table maintain sales.orders").exits(0).prints("1 original deleted from the vault");
    assert_eq!([12..=23, 1..=3, 4..=6].map(|ids| site.keeps(orders(ids).as_bytes())), [true, false, true]);
    site.run("rescan").exits(0).says("no longer has the files of 1 delivery");
    site.run("trace sales.orders --where id=2 --key auditor").exits(0).prints("orders-2.csv");
    site.run("audit verify").exits(0);
}

#[test]
fn deliveries_backups_and_scheduled_maintenance_go_on_side_by_side() {
    let site = site_with(1);
    site.edit("icelock.toml", "[people]", "[maintenance]\nevery = \"1ms\"\nkeep = \"0s\"\n[people]");
    let served = site.serve();
    for sequence in 2..=8 {
        site.put("inbox", &Parcel::new(sequence, orders(sequence * 12..=sequence * 12 + 11)));
        let backup = site.start("backup copy");
        eventually("the delivery", || {
            served
                .run("senior", &format!("approve I-{sequence} --reason fine"))
                .out
                .contains("is published")
                .then_some(())
        });
        backup.finish().exits(0);
        site.run(&format!("restore copy restored-{sequence} --key auditor")).exits(0).prints("Verified");
    }
    eventually("compaction", || (health(&site) == json!([96, 3, 0, 1])).then_some(()));
    site.run("audit verify").exits(0);
}

#[test]
fn a_restored_site_stands_alone_and_its_exports_wait_until_it_knows_what_has_left() {
    let site = Site::new();
    site.publish(&Parcel::new(1, orders(1..=12).replacen("Z,\n", "Z,rare\n", 1).replace("Z,\n", "Z,usual\n")));
    site.run("backup copy").exits(0).says("the backup has the site's private key");
    let pending = site.stage(&Parcel::new(2, orders(13..=24)));
    let second = site.json("backup copy --without-site-key");
    assert!(
        second["copied_files"].as_u64().unwrap() < 15
            && !site.files("copy").iter().any(|name| name.ends_with("site.key"))
    );
    assert_eq!(site.figures("orders --where note=usual"), "11");
    site.release("E-1");

    site.run("backup outbox/partner/copy").exits(2).says("overlaps");
    Site::new().run(&format!("backup {}", site.path("copy").display())).exits(2).says("a backup of another site");
    site.run("restore copy new").exits(2).says("--site-key");
    site.run("restore copy new --site-key senior").exits(2).says("is not the public half");
    site.run("restore copy keys --site-key state/site.key").exits(2).says("is not an empty folder");
    site.run("restore copy new --site-key state/site.key").exits(0).prints("Verified").says("exports wait");
    fs::remove_dir_all(site.path("state")).unwrap();

    let run = |line: &str| Ran::of(icelock(site.root(), line).args(["--site", "new"]));
    let export = "export orders --to partner --purpose p --key analyst";
    run(export).exits(1).says("icelock reconcile");
    run("reconcile outbox/partner").exits(0).prints("Recalled partner-000001");
    run(export).exits(0);
    run("show E-1").exits(0).prints("with partner-000001");
    ["senior", "reviewer"]
        .into_iter()
        .for_each(|key| _ = run(&format!("approve E-1 --key {key} --reason fine")).exits(0));
    assert!(site.path("new/outbox/partner/partner-000002.sha256").exists());
    run(&format!("approve {pending} --key senior --reason fine")).exits(0).prints("is published");
    run("audit verify").exits(0);
}

#[test]
fn a_gap_must_be_accepted_on_the_ledger_and_a_damaged_backup_is_named() {
    let site = site_with(1);
    site.run("backup copy").exits(0);
    for id in ["E-1", "E-2"] {
        site.ask("orders");
        site.release(id);
    }
    fs::remove_file(site.path("outbox/partner/partner-000001.sha256")).unwrap();
    site.run("restore copy new --key auditor").exits(0);
    site.run("reconcile outbox/partner --site new").exits(1).says("release 1 to partner is not among those given");
    site.run("reconcile --accept --reason `it was only a total` --site new").exits(0);
    site.run("audit search --event reconciled --site new").exits(0).prints("it was only a total");
    site.run("export orders --to partner --purpose p --key analyst --site new").exits(0);
    site.run("approve E-1 --key senior --reason fine --site new").exits(0);
    site.run("approve E-1 --key reviewer --reason fine --site new").exits(0).prints("partner-000003");

    let find = |ending: &str| {
        site.files("copy").into_iter().find(|name| name.ends_with(ending)).map(|name| format!("copy/{name}")).unwrap()
    };
    site.write(&find(".parquet"), "rotten");
    site.run("restore copy rotten --key auditor").exits(1).says(".parquet (from I-1) was altered");
    let manifest =
        site.files("copy").into_iter().find(|name| name.ends_with(".avro") && !name.contains("/snap-")).unwrap();
    fs::remove_file(site.path(&format!("copy/{manifest}"))).unwrap();
    assert_ne!(
        site.run("restore copy broken --key auditor").says(manifest.rsplit('/').next().unwrap()).status,
        Some(0)
    );
    assert!(!site.path("broken").exists());
}

#[test]
fn a_whole_table_leaves_only_to_a_destination_that_is_made_for_it() {
    let site = site_with(1);
    let ask = |key: &str| site.run(&format!("table export sales.orders --to partner --purpose p --key {key}"));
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
    ask("senior").exits(1).says("neither an analyst nor an auditor");
    ask("analyst").exits(1).says("there is no table");
    ask("auditor").exits(0).prints("it needs 2 approvals from both, senior").says("with no disclosure control");
    site.run("approve E-1 --key senior --reason fine").exits(0).prints("is pending");
    site.run("approve E-1 --key both --reason fine").exits(0).prints("is released");
    site.run("verify outbox/partner --signer keys/site.pub").exits(0);
    site.run("audit verify").exits(0);
}

#[test]
fn a_release_of_rows_that_the_backup_lacks_is_a_gap_however_often_it_is_given() {
    let site = site_with(1);
    site.run("backup copy").exits(0);
    site.publish(&Parcel::new(2, orders(1..=8)));
    site.ask("revenue");
    site.release("E-1");
    site.run("restore copy new --key auditor").exits(0);
    (0..2).for_each(|_| {
        _ = site.run("reconcile outbox/partner --site new").exits(1).says("it read rows that the backup lacks")
    });
}

#[test]
fn a_backup_keeps_what_its_site_has_lost_and_is_restored_with_no_path_into_the_original() {
    let site = site_with(1);
    let root = fs::canonicalize(site.root()).unwrap().display().to_string();
    site.edit("icelock.toml", "[inbox]", &format!("[inbox]\npath = \"{root}/inbox\""));
    site.edit("icelock.toml", "\"contracts/orders.yaml\"", &format!("'{root}/contracts/orders.yaml'"));
    site.edit("icelock.toml", "\"outbox/partner\"", "\"../partner\"");
    site.run("backup copy").exits(0);
    site.remove(&site.data_files()[0]);
    site.run("backup copy").exits(1).says("the site has lost files that its tables read");
    site.run("table maintain sales.orders").exits(1).says("is missing, and main, a hold or a branch reads it");

    site.write("new/unfinished-restore", "");
    site.write("new/icelock.toml", "half a file");
    site.run("list --site new").exits(2).says("run `icelock restore` again");
    site.run("restore copy new --key auditor")
        .exits(0)
        .prints("Verified")
        .says("uses the same folders as the original");
    assert!(!site.read("new/icelock.toml").contains(&root));
}
