//! Tables in S3: letting the iceberg crate's Parquet reader read there, and erasing their files' old versions.

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;
use iceberg::io::{
    FileIO, FileIOBuilder, FileMetadata, FileRead, FileWrite, InputFile, OutputFile, Storage, StorageConfig,
    StorageFactory,
};
use iceberg::{Error, ErrorKind, Result};
use icelock_site::TableName;
use icelock_store::Store;
use serde::{Deserialize, Serialize};

use crate::Lakehouse;

/// The crate asks that it can be serialised, which we never do.
#[derive(Debug, Clone, Serialize, Deserialize)]
struct BucketIo {
    #[serde(skip)]
    files: Option<Store>,
}

struct Object(BucketIo, String);

pub fn reading(files: &Store) -> FileIO {
    match files {
        Store::Folder(_) => FileIO::new_with_fs(),
        bucket => FileIOBuilder::new(Arc::new(BucketIo { files: Some(bucket.clone()) })).build(),
    }
}

impl Lakehouse {
    /// Deletes what a bucket with versioning has kept of the table's deleted files, and fails unless that is gone.
    /// It does nothing on local files.
    pub fn erase_old_versions(&self, name: &TableName) -> icelock_trust::Result<()> {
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
    async fn on<T: Send + 'static>(
        &self,
        uri: &str,
        work: impl FnOnce(Store, &str) -> icelock_trust::Result<T> + Send + 'static,
    ) -> Result<T> {
        let (store, name) = self
            .files
            .as_ref()
            .and_then(|store| store.locate(uri))
            .ok_or_else(|| failure(format!("{uri} is not in S3")))?;
        tokio::task::spawn_blocking(move || work(store, &name)).await.map_err(failure)?.map_err(failure)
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
        self.on(path, |store, name| Ok(store.size(name)?.is_some())).await
    }

    async fn metadata(&self, path: &str) -> Result<FileMetadata> {
        self.on(path, |store, name| Ok(FileMetadata { size: store.size(name)?.ok_or_else(|| store.missing(name))? }))
            .await
    }

    async fn read(&self, path: &str) -> Result<Bytes> {
        self.on(path, |store, name| store.read(name).map(Bytes::from)).await
    }

    async fn reader(&self, path: &str) -> Result<Box<dyn FileRead>> {
        Ok(Box::new(Object(self.clone(), path.to_owned())))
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
impl FileRead for Object {
    async fn read(&self, range: Range<u64>) -> Result<Bytes> {
        self.0.on(&self.1, |store, name| store.read_range(name, range).map(Bytes::from)).await
    }
}

fn failure(cause: impl ToString) -> Error {
    Error::new(ErrorKind::Unexpected, cause.to_string())
}

fn read_only<T>() -> Result<T> {
    Err(Error::new(ErrorKind::FeatureUnsupported, "this storage only reads"))
}
