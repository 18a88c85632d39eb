use std::fs;
use std::path::{Path, PathBuf};

use arrow::util::display::array_value_to_string;
use icelock_trust::{Digest, Namespace, SecretKey};
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use serde_json::Value;
use sqlx::{Connection, Row, SqliteConnection};
use tempfile::TempDir;

use super::{Ran, Running, files_under, icelock};

const PEOPLE: [&str; 10] =
    ["operator", "trainee", "outsider", "both", "senior", "reviewer", "junior", "analyst", "auditor", "stranger"];

/// Private keys lie in the site's folder under their owners' names, so `--key senior` works.
pub struct Site(TempDir);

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
    pub fn new() -> Self {
        let site = Self(tempfile::tempdir().unwrap());
        site.write("icelock.toml", include_str!("icelock.toml"));
        site.write("contracts/orders.yaml", include_str!("orders.yaml"));
        site.write("metrics/sales.yaml", include_str!("sales.yaml"));
        for person in PEOPLE {
            let key = SecretKey::generate().unwrap();
            key.write(&site.path(person), None).unwrap();
            site.write(&format!("keys/{person}.pub"), key.public().to_string());
        }
        site.run("init").exits(0);
        site
    }

    pub fn root(&self) -> &Path {
        self.0.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root().join(name)
    }

    /// In one step, so that a running service never reads half a file.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path("draft"), content).unwrap();
        fs::rename(self.path("draft"), self.path(name)).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    #[track_caller]
    pub fn edit(&self, name: &str, from: &str, to: &str) {
        assert!(self.read(name).contains(from), "{from:?} is not in {name}");
        self.write(name, self.read(name).replacen(from, to, 1));
    }

    pub fn files(&self, folder: &str) -> Vec<String> {
        files_under(&self.path(folder))
    }

    pub fn run(&self, line: &str) -> Ran {
        Ran::of(&mut icelock(self.root(), line))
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

    /// Whether these bytes stand as they are in any file that the site stores.
    pub fn stores(&self, text: &str) -> bool {
        let has = |name: &String| {
            fs::read(self.path("state").join(name)).unwrap().windows(text.len()).any(|window| window == text.as_bytes())
        };
        self.files("state").iter().any(has)
    }

    pub fn state(&self, id: &str) -> String {
        self.json(&format!("show {id}"))["state"].as_str().unwrap().to_owned()
    }

    /// The first column of each row, as text.
    pub fn sql(&self, database: &str, statement: &str) -> Vec<String> {
        tokio::runtime::Runtime::new().unwrap().block_on(async {
            let mut connection =
                SqliteConnection::connect(self.path(&format!("state/{database}.db")).to_str().unwrap()).await.unwrap();
            let rows = sqlx::raw_sql(statement).fetch_all(&mut connection).await.unwrap();
            connection.close().await.unwrap();
            rows.iter().map(|row| row.get(0)).collect()
        })
    }

    /// The path of the orders table's metadata file.
    pub fn pointer(&self) -> Option<PathBuf> {
        let location =
            self.sql("catalog", "SELECT metadata_location FROM iceberg_tables WHERE table_name = 'orders'").pop()?;
        Some(location.strip_prefix("file://").unwrap().into())
    }

    /// The orders table's branches and their snapshots, read without icelock.
    pub fn refs(&self) -> Vec<(String, i64)> {
        let Some(pointer) = self.pointer() else { return Vec::new() };
        let metadata: Value = serde_json::from_slice(&fs::read(pointer).unwrap()).unwrap();
        let refs = metadata["refs"].as_object().into_iter().flatten();
        let mut refs = Vec::from_iter(refs.map(|(name, to)| (name.clone(), to["snapshot-id"].as_i64().unwrap())));
        refs.sort();
        refs
    }

    pub fn main(&self) -> Option<i64> {
        self.refs().into_iter().find(|(name, _)| name == "main").map(|(_, snapshot)| snapshot)
    }

    pub fn rows_on_main(&self) -> u64 {
        self.json("table list")[0]["rows"].as_u64().unwrap()
    }

    /// Relative to the site.
    pub fn data_files(&self) -> Vec<String> {
        self.files("state/warehouse")
            .into_iter()
            .filter(|name| name.ends_with(".parquet"))
            .map(|name| format!("state/warehouse/{name}"))
            .collect()
    }

    /// The stored rows of one delivery, in its order, without the two columns of origin.
    pub fn stored_rows(&self, id: &str) -> Vec<Vec<Option<String>>> {
        let mut rows = Vec::new();
        for name in self.data_files().iter().filter(|name| name.contains(&format!("/{id}-"))) {
            for batch in ParquetRecordBatchReaderBuilder::try_new(fs::File::open(self.path(name)).unwrap())
                .unwrap()
                .build()
                .unwrap()
            {
                let batch = batch.unwrap();
                let cells = |row| {
                    batch
                        .columns()
                        .iter()
                        .map(|column| column.is_valid(row).then(|| array_value_to_string(column, row).unwrap()))
                        .collect::<Vec<_>>()
                };
                rows.extend((0..batch.num_rows()).map(cells));
            }
        }
        rows.sort_by_key(|row| row.last().unwrap().as_ref().unwrap().parse::<usize>().unwrap());
        for (row, record) in rows.iter_mut().zip(1..) {
            assert_eq!(row.split_off(row.len() - 2), [Some(id.to_owned()), Some(record.to_string())]);
        }
        rows
    }

    /// Whether the vault, or the folder of files that were set aside, has a file with this content.
    pub fn keeps(&self, content: &[u8]) -> bool {
        let has = |folder: &str| {
            self.files(folder)
                .iter()
                .any(|name| fs::read(self.path(folder).join(name)).is_ok_and(|kept| kept == content))
        };
        has("state/vault") || has("state/set-aside")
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
