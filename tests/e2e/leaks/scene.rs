//! Builds a site that has every marker in its place, and a request in every state.

use std::ops::RangeInclusive;

use serde_json::json;

use super::markers::{LEVELS, Viewer};
use crate::support::{HEADER, Parcel, Served, Site, icelock, wait_until};

const SETTINGS: &str = r#"
[monitoring]
ledger_file = "logs/ledger.jsonl"
notify = ["tee", "-a", "ROOT/logs/notices"]

[feeds.fixes]
contract = "contracts/orders.yaml"
table = "sales.orders"
label = "CONFIDENTIAL"
signers = ["operator0", "operator1", "operator2", "operator3"]
partition_by = ["month(placed_at)"]
mode = "upsert"
readers = ["reader0", "reader1", { name = "reader2", where = "id <> 31" }, "reader3"]

[feeds.notices]
contract = "contracts/notices.yaml"
table = "sales.notices"
label = "INTERNAL"
signers = ["operator", "operator0", "operator1", "operator2", "operator3"]

[feeds.codes]
contract = "contracts/codes.yaml"
table = "sales.codes"
label = "RESTRICTED"
signers = ["both"]

[feeds.night]
contract = "contracts/night.yaml"
tables = { shops = "night.shops", tills = "night.tills" }
label = "CONFIDENTIAL"
signers = ["operator"]
max_rejected_rows = 2

[destinations]
# No viewer's approval is the last for these.
slow = { path = "outbox/slow", label = "INTERNAL", approvals = 5 }
high = { path = "outbox/high", label = "RESTRICTED", approvals = 3, raw_tables = true }
hasty = { path = "outbox/hasty", label = "INTERNAL", expires_after = "1s" }
jammed = { path = "outbox/jammed", label = "INTERNAL" }
"#;

const CODES: &str = include_str!("../support/codes.yaml");

const NIGHT: &str = r"apiVersion: v3.1.0
schema:
  - name: shops
    properties:
      - {name: shop, logicalType: string}
  - name: tills
    properties:
      - {name: till, logicalType: integer}
      - name: secret
        logicalType: string
        classification: RESTRICTED
        logicalTypeOptions: {pattern: '^(zq_s[e]cond_table|zq_rejecting_pattern)$'}
";

/// The metric file. Each of its first four dimensions shows the notes of a different range of rows.
const METRICS: &str = r#"name: sales
table: sales.orders
label: INTERNAL
disclosure: {min_units: 3, unit: row}
joins:
  - {name: codes, table: sales.codes, on: {region: code}}
row_filters:
  - {destinations: [partner, slow], people: [agent1, agent2, agent3], where: "note <> 'zq_row_filter'"}
dimensions:
  - {name: first, expr: CASE WHEN id <= 10 THEN note END}
  - {name: second, expr: CASE WHEN id BETWEEN 11 AND 20 THEN note END}
  - {name: third, expr: CASE WHEN id BETWEEN 21 AND 30 THEN note END}
  - {name: fourth, expr: CASE WHEN id = 31 THEN note END}
  - {name: meaning, join: codes, expr: meaning}
  - {name: card}
  - {name: year, expr: "date_part('year', placed_at)"}
  - {name: tag, expr: "concat('zq_', 'reported')", label: RESTRICTED}
metrics:
  - {name: orders, agg: count}
  - {name: zq_metric, agg: count, label: RESTRICTED}
  - {name: middle, agg: median, expr: amount}
reports:
  - name: notes
    destination: slow
    purpose: planning
    period: year
    where: ["year={year}"]
    tables: [{name: all, metrics: [orders, middle]}, {name: few, metrics: [orders], by: [fourth]}]
  - name: zq_report_name
    destination: high
    purpose: planning
    period: year
    where: ["year={year}"]
    tables: [{name: all, metrics: [zq_metric]}, {name: tags, metrics: [zq_metric], by: [tag]}]
"#;

/// Creates a site that has every viewer, and the feeds, destinations and metrics that [`populate`]
/// needs.
pub fn site() -> Site {
    let site = Site::new();

    let mut people = "[people]\n".to_owned();
    let mut agents = String::new();
    for viewer in Viewer::all() {
        let name = viewer.name();
        let role = viewer.role;
        let clearance = LEVELS[viewer.level];
        site.make_key(&name);
        people += &format!(
            "{name} = {{ key = 'keys/{name}.pub', roles = ['{role}'], clearance = '{clearance}' \
             }}\n"
        );
        if role == "agent" {
            agents += &format!(
                "[agents.{name}]\ntools = {:?}\ncalls_per_minute = 1000\n",
                super::calls::TOOLS
            );
        }
    }
    people +=
        "stranger = { key = 'keys/stranger.pub', roles = ['auditor'], clearance = 'RESTRICTED' }\n";
    site.edit("icelock.toml", "[people]\n", &people);

    let settings = SETTINGS.replace("ROOT", site.root().to_str().unwrap());
    site.write(
        "icelock.toml",
        site.read("icelock.toml") + &settings + &agents,
    );
    site.write("contracts/codes.yaml", CODES);
    site.write("contracts/notices.yaml", CODES);
    site.write("contracts/night.yaml", NIGHT);
    site.write("metrics/sales.yaml", METRICS);
    site.edit(
        "contracts/orders.yaml",
        r"'^C\d+$'",
        r"'^(C\d+|zq_c[a]rd|zq_pattern)$'",
    );
    site.edit(
        "contracts/orders.yaml",
        "customProperties:\n",
        "customProperties:\n  - {property: recordElement, value: row}\n",
    );

    site.write("logs/notices", "");
    site.run("init").exits(0);
    site
}

/// Plants the markers and opens the requests. The running service does all the work that it
/// normally would, so that its log holds everything that it would normally say.
pub fn populate(site: &Site, served: &Served<'_>) {
    deliver_sound_files(site);
    deliver_bad_files(site);
    ask_for_exports(site);
    ask_for_changes(site);
    deliver_stray_lines(site);
    deliver_several_tables(site);
    query_and_ask_for_an_erasure(site);

    // A denied command and a call to a tool put what was typed on the ledger.
    site.run("trace sales.zq_denial --where id=1 --key stranger")
        .exits(1);
    site.edit("icelock.toml", "stranger = ", "# stranger = ");
    served.program("agent3").post(
        "/api/v1/tools/describe_metric",
        json!({ "metric": "zq_call" }),
    );

    site.write("inbox/zq_stray.csv", "a\n");
    site.disable_quiet_time();
    wait_until("the stray file to be set aside", || {
        !site.path("inbox/zq_stray.csv").exists()
    });

    // Once policy changes need review, an edit of the contract becomes a pending change.
    site.edit(
        "icelock.toml",
        "policy_changes = false",
        "policy_changes = true",
    );
    site.run("init").exits(0);
    site.edit(
        "contracts/orders.yaml",
        "zq_pattern",
        "zq_pattern|zq_new_pattern",
    );
    site.run("init").exits(0);

    // An export stays approved for as long as its folder cannot be written.
    let jammed = open_request(
        site,
        "export orders --to jammed --purpose planning --key analyst2",
    );
    std::fs::remove_dir_all(site.path("outbox/jammed")).unwrap();
    site.write("outbox/jammed", "");
    site.json(&format!("approve {jammed} --key senior --reason fine"));
    site.run(&format!("approve {jammed} --key reviewer --reason fine"));
}

fn deliver_sound_files(site: &Site) {
    let notes = [
        (1..=10, "zq_released"),
        (11..=20, "zq_pending"),
        (21..=30, "zq_withdrawn"),
        (31..=31, "zq_withheld"),
    ];
    let mut all = HEADER.to_owned()
        + &notes.map(|(ids, note)| rows(ids, note)).concat()
        + &rows(33..=40, "plain");
    all += "32,o'hare,1.50,zq_card,2024-01-15T12:00:00Z,zq_was\n";
    let first = named_parcel("zq_file", "orders", 1, all);
    publish(site, &first);
    assert_eq!(
        site.state(&deliver(
            site,
            &Parcel {
                name: "again".to_owned(),
                ..first
            }
        )),
        "duplicate"
    );
    let codes = "code,meaning\nnorth,land\nsouth,land\no'hare,zq_joined\n";
    publish(
        site,
        &named_parcel("codes", "codes", 1, codes).signed_by("both"),
    );

    deliver(
        site,
        &named_parcel(
            "waiting",
            "orders",
            2,
            HEADER.to_owned() + &rows(41..=42, "zq_cell"),
        ),
    );
    let correction = HEADER.to_owned() + &rows(32..=32, "zq_correction");
    deliver(
        site,
        &named_parcel("correction", "fixes", 1, correction).signed_by("operator3"),
    );
    let unwanted = deliver(
        site,
        &named_parcel(
            "unwanted",
            "orders",
            3,
            HEADER.to_owned() + &rows(43..=43, "plain"),
        ),
    );
    site.json(&format!(
        "reject {unwanted} --key senior --reason zq_remark --message zq_for_sender"
    ));

    publish(
        site,
        &named_parcel("notice", "notices", 1, "code,meaning\na,plain\n"),
    );
    let mistaken = publish(
        site,
        &named_parcel("mistaken", "notices", 2, "code,meaning\nb,plain\n"),
    );
    let retraction = open_request(
        site,
        &format!("retract {mistaken} --key auditor --reason mistaken"),
    );
    site.json(&format!("approve {retraction} --key senior --reason fine"));
    let spill = publish(
        site,
        &named_parcel("spill", "notices", 3, "code,meaning\nc,zq_purged\n"),
    );
    site.run(&format!("show {spill} --key senior"))
        .prints("zq_purged");
    site.carry_out(&open_request(
        site,
        &format!("purge {spill} --key auditor --reason spill"),
    ));
}

fn deliver_bad_files(site: &Site) {
    let parcels = [
        named_parcel(
            "values",
            "orders",
            4,
            format!("{HEADER}50,north,zq_bad_amount,zq_bad_card,2024-01-15T12:00:00Z,\n"),
        ),
        named_parcel(
            "header",
            "orders",
            5,
            HEADER.replace("note", "note,zq_header") + &rows(51..=51, "plain,x"),
        ),
        named_parcel("zq_above_its_feed", "notices", 4, "code,meaning\nd,plain\n")
            .header("INTERNAL", "CONFIDENTIAL"),
        named_parcel("zq_unknown_signer", "notices", 5, "code,meaning\ne,plain\n")
            .signed_by("unknown"),
    ];
    site.make_key("unknown");
    for parcel in parcels {
        assert_eq!(site.state(&deliver(site, &parcel)), "quarantined");
    }
}

/// Delivers files with text outside their rows. Such text belongs to no column, so no label says
/// who may see it.
fn deliver_stray_lines(site: &Site) {
    let files = [
        (
            "title.csv",
            format!("{}{HEADER}", rows(70..=70, "zq_title")),
        ),
        (
            "total.csv",
            format!("{HEADER}{}Total,zq_trailer\n", rows(71..=72, "plain")),
        ),
        ("tags.xml", "<rows><zq_markup></rows>".to_owned()),
    ];
    let files = Vec::from_iter(files.map(|(name, content)| (name.to_owned(), content.into())));
    let id = deliver(
        site,
        &Parcel {
            files,
            ..named_parcel("stray", "orders", 6, "")
        },
    );
    site.run(&format!("show {id}"))
        .prints("above the header")
        .prints("has 2 fields")
        .prints("well-formed");
}

/// Delivers two tables with two bad rows. The delivery is rejected and then reopened.
fn deliver_several_tables(site: &Site) {
    let tills = "till,secret\n1,zq_second_table\nzq_set_aside,\n3,zq_rejected_secret\n";
    let files = [("shops.csv", "shop\nplain\n"), ("tills.csv", tills)];
    let files = Vec::from_iter(files.map(|(name, content)| (name.to_owned(), content.into())));
    let id = deliver(
        site,
        &Parcel {
            files,
            ..named_parcel("night", "night", 1, "")
        },
    );
    site.json(&format!("reject {id} --key senior --reason no"));
    site.run(&format!("reopen {id} --key senior --reason zq_reopening"));
    wait_until("the reopened delivery", || site.state(&id) == "pending");
}

fn query_and_ask_for_an_erasure(site: &Site) {
    let query = |table: &str, marker: &str, options: &str| {
        let sql = format!("SELECT id FROM {table} WHERE card = '{marker}'");
        assert!(
            icelock(site.root(), &format!("sql {options}"))
                .arg(sql)
                .output()
                .unwrap()
                .status
                .success()
        );
    };
    query("sales.orders", "zq_query", "--key reader3");
    query("staged", "zq_attached", "--request I-4 --key senior");
    site.json("erase sales.orders --where card=zq_key --block --key auditor --reason asked");
}

fn ask_for_exports(site: &Site) {
    let ask = |question: &str| {
        open_request(
            site,
            &format!("export orders {question} --purpose planning --key analyst2"),
        )
    };
    site.release(&ask("--by first --to partner"));
    let pending = ask("--by second --to slow");
    site.json(&format!(
        "approve {pending} --key senior --reason zq_reason"
    ));
    site.json(&format!(
        "withdraw {} --key analyst2",
        ask("--by third --to slow")
    ));
    ask("--by fourth --to slow");
    ask("--by meaning --to slow");
    site.json(&format!(
        "reject {} --key senior --reason no",
        ask("--to slow")
    ));
    let hasty = ask("--to hasty");
    wait_until("the export to expire", || site.state(&hasty) == "expired");
    site.json("export zq_metric --where card!=zq_where --to high --purpose zq_purpose --key both");

    site.json("table export sales.orders --to high --purpose copy --key auditor");
    site.json("feed receipt orders --to slow --key operator");
    site.json("audit report --to slow --purpose return --key auditor");
    site.json("report run zq_report_name --period 2024 --key both");
    site.json(&format!("comment {pending} zq_question --key senior"));
    site.json("comment I-4 zq_answer --key operator");
    site.json("table hold sales.orders --name case --for 1d --reason zq_hold --key auditor");
}

fn ask_for_changes(site: &Site) {
    let spill = HEADER.to_owned() + &rows(60..=60, "zq_concealed");
    let spill = deliver(
        site,
        &named_parcel("returned", "returns", 1, spill).signed_by("outsider"),
    );
    site.run(&format!("show {spill} --key senior"))
        .prints("zq_concealed");
    site.json(&format!("purge {spill} --key auditor --reason spill"));

    // A delivery stays in the state `checking` for as long as a change to its table is pending.
    site.write(
        "contracts/notices.yaml",
        CODES.to_owned() + "      - {name: more, logicalType: string}\n",
    );
    site.run("init").exits(0);
    site.put(
        "inbox",
        &named_parcel("early", "notices", 6, "code,meaning,more\nf,plain,plain\n"),
    );
    wait_until("the delivery to wait", || {
        site.json("list --state checking")[0]["blocked_on"].is_string()
    });
}

/// Returns CSV rows for the orders contract, without a header, that all have the same note.
fn rows(ids: RangeInclusive<u32>, note: &str) -> String {
    let mut csv = String::new();
    for id in ids {
        csv += &format!(
            "{id},{},1.50,C{id},2024-01-15T12:00:00Z,{note}\n",
            ["south", "north"][id as usize % 2]
        );
    }
    csv
}

/// Makes a delivery for `feed` whose manifest and only file are both called `name`.
fn named_parcel(name: &str, feed: &str, sequence: u32, content: impl Into<Vec<u8>>) -> Parcel {
    let files = vec![(format!("{name}.csv"), content.into())];
    Parcel {
        name: name.to_owned(),
        files,
        ..Parcel::new(sequence, "").header("orders", feed)
    }
}

/// Puts a parcel into the inbox, waits until the service has checked it, and returns the id of its
/// request.
fn deliver(site: &Site, parcel: &Parcel) -> String {
    let id = format!(
        "I-{}",
        site.json("list --kind import").as_array().unwrap().len() + 1
    );
    site.put("inbox", parcel);
    wait_until(&parcel.name, || {
        let shown = site.run(&format!("show {id} --json"));
        shown.status == Some(0) && shown.json()["state"] != "checking"
    });
    id
}

fn publish(site: &Site, parcel: &Parcel) -> String {
    let id = deliver(site, parcel);
    assert_eq!(
        site.json(&format!("approve {id} --key senior --reason fine"))["state"],
        "published"
    );
    id
}

/// Runs a command that opens a request, and returns the request's id.
fn open_request(site: &Site, line: &str) -> String {
    site.json(line)["id"].as_str().unwrap().to_owned()
}
