//! Tests signing in, staying signed in, and the checks that guard the server.

use serde_json::json;

use crate::support::{HEADER, Parcel, Ran, Running, Site, Visitor, icelock, orders, tool};

#[test]
fn a_link_works_once_and_only_in_time_at_its_own_site() {
    let site = Site::new();
    let other = Site::new();
    let served = site.serve();
    let link = served.link("reviewer");
    let cookie = served
        .nobody()
        .get(&link)
        .is(303)
        .header("set-cookie")
        .to_owned();
    assert!(cookie.contains("HttpOnly") && cookie.contains("SameSite=Lax"));
    served
        .nobody()
        .get(&link)
        .is(401)
        .shows("used to sign in already");
    drop(served);

    let served = site.serve();
    served
        .nobody()
        .get(&link)
        .is(401)
        .shows("used to sign in already");
    let path = |ran: Ran| {
        ran.exits(0)
            .out
            .trim()
            .split_once("/sign-in")
            .map(|(_, rest)| format!("/sign-in{rest}"))
            .unwrap()
    };
    served
        .nobody()
        .get(&path(site.run("login --key reviewer --for 0s")))
        .is(401)
        .shows("has expired");
    other.write("keys/reviewer.pub", site.read("keys/reviewer.pub"));
    let elsewhere = other.run(&format!("login --key {}", site.path("reviewer").display()));
    served
        .nobody()
        .get(&path(elsewhere))
        .is(401)
        .shows("not signed for this site");
    served
        .nobody()
        .get(&served.link("reviewer").replacen("token=1", "token=2", 1))
        .is(401);
    site.run("login --key stranger")
        .exits(1)
        .says("belongs to no one");
    site.run("login --key reviewer --for 2h")
        .exits(2)
        .says("an hour at most");
}

#[test]
fn a_challenge_gives_one_token_which_decides_nothing_unsigned() {
    let site = Site::new();
    let digest = site.json(&format!(
        "show {}",
        site.stage(&Parcel::new(1, orders(1..=5)))
    ))["digest"]
        .clone();
    let served = site.serve();
    let answered = served.answered_challenge("reviewer");
    served.nobody().post("/api/v1/sign-in", &answered).is(200);
    served.nobody().post("/api/v1/sign-in", &answered).is(401);
    served
        .nobody()
        .post("/api/v1/sign-in", served.answered_challenge("stranger"))
        .is(401);

    let program = served.program("reviewer");
    let mut decision = json!({ "verdict": "approve", "reason": "r", "digest": digest });
    program
        .post("/api/v1/requests/I-1/decision", &decision)
        .is(403)
        .shows("your own signature");
    decision["signed"] = json!({ "salt": "0".repeat(64), "signature": answered["signature"] });
    program
        .post("/api/v1/requests/I-1/decision", &decision)
        .is(403)
        .shows("not over this statement");
    assert_eq!(site.state("I-1"), "pending");
}

#[test]
fn removing_a_person_or_a_role_takes_effect_with_the_next_call() {
    let site = Site::new();
    let served = site.serve();
    let browser = served.browser("junior");
    let program = served.program("junior");
    let auditor = served.program("auditor");
    auditor.get("/api/v1/audit/entries").is(200);
    site.edit("icelock.toml", "junior = ", "# ");
    site.edit("icelock.toml", "[\"auditor\"]", "[\"analyst\"]");
    browser.get("/requests").is(401);
    program.get("/api/v1/requests").is(401);
    auditor.get("/api/v1/audit/entries").is(403);
}

#[test]
fn a_form_from_elsewhere_or_for_another_digest_decides_nothing() {
    let site = Site::new();
    site.stage(&Parcel::new(1, orders(1..=5)));
    let served = site.serve();
    let browser = served.browser("reviewer");
    let form = format!(
        "verdict=approve&reason=fine&digest={}",
        browser.get("/requests/I-1").field("digest")
    );
    let foreign = served.browser("senior").get("/").field("csrf");
    for token in ["", &foreign] {
        browser
            .clone()
            .with("x-csrf-token", token)
            .post("/requests/I-1", &form)
            .is(403)
            .shows("did not come from");
    }
    browser
        .post(
            "/requests/I-1",
            format!(
                "verdict=approve&reason=fine&digest=sha256:{}",
                "0".repeat(64)
            ),
        )
        .is(403);
    browser
        .post("/requests/I-1", form.replace("fine", "+"))
        .is(400)
        .shows("needs a reason");
    browser
        .post(
            "/requests/I-1",
            format!("{form}&more={}", "x".repeat(300_000)),
        )
        .is(413);
    assert_eq!(site.state("I-1"), "pending");

    browser.post("/requests/I-1", &form).is(303);
    let shown = site.json("show I-1");
    assert_eq!(
        (&shown["state"], &shown["decisions"][0]["by"]),
        (&json!("published"), &json!("reviewer"))
    );
    site.run("show I-1")
        .prints("countersigned after sign-in by link");
    site.run("audit verify").exits(0);
}

#[test]
fn anonymous_failures_cannot_fill_the_ledger_or_lock_anyone_out() {
    let site = Site::new();
    let served = site.serve();
    let statuses = Vec::from_iter((0..60).map(|n| {
        served
            .nobody()
            .get(&format!("/sign-in/link?token={n}.x"))
            .status
    }));
    assert_eq!((statuses[9], statuses[10], statuses[59]), (401, 429, 429));
    for _ in 0..60 {
        served
            .nobody()
            .with("authorization", "Bearer x")
            .get("/api/v1/requests")
            .is(401);
    }
    assert_eq!(
        site.json("audit search --event denied")
            .as_array()
            .unwrap()
            .len(),
        10
    );
    served.browser("reviewer").get("/").is(200);
}

#[test]
fn views_of_data_are_on_the_ledger_and_set_the_banner() {
    let site = Site::new();
    site.stage(&Parcel::new(1, orders(1..=5)));
    let served = site.serve();
    let [senior, reviewer] =
        ["senior", "reviewer"].map(|name| served.browser(name).get("/requests/I-1").is(200));
    assert_eq!(
        (senior.banner(), reviewer.banner()),
        ("RESTRICTED".into(), "CONFIDENTIAL".into())
    );
    senior.shows(">C3<");
    reviewer.hides(">C3<").hides("C1 to").shows("Masked");
    assert_eq!(served.browser("junior").get("/").banner(), "PUBLIC");
    let views = site.json("audit search --event viewed --request I-1");
    assert_eq!(
        Vec::from_iter(views.as_array().unwrap().iter().map(|view| &view["actor"])),
        ["senior", "reviewer"]
    );
}

#[test]
fn names_cells_and_reasons_stay_text() {
    let site = Site::new();
    let markup = "<img src=x onerror=alert(1)>\u{1b}[2J\u{202e}";
    let mut parcel = Parcel::new(
        1,
        format!("{HEADER}1,north,1,C1,2024-01-01T00:00:00Z,{markup}\n"),
    );
    parcel.name = "=2+2".into();
    parcel.files[0].0 = "<img src=y>.csv".into();
    site.stage(&parcel);
    site.run(&format!("approve I-1 --key senior --reason `{markup}`"))
        .exits(0);
    site.run("show I-1")
        .prints("<img src=x")
        .hides("\u{1b}")
        .hides("\u{202e}");
    let served = site.serve();
    let auditor = served.browser("auditor");
    auditor
        .get("/requests/I-1")
        .shows("img src=x")
        .shows("img src=y")
        .hides("<img src=x")
        .hides("<img src=y")
        .hides("\u{202e}");
    auditor
        .get("/audit?actor=%22%3E%3Cimg+src%3Dx%3E")
        .is(400)
        .hides("<img src=x");
    auditor
        .get("/api/v1/audit/entries.csv")
        .shows(",'=2+2.sha256 from the inbox");
    site.run("audit search --format csv")
        .prints(",'=2+2.sha256 from the inbox");
}

#[test]
fn plain_http_stays_on_this_machine_and_tls_is_checked() {
    let site = Site::new();
    site.run("serve --listen 0.0.0.0:0")
        .exits(2)
        .says("without TLS")
        .says("allow_plain_http");
    let Some(mut openssl) = tool("openssl") else {
        return;
    };
    let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout tls.key \
         -out tls.pem -subj /CN=test -addext subjectAltName=IP:127.0.0.1 -addext \
         basicConstraints=CA:FALSE";
    Ran::of(
        openssl
            .args(request.split_whitespace())
            .current_dir(site.root()),
    )
    .exits(0);
    site.edit(
        "icelock.toml",
        "[people]",
        "[console]\ntls = { certificate = \"tls.pem\", key = \"tls.key\" }\n[people]",
    );
    let served = site.serve();
    assert!(served.url.starts_with("https://"));
    served
        .run("auditor", "list")
        .exits(2)
        .says("is not trusted")
        .says("--ca");
    served
        .run("auditor", "status --ca ../tls.pem")
        .exits(0)
        .prints("orders");
    served
        .run("auditor", "login --ca ../tls.pem")
        .exits(0)
        .prints(&format!("{}/sign-in/link?token=", served.url));
}

#[test]
fn the_demo_prints_links_into_a_console_with_something_to_review() {
    let folder = tempfile::tempdir().unwrap();
    let demo = Running::start(&mut icelock(
        folder.path(),
        "demo --serve --listen 127.0.0.1:0",
    ));
    let story = demo.wait_for("Stop with Ctrl-C");
    let (_, rest) = story.split_once("\nreviewer1\n").unwrap();
    let (url, link) = rest.lines().next().unwrap().split_once("/sign-in").unwrap();
    let nobody = Visitor {
        url: url.to_owned(),
        headers: Vec::new(),
    };
    let entered = nobody.get(&format!("/sign-in{link}")).is(303);
    let reviewer = nobody.with(
        "cookie",
        entered.header("set-cookie").split(';').next().unwrap(),
    );
    reviewer.get("/").is(200).shows("I-6").shows("E-2");
    reviewer
        .get("/requests/I-8")
        .shows("40% fewer rows than usual");
    demo.stop(rustix::process::Signal::INT).exits(0);
}
