//! Lets the iceberg crate's Parquet reader read tables in S3, and erases the old versions of their
//! files.

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;
use iceberg::io::{
    FileIO, FileIOBuilder, FileMetadata, FileRead, FileWrite, InputFile, OutputFile, Storage,
    StorageConfig, StorageFactory,
};
use iceberg::{Error, ErrorKind, Result};
use icelock_site::TableName;
use icelock_store::Store;
use serde::{Deserialize, Serialize};

use crate::Lakehouse;

/// Read-only access to a bucket. The iceberg crate requires that it can be serialised, which we
/// never do.
#[derive(Debug, Clone, Serialize, Deserialize)]
struct BucketIo {
    #[serde(skip)]
    files: Option<Store>,
}

/// Reads ranges of one object.
struct ObjectReader {
    io: BucketIo,
    uri: String,
}

/// Returns the `FileIO` through which the iceberg crate reads these files.
pub fn file_io(files: &Store) -> FileIO {
    match files {
        Store::Folder(_) => FileIO::new_with_fs(),
        Store::Bucket(..) => FileIOBuilder::new(Arc::new(BucketIo {
            files: Some(files.clone()),
        }))
        .build(),
    }
}

impl Lakehouse {
    /// Deletes what a bucket with versioning has kept of the table's deleted files, and fails
    /// unless that is gone. It does nothing on local files.
    pub fn erase_old_versions(&self, name: &TableName) -> icelock_base::Result<()> {
        match self.find(name)? {
            Some(table) => table.files.erase_old_versions(),
            // No file is written for a table that a REST catalog does not have.
            None if self.is_rest() => Ok(()),
            // A first delivery that was quarantined has written files, and left no table.
            None => self.files_of(name).erase_old_versions(),
        }
    }
}

impl BucketIo {
    /// Finds the store and the name of the object at `uri`, and runs `work` with them on a thread
    /// that may block.
    async fn run_blocking<T: Send + 'static>(
        &self,
        uri: &str,
        work: impl FnOnce(Store, &str) -> icelock_base::Result<T> + Send + 'static,
    ) -> Result<T> {
        let located = self.files.as_ref().and_then(|store| store.locate(uri));
        let (store, name) = located.ok_or_else(|| failure(format!("{uri} is not in S3")))?;

        let outcome = tokio::task::spawn_blocking(move || work(store, &name))
            .await
            .map_err(failure)?;
        outcome.map_err(failure)
    }
}

#[typetag::serde]
impl StorageFactory for BucketIo {
    fn build(&self, _: &StorageConfig) -> Result<Arc<dyn Storage>> {
        Ok(Arc::new(self.clone()))
    }
}

#[async_trait]
#[typetag::serde]
impl Storage for BucketIo {
    async fn exists(&self, path: &str) -> Result<bool> {
        self.run_blocking(path, |store, name| Ok(store.size(name)?.is_some()))
            .await
    }

    async fn metadata(&self, path: &str) -> Result<FileMetadata> {
        self.run_blocking(path, |store, name| {
            let size = store.size(name)?.ok_or_else(|| store.missing_error(name))?;
            Ok(FileMetadata { size })
        })
        .await
    }

    async fn read(&self, path: &str) -> Result<Bytes> {
        self.run_blocking(path, |store, name| store.read(name).map(Bytes::from))
            .await
    }

    async fn reader(&self, path: &str) -> Result<Box<dyn FileRead>> {
        Ok(Box::new(ObjectReader {
            io: self.clone(),
            uri: path.to_owned(),
        }))
    }

    fn new_input(&self, path: &str) -> Result<InputFile> {
        Ok(InputFile::new(Arc::new(self.clone()), path.to_owned()))
    }

    async fn write(&self, _: &str, _: Bytes) -> Result<()> {
        read_only()
    }

    async fn writer(&self, _: &str) -> Result<Box<dyn FileWrite>> {
        read_only()
    }

    async fn delete(&self, _: &str) -> Result<()> {
        read_only()
    }

    async fn delete_prefix(&self, _: &str) -> Result<()> {
        read_only()
    }

    async fn delete_stream(&self, _: BoxStream<'static, String>) -> Result<()> {
        read_only()
    }

    fn new_output(&self, _: &str) -> Result<OutputFile> {
        read_only()
    }
}

#[async_trait]
impl FileRead for ObjectReader {
    async fn read(&self, range: Range<u64>) -> Result<Bytes> {
        self.io
            .run_blocking(&self.uri, |store, name| {
                store.read_range(name, range).map(Bytes::from)
            })
            .await
    }
}

fn failure(cause: impl ToString) -> Error {
    Error::new(ErrorKind::Unexpected, cause.to_string())
}

fn read_only<T>() -> Result<T> {
    Err(Error::new(
        ErrorKind::FeatureUnsupported,
        "this storage only reads",
    ))
}
