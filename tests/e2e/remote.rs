//! Tests commands that people run from another machine, through the server.

use serde_json::json;

use crate::support::{HEADER, Parcel, Site, eicar, orders, wait_until};

#[test]
fn reading_commands_print_the_same_through_a_server() {
    let site = Site::new();
    site.publish(&Parcel::new(1, orders(1..=20)));
    site.stage(&Parcel::new(3, orders(21..=30)));
    site.json("export orders revenue --by region --to partner --purpose p --key analyst");
    let served = site.serve();
    let lines = [
        ("auditor", "list"),
        ("auditor", "list --kind import --limit 1"),
        ("reviewer", "queue"),
        ("reviewer", "show I-2"),
        ("reviewer", "show E-1"),
        ("analyst", "show E-1"),
        ("reviewer", "approve --feed orders --clean --dry-run"),
        ("analyst", "metrics list"),
        ("analyst", "metrics show sales.revenue"),
        ("operator", "status"),
        ("auditor", "table list"),
        ("auditor", "table history sales.orders"),
        ("auditor", "trace sales.orders --where id=3,4"),
        ("auditor", "audit search --request I-1"),
        (
            "auditor",
            "audit search --feed orders --event staged --since 1d --format csv",
        ),
        ("auditor", "audit lineage"),
        ("auditor", "rescan"),
    ];
    for (person, line) in lines {
        for line in [line.to_owned(), format!("{line} --json")] {
            let local = site.run(&format!("{line} --key {person}")).exits(0).out;
            assert!(local.len() > 20, "{line}");
            assert_eq!(served.run(person, &line).exits(0).out, local, "{line}");
        }
    }
    site.write(
        "kept",
        served.run("auditor", "audit checkpoint").exits(0).out,
    );
    served
        .run("auditor", "audit verify --checkpoint ../kept")
        .exits(0)
        .prints("Verified");
    served
        .run("auditor", "audit evidence I-1 --out ../evidence")
        .exits(0);
    served
        .run("auditor", "audit report --out ../report")
        .exits(0);
    for folder in ["evidence", "report"] {
        site.run(&format!("verify {folder} --signer keys/site.pub"))
            .exits(0);
    }
}

#[test]
fn decisions_and_waivers_from_afar_bear_their_reviewers_own_signatures() {
    let site = Site::new();
    site.edit(
        "icelock.toml",
        "approvals = 1",
        "approvals = 1\npersonal_signatures = true",
    );
    site.stage(&Parcel::new(1, orders(1..=20)));
    site.put(
        "inbox",
        &Parcel::new(
            2,
            format!("{HEADER}30,north,1,C30,2024-01-01T00:00:00Z,{}\n", eicar()),
        ),
    );
    let rule = site.run("ingest --json").json()[0]["findings"][0]["rule"]
        .as_str()
        .unwrap()
        .to_owned();
    let served = site.serve();

    let refused = served
        .run("operator", "approve I-1 --reason mine --json")
        .exits(1)
        .json();
    assert_eq!(refused["state"], "pending");
    served
        .run("junior", "approve I-1 --reason fine --json")
        .exits(1)
        .says("there is no request I-1")
        .hides("pending");
    served
        .run(
            "senior",
            &format!(
                "approve I-1 --reason fine --digest sha256:{}",
                "0".repeat(64)
            ),
        )
        .exits(1);
    let approved = served.json("senior", "approve I-1 --reason `très bien`");
    assert_eq!(approved["state"], "published");
    assert_eq!(
        (
            &approved["decisions"][0]["reason"],
            &approved["decisions"][0]["signed_in"]
        ),
        (&json!("très bien"), &json!(null))
    );

    let waive = format!("waive I-2 --rule {rule} --reason harmless");
    served
        .run("senior", &waive)
        .exits(0)
        .says("Your waiver is signed");
    served.run("reviewer", "show I-2").hides("harmless\n");
    served.json("reviewer", &waive);
    // The watcher may be the process that checks the delivery again, so the test waits.
    wait_until("the new check", || site.state("I-2") == "pending");
    served.run("auditor", "show I-2").prints(": harmless\n");
    assert_eq!(
        served.json("reviewer", "reject I-2 --reason no")["state"],
        "rejected"
    );

    assert_eq!(
        served.json(
            "analyst",
            "export orders --by region --where `note!=a\\,b` --to partner --purpose p"
        )["id"],
        "E-1"
    );
    served.json("senior", "approve E-1 --reason fine");
    assert_eq!(
        served.json("reviewer", "approve E-1 --reason fine")["state"],
        "released"
    );
    served.json(
        "analyst",
        "export revenue --to partner --purpose p --format parquet --totals --by region",
    );
    assert_eq!(served.json("analyst", "withdraw E-2")["state"], "withdrawn");
    served
        .run("analyst", "export nothing --to partner --purpose p")
        .exits(1);
    site.run("audit verify").exits(0);
}

#[test]
fn what_cannot_be_done_from_afar_says_so() {
    let site = Site::new();
    let served = site.serve();
    served
        .run("senior", "ingest")
        .exits(2)
        .says("only on the site's own machine");
    served
        .run("stranger", "list")
        .exits(1)
        .says("belongs to no one");
    site.run(&format!("list --server {}", served.url))
        .exits(2)
        .says("a personal key is needed");
    let url = served.url.clone();
    drop(served);
    site.run(&format!("list --server {url} --key senior"))
        .exits(3)
        .says("does not answer");
}

#[test]
fn pages_follow_each_other_with_nothing_lost_or_repeated() {
    let site = Site::new();
    for n in 1..=5 {
        site.put("inbox", &Parcel::new(n, orders(n..=n)));
    }
    site.run("ingest").exits(0);
    let served = site.serve();
    let auditor = served.program("auditor");
    for (first, field, line) in [
        ("/api/v1/requests?limit=2", "id", "list"),
        (
            "/api/v1/audit/entries?feed=orders&limit=3",
            "position",
            "audit search --feed orders",
        ),
    ] {
        let mut next = Some(first.to_owned());
        let mut found = Vec::new();
        while let Some(path) = next {
            let page = auditor.get(&path).is(200);
            next = if page.headers.contains_key("link") {
                let (target, _) = page.header("link")[1..].split_once('>').unwrap();
                Some(target.to_owned())
            } else {
                None
            };
            found.splice(
                0..0,
                page.json()
                    .as_array()
                    .unwrap()
                    .iter()
                    .map(|item| item[field].clone()),
            );
        }
        assert!(found.len() >= 5);
        assert_eq!(
            found,
            Vec::from_iter(
                site.json(line)
                    .as_array()
                    .unwrap()
                    .iter()
                    .map(|item| item[field].clone())
            )
        );
    }
}
