//! Tests the service's metrics and readiness check, shipping the ledger, and notices.

use std::io::Read;
use std::net::TcpListener;
use std::os::unix::net::UnixDatagram;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{Parcel, Ran, Site, Visitor, eventually, icelock, orders, tool};

fn monitor(site: &Site, settings: &str) {
    site.edit(
        "icelock.toml",
        "[inbox]",
        &format!("[monitoring]\n{settings}\n[inbox]"),
    );
}

#[test]
fn the_figures_follow_what_happened_and_readiness_follows_the_inbox() {
    let site = Site::new();
    site.publish(&Parcel::new(1, orders(1..=4)));
    site.stage(&Parcel::new(4, orders(5..=8)));
    site.run("export nothing --to partner --purpose p --key analyst")
        .exits(1);
    let service = site.start("serve --monitor 127.0.0.1:0 --log-format json");
    let log = service.wait_for("Health and metrics");
    let url = log
        .split("metrics are at ")
        .nth(1)
        .unwrap()
        .split("/metrics")
        .next()
        .unwrap()
        .to_owned();
    let prometheus = Visitor {
        url,
        headers: Vec::new(),
    };
    prometheus
        .get("/metrics")
        .is(200)
        .shows("icelock_refusals_total{feed=\"orders\",check=\"contract\"} 0\n");

    site.put(
        "inbox",
        &Parcel::new(5, orders(9..=9).replace("C9", "hunter2")),
    );
    service.wait_for("is quarantined");
    let mut page = eventually("a pass", || {
        let page = prometheus.get("/metrics");
        if page.body.contains("\nicelock_pass_faults 0") {
            Some(page)
        } else {
            None
        }
    });
    for line in [
        "requests{kind=\"import\",channel=\"orders\",state=\"pending\"} 1",
        "staged_deliveries_total{feed=\"orders\"} 2",
        &format!(
            "staged_bytes_total{{feed=\"orders\"}} {}",
            orders(1..=4).len() + orders(5..=8).len()
        ),
        "refusals_total{feed=\"orders\",check=\"contract\"} 1",
        "missing_sequences{feed=\"orders\"} 3",
        "denials_total{action=\"export\"} 1",
        "table_rows{table=\"sales.orders\"} 4",
        "queue_age_seconds{kind=\"export\"} 0",
    ] {
        page = page.shows(&format!("\nicelock_{line}\n"));
    }
    site.write("page.txt", page.body);
    if let Some(mut promtool) = tool("promtool") {
        Ran::of(
            promtool
                .args(["check", "metrics"])
                .stdin(std::fs::File::open(site.path("page.txt")).unwrap()),
        )
        .exits(0);
    }

    prometheus.get("/readyz").is(200);
    std::fs::rename(site.path("inbox"), site.path("unmounted")).unwrap();
    prometheus.get("/readyz").is(503);
    prometheus.get("/healthz").is(200);
    prometheus.get("/api/v1/requests").is(404);
    let stopped = service.stop(Signal::TERM).exits(0).hides("hunter2");
    let lines = Vec::from_iter(
        stopped
            .err
            .lines()
            .map(|line| serde_json::from_str::<Value>(line).unwrap()),
    );
    assert!(lines.iter().any(|line| line["level"] == "error"
        && line["details"].is_string()
        && line["hint"].is_string()
        && line["time"].is_string()));
}

#[test]
fn the_file_gets_each_entry_once_and_its_checkpoint_shows_a_ledger_that_was_cut_back() {
    let site = Site::new();
    monitor(&site, "ledger_file = \"outbox/partner/ledger\"");
    site.run("list").exits(2).says("must not cross unreviewed");
    site.edit("icelock.toml", "outbox/partner/ledger", "log/ledger.jsonl");
    site.publish(&Parcel::new(1, orders(1..=4)));
    let earlier = site.bytes("state/ledger.db");
    site.write(
        "log/ledger.jsonl",
        site.read("log/ledger.jsonl") + "{\"half a li",
    );
    site.stage(&Parcel::new(2, orders(5..=8)));

    let shipped = site.read("log/ledger.jsonl");
    let (checkpoints, entries): (Vec<_>, Vec<_>) = shipped
        .lines()
        .filter(|line| *line != "{\"half a li")
        .partition(|line| line.starts_with("{\"checkpoint\""));
    assert_eq!(
        entries,
        site.sql("ledger", "SELECT body FROM entries ORDER BY position")
    );
    site.write(
        "note",
        serde_json::from_str::<Value>(checkpoints[1]).unwrap()["checkpoint"]
            .as_str()
            .unwrap(),
    );
    site.run("audit verify --checkpoint note").exits(0);
    site.write("state/ledger.db", earlier);
    site.run("audit verify --checkpoint note")
        .exits(1)
        .says("the ledger was cut back");
}

#[test]
fn syslog_gets_what_it_missed_while_it_was_down() {
    let site = Site::new();
    monitor(&site, "syslog = \"unix:log.socket\"");
    site.run("ingest").exits(0).says("cannot ship the ledger");
    let socket = UnixDatagram::bind(site.path("log.socket")).unwrap();
    site.run("ingest").exits(0).hides("cannot ship");
    let mut datagram = [0; 9000];
    let length = socket.recv(&mut datagram).unwrap();
    let first = String::from_utf8_lossy(&datagram[..length]);
    let (header, text) = first.split_once("]: ").unwrap();
    assert!(
        header.starts_with("<110>") && header.contains(" icelock["),
        "{first}"
    );
    assert!(text.starts_with("{\"format\":1,\"position\":0,"), "{first}");

    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    site.edit(
        "icelock.toml",
        "unix:log.socket",
        &format!("tcp://{}", server.local_addr().unwrap()),
    );
    let running = site.start("ingest");
    let mut stream = String::new();
    let mut lines = Vec::new();
    server
        .accept()
        .unwrap()
        .0
        .read_to_string(&mut stream)
        .unwrap();
    running.finish().exits(0);
    while let Some((length, rest)) = stream.clone().split_once(' ') {
        let (message, rest) = rest.split_at(length.parse().unwrap());
        lines.push(message.split_once(" ledger - ").unwrap().1.to_owned());
        stream = rest.to_owned();
    }
    assert!(lines.pop().unwrap().starts_with("{\"checkpoint\""));
    assert_eq!(
        lines,
        site.sql("ledger", "SELECT body FROM entries ORDER BY position")
    );
}

#[test]
fn the_command_is_told_once_of_each_request_that_needs_a_person() {
    let site = Site::new();
    site.stage(&Parcel::new(1, orders(1..=4)));
    monitor(
        &site,
        "notify = [\"sh\", \"-c\", \"test -z $SECRET && test -d pager && cat >> pager/told\"]",
    );
    site.put("inbox", &Parcel::new(2, orders(5..=8)));
    site.put(
        "inbox",
        &Parcel::new(3, orders(9..=9).replace("C9", "hunter2")),
    );
    site.run("ingest").exits(1).says("was not told of I-2");
    site.write("pager/told", "");
    Ran::of(icelock(site.root(), "ingest").env("SECRET", "x"))
        .exits(0)
        .hides("was not told");

    let service = site.start("serve");
    site.run("approve I-1 --key senior --reason fine").exits(0);
    site.run("export orders --to partner --purpose p --key analyst")
        .exits(0);
    let told = eventually("a notice", || {
        let told = site.read("pager/told");
        if told.contains("E-1") {
            Some(told)
        } else {
            None
        }
    });
    service.stop(Signal::TERM).exits(0);
    let told = told
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap())
        .map(|told| json!([told["id"], told["event"], told["failed"]]));
    assert_eq!(
        Value::from_iter(told),
        json!([
            ["I-2", "pending", []],
            ["I-3", "quarantined", ["contract"]],
            ["E-1", "pending", []]
        ])
    );
}
