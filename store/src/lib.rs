//! Storage: files in a folder or in S3, SQLite or PostgreSQL, and locks.
//!
//! This crate may touch the file system and the servers that the settings name. It knows nothing of
//! sites, requests or tables. Start with [`Store`] for files, [`Database`] for SQL and [`LockName`]
//! for the order of locks.

mod database;
pub mod durable;
pub mod failpoint;
mod file_checker;
mod file_lock;
mod files;
pub mod http;
mod lease;
mod lock;
mod lock_name;
pub mod permissions;
mod postgres;
mod postgres_url;
mod s3;
mod s3_versions;
mod secret;
mod sigv4;
mod sigv4_check;
mod sqlite;

pub use database::{Address, Argument, Database, Migration, Record};
pub use file_checker::{Damage, FileChecker};
pub use files::Store;
pub use lock::{Lock, Locks};
pub use lock_name::LockName;
pub use postgres::Postgres;
pub use s3::{Authority, S3, S3Settings};
pub use secret::Secret;
pub use sigv4::{Credentials, KeyFiles};
pub use sigv4_check::SignedRequest;
