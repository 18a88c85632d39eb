//! Runs queries in this process, in DataFusion.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use arrow::error::ArrowError;
use datafusion::catalog::{MemoryCatalogProvider, MemorySchemaProvider, TableProvider};
use datafusion::common::tree_node::TreeNode;
use datafusion::error::DataFusionError;
use datafusion::execution::memory_pool::FairSpillPool;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::logical_expr::{Expr, LogicalPlan, Volatility};
use datafusion::prelude::{SQLOptions, SessionConfig, SessionContext};
use datafusion::sql::TableReference;
use futures::StreamExt;
use icelock_base::{Context, Error, Monitor, Result};
use icelock_contracts::UTC;
use icelock_site::TableName;
use tokio::runtime::Handle;

use super::names::{self, fold_case};
use super::{QueryFailure, Rows, grain, overflow, times};

/// Sorting and grouping spill to disk beyond this much memory.
const MEMORY_BYTES_PER_THREAD: usize = 192 << 20;
const MAX_THREADS: usize = 8;
/// A reader's query may spill this many times its memory.
const SPILL_FACTOR: u64 = 4;
/// The namespace of the tables that a reader names without one. No real namespace has a blank.
const BARE_NAMES: &str = "no namespace";
const OUT_OF_MEMORY: &str = "icelock ran out of memory for a query";

/// A DataFusion session.
pub struct Local {
    context: SessionContext,
    runtime: Handle,
    timeout: Duration,
    /// Whether running out of time is icelock's fault. If not, it is held against the query.
    pub is_timeout_a_fault: bool,
    monitor: Monitor,
}

impl Local {
    pub fn new(
        runtime: &Handle,
        scratch: &Path,
        timeout: Duration,
        monitor: &Monitor,
    ) -> Result<Self> {
        let threads = MAX_THREADS.min(*icelock_columns::CORES);
        let environment = RuntimeEnvBuilder::new()
            .with_memory_pool(Arc::new(FairSpillPool::new(
                MEMORY_BYTES_PER_THREAD * threads.max(2),
            )))
            .with_temp_file_path(scratch);
        Self::start(runtime, environment, SessionConfig::new(), timeout, monitor)
    }

    /// Opens a session for a query that a person has written, in a process that may take `memory`.
    pub fn for_readers(
        runtime: &Handle,
        scratch: &Path,
        timeout: Duration,
        memory: u64,
    ) -> Result<Self> {
        // The pool counts only what sorts, groups and joins hold.
        let environment = RuntimeEnvBuilder::new()
            .with_memory_pool(Arc::new(FairSpillPool::new(memory as usize / 2)))
            .with_max_temp_directory_size(memory.saturating_mul(SPILL_FACTOR))
            .with_temp_file_path(scratch);

        // As floats, 0.06 + 0.01 would be less than the decimal 0.07.
        let mut config =
            SessionConfig::new().with_default_catalog_and_schema("datafusion", BARE_NAMES);
        config.options_mut().sql_parser.parse_float_as_decimal = true;
        Self::start(runtime, environment, config, timeout, &Monitor::default())
    }

    fn start(
        runtime: &Handle,
        environment: RuntimeEnvBuilder,
        config: SessionConfig,
        timeout: Duration,
        monitor: &Monitor,
    ) -> Result<Self> {
        let threads = MAX_THREADS.min(*icelock_columns::CORES);
        let environment = environment
            .build_arc()
            .or_fault("cannot start the query engine")?;
        let mut config = config
            .with_target_partitions(threads)
            .with_information_schema(false);
        config.options_mut().execution.time_zone = Some(UTC.to_owned());
        config.options_mut().sql_parser.map_string_types_to_utf8view = false;

        let context = SessionContext::new_with_config_rt(config, environment);
        context.register_udf(grain::function());
        context.add_analyzer_rule(Arc::new(overflow::FailOnOverflow));

        Ok(Self {
            context,
            runtime: runtime.clone(),
            timeout,
            is_timeout_a_fault: false,
            monitor: monitor.clone(),
        })
    }

    pub fn register(&mut self, name: &str, rows: &Rows) -> Result<()> {
        self.register_provider(
            TableReference::bare(fold_case(name)),
            Arc::new(rows.clone()),
        )
    }

    pub fn register_table(&mut self, name: &TableName, rows: &Rows) -> Result<()> {
        let namespace = fold_case(name.namespace());
        self.register_provider(
            TableReference::partial(namespace, fold_case(name.name())),
            Arc::new(rows.clone()),
        )
    }

    pub fn register_provider(
        &mut self,
        name: TableReference,
        provider: Arc<dyn TableProvider>,
    ) -> Result<()> {
        let catalog_name = name.catalog().unwrap_or("datafusion");
        let catalog = self.context.catalog(catalog_name).unwrap_or_else(|| {
            let catalog = Arc::new(MemoryCatalogProvider::new());
            self.context.register_catalog(catalog_name, catalog.clone());
            catalog
        });
        if let Some(namespace) = name.schema()
            && catalog.schema(namespace).is_none()
        {
            catalog
                .register_schema(namespace, Arc::new(MemorySchemaProvider::new()))
                .or_fault("cannot register a namespace")?;
        }

        self.context
            .register_table(name, provider)
            .or_fault("cannot register a table")?;
        Ok(())
    }

    pub fn describe(&self, query: &str) -> Result<SchemaRef, QueryFailure> {
        let plan = self.plan(query)?;
        // Only the analyser finds operands of the wrong type.
        let plan = self.context.state().optimize(&plan).map_err(classify)?;
        Ok(plan.schema().inner().clone())
    }

    /// Returns whether the query calls a function whose result can change. A query that cannot be
    /// planned does not.
    pub fn is_volatile(&self, query: &str) -> bool {
        let Ok(plan) = self.plan(query) else {
            return false;
        };
        let is_volatile_node =
            |node: &LogicalPlan| Ok(node.expressions().iter().any(calls_volatile_function));
        plan.exists(is_volatile_node).unwrap_or(true)
    }

    /// Runs a query, passes each batch of its result to `on_batch`, and returns the result's
    /// columns.
    pub fn run(
        &self,
        query: &str,
        mut on_batch: impl FnMut(&RecordBatch) -> Result<(), QueryFailure>,
    ) -> Result<SchemaRef, QueryFailure> {
        let plan = self.plan(query)?;
        let started = Instant::now();
        let task = self.monitor.task("querying", 0);

        self.runtime.block_on(async {
            let frame = self
                .context
                .execute_logical_plan(plan)
                .await
                .map_err(classify)?;
            let mut batches = frame.execute_stream().await.map_err(classify)?;
            loop {
                task.advance(0)?;
                if started.elapsed() > self.timeout {
                    return Err(self.timeout_failure());
                }

                // Each wait is short, so that a cancellation or the timeout is noticed while no
                // batch comes.
                match tokio::time::timeout(Duration::from_millis(100), batches.next()).await {
                    Ok(Some(batch)) => on_batch(&batch.map_err(classify)?)?,
                    Ok(None) => return Ok(batches.schema()),
                    Err(_still_waiting) => {}
                }
            }
        })
    }

    fn timeout_failure(&self) -> QueryFailure {
        let seconds = self.timeout.as_secs();
        if !self.is_timeout_a_fault {
            return QueryFailure::Query(format!("it did not finish within {seconds} s"));
        }

        let fault = Error::fault(format!(
            "icelock ran out of time for a query ({seconds} s), which says nothing about the data"
        ));
        QueryFailure::Internal(
            fault.hint("run the command again, or have `timeout` raised under [inspection]"),
        )
    }

    /// Plans a query, and fails unless it only reads.
    fn plan(&self, query: &str) -> Result<LogicalPlan, QueryFailure> {
        let statement = names::parse_query(query).map_err(QueryFailure::Query)?;
        let plan = self
            .runtime
            .block_on(self.context.state().statement_to_plan(statement))
            .map_err(classify)?;

        let read_only = SQLOptions::new()
            .with_allow_ddl(false)
            .with_allow_dml(false)
            .with_allow_statements(false);
        read_only.verify_plan(&plan).map_err(classify)?;
        times::keep_exact(plan, self.context.copied_config().options()).map_err(classify)
    }
}

pub(super) fn calls_volatile_function(expression: &Expr) -> bool {
    let is_volatile_call = |part: &Expr| match part {
        Expr::ScalarFunction(call) => Ok(call.func.signature().volatility != Volatility::Immutable),
        _ => Ok(false),
    };
    expression.exists(is_volatile_call).unwrap_or(true)
}

/// Decides whether the query or icelock is to blame for an error of the engine.
fn classify(error: DataFusionError) -> QueryFailure {
    match error.find_root() {
        DataFusionError::External(cause) if let Some(ours) = cause.downcast_ref::<Error>() => {
            QueryFailure::Internal(ours.clone())
        }
        cause if is_out_of_resources(cause) => {
            // The engine's own words name the query's expressions, and this error is logged.
            let problem = if cause.to_string().contains("disk") {
                "icelock ran out of room in state/scratch/ for a query"
            } else {
                OUT_OF_MEMORY
            };
            let fault = Error::fault(format!("{problem}, which says nothing about the data"));
            QueryFailure::Internal(fault.hint(
                "run the command again; if this recurs, make the rule or the request simpler",
            ))
        }
        cause if is_io_error(cause) => QueryFailure::Internal(Error::fault(format!(
            "a query could not read or write its files: {cause}"
        )).hint("if this recurs, have the administrator run `icelock audit verify`, which finds lost and \
                 damaged files")),
        cause => QueryFailure::Query(
            cause
                .strip_backtrace()
                .lines()
                .next()
                .unwrap_or_default()
                .to_owned(),
        ),
    }
}

/// Returns whether an error says that the engine's pool of memory was used up.
pub(super) fn is_memory_error(error: &Error) -> bool {
    error.message.starts_with(OUT_OF_MEMORY)
}

fn is_out_of_resources(error: &DataFusionError) -> bool {
    match error {
        DataFusionError::ArrowError(cause, _) => matches!(**cause, ArrowError::MemoryError(_)),
        other => matches!(other, DataFusionError::ResourcesExhausted(_)),
    }
}

fn is_io_error(error: &DataFusionError) -> bool {
    match error {
        DataFusionError::ArrowError(cause, _) => matches!(**cause, ArrowError::IoError(..)),
        DataFusionError::External(cause) => {
            cause.is::<iceberg::Error>() || cause.is::<std::io::Error>()
        }
        // This is how the engine reports that it cannot open a file to spill to.
        DataFusionError::Execution(message) => {
            message.starts_with("(Hint: you may increase the file descriptor limit")
        }
        other => matches!(other, DataFusionError::IoError(_)),
    }
}

#[cfg(test)]
mod tests {
    use icelock_base::ErrorKind;

    use super::*;

    #[test]
    fn running_out_of_our_own_resources_is_a_fault() {
        for (cause, expected_message) in [
            (
                DataFusionError::ResourcesExhausted("Failed to allocate 1 MB".into()),
                "ran out of memory",
            ),
            (
                DataFusionError::ResourcesExhausted("The used disk space is too much".into()),
                "state/scratch/",
            ),
            (
                DataFusionError::IoError(std::io::ErrorKind::StorageFull.into()),
                "could not read or write",
            ),
        ] {
            let wrapped = DataFusionError::Shared(Arc::new(cause.context("while sorting")));
            let QueryFailure::Internal(error) = classify(wrapped) else {
                panic!("the query is blamed: {expected_message}")
            };
            assert_eq!(error.kind, ErrorKind::Fault);
            assert!(error.message.contains(expected_message), "{error}");
        }
        assert!(matches!(
            classify(ArrowError::DivideByZero.into()),
            QueryFailure::Query(_)
        ));
    }
}
