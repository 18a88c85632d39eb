//! Tables in an Iceberg REST catalog.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use iceberg::{TableRequirement, TableUpdate};
use icelock_site::{RestSettings, TableName};
use icelock_store::http::{Outgoing, Reply, encoded};
use icelock_store::{S3Settings, Store};
use icelock_trust::{Context, Error, Result, random_hex};
use serde_json::{Value, json};
use tokio::runtime::Handle;

use super::access::Loaded;
use super::client::Client;
use crate::Table;
use crate::commit::Attempt;
use crate::properties::LOG_KEEPER;

/// How long we look for a commit whose answer was lost, in steps of these milliseconds.
const LOOKS: [u64; 4] = [0, 200, 600, 1200];

pub struct RestCatalog {
    client: Arc<Client>,
    runtime: Handle,
}

impl RestCatalog {
    pub fn new(settings: &RestSettings, s3: &Arc<S3Settings>, runtime: &Handle) -> Self {
        Self { client: Client::new(settings.clone(), s3.clone()).into(), runtime: runtime.clone() }
    }

    pub fn load(&self, name: &TableName) -> Result<Option<Table>> {
        Loaded::fetch(&self.client, name)?.map(|loaded| self.table(name, &loaded)).transpose()
    }

    pub fn ping(&self) -> Result<()> {
        self.client
            .parse::<Value>(
                &self.client.get(Outgoing::new("GET", self.client.namespaces_url()?))?,
                "list its namespaces",
            )
            .map(drop)
    }

    pub fn tables(&self) -> Result<Vec<String>> {
        let (root, mut tables) = (self.client.namespaces_url()?, Vec::new());
        let (mut seen, mut open) = (BTreeSet::new(), vec![Vec::<String>::new()]);
        while let Some(namespace) = open.pop() {
            let joined = self.client.joined(&namespace)?;
            let inside =
                self.pages(&root, Some(format!("parent={joined}")).filter(|_| !namespace.is_empty()), "namespaces")?;
            open.extend(
                inside
                    .into_iter()
                    .flat_map(serde_json::from_value::<Vec<String>>)
                    .filter(|inner| seen.insert(inner.clone())),
            );
            if !namespace.is_empty() {
                let found = self.pages(&format!("{root}/{joined}/tables"), None, "identifiers")?;
                tables.extend(
                    found
                        .iter()
                        .filter_map(|table| Some(format!("{}.{}", namespace.join("."), table["name"].as_str()?))),
                );
            }
        }
        Ok(tables)
    }

    /// The server assigns the fields' ids, and without `place` the location too.
    pub fn create(&self, draft: &Table, place: Option<Store>) -> Result<Table> {
        let (client, name, metadata) = (&self.client, &draft.name, &draft.metadata);
        let parts = Vec::from_iter(name.namespace().split('.'));
        for namespace in (1..=parts.len()).map(|depth| &parts[..depth]) {
            let url = client.namespaces_url()?;
            if !client.get(Outgoing::new("GET", format!("{url}/{}", client.joined(namespace)?)))?.is_success() {
                let reply = client
                    .send(&Outgoing::new("POST", url), Some(&json!({ "namespace": namespace, "properties": {} })))??;
                if !reply.is_success() && reply.status != 409 {
                    return Err(client.refusal(&reply, format_args!("create the namespace {}", namespace.join("."))));
                }
            }
        }
        let mut asked = json!({
            "name": name.name(), "schema": metadata.current_schema(), "partition-spec": metadata.default_partition_spec(),
            "properties": metadata.properties(), "stage-create": false,
        });
        asked["properties"][LOG_KEEPER] = "catalog".into();
        asked["properties"]["format-version"] = "2".into();
        if let Some(place) = &place {
            asked["location"] = place.to_string().into();
        }
        let creating = client.delegating(Outgoing::new("POST", client.tables_url(name)?));
        let mut reply = client.send(&creating, Some(&asked))??;
        // With soft deletion, Lakekeeper keeps a dropped table's location, and all under it, for days. Its `force`
        // would free that, but would also override an administrator's protection, so the new table goes beside it.
        if let Some(place) = &place
            && is_location_taken(&reply)
        {
            asked["location"] = format!("{place}-{}", random_hex::<4>()?).into();
            reply = client.send(&creating, Some(&asked))??;
        }
        self.table(name, &client.parse(&reply, format_args!("create {name}"))?)
    }

    pub fn drop_table(&self, name: &TableName) -> Result<()> {
        // Its successor may lie elsewhere, and a purge would then not find what rejected deliveries left here.
        if let Some(table) = self.load(name)? {
            table.files.erase_old_versions()?;
        }
        let reply = self
            .client
            .send(&Outgoing::new("DELETE", format!("{}?purgeRequested=false", self.client.table_url(name)?)), None)??;
        if reply.is_success() || reply.status == 404 {
            Ok(())
        } else {
            Err(self.client.refusal(&reply, format_args!("drop the empty table {name}")))
        }
    }

    /// After an error the outcome is unknown.
    pub fn commit(&self, base: &Table, after: &Table) -> Result<Attempt<Table>> {
        let (name, wanted) = (&base.name, format!("commit to {}", base.name));
        let namespace = Vec::from_iter(name.namespace().split('.'));
        let asked = json!({
            "identifier": { "namespace": namespace, "name": name.name() },
            "requirements": requirements(base, after), "updates": updates(after)?,
        });
        let doubt = match self.client.send(&Outgoing::new("POST", self.client.table_url(name)?), Some(&asked))? {
            Ok(reply) if reply.is_success() => match self.client.parse::<Loaded>(&reply, &wanted) {
                Ok(loaded) => {
                    return base.version(loaded.metadata.get().as_bytes(), loaded.metadata_location).map(Attempt::Done);
                }
                Err(garbled) => garbled,
            },
            Ok(Reply { status: 409, .. }) => return Ok(Attempt::Conflict),
            // No requirement covers the sequence number, so some servers answer a lost race like this.
            Ok(Reply { status: 400, .. }) if self.load(name)?.is_some_and(|now| now.pointer != base.pointer) => {
                return Ok(Attempt::Conflict);
            }
            Ok(reply) if reply.status < 500 => return Err(self.client.refusal(&reply, wanted)),
            Ok(reply) => self.client.refusal(&reply, wanted),
            Err(silence) => silence,
        };
        for pause in LOOKS {
            std::thread::sleep(Duration::from_millis(pause));
            if let Some(now) = self.load(name).ok().flatten().filter(|now| has_landed(base, after, now)) {
                return Ok(Attempt::Done(now));
            }
        }
        Err(Error::fault(format!("it is not known yet whether a commit to {name} has landed: {doubt}"))
            .hint("the next attempt looks at the table first, so nothing is lost or repeated"))
    }

    fn table(&self, name: &TableName, loaded: &Loaded) -> Result<Table> {
        let json = loaded.metadata.get().as_bytes();
        Table::parse(
            name,
            json,
            loaded.metadata_location.clone(),
            |location| loaded.files(&self.client, name, location),
            &self.runtime,
        )
    }

    fn pages(&self, url: &str, query: Option<String>, field: &str) -> Result<Vec<Value>> {
        let (mut all, mut page) = (Vec::new(), None);
        loop {
            let query = Vec::from_iter(page.iter().chain(&query).cloned()).join("&");
            let url = if query.is_empty() { url.to_owned() } else { format!("{url}?{query}") };
            let answer: Value =
                self.client.parse(&self.client.get(Outgoing::new("GET", url))?, format_args!("list its {field}"))?;
            all.extend(answer[field].as_array().into_iter().flatten().cloned());
            match answer["next-page-token"].as_str().filter(|token| !token.is_empty()) {
                Some(token) => page = Some(format!("pageToken={}", encoded(token))),
                None => return Ok(all),
            }
        }
    }
}

fn is_location_taken(reply: &Reply) -> bool {
    let answer = serde_json::from_slice::<Value>(&reply.body).unwrap_or_default();
    !reply.is_success() && answer["error"]["type"] == "LocationAlreadyTaken"
}

/// That the table is still `base` in all that the protocol can ask about.
fn requirements(base: &Table, after: &Table) -> Vec<TableRequirement> {
    let names = base.refs.keys().chain(after.refs.keys()).map(String::as_str).chain([iceberg::spec::MAIN_BRANCH]);
    let refs = BTreeSet::from_iter(names)
        .into_iter()
        .map(|name| TableRequirement::RefSnapshotIdMatch { r#ref: name.to_owned(), snapshot_id: base.branch(name) });
    let metadata = &base.metadata;
    let shape = [
        TableRequirement::UuidMatch { uuid: metadata.uuid() },
        TableRequirement::CurrentSchemaIdMatch { current_schema_id: metadata.current_schema_id() },
        TableRequirement::LastAssignedFieldIdMatch { last_assigned_field_id: metadata.last_column_id() },
        TableRequirement::DefaultSpecIdMatch { default_spec_id: metadata.default_partition_spec_id() },
        TableRequirement::LastAssignedPartitionIdMatch { last_assigned_partition_id: metadata.last_partition_id() },
    ];
    shape.into_iter().chain(refs).collect()
}

/// In the form that older servers need too.
fn updates(after: &Table) -> Result<Vec<Value>> {
    let mut all = Vec::new();
    for update in after.changes.iter() {
        let mut json = serde_json::to_value(update).or_fault("cannot encode a commit")?;
        match update {
            TableUpdate::RemoveSnapshots { snapshot_ids } => {
                all.extend(snapshot_ids.iter().map(|id| json!({ "action": "remove-snapshots", "snapshot-ids": [id] })));
                continue;
            }
            TableUpdate::AddSchema { .. } => json["last-column-id"] = after.metadata.last_column_id().into(),
            _ => {}
        }
        all.push(json);
    }
    Ok(all)
}

/// Each of our commits changes the table's token, its other properties, or its snapshots.
fn has_landed(base: &Table, after: &Table, now: &Table) -> bool {
    let changed = &base.snapshot_ids() ^ &after.snapshot_ids();
    now.pointer != base.pointer
        && now.properties() == after.properties()
        && changed.iter().all(|id| now.has_snapshot(*id) == after.has_snapshot(*id))
}
