//! The two kinds of catalog. With SQL we write a table's metadata and swap a pointer; with REST the
//! server does both.

mod access;
mod client;
mod gzip;
mod rest;
mod sql;

pub use self::gzip::metadata_json;
pub use self::rest::RestCatalog;
pub use self::sql::{Move, SqlCatalog};

/// The catalog that a site keeps its tables in.
#[expect(
    clippy::large_enum_variant,
    reason = "a site has one, behind a pointer"
)]
pub enum Catalog {
    Sql(SqlCatalog),
    Rest(RestCatalog),
}

/// The outcome of a commit to several tables at once.
pub enum Transacted {
    Committed,
    /// One of the tables had changed, so none was committed.
    Conflict,
    /// The catalog cannot do it, and nothing was committed.
    Unsupported,
}
