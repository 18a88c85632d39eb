//! Iceberg's SQL catalog, which keeps for each table a pointer to its metadata file.

use std::os::unix::fs::MetadataExt;
use std::sync::{Mutex, PoisonError};

use icelock_base::{Error, ErrorKind, Result};
use icelock_site::{TableName, durable};
use icelock_store::{Address, Argument, Database, Migration};

const CATALOG_NAME: &str = "icelock";
const DATABASE_PART: &str = "catalog";
const MIGRATIONS: &[Migration] = &[Migration {
    sqlite: SCHEMA,
    postgres: SCHEMA,
}];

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

/// The catalog in SQLite or PostgreSQL. A site opens even if the database is gone, so that its loss
/// can be repaired.
pub struct SqlCatalog {
    address: Address,
    connection: Mutex<Option<Connection>>,
}

/// A move of one table's pointer. `from` is `None` for a table that the catalog does not have yet.
pub struct Move<'a> {
    pub table: &'a TableName,
    pub from: Option<&'a str>,
    pub to: String,
}

struct Connection {
    database: Database,
    /// The inode of the SQLite file at the time of connecting. A repair puts another file in the
    /// place of a lost one.
    inode: Option<u64>,
}

impl SqlCatalog {
    /// Creates the catalog, or brings an existing one up to date.
    pub fn create(address: Address) -> Result<Self> {
        if let Address::File { path, .. } = &address {
            fs_err::OpenOptions::new()
                .create(true)
                .append(true)
                .open(path)?;
            durable::sync_folder(durable::parent(path))?;
        }

        let mut database = Database::connect(address.clone(), lost_error)?;
        database.in_write_transaction(DATABASE_PART, |database| {
            database.migrate(DATABASE_PART, MIGRATIONS)
        })?;

        let connection = Connection {
            database,
            inode: inode_of(&address),
        };
        Ok(Self {
            address,
            connection: Mutex::new(Some(connection)),
        })
    }

    /// Opens the catalog. If it is lost or damaged, this succeeds and each later use fails.
    pub fn open(address: Address) -> Result<Self> {
        let catalog = Self {
            address,
            connection: Mutex::default(),
        };
        match catalog.with_database(|_| Ok(())) {
            Err(error) if error.kind != ErrorKind::Refused => Err(error),
            _ => Ok(catalog),
        }
    }

    /// Makes an empty catalog in the place of one that is lost. A damaged file is kept beside the
    /// new one.
    pub fn replace_if_lost(&self) -> Result<()> {
        if !self.is_lost()? {
            return Ok(());
        }

        *self
            .connection
            .lock()
            .unwrap_or_else(PoisonError::into_inner) = None;
        if let Address::File { path, .. } = &self.address
            && path.exists()
        {
            fs_err::rename(path, path.with_added_extension("damaged"))?;
        }

        Self::create(self.address.clone())?;
        Ok(())
    }

    /// Returns whether the catalog is missing or damaged.
    pub fn is_lost(&self) -> Result<bool> {
        // Between them, these read each table and each index.
        let queries = [
            "SELECT max(metadata_location) FROM iceberg_tables",
            "SELECT max(table_name) FROM iceberg_tables",
            "SELECT max(property_value) FROM iceberg_namespace_properties",
            "SELECT max(property_key) FROM iceberg_namespace_properties",
        ];
        let outcome = self.with_database(|database| {
            for sql in queries {
                database.rows::<()>(sql, &[])?;
            }
            Ok(())
        });

        match outcome {
            Ok(()) => Ok(false),
            Err(error) if error.kind == ErrorKind::Refused => Ok(true),
            Err(error) => Err(error),
        }
    }

    /// Returns the location of the table's current metadata file, or `None` if the catalog has no
    /// such table.
    pub fn pointer(&self, table: &TableName) -> Result<Option<String>> {
        let sql = "SELECT metadata_location FROM iceberg_tables WHERE catalog_name = $1 AND \
             table_namespace = $2 AND table_name = $3";
        let mut rows = self
            .with_database(|database| database.rows::<(Option<String>,)>(sql, &table_key(table)))?;
        Ok(rows.pop().and_then(|(pointer,)| pointer))
    }

    /// Returns the full name of every table.
    pub fn tables(&self) -> Result<Vec<String>> {
        let sql = "SELECT table_namespace || '.' || table_name FROM iceberg_tables WHERE \
             catalog_name = $1";
        let rows = self.with_database(|database| {
            database.rows::<(String,)>(sql, &[Argument::text(CATALOG_NAME)])
        })?;
        Ok(rows.into_iter().map(|(name,)| name).collect())
    }

    /// Copies the catalog, with whatever other engines keep in it. Rows that `copy` already has
    /// stay as they are.
    pub fn copy_to(&self, copy: &Self) -> Result<()> {
        type Cell = Option<String>;
        type PaddedRow = (Cell, Cell, Cell, Cell, Cell, Cell);

        // Each entry has a table, its columns, and the padding that brings a row to six cells.
        let tables = [
            (
                "iceberg_tables",
                "catalog_name, table_namespace, table_name, metadata_location, \
                 previous_metadata_location, iceberg_type",
                "",
            ),
            (
                "iceberg_namespace_properties",
                "catalog_name, namespace, property_key, property_value",
                ", CAST(NULL AS TEXT), CAST(NULL AS TEXT)",
            ),
        ];

        copy.write_transaction(|copy| {
            for (table, columns, padding) in tables {
                let count = columns.split(',').count();
                let places = icelock_base::text::list((1..=count).map(|n| format!("${n}")));
                let insert = format!(
                    "INSERT INTO {table} ({columns}) VALUES ({places}) ON CONFLICT DO NOTHING"
                );
                let select = format!("SELECT {columns}{padding} FROM {table}");

                let rows =
                    self.with_database(|database| database.rows::<PaddedRow>(&select, &[]))?;
                for row in rows {
                    let arguments = <[Cell; 6]>::from(row).map(Argument::Text);
                    copy.execute(&insert, &arguments[..count])?;
                }
            }
            Ok(())
        })
    }

    /// Moves the pointer if it still stands at `from`, and returns whether it did. After an error,
    /// that is unknown.
    pub fn swap(&self, table: &TableName, from: Option<&str>, to: &str) -> Result<bool> {
        self.swap_all(&[Move {
            table,
            from,
            to: to.to_owned(),
        }])
    }

    /// Makes all of these moves or none, and returns whether it made them. After an error, that is
    /// unknown.
    pub fn swap_all(&self, moves: &[Move<'_>]) -> Result<bool> {
        let mut has_lost_race = false;
        let outcome = self.write_transaction(|database| {
            for change in moves {
                if !change.apply(database)? {
                    // Only an error takes back the moves so far.
                    has_lost_race = true;
                    return Err(Error::fault("another commit came first"));
                }
            }
            Ok(true)
        });
        if has_lost_race { Ok(false) } else { outcome }
    }

    pub fn remove(&self, table: &TableName) -> Result<()> {
        let sql = "DELETE FROM iceberg_tables WHERE catalog_name = $1 AND table_namespace = $2 AND \
             table_name = $3";
        self.write_transaction(|database| database.execute(sql, &table_key(table)))
    }

    fn write_transaction<T>(&self, work: impl FnOnce(&mut Database) -> Result<T>) -> Result<T> {
        self.with_database(|database| database.in_write_transaction(DATABASE_PART, work))
    }

    /// Runs `work` on the database. Connects first if there is no connection, or if the file has
    /// been replaced.
    fn with_database<T>(&self, work: impl FnOnce(&mut Database) -> Result<T>) -> Result<T> {
        let mut cached = self
            .connection
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        let inode = inode_of(&self.address);
        let database = match cached.take() {
            Some(connection) if connection.inode == inode => connection.database,
            _ => self.connect()?,
        };

        let connection = cached.insert(Connection { database, inode });
        work(&mut connection.database)
    }

    fn connect(&self) -> Result<Database> {
        let missing = || lost_error(format!("there is none in {}", self.address));
        let is_sqlite = !matches!(self.address, Address::Postgres(_));
        if is_sqlite && inode_of(&self.address).is_none() {
            return Err(missing());
        }

        let mut database = Database::connect(self.address.clone(), lost_error)?;
        if database.version(DATABASE_PART, MIGRATIONS)? < MIGRATIONS.len() {
            return Err(missing());
        }
        Ok(database)
    }
}

impl Move<'_> {
    /// Returns whether the pointer still stood where it was expected.
    fn apply(&self, database: &mut Database) -> Result<bool> {
        let sql = match self.from {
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
        let insert_namespace = "INSERT INTO iceberg_namespace_properties VALUES ($1, $2, 'exists', 'true') ON \
             CONFLICT DO NOTHING";

        let mut arguments = Vec::from(table_key(self.table));
        arguments.push(Argument::text(&self.to));
        arguments.push(Argument::Text(self.from.map(str::to_owned)));

        database.execute(insert_namespace, &arguments[..2])?;
        let changed_rows = database.rows::<()>(sql, &arguments)?;
        Ok(changed_rows.len() == 1)
    }
}

/// Returns the error for a lost catalog. Its kind, `Refused`, is how a loss is told from other
/// failures.
fn lost_error(cause: String) -> Error {
    Error::refused(format!("this site's catalog is lost or damaged: {cause}")).hint(
        "`icelock table repair TABLE` rebuilds it, a table at a time; for a new site, run \
             `icelock init`",
    )
}

/// Returns the inode of an SQLite database, or `None` if the file is missing or the database is
/// PostgreSQL.
fn inode_of(address: &Address) -> Option<u64> {
    match address {
        Address::File { path, .. } | Address::Copy(path) => {
            path.metadata().ok().map(|found| found.ino())
        }
        Address::Postgres(_) => None,
    }
}

/// Returns the primary key of a table's row in `iceberg_tables`.
fn table_key(table: &TableName) -> [Argument; 3] {
    [CATALOG_NAME, table.namespace(), table.name()].map(Argument::text)
}
