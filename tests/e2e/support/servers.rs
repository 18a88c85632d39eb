//! Gives a test site its own PostgreSQL schema, S3 prefix and table bucket on the real servers that
//! `tests/enclave/run` starts.

use std::env::var;
use std::sync::Arc;
use std::time::Duration;

use icelock_base::{Error, random_hex};
use icelock_store::http::{Endpoint, HttpRequest, HttpResponse};
use icelock_store::{Address, Authority, Database, KeyFiles, Postgres, S3Settings, Secret, Store};
use serde_json::{Value, json};

const LEDGER_TABLES: &str = "entries entry_terms head checkpoints annexes requests intents";

/// The kind of Iceberg catalog that a site uses.
#[derive(Clone, Copy, PartialEq)]
pub enum Catalog {
    Sql,
    Rest,
}

/// One site's storage on the shared servers. Its schema is dropped at the end, unless the test has
/// failed.
pub struct Servers {
    /// The random name of the site's schema, prefix and table bucket.
    name: String,
    catalog: Catalog,
    s3: Arc<S3Settings>,
}

/// Returns the storage that the tests run on, which is `postgres` or `rest`. `None` means that
/// sites are embedded.
pub fn storage_under_test() -> Option<String> {
    var("ICELOCK_TEST_STORAGE").ok()
}

impl Servers {
    /// Creates the schema and, for a REST catalog, the table bucket.
    pub fn new(catalog: Catalog) -> Self {
        let keys = KeyFiles {
            access_key: secret("AWS_ACCESS_KEY_ID"),
            secret_key: secret("AWS_SECRET_ACCESS_KEY"),
            session_token: secret("AWS_SESSION_TOKEN"),
        };
        let endpoint = Endpoint::new(
            &var("ICELOCK_TEST_S3").unwrap(),
            None,
            Duration::from_secs(60),
        );
        let s3 = S3Settings {
            endpoint,
            region: "us-east-1".into(),
            path_style: true,
            keys,
            encryption: None,
            kms_key: None,
            part_size: 5 << 20,
        };

        let servers = Self {
            name: format!("site{}", random_hex::<8>().unwrap()),
            catalog,
            s3: s3.into(),
        };
        servers
            .database()
            .execute_script(&format!("CREATE SCHEMA {}", servers.name))
            .unwrap();
        if servers.is_rest() {
            let url = format!("{}/buckets", servers.s3.endpoint.url);
            let made = servers.call("PUT", url, json!({ "name": servers.name }).to_string());
            assert!(made.is_success(), "{}", String::from_utf8_lossy(&made.body));
        }
        servers
    }

    pub fn is_rest(&self) -> bool {
        self.catalog == Catalog::Rest
    }

    /// Returns the sections of `icelock.toml` that select this storage. The lease is short, because
    /// tests kill its holders.
    pub fn settings(&self) -> String {
        let name = &self.name;
        let url = self.database_url();
        let endpoint = &self.s3.endpoint.url;
        let tables = match self.catalog {
            Catalog::Rest => format!(
                "catalog = {{ uri = \"{}\", warehouse = \"s3://{name}/\", prefix = \"{name}\", \
                 sigv4 = \"s3\" }}",
                var("ICELOCK_TEST_CATALOG").unwrap()
            ),
            Catalog::Sql => format!("warehouse = \"{}\"", self.store("warehouse")),
        };
        let vault = self.store("vault");
        format!(
            "\n[workers]\nlease = \"2s\"\n\n[storage]\ndatabase = \"{url}\"\nvault = \"{vault}\"\n\
             s3.endpoint = \"{endpoint}\"\n{tables}\n"
        )
    }

    /// Opens a part of the site in S3. `part` is `vault` or `warehouse`.
    pub fn store(&self, part: &str) -> Store {
        let place = if self.is_rest() && part == "warehouse" {
            format!("s3://{}", self.name)
        } else {
            format!("s3://icelock/{}/{part}", self.name)
        };
        Store::in_bucket(&place, &self.s3, None).unwrap()
    }

    pub fn database(&self) -> Database {
        let postgres = Postgres::new(
            &self.database_url(),
            secret("PGPASSWORD"),
            Duration::from_secs(30),
        )
        .unwrap();
        Database::connect(Address::Postgres(postgres), Error::fault).unwrap()
    }

    /// Returns what the REST catalog says about the orders table, or `None` if it has no such
    /// table.
    pub fn load_orders_table(&self) -> Option<Value> {
        let url = format!(
            "{}/v1/{}/namespaces/sales/tables/orders",
            var("ICELOCK_TEST_CATALOG").unwrap(),
            self.name
        );
        let reply = self.call("GET", url, String::new());
        if reply.status == 404 {
            return None;
        }
        Some(serde_json::from_slice(&reply.body).unwrap())
    }

    /// Returns the equivalent of the file `ledger.db` or `catalog.db`: every row of its tables, as
    /// JSON.
    pub fn dump(&self, file: &str) -> Vec<u8> {
        let fields: Vec<String> = tables_of(file)
            .map(|table| format!("'{table}', (SELECT COALESCE(json_agg(t), '[]') FROM {table} t)"))
            .collect();
        let query = format!("SELECT json_build_object({})::text", fields.join(", "));

        let (dump,) = self
            .database()
            .rows::<(String,)>(&query, &[])
            .unwrap()
            .remove(0);
        dump.into_bytes()
    }

    /// Replaces the rows of those tables with the rows in a result of [`Servers::dump`].
    pub fn restore(&self, file: &str, dump: &[u8]) {
        let mut database = self.database();
        let arguments = [icelock_store::Argument::text(String::from_utf8_lossy(dump))];
        for table in tables_of(file) {
            database
                .execute_script(&format!("DELETE FROM {table}"))
                .unwrap();
            let insert = format!(
                "INSERT INTO {table} SELECT * FROM json_populate_recordset(NULL::{table}, \
                 $1::json -> '{table}')"
            );
            database.execute(&insert, &arguments).unwrap();
        }
    }

    fn database_url(&self) -> String {
        format!(
            "{}?options[search_path]={}",
            var("ICELOCK_TEST_POSTGRES").unwrap(),
            self.name
        )
    }

    /// Sends a signed request. A `PUT` creates a table bucket, so it is signed for the S3 Tables
    /// service.
    fn call(&self, method: &'static str, url: String, body: String) -> HttpResponse {
        let mut outgoing =
            HttpRequest::new(method, url).with_header("content-type", "application/x-amz-json-1.1");
        let signed = match method {
            "PUT" => self.s3.keys.read().unwrap().sign(
                &mut outgoing,
                body.as_bytes(),
                "us-east-1",
                "s3tables",
            ),
            _ => self.s3.sign(&mut outgoing, body.as_bytes()),
        };
        signed.unwrap();
        self.s3.endpoint.send(&outgoing, body.as_bytes()).unwrap()
    }
}

impl Drop for Servers {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.database()
                .execute_script(&format!("DROP SCHEMA {} CASCADE", self.name))
                .unwrap();
        }
    }
}

/// Lists the SQL tables that an embedded site keeps in `file`.
fn tables_of(file: &str) -> impl Iterator<Item = &'static str> {
    let tables = if file == "ledger.db" {
        LEDGER_TABLES
    } else {
        "iceberg_tables"
    };
    tables.split(' ')
}

/// Returns a secret that is read from an environment variable.
fn secret(variable: &'static str) -> Secret {
    Secret {
        file: None,
        setting: variable,
        variable,
    }
}
