//! Tests of who may see which feeds, tables, requests and marked values.

use icelock_base::{FileDigest, clock};
use icelock_ledger::{
    Action, ChangeRequest, ExportRequest, ImportRequest, Request, RequestBody, State,
};
use icelock_site::{Layout, Site, Source};
use icelock_trust::SecretKey;

use super::Viewer;
use crate::sight::{Content, Marking, Sight};

const SETTINGS: &str = r#"
name = "test"

[labels]
levels = ["PUBLIC", "INTERNAL", "SECRET"]

[people]
analyst = { key = "analyst", roles = ["analyst"], clearance = "SECRET" }
auditor = { key = "auditor", roles = ["auditor"], clearance = "SECRET" }
junior = { key = "junior", roles = ["reviewer", "auditor"], clearance = "PUBLIC" }
named = { key = "named", roles = ["reviewer"], clearance = "INTERNAL" }
signer = { key = "signer", roles = ["operator"], clearance = "INTERNAL" }
stranger = { key = "stranger", roles = ["operator"], clearance = "SECRET" }
unnamed = { key = "unnamed", roles = ["reviewer"], clearance = "SECRET" }

[feeds.orders]
contract = "orders.yaml"
table = "sales.orders"
label = "INTERNAL"
signers = ["signer"]
reviewers = ["named"]

[destinations.partner]
path = "outbox/partner"
label = "PUBLIC"
"#;

fn site() -> Site {
    let mut sources = vec![
        Source::new("icelock.toml", SETTINGS.as_bytes()),
        Source::new("orders.yaml", Vec::new()),
    ];
    for name in [
        "analyst", "auditor", "junior", "named", "signer", "stranger", "unnamed",
    ] {
        let key = SecretKey::generate().unwrap().public();
        sources.push(Source::new(name, key.to_string().into_bytes()));
    }
    let folder = tempfile::tempdir().unwrap();
    Site::from_sources(&Layout::embedded(folder.path()), &sources).unwrap()
}

fn request(id: &str, by: &str, label: &str, body: RequestBody) -> Request {
    Request {
        more_tables: Vec::new(),
        id: id.parse().unwrap(),
        state: State::Pending,
        created_at: clock::now(),
        updated_at: clock::now(),
        by: Some(by.to_owned()),
        by_key: None,
        label: Some(label.to_owned()),
        table: Some("sales.orders".parse().unwrap()),
        digest: None,
        snapshot: None,
        lacks_originals: false,
        blocked_on: None,
        body,
    }
}

fn delivery(label: &str) -> Request {
    let import = ImportRequest {
        date: None,
        signed_with: None,
        sent_file: None,
        is_unsigned: false,
        feed: Some("orders".to_owned()),
        sequence: Some(1),
        manifest: FileDigest::of("orders.sha256", b""),
        signature: None,
        declared: None,
        concealed_by: None,
    };
    request("I-1", "signer", label, RequestBody::Import(import))
}

fn export() -> Request {
    let export = ExportRequest {
        destination: "partner".to_owned(),
        sequence: None,
        metrics: vec!["orders".to_owned()],
        is_whole_table: false,
        is_submission: false,
    };
    request("E-1", "analyst", "PUBLIC", RequestBody::Export(export))
}

/// Returns the names of the people for whom `may` holds.
fn who(site: &Site, may: impl Fn(Viewer<'_>) -> bool) -> String {
    let people = site
        .people
        .values()
        .filter(|person| may(Viewer::Person(person)));
    Vec::from_iter(people.map(|person| person.name.as_str())).join(" ")
}

#[test]
fn a_feed_and_all_that_belongs_to_it_are_seen_by_its_own_people_and_by_cleared_auditors() {
    let site = site();
    let feed = &site.feeds["orders"];
    let change = ChangeRequest {
        action: Action::Retract,
        feed: Some("orders".to_owned()),
    };
    let change = request("C-1", "auditor", "INTERNAL", RequestBody::Change(change));

    assert_eq!(
        who(&site, |viewer| viewer.sees_feed(feed)),
        "auditor named signer"
    );
    assert_eq!(
        who(&site, |viewer| viewer
            .sees_table(&site, &feed.tables[0].name)),
        "auditor named signer"
    );
    assert_eq!(
        who(&site, |viewer| viewer
            .sees_request(&site, &delivery("INTERNAL"))),
        "auditor named signer"
    );
    assert_eq!(
        who(&site, |viewer| viewer.sees_request(&site, &change)),
        "auditor named signer"
    );
}

#[test]
fn an_export_has_its_own_label_and_is_seen_by_its_requester_but_by_no_operator() {
    let site = site();

    assert_eq!(
        who(&site, |viewer| viewer.sees_request(&site, &export())),
        "analyst auditor junior named unnamed"
    );
    assert_eq!(
        who(&site, |viewer| viewer.sees_metrics()),
        "analyst auditor junior named unnamed"
    );
}

#[test]
fn the_higher_of_the_label_then_and_the_label_today_applies() {
    let today = site();
    assert_eq!(
        who(&today, |viewer| viewer
            .sees_request(&today, &delivery("SECRET"))),
        "auditor"
    );
    assert_eq!(
        who(&today, |viewer| viewer
            .sees_request(&today, &delivery("PUBLIC"))),
        "auditor named signer"
    );
}

#[test]
fn a_label_that_cannot_be_read_hides_from_every_person() {
    let site = site();
    let delivery = delivery("NO SUCH LEVEL");

    assert_eq!(
        who(&site, |viewer| viewer.sees_request(&site, &delivery)),
        ""
    );
    assert!(Viewer::Administrator.sees_request(&site, &delivery));
}

#[test]
fn some_rules_hold_whatever_the_clearance() {
    let site = site();
    let public = || Marking::of(site.labels.lowest());
    let sees = |viewer: Viewer<'_>, marking: Marking| Sight::new(&site, viewer).may_see(&marking);

    assert_eq!(
        who(&site, |viewer| !sees(
            viewer,
            public().hidden_from_author_of(&export())
        )),
        "analyst"
    );
    assert_eq!(
        who(&site, |viewer| sees(
            viewer,
            public().only_for_reviewers_and_auditors()
        )),
        "auditor junior named unnamed"
    );
    assert_eq!(
        who(&site, |viewer| sees(viewer, public().concealed_if(true))),
        ""
    );
    assert!(!sees(Viewer::Administrator, public().concealed_if(true)));
    assert!(sees(Viewer::Log, public()));
    assert!(!sees(Viewer::Log, public().containing(Content::Values)));
}
