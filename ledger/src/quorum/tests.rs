use std::collections::BTreeMap;

use icelock_base::Digest;
use icelock_site::{Layout, Site};
use icelock_trust::{Namespace, SecretKey};
use tempfile::TempDir;

use super::{Approved, Panel};
use crate::{
    Action, ChangeDossier, Decision, Dossier, Entry, Event, Kind, Ledger, Request, RequestId,
    State, Statement, Subject, Verdict,
};

const SETTINGS: &str = r#"
name = "test"

[labels]
levels = ["PUBLIC", "SECRET"]

[people]
ana = { key = "keys/ana.pub", roles = ["reviewer"], clearance = "SECRET" }
ben = { key = "keys/ben.pub", roles = ["reviewer"], clearance = "SECRET" }
author = { key = "keys/author.pub", roles = ["operator", "reviewer"], clearance = "SECRET" }
junior = { key = "keys/junior.pub", roles = ["reviewer"], clearance = "PUBLIC" }
auditor = { key = "keys/auditor.pub", roles = ["auditor"], clearance = "SECRET" }

[feeds.orders]
contract = "orders.yaml"
table = "sales.orders"
label = "SECRET"
signers = ["author"]
approvals = 2
"#;

/// A real ledger in a temporary folder, with each person's key.
struct Fixture {
    folder: TempDir,
    ledger: Ledger,
    keys: BTreeMap<&'static str, SecretKey>,
}

impl Fixture {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs_err::create_dir(folder.path().join("keys")).unwrap();
        let mut keys = BTreeMap::new();
        for name in ["ana", "ben", "author", "junior", "auditor"] {
            let key = SecretKey::generate().unwrap();
            fs_err::write(
                folder.path().join(format!("keys/{name}.pub")),
                key.public().to_string(),
            )
            .unwrap();
            keys.insert(name, key);
        }
        fs_err::write(folder.path().join("orders.yaml"), "").unwrap();
        fs_err::write(folder.path().join("icelock.toml"), SETTINGS).unwrap();

        let (site, _) = icelock_site::init(folder.path()).unwrap();
        Ledger::create(&site.layout).unwrap();
        Self {
            ledger: Ledger::open(&site.layout).unwrap(),
            folder,
            keys,
        }
    }

    fn site(&self) -> Site {
        Site::load(&Layout::embedded(self.folder.path())).unwrap()
    }

    /// Returns the site as it is after one replacement in its settings.
    fn site_with(&self, old: &str, new: &str) -> Site {
        assert!(SETTINGS.contains(old));
        fs_err::write(
            self.folder.path().join("icelock.toml"),
            SETTINGS.replace(old, new),
        )
        .unwrap();
        self.site()
    }

    /// Opens a pending change to the feed's table, in the name of `author`.
    fn propose(&self, action: Action) -> RequestId {
        let proposed = Event::Proposed {
            key: Some(self.keys["author"].public()),
            action,
            label: "SECRET".to_owned(),
        };
        let mut entry = Entry::new(proposed).by("author");
        entry.feed = Some("orders".to_owned());
        let id = self
            .ledger
            .write(|transaction| transaction.open(Kind::Change, entry))
            .unwrap()
            .id;
        self.freeze(id);
        id
    }

    /// Gives a request that is being checked a new dossier, and so a new digest.
    fn freeze(&self, id: RequestId) {
        let dossier = Dossier {
            request: id,
            configuration: Digest::of("configuration"),
            inspected: None,
            checks: Vec::new(),
            findings: Digest::of("findings"),
            classified: BTreeMap::new(),
            subject: Subject::Change(Box::<ChangeDossier>::default()),
        };
        let digest = self
            .ledger
            .write(|transaction| transaction.attach(Some(id), &dossier))
            .unwrap();
        self.append(id, Event::Frozen { digest });
    }

    fn request(&self, id: RequestId) -> Request {
        self.ledger.read().unwrap().request(id).unwrap()
    }

    fn append(&self, id: RequestId, event: Event) {
        let entry = Entry::about(&self.request(id), event);
        self.ledger
            .write(|transaction| transaction.append(entry))
            .unwrap();
    }

    fn decision(&self, id: RequestId, name: &str, verdict: Verdict) -> Decision {
        let digest = self.request(id).digest.unwrap();
        let reason = Digest::of("reason");
        let statement = Statement {
            queries: &[],
            message: None,
            site: self.ledger.origin(),
            request: id,
            verdict,
            digest,
            reason,
            countersigned: None,
        };
        let signature = self.keys[name]
            .sign(Namespace::Decision, statement.text().as_bytes())
            .unwrap();
        let key = self.keys[name].public();
        Decision {
            queries: Vec::new(),
            message: None,
            verdict,
            digest,
            reason,
            key,
            signature,
            countersigned: None,
            configuration: Digest::of("configuration"),
        }
    }

    /// Records a signed approval without asking the panel first, as a bug or a forger would.
    fn approve(&self, id: RequestId, name: &str) {
        self.append(
            id,
            Event::Decided(self.decision(id, name, Verdict::Approve)),
        );
    }

    /// Returns whose approvals count, and whether they are enough.
    fn count(&self, site: &Site, id: RequestId) -> (String, bool) {
        let request = self.request(id);
        let panel =
            Panel::with_approvals(site, &request, &mut self.ledger.read().unwrap()).unwrap();
        (panel.approvers().join(" "), panel.is_complete())
    }

    fn mark_approved(&self, id: RequestId) {
        self.append(
            id,
            Event::Approved {
                configuration: Digest::of("configuration"),
                approvers: Vec::new(),
            },
        );
    }
}

#[test]
fn a_quorum_is_so_many_different_reviewers() {
    let fixture = Fixture::new();
    let id = fixture.propose(Action::Retract);

    fixture.approve(id, "ana");
    fixture.approve(id, "ana");
    assert_eq!(
        fixture.count(&fixture.site(), id),
        ("ana".to_owned(), false)
    );

    fixture.approve(id, "ben");
    assert_eq!(
        fixture.count(&fixture.site(), id),
        ("ana ben".to_owned(), true)
    );
}

#[test]
fn the_author_the_uncleared_and_those_without_the_role_do_not_count() {
    let fixture = Fixture::new();
    let site = fixture.site();
    let id = fixture.propose(Action::Retract);
    let request = fixture.request(id);
    let panel = Panel::empty(&site, &request).unwrap();

    for (name, refusal) in [
        (
            "author",
            "author asked for C-1, and no one approves their own request",
        ),
        (
            "junior",
            "the clearance of junior (PUBLIC) does not cover the label of C-1",
        ),
        ("auditor", "auditor does not have the role reviewer"),
    ] {
        assert_eq!(
            panel
                .require_may_decide(&site.people[name], Verdict::Approve)
                .unwrap_err()
                .message,
            refusal
        );
        fixture.approve(id, name);
    }

    assert_eq!(fixture.count(&site, id), (String::new(), false));
    assert_eq!(panel.can_still_approve(), ["ana", "ben"]);
    panel
        .require_may_decide(&site.people["author"], Verdict::Reject)
        .unwrap();
}

#[test]
fn only_the_named_reviewers_count() {
    let fixture = Fixture::new();
    let id = fixture.propose(Action::Retract);
    fixture.approve(id, "ana");
    fixture.approve(id, "ben");

    let site = fixture.site_with(
        "approvals = 2",
        "approvals = 2\nreviewers = [\"ben\", \"author\"]",
    );
    assert_eq!(fixture.count(&site, id), ("ben".to_owned(), false));
}

#[test]
fn a_signature_counts_only_for_what_it_says() {
    let fixture = Fixture::new();
    let id = fixture.propose(Action::Retract);

    let mut turned_round = fixture.decision(id, "ana", Verdict::Reject);
    turned_round.verdict = Verdict::Approve;
    fixture.append(id, Event::Decided(turned_round));

    let mut borrowed = fixture.decision(id, "auditor", Verdict::Approve);
    borrowed.key = fixture.keys["ben"].public();
    fixture.append(id, Event::Decided(borrowed));

    assert_eq!(fixture.count(&fixture.site(), id), (String::new(), false));
}

#[test]
fn approvals_end_when_the_digest_changes() {
    let fixture = Fixture::new();
    let id = fixture.propose(Action::Retract);
    fixture.approve(id, "ana");

    fixture.append(
        id,
        Event::Lapsed {
            cause: "main has changed".to_owned(),
        },
    );
    fixture.freeze(id);
    fixture.approve(id, "ben");

    assert_eq!(
        fixture.count(&fixture.site(), id),
        ("ben".to_owned(), false)
    );
}

#[test]
fn a_purge_needs_two_approvals_where_other_changes_need_one() {
    let fixture = Fixture::new();
    let site = fixture.site_with("approvals = 2", "approvals = 1");

    for (action, is_complete) in [(Action::Retract, true), (Action::Purge, false)] {
        let id = fixture.propose(action);
        fixture.approve(id, "ana");
        assert_eq!(
            fixture.count(&site, id),
            ("ana".to_owned(), is_complete),
            "{action}"
        );
    }
}

#[test]
fn a_request_goes_back_to_review_if_an_approver_loses_the_role() {
    let fixture = Fixture::new();
    let id = fixture.propose(Action::Retract);
    fixture.approve(id, "ana");
    fixture.approve(id, "ben");
    fixture.mark_approved(id);
    assert!(
        Approved::confirm(&fixture.site(), &fixture.ledger, &fixture.request(id))
            .unwrap()
            .is_some()
    );

    let site = fixture.site_with(
        r#"ben.pub", roles = ["reviewer"]"#,
        r#"ben.pub", roles = ["auditor"]"#,
    );
    assert!(
        Approved::confirm(&site, &fixture.ledger, &fixture.request(id))
            .unwrap()
            .is_none()
    );
    assert_eq!(fixture.request(id).state, State::Pending);
}

#[test]
fn a_request_that_only_claims_to_be_approved_gives_no_proof() {
    let fixture = Fixture::new();
    let id = fixture.propose(Action::Purge);
    fixture.approve(id, "ana");
    fixture.approve(id, "ben");

    let mut claimed = fixture.request(id);
    claimed.state = State::Approved;

    let refusal = Approved::confirm(&fixture.site(), &fixture.ledger, &claimed)
        .err()
        .unwrap();
    assert_eq!(refusal.message, "C-1 is pending, not approved");
    assert!(Approved::begun(&fixture.ledger, id).unwrap().is_none());
}
