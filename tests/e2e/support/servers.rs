//! A site's own schema, prefix and table bucket on the real servers that `tests/enclave/run` starts.

use std::env::var;
use std::sync::Arc;
use std::time::Duration;

use icelock_store::http::{Endpoint, Outgoing, Reply};
use icelock_store::{Address, Authority, Database, KeyFiles, Postgres, S3Settings, Secret, Store};
use icelock_trust::{Error, random_hex};
use serde_json::{Value, json};

const LEDGER: &str = "entries entry_terms head checkpoints annexes requests intents";

pub struct Servers {
    name: String,
    pub is_rest: bool,
    s3: Arc<S3Settings>,
}

/// `postgres` or `rest`. Otherwise sites are embedded.
pub fn storage_under_test() -> Option<String> {
    var("ICELOCK_TEST_STORAGE").ok()
}

impl Servers {
    pub fn new(is_rest: bool) -> Self {
        let keys = KeyFiles {
            access_key: secret("AWS_ACCESS_KEY_ID"),
            secret_key: secret("AWS_SECRET_ACCESS_KEY"),
            session_token: secret("AWS_SESSION_TOKEN"),
        };
        let endpoint = Endpoint::new(&var("ICELOCK_TEST_S3").unwrap(), None, Duration::from_secs(60));
        let s3 = S3Settings {
            endpoint,
            region: "us-east-1".into(),
            path_style: true,
            keys,
            encryption: None,
            kms_key: None,
            part_size: 5 << 20,
        };
        let servers = Self { name: format!("site{}", random_hex::<8>().unwrap()), is_rest, s3: s3.into() };
        servers.database().script(&format!("CREATE SCHEMA {}", servers.name)).unwrap();
        if is_rest {
            let made = servers.call(
                "PUT",
                format!("{}/buckets", servers.s3.endpoint.url),
                json!({ "name": servers.name }).to_string(),
            );
            assert!(made.is_success(), "{}", String::from_utf8_lossy(&made.body));
        }
        servers
    }

    /// The lease is short, because tests kill its holders.
    pub fn settings(&self) -> String {
        let (name, url, endpoint) = (&self.name, self.url(), &self.s3.endpoint.url);
        let tables = match self.is_rest {
            true => format!(
                "catalog = {{ uri = \"{}\", warehouse = \"s3://{name}/\", prefix = \"{name}\", sigv4 = \"s3\" }}",
                var("ICELOCK_TEST_CATALOG").unwrap()
            ),
            false => format!("warehouse = \"{}\"", self.store("warehouse")),
        };
        let vault = self.store("vault");
        format!(
            "\n[workers]\nlease = \"2s\"\n\n[storage]\ndatabase = \"{url}\"\nvault = \"{vault}\"\ns3.endpoint = \"{endpoint}\"\n{tables}\n"
        )
    }

    pub fn store(&self, part: &str) -> Store {
        let place = if self.is_rest && part == "warehouse" {
            format!("s3://{}", self.name)
        } else {
            format!("s3://icelock/{}/{part}", self.name)
        };
        Store::in_bucket(&place, &self.s3, None).unwrap()
    }

    pub fn database(&self) -> Database {
        let postgres = Postgres::new(&self.url(), secret("PGPASSWORD"), Duration::from_secs(30)).unwrap();
        Database::connect(Address::Postgres(postgres), Error::fault).unwrap()
    }

    /// What the REST catalog says of the orders table.
    pub fn load(&self) -> Option<Value> {
        let reply = self.call(
            "GET",
            format!("{}/v1/{}/namespaces/sales/tables/orders", var("ICELOCK_TEST_CATALOG").unwrap(), self.name),
            String::new(),
        );
        (reply.status != 404).then(|| serde_json::from_slice(&reply.body).unwrap())
    }

    /// What stands for `ledger.db` or `catalog.db`: every row of its tables.
    pub fn dump(&self, file: &str) -> Vec<u8> {
        let tables = Vec::from_iter(
            tables_of(file).map(|table| format!("'{table}', (SELECT COALESCE(json_agg(t), '[]') FROM {table} t)")),
        );
        self.database()
            .rows::<(String,)>(&format!("SELECT json_build_object({})::text", tables.join(", ")), &[])
            .unwrap()
            .remove(0)
            .0
            .into()
    }

    pub fn put_back(&self, file: &str, dump: &[u8]) {
        let (mut database, dump) = (self.database(), [icelock_store::Argument::text(String::from_utf8_lossy(dump))]);
        for table in tables_of(file) {
            database.script(&format!("DELETE FROM {table}")).unwrap();
            database.execute(&format!("INSERT INTO {table} SELECT * FROM json_populate_recordset(NULL::{table}, $1::json -> '{table}')"), &dump).unwrap();
        }
    }

    fn url(&self) -> String {
        format!("{}?options[search_path]={}", var("ICELOCK_TEST_POSTGRES").unwrap(), self.name)
    }

    fn call(&self, method: &'static str, url: String, body: String) -> Reply {
        let mut outgoing = Outgoing::new(method, url).with("content-type", "application/x-amz-json-1.1");
        match method {
            "PUT" => self.s3.keys.read().unwrap().sign(&mut outgoing, body.as_bytes(), "us-east-1", "s3tables"),
            _ => self.s3.sign(&mut outgoing, body.as_bytes()),
        }
        .unwrap();
        self.s3.endpoint.send(&outgoing, body.as_bytes()).unwrap()
    }
}

impl Drop for Servers {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.database().script(&format!("DROP SCHEMA {} CASCADE", self.name)).unwrap();
        }
    }
}

fn tables_of(file: &str) -> impl Iterator<Item = &'static str> {
    if file == "ledger.db" { LEDGER } else { "iceberg_tables" }.split(' ')
}

fn secret(variable: &'static str) -> Secret {
    Secret { file: None, setting: variable, variable }
}
