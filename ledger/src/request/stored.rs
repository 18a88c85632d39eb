//! The JSON in which a request is stored: one flat object with the fields of every kind.

use chrono::{DateTime, NaiveDate, Utc};
use icelock_base::{Digest, FileDigest};
use icelock_site::TableName;
use icelock_trust::PublicKey;
use serde::{Deserialize, Serialize};

use super::{ChangeRequest, ExportRequest, FurtherTable, ImportRequest, Request, RequestBody};
use crate::{Action, Kind, RequestId, State};

/// This is a stored format, so a field can only be added, and only with a default.
#[derive(Serialize, Deserialize)]
pub(super) struct StoredRequest {
    id: RequestId,
    state: State,
    created_at: DateTime<Utc>,
    updated_at: DateTime<Utc>,
    by: Option<String>,
    by_key: Option<PublicKey>,
    label: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    declared: Option<String>,
    feed: Option<String>,
    destination: Option<String>,
    table: Option<TableName>,
    metrics: Vec<String>,
    sequence: Option<u64>,
    manifest: Option<FileDigest>,
    signature: Option<Digest>,
    digest: Option<Digest>,
    snapshot: Option<i64>,
    action: Option<Action>,
    is_exceptional: bool,
    concealed_by: Option<RequestId>,
    lacks_originals: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    more_tables: Vec<FurtherTable>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    date: Option<NaiveDate>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    signed_with: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    sent_file: Option<FileDigest>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_submission: bool,
}

impl From<Request> for StoredRequest {
    fn from(request: Request) -> Self {
        Self {
            declared: request.declared().cloned(),
            feed: request.feed().cloned(),
            destination: request.destination().cloned(),
            metrics: request.metrics().to_vec(),
            sequence: request.sequence(),
            manifest: request.manifest().cloned(),
            signature: request.signature(),
            action: request.action(),
            is_exceptional: request.is_exceptional(),
            concealed_by: request.concealed_by(),
            date: request.date(),
            is_submission: request.is_submission(),
            signed_with: request
                .import()
                .and_then(|import| import.signed_with.clone()),
            sent_file: request.import().and_then(|import| import.sent_file.clone()),
            more_tables: request.more_tables,
            id: request.id,
            state: request.state,
            created_at: request.created_at,
            updated_at: request.updated_at,
            by: request.by,
            by_key: request.by_key,
            label: request.label,
            table: request.table,
            digest: request.digest,
            snapshot: request.snapshot,
            lacks_originals: request.lacks_originals,
        }
    }
}

impl TryFrom<StoredRequest> for Request {
    type Error = &'static str;

    fn try_from(stored: StoredRequest) -> Result<Self, Self::Error> {
        let body = match stored.id.kind {
            Kind::Import => RequestBody::Import(ImportRequest {
                feed: stored.feed,
                sequence: stored.sequence,
                manifest: stored.manifest.ok_or("a delivery has no manifest")?,
                signature: stored.signature,
                declared: stored.declared,
                concealed_by: stored.concealed_by,
                date: stored.date,
                signed_with: stored.signed_with,
                sent_file: stored.sent_file,
                is_unsigned: stored.is_exceptional,
            }),
            Kind::Export => RequestBody::Export(ExportRequest {
                destination: stored.destination.ok_or("an export has no destination")?,
                sequence: stored.sequence,
                metrics: stored.metrics,
                is_whole_table: stored.is_exceptional,
                is_submission: stored.is_submission,
            }),
            Kind::Change => RequestBody::Change(ChangeRequest {
                action: stored.action.ok_or("a change has no action")?,
                feed: stored.feed,
            }),
        };

        Ok(Self {
            id: stored.id,
            state: stored.state,
            created_at: stored.created_at,
            updated_at: stored.updated_at,
            by: stored.by,
            by_key: stored.by_key,
            label: stored.label,
            table: stored.table,
            more_tables: stored.more_tables,
            digest: stored.digest,
            snapshot: stored.snapshot,
            lacks_originals: stored.lacks_originals,
            blocked_on: None,
            body,
        })
    }
}
