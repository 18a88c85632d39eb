//! Reads and changes what a site stores, without going through icelock.
//!
//! A test always uses the file names of an embedded site. When the site is on PostgreSQL and S3,
//! these helpers translate each name to where the data really is.

use std::fs;

use arrow::array::RecordBatch;
use arrow::util::display::array_value_to_string;
use icelock_base::Error;
use icelock_store::{Address, Database, Store};
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use serde_json::Value;

use super::servers::Servers;
use super::{Site, files_under};

/// The place where a file of the site really is.
enum Location<'a> {
    /// A file in the site's folder.
    Disk,
    /// An object in S3, with its name in that store.
    Bucket(Store, &'a str),
    /// The PostgreSQL tables that replace the SQLite file of this name.
    Tables(&'a Servers, &'a str),
}

impl Site {
    /// Writes a file in one step, so that a running service never reads half of it.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        match self.locate(name) {
            Location::Bucket(store, name) => store.write(name, content.as_ref()).unwrap(),
            Location::Tables(servers, file) => servers.restore(file, content.as_ref()),
            Location::Disk => {
                fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
                fs::write(self.path("draft"), content).unwrap();
                fs::rename(self.path("draft"), self.path(name)).unwrap();
            }
        }
    }

    pub fn bytes(&self, name: &str) -> Vec<u8> {
        match self.locate(name) {
            Location::Bucket(store, name) => store.read(name).unwrap(),
            Location::Tables(servers, file) => servers.dump(file),
            Location::Disk => fs::read(self.path(name)).unwrap(),
        }
    }

    pub fn read(&self, name: &str) -> String {
        String::from_utf8(self.bytes(name)).unwrap()
    }

    pub fn remove(&self, name: &str) {
        match self.locate(name) {
            Location::Bucket(store, name) => store.delete([name]).unwrap(),
            Location::Disk | Location::Tables(..) => fs::remove_file(self.path(name)).unwrap(),
        }
    }

    /// Corrupts a file by flipping one bit in the middle of it.
    pub fn flip_a_bit(&self, name: &str) {
        let mut content = self.bytes(name);
        let middle = content.len() / 2;
        content[middle] ^= 1;
        self.write(name, content);
    }

    /// Lists every file under `folder`, at any depth, by its path relative to `folder`.
    pub fn files(&self, folder: &str) -> Vec<String> {
        match self.locate(folder) {
            Location::Bucket(store, inside) => {
                store.under(inside).list().unwrap().into_keys().collect()
            }
            Location::Disk | Location::Tables(..) => files_under(&self.path(folder)),
        }
    }

    /// Returns whether `text` appears, byte for byte, in anything that the site stores.
    pub fn stores(&self, text: &str) -> bool {
        let mut names = ["state", "state/vault", "state/warehouse"]
            .map(|folder| self.paths_under(folder))
            .concat();
        names.push("state/ledger.db".to_owned());
        names.iter().any(|name| {
            self.bytes(name)
                .windows(text.len())
                .any(|window| window == text.as_bytes())
        })
    }

    /// Returns whether the vault, or the folder of files that were set aside, has a file with this
    /// content.
    pub fn keeps(&self, content: &[u8]) -> bool {
        ["state/vault", "state/set-aside"]
            .iter()
            .flat_map(|folder| self.paths_under(folder))
            .any(|name| self.bytes(&name) == content)
    }

    /// Runs a statement on the database `ledger` or `catalog`. Returns the first column of each row
    /// of a SELECT, as text, and nothing for any other statement.
    pub fn sql(&self, database: &str, statement: &str) -> Vec<String> {
        let mut connection = match &self.servers {
            Some(servers) => servers.database(),
            None => {
                let path = self.path(&format!("state/{database}.db"));
                Database::connect(
                    Address::File {
                        path,
                        has_log: database == "ledger",
                    },
                    Error::fault,
                )
                .unwrap()
            }
        };

        if statement.starts_with("SELECT") {
            let rows = connection.rows::<(String,)>(statement, &[]).unwrap();
            rows.into_iter().map(|(first,)| first).collect()
        } else {
            connection.execute_script(statement).unwrap();
            Vec::new()
        }
    }

    /// Returns the path of the metadata file that the catalog points to for the orders table, or
    /// `None` if there is no such table.
    pub fn pointer(&self) -> Option<String> {
        let location = match &self.servers {
            Some(servers) if servers.is_rest() => servers.load_orders_table()?["metadata-location"]
                .as_str()
                .unwrap()
                .to_owned(),
            _ => self
                .sql(
                    "catalog",
                    "SELECT metadata_location FROM iceberg_tables WHERE table_name = 'orders'",
                )
                .pop()?,
        };
        Some(format!(
            "state/warehouse{}",
            &location[location.rfind("/sales/orders/").unwrap()..]
        ))
    }

    /// Returns each branch of the orders table with its snapshot id, sorted by name.
    pub fn refs(&self) -> Vec<(String, i64)> {
        let Some(pointer) = self.pointer() else {
            return Vec::new();
        };
        let metadata: Value = serde_json::from_slice(&self.bytes(&pointer)).unwrap();
        let Some(branches) = metadata["refs"].as_object() else {
            return Vec::new();
        };

        let mut refs = Vec::new();
        for (name, branch) in branches {
            refs.push((name.clone(), branch["snapshot-id"].as_i64().unwrap()));
        }
        refs.sort();
        refs
    }

    /// Lists the Parquet files in the warehouse.
    pub fn data_files(&self) -> Vec<String> {
        self.paths_under("state/warehouse")
            .into_iter()
            .filter(|name| name.ends_with(".parquet"))
            .collect()
    }

    /// Returns the stored rows of one delivery, in the order of delivery, without the two columns
    /// that record their origin.
    pub fn stored_rows(&self, id: &str) -> Vec<Vec<Option<String>>> {
        let mut rows = Vec::new();
        for name in self
            .data_files()
            .iter()
            .filter(|name| name.contains(&format!("/{id}-")))
        {
            let content = bytes::Bytes::from(self.bytes(name));
            let batches = ParquetRecordBatchReaderBuilder::try_new(content)
                .unwrap()
                .build()
                .unwrap();
            for batch in batches {
                let batch = batch.unwrap();
                for row in 0..batch.num_rows() {
                    rows.push(cells_as_text(&batch, row));
                }
            }
        }

        // The last two columns hold the delivery's id and the row's number in that delivery.
        rows.sort_by_key(|row| {
            row.last()
                .unwrap()
                .as_ref()
                .unwrap()
                .parse::<usize>()
                .unwrap()
        });
        for (row, record) in rows.iter_mut().zip(1..) {
            assert_eq!(
                row.split_off(row.len() - 2),
                [Some(id.to_owned()), Some(record.to_string())]
            );
        }
        rows
    }

    /// Lists every file under `folder`, by its path relative to the site's folder.
    fn paths_under(&self, folder: &str) -> Vec<String> {
        self.files(folder)
            .iter()
            .map(|name| format!("{folder}/{name}"))
            .collect()
    }

    fn locate<'a>(&'a self, name: &'a str) -> Location<'a> {
        let Some(servers) = &self.servers else {
            return Location::Disk;
        };
        let Some(inside) = name.strip_prefix("state/") else {
            return Location::Disk;
        };

        match inside.split_once('/').unwrap_or((inside, "")) {
            (part @ ("vault" | "warehouse"), name) => Location::Bucket(servers.store(part), name),
            (file @ ("ledger.db" | "catalog.db"), _) => Location::Tables(servers, file),
            _ => Location::Disk,
        }
    }
}

/// Formats each cell of one row, with `None` for a null.
fn cells_as_text(batch: &RecordBatch, row: usize) -> Vec<Option<String>> {
    let mut cells = Vec::new();
    for column in batch.columns() {
        let cell = if column.is_valid(row) {
            Some(array_value_to_string(column, row).unwrap())
        } else {
            None
        };
        cells.push(cell);
    }
    cells
}
