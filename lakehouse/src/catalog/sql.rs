//! Iceberg's SQL catalog: for each table, a pointer to its metadata file.

use std::os::unix::fs::MetadataExt;
use std::sync::{Mutex, PoisonError};

use icelock_site::{TableName, durable};
use icelock_store::{Address, Argument, Database, Migration};
use icelock_trust::{Error, ErrorKind, Result};

const NAME: &str = "icelock";
const PART: &str = "catalog";
const MIGRATIONS: &[Migration] = &[Migration { sqlite: SCHEMA, postgres: SCHEMA }];

/// The tables that the JDBC catalog and PyIceberg's SQL catalog expect.
const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS iceberg_tables (
        catalog_name               VARCHAR(255) NOT NULL,
        table_namespace            VARCHAR(255) NOT NULL,
        table_name                 VARCHAR(255) NOT NULL,
        metadata_location          VARCHAR(1000),
        previous_metadata_location VARCHAR(1000),
        iceberg_type               VARCHAR(5),
        PRIMARY KEY (catalog_name, table_namespace, table_name)
    );
    CREATE TABLE IF NOT EXISTS iceberg_namespace_properties (
        catalog_name   VARCHAR(255) NOT NULL,
        namespace      VARCHAR(255) NOT NULL,
        property_key   VARCHAR(255) NOT NULL,
        property_value VARCHAR(1000),
        PRIMARY KEY (catalog_name, namespace, property_key)
    );";

/// A site opens without it, so that its loss can be repaired.
pub struct SqlCatalog {
    address: Address,
    /// With the identity of its file, since a repair puts another file in the place of a lost one.
    connected: Mutex<Option<(Database, Option<u64>)>>,
}

impl SqlCatalog {
    /// Or brings it up to date.
    pub fn create(address: Address) -> Result<Self> {
        if let Address::File { path, .. } = &address {
            fs_err::OpenOptions::new().create(true).append(true).open(path)?;
            durable::sync_folder(durable::parent(path))?;
        }
        let mut database = Database::connect(address.clone(), lost)?;
        database.writing(PART, |database| database.migrate(PART, MIGRATIONS))?;
        Ok(Self { connected: Some((database, file_of(&address))).into(), address })
    }

    pub fn open(address: Address) -> Result<Self> {
        let catalog = Self { address, connected: Mutex::default() };
        match catalog.with(|_| Ok(())) {
            Err(error) if error.kind != ErrorKind::Refused => Err(error),
            _ => Ok(catalog),
        }
    }

    /// Makes an empty one in the place of one that is lost. A damaged file stays beside it.
    pub fn replace_if_lost(&self) -> Result<()> {
        if !self.is_lost()? {
            return Ok(());
        }
        *self.connected.lock().unwrap_or_else(PoisonError::into_inner) = None;
        if let Address::File { path, .. } = &self.address
            && path.exists()
        {
            fs_err::rename(path, path.with_added_extension("damaged"))?;
        }
        Self::create(self.address.clone()).map(drop)
    }

    pub fn is_lost(&self) -> Result<bool> {
        // Between them, these read each table and each index.
        let queries = [
            "SELECT max(metadata_location) FROM iceberg_tables",
            "SELECT max(table_name) FROM iceberg_tables",
            "SELECT max(property_value) FROM iceberg_namespace_properties",
            "SELECT max(property_key) FROM iceberg_namespace_properties",
        ];
        match self.with(|database| queries.iter().try_for_each(|sql| database.rows::<()>(sql, &[]).map(drop))) {
            Ok(()) => Ok(false),
            Err(error) if error.kind == ErrorKind::Refused => Ok(true),
            Err(error) => Err(error),
        }
    }

    pub fn pointer(&self, table: &TableName) -> Result<Option<String>> {
        let sql = "SELECT metadata_location FROM iceberg_tables WHERE catalog_name = $1 AND table_namespace = $2 AND table_name = $3";
        let mut rows = self.with(|database| database.rows::<(Option<String>,)>(sql, &key(table)))?;
        Ok(rows.pop().and_then(|(pointer,)| pointer))
    }

    pub fn tables(&self) -> Result<Vec<String>> {
        let sql = "SELECT table_namespace || '.' || table_name FROM iceberg_tables WHERE catalog_name = $1";
        let rows = self.with(|database| database.rows::<(String,)>(sql, &[Argument::text(NAME)]))?;
        Ok(rows.into_iter().map(|(name,)| name).collect())
    }

    /// With whatever other engines keep in it. What `copy` has already stays as it is.
    pub fn copy_to(&self, copy: &Self) -> Result<()> {
        type Cell = Option<String>;
        let tables = [
            (
                "iceberg_tables",
                "catalog_name, table_namespace, table_name, metadata_location, previous_metadata_location, iceberg_type",
                "",
            ),
            (
                "iceberg_namespace_properties",
                "catalog_name, namespace, property_key, property_value",
                ", CAST(NULL AS TEXT), CAST(NULL AS TEXT)",
            ),
        ];
        copy.writing(|copy| {
            for (table, columns, padding) in tables {
                let count = columns.split(',').count();
                let places = icelock_trust::text::list((1..=count).map(|n| format!("${n}")));
                let insert = format!("INSERT INTO {table} ({columns}) VALUES ({places}) ON CONFLICT DO NOTHING");
                let select = format!("SELECT {columns}{padding} FROM {table}");
                for row in self.with(|database| database.rows::<(Cell, Cell, Cell, Cell, Cell, Cell)>(&select, &[]))? {
                    copy.execute(&insert, &<[Cell; 6]>::from(row).map(Argument::Text)[..count])?;
                }
            }
            Ok(())
        })
    }

    /// Moves the pointer if it still stands at `from`, and returns whether it did. After an error, that is unknown.
    pub fn swap(&self, table: &TableName, from: Option<&str>, to: &str) -> Result<bool> {
        let sql = match from {
            Some(_) => {
                "UPDATE iceberg_tables SET metadata_location = $4, previous_metadata_location = $5
                 WHERE catalog_name = $1 AND table_namespace = $2 AND table_name = $3 AND metadata_location = $5 RETURNING 1"
            }
            None => {
                "INSERT INTO iceberg_tables
                 (catalog_name, table_namespace, table_name, metadata_location, previous_metadata_location, iceberg_type)
                 VALUES ($1, $2, $3, $4, $5, 'TABLE') ON CONFLICT DO NOTHING RETURNING 1"
            }
        };
        let namespace =
            "INSERT INTO iceberg_namespace_properties VALUES ($1, $2, 'exists', 'true') ON CONFLICT DO NOTHING";
        let arguments = [&key(table)[..], &[Argument::text(to), Argument::Text(from.map(str::to_owned))]].concat();
        self.writing(|database| {
            database.execute(namespace, &arguments[..2])?;
            Ok(database.rows::<()>(sql, &arguments)?.len() == 1)
        })
    }

    pub fn remove(&self, table: &TableName) -> Result<()> {
        let sql = "DELETE FROM iceberg_tables WHERE catalog_name = $1 AND table_namespace = $2 AND table_name = $3";
        self.writing(|database| database.execute(sql, &key(table)))
    }

    fn writing<T>(&self, work: impl FnOnce(&mut Database) -> Result<T>) -> Result<T> {
        self.with(|database| database.writing(PART, work))
    }

    fn with<T>(&self, work: impl FnOnce(&mut Database) -> Result<T>) -> Result<T> {
        let mut connected = self.connected.lock().unwrap_or_else(PoisonError::into_inner);
        let file = file_of(&self.address);
        let database = match connected.take() {
            Some((database, same)) if same == file => database,
            _ => self.connect()?,
        };
        work(&mut connected.insert((database, file)).0)
    }

    fn connect(&self) -> Result<Database> {
        let missing = || lost(format!("there is none in {}", self.address));
        if !matches!(self.address, Address::Postgres(_)) && file_of(&self.address).is_none() {
            return Err(missing());
        }
        let mut database = Database::connect(self.address.clone(), lost)?;
        if database.version(PART, MIGRATIONS)? < MIGRATIONS.len() {
            return Err(missing());
        }
        Ok(database)
    }
}

fn lost(cause: String) -> Error {
    Error::refused(format!("this site's catalog is lost or damaged: {cause}"))
        .hint("`icelock table repair TABLE` rebuilds it, a table at a time; for a new site, run `icelock init`")
}

/// The inode of an SQLite database that is there.
fn file_of(address: &Address) -> Option<u64> {
    match address {
        Address::File { path, .. } | Address::Copy(path) => path.metadata().ok().map(|found| found.ino()),
        Address::Postgres(_) => None,
    }
}

fn key(table: &TableName) -> [Argument; 3] {
    [NAME, table.namespace(), table.name()].map(Argument::text)
}
