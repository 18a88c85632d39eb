//! Tests making backups and restoring them.

use std::fs;

use serde_json::json;

use crate::support::{Parcel, Ran, Site, icelock, orders};
use crate::upkeep::site_with;

#[test]
fn a_restored_site_stands_alone_and_its_exports_wait_until_it_knows_what_has_left() {
    let site = Site::new();
    site.publish(&Parcel::new(
        1,
        orders(1..=12)
            .replacen("Z,\n", "Z,rare\n", 1)
            .replace("Z,\n", "Z,usual\n"),
    ));
    site.run("backup copy")
        .exits(0)
        .says("the backup has the site's private key");
    let pending = site.stage(&Parcel::new(2, orders(13..=24)));
    let second = site.json("backup copy --without-site-key");
    assert!(
        second["copied_files"].as_u64().unwrap() < 15
            && !site
                .files("copy")
                .iter()
                .any(|name| name.ends_with("site.key"))
    );
    assert_eq!(site.figures("orders --where note=usual"), "11");
    site.release("E-1");

    site.run("backup outbox/partner/copy")
        .exits(2)
        .says("overlaps");
    Site::new()
        .run(&format!("backup {}", site.path("copy").display()))
        .exits(2)
        .says("a backup of another site");
    site.run("restore copy new").exits(2).says("--site-key");
    site.run("restore copy new --site-key senior")
        .exits(2)
        .says("is not the public half");
    site.run("restore copy keys --site-key state/site.key")
        .exits(2)
        .says("is not an empty folder");
    site.run("restore copy new --site-key state/site.key")
        .exits(0)
        .prints("Verified")
        .says("exports wait");
    fs::remove_dir_all(site.path("state")).unwrap();

    let run = |line: &str| Ran::of(icelock(site.root(), line).args(["--site", "new"]));
    let export = "export orders --to partner --purpose p --key analyst";
    run(export).exits(1).says("icelock reconcile");
    run("reconcile outbox/partner")
        .exits(0)
        .prints("Recalled partner-000001");
    run(export).exits(0);
    run("show E-1").exits(0).prints("with partner-000001");
    for key in ["senior", "reviewer"] {
        run(&format!("approve E-1 --key {key} --reason fine")).exits(0);
    }
    assert!(
        site.path("new/outbox/partner/partner-000002.sha256")
            .exists()
    );
    run(&format!("approve {pending} --key senior --reason fine"))
        .exits(0)
        .prints("is published");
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
    site.run("reconcile outbox/partner --site new")
        .exits(1)
        .says("release 1 to partner is not among those given");
    site.run("reconcile --accept --reason `it was only a total` --site new")
        .exits(0);
    site.run("audit search --event reconciled --site new")
        .exits(0)
        .prints("it was only a total");
    site.run("export orders --to partner --purpose p --key analyst --site new")
        .exits(0);
    site.run("approve E-1 --key senior --reason fine --site new")
        .exits(0);
    site.run("approve E-1 --key reviewer --reason fine --site new")
        .exits(0)
        .prints("partner-000003");

    let find = |ending: &str| {
        site.files("copy")
            .into_iter()
            .find(|name| name.ends_with(ending))
            .map(|name| format!("copy/{name}"))
            .unwrap()
    };
    site.write(&find(".parquet"), "rotten");
    site.run("restore copy rotten --key auditor")
        .exits(1)
        .says(".parquet (from I-1) was altered");
    let manifest = site
        .files("copy")
        .into_iter()
        .find(|name| name.ends_with(".avro") && !name.contains("/snap-"))
        .unwrap();
    fs::remove_file(site.path(&format!("copy/{manifest}"))).unwrap();
    assert_ne!(
        site.run("restore copy broken --key auditor")
            .says(manifest.rsplit('/').next().unwrap())
            .status,
        Some(0)
    );
    assert!(!site.path("broken").exists());
}

#[test]
fn a_release_of_rows_that_the_backup_lacks_is_a_gap_however_often_it_is_given() {
    let site = site_with(1);
    site.run("backup copy").exits(0);
    site.publish(&Parcel::new(2, orders(1..=8)));
    site.ask("revenue");
    site.release("E-1");
    site.run("restore copy new --key auditor").exits(0);
    for _ in 0..2 {
        site.run("reconcile outbox/partner --site new")
            .exits(1)
            .says("it read rows that the backup lacks");
    }
}

#[test]
fn a_backup_keeps_what_its_site_has_lost_and_is_restored_with_no_path_into_the_original() {
    let site = site_with(1);
    let root = fs::canonicalize(site.root()).unwrap().display().to_string();
    site.edit(
        "icelock.toml",
        "[inbox]",
        &format!("[inbox]\npath = \"{root}/inbox\""),
    );
    site.edit(
        "icelock.toml",
        "\"contracts/orders.yaml\"",
        &format!("'{root}/contracts/orders.yaml'"),
    );
    site.edit("icelock.toml", "\"outbox/partner\"", "\"../partner\"");
    site.run("backup copy").exits(0);
    site.remove(&site.data_files()[0]);
    site.run("backup copy")
        .exits(1)
        .says("the site has lost files that its tables read");
    site.run("table maintain sales.orders")
        .exits(1)
        .says("is missing, and main, a hold or a branch reads it");

    site.write("new/unfinished-restore", "");
    site.write("new/icelock.toml", "half a file");
    site.run("list --site new")
        .exits(2)
        .says("run `icelock restore` again");
    site.run("restore copy new --key auditor")
        .exits(0)
        .prints("Verified")
        .says("uses the same folders as the original");
    assert!(!site.read("new/icelock.toml").contains(&root));
}

fn rows_restored(site: &Site, options: &str) -> u64 {
    let place = tempfile::tempdir().unwrap();
    let folder = place.path().join("new").display().to_string();
    site.run(&format!("restore copy {folder} --key auditor {options}"))
        .exits(0)
        .prints("Verified");
    site.json(&format!("table list --site {folder}"))[0]["rows"]
        .as_u64()
        .unwrap()
}

#[test]
fn damage_that_an_earlier_backup_makes_good_is_named_and_leaves_the_backup_sound() {
    let site = site_with(1);
    site.run("backup copy").exits(0);
    let mut manifests = site.files("state/warehouse");
    manifests.retain(|name| name.ends_with(".avro") && !name.contains("/snap-"));
    let file = site.data_files().remove(0);
    site.publish(&Parcel::new(2, orders(1..=3)));
    for name in &manifests {
        site.remove(&format!("state/warehouse/{name}"));
    }
    site.flip_a_bit(&file);
    let backup = site
        .run("backup copy --json")
        .exits(1)
        .says("is missing")
        .says("this backup is sound all the same")
        .json();
    assert_eq!(
        (&backup["flaws"], &backup["last_sound"]),
        (&json!([]), &json!(null))
    );
    site.run("backup copy --verify").exits(0).prints("is sound");
    assert_eq!(rows_restored(&site, ""), 15);
}

#[test]
fn the_last_sound_backup_stays_until_there_is_a_newer_one() {
    let site = site_with(1);
    site.run("backup copy").exits(0);
    site.publish(&Parcel::new(2, orders(1..=3)));
    site.run("table maintain --keep 0s").exits(0);
    site.flip_a_bit(&site.data_files()[0]);
    for _ in 0..2 {
        site.run("backup copy")
            .exits(1)
            .says("was altered")
            .says("this backup is not sound")
            .says("is kept");
        site.run("backup copy --verify")
            .exits(1)
            .says("is missing")
            .says("is kept");
        assert_eq!(rows_restored(&site, ""), 12);
    }

    site.run("restore copy latest --key auditor --latest")
        .exits(1)
        .says("is missing");
    site.run("table repair sales.orders --key auditor --reason lost --site latest")
        .exits(0);
    site.run("approve C-1 --key senior --reason fine --site latest")
        .exits(0);
    site.run("audit verify --site latest").exits(0);
    assert_eq!(site.json("table list --site latest")[0]["rows"], 15);

    site.repair();
    assert_eq!(site.json("backup copy")["last_sound"], json!(null));
    assert_eq!(rows_restored(&site, ""), 15);
    assert_eq!(
        site.files("copy")
            .iter()
            .filter(|name| name.ends_with("ledger.db"))
            .count(),
        1
    );
}

#[test]
fn a_backup_that_has_decayed_is_found_out_and_the_next_one_mends_it() {
    let site = site_with(1);
    site.run("backup copy").exits(0);
    for ending in [
        ".parquet",
        ".avro",
        "ledger.db",
        "icelock.toml",
        "site.key.age",
        ".metadata.json",
    ] {
        let name = site
            .files("copy")
            .into_iter()
            .find(|name| name.ends_with(ending))
            .unwrap();
        site.flip_a_bit(&format!("copy/{name}"));
        let before = site.files("copy");
        site.run("backup copy --verify")
            .exits(1)
            .says(name.rsplit('/').next().unwrap());
        assert_eq!(site.files("copy"), before);
        site.run("backup copy").exits(0);
        site.run("backup copy --verify").exits(0);
    }
}

#[test]
fn a_backup_outlasts_the_loss_of_its_index() {
    let site = site_with(1);
    for lose in [
        |site: &Site| site.remove("copy/backup.json"),
        |site: &Site| site.write("copy/backup.json", "{"),
    ] {
        site.run("backup copy").exits(0);
        site.run("backup copy --verify").exits(0);
        lose(&site);
        site.run("backup copy --verify")
            .exits(1)
            .says("backup.json is lost or damaged");
        assert_eq!(rows_restored(&site, ""), 12);
    }
}

#[test]
fn a_lost_catalog_or_a_damaged_ledger_costs_the_backup_nothing() {
    let site = Site::embedded();
    site.publish(&Parcel::new(1, orders(1..=12)));
    site.run("backup copy").exits(0);
    site.publish(&Parcel::new(2, orders(13..=15)));
    site.remove("state/catalog.db");
    site.run("backup copy").exits(1).says("catalog is lost");
    assert_eq!(rows_restored(&site, ""), 15);
    site.sql(
        "ledger",
        "UPDATE entries SET body = replace(body, 'orders-1', 'orders-7')",
    );
    site.run("backup copy")
        .exits(1)
        .says("the ledger is damaged, so the last backup stays");
    site.sql(
        "ledger",
        "UPDATE entries SET body = replace(body, 'operator', 'outsider')",
    );
    site.run("backup copy")
        .exits(1)
        .says("the ledger was altered or is damaged");
    assert_eq!(rows_restored(&site, ""), 15);
}

#[test]
fn only_an_auditor_opens_the_site_key_or_a_reviewer_where_there_is_none() {
    let site = site_with(1);
    assert_eq!(site.json("backup copy")["key_holders"], json!(["auditor"]));
    assert!(
        site.read("state/site.key")
            .contains("OPENSSH PRIVATE KEY-----")
    );
    let has_a_key = |name: &String| {
        site.bytes(&format!("copy/{name}"))
            .windows(24)
            .any(|text| text == b"OPENSSH PRIVATE KEY-----")
    };
    assert!(!site.files("copy").iter().any(has_a_key));
    site.run("restore copy new")
        .exits(2)
        .says("give the private key of auditor with --key");
    site.run("restore copy new --key senior")
        .exits(1)
        .says("was not encrypted to your key");
    assert!(!site.path("new").exists());
    site.run("restore copy new --key auditor").exits(0);
    assert_eq!(site.read("new/state/site.key"), site.read("state/site.key"));

    site.edit("icelock.toml", "auditor = {", "# auditor = {");
    assert_eq!(
        site.json("backup copy")["key_holders"],
        json!(["both", "junior", "reviewer", "senior"])
    );
    site.run("restore copy other --key auditor").exits(1);
    site.run("restore copy other --key junior").exits(0);
}

#[test]
fn a_backup_that_has_the_site_key_is_kept_when_no_one_is_left_to_encrypt_it_to() {
    let site = site_with(1);
    site.run("backup copy").exits(0);
    let lapsed = site.read("icelock.toml").replace(
        "key = \"keys/",
        "keys = [{ until = 2001-01-01, file = \"keys/",
    );
    site.write("icelock.toml", lapsed.replace(".pub\"", ".pub\" }]"));
    site.run("backup copy")
        .exits(1)
        .says("it lacks the site's key")
        .says("is kept");
    assert_eq!(rows_restored(&site, ""), 12);
}
