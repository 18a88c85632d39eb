//! Tests that a fault or a crash loses nothing and repeats nothing.

use std::fs;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::json;

use crate::support::{ENDLESS_RULE, Parcel, Site, orders};

/// Leaves I-1 approved but not published.
fn approve_with_the_clock_behind(site: &Site) {
    site.stage(&Parcel::new(1, orders(1..=4)));
    let request = site
        .run_ahead(-600, "approve I-1 --key senior --reason fine --json")
        .exits(3)
        .says("is approved, but not carried out yet")
        .json();
    assert_eq!((&request["state"], site.main()), (&json!("approved"), None));
    assert!(request["blocked_on"].as_str().unwrap().contains("clock"));
}

#[test]
fn a_commit_that_landed_without_its_ledger_entry_is_not_repeated() {
    let site = Site::with_sql_catalog();
    approve_with_the_clock_behind(&site);
    let before_the_commit = site.bytes("state/ledger.db");
    site.run("approve I-1 --key senior --reason again")
        .exits(0)
        .prints("is published");
    let main = site.main();

    site.write("state/ledger.db", before_the_commit);
    site.run("audit verify").exits(0);
    site.run("ingest").exits(0);
    assert_eq!(
        (site.state("I-1"), site.main(), site.rows_on_main()),
        ("published".to_owned(), main, 4)
    );
    site.run("audit verify").exits(0);
}

#[test]
fn an_approval_lapses_if_its_reviewer_is_removed_before_it_is_carried_out() {
    let site = Site::with_sql_catalog();
    approve_with_the_clock_behind(&site);
    site.edit("icelock.toml", "senior = {", "# senior = {");
    site.run("ingest").exits(0);
    assert_eq!(
        (site.state("I-1"), site.main()),
        ("pending".to_owned(), None)
    );
    site.run("approve I-1 --key reviewer --reason fine")
        .exits(0)
        .prints("is published");
    site.run("audit verify").exits(0);
}

#[test]
fn an_export_whose_destination_is_missing_can_be_rejected_or_leaves_later_and_aloud() {
    let site = Site::new();
    site.publish(&Parcel::new(1, orders(1..=12)));
    fs::remove_dir_all(site.path("outbox/partner")).unwrap();
    site.write("outbox/partner", "not a folder");
    for id in ["E-1", "E-2"] {
        site.ask("orders");
        site.run(&format!("approve {id} --key senior --reason fine"))
            .exits(0);
        site.run(&format!("approve {id} --key reviewer --reason fine"))
            .exits(3);
    }
    site.run("reject E-1 --key junior --reason stuck")
        .prints("is rejected");
    fs::remove_file(site.path("outbox/partner")).unwrap();
    site.run("ingest")
        .exits(0)
        .says("export E-2")
        .says("partner-000001");
}

#[test]
fn an_interrupted_release_is_finished_with_the_same_number_and_files() {
    let site = Site::new();
    site.publish(&Parcel::new(1, orders(1..=4)));
    site.run("export orders --to partner --purpose p --key analyst")
        .exits(0);
    site.run("approve E-1 --key junior --reason safe").exits(0);
    site.write("outbox/partner/partner-000001.sha256", "someone else's");
    site.run("approve E-1 --key senior --reason safe")
        .exits(3)
        .says("exists, with other content");
    assert_eq!(
        site.read("outbox/partner/partner-000001.sha256"),
        "someone else's"
    );
    assert_eq!(
        site.files("outbox").len(),
        1,
        "part of a release left though the rest could not"
    );
    let before_the_files = site.bytes("state/ledger.db");

    fs::remove_file(site.path("outbox/partner/partner-000001.sha256")).unwrap();
    site.run("ingest").exits(0);
    let provenance = site.read("outbox/partner/partner-000001.provenance.json");

    // This is the state after a crash that came before the last file was written.
    site.write("state/ledger.db", before_the_files);
    fs::remove_file(site.path("outbox/partner/partner-000001.sha256.sig")).unwrap();
    site.edit("icelock.toml", "name = \"test\"", "name = \"renamed\"");
    site.edit("icelock.toml", "senior = {", "# senior = {");
    site.run("export revenue --to partner --purpose p --key analyst")
        .exits(0);
    assert_eq!(
        (site.state("E-1"), site.files("outbox").len()),
        ("released".to_owned(), 4)
    );
    assert_eq!(
        site.read("outbox/partner/partner-000001.provenance.json"),
        provenance
    );
    site.run("verify outbox/partner --signer keys/site.pub")
        .exits(0);
}

#[test]
fn a_fault_of_ours_never_quarantines_a_good_delivery() {
    let site = Site::embedded();
    site.write("state/warehouse/sales", "a file where a folder belongs");
    site.put("inbox", &Parcel::new(1, orders(1..=4)));
    assert_eq!(
        site.run("ingest --json")
            .exits(3)
            .says("I-1 cannot go on yet")
            .json(),
        json!([])
    );
    assert!(
        site.json("show I-1")["blocked_on"]
            .as_str()
            .unwrap()
            .contains("state/warehouse/sales")
    );
    fs::remove_file(site.path("state/warehouse/sales")).unwrap();
    site.run("ingest")
        .exits(0)
        .prints("I-1 (orders, sequence 1) is pending");
}

#[test]
fn kills_at_seeded_moments_leave_each_delivery_published_or_rejected_once() {
    const DELIVERIES: u32 = 10;
    let site = Site::new();
    let mut random = fastrand::Rng::with_seed(7);
    let started = Instant::now();
    site.stage(&Parcel::new(1, orders(1..=3)));
    // This time only spreads the kills over a command's run. No assertion depends on time.
    let typical = started.elapsed().as_micros() as u64;
    let mut kill = |line: &str| {
        for _ in 0..3 {
            let running = site.start(line);
            std::thread::sleep(Duration::from_micros(random.u64(..typical)));
            running.stop(Signal::KILL);
        }
        site.run(line);
    };
    for sequence in 2..=DELIVERIES {
        site.put(
            "inbox",
            &Parcel::new(sequence, orders(sequence * 10..=sequence * 10 + 2)),
        );
        kill("ingest");
        kill(&format!(
            "{} I-{sequence} --key senior --reason why",
            if sequence % 3 == 0 {
                "reject"
            } else {
                "approve"
            }
        ));
    }
    site.run("approve I-1 --key senior --reason fine").exits(0);

    let states = Vec::from_iter(
        site.json("list")
            .as_array()
            .unwrap()
            .iter()
            .map(|request| request["state"].clone()),
    );
    assert_eq!(
        states,
        Vec::from_iter((1..=DELIVERIES).map(|sequence| if sequence % 3 == 0 {
            "rejected"
        } else {
            "published"
        }))
    );
    assert_eq!(
        (
            site.rows_on_main(),
            site.data_files().len(),
            site.refs().len()
        ),
        (21, 21, 1)
    );
    assert_eq!(
        [
            site.files("inbox"),
            site.files("state/scratch"),
            site.files("state/set-aside")
        ]
        .concat(),
        [""; 0]
    );
    site.run("audit verify").exits(0);
}

#[test]
fn an_interrupted_reading_of_media_is_finished_by_the_next_pass() {
    let site = Site::new();
    site.write("rules/endless.yar", ENDLESS_RULE);
    site.put("disk", &Parcel::new(1, orders(1..=4)));
    let reading = site.start("ingest disk");
    reading.busy_worker();
    reading.stop(Signal::KILL);
    fs::remove_file(site.path("rules/endless.yar")).unwrap();
    fs::remove_dir_all(site.path("disk")).unwrap();
    site.run("ingest")
        .exits(0)
        .prints("I-1 (orders, sequence 1) is pending");
}
