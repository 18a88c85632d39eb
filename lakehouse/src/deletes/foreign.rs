//! Reading another engine's table that has delete files, which may be of any kind.

use std::collections::HashMap;

use futures::TryStreamExt;
use iceberg::TableIdent;
use iceberg::scan::FileScanTask;
use icelock_base::{Context, Result};

use crate::{Rows, StoredFile, Table};

impl Table {
    /// Works like [`Self::rows`], and also applies the delete files of another engine's table.
    pub(crate) fn undeleted_rows(&self, snapshot: Option<i64>) -> Result<Rows> {
        if self.is_ours() {
            return self.rows(snapshot);
        }

        let mut files = self.live_files(snapshot)?;
        let all_files = files.len();
        files.retain(StoredFile::is_data);

        if let Some(snapshot) = snapshot
            && files.len() < all_files
        {
            let tasks = self
                .runtime
                .block_on(self.plan_scan(snapshot))
                .or_fault(format_args!(
                    "cannot read the delete files of {}",
                    self.name
                ))?;
            let deletes: HashMap<_, _> = tasks
                .iter()
                .map(|task| (task.data_file_path(), task.deletes()))
                .collect();
            for file in &mut files {
                let own = deletes.get(file.uri()).copied().unwrap_or_default();
                file.foreign_deletes = own.to_vec();
            }
        }
        Ok(self.rows_of(files)?.in_snapshot(snapshot))
    }

    /// Has the iceberg crate work out which delete files apply to each data file.
    async fn plan_scan(&self, snapshot: i64) -> iceberg::Result<Vec<FileScanTask>> {
        let table = iceberg::table::Table::builder()
            .file_io(crate::bucket_io::file_io(&self.files))
            .metadata(self.metadata.clone())
            .identifier(TableIdent::from_strs([
                self.name.namespace(),
                self.name.name(),
            ])?)
            .runtime(iceberg::Runtime::try_current()?)
            .build()?;
        let scan = table.scan().snapshot_id(snapshot).select_empty().build()?;
        scan.plan_files().await?.try_collect().await
    }
}
