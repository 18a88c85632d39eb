//! Tests which other accounts on this machine can read the warehouse.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use crate::support::{Parcel, Ran, Site, orders};

/// Returns every permission mode that the warehouse, anything in it, or the catalog has.
fn modes(site: &Site) -> BTreeSet<String> {
    let entries = ["state/warehouse", "state/catalog.db"]
        .into_iter()
        .flat_map(|top| walkdir::WalkDir::new(site.path(top)));
    entries
        .map(|entry| format!("{:o}", entry.unwrap().metadata().unwrap().mode() & 0o7777))
        .collect()
}

fn expected(modes: [&str; 2]) -> BTreeSet<String> {
    modes.map(str::to_owned).into()
}

fn ingest_under(umask: &str, site: &Site, sequence: u32) {
    site.put(
        "inbox",
        &Parcel::new(sequence, orders(sequence * 10..=sequence * 10 + 5)),
    );
    let script = format!("umask {umask} && exec \"$0\" ingest");
    Ran::of(
        Command::new("sh")
            .args(["-c", &script, env!("CARGO_BIN_EXE_icelock")])
            .current_dir(site.root()),
    )
    .exits(0);
}

fn name_own_group(site: &Site) {
    let group = site.root().metadata().unwrap().gid();
    site.write(
        "icelock.toml",
        format!(
            "{}[storage]\nwarehouse_group = '{group}'\n",
            site.read("icelock.toml")
        ),
    );
}

#[test]
fn it_is_private_whatever_the_umask_and_one_that_was_open_is_closed() {
    let site = Site::embedded();
    ingest_under("022", &site, 1);
    assert_eq!(modes(&site), expected(["600", "700"]));

    Ran::of(
        Command::new("chmod")
            .args(["-R", "go+rX", "state/warehouse", "state/catalog.db"])
            .current_dir(site.root()),
    )
    .exits(0);
    site.run("list").exits(0);
    assert_eq!(modes(&site), expected(["600", "700"]));
}

#[test]
fn a_group_reads_it_for_as_long_as_the_settings_name_it() {
    let site = Site::embedded();
    ingest_under("022", &site, 1);
    let private = site.read("icelock.toml");
    name_own_group(&site);
    site.run("init").exits(0);
    ingest_under("077", &site, 2);
    assert_eq!(modes(&site), expected(["640", "2750"]));

    site.write("icelock.toml", private.clone());
    site.run("list").exits(0);
    assert_eq!(modes(&site), expected(["600", "700"]));

    site.write(
        "icelock.toml",
        private + "[storage]\nwarehouse_group = 'no-such-group'\n",
    );
    site.run("init")
        .exits(2)
        .says("this machine has no group \"no-such-group\"");
}

#[test]
fn naming_a_group_is_a_change_of_policy() {
    let site = Site::embedded();
    site.edit("icelock.toml", "policy_changes = false\n", "");
    site.publish(&Parcel::new(1, orders(1..=5)));
    name_own_group(&site);
    site.run("init").exits(0);
    assert_eq!(modes(&site), expected(["600", "700"]));
    site.carry_out("C-1");
    site.run("init").exits(0);
    assert_eq!(modes(&site), expected(["640", "2750"]));
}
