//! Tests how `icelock serve` watches the inbox, reloads its configuration, stops and logs.

use rustix::process::Signal;

use crate::support::{ENDLESS_RULE, Parcel, Running, Site, icelock, orders};

#[test]
fn a_file_event_brings_a_pass_long_before_the_periodic_scan() {
    let site = Site::new();
    site.edit("icelock.toml", "[inbox]", "[inbox]\nscan_every = \"1h\"");
    site.write("inbox/early.txt", "");
    let service = site.start("serve --json");
    service.wait_for("early.txt");
    site.put("inbox", &Parcel::new(1, orders(1..=4)));
    service.wait_for("\"state\":\"pending\"");
    site.run("approve I-1 --key senior --reason fine").exits(0);
    let stopped = service.stop(Signal::TERM).exits(0).says("Stopped");
    assert_eq!(stopped.json()["id"], "I-1");
}

#[test]
fn a_broken_change_is_reported_once_and_the_last_good_configuration_stays() {
    let site = Site::new();
    site.edit("icelock.toml", "[inbox]", "[inbox]\nscan_every = \"50ms\"");
    let service = site.start("serve");
    service.wait_for("Watching");
    let breakages = [
        (
            "icelock.toml",
            "approvals = 1",
            "aprovals = 1",
            "unknown key `aprovals`",
        ),
        (
            "contracts/orders.yaml",
            "required: true",
            "required: maybe",
            "contracts/orders.yaml:12",
        ),
        (
            "contracts/orders.yaml",
            "WHERE placed_at",
            "WHERE plased_at",
            "the rule no_future cannot run",
        ),
        (
            "rules/starter.yar",
            "condition:",
            "conditio:",
            "rules/starter.yar:10",
        ),
    ];
    for ((file, good, bad, message), sequence) in breakages.into_iter().zip(1..) {
        site.edit(file, good, bad);
        service.wait_for(message);
        site.put("inbox", &Parcel::new(sequence, orders(sequence..=4)));
        service.wait_for(&format!("sequence {sequence}) is pending"));
        site.edit(file, bad, good);
    }
    site.edit("icelock.toml", "[\"operator\", \"trainee\"", "[\"trainee\"");
    service.wait_for("is now in force");
    site.put("inbox", &Parcel::new(5, orders(1..=4)));
    service.wait_for("I-5 (orders-5.sha256) is quarantined");
    let stopped = service.stop(Signal::INT).exits(0);
    assert_eq!(
        stopped
            .err
            .matches("the last good one stays in force")
            .count(),
        4,
        "{}",
        stopped.err
    );
}

#[test]
fn a_delivery_that_arrives_after_an_edit_is_judged_under_it_even_by_a_pass_that_began_before() {
    let edits = [
        (
            "icelock.toml",
            "[\"operator\", \"trainee\"",
            "[\"trainee\"",
            "is quarantined",
        ),
        (
            "rules/new.yar",
            "",
            "rule customer { strings: $c = \"C2\" condition: $c }",
            "is quarantined",
        ),
        ("icelock.toml", "[people]", "[people", "nothing is admitted"),
    ];
    for (file, before, after, outcome) in edits {
        let site = Site::new();
        site.edit("icelock.toml", "[inbox]", "[inbox]\nscan_every = \"1h\"");
        let service = Running::start(
            icelock(site.root(), "serve").env("ICELOCK_FAILPOINT", "stop listing the inbox"),
        );
        service.wait_until_stopped();
        if before.is_empty() {
            site.write(file, after);
        } else {
            site.edit(file, before, after);
        }
        site.put("inbox", &Parcel::new(1, orders(1..=4)));
        service.signal(Signal::CONT);
        service.wait_for(outcome);
        service.stop(Signal::TERM).exits(0).hides("is pending");
    }
}

#[test]
fn stopping_in_the_middle_of_a_delivery_holds_nothing_against_it() {
    let site = Site::new();
    site.write("rules/endless.yar", ENDLESS_RULE);
    site.put("inbox", &Parcel::new(1, orders(1..=4)));
    let service = site.start("serve");
    service.busy_worker();
    service.stop(Signal::TERM).exits(0);
    assert_eq!(site.state("I-1"), "checking");
    std::fs::remove_file(site.path("rules/endless.yar")).unwrap();
    site.run("ingest")
        .exits(0)
        .prints("I-1 (orders, sequence 1) is pending");
}

#[test]
fn the_log_holds_no_cell_value() {
    let site = Site::new();
    site.put(
        "inbox",
        &Parcel::new(1, orders(1..=4).replace("C2", "hunter2")),
    );
    for line in ["serve", "serve --json"] {
        let service = site.start(line);
        service.wait_for("is quarantined");
        service.stop(Signal::TERM).exits(0).hides("hunter2");
        site.put(
            "inbox",
            &Parcel::new(1, orders(1..=4).replace("C2", "hunter2")),
        );
    }
}
