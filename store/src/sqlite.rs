//! Access to SQLite, on the caller's own thread. A command makes thousands of small queries, and
//! handing each to another thread would cost more than running it.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use icelock_base::Error;
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use rusqlite::Error::{
    FromSqlConversionFailure, InvalidColumnType, SqlInputError, SqliteFailure, Utf8Error,
};
use rusqlite::{Connection, OpenFlags, Result, ffi};

use crate::{Address, Argument, Record};

/// The time for which a statement waits for another process's transaction.
const BUSY_TIMEOUT: Duration = Duration::from_secs(30);
const CACHED_STATEMENTS: usize = 100;
const CORRUPTION_CODES: [i32; 3] = [ffi::SQLITE_ERROR, ffi::SQLITE_CORRUPT, ffi::SQLITE_NOTADB];

/// Opens a database file, which must exist. Closing it merges the write-ahead log back, so that the
/// database of a site at rest is a single file.
pub(crate) fn open(path: &Path, has_log: bool) -> Result<Connection> {
    let connection = connect(path, "", OpenFlags::SQLITE_OPEN_READ_WRITE)?;

    // Without the log, a commit depends on the journal's removal, which only EXTRA syncs.
    let durability = if has_log {
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL"
    } else {
        "PRAGMA synchronous = EXTRA"
    };
    connection.execute_batch(durability)?;
    Ok(connection)
}

/// Opens a database that nothing writes. This takes no lock and creates no file beside the
/// database.
pub(crate) fn open_immutable(path: &Path) -> Result<Connection> {
    connect(path, "?immutable=1", OpenFlags::SQLITE_OPEN_READ_ONLY)
}

fn connect(path: &Path, parameters: &str, access: OpenFlags) -> Result<Connection> {
    let uri = format!(
        "file:{}{parameters}",
        percent_encode(path.as_os_str().as_bytes(), NON_ALPHANUMERIC)
    );
    let connection = Connection::open_with_flags(
        uri,
        access | OpenFlags::SQLITE_OPEN_URI | OpenFlags::SQLITE_OPEN_NO_MUTEX,
    )?;
    connection.busy_timeout(BUSY_TIMEOUT)?;
    connection.set_prepared_statement_cache_capacity(CACHED_STATEMENTS);
    Ok(connection)
}

/// Runs one statement and returns its rows.
pub(crate) fn rows<T: Record>(
    connection: &Connection,
    sql: &str,
    arguments: &[Argument],
) -> Result<Vec<T>> {
    // Our statements number their parameters as PostgreSQL does. To SQLite, `$2` is a name and `?2`
    // a number.
    let mut statement = connection.prepare_cached(&sql.replace('$', "?"))?;
    for (number, argument) in (1..).zip(arguments) {
        match argument {
            Argument::Text(text) => statement.raw_bind_parameter(number, text)?,
            Argument::Number(value) => statement.raw_bind_parameter(number, value)?,
        }
    }

    statement
        .raw_query()
        .mapped(|row| T::try_from(row))
        .collect()
}

/// Converts an error from SQLite into ours. `corruption_error` makes the error for a file that has
/// lost its tables or is corrupt, which no retry can fix.
pub(crate) fn to_error(
    cause: rusqlite::Error,
    address: &Address,
    corruption_error: fn(String) -> Error,
) -> Error {
    let message = match &cause {
        // The full text of this error would repeat the statement.
        SqlInputError { msg, .. } => format!("{address}: {msg}"),
        _ => format!("{address}: {cause}"),
    };
    let is_corrupt = match &cause {
        SqliteFailure(error, _) | SqlInputError { error, .. } => {
            let primary_code = error.extended_code & 0xff;
            CORRUPTION_CODES.contains(&primary_code)
        }
        InvalidColumnType(..) | FromSqlConversionFailure(..) | Utf8Error(_) => true,
        _ => false,
    };

    if is_corrupt {
        return corruption_error(message).caused_by(cause);
    }
    Error::fault(message)
        .hint("run the command again; nothing is lost")
        .caused_by(cause)
}
