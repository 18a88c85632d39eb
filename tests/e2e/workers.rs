//! Tests several processes that share one inbox. `tests/enclave` also stops and restarts the
//! servers under them.

use rustix::process::Signal;

use crate::support::{Parcel, Site, orders, wait_until};

#[test]
fn three_watchers_stage_each_delivery_once_and_in_order() {
    const DELIVERIES: u32 = 12;
    let site = Site::new();
    site.edit("icelock.toml", "[inbox]", "[inbox]\nscan_every = \"50ms\"");
    let workers = [
        site.start("serve"),
        site.start("serve"),
        site.start("serve"),
    ];
    for worker in &workers {
        worker.wait_for("Watching");
    }
    for sequence in 1..=DELIVERIES {
        site.put("inbox", &Parcel::new(sequence, orders(sequence..=sequence)));
    }
    wait_until("an empty inbox", || site.files("inbox").is_empty());
    for worker in workers {
        worker.stop(Signal::TERM).exits(0).hides("error");
    }

    let requests = site.json("list");
    let staged = requests.as_array().unwrap().iter().map(|request| {
        (
            request["sequence"].as_u64().unwrap(),
            request["state"].as_str().unwrap(),
        )
    });
    assert_eq!(
        Vec::from_iter(staged),
        Vec::from_iter((1..=u64::from(DELIVERIES)).map(|sequence| (sequence, "pending")))
    );
    assert_eq!(
        (site.data_files().len(), site.refs().len()),
        (DELIVERIES as usize, DELIVERIES as usize)
    );
    site.run("audit verify").exits(0);
}

#[test]
fn a_manifest_that_comes_twice_in_one_pass_is_a_duplicate() {
    for (folder, line) in [("inbox", "ingest"), ("disk", "ingest disk")] {
        let site = Site::new();
        let parcel = Parcel::new(1, orders(1..=4));
        for copy in ["a", "b"] {
            site.put(&format!("{folder}/{copy}"), &parcel);
        }
        let judged = site.json(line);
        assert_eq!(
            [&judged[0]["state"], &judged[1]["state"]],
            ["pending", "duplicate"]
        );
        assert_eq!(
            (
                site.files("inbox").len(),
                site.json("list").as_array().unwrap().len()
            ),
            (0, 2)
        );
    }
}
