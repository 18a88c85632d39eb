//! What a site stores, seen and changed without icelock. Names are those of an embedded site, wherever the thing really is.

use std::fs;

use arrow::util::display::array_value_to_string;
use icelock_store::{Address, Database, Store};
use icelock_trust::Error;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use serde_json::Value;

use super::servers::Servers;
use super::{Site, files_under};

enum Place<'a> {
    Disk,
    Bucket(Store, &'a str),
    Tables(&'a Servers, &'a str),
}

impl Site {
    /// In one step, so that a running service never reads half a file.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        match self.place(name) {
            Place::Bucket(store, name) => store.write(name, content.as_ref()).unwrap(),
            Place::Tables(servers, file) => servers.put_back(file, content.as_ref()),
            Place::Disk => {
                fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
                fs::write(self.path("draft"), content).unwrap();
                fs::rename(self.path("draft"), self.path(name)).unwrap();
            }
        }
    }

    pub fn bytes(&self, name: &str) -> Vec<u8> {
        match self.place(name) {
            Place::Bucket(store, name) => store.read(name).unwrap(),
            Place::Tables(servers, file) => servers.dump(file),
            Place::Disk => fs::read(self.path(name)).unwrap(),
        }
    }

    pub fn read(&self, name: &str) -> String {
        String::from_utf8(self.bytes(name)).unwrap()
    }

    pub fn remove(&self, name: &str) {
        match self.place(name) {
            Place::Bucket(store, name) => store.delete([name]).unwrap(),
            _ => fs::remove_file(self.path(name)).unwrap(),
        }
    }

    pub fn flip_a_bit(&self, name: &str) {
        let mut content = self.bytes(name);
        let middle = content.len() / 2;
        content[middle] ^= 1;
        self.write(name, content);
    }

    pub fn files(&self, folder: &str) -> Vec<String> {
        match self.place(folder) {
            Place::Bucket(store, inside) => store.under(inside).list().unwrap().into_keys().collect(),
            _ => files_under(&self.path(folder)),
        }
    }

    /// Whether these bytes stand as they are in anything that the site stores.
    pub fn stores(&self, text: &str) -> bool {
        let mut names = ["state", "state/vault", "state/warehouse"].map(|folder| self.named_files(folder)).concat();
        names.push("state/ledger.db".to_owned());
        names.iter().any(|name| self.bytes(name).windows(text.len()).any(|window| window == text.as_bytes()))
    }

    /// Whether the vault, or the folder of files that were set aside, has a file with this content.
    pub fn keeps(&self, content: &[u8]) -> bool {
        ["state/vault", "state/set-aside"]
            .iter()
            .flat_map(|folder| self.named_files(folder))
            .any(|name| self.bytes(&name) == content)
    }

    /// The first column of each row of a SELECT, as text.
    pub fn sql(&self, database: &str, statement: &str) -> Vec<String> {
        let file = Address::File { path: self.path(&format!("state/{database}.db")), has_log: database == "ledger" };
        let mut database =
            self.servers.as_ref().map_or_else(|| Database::connect(file, Error::fault).unwrap(), Servers::database);
        match statement.starts_with("SELECT") {
            true => database.rows::<(String,)>(statement, &[]).unwrap().into_iter().map(|(first,)| first).collect(),
            false => database.script(statement).map(|()| Vec::new()).unwrap(),
        }
    }

    /// The name of the orders table's metadata file.
    pub fn pointer(&self) -> Option<String> {
        let location = match self.rest() {
            Some(servers) => servers.load()?["metadata-location"].as_str().unwrap().to_owned(),
            None => {
                self.sql("catalog", "SELECT metadata_location FROM iceberg_tables WHERE table_name = 'orders'").pop()?
            }
        };
        Some(format!("state/warehouse{}", &location[location.rfind("/sales/orders/").unwrap()..]))
    }

    /// The orders table's branches and their snapshots.
    pub fn refs(&self) -> Vec<(String, i64)> {
        let metadata =
            self.pointer().map_or(Value::Null, |pointer| serde_json::from_slice(&self.bytes(&pointer)).unwrap());
        let refs = metadata["refs"].as_object().into_iter().flatten();
        let mut refs = Vec::from_iter(refs.map(|(name, to)| (name.clone(), to["snapshot-id"].as_i64().unwrap())));
        refs.sort();
        refs
    }

    pub fn data_files(&self) -> Vec<String> {
        self.named_files("state/warehouse").into_iter().filter(|name| name.ends_with(".parquet")).collect()
    }

    /// The stored rows of one delivery, in its order, without the two columns of origin.
    pub fn stored_rows(&self, id: &str) -> Vec<Vec<Option<String>>> {
        let mut rows = Vec::new();
        for name in self.data_files().iter().filter(|name| name.contains(&format!("/{id}-"))) {
            for batch in
                ParquetRecordBatchReaderBuilder::try_new(bytes::Bytes::from(self.bytes(name))).unwrap().build().unwrap()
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

    fn named_files(&self, folder: &str) -> Vec<String> {
        self.files(folder).iter().map(|name| format!("{folder}/{name}")).collect()
    }

    fn rest(&self) -> Option<&Servers> {
        self.servers.as_ref().filter(|servers| servers.is_rest)
    }

    fn place<'a>(&'a self, name: &'a str) -> Place<'a> {
        let Some((servers, inside)) = self.servers.as_ref().zip(name.strip_prefix("state/")) else {
            return Place::Disk;
        };
        match inside.split_once('/').unwrap_or((inside, "")) {
            (part @ ("vault" | "warehouse"), name) => Place::Bucket(servers.store(part), name),
            (file @ ("ledger.db" | "catalog.db"), _) => Place::Tables(servers, file),
            _ => Place::Disk,
        }
    }
}
