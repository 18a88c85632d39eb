//! The child process that runs one query. It gets its order on standard input, writes the result to
//! standard output, and reports on standard error, with one JSON value a line.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Instant;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use icelock_base::{Context, Error, Monitor, Result};
use icelock_site::{Layout, SETTINGS};
use rustix::process::{self};
use serde::{Deserialize, Serialize};

use super::answer::AnswerWriter;
use super::governed::Governed;
use super::process::{out_of_memory, out_of_time};
use super::text::into_error;
use super::{Form, Job, Source, Staged};
use crate::sql::local::{Local, is_memory_error};
use crate::sql::trino::{OnBatch, Trino};
use crate::{Lakehouse, Merge, Rows};

/// icelock starts this process by running itself with this argument.
pub const ARGUMENT: &str = "--internal-query";
/// The lowest priority, so that imports and reviewers get the processor first.
const NICENESS: i32 = 19;

/// A job, and where to do it.
#[derive(Serialize, Deserialize)]
pub(super) struct Order {
    pub job: Job,
    pub site_folder: PathBuf,
    /// The text of `icelock.toml` that the parent started with. The file may have been edited
    /// since.
    pub settings: String,
    pub spill_folder: PathBuf,
    /// The folder under a table's `data/` for the files that a merge writes.
    pub data_folder: String,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Report {
    /// The query is about to read these fields of the source at this position.
    Reads {
        source: usize,
        fields: Vec<i32>,
    },
    Ended(Result<()>),
}

/// Runs this process as a query's. It must be called before the process has a second thread.
pub fn main() -> ExitCode {
    // A panic's message could quote a value that a row filter hides.
    std::panic::set_hook(Box::new(|_| std::process::abort()));
    report(&Report::Ended(run()));
    ExitCode::SUCCESS
}

pub(super) fn report(report: &Report) {
    let line = serde_json::to_string(report).unwrap_or_default() + "\n";
    let _ = io::stderr().write_all(line.as_bytes());
}

fn run() -> Result<()> {
    let order: Order =
        serde_json::from_reader(io::stdin().lock()).or_fault("cannot read the query")?;
    let job = &order.job;
    limit_resources(job.memory)?;

    let runtime = tokio::runtime::Runtime::new().or_fault("cannot start the query engine")?;
    let settings = icelock_site::Source::new(SETTINGS, order.settings.as_bytes());
    let layout = Layout::under(&order.site_folder, settings)?;
    let lakehouse = Lakehouse::open(&layout, runtime.handle().clone())?;
    let mut rows = Vec::new();
    for source in &job.sources {
        rows.push(rows_of(&lakehouse, source, &order)?);
    }

    let output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let spellings = rows.iter().flat_map(|rows| rows.table.columns()).collect();
    let mut writer = AnswerWriter::new(job, &output, spellings);
    let mut on_batch = |batch: &RecordBatch| Ok(writer.write(batch)?);

    // Trino could evaluate a query's predicate before a row filter, and quote a hidden value in an
    // error. It also reads only what has been committed.
    let suits_trino = |source: &Source| source.filters.is_empty() && source.staged.is_none();
    let started = Instant::now();
    let schema = match &layout.storage().trino {
        Some(settings) if job.sources.iter().all(suits_trino) => {
            let trino = Trino::new(&lakehouse, settings, job.timeout, &Monitor::default());
            run_in_trino(trino, job, &rows, &mut on_batch)
        }
        _ => run_locally(&lakehouse, &order, rows, &mut on_batch),
    };
    let schema = schema.map_err(|error| match error {
        _ if started.elapsed() > job.timeout => out_of_time(job),
        error if is_memory_error(&error) => out_of_memory(job),
        error => error,
    })?;
    writer.finish(&schema)
}

fn limit_resources(memory: u64) -> io::Result<()> {
    icelock_base::child::limit_resources(memory)?;

    // A service manager may forbid these two, and the query is still limited without them. If the
    // machine runs out of memory, the kernel kills this process before the gate.
    let _ = process::setpriority_process(None, NICENESS);
    let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
    Ok(())
}

fn rows_of(lakehouse: &Lakehouse, source: &Source, order: &Order) -> Result<Rows> {
    let moved = || {
        Error::fault(format!("{} changed as the query began", source.table)).hint("run it again")
    };
    let table = lakehouse.find_anywhere(&source.table)?.ok_or_else(moved)?;
    if source.snapshot.is_some_and(|id| !table.has_snapshot(id)) {
        return Err(moved());
    }
    let Some(Staged { staging, merging }) = &source.staged else {
        return table.undeleted_rows(source.snapshot);
    };

    let mut written = table.staged_files(staging)?;
    let Some(merging) = merging else {
        return Ok(table
            .rows(source.snapshot)?
            .with(&table.written_rows(&written)?));
    };
    if table.main() != source.snapshot {
        return Err(moved());
    }
    written.folder.clone_from(&order.data_folder);
    let merge = Merge {
        mode: merging.mode,
        key: &merging.key,
        upsert: merging.upsert.as_ref(),
        sender_rows: merging.sender_rows.as_ref(),
        uses_delete_files: true,
    };
    let correction = table.correct(&written, merge, &order.spill_folder, &Monitor::default())?;
    Ok(correction.kept.with(&correction.fresh))
}

fn run_locally(
    lakehouse: &Lakehouse,
    order: &Order,
    rows: Vec<Rows>,
    on_batch: OnBatch<'_>,
) -> Result<SchemaRef> {
    let job = &order.job;
    let mut engine = Local::for_readers(
        &lakehouse.runtime,
        &order.spill_folder,
        job.timeout,
        job.memory,
    )?;
    for (position, (source, rows)) in job.sources.iter().zip(rows).enumerate() {
        let governed = Governed::new(position, source, rows)?;
        engine.register_provider(source.name.reference(), Arc::new(governed))?;
    }

    let outcome = if job.form == Form::Schema {
        engine.describe(&job.sql)
    } else {
        engine.run(&job.sql, on_batch)
    };
    outcome.map_err(into_error)
}

fn run_in_trino(
    mut trino: Trino,
    job: &Job,
    rows: &[Rows],
    on_batch: OnBatch<'_>,
) -> Result<SchemaRef> {
    trino.keep_other_types_as_text();
    for (position, (source, rows)) in job.sources.iter().zip(rows).enumerate() {
        trino.register_masked(&source.name.to_string(), rows, &source.visible)?;
        // Trino does not say which columns a query reads.
        report(&Report::Reads {
            source: position,
            fields: rows.field_ids.clone(),
        });
    }

    let outcome = if job.form == Form::Schema {
        trino.describe(&job.sql)
    } else {
        trino.run(&job.sql, on_batch)
    };
    outcome.map_err(into_error)
}
