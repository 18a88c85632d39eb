//! Loads, creates, drops and commits to tables in an Iceberg REST catalog.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use iceberg::{TableRequirement, TableUpdate};
use icelock_base::{Context, Error, Result, random_hex, text};
use icelock_site::{RestSettings, TableName};
use icelock_store::http::{HttpRequest, HttpResponse, url_encode};
use icelock_store::{S3Settings, Store};
use serde_json::{Value, json};
use tokio::runtime::Handle;

use super::Transacted;
use super::access::LoadTableResult;
use super::client::Client;
use crate::commit::Attempt;
use crate::properties::LOG_KEEPER;
use crate::{Table, Transactions};

/// The pauses, in milliseconds, before each look for a commit whose answer was lost.
const POLL_DELAYS_MS: [u64; 4] = [0, 200, 600, 1200];

/// An Iceberg REST catalog, whose server writes each table's metadata.
pub struct RestCatalog {
    client: Arc<Client>,
    runtime: Handle,
}

impl RestCatalog {
    pub fn new(settings: &RestSettings, s3: &Arc<S3Settings>, runtime: &Handle) -> Self {
        Self {
            client: Arc::new(Client::new(settings.clone(), s3.clone())),
            runtime: runtime.clone(),
        }
    }

    /// Returns `None` if the catalog has no such table.
    pub fn load(&self, name: &TableName) -> Result<Option<Table>> {
        let Some(loaded) = LoadTableResult::fetch(&self.client, name)? else {
            return Ok(None);
        };
        self.parse_table(name, &loaded).map(Some)
    }

    /// Fails unless the catalog answers, and lets us list its namespaces.
    pub fn ping(&self) -> Result<()> {
        let reply = self
            .client
            .get(HttpRequest::new("GET", self.client.namespaces_url()?))?;
        self.client.parse::<Value>(&reply, "list its namespaces")?;
        Ok(())
    }

    /// Returns the full name of every table, in namespaces of any depth.
    pub fn tables(&self) -> Result<Vec<String>> {
        let root = self.client.namespaces_url()?;
        let mut tables = Vec::new();
        let mut seen = BTreeSet::new();
        // The empty namespace is the root, which has no tables of its own.
        let mut pending = vec![Vec::<String>::new()];

        while let Some(namespace) = pending.pop() {
            let is_root = namespace.is_empty();
            let joined = self.client.encode_namespace(&namespace)?;

            let parent_filter = if is_root {
                None
            } else {
                Some(format!("parent={joined}"))
            };
            for child in self.list_all(&root, parent_filter.as_deref(), "namespaces")? {
                if let Ok(child) = serde_json::from_value::<Vec<String>>(child)
                    && seen.insert(child.clone())
                {
                    pending.push(child);
                }
            }

            if is_root {
                continue;
            }
            for identifier in
                self.list_all(&format!("{root}/{joined}/tables"), None, "identifiers")?
            {
                if let Some(name) = identifier["name"].as_str() {
                    tables.push(format!("{}.{name}", namespace.join(".")));
                }
            }
        }
        Ok(tables)
    }

    /// Creates a table like `draft`. The server assigns the fields' ids, and also the location if
    /// none is given.
    pub fn create(&self, draft: &Table, location: Option<Store>) -> Result<Table> {
        let name = &draft.name;
        let parts = Vec::from_iter(name.namespace().split('.'));
        for depth in 1..=parts.len() {
            self.create_namespace_if_missing(&parts[..depth])?;
        }

        let metadata = &draft.metadata;
        let mut body = json!({
            "name": name.name(),
            "schema": metadata.current_schema(),
            "partition-spec": metadata.default_partition_spec(),
            "properties": metadata.properties(),
            "stage-create": false,
        });
        body["properties"][LOG_KEEPER] = "catalog".into();
        body["properties"]["format-version"] = (metadata.format_version() as u8).to_string().into();
        if let Some(location) = &location {
            body["location"] = location.to_string().into();
        }

        let request = self
            .client
            .with_access_delegation(HttpRequest::new("POST", self.client.tables_url(name)?));
        let mut reply = self.client.send(&request, Some(&body))??;
        // With soft deletion, Lakekeeper keeps a dropped table's location, and all under it, for
        // days. Its `force` would free that, but would also override an administrator's protection,
        // so the new table goes beside it.
        if let Some(location) = &location
            && is_location_taken(&reply)
        {
            body["location"] = format!("{location}-{}", random_hex::<4>()?).into();
            reply = self.client.send(&request, Some(&body))??;
        }

        let loaded: LoadTableResult = self.client.parse(&reply, format_args!("create {name}"))?;
        self.parse_table(name, &loaded)
    }

    fn create_namespace_if_missing(&self, namespace: &[&str]) -> Result<()> {
        let url = self.client.namespaces_url()?;
        let lookup = HttpRequest::new(
            "GET",
            format!("{url}/{}", self.client.encode_namespace(namespace)?),
        );
        if self.client.get(lookup)?.is_success() {
            return Ok(());
        }

        let body = json!({ "namespace": namespace, "properties": {} });
        let reply = self
            .client
            .send(&HttpRequest::new("POST", url), Some(&body))??;
        let already_exists = reply.status == 409;
        if reply.is_success() || already_exists {
            return Ok(());
        }
        Err(self.client.error_from_reply(
            &reply,
            format_args!("create the namespace {}", namespace.join(".")),
        ))
    }

    /// Removes a table from the catalog, without asking the server to delete its files.
    pub fn drop_table(&self, name: &TableName) -> Result<()> {
        // The next table of this name may lie elsewhere, and a purge would then not find what
        // rejected deliveries left here.
        if let Some(table) = self.load(name)? {
            table.files.erase_old_versions()?;
        }

        let url = format!("{}?purgeRequested=false", self.client.table_url(name)?);
        let reply = self.client.send(&HttpRequest::new("DELETE", url), None)??;
        if reply.is_success() || reply.status == 404 {
            return Ok(());
        }
        Err(self
            .client
            .error_from_reply(&reply, format_args!("drop the empty table {name}")))
    }

    /// Commits the changes that lead from `base` to `after`. After an error the outcome is unknown.
    pub fn commit(&self, base: &Table, after: &Table) -> Result<Attempt<Table>> {
        let name = &base.name;
        let action = format!("commit to {}", base.name);
        let body = commit_body(base, after)?;
        let request = HttpRequest::new("POST", self.client.table_url(name)?);

        // Each arm either knows the outcome and returns, or gives the error that leaves it unknown.
        let cause = match self.client.send(&request, Some(&body))? {
            Ok(reply) if reply.is_success() => {
                match self.client.parse::<LoadTableResult>(&reply, &action) {
                    Ok(loaded) => {
                        let committed = base.parse_version(
                            loaded.metadata.get().as_bytes(),
                            loaded.metadata_location,
                        )?;
                        return Ok(Attempt::Done(committed));
                    }
                    Err(unreadable_reply) => unreadable_reply,
                }
            }
            Ok(HttpResponse { status: 409, .. }) => return Ok(Attempt::Conflict),
            // No requirement covers the sequence number, so some servers answer a lost race like
            // this.
            Ok(HttpResponse { status: 400, .. }) if self.has_changed_since(base)? => {
                return Ok(Attempt::Conflict);
            }
            Ok(reply) if reply.status < 500 => {
                return Err(self.client.error_from_reply(&reply, action));
            }
            Ok(reply) => self.client.error_from_reply(&reply, action),
            Err(no_reply) => no_reply,
        };

        if let Some(committed) = self.poll_for_commit(base, after) {
            return Ok(Attempt::Done(committed));
        }
        Err(unknown_outcome(name, &cause))
    }

    pub fn transactions(&self) -> Result<Transactions> {
        Ok(self.client.config()?.transactions())
    }

    /// Commits to several tables at once. Each pair has a table's present version and its next.
    /// After an error the outcome is unknown.
    pub fn commit_all(&self, versions: &[(Table, Table)]) -> Result<Transacted> {
        let mut changes = Vec::new();
        for (base, after) in versions {
            changes.push(commit_body(base, after)?);
        }
        let names = text::list(versions.iter().map(|(base, _)| &base.name));
        let action = format!("commit to {names}");
        let request = HttpRequest::new("POST", self.client.route_url("transactions/commit")?);

        let cause = match self
            .client
            .send(&request, Some(&json!({ "table-changes": changes })))?
        {
            Ok(reply) if reply.is_success() => return Ok(Transacted::Committed),
            Ok(HttpResponse { status: 409, .. }) => return Ok(Transacted::Conflict),
            Ok(HttpResponse {
                status: 404..=406 | 501,
                ..
            }) => return Ok(Transacted::Unsupported),
            Ok(HttpResponse { status: 400, .. }) if self.has_any_changed(versions)? => {
                return Ok(Transacted::Conflict);
            }
            Ok(reply) if reply.status < 500 => {
                return Err(self.client.error_from_reply(&reply, action));
            }
            Ok(reply) => self.client.error_from_reply(&reply, action),
            Err(no_reply) => no_reply,
        };
        if versions
            .iter()
            .all(|(base, after)| self.poll_for_commit(base, after).is_some())
        {
            return Ok(Transacted::Committed);
        }
        Err(unknown_outcome(names, &cause))
    }

    fn has_any_changed(&self, versions: &[(Table, Table)]) -> Result<bool> {
        for (base, _) in versions {
            if self.has_changed_since(base)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn has_changed_since(&self, base: &Table) -> Result<bool> {
        let current = self.load(&base.name)?;
        Ok(current.is_some_and(|current| current.pointer != base.pointer))
    }

    /// Loads the table a few times, and returns it as soon as it shows the commit that leads from
    /// `base` to `after`.
    fn poll_for_commit(&self, base: &Table, after: &Table) -> Option<Table> {
        for delay_ms in POLL_DELAYS_MS {
            std::thread::sleep(Duration::from_millis(delay_ms));
            if let Ok(Some(current)) = self.load(&base.name)
                && has_landed(base, after, &current)
            {
                return Some(current);
            }
        }
        None
    }

    fn parse_table(&self, name: &TableName, loaded: &LoadTableResult) -> Result<Table> {
        let json = loaded.metadata.get().as_bytes();
        let store_at = |location: &str| loaded.store(&self.client, name, location);
        Table::parse(
            name,
            json,
            loaded.metadata_location.clone(),
            store_at,
            &self.runtime,
        )
    }

    /// Follows all pages of a listing, and returns the items of the array `field` in each.
    fn list_all(&self, url: &str, filter: Option<&str>, field: &str) -> Result<Vec<Value>> {
        let mut items = Vec::new();
        let mut page_token: Option<String> = None;
        let mut seen_tokens = std::collections::HashSet::new();
        loop {
            let mut parameters = Vec::new();
            if let Some(token) = &page_token {
                parameters.push(format!("pageToken={}", url_encode(token)));
            }
            if let Some(filter) = filter {
                parameters.push(filter.to_owned());
            }
            let query = parameters.join("&");
            let page_url = if query.is_empty() {
                url.to_owned()
            } else {
                format!("{url}?{query}")
            };

            let reply = self.client.get(HttpRequest::new("GET", page_url))?;
            let page: Value = self
                .client
                .parse(&reply, format_args!("list its {field}"))?;
            if let Some(page_items) = page[field].as_array() {
                items.extend_from_slice(page_items);
            }

            match page["next-page-token"].as_str() {
                Some(token) if !token.is_empty() => {
                    if !seen_tokens.insert(token.to_owned()) {
                        return Err(Error::fault(format!(
                            "the catalog gives the same page of its {field} again and again"
                        ))
                        .hint("check that it, and any proxy before it, passes on `pageToken`"));
                    }
                    page_token = Some(token.to_owned());
                }
                _ => return Ok(items),
            }
        }
    }
}

/// Returns the request that leads one table from `base` to `after`.
fn commit_body(base: &Table, after: &Table) -> Result<Value> {
    let namespace = Vec::from_iter(base.name.namespace().split('.'));
    Ok(json!({
        "identifier": { "namespace": namespace, "name": base.name.name() },
        "requirements": requirements(base, after),
        "updates": updates(after)?,
    }))
}

fn unknown_outcome(tables: impl std::fmt::Display, cause: &Error) -> Error {
    Error::fault(format!(
        "it is not known yet whether a commit to {tables} has landed: {cause}"
    ))
    .hint("the next attempt looks at the table first, so nothing is lost or repeated")
}

fn is_location_taken(reply: &HttpResponse) -> bool {
    let answer = serde_json::from_slice::<Value>(&reply.body).unwrap_or_default();
    !reply.is_success() && answer["error"]["type"] == "LocationAlreadyTaken"
}

/// Returns the requirements that the table is still `base`, in all that the protocol can ask about.
fn requirements(base: &Table, after: &Table) -> Vec<TableRequirement> {
    let metadata = &base.metadata;
    let mut requirements = vec![
        TableRequirement::UuidMatch {
            uuid: metadata.uuid(),
        },
        TableRequirement::CurrentSchemaIdMatch {
            current_schema_id: metadata.current_schema_id(),
        },
        TableRequirement::LastAssignedFieldIdMatch {
            last_assigned_field_id: metadata.last_column_id(),
        },
        TableRequirement::DefaultSpecIdMatch {
            default_spec_id: metadata.default_partition_spec_id(),
        },
        TableRequirement::LastAssignedPartitionIdMatch {
            last_assigned_partition_id: metadata.last_partition_id(),
        },
    ];

    let mut ref_names: BTreeSet<&str> = base
        .refs
        .keys()
        .chain(after.refs.keys())
        .map(String::as_str)
        .collect();
    ref_names.insert(iceberg::spec::MAIN_BRANCH);
    for name in ref_names {
        requirements.push(TableRequirement::RefSnapshotIdMatch {
            r#ref: name.to_owned(),
            snapshot_id: base.branch(name),
        });
    }
    requirements
}

/// Returns a commit's updates in a form that older servers accept too. They need each snapshot
/// removed by an update of its own, and `last-column-id` with a new schema.
fn updates(after: &Table) -> Result<Vec<Value>> {
    let mut updates = Vec::new();
    for update in after.changes.iter() {
        let mut json = serde_json::to_value(update).or_fault("cannot encode a commit")?;
        match update {
            TableUpdate::RemoveSnapshots { snapshot_ids } => {
                for id in snapshot_ids {
                    updates.push(json!({ "action": "remove-snapshots", "snapshot-ids": [id] }));
                }
            }
            TableUpdate::AddSchema { .. } => {
                json["last-column-id"] = after.metadata.last_column_id().into();
                updates.push(json);
            }
            _ => updates.push(json),
        }
    }
    Ok(updates)
}

/// Returns whether `current` shows the commit that leads from `base` to `after`. That can be told
/// because each of our commits changes the table's token, its other properties, or its snapshots.
fn has_landed(base: &Table, after: &Table, current: &Table) -> bool {
    let added_or_removed = &base.snapshot_ids() ^ &after.snapshot_ids();
    current.pointer != base.pointer
        && current.properties() == after.properties()
        && added_or_removed
            .iter()
            .all(|id| current.has_snapshot(*id) == after.has_snapshot(*id))
}
