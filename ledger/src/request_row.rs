//! The table `requests`, which holds what the entries of each request add up to.

use icelock_base::Result;

use crate::store::{Argument, to_json};
use crate::{Request, Session, Transaction};

/// The columns of the table `requests` that are derived from a request alone.
#[derive(PartialEq)]
pub(crate) struct RequestRow {
    pub id: String,
    kind: String,
    number: i64,
    state: String,
    channel: Option<String>,
    sequence: Option<i64>,
    manifest: Option<String>,
    /// The whole request as JSON. The other columns exist so that requests can be selected by them.
    pub body: String,
    made_by: Option<String>,
}

impl RequestRow {
    pub(crate) fn of(request: &Request) -> Result<Self> {
        Ok(Self {
            id: request.id.to_string(),
            kind: request.id.kind.to_string(),
            number: request.id.number.into(),
            state: request.state.to_string(),
            channel: request.channel().cloned(),
            sequence: request.sequence().map(u64::cast_signed),
            manifest: request
                .manifest()
                .map(|manifest| manifest.digest.to_string()),
            body: to_json(request)?,
            made_by: request.by.clone(),
        })
    }
}

impl Session<'_> {
    /// Returns every row as it is stored, without checking its seal.
    pub(crate) fn request_rows(&mut self) -> Result<Vec<RequestRow>> {
        let sql = "SELECT id, kind, number, state, channel, sequence, manifest, body, made_by FROM \
             requests";
        let mut rows = Vec::new();
        for (id, kind, number, state, channel, sequence, manifest, body, made_by) in
            self.rows(sql, Vec::new())?
        {
            rows.push(RequestRow {
                id,
                kind,
                number,
                state,
                channel,
                sequence,
                manifest,
                body,
                made_by,
            });
        }
        Ok(rows)
    }
}

impl Transaction<'_> {
    /// Stores a request with the site's seal. `position` is that of the entry that opens the
    /// request, and is ignored if the request is stored already.
    pub(crate) fn store_request(&mut self, request: &Request, position: u64) -> Result<()> {
        let row = RequestRow::of(request)?;
        let seal = self.seal(&request_seal_message(&row.body))?;

        let sql =
            "INSERT INTO requests (id, opened, kind, number, state, channel, sequence, manifest, body, seal, made_by)
                   VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)
                   ON CONFLICT (id) DO UPDATE
                   SET state = excluded.state, sequence = excluded.sequence, body = excluded.body,
                       seal = excluded.seal, blocked_on = NULL";
        let arguments = vec![
            Argument::text(row.id),
            Argument::number(position),
            Argument::text(row.kind),
            Argument::number(row.number),
            Argument::text(row.state),
            Argument::Text(row.channel),
            Argument::Number(row.sequence),
            Argument::Text(row.manifest),
            Argument::text(row.body),
            Argument::text(seal),
            Argument::Text(row.made_by),
        ];
        self.execute(sql, arguments)
    }
}

/// Returns the bytes that a request's seal signs. The prefix keeps a seal from ever being taken for
/// a checkpoint.
pub(crate) fn request_seal_message(request_body: &str) -> Vec<u8> {
    [b"icelock request\0", request_body.as_bytes()].concat()
}
