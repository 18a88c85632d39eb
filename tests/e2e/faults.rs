//! Tests that icelock waits out and explains faults in its environment, and never holds them
//! against a delivery.

use std::fs;
use std::process::Command;
use std::time::Duration;

use icelock_base::Error;
use icelock_store::{Address, Database};
use rustix::process::Signal;

use crate::support::{ENDLESS_RULE, Parcel, Ran, Running, Site, icelock, orders, tool, wait_until};

/// Builds a command that runs icelock under another program, the `wrapper`.
fn under(mut wrapper: Command, site: &Site, line: &str) -> Command {
    let own = icelock(site.root(), line);
    wrapper
        .arg(own.get_program())
        .args(own.get_args())
        .current_dir(site.root());
    wrapper
}

/// Runs a shell script in a mount namespace of its own, with the path of icelock as `$1`.
fn with_mounts(site: &Site, script: &str) -> Option<Ran> {
    let mut unshare = tool("unshare")?;
    unshare.args(["--map-root-user", "--mount", "sh", "-c", script, "sh"]);
    Some(Ran::of(&mut under(unshare, site, "")))
}

#[test]
fn a_full_disk_is_waited_out() {
    let site = Site::embedded();
    site.publish(&Parcel::new(1, orders(1..=4)));
    site.put(
        "inbox",
        &Parcel::new(
            2,
            orders(5..=8).replace("Z,\n", &format!("Z,{}\n", "x".repeat(200_000))),
        ),
    );
    // Each round has a little more room, so the disk fills at another step each time.
    let script = r#"mv state kept; mkdir state; mount -t tmpfs -o size=16m none state; cp -a kept/. state
        for room in $(seq 0 60 2400); do
            cat /dev/zero > state/filler 2>/dev/null; truncate -s -${room}K state/filler
            "$1" ingest; ended=$?; rm state/filler
            [ $ended = 0 ] && break
            [ $ended = 3 ] || exit 1
            "$1" status || exit 1
        done
        "$1" ingest && "$1" approve I-2 --key senior --reason fine && "$1" table maintain && "$1" audit verify &&
        "$1" list --json && ! find inbox state/scratch -type f | grep ."#;
    let Some(ran) = with_mounts(&site, script) else {
        return;
    };
    let ran = ran
        .exits(0)
        .prints("I-2 (orders, sequence 2) is published")
        .hides("quarantined")
        .hides("I-3");
    let ran = ran
        .prints("Faults of the last pass")
        .prints("No space left on device");
    assert!(ran.err.matches("error: ").count() > 5, "{}", ran.err);
}

#[test]
fn a_release_to_a_read_only_destination_waits_and_shows_in_status() {
    let site = Site::new();
    site.publish(&Parcel::new(1, orders(1..=4)));
    site.ask("orders");
    site.json("approve E-1 --key senior --reason fine");
    let script = r#"mount --bind -o ro outbox/partner outbox/partner && "$1" approve E-1 --key reviewer --reason fine"#;
    let Some(ran) = with_mounts(&site, script) else {
        return;
    };
    ran.exits(3)
        .says("approved, but not carried out yet")
        .says("Read-only file system");
    site.run("status")
        .exits(0)
        .prints("E-1")
        .prints("Read-only file system");
    assert_eq!(
        site.json("status --key trainee")
            .to_string()
            .matches("E-1")
            .count(),
        0
    );

    site.run("ingest").exits(0);
    assert_eq!(
        (site.state("E-1"), site.files("outbox").len()),
        ("released".to_owned(), 4)
    );
    site.run("status").exits(0).hides("E-1").hides("Faults");
    site.run("audit verify").exits(0);
}

#[test]
fn a_locked_database_is_waited_out_by_serve_and_shows_in_status() {
    let sites = ["ledger", "catalog"].map(|name| {
        let site = Site::embedded();
        site.edit("icelock.toml", "[inbox]", "[inbox]\nscan_every = \"200ms\"");
        let service = site.start("serve --listen 127.0.0.1:0");
        site.put("inbox", &Parcel::new(1, orders(1..=4)));
        service.wait_for("is pending");
        wait_until("an empty inbox", || {
            site.sql("ledger", "SELECT kind FROM intents").is_empty()
        });
        let file = Address::File {
            path: site.path(&format!("state/{name}.db")),
            has_log: name == "ledger",
        };
        let mut other = Database::connect(file, Error::fault).unwrap();
        other.begin_writing(name).unwrap();
        site.put("inbox", &Parcel::new(2, orders(5..=8)));
        (site, service, other)
    });
    for (site, service, other) in sites {
        service.wait_for("database is locked");
        site.run("status").exits(0).prints("database is locked");
        drop(other);
        service.wait_for("I-2 (orders, sequence 2) is pending");
        service.stop(Signal::TERM).exits(0).hides("quarantined");
        site.run("audit verify").exits(0);
    }
}

#[test]
fn a_clock_that_is_stepped_back_only_delays() {
    let site = Site::new();
    site.stage(&Parcel::new(1, orders(1..=4)));
    site.put("inbox", &Parcel::new(2, orders(5..=8)));
    for line in ["ingest", "approve I-1 --key senior --reason fine"] {
        let Some(mut faketime) = tool("faketime") else {
            return;
        };
        faketime
            .args(["--exclude-monotonic", "-f", "-10m"])
            .env("NO_FAKE_STAT", "1");
        Ran::of(&mut under(faketime, &site, line))
            .exits(3)
            .says("clock")
            .hides("quarantined");
    }
    let status = &site.json("status")[0];
    for waiting in [&status["arriving"][0], &status["held_up"][0]] {
        assert!(
            waiting["blocked_on"].as_str().unwrap().contains("clock"),
            "{status:#}"
        );
    }
    site.run("ingest").exits(0);
    assert_eq!(
        [site.state("I-1"), site.state("I-2")],
        ["published", "pending"]
    );
    site.run("audit verify").exits(0);
}

#[test]
fn a_file_that_is_rewritten_while_it_is_read_is_read_again() {
    let site = Site::new();
    let content = orders(1..=4);
    site.disable_quiet_time();
    site.put("inbox", &Parcel::new(1, content.clone()));
    let reading = stalled_ingest(&site);
    fs::write(site.path("inbox/orders-1.csv"), &content[..50]).unwrap();
    reading
        .stop(Signal::CONT)
        .exits(0)
        .says("waiting for orders-1.csv");
    assert!(!site.keeps(&content.as_bytes()[..50]));
    site.run("status")
        .exits(0)
        .prints("waiting for orders-1.csv to match the manifest");

    fs::write(site.path("inbox/orders-1.csv"), &content).unwrap();
    site.run("ingest")
        .exits(0)
        .prints("I-1 (orders, sequence 1) is pending");
    assert_eq!(site.stored_rows("I-1").len(), 4);
}

/// Starts an `ingest`, and waits until it has listed the inbox and is suspended in its first
/// delivery.
fn stalled_ingest(site: &Site) -> Running {
    let reading = Running::start(
        icelock(site.root(), "ingest").env("ICELOCK_FAILPOINT", "stop reading orders-1.csv"),
    );
    reading.wait_until_stopped();
    reading
}

#[test]
fn time_spent_on_one_delivery_is_not_held_against_the_next() {
    let site = Site::new();
    site.edit("icelock.toml", "quiet_time = \"1h\"", "quiet_time = \"8s\"");
    site.put("inbox", &Parcel::new(1, orders(1..=4)));
    site.put("inbox", &Parcel::new(2, orders(5..=8)));
    site.remove("inbox/orders-2.csv");
    let reading = stalled_ingest(&site);
    std::thread::sleep(Duration::from_secs(8));
    site.write("inbox/orders-2.csv", orders(5..=8));
    reading
        .stop(Signal::CONT)
        .exits(0)
        .says("waiting for orders-2.csv");
    site.run("ingest")
        .exits(0)
        .prints("I-2 (orders, sequence 2) is pending");
}

#[test]
fn a_file_stays_for_a_manifest_that_came_while_it_was_judged() {
    let site = Site::new();
    let first = Parcel::new(1, orders(1..=4));
    let mut second = Parcel::new(2, orders(5..=8));
    second.files.extend(first.files.clone());
    site.put("inbox", &first);
    let reading = stalled_ingest(&site);
    site.write("inbox/orders-2.sha256", second.manifest());
    site.write(
        "inbox/orders-2.sha256.sig",
        site.sign(second.signer, &second.manifest()),
    );
    reading
        .stop(Signal::CONT)
        .exits(0)
        .prints("I-1 (orders, sequence 1) is pending");
    site.write("inbox/orders-2.csv", orders(5..=8));
    site.run("ingest")
        .exits(0)
        .prints("I-2 (orders, sequence 2) is pending: 8 rows");
    assert_eq!(site.files("inbox"), [""; 0]);
}

#[test]
fn a_fault_stays_in_status_while_its_request_rests() {
    let site = Site::new();
    site.edit("icelock.toml", "[inbox]", "[inbox]\nscan_every = \"50ms\"");
    site.publish(&Parcel::new(1, orders(1..=4)));
    site.ask("orders");
    site.json("approve E-1 --key senior --reason fine");
    fs::remove_dir_all(site.path("outbox/partner")).unwrap();
    site.write("outbox/partner", "in the way");
    site.run("approve E-1 --key reviewer --reason fine")
        .exits(3);
    let service = site.start("serve --listen 127.0.0.1:0");
    service.wait_for("outbox/partner");
    std::thread::sleep(Duration::from_millis(500));
    service.stop(Signal::TERM).exits(0);
    site.run("status")
        .exits(0)
        .prints("Faults of the last pass");
}

#[test]
fn a_slow_delivery_holds_up_no_other_feed_even_of_its_own_table() {
    let site = Site::new();
    site.edit(
        "icelock.toml",
        "table = \"sales.returns\"",
        "table = \"sales.orders\"\npartition_by = [\"month(placed_at)\"]",
    );
    site.publish(&Parcel::new(1, orders(1..=4)));
    site.edit("icelock.toml", "[inbox]", "[inbox]\nscan_every = \"1h\"");
    site.write(
        "rules/endless.yar",
        ENDLESS_RULE.replace("condition:", "condition: filesize > 1000 and"),
    );
    let small = |sequence| {
        Parcel::new(sequence, orders(5..=5 + sequence))
            .header("orders", "returns")
            .signed_by("outsider")
    };
    site.put("inbox", &Parcel::new(9, orders(10..=90)));
    site.put("inbox", &small(1));
    let service = site.start("serve --listen 127.0.0.1:0");
    service.wait_for("(returns, sequence 1) is pending");
    site.put("inbox", &small(2));
    service.wait_for("(returns, sequence 2) is pending");
    service.stop(Signal::TERM).exits(0);
    assert_eq!(site.state("I-2"), "checking");
}

#[test]
fn maintenance_removes_what_a_dead_process_left_while_another_lives() {
    let site = Site::embedded();
    let service = site.start("serve --listen 127.0.0.1:0");
    site.put("inbox", &Parcel::new(1, orders(1..=4)));
    service.wait_for("is pending");
    for name in ["old", "fresh"] {
        site.write(&format!("state/scratch/{name}"), "");
    }
    let old = fs::File::open(site.path("state/scratch/old")).unwrap();
    old.set_modified(std::time::SystemTime::UNIX_EPOCH).unwrap();
    site.run("table maintain").exits(0);
    assert_eq!(site.files("state/scratch"), ["fresh"]);
}
