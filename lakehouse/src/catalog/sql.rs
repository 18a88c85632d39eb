//! Iceberg's SQL catalog: for each table, a pointer to its metadata file.

use std::sync::{Mutex, MutexGuard, PoisonError};

use icelock_site::{TableName, durable};
use icelock_store::{Address, Argument, Database, Migration};
use icelock_trust::{Error, Result};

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

pub struct SqlCatalog(Mutex<Database>);

impl SqlCatalog {
    /// Or brings it up to date.
    pub fn create(address: Address) -> Result<Self> {
        if let Address::File { path, .. } = &address {
            fs_err::OpenOptions::new().create(true).append(true).open(path)?;
            durable::sync_folder(durable::parent(path))?;
        }
        let mut database = Database::connect(address, Error::fault)?;
        database.writing(PART, |database| database.migrate(PART, MIGRATIONS))?;
        Ok(Self(database.into()))
    }

    pub fn open(address: Address) -> Result<Self> {
        let missing = Error::invalid(format!("this site has no catalog in {address}"))
            .hint("run `icelock init` for a new site, or restore it");
        if matches!(&address, Address::File { path, .. } if !path.exists()) {
            return Err(missing);
        }
        let mut database = Database::connect(address, Error::fault)?;
        (database.version(PART, MIGRATIONS)? == MIGRATIONS.len()).then(|| Self(database.into())).ok_or(missing)
    }

    pub fn pointer(&self, table: &TableName) -> Result<Option<String>> {
        let sql = "SELECT metadata_location FROM iceberg_tables WHERE catalog_name = $1 AND table_namespace = $2 AND table_name = $3";
        Ok(self.database().rows::<(Option<String>,)>(sql, &key(table))?.pop().and_then(|(pointer,)| pointer))
    }

    pub fn tables(&self) -> Result<Vec<String>> {
        let sql = "SELECT table_namespace || '.' || table_name FROM iceberg_tables WHERE catalog_name = $1";
        Ok(self.database().rows::<(String,)>(sql, &[Argument::text(NAME)])?.into_iter().map(|(name,)| name).collect())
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
        copy.database().writing(PART, |copy| {
            for (table, columns, padding) in tables {
                let count = columns.split(',').count();
                let places = icelock_trust::text::list((1..=count).map(|n| format!("${n}")));
                let insert = format!("INSERT INTO {table} ({columns}) VALUES ({places}) ON CONFLICT DO NOTHING");
                for row in self.database().rows::<(Cell, Cell, Cell, Cell, Cell, Cell)>(
                    &format!("SELECT {columns}{padding} FROM {table}"),
                    &[],
                )? {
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
        self.database().writing(PART, |database| {
            database.execute(namespace, &arguments[..2])?;
            Ok(database.rows::<()>(sql, &arguments)?.len() == 1)
        })
    }

    fn database(&self) -> MutexGuard<'_, Database> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn key(table: &TableName) -> [Argument; 3] {
    [NAME, table.namespace(), table.name()].map(Argument::text)
}
