//! Lists every route, command and tool, with what to send to it.
//!
//! A placeholder in braces, such as `{id}` or `{feed}`, is replaced in turn by each thing of that
//! kind.

use serde_json::{Value, json};

pub const TOOLS: [&str; 5] = [
    "list_metrics",
    "describe_metric",
    "query_metric",
    "lineage",
    "request_export",
];
pub const FEEDS: [&str; 6] = ["orders", "returns", "fixes", "notices", "codes", "night"];
pub const TABLES: [&str; 3] = ["sales.orders", "sales.notices", "sales.codes"];

/// Paths with a query. They are called in addition to every `GET` route, which is called without
/// one.
pub const SEARCHES: [&str; 6] = [
    "/audit?event=read",
    "/requests?state=quarantined",
    "/audit?request={id}",
    "/audit?event=denied&actor=stranger",
    "/audit?event=set_aside",
    "/audit?event=called",
];

/// What an engine asks of the catalog. `tests/interop/test_engines.py` has the same test for the
/// files and for Flight SQL.
pub const CATALOG_PATHS: [&str; 4] = [
    "/iceberg/v1/namespaces/sales/tables",
    "/iceberg/v1/namespaces/sales/tables/orders",
    "/iceberg/v1/namespaces/sales/tables/codes",
    "/iceberg/v1/namespaces/night/tables/tills",
];

/// Returns the path and the body of each `POST`. None of them may change an existing request, so
/// decisions are given a wrong digest.
pub fn posts() -> Vec<(&'static str, String)> {
    let digest = format!("sha256:{}", "0".repeat(64));
    let sending = json!({ "destination": "slow", "purpose": "p" }).to_string();
    let waiver = json!({ "rule": "r", "file": digest, "reason": "r", "signed": { "salt": "", "signature": "" } });
    vec![
        ("/api/v1/sign-in/challenge", String::new()),
        ("/api/v1/sign-in", String::new()),
        (
            "/trace",
            "which=trace&table={table}&filter_name=id&filter_comparison=%3D&filter_values=32"
                .to_owned(),
        ),
        (
            "/api/v1/tables/{table}/trace",
            json!({ "filters": ["id=32"] }).to_string(),
        ),
        (
            "/api/v1/sql",
            json!({ "sql": "SELECT * FROM {table}" }).to_string(),
        ),
        (
            "/api/v1/sql",
            json!({ "sql": "SELECT CAST(card AS int) FROM sales.orders WHERE id = 32" })
                .to_string(),
        ),
        (
            "/api/v1/sql",
            json!({ "sql": "SELECT * FROM staged.tills", "request": "{id}" }).to_string(),
        ),
        (
            "/requests/{id}/query",
            "sql=SELECT+*+FROM+result".to_owned(),
        ),
        ("/passkey", "public_key=".to_owned()),
        ("/reports/{report}", "period=2023".to_owned()),
        (
            "/api/v1/reports/{report}/runs",
            json!({ "period": "2024" }).to_string(),
        ),
        ("/tables/{table}/holds", "name=h&for=1d&reason=r".to_owned()),
        (
            "/tables/{table}/lifting",
            "hold=unknown&reason=r".to_owned(),
        ),
        ("/api/v1/clients", json!({ "name": "n" }).to_string()),
        ("/api/v1/clients/{client}/renewal", "{}".to_owned()),
        ("/api/v1/clients/{client}/revocation", String::new()),
        ("/api/v1/audit/checkpoint", String::new()),
        ("/api/v1/audit/verify", String::new()),
        ("/api/v1/audit/rescan", String::new()),
        ("/api/v1/audit/report", sending.clone()),
        (
            "/requests/{id}",
            format!("verdict=approve&reason=r&digest={digest}"),
        ),
        (
            "/api/v1/requests/{id}/decision",
            json!({ "verdict": "reject", "reason": "r", "digest": digest }).to_string(),
        ),
        ("/api/v1/requests/{id}/waiver", waiver.to_string()),
        (
            "/api/v1/requests/{id}/reopening",
            json!({ "reason": "" }).to_string(),
        ),
        (
            "/feeds/{feed}/batch",
            format!("verdict=approve&reason=r&item=I-4+{digest}"),
        ),
        (
            "/feeds/{feed}/receipt",
            "destination=slow&purpose=p".to_owned(),
        ),
        ("/api/v1/feeds/{feed}/receipt", sending),
        ("/api/v1/exports", export("fourth").to_string()),
        (
            "/api/v1/changes",
            json!({ "action": "retract", "delivery": "{id}", "reason": "r" }).to_string(),
        ),
        (
            "/api/v1/tables/{table}/holds",
            json!({ "name": "h", "for": "1d", "reason": "r" }).to_string(),
        ),
        (
            "/api/v1/tables/{table}/export",
            json!({ "destination": "high", "purpose": "p" }).to_string(),
        ),
        (
            "/metrics",
            "metric=orders&destination=slow&purpose=p".to_owned(),
        ),
    ]
}

/// The requests on which each of the [`forms`] is sent: a pending delivery, a quarantined one, and
/// a pending export.
pub const FORM_REQUESTS: [&str; 3] = ["I-4", "I-10", "E-2"];

/// Returns the forms of a request's page whose answer is that page, which is fetched for every
/// request anyway.
pub fn forms() -> Vec<(&'static str, String)> {
    let digest = format!("sha256:{}", "0".repeat(64));
    vec![
        (
            "/requests/{id}/signing",
            format!("verdict=approve&reason=r&digest={digest}"),
        ),
        (
            "/requests/{id}/waiver",
            format!("rule=r&file={digest}&reason=r"),
        ),
        ("/requests/{id}/reopening", "reason=".to_owned()),
        ("/requests/{id}/retraction", "reason=r".to_owned()),
        ("/requests/{id}/comments", "text=t&to=unknown".to_owned()),
        (
            "/api/v1/requests/{id}/comments",
            json!({ "text": "t" }).to_string(),
        ),
    ]
}

/// Each name under which the site in `files` has a file, and the list of them.
pub const DOWNLOADS: [&str; 4] = [
    "/api/v1/requests/{id}/file?name=a.txt",
    "/api/v1/requests/{id}/file?name=b.txt",
    "/api/v1/requests/{id}/file?name=c.txt",
    "/iceberg/v1/namespaces/files/tables/tools",
];

/// Returns what is posted to the site in `files`. None of it is complete enough to change anything.
pub fn posts_on_files() -> Vec<(&'static str, String)> {
    let digest = format!("sha256:{}", "0".repeat(64));
    vec![
        ("/submissions", String::new()),
        ("/api/v1/submissions", String::new()),
        ("/requests/{id}/revision", String::new()),
        (
            "/requests/{id}/votes",
            format!("file=a.txt&vote=accept&digest={digest}"),
        ),
        (
            "/api/v1/requests/{id}/votes",
            json!({ "files": ["unknown"] }).to_string(),
        ),
        ("/requests/{id}/return", "reason=".to_owned()),
        (
            "/api/v1/requests/{id}/return",
            json!({ "reason": "" }).to_string(),
        ),
    ]
}

/// The commands that are run on the site in `files`.
pub const COMMANDS_ON_FILES: [&str; 10] = [
    "fetch {id} --out out",
    "show {id}",
    "audit evidence {id} --out out",
    "audit search --json",
    "rescan",
    "sql SELECT/**/*/**/FROM/**/files.tools",
    "submit --revises E-1 --remove unknown",
    "vote E-4 b.txt --accept",
    "return E-1 --reason r",
    "approve E-1 --reason r",
];

/// The routes that change what other viewers see, and that therefore come last.
pub const LAST_POSTS: [&str; 3] = [
    "/requests/{id}/withdrawal",
    "/api/v1/requests/{id}/withdrawal",
    "/sign-out",
];
/// The routes that are sent each of the [`tool_calls`].
pub const TOOL_ROUTES: [&str; 2] = ["/api/v1/tools/{name}", "/mcp"];

/// Returns the name and the arguments of each call to an agent tool.
pub fn tool_calls() -> Vec<(&'static str, Value)> {
    let query = |dimension: &str| {
        (
            "query_metric",
            json!({ "metric": "orders", "dimensions": [dimension] }),
        )
    };
    vec![
        ("list_metrics", json!({})),
        ("describe_metric", json!({ "metric": "orders" })),
        ("describe_metric", json!({ "metric": "unknown" })),
        ("lineage", json!({ "metric": "orders" })),
        query("first"),
        query("fourth"),
        query("meaning"),
        query("card"),
        ("request_export", export("meaning")),
    ]
}

/// The commands that only read. What a command writes into the folder `out` counts as its output.
pub const READING_COMMANDS: [&str; 27] = [
    "sql SELECT/**/*/**/FROM/**/sales.orders",
    "client list",
    "doctor",
    "login",
    "status",
    "queue",
    "list",
    "clock",
    "show {id}",
    "approve --feed {feed} --clean --dry-run",
    "metrics list",
    "report list",
    "metrics show orders",
    "metrics show unknown",
    "trace sales.orders --where id=32",
    "trace sales.orders --where card=C1",
    "rescan",
    "audit search",
    "audit search --json",
    "audit search --format csv",
    "audit verify",
    "audit checkpoint",
    "audit evidence {id} --out out",
    "audit report --out out",
    "audit lineage",
    "table list",
    "table history {table}",
];

/// The commands that open or decide requests, or otherwise change the site.
pub const WRITING_COMMANDS: [&str; 28] = [
    "client create n",
    "client renew client-0",
    "client revoke client-0",
    "export orders --by fourth --to slow --purpose p",
    "feed receipt orders --to slow",
    "feed receipt night --to slow",
    "table export sales.orders --to high --purpose p",
    "table hold sales.orders --name h --for 1d --reason r",
    "table lift sales.orders --name case --reason r",
    "table rollback sales.orders --to case --reason r",
    "table alter sales.notices --reason r",
    "table repair sales.orders --reason r",
    "report run notes --period 2024",
    "report run unknown",
    "comment I-4 t",
    "comment E-2 t",
    "waive I-10 --rule marking --reason r",
    "approve {id} --reason r",
    "reject I-5 --reason r",
    "reject E-5 --reason r",
    "reopen I-6 --reason r",
    "withdraw E-4",
    "retract I-1 --reason r",
    "erase sales.orders --where id=32 --reason r",
    "unblock C-1 --reason r",
    "table drop sales.codes --reason r",
    "table undrop sales.codes --reason r",
    "purge I-4 --reason r",
];

/// The commands that are run separately, because one needs a server and the other reads its
/// standard input.
pub const AGENT_COMMANDS: [&str; 2] = ["token", "mcp"];

/// The commands that no viewer runs. They need no site, or they are for the administrator, who can
/// read everything. The log of `serve` is still searched for markers.
pub const COMMANDS_OF_NO_ROLE: [&str; 23] = [
    "demo",
    "init",
    "keygen",
    "contract lint",
    "contract infer",
    "check",
    "pack",
    "verify",
    "serve",
    "openapi",
    "ingest",
    "recheck",
    "feed add",
    "person add",
    "table maintain",
    "backup",
    "restore",
    "reconcile",
    "move",
    "rotate-key",
    "man",
    "completions",
    "help",
];

/// Builds the body of an export request that groups the orders by `dimension`.
fn export(dimension: &str) -> Value {
    json!({ "metrics": ["orders"], "dimensions": [dimension], "destination": "slow", "purpose": "p" })
}
