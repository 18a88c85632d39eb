use std::fs;
use std::path::{Path, PathBuf};

use icelock_trust::{Digest, Namespace, SecretKey};
use serde_json::Value;
use tempfile::TempDir;

use super::servers::{Servers, storage_under_test};
use super::{Ran, Running, icelock};

const PEOPLE: [&str; 10] =
    ["operator", "trainee", "outsider", "both", "senior", "reviewer", "junior", "analyst", "auditor", "stranger"];

/// Private keys lie in the site's folder under their owners' names, so `--key senior` works.
pub struct Site {
    folder: TempDir,
    pub(super) servers: Option<Servers>,
}

/// A delivery, built without `icelock pack` so that it can be wrong in any way.
#[derive(Clone)]
pub struct Parcel {
    pub name: String,
    pub headers: String,
    pub files: Vec<(String, Vec<u8>)>,
    pub signer: &'static str,
}

impl Parcel {
    pub fn new(sequence: u32, content: impl Into<Vec<u8>>) -> Self {
        let (name, headers) =
            (format!("orders-{sequence}"), format!("# Feed: orders\n# Sequence: {sequence}\n# Label: INTERNAL\n"));
        Self { files: vec![(format!("{name}.csv"), content.into())], name, headers, signer: "operator" }
    }

    pub fn header(self, from: &str, to: &str) -> Self {
        assert!(self.headers.contains(from));
        Self { headers: self.headers.replace(from, to), ..self }
    }

    pub fn signed_by(self, signer: &'static str) -> Self {
        Self { signer, ..self }
    }

    pub fn manifest(&self) -> String {
        self.headers.clone()
            + &self
                .files
                .iter()
                .map(|(name, content)| format!("{}  {name}\n", Digest::of(content).hex()))
                .collect::<String>()
    }
}

impl Site {
    /// On the storage that is under test.
    pub fn new() -> Self {
        Self::on(storage_under_test().map(|kind| Servers::new(kind == "rest")))
    }

    /// For a test that edits what a REST catalog keeps to itself.
    pub fn with_sql_catalog() -> Self {
        Self::on(storage_under_test().map(|_| Servers::new(false)))
    }

    /// For a test of SQLite's files, or of the folders under `state/`.
    pub fn embedded() -> Self {
        Self::on(None)
    }

    fn on(servers: Option<Servers>) -> Self {
        let site = Self { folder: tempfile::tempdir().unwrap(), servers };
        site.write(
            "icelock.toml",
            include_str!("icelock.toml").to_owned() + &site.servers.as_ref().map(Servers::settings).unwrap_or_default(),
        );
        site.write("contracts/orders.yaml", include_str!("orders.yaml"));
        site.write("metrics/sales.yaml", include_str!("sales.yaml"));
        PEOPLE.into_iter().for_each(|person| site.make_key(person));
        site.run("init").exits(0);
        site
    }

    pub fn make_key(&self, person: &str) {
        let key = SecretKey::generate().unwrap();
        key.write(&self.path(person), None).unwrap();
        self.write(&format!("keys/{person}.pub"), key.public().to_string());
    }

    pub fn is_embedded(&self) -> bool {
        self.servers.is_none()
    }

    pub fn is_rest(&self) -> bool {
        self.servers.as_ref().is_some_and(|servers| servers.is_rest)
    }

    pub fn root(&self) -> &Path {
        self.folder.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root().join(name)
    }

    #[track_caller]
    pub fn edit(&self, name: &str, from: &str, to: &str) {
        assert!(self.read(name).contains(from), "{from:?} is not in {name}");
        self.write(name, self.read(name).replacen(from, to, 1));
    }

    pub fn run(&self, line: &str) -> Ran {
        Ran::of(&mut icelock(self.root(), line))
    }

    /// With the clock so many seconds ahead.
    pub fn run_ahead(&self, seconds: i64, line: &str) -> Ran {
        self.write("offset", seconds.to_string());
        Ran::of(icelock(self.root(), line).env("ICELOCK_TEST_CLOCK", self.path("offset")))
    }

    pub fn start(&self, line: &str) -> Running {
        Running::start(&mut icelock(self.root(), line))
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        self.run(&format!("{line} --json")).exits(0).json()
    }

    pub fn sign(&self, signer: &str, message: &str) -> String {
        self.sign_as(signer, Namespace::Manifest, message)
    }

    pub fn sign_as(&self, signer: &str, namespace: Namespace, message: &str) -> String {
        SecretKey::read(&self.path(signer), || unreachable!()).unwrap().sign(namespace, message.as_bytes()).unwrap()
    }

    pub fn put(&self, folder: &str, parcel: &Parcel) {
        parcel.files.iter().for_each(|(name, content)| self.write(&format!("{folder}/{name}"), content));
        self.write(&format!("{folder}/{}.sha256", parcel.name), parcel.manifest());
        self.write(&format!("{folder}/{}.sha256.sig", parcel.name), self.sign(parcel.signer, &parcel.manifest()));
    }

    /// From now on, whatever lies in the inbox counts as having been quiet for long enough.
    pub fn lose_patience(&self) {
        self.edit("icelock.toml", "quiet_time = \"1h\"", "quiet_time = \"0s\"");
    }

    /// Delivers, and returns the id of the pending request.
    #[track_caller]
    pub fn stage(&self, parcel: &Parcel) -> String {
        self.put("inbox", parcel);
        let judged = self.json("ingest");
        assert_eq!(judged[0]["state"], "pending", "{judged:#}");
        judged[0]["id"].as_str().unwrap().to_owned()
    }

    #[track_caller]
    pub fn publish(&self, parcel: &Parcel) -> String {
        let id = self.stage(parcel);
        assert_eq!(self.json(&format!("approve {id} --key senior --reason fine"))["state"], "published");
        id
    }

    /// Asks as `analyst`, and gives the export as `senior` sees it.
    #[track_caller]
    pub fn ask(&self, question: &str) -> Value {
        let asked = self.json(&format!("export {question} --to partner --purpose planning --key analyst"));
        self.json(&format!("show {} --key senior", asked["id"].as_str().unwrap()))
    }

    /// The rows that would leave, as `a,b; c,d`.
    #[track_caller]
    pub fn figures(&self, question: &str) -> String {
        let rows = self.ask(question)["export"]["result"]["rows"].clone();
        let line = |row: &Value| {
            Vec::from_iter(row.as_array().unwrap().iter().map(|cell| cell.as_str().unwrap_or(""))).join(",")
        };
        Vec::from_iter(rows.as_array().unwrap().iter().map(line)).join("; ")
    }

    /// Has a reviewer look at a request and approve it, which they must do in that order once it has changed.
    pub fn approve_after_looking(&self, id: &str, reviewer: &str) -> Ran {
        self.run(&format!("show {id} --key {reviewer}")).exits(0);
        self.run(&format!("approve {id} --key {reviewer} --reason fine"))
    }

    /// Has two reviewers approve a pending export.
    #[track_caller]
    pub fn release(&self, id: &str) {
        self.json(&format!("approve {id} --key senior --reason fine"));
        assert_eq!(self.json(&format!("approve {id} --key reviewer --reason fine"))["state"], "released");
    }

    /// Has two reviewers approve a pending change.
    #[track_caller]
    pub fn carry_out(&self, id: &str) {
        self.json(&format!("approve {id} --key senior --reason fine"));
        assert_eq!(self.json(&format!("approve {id} --key reviewer --reason fine"))["state"], "published");
    }

    /// Asks for the repair of the orders table and approves it. Returns what its reviewer was told.
    #[track_caller]
    pub fn repair(&self) -> Ran {
        self.run("audit verify").exits(1);
        let asked = self.json("table repair sales.orders --key auditor --reason damaged");
        let id = asked["id"].as_str().unwrap();
        let shown = self.run(&format!("show {id} --key senior")).exits(0);
        assert_eq!(self.json(&format!("approve {id} --key senior --reason fine"))["state"], "published");
        self.run("audit verify").exits(0);
        shown
    }

    pub fn state(&self, id: &str) -> String {
        self.json(&format!("show {id}"))["state"].as_str().unwrap().to_owned()
    }

    pub fn main(&self) -> Option<i64> {
        self.refs().into_iter().find(|(name, _)| name == "main").map(|(_, snapshot)| snapshot)
    }

    pub fn rows_on_main(&self) -> u64 {
        self.json("table list")[0]["rows"].as_u64().unwrap()
    }

    /// Judges what lies in the inbox, and requires all that a refusal promises: the status, a finding of this check,
    /// this message with a hint, no change to any branch or data file, an empty inbox, and every original kept.
    #[track_caller]
    pub fn must_quarantine(&self, check: &str, message: &str) -> Value {
        let regular = self
            .files("inbox")
            .into_iter()
            .map(|name| self.path("inbox").join(name))
            .filter(|path| path.symlink_metadata().unwrap().is_file());
        let originals: Vec<Vec<u8>> = regular.map(|path| fs::read(path).unwrap()).collect();
        let before = (self.refs(), self.data_files());
        let judged = self.run("ingest --json").exits(1).says("is quarantined").says(message).says("hint: ").json();
        assert_eq!(judged.as_array().unwrap().len(), 1, "{judged:#}");
        let request = &judged[0];
        assert_eq!((&request["state"], &request["branch"]), (&"quarantined".into(), &Value::Null));
        assert_eq!(
            (&request["findings"][0]["check"], &request["findings"][0]["severity"]),
            (&check.into(), &"error".into()),
            "{request:#}"
        );
        assert_eq!((self.refs(), self.data_files()), before);
        // Files that no verified manifest claims leave with the next pass, if not with this one.
        self.run("ingest").exits(0);
        assert_eq!(self.files("inbox"), [""; 0]);
        assert!(originals.iter().all(|original| self.keeps(original)));
        request.clone()
    }
}
