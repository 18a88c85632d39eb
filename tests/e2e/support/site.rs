//! A test site, the deliveries that are sent to it, and the steps that many tests take on it.

use std::fs;
use std::path::{Path, PathBuf};

use icelock_base::Digest;
use icelock_trust::{Namespace, SecretKey};
use serde_json::Value;
use tempfile::TempDir;

use super::servers::{Catalog, Servers, storage_under_test};
use super::{Ran, Running, icelock};

/// The people who get a key pair. The `icelock.toml` beside this file gives roles to all of them
/// but `stranger`.
const PEOPLE: [&str; 10] = [
    "operator", "trainee", "outsider", "both", "senior", "reviewer", "junior", "analyst",
    "auditor", "stranger",
];

/// An initialised site in a temporary folder. Each private key is in that folder under its owner's
/// name, so `--key senior` works.
pub struct Site {
    folder: TempDir,
    /// The storage servers that the site uses, or `None` for an embedded site.
    pub(super) servers: Option<Servers>,
}

/// A delivery that is built without `icelock pack`, so that a test can make it wrong in any way.
#[derive(Clone)]
pub struct Parcel {
    /// The name of the manifest, without its extension.
    pub name: String,
    /// The comment lines at the top of the manifest.
    pub headers: String,
    /// The name and the content of each data file.
    pub files: Vec<(String, Vec<u8>)>,
    pub signer: &'static str,
}

impl Parcel {
    /// Makes a delivery of one CSV file for the orders feed, labelled INTERNAL and signed by
    /// `operator`.
    pub fn new(sequence: u32, content: impl Into<Vec<u8>>) -> Self {
        let name = format!("orders-{sequence}");
        let headers = format!("# Feed: orders\n# Sequence: {sequence}\n# Label: INTERNAL\n");
        let files = vec![(format!("{name}.csv"), content.into())];
        Self {
            name,
            headers,
            files,
            signer: "operator",
        }
    }

    /// Replaces `from` with `to` in the manifest's headers.
    pub fn header(self, from: &str, to: &str) -> Self {
        assert!(self.headers.contains(from));
        Self {
            headers: self.headers.replace(from, to),
            ..self
        }
    }

    pub fn signed_by(self, signer: &'static str) -> Self {
        Self { signer, ..self }
    }

    /// Returns the manifest's text: the headers, and then a line for each file as `sha256sum`
    /// writes it.
    pub fn manifest(&self) -> String {
        let mut manifest = self.headers.clone();
        for (name, content) in &self.files {
            manifest += &format!("{}  {name}\n", Digest::of(content).hex());
        }
        manifest
    }
}

impl Site {
    /// Creates a site on the storage that is under test, which is embedded unless
    /// `ICELOCK_TEST_STORAGE` is set.
    pub fn new() -> Self {
        match storage_under_test().as_deref() {
            None => Self::embedded(),
            Some("rest") => Self::create(Some(Servers::new(Catalog::Rest))),
            Some(_) => Self::create(Some(Servers::new(Catalog::Sql))),
        }
    }

    /// Creates a site like [`Site::new`], but never with a REST catalog. Use it in a test that
    /// edits what a REST catalog keeps to itself.
    pub fn with_sql_catalog() -> Self {
        if storage_under_test().is_some() {
            Self::create(Some(Servers::new(Catalog::Sql)))
        } else {
            Self::embedded()
        }
    }

    /// Creates a site on SQLite and local files, whatever storage is under test. Use it in a test
    /// of SQLite's files or of the folders under `state/`.
    pub fn embedded() -> Self {
        Self::create(None)
    }

    fn create(servers: Option<Servers>) -> Self {
        let site = Self {
            folder: tempfile::tempdir().unwrap(),
            servers,
        };

        let mut settings = include_str!("icelock.toml").to_owned();
        if let Some(servers) = &site.servers {
            settings += &servers.settings();
        }
        site.write("icelock.toml", settings);
        site.write("contracts/orders.yaml", include_str!("orders.yaml"));
        site.write("metrics/sales.yaml", include_str!("sales.yaml"));
        for person in PEOPLE {
            site.make_key(person);
        }

        site.run("init").exits(0);
        site
    }

    /// Generates a key pair, and writes it to `PERSON` and `keys/PERSON.pub`.
    pub fn make_key(&self, person: &str) {
        let key = SecretKey::generate().unwrap();
        key.write(&self.path(person), None).unwrap();
        self.write(&format!("keys/{person}.pub"), key.public().to_string());
    }

    pub fn is_embedded(&self) -> bool {
        self.servers.is_none()
    }

    /// Returns whether the site uses a REST catalog.
    pub fn is_rest(&self) -> bool {
        self.servers.as_ref().is_some_and(Servers::is_rest)
    }

    pub fn root(&self) -> &Path {
        self.folder.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root().join(name)
    }

    /// Replaces the first `from` in a file with `to`. Fails if the file does not contain `from`.
    #[track_caller]
    pub fn edit(&self, name: &str, from: &str, to: &str) {
        assert!(self.read(name).contains(from), "{from:?} is not in {name}");
        self.write(name, self.read(name).replacen(from, to, 1));
    }

    /// Runs a command in the site's folder and waits for it. [`icelock`] says how `line` is split
    /// into arguments.
    pub fn run(&self, line: &str) -> Ran {
        Ran::of(&mut icelock(self.root(), line))
    }

    /// Runs a command with the clock `seconds` ahead, or behind if that is negative.
    pub fn run_ahead(&self, seconds: i64, line: &str) -> Ran {
        self.write("offset", seconds.to_string());
        Ran::of(icelock(self.root(), line).env("ICELOCK_TEST_CLOCK", self.path("offset")))
    }

    /// Starts a command in the background.
    pub fn start(&self, line: &str) -> Running {
        Running::start(&mut icelock(self.root(), line))
    }

    /// Runs a command with `--json`, asserts that it succeeds, and parses its output.
    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        self.run(&format!("{line} --json")).exits(0).json()
    }

    /// Signs `message` as a manifest, and returns the signature.
    pub fn sign(&self, signer: &str, message: &str) -> String {
        self.sign_as(signer, Namespace::Manifest, message)
    }

    pub fn sign_as(&self, signer: &str, namespace: Namespace, message: &str) -> String {
        // The test keys have no passphrase, so none is ever asked for.
        let key = SecretKey::read(&self.path(signer), || unreachable!()).unwrap();
        key.sign(namespace, message.as_bytes()).unwrap()
    }

    /// Writes a delivery's files, its manifest and its signature into `folder`, in that order.
    pub fn put(&self, folder: &str, parcel: &Parcel) {
        for (name, content) in &parcel.files {
            self.write(&format!("{folder}/{name}"), content);
        }
        self.write(
            &format!("{folder}/{}.sha256", parcel.name),
            parcel.manifest(),
        );
        self.write(
            &format!("{folder}/{}.sha256.sig", parcel.name),
            self.sign(parcel.signer, &parcel.manifest()),
        );
    }

    /// Sets the quiet time to zero, so that whatever is in the inbox counts as having been quiet
    /// for long enough.
    pub fn disable_quiet_time(&self) {
        self.edit("icelock.toml", "quiet_time = \"1h\"", "quiet_time = \"0s\"");
    }

    /// Delivers and ingests a parcel, asserts that it is pending, and returns the id of its
    /// request.
    #[track_caller]
    pub fn stage(&self, parcel: &Parcel) -> String {
        self.put("inbox", parcel);
        let judged = self.json("ingest");
        assert_eq!(judged[0]["state"], "pending", "{judged:#}");
        judged[0]["id"].as_str().unwrap().to_owned()
    }

    /// Stages a parcel, has `senior` approve it, asserts that it is published, and returns the id
    /// of its request.
    #[track_caller]
    pub fn publish(&self, parcel: &Parcel) -> String {
        let id = self.stage(parcel);
        assert_eq!(
            self.json(&format!("approve {id} --key senior --reason fine"))["state"],
            "published"
        );
        id
    }

    /// Requests an export as `analyst`, and returns the request as `senior` sees it. `question`
    /// holds the metrics and options of `icelock export`.
    #[track_caller]
    pub fn ask(&self, question: &str) -> Value {
        let asked = self.json(&format!(
            "export {question} --to partner --purpose planning --key analyst"
        ));
        self.json(&format!(
            "show {} --key senior",
            asked["id"].as_str().unwrap()
        ))
    }

    /// Requests an export, and returns the rows that it would release, in the form `a,b; c,d`.
    #[track_caller]
    pub fn figures(&self, question: &str) -> String {
        let export = self.ask(question);

        let mut lines = Vec::new();
        for row in export["export"]["result"]["rows"].as_array().unwrap() {
            let cells: Vec<&str> = row
                .as_array()
                .unwrap()
                .iter()
                .map(|cell| cell.as_str().unwrap_or(""))
                .collect();
            lines.push(cells.join(","));
        }
        lines.join("; ")
    }

    /// Has a reviewer look at a request and approve it, which they must do in that order once it
    /// has changed.
    pub fn approve_after_looking(&self, id: &str, reviewer: &str) -> Ran {
        self.run(&format!("show {id} --key {reviewer}")).exits(0);
        self.run(&format!("approve {id} --key {reviewer} --reason fine"))
    }

    /// Has two reviewers approve a pending export.
    #[track_caller]
    pub fn release(&self, id: &str) {
        self.json(&format!("approve {id} --key senior --reason fine"));
        assert_eq!(
            self.json(&format!("approve {id} --key reviewer --reason fine"))["state"],
            "released"
        );
    }

    /// Has two reviewers approve a pending change.
    #[track_caller]
    pub fn carry_out(&self, id: &str) {
        self.json(&format!("approve {id} --key senior --reason fine"));
        assert_eq!(
            self.json(&format!("approve {id} --key reviewer --reason fine"))["state"],
            "published"
        );
    }

    /// Requests a repair of the damaged orders table and approves it. Returns what the reviewer was
    /// shown.
    #[track_caller]
    pub fn repair(&self) -> Ran {
        self.run("audit verify").exits(1);

        let asked = self.json("table repair sales.orders --key auditor --reason damaged");
        let id = asked["id"].as_str().unwrap();
        let shown = self.run(&format!("show {id} --key senior")).exits(0);
        assert_eq!(
            self.json(&format!("approve {id} --key senior --reason fine"))["state"],
            "published"
        );

        self.run("audit verify").exits(0);
        shown
    }

    /// Returns the state of a request, such as `pending`.
    pub fn state(&self, id: &str) -> String {
        self.json(&format!("show {id}"))["state"]
            .as_str()
            .unwrap()
            .to_owned()
    }

    /// Returns the id of the snapshot on the orders table's main branch.
    pub fn main(&self) -> Option<i64> {
        self.refs()
            .into_iter()
            .find(|(name, _)| name == "main")
            .map(|(_, snapshot)| snapshot)
    }

    pub fn rows_on_main(&self) -> u64 {
        self.json("table list")[0]["rows"].as_u64().unwrap()
    }

    /// Ingests what is in the inbox, asserts everything that a quarantine promises, and returns the
    /// request. The command must exit with 1 and print `message` with a hint, and the first finding
    /// must come from `check`. No branch or data file may change, the inbox must end up empty, and
    /// every original file must be kept.
    #[track_caller]
    pub fn must_quarantine(&self, check: &str, message: &str) -> Value {
        let mut originals = Vec::new();
        for name in self.files("inbox") {
            let path = self.path("inbox").join(name);
            if path.symlink_metadata().unwrap().is_file() {
                originals.push(fs::read(path).unwrap());
            }
        }
        let before = (self.refs(), self.data_files());

        let judged = self
            .run("ingest --json")
            .exits(1)
            .says("is quarantined")
            .says(message)
            .says("hint: ")
            .json();
        assert_eq!(judged.as_array().unwrap().len(), 1, "{judged:#}");
        let request = &judged[0];
        assert_eq!(
            (&request["state"], &request["branch"]),
            (&"quarantined".into(), &Value::Null)
        );
        assert_eq!(
            (
                &request["findings"][0]["check"],
                &request["findings"][0]["severity"]
            ),
            (&check.into(), &"error".into()),
            "{request:#}"
        );
        assert_eq!((self.refs(), self.data_files()), before);

        // Files that no verified manifest claims may stay in the inbox until the next pass.
        self.run("ingest").exits(0);
        assert_eq!(self.files("inbox"), [""; 0]);
        assert!(originals.iter().all(|original| self.keeps(original)));
        request.clone()
    }
}
