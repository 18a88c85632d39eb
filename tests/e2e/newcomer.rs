//! Tests a new user's first steps, and the commands that need no site.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

use serde_json::json;

use crate::support::{Parcel, Ran, Site, eicar, files_under, icelock, orders, test_data, tool};

#[test]
fn the_demo_tells_its_story_and_its_suggestions_work() {
    let folder = tempfile::tempdir().unwrap();
    let demo = Ran::of(icelock(folder.path(), "demo").env("ICELOCK_SITE", "/nowhere")).exits(0);
    let demo = demo
        .prints("does not match the manifest")
        .prints("eicar_test_file")
        .prints("\"2.5\" is not an integer")
        .prints("is released")
        .prints("Verified:");
    let site = folder.path().join("icelock-demo");
    let suggestions = Vec::from_iter(
        demo.out
            .split("== Now you")
            .nth(1)
            .unwrap()
            .lines()
            .filter_map(|line| line.strip_prefix("  icelock ")),
    );
    assert_eq!(suggestions.len(), 8);
    for line in suggestions.into_iter().filter(|line| *line != "serve &") {
        let command = line.split('#').next().unwrap();
        let is_refused = line.contains("# refused");
        Ran::of(&mut icelock(&site, &command.replace('\'', "`"))).exits(is_refused.into());
    }
    Ran::of(&mut icelock(folder.path(), "demo icelock-demo"))
        .exits(2)
        .says("overwrites nothing");
}

#[test]
fn init_creates_what_is_missing_and_overwrites_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let run = |line| Ran::of(&mut icelock(folder.path(), line));
    run("list")
        .exits(2)
        .says("is not a site")
        .says("icelock init");
    run("init new")
        .exits(0)
        .says("rules/starter.yar is only a start");
    let site = folder.path().join("new");
    for private in ["state/site.key", "state/ledger.db", "state/vault"] {
        assert_eq!(
            site.join(private).metadata().unwrap().permissions().mode() & 0o077,
            0,
            "{private}"
        );
    }
    let contents = || {
        Vec::from_iter(
            files_under(&site)
                .iter()
                .map(|name| fs::read(site.join(name)).unwrap()),
        )
    };
    let before = contents();
    fs::remove_dir(site.join("inbox")).unwrap();
    assert_eq!(
        run("init new --json").exits(0).json()["created"],
        json!(["inbox"])
    );
    assert_eq!(contents(), before);
    run("audit verify --site new").exits(0);

    fs::remove_file(site.join("state/site.key")).unwrap();
    run("init new").exits(2).says("restore the key");
    run("audit verify --site new")
        .exits(2)
        .says("`icelock restore` open the one in a backup");
}

#[test]
fn check_runs_the_sites_rules_on_content_and_lists_what_it_cannot() {
    let site = Site::new();
    let check = |content: String, options: &str| {
        site.write("sender/rows.csv", content);
        Ran::of(&mut icelock(
            &site.path("sender"),
            &format!("check --contract ../contracts/orders.yaml {options} rows.csv"),
        ))
    };
    check(orders(1..=4), "")
        .exits(0)
        .prints("passed   quality    no_future: SQL")
        .prints("not run  contract   primary key (id) against main: needs the site")
        .prints("not run  scan");
    check(orders(1..=4).replace("2024", "2124"), "")
        .exits(1)
        .says("4 is the result of the rule no_future");
    let repeated = check(orders(1..=4).replace("\n4,", "\n1,"), "--json")
        .exits(1)
        .json();
    assert_eq!(
        json!([repeated["passed"], repeated["findings"][0]["line"]]),
        json!([false, 5])
    );
    check(
        orders(1..=1).replace("Z,", &format!("Z,{}", eicar())),
        "--rules ../rules",
    )
    .exits(1)
    .says("eicar_test_file");
    assert_eq!(site.files("sender"), ["rows.csv"]);
}

#[test]
fn pack_writes_flat_unique_names_that_verify_and_are_accepted() {
    let site = Site::new();
    let pack = |files: &str| {
        site.run(&format!(
            "pack --feed orders --sequence 41 --label internal --key operator --out out \
             --contract contracts/orders.yaml {files}"
        ))
    };
    site.write("sender/bad.csv", orders(1..=2).replace("1.50", "x"));
    pack("sender/bad.csv").exits(1).says("Nothing was packed");
    assert!(!site.path("out").exists());

    site.write("sender/a b.csv", orders(1..=2));
    site.write("sender/deep/c.csv", orders(3..=3));
    pack("`sender/a b.csv` sender/deep/c.csv").exits(0);
    assert_eq!(
        site.files("out"),
        ["a b.csv", "c.csv", "sha256", "sha256.sig"]
            .map(|ending| format!("orders-000041.{ending}"))
    );
    assert!(
        site.read("out/orders-000041.sha256")
            .contains("# Rows: 3\n")
    );
    pack("sender/deep/c.csv")
        .exits(2)
        .says("exists, with other content");
    assert_eq!(site.json("ingest out")[0]["rows"], 3);

    site.run("verify out --signer keys/operator.pub")
        .exits(0)
        .prints("is verified");
    site.run("verify out/orders-000041.sha256 --signer keys/senior.pub")
        .exits(1)
        .says("not by the given key");
    site.edit("out/orders-000041.c.csv", "3", "4");
    site.run("verify out --signer keys/operator.pub")
        .exits(1)
        .says("orders-000041.c.csv  this file does not match");
    site.run("verify keys --signer keys/operator.pub")
        .exits(1)
        .says("there is no manifest");
}

#[test]
fn openssh_reads_our_keys_and_signatures_and_we_name_what_we_cannot_accept() {
    let Some(mut derive) = tool("ssh-keygen") else {
        return;
    };
    let site = Site::new();
    let ssh = |arguments: &[&str]| {
        Ran::of(
            Command::new("ssh-keygen")
                .args(arguments)
                .current_dir(site.root())
                .stdin(fs::File::open(site.path("message")).unwrap()),
        )
        .exits(0)
    };
    site.run("keygen mine").exits(0);
    site.run("keygen mine").exits(2).says("never overwritten");
    assert_eq!(
        Ran::of(derive.args(["-y", "-f"]).arg(site.path("mine")))
            .exits(0)
            .out
            .trim(),
        site.read("mine.pub").trim()
    );

    site.run("pack --feed orders --sequence 1 --label INTERNAL --key mine --out out icelock.toml")
        .exits(0);
    site.write("allowed", format!("me {}", site.read("mine.pub")));
    site.write("message", site.read("out/orders-000001.sha256"));
    ssh(&[
        "-Y",
        "verify",
        "-f",
        "allowed",
        "-I",
        "me",
        "-n",
        "file",
        "-s",
        "out/orders-000001.sha256.sig",
    ]);

    let parcel = Parcel::new(1, orders(1..=4));
    site.write("message", parcel.manifest());
    site.disable_quiet_time();
    ssh(&["-q", "-t", "ecdsa", "-N", "", "-f", "other"]);
    for (key, namespace, message) in [
        ("operator", "git", "in the namespace \"git\", not \"file\""),
        ("other", "file", "unknown key"),
    ] {
        site.put("inbox", &parcel);
        site.write(
            "inbox/orders-1.sha256.sig",
            ssh(&["-Y", "sign", "-f", key, "-n", namespace]).out,
        );
        site.must_quarantine("signature", message);
    }
}

#[test]
fn a_key_with_a_passphrase_is_asked_for_it() {
    let Some(mut protect) = tool("ssh-keygen") else {
        return;
    };
    let site = Site::new();
    site.stage(&Parcel::new(1, orders(1..=4)));
    Ran::of(
        protect
            .args(["-p", "-P", "", "-N", "open sesame", "-f"])
            .arg(site.path("senior")),
    )
    .exits(0);
    // `setsid` takes the terminal away, so that a person who runs the tests is not asked.
    let approve = |passphrase: &str| {
        let mut command = Command::new("setsid");
        command.args([
            "--wait",
            env!("CARGO_BIN_EXE_icelock"),
            "approve",
            "I-1",
            "--site",
            ".",
            "--key",
            "senior",
            "--reason",
            "fine",
        ]);
        let mut child = command
            .current_dir(site.root())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        child
            .stdin
            .take()
            .unwrap()
            .write_all(passphrase.as_bytes())
            .unwrap();
        Ran::from(child.wait_with_output().unwrap())
    };
    approve("").exits(2).says("a passphrase is needed");
    approve("guess\n").exits(1).says("wrong passphrase");
    approve("open sesame\n").exits(0).prints("is published");
}

#[test]
fn the_flights_data_passes_its_contract_with_its_nulls_counted() {
    let Some(data) = test_data("data") else {
        return;
    };
    let example = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("examples/flights");
    let folder = tempfile::tempdir().unwrap();
    let mut february = String::new();
    flate2::read::GzDecoder::new(fs::File::open(data.join("flights-2013-02.csv.gz")).unwrap())
        .read_to_string(&mut february)
        .unwrap();
    fs::write(folder.path().join("february.csv"), &february).unwrap();
    let checked = Ran::of(
        icelock(folder.path(), "check february.csv --json --contract")
            .arg(example.join("contracts/flights.odcs.yaml")),
    )
    .exits(0)
    .json();
    let cancelled = february
        .lines()
        .filter(|line| line.split(',').nth(3) == Some("NA"))
        .count();
    assert_eq!(checked["rows"], february.lines().count() - 1);
    assert!(checked["checks"].to_string().contains(&format!(
        "cancelled_share: {} nulls",
        icelock_base::text::thousands(cancelled as u64)
    )));
}
