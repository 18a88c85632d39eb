//! Iceberg's SQL catalog: for each table, a pointer to its metadata file.

use std::path::Path;
use std::time::Duration;

use icelock_site::{TableName, durable};
use icelock_trust::{Error, Result, refuse_newer};
use sqlx::sqlite::{SqliteConnectOptions, SqliteSynchronous};
use sqlx::{ConnectOptions, Connection, Executor, SqliteConnection};
use tokio::sync::Mutex;

const NAME: &str = "icelock";
const FORMAT: i64 = 1;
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

pub struct Catalog {
    connection: Mutex<SqliteConnection>,
}

impl Catalog {
    pub async fn open(path: &Path, create: bool) -> Result<Self> {
        if !create && !path.exists() {
            return Err(Error::invalid("this site has no catalog")
                .hint("run `icelock init` for a new site, or restore state/catalog.db"));
        }
        // Not in WAL mode, so that engines with read-only access to the site can open it. That makes a commit
        // depend on the journal's removal, which only the `Extra` level syncs.
        let options = SqliteConnectOptions::new()
            .filename(path)
            .create_if_missing(create)
            .synchronous(SqliteSynchronous::Extra)
            .busy_timeout(Duration::from_secs(30));
        let mut connection = options.connect().await.map_err(unavailable)?;
        let format: i64 =
            sqlx::query_scalar("PRAGMA user_version").fetch_one(&mut connection).await.map_err(unavailable)?;
        refuse_newer("state/catalog.db", format, FORMAT)?;
        if create && format == 0 {
            connection.execute(&*format!("{SCHEMA} PRAGMA user_version = {FORMAT};")).await.map_err(unavailable)?;
            durable::sync_folder(durable::parent(path))?;
        }
        Ok(Self { connection: Mutex::new(connection) })
    }

    pub async fn pointer(&self, table: &TableName) -> Result<Option<String>> {
        let sql = "SELECT metadata_location FROM iceberg_tables WHERE catalog_name = $1 AND table_namespace = $2 AND table_name = $3";
        let query = sqlx::query_scalar(sql).bind(NAME).bind(table.namespace()).bind(table.name());
        query.fetch_optional(&mut *self.connection.lock().await).await.map_err(unavailable)
    }

    pub async fn tables(&self) -> Result<Vec<String>> {
        let sql = "SELECT table_namespace || '.' || table_name FROM iceberg_tables WHERE catalog_name = $1 ORDER BY 1";
        sqlx::query_scalar(sql).bind(NAME).fetch_all(&mut *self.connection.lock().await).await.map_err(unavailable)
    }

    pub async fn copy_to(&self, path: &Path) -> Result<()> {
        let query = sqlx::query("VACUUM INTO $1").bind(path.to_string_lossy());
        query.execute(&mut *self.connection.lock().await).await.map(drop).map_err(unavailable)
    }

    /// Moves the pointer if it still stands at `from`, and returns whether it did. After an error, that is unknown.
    pub async fn swap(&self, table: &TableName, from: Option<&str>, to: &str) -> Result<bool> {
        let sql = match from {
            Some(_) => {
                "UPDATE iceberg_tables SET metadata_location = $4, previous_metadata_location = $5
                 WHERE catalog_name = $1 AND table_namespace = $2 AND table_name = $3 AND metadata_location = $5"
            }
            None => {
                "INSERT INTO iceberg_tables
                     (catalog_name, table_namespace, table_name, metadata_location, previous_metadata_location, iceberg_type)
                 VALUES ($1, $2, $3, $4, $5, 'TABLE') ON CONFLICT DO NOTHING"
            }
        };
        let namespace =
            "INSERT INTO iceberg_namespace_properties VALUES ($1, $2, 'exists', 'true') ON CONFLICT DO NOTHING";
        let mut connection = self.connection.lock().await;
        let swap = async {
            let mut transaction = connection.begin_with("BEGIN IMMEDIATE").await?;
            sqlx::query(namespace).bind(NAME).bind(table.namespace()).execute(&mut *transaction).await?;
            let query = sqlx::query(sql).bind(NAME).bind(table.namespace()).bind(table.name()).bind(to).bind(from);
            let moved = query.execute(&mut *transaction).await?.rows_affected() == 1;
            transaction.commit().await.map(|()| moved)
        };
        swap.await.map_err(unavailable)
    }
}

fn unavailable(cause: sqlx::Error) -> Error {
    Error::fault(format!("state/catalog.db: {cause}")).hint("run the command again; nothing is lost")
}
