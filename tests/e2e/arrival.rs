//! Tests deliveries whose files arrive in any order, slowly, or not at all.

use std::fs;
use std::time::SystemTime;

use serde_json::json;

use crate::support::{Parcel, Site, orders};

#[test]
fn a_delivery_is_judged_once_whatever_the_order_of_its_files() {
    let site = Site::new();
    let orders_of_arrival = [
        [0, 1, 2],
        [0, 2, 1],
        [1, 0, 2],
        [1, 2, 0],
        [2, 0, 1],
        [2, 1, 0],
    ];
    for (order, sequence) in orders_of_arrival.into_iter().zip(1..) {
        site.put(
            "sender",
            &Parcel::new(sequence, orders(sequence..=sequence)),
        );
        let names = site.files("sender");
        for (step, file) in order.into_iter().enumerate() {
            fs::rename(
                site.path("sender").join(&names[file]),
                site.path("inbox").join(&names[file]),
            )
            .unwrap();
            assert_eq!(
                site.json("ingest").as_array().unwrap().len(),
                usize::from(step == 2),
                "{order:?}"
            );
        }
    }
    assert_eq!(
        site.json("list --state pending").as_array().unwrap().len(),
        6
    );
    assert_eq!(site.json("list").as_array().unwrap().len(), 6);
    assert!(site.files("inbox").is_empty());
}

#[test]
fn a_file_that_is_short_or_not_yet_filled_is_still_arriving() {
    let site = Site::new();
    let content = orders(1..=4);
    site.put("inbox", &Parcel::new(1, content.clone()));
    for partial in [content.as_bytes()[..50].to_vec(), vec![0; content.len()]] {
        fs::write(site.path("inbox/orders-1.csv"), &partial).unwrap();
        // rsync gives a file its sender's time, which says nothing about when it arrived.
        fs::File::options()
            .write(true)
            .open(site.path("inbox/orders-1.csv"))
            .unwrap()
            .set_modified(SystemTime::UNIX_EPOCH)
            .unwrap();
        assert_eq!(site.json("ingest"), json!([]));
        let waiting = site.json("show I-1");
        assert_eq!(
            json!([waiting["state"], waiting["blocked_on"]]),
            json!(["checking", "waiting for orders-1.csv to match the manifest"])
        );
        assert!(!site.keeps(&partial));
    }
    site.write("inbox/orders-1.csv", content);
    let judged = site.json("ingest");
    assert_eq!(
        json!([judged[0]["id"], judged[0]["state"], judged[0]["blocked_on"]]),
        json!(["I-1", "pending", null])
    );
}

#[test]
fn a_delivery_that_stays_incomplete_is_quarantined_after_the_quiet_time() {
    let site = Site::new();
    site.put("inbox", &Parcel::new(1, orders(1..=4)));
    fs::remove_file(site.path("inbox/orders-1.csv")).unwrap();
    site.run("ingest")
        .exits(0)
        .says("I-1 (orders, sequence 1) is waiting for orders-1.csv to arrive");
    site.disable_quiet_time();
    assert_eq!(
        site.must_quarantine("checksum", "it is missing")["id"],
        "I-1"
    );
}

#[test]
fn a_request_whose_manifest_was_taken_away_does_not_wait_for_ever() {
    let site = Site::new();
    site.put("inbox", &Parcel::new(1, orders(1..=4)));
    fs::remove_file(site.path("inbox/orders-1.csv")).unwrap();
    site.run("ingest").exits(0);
    for name in &site.files("inbox") {
        fs::remove_file(site.path("inbox").join(name)).unwrap();
    }
    site.disable_quiet_time();
    site.must_quarantine("checksum", "it is missing");
}

#[test]
fn unclaimed_files_are_reported_then_moved_aside_and_never_lost() {
    let site = Site::new();
    site.write("inbox/notes.txt", "first");
    site.run("ingest")
        .exits(0)
        .says("no verified manifest lists notes.txt yet");
    assert_eq!(site.files("inbox"), ["notes.txt"]);
    site.disable_quiet_time();
    site.run("ingest").exits(0).says(
        "notes.txt has no verified manifest or signature, so it was moved to state/set-aside/",
    );
    site.write("inbox/notes.txt", "second");
    rustix::fs::mkfifoat(
        rustix::fs::CWD,
        site.path("inbox/pipe.sha256"),
        rustix::fs::Mode::RWXU,
    )
    .unwrap();
    site.run("ingest").exits(0);
    assert!(site.files("inbox").is_empty());
    let kept = site.files("state/set-aside");
    let notes = kept
        .iter()
        .filter(|name| name.ends_with("notes.txt"))
        .map(|name| site.read(&format!("state/set-aside/{name}")));
    assert_eq!(
        std::collections::BTreeSet::from_iter(notes),
        ["first".to_owned(), "second".to_owned()].into()
    );
    assert_eq!(
        (
            kept.len(),
            site.json("audit search --event set_aside")
                .as_array()
                .unwrap()
                .len()
        ),
        (3, 3)
    );
}

#[test]
fn a_file_that_came_long_before_its_manifest_is_found_again() {
    let site = Site::new();
    site.disable_quiet_time();
    site.write("inbox/orders-1.csv", orders(1..=4));
    site.run("ingest").exits(0).says("moved to");
    site.put("inbox", &Parcel::new(1, orders(1..=4)));
    fs::remove_file(site.path("inbox/orders-1.csv")).unwrap();
    assert_eq!(site.json("ingest")[0]["rows"], 4);
}

#[test]
fn deliveries_in_one_pass_are_taken_in_sequence_from_any_folder() {
    let site = Site::new();
    site.put("inbox/a", &Parcel::new(2, orders(5..=8)));
    site.put(
        "inbox/b/c",
        &Parcel {
            files: vec![("data/e\u{301}.csv".into(), orders(1..=4).into())],
            ..Parcel::new(1, "")
        },
    );
    fs::rename(
        site.path("inbox/b/c/data/e\u{301}.csv"),
        site.path("inbox/b/c/data/é.csv"),
    )
    .unwrap();
    let judged = site.json("ingest");
    assert_eq!(
        json!([
            judged[0]["sequence"],
            judged[1]["sequence"],
            judged[0]["findings"],
            judged[1]["findings"]
        ]),
        json!([1, 2, [], []])
    );
    assert!(site.files("inbox").is_empty());
}

#[test]
fn media_is_judged_at_once_and_left_untouched() {
    let site = Site::new();
    site.put("disk", &Parcel::new(1, orders(1..=4)));
    site.put("disk", &Parcel::new(2, orders(5..=8)));
    fs::remove_file(site.path("disk/orders-2.csv")).unwrap();
    site.write("disk/unlisted.csv", orders(9..=9));
    let before = site.files("disk");
    let judged = site
        .run("ingest disk --json")
        .exits(1)
        .says("unlisted.csv, so it was not loaded")
        .json();
    assert_eq!(
        json!([judged[0]["state"], judged[0]["rows"], judged[1]["state"]]),
        json!(["pending", 4, "quarantined"])
    );
    assert_eq!(site.files("disk"), before);

    site.run("ingest keys")
        .exits(1)
        .says("there is no delivery in keys");
    site.run("ingest nowhere").exits(2).says("nowhere");
}

#[test]
fn a_file_name_cannot_steer_the_terminal() {
    let site = Site::new();
    site.put(
        "inbox",
        &Parcel {
            files: vec![("a\u{1b}[2Jb.csv".into(), b"id\nx\n".to_vec())],
            ..Parcel::new(1, "")
        },
    );
    site.run("ingest")
        .exits(1)
        .says("a\\u{1b}[2Jb.csv")
        .hides("\u{1b}");
    site.run("show I-1").exits(0).hides("\u{1b}");
}

#[test]
fn a_corrected_resend_under_the_same_names_replaces_the_delivery_that_was_waiting() {
    let site = Site::new();
    site.put("inbox", &Parcel::new(1, orders(1..=4)));
    fs::remove_file(site.path("inbox/orders-1.csv")).unwrap();
    site.run("ingest").exits(0);
    site.put("inbox", &Parcel::new(1, orders(1..=5)));
    site.run("ingest")
        .exits(1)
        .says("another manifest took this one's name")
        .prints("I-2 (orders, sequence 1) is pending");
    assert_eq!(
        (site.json("ingest"), site.files("inbox").len()),
        (json!([]), 0)
    );
}

#[test]
fn a_manifest_that_lists_itself_is_refused_without_waiting() {
    let site = Site::new();
    let mut parcel = Parcel::new(1, orders(1..=4));
    parcel.files.push(("orders-1.sha256".into(), Vec::new()));
    site.put("inbox", &parcel);
    site.must_quarantine("checksum", "the manifest lists itself");
}
