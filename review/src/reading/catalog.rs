//! What an engine is given when it loads a table, and which files it may then fetch.
//!
//! The site stores nothing about the credentials that it hands out, so any worker can check them.
//! Each fetch is decided anew, so that a purge or a person's removal takes effect at once.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;
use chrono::{DateTime, Utc};
use icelock_base::{Context, Error, Result, clock, random_hex, text};
pub use icelock_lakehouse::PublishedFile;
use icelock_lakehouse::{PublishedTable, Table};
use icelock_ledger::{Entry, SignIn, TableRead, Via};
use icelock_site::TableName;
use icelock_trust::{Label, Person};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::clients::{client_secret, recognise_client};
use super::permit::{Permit, require_may_read, require_open, table_marking, unknown_table};
use super::{NewRead, Principal, record};
use crate::sight::Sight;
use crate::{Gate, Viewer};

const MAX_CACHED_TABLES: usize = 64;
/// The ledger does not show when another engine's table changes, so nothing is cached for long.
const CACHE_TIME: Duration = Duration::from_secs(300);

/// A table as an engine gets it.
pub struct LoadedTable {
    pub metadata: Value,
    pub metadata_location: String,
    /// The URI with which all of the table's files begin.
    pub location: String,
    pub access_key: String,
    pub secret_key: String,
    pub session_token: String,
    pub expires_at: DateTime<Utc>,
}

/// The tables whose files were fetched lately, so that their manifests are not read for each file.
#[derive(Default)]
pub struct TableCache(Mutex<HashMap<Version, (Arc<PublishedTable>, Instant)>>);

#[derive(PartialEq, Eq, Hash)]
struct Version {
    load: Load,
    /// The token of the table's last commit on the ledger.
    commit: Option<String>,
}

/// A table as one load offered it.
#[derive(PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Load {
    table: TableName,
    /// Another engine's table may be made anew, and then repeats its sequence numbers.
    main: Option<i64>,
    history_until: i64,
}

/// The content of a session token. The secret key is derived from the token, so a signature that
/// verifies shows that the token is unaltered.
#[derive(Serialize, Deserialize)]
struct Pass {
    person: String,
    sign_in: SignIn,
    client: Option<String>,
    load: Load,
    expires_at: DateTime<Utc>,
}

/// The credentials with which a request for a file says that it is signed.
#[derive(Clone, Copy)]
pub struct FileCredentials<'a> {
    pub access_key: &'a str,
    /// Without one, the access key is a client's id. That suits an engine that takes no vended
    /// credentials.
    pub session_token: Option<&'a str>,
}

/// Records that an engine loads a table, and returns the table with credentials for its files.
pub fn load_table(gate: &Gate, principal: &Principal<'_>, name: &TableName) -> Result<LoadedTable> {
    let person = principal.caller.person;
    let began_at = gate.ledger().read()?.size()?;
    let opened = open(gate, person, name, None).and_then(|(published, label)| {
        published.require_reachable()?;
        Ok((published, label))
    });
    let (published, label) =
        gate.record_if_refused("load a table", person, opened, |entry| Entry {
            table: Some(name.clone()),
            ..entry
        })?;

    let pass = Pass {
        person: person.name.clone(),
        sign_in: principal.caller.sign_in.clone(),
        client: principal.client.clone(),
        load: Load {
            table: name.clone(),
            main: published.table.main(),
            history_until: published.history_until(),
        },
        expires_at: clock::now() + gate.site().reading.access,
    };
    let tables = vec![TableRead {
        table: name.clone(),
        snapshot: published.table.main(),
        history_until: Some(pass.load.history_until),
        columns: published.table.columns(),
        masked: Vec::new(),
        is_filtered: false,
    }];
    record(
        gate,
        principal,
        NewRead {
            began_at,
            via: Via::Catalog,
            tables,
            sql: None,
            delivery: None,
            label,
        },
    )?;

    let session_token = BASE64.encode(serde_json::to_vec(&pass).or_fault("cannot encode a token")?);
    let (metadata, metadata_location) = published.metadata()?;
    let access_key = format!("ICELOCK{}", random_hex::<8>()?);
    let credentials = FileCredentials {
        access_key: &access_key,
        session_token: Some(&session_token),
    };
    Ok(LoadedTable {
        metadata,
        metadata_location,
        location: published.location().to_owned(),
        secret_key: secret_key(gate, credentials)?,
        access_key,
        session_token,
        expires_at: pass.expires_at,
    })
}

/// Returns a file, if the credentials reach it. `is_signed_with` says whether the request's
/// signature is that of a secret key.
pub fn open_file(
    gate: &Gate,
    cache: &TableCache,
    credentials: FileCredentials<'_>,
    is_signed_with: impl FnOnce(&str) -> bool,
    bucket_and_key: &str,
) -> Result<PublishedFile> {
    if !is_signed_with(&secret_key(gate, credentials)?) {
        return Err(
            Error::refused("the request is not signed with credentials from this site")
                .hint("load the table through /iceberg"),
        );
    }

    let (person, loads) = loaded_tables(gate, credentials)?;
    let mut refusal = Error::refused(
        "this is no file of a published snapshot of a table that you have just loaded",
    )
    .hint("load the table again");
    for load in loads {
        match cache.get(gate, person, load) {
            Ok(published) => {
                if let Some(file) = published.file(bucket_and_key)? {
                    return Ok(file);
                }
            }
            Err(error) => refusal = error,
        }
    }
    Err(refusal)
}

fn secret_key(gate: &Gate, credentials: FileCredentials<'_>) -> Result<String> {
    match credentials.session_token {
        Some(token) => gate.ledger().read()?.derive_secret("files", token),
        None => client_secret(gate, credentials.access_key),
    }
}

/// Returns whose credentials these are, and what they reach. The caller has verified the signature.
fn loaded_tables<'g>(
    gate: &'g Gate,
    credentials: FileCredentials<'_>,
) -> Result<(&'g Person, Vec<Load>)> {
    let Some(token) = credentials.session_token else {
        let client = credentials.access_key;
        let person = recognise_client(gate, client)?.caller.person;
        let since = clock::now() - gate.site().reading.access;
        let loads = gate.ledger().read()?.loads_by(client, since)?.into_iter();
        return Ok((
            person,
            loads
                .filter_map(|load| {
                    Some(Load {
                        history_until: load.history_until?,
                        main: load.snapshot,
                        table: load.table,
                    })
                })
                .collect(),
        ));
    };

    let json = BASE64.decode(token).or_fault("cannot read a token")?;
    let pass: Pass = serde_json::from_slice(&json).or_fault("cannot read a token")?;
    if pass.expires_at <= clock::now() {
        return Err(Error::refused(format!(
            "these credentials expired at {}",
            text::time(pass.expires_at)
        ))
        .hint("load the table again"));
    }
    if let Some(client) = &pass.client {
        recognise_client(gate, client)?;
    }
    let person = gate.recognise_as(&pass.sign_in, &pass.person)?.person;
    Ok((person, vec![pass.load]))
}

impl TableCache {
    /// Returns a table, if the person may still read its files.
    fn get(&self, gate: &Gate, person: &Person, load: Load) -> Result<Arc<PublishedTable>> {
        let filters = require_may_read(gate.site(), person, &load.table)?;
        let mut session = gate.ledger().read()?;
        require_open(&mut session, &load.table)?;
        let commit = session.last_commit(&load.table)?.map(|commit| commit.token);
        drop(session);

        let version = Version { load, commit };
        let lock = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let cached = lock().get(&version).cloned();
        if let Some((published, since)) = cached
            && since.elapsed() < CACHE_TIME
        {
            require_whole_files(gate, person, &published.table, &filters)?;
            return Ok(published);
        }

        let (published, _) = open(
            gate,
            person,
            &version.load.table,
            Some(version.load.history_until),
        )?;
        let published = Arc::new(published);
        let mut tables = lock();
        tables.retain(|_, (_, since)| since.elapsed() < CACHE_TIME);
        if tables.len() >= MAX_CACHED_TABLES {
            tables.clear();
        }
        tables.insert(version, (published.clone(), Instant::now()));
        Ok(published)
    }
}

/// Opens a table whose files the person may read, and returns it with the label of those files.
fn open(
    gate: &Gate,
    person: &Person,
    name: &TableName,
    until: Option<i64>,
) -> Result<(PublishedTable, Label)> {
    let Permit {
        table,
        filters,
        off_limits,
        ..
    } = Permit::for_reader(gate, person, name)?;
    let label = require_whole_files(gate, person, &table, &filters)?;
    let mut published = PublishedTable::new(table, until, off_limits);
    let mut session = gate.ledger().read()?;
    if session.is_cleansed_since(name, 0)? {
        published.set_log(session.log_of_main(name)?);
    }
    Ok((published, label))
}

/// Returns the label of a table's files. Fails unless the person may see all that is in them,
/// because a file cannot be masked.
fn require_whole_files(
    gate: &Gate,
    person: &Person,
    table: &Table,
    filters: &[String],
) -> Result<Label> {
    let site = gate.site();
    let name = &table.name;
    let feeds = &gate.configuration.feeds;
    let sight = Sight::new(site, Viewer::Person(person));
    let mut marking = table_marking(site, table);
    if !sight.may_see(&marking) {
        return Err(unknown_table(name));
    }

    // Older files still have the columns that were dropped.
    let mut columns = table.columns();
    for former in feeds
        .once_classified
        .get(name)
        .into_iter()
        .flat_map(|labels| labels.keys())
    {
        columns.push(former.clone());
    }
    for classified in feeds
        .classified
        .get(name)
        .into_iter()
        .flat_map(|labels| labels.keys())
    {
        columns.push(classified.clone());
    }
    let labels = columns
        .iter()
        .flat_map(|column| feeds.labels_of(name, column));
    marking =
        marking.join_stored_labels(&site.labels, labels.chain(table.classified().into_values()));

    let obstacle = if !filters.is_empty() {
        "you have a row filter in it"
    } else if sight.reveal(marking.attach_to(())).is_none() {
        "its files have a column above your clearance"
    } else {
        return Ok(sight.banner());
    };
    Err(Error::refused(format!(
        "{name} is not open to your engine, because {obstacle}, and files cannot be masked"
    ))
    .hint("query it with `icelock sql`, or by Flight SQL"))
}
