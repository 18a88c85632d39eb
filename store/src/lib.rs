//! Where a site keeps things, on its own disk or on servers: files, a database, and locks.

mod database;
pub mod durable;
pub mod failpoint;
mod file_lock;
mod files;
pub mod http;
mod lease;
mod lock;
mod postgres;
mod postgres_url;
pub mod private;
mod s3;
mod s3_versions;
mod secret;
mod sigv4;
mod sqlite;

pub use database::{Address, Argument, Database, Migration, Record};
pub use files::Store;
pub use lock::{Lock, Locks};
pub use postgres::Postgres;
pub use s3::{Authority, S3, S3Settings};
pub use secret::Secret;
pub use sigv4::{Credentials, KeyFiles};
