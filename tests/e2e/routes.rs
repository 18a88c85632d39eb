//! Tests every route as every role, with too low a clearance, and without credentials.

use std::collections::BTreeSet;

use serde_json::json;

use crate::support::{Parcel, Site, orders};

/// The people who call each route. `junior` is a reviewer and `intern` is an auditor, and both are
/// cleared below the feed's label.
const CALLERS: [&str; 8] = [
    "nobody", "operator", "reviewer", "analyst", "auditor", "agent", "junior", "intern",
];
const SECRETS: [&str; 4] = ["I-2", "I-3", "orders-1.csv", "sales.orders"];

const ALL: [u16; 8] = [200; 8];
const SIGNED_IN: [u16; 8] = [401, 200, 200, 200, 200, 200, 200, 200];
const OF_THE_FEED: [u16; 8] = [401, 200, 200, 404, 200, 404, 404, 404];
const AUDITORS: [u16; 8] = [401, 403, 403, 403, 200, 403, 403, 200];
const CLEARED_AUDITORS: [u16; 8] = [401, 403, 403, 403, 200, 403, 403, 404];
const NOT_FOUND: [u16; 8] = [401, 404, 404, 404, 404, 404, 404, 404];
const REFUSED: [u16; 8] = [401, 403, 403, 404, 403, 404, 404, 404];
const REDIRECTED: [u16; 8] = [401, 303, 303, 303, 303, 303, 303, 303];
const FORBIDDEN: [u16; 8] = [401, 403, 403, 403, 403, 403, 403, 403];
const NO_ONE: [u16; 8] = [401; 8];

#[test]
fn each_route_answers_each_caller_as_the_roles_allow() {
    let site = Site::new();
    let more = "agent = { key = \"keys/outsider.pub\", roles = [\"agent\"], clearance = \"RESTRICTED\" }
        intern = { key = \"keys/stranger.pub\", roles = [\"auditor\"], clearance = \"INTERNAL\" }\n#";
    site.edit("icelock.toml", "outsider = ", more);
    site.edit(
        "icelock.toml",
        "signers = [\"outsider\"]",
        "signers = [\"both\"]",
    );
    for (from, to) in [("outsider", "agent"), ("stranger", "intern")] {
        std::fs::copy(site.path(from), site.path(to)).unwrap();
    }
    site.publish(&Parcel::new(1, orders(1..=20)));
    site.edit("icelock.toml", "approvals = 1", "approvals = 2");
    let digests = [2, 3, 4].map(|n| {
        site.json(&format!(
            "show {}",
            site.stage(&Parcel::new(n, orders(n * 30..=n * 30 + 5)))
        ))["digest"]
            .clone()
    });
    let form = |prefix: &str, n: usize| {
        format!(
            "verdict=approve&reason=fine&{prefix}{}",
            digests[n].as_str().unwrap()
        )
    };
    let sending = json!({ "destination": "partner", "purpose": "p" }).to_string();
    let waiver = json!({ "rule": "r", "file": digests[0], "reason": "r", "signed": { "salt": "", "signature": "" } });
    let none = String::new;
    let table = [
        ("GET /health", none(), ALL),
        ("GET /assets/style.css", none(), ALL),
        ("GET /assets/icon.svg", none(), ALL),
        ("GET /assets/passkey.js", none(), ALL),
        ("GET /passkey", none(), SIGNED_IN),
        (
            "POST /passkey",
            none(),
            [401, 400, 400, 400, 400, 400, 400, 400],
        ),
        ("GET /decisions", none(), REDIRECTED),
        ("GET /requests/{id}/query", none(), REDIRECTED),
        (
            "GET /requests/{id}/signing",
            none(),
            [401, 303, 303, 404, 303, 404, 404, 404],
        ),
        (
            "POST /requests/{id}/signing",
            none(),
            [401, 400, 400, 404, 400, 404, 404, 404],
        ),
        (
            "POST /requests/{id}/comments",
            "text=t".to_owned(),
            [401, 303, 303, 404, 403, 404, 404, 404],
        ),
        (
            "POST /api/v1/requests/{id}/comments",
            json!({ "text": "t" }).to_string(),
            [401, 200, 200, 404, 403, 404, 404, 404],
        ),
        (
            "POST /requests/{id}/waiver",
            format!("rule=r&reason=r&file={}", digests[0].as_str().unwrap()),
            REFUSED,
        ),
        (
            "POST /requests/{id}/reopening",
            "reason=r".to_owned(),
            REFUSED,
        ),
        (
            "POST /requests/{id}/retraction",
            "reason=r".to_owned(),
            REFUSED,
        ),
        (
            "POST /tables/{table}/holds",
            "name=kept&for=1d&reason=r".to_owned(),
            [401, 403, 403, 404, 303, 404, 404, 404],
        ),
        (
            "POST /tables/{table}/lifting",
            "hold=unknown&reason=r".to_owned(),
            REFUSED,
        ),
        ("GET /api/v1/requests/{id}/files", none(), REFUSED),
        (
            "GET /api/v1/requests/{id}/file",
            none(),
            [401, 400, 400, 400, 400, 400, 400, 400],
        ),
        (
            "GET /submissions",
            none(),
            [401, 403, 403, 200, 403, 403, 403, 403],
        ),
        ("POST /submissions", none(), FORBIDDEN),
        ("POST /api/v1/submissions", none(), FORBIDDEN),
        ("POST /requests/{id}/revision", none(), FORBIDDEN),
        (
            "POST /requests/{id}/votes",
            form("vote=accept&file=a&digest=", 0),
            REFUSED,
        ),
        (
            "POST /api/v1/requests/{id}/votes",
            json!({ "files": ["a"] }).to_string(),
            REFUSED,
        ),
        ("POST /requests/{id}/return", "reason=r".to_owned(), REFUSED),
        (
            "POST /api/v1/requests/{id}/return",
            json!({ "reason": "r" }).to_string(),
            REFUSED,
        ),
        ("GET /api/v1/reports", none(), SIGNED_IN),
        (
            "POST /reports/{report}",
            none(),
            [401, 403, 403, 404, 403, 403, 403, 403],
        ),
        (
            "POST /api/v1/reports/{report}/runs",
            none(),
            [401, 403, 403, 404, 403, 403, 403, 403],
        ),
        ("GET /sign-in", none(), ALL),
        ("GET /sign-in/link", none(), NO_ONE),
        ("GET /sign-in/oidc", none(), [404; 8]),
        ("GET /api/v1/health", none(), ALL),
        ("POST /api/v1/sign-in/challenge", none(), ALL),
        ("POST /api/v1/sign-in", none(), [400; 8]),
        ("GET /api/v1/me", none(), SIGNED_IN),
        ("GET /api/v1/openapi.json", none(), SIGNED_IN),
        ("GET /", none(), [401, 303, 200, 303, 303, 303, 200, 303]),
        ("GET /api/v1/queue", none(), SIGNED_IN),
        ("GET /requests", none(), SIGNED_IN),
        ("GET /api/v1/requests", none(), SIGNED_IN),
        ("GET /requests/{id}", none(), OF_THE_FEED),
        ("GET /api/v1/requests/{id}", none(), OF_THE_FEED),
        ("GET /api/v1/requests/{id}/summary", none(), OF_THE_FEED),
        (
            "GET /api/v1/requests/{id}/evidence",
            none(),
            CLEARED_AUDITORS,
        ),
        ("GET /feeds", none(), SIGNED_IN),
        ("GET /api/v1/feeds", none(), SIGNED_IN),
        ("GET /feeds/{feed}/batch", none(), OF_THE_FEED),
        ("GET /api/v1/feeds/{feed}/batch", none(), OF_THE_FEED),
        ("GET /tables", none(), SIGNED_IN),
        ("GET /api/v1/tables", none(), SIGNED_IN),
        ("GET /tables/{table}", none(), OF_THE_FEED),
        ("GET /api/v1/tables/{table}/history", none(), OF_THE_FEED),
        ("GET /api/v1/tables/{table}/lineage", none(), OF_THE_FEED),
        ("GET /trace", none(), AUDITORS),
        (
            "POST /trace",
            "which=trace&table=sales.orders&filter_name=id&filter_comparison=%3D&filter_values=1"
                .to_owned(),
            CLEARED_AUDITORS,
        ),
        (
            "POST /api/v1/tables/{table}/trace",
            json!({ "filters": ["id=1"] }).to_string(),
            CLEARED_AUDITORS,
        ),
        ("GET /api/v1/audit/lineage.jsonl", none(), AUDITORS),
        ("GET /api/v1/audit/report", none(), AUDITORS),
        ("POST /api/v1/audit/checkpoint", none(), AUDITORS),
        ("POST /api/v1/audit/verify", none(), AUDITORS),
        ("POST /api/v1/audit/rescan", none(), AUDITORS),
        ("GET /audit", none(), AUDITORS),
        ("GET /api/v1/audit/entries", none(), AUDITORS),
        ("GET /api/v1/audit/entries.csv", none(), AUDITORS),
        ("GET /api/v1/audit/entries.jsonl", none(), AUDITORS),
        ("POST /api/v1/audit/report", sending.clone(), AUDITORS),
        (
            "POST /api/v1/sql",
            json!({ "sql": "SELECT count(*) FROM staged", "request": "I-2" }).to_string(),
            [401, 403, 200, 404, 403, 404, 404, 404],
        ),
        (
            "POST /requests/{id}/query",
            "sql=SELECT+1".to_owned(),
            [401, 403, 200, 404, 403, 404, 404, 404],
        ),
        ("GET /api/v1/clients", none(), SIGNED_IN),
        (
            "POST /api/v1/clients",
            json!({ "name": "n" }).to_string(),
            [401, 403, 403, 403, 403, 403, 403, 403],
        ),
        (
            "POST /api/v1/clients/{client}/renewal",
            "{}".to_owned(),
            NOT_FOUND,
        ),
        (
            "POST /api/v1/clients/{client}/revocation",
            none(),
            NOT_FOUND,
        ),
        (
            "POST /requests/{id}",
            form("digest=", 0),
            [401, 403, 303, 404, 403, 404, 404, 404],
        ),
        (
            "POST /api/v1/requests/{id}/decision",
            json!({ "verdict": "reject", "reason": "r", "digest": digests[0] }).to_string(),
            [401, 403, 200, 404, 403, 404, 404, 404],
        ),
        (
            "POST /api/v1/requests/{id}/waiver",
            waiver.to_string(),
            [401, 403, 403, 404, 403, 404, 404, 404],
        ),
        ("POST /feeds/{feed}/batch", form("item=I-3+", 1), SIGNED_IN),
        (
            "POST /feeds/{feed}/receipt",
            "destination=partner&purpose=p".to_owned(),
            [401, 303, 303, 404, 303, 404, 404, 404],
        ),
        ("POST /api/v1/feeds/{feed}/receipt", sending, OF_THE_FEED),
        (
            "POST /api/v1/exports",
            json!({ "metrics": ["orders"], "destination": "partner", "purpose": "p" }).to_string(),
            [401, 403, 403, 200, 403, 403, 403, 403],
        ),
        (
            "POST /api/v1/changes",
            json!({ "action": "retract", "delivery": "I-2", "reason": "r" }).to_string(),
            [401, 403, 403, 404, 403, 404, 404, 404],
        ),
        (
            "POST /api/v1/tables/{table}/holds",
            json!({ "name": "h", "for": "1d", "reason": "r" }).to_string(),
            CLEARED_AUDITORS,
        ),
        (
            "POST /api/v1/tables/{table}/export",
            json!({ "destination": "partner", "purpose": "p" }).to_string(),
            [401, 403, 403, 404, 403, 403, 403, 404],
        ),
        ("GET /metrics", none(), SIGNED_IN),
        ("GET /api/v1/metrics", none(), SIGNED_IN),
        (
            "GET /api/v1/metrics/{name}",
            none(),
            [401, 404, 200, 200, 200, 404, 200, 200],
        ),
        (
            "POST /metrics",
            "metric=orders&destination=partner&purpose=p".to_owned(),
            [401, 403, 403, 303, 403, 403, 403, 403],
        ),
        (
            "POST /requests/{id}/withdrawal",
            none(),
            [401, 403, 403, 404, 403, 404, 404, 404],
        ),
        (
            "POST /api/v1/requests/{id}/withdrawal",
            none(),
            [401, 403, 403, 404, 403, 404, 404, 404],
        ),
        (
            "POST /api/v1/requests/{id}/reopening",
            r#"{"reason": "r"}"#.to_owned(),
            [401, 403, 200, 404, 403, 404, 404, 404],
        ),
        (
            "GET /api/v1/tools",
            none(),
            [401, 403, 403, 403, 403, 200, 403, 403],
        ),
        (
            "POST /api/v1/tools/{name}",
            none(),
            [401, 403, 403, 403, 403, 403, 403, 403],
        ),
        (
            "POST /mcp",
            none(),
            [401, 403, 403, 403, 403, 406, 403, 403],
        ),
        ("GET /mcp", none(), [401, 405, 405, 405, 405, 405, 405, 405]),
        // The tenth failed sign-in from one address is the last that is told why.
        (
            "GET /sign-in/oidc/callback",
            none(),
            [401, 401, 429, 429, 429, 429, 429, 429],
        ),
        (
            "POST /sign-out",
            none(),
            [401, 303, 303, 303, 303, 303, 303, 303],
        ),
    ];
    assert_eq!(
        BTreeSet::from_iter(table.iter().map(|row| row.0.to_owned())),
        BTreeSet::from_iter(icelock_server::served_routes())
    );

    let served = site.serve();
    let visitors = CALLERS.map(|name| {
        if name == "nobody" {
            served.nobody()
        } else {
            served.browser(name)
        }
    });
    let mut wrong = Vec::new();
    for (route, body, expected) in &table {
        let (method, path) = route.split_once(' ').unwrap();
        let path = path
            .replace("{id}", "I-2")
            .replace("{client}", "client-0")
            .replace("{feed}", "orders")
            .replace("{report}", "unknown")
            .replace("{name}", "orders")
            .replace("{table}", "sales.orders");
        let answers = visitors
            .each_ref()
            .map(|visitor| visitor.send(method, &path, body));
        let statuses = answers.each_ref().map(|answer| answer.status);
        if statuses != *expected {
            wrong.push(format!("{route}: {statuses:?}"));
        }
        for (name, answer) in CALLERS.iter().zip(answers) {
            assert!(
                answer
                    .header("content-security-policy")
                    .starts_with("default-src 'none'")
            );
            let is_outside =
                !["operator", "reviewer", "auditor"].contains(name) && answer.status == 200;
            // A refusal may repeat what was asked for, and whoever sees a metric is told which
            // table it reads.
            let body_told = answer.body.replace("no table sales.orders", "");
            if !is_outside || path.ends_with("exports") || path.contains("metrics") {
                continue;
            }
            for secret in SECRETS {
                if !body.contains(secret) && body_told.contains(secret) {
                    wrong.push(format!("{route} tells {name} of {secret}"));
                }
            }
        }
    }
    assert_eq!(wrong, [""; 0]);
    assert_eq!(
        site.json("show I-3")["approvals"]["given"],
        json!(["reviewer"])
    );
    visitors[2].get("/api/v1/me").is(401);
    site.run("audit verify").exits(0);
}

#[test]
fn a_hidden_request_looks_like_one_that_does_not_exist() {
    let site = Site::new();
    let digest = site.json(&format!(
        "show {}",
        site.stage(&Parcel::new(1, orders(1..=5)))
    ))["digest"]
        .clone();
    let served = site.serve();
    let junior = served.browser("junior");
    let decision = json!({ "verdict": "reject", "reason": "r", "digest": digest });
    let calls = [
        ("GET", "/requests/ID"),
        ("GET", "/api/v1/requests/ID"),
        ("GET", "/api/v1/requests?before=ID"),
        ("POST", "/api/v1/requests/ID/decision"),
    ];
    for (method, path) in calls {
        let body = if method == "GET" {
            String::new()
        } else {
            decision.to_string()
        };
        let [hidden, absent] = ["I-1", "I-9"].map(|id| {
            junior
                .send(method, &path.replace("ID", id), &body)
                .is(404)
                .body
                .replace(id, "ID")
        });
        assert_eq!(hidden, absent);
    }
    assert_eq!(
        site.json("audit search --event denied --request I-1 --actor junior")
            .as_array()
            .unwrap()
            .len(),
        calls.len()
    );
    // A caller without credentials cannot learn which routes exist either.
    served.nobody().get("/api/v1/nothing").is(401);
    assert_eq!(
        served
            .nobody()
            .with("accept", "text/html")
            .get("/requests/I-1")
            .is(303)
            .header("location"),
        "/sign-in"
    );
}
