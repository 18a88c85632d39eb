//! Connections to PostgreSQL's primary server, directly or through a connection pooler.
//!
//! A pooler may give each transaction to another session, or to another server. So nothing here
//! outlasts a transaction: no statement is prepared under a name, and each transaction asks whether
//! its server is the primary.

use std::fmt;
use std::time::Duration;

use icelock_base::{Context, Result};
use sqlx::postgres::{PgConnectOptions, PgRow, PgSslMode};
use sqlx::{ConnectOptions, Executor, FromRow, PgConnection};

use crate::postgres_url::PostgresUrl;
use crate::{Argument, Record, Secret, http};

/// The SQLSTATE code with which a standby refuses a write. [`Postgres::primary_check`] raises it
/// too.
const READ_ONLY: &str = "25006";

/// The settings for a PostgreSQL database, which may be on several hosts.
#[derive(Debug, Clone, PartialEq)]
pub struct Postgres {
    url: PostgresUrl,
    pub password: Secret,
    /// The time for which a lease lasts unless it is renewed.
    pub lease: Duration,
}

impl Postgres {
    /// Parses `url`. No error repeats the URL, because it may contain a password.
    pub fn new(url: &str, password: Secret, lease: Duration) -> Result<Self> {
        Ok(Self {
            url: PostgresUrl::parse(url)?,
            password,
            lease,
        })
    }

    /// Returns whether, for every host, its certificate is checked or the connection stays on this
    /// machine.
    pub fn is_private(&self) -> bool {
        self.url.hosts.iter().all(|url| is_private_host(url))
    }

    /// Returns the options for signing in to each host, in the URL's order.
    pub(crate) fn hosts(&self) -> Result<Vec<PgConnectOptions>> {
        let user = std::env::var("ICELOCK_DATABASE_USER")
            .ok()
            .filter(|user| !user.is_empty());
        let mut hosts = Vec::new();
        for url in &self.url.hosts {
            let options = url.parse::<PgConnectOptions>().or_invalid(self)?;
            // PgBouncer refuses a client that sets `extra_float_digits`, and we store no floats.
            let mut options = options
                .application_name("icelock")
                .extra_float_digits(None::<i8>);
            if let Some(user) = &user {
                options = options.username(user);
            } else if let Some(password) = self.password.find()? {
                options = options.password(&password);
            }
            hosts.push(options);
        }
        Ok(hosts)
    }

    /// Connects to the first of `hosts` that is the primary. As in libpq, a host that refuses the
    /// role ends the search.
    pub(crate) async fn connect(&self, hosts: &[PgConnectOptions]) -> sqlx::Result<PgConnection> {
        let timeout = self.url.connect_timeout;
        let mut failures = Vec::new();
        for host in hosts {
            let cause = match tokio::time::timeout(timeout, self.connect_to(host)).await {
                Ok(Ok(connection)) => return Ok(connection),
                Ok(Err(cause)) => cause,
                Err(_) => timed_out(timeout),
            };
            if hosts.len() == 1 || !is_unusable(&cause) {
                return Err(cause);
            }

            let name = match host.get_socket() {
                Some(folder) => folder.display().to_string(),
                None => host.get_host().to_owned(),
            };
            failures.push(format!(
                "{name}:{}: {}",
                host.get_port(),
                message_of(&cause)
            ));
        }
        Err(std::io::Error::other(format!(
            "no host is a primary that answers ({})",
            failures.join("; ")
        ))
        .into())
    }

    /// Returns a statement that fails on a standby. Even reading there is unsafe, since a standby
    /// may lack the ledger's last entries.
    pub(crate) fn primary_check(&self) -> String {
        let mut condition = "pg_is_in_recovery()".to_owned();
        if self.url.needs_read_write {
            condition += " OR current_setting('default_transaction_read_only') = 'on'";
        }
        format!(
            "DO $$ BEGIN IF {condition} THEN
                 RAISE 'the server is a standby, or is read-only' USING ERRCODE = '{READ_ONLY}';
             END IF; END $$"
        )
    }

    /// Runs one statement as a transaction of its own.
    pub(crate) async fn rows_in_own_transaction<T: Record>(
        &self,
        connection: &mut PgConnection,
        sql: &str,
        arguments: &[Argument],
    ) -> sqlx::Result<Vec<T>> {
        let check = self.primary_check();
        if arguments.is_empty() {
            return rows(connection, &format!("{check}; {sql}"), arguments).await;
        }

        // A statement with arguments is prepared in one exchange and run in the next. Only a
        // transaction keeps a pooler from giving the two to different sessions.
        let begun = script(connection, &format!("BEGIN; {check}")).await;
        let result = match begun {
            Ok(()) => rows(connection, sql, arguments).await,
            Err(cause) => Err(cause),
        };

        match &result {
            Ok(_) => script(connection, "COMMIT").await?,
            // The caller discards such a session, so there is nothing to roll back.
            Err(cause) if is_unusable(cause) => {}
            Err(_) => script(connection, "ROLLBACK").await?,
        }
        result
    }

    async fn connect_to(&self, host: &PgConnectOptions) -> sqlx::Result<PgConnection> {
        let mut connection = host.connect().await?;
        script(&mut connection, &self.primary_check()).await?;
        Ok(connection)
    }
}

impl fmt::Display for Postgres {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.url.shown)
    }
}

fn is_private_host(url: &str) -> bool {
    let Ok(options) = url.parse::<PgConnectOptions>() else {
        return false;
    };
    let host = options.get_host();
    let is_local =
        options.get_socket().is_some() || host.starts_with('/') || http::is_loopback(host);
    is_local
        || matches!(
            options.get_ssl_mode(),
            PgSslMode::VerifyFull | PgSslMode::VerifyCa
        )
}

/// Runs one statement and returns its rows. If there are arguments, this must be called within a
/// transaction.
pub(crate) async fn rows<T: Record>(
    connection: &mut PgConnection,
    sql: &str,
    arguments: &[Argument],
) -> sqlx::Result<Vec<T>> {
    if arguments.is_empty() {
        let raw_rows: Vec<PgRow> = connection.fetch_all(sql).await?;
        return raw_rows
            .iter()
            .map(|row| <T as FromRow<'_, PgRow>>::from_row(row))
            .collect();
    }

    let mut query = sqlx::query_as::<sqlx::Postgres, T>(sql).persistent(false);
    for argument in arguments {
        query = match argument {
            Argument::Text(text) => query.bind(text.as_deref().map(replace_zero_bytes)),
            Argument::Number(number) => query.bind(*number),
        };
    }
    query.fetch_all(connection).await
}

pub(crate) async fn script(connection: &mut PgConnection, sql: &str) -> sqlx::Result<()> {
    connection.execute(sql).await?;
    Ok(())
}

/// Quotes a text as an SQL literal. The server may log a statement, so this must not be used for
/// anything that can quote data.
pub(crate) fn literal(text: &str) -> String {
    format!(
        "E'{}'",
        replace_zero_bytes(text)
            .replace('\\', "\\\\")
            .replace('\'', "''")
    )
}

/// Returns whether the error means that the server has ended the session, cannot be reached, or is
/// not the primary.
pub(crate) fn is_unusable(cause: &sqlx::Error) -> bool {
    match cause.as_database_error().and_then(|error| error.code()) {
        // These are a connection exception, a shutdown, the timeout of an idle transaction, and a
        // read-only server.
        Some(code) => {
            code.starts_with("08")
                || code.starts_with("57P")
                || code == "25P03"
                || code == READ_ONLY
        }
        None => matches!(
            cause,
            sqlx::Error::Io(_) | sqlx::Error::Tls(_) | sqlx::Error::Protocol(_)
        ),
    }
}

pub(crate) fn message_of(cause: &sqlx::Error) -> String {
    match cause.as_database_error() {
        Some(error) => error.message().to_owned(),
        None => cause.to_string(),
    }
}

pub(crate) fn timed_out(timeout: Duration) -> sqlx::Error {
    std::io::Error::other(format!("no answer within {} s", timeout.as_secs())).into()
}

/// Replaces zero bytes, which PostgreSQL's text type cannot hold. JSON has none, so this changes
/// only what is searched for or shown.
fn replace_zero_bytes(text: &str) -> String {
    text.replace('\0', "\u{fffd}")
}

#[cfg(test)]
mod tests {
    use super::literal;

    #[test]
    fn a_literal_ends_only_at_its_own_quote() {
        assert_eq!(literal(r"it's a \'"), r"E'it''s a \\'''");
    }
}
