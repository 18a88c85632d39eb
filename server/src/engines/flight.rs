//! Arrow Flight SQL, for ADBC and JDBC drivers.
//!
//! The server keeps nothing between calls. A ticket is the command itself, and the handle of a
//! prepared statement is its text. So a query runs, and is recorded, when its ticket is redeemed.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use arrow::array::{RecordBatch, StringArray};
use arrow::datatypes::{Schema, SchemaRef};
use arrow::ipc::writer::IpcWriteOptions;
use arrow_flight::encode::{DictionaryHandling, FlightDataEncoderBuilder};
use arrow_flight::error::FlightError;
use arrow_flight::flight_service_server::FlightServiceServer;
use arrow_flight::sql::metadata::SqlInfoDataBuilder;
use arrow_flight::sql::server::{FlightSqlService, PeekableFlightDataStream};
use arrow_flight::sql::{
    ActionClosePreparedStatementRequest, ActionCreatePreparedStatementRequest,
    ActionCreatePreparedStatementResult, CommandGetCatalogs, CommandGetDbSchemas,
    CommandGetSqlInfo, CommandGetTableTypes, CommandGetTables, CommandPreparedStatementQuery,
    CommandPreparedStatementUpdate, CommandStatementQuery, CommandStatementUpdate,
    DoPutPreparedStatementResult, ProstMessageExt, SqlInfo, TicketStatementQuery,
};
use arrow_flight::{
    Action, FlightData, FlightDescriptor, FlightEndpoint, FlightInfo, HandshakeRequest,
    HandshakeResponse, IpcMessage, SchemaAsIpc, Ticket,
};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use icelock_base::{Context, Error, ErrorKind};
use icelock_ledger::Via;
use icelock_review::Gate;
use icelock_review::reading::{self, Principal, QueryBody, readable_schema, readable_tables};
use prost::Message;
use tokio::sync::Semaphore;
use tonic::{Request, Response, Status, Streaming};

use super::{authenticate, basic_credentials, in_one_line, sign_in_client};
use crate::dispatch::{App, MAX_BODY_BYTES};
use crate::lanes::Lane;

/// The header with which a call reads as `icelock sql --as-of` does.
const AS_OF_HEADER: &str = "icelock-as-of";
/// Tables have namespaces, and are in no catalog.
const NO_CATALOG: &str = "";
const TABLE_TYPE: &str = "TABLE";
/// gRPC clients take at most 4 MiB in one message by default.
const MAX_MESSAGE_BYTES: usize = 1 << 20;
/// A result takes room in the scratch folder until its client has fetched it.
const MAX_OPEN_RESULTS: usize = 16;

type Reply<T> = Result<Response<T>, Status>;
type DataStream = BoxStream<'static, Result<FlightData, Status>>;

#[derive(Clone)]
pub struct FlightSql {
    app: Arc<App>,
    open_results: Arc<Semaphore>,
}

pub type Service = FlightServiceServer<FlightSql>;

pub fn service(app: &Arc<App>) -> Service {
    FlightServiceServer::new(FlightSql {
        app: app.clone(),
        open_results: Arc::new(Semaphore::new(MAX_OPEN_RESULTS)),
    })
    .max_decoding_message_size(MAX_BODY_BYTES)
}

impl FlightSql {
    /// Runs `work` in the name of whoever's token a call has.
    async fn run<R, T: Send + 'static>(
        &self,
        lane: Lane,
        request: Request<R>,
        work: impl FnOnce(&Gate, &Principal<'_>) -> icelock_base::Result<T> + Send + 'static,
    ) -> Result<T, Status> {
        let authorization = header(&request, "authorization");
        let outcome = self.app.run(lane, move |app, gate| {
            let principal =
                authenticate(app, gate, authorization.as_deref()).map_err(unauthenticated)?;
            work(gate, &principal).map_err(status)
        });
        outcome.await.map_err(status)?
    }

    /// Answers a command with a ticket that is the same command.
    async fn ticket_for(
        &self,
        command: impl ProstMessageExt,
        request: Request<FlightDescriptor>,
    ) -> Reply<FlightInfo> {
        let ticket = Ticket::new(command.as_any().encode_to_vec());
        let info = FlightInfo::new()
            .with_descriptor(request.get_ref().clone())
            .with_endpoint(FlightEndpoint::new().with_ticket(ticket));
        self.run(Lane::Engine, request, |_, _| Ok(())).await?;
        Ok(Response::new(info))
    }

    async fn query(&self, sql: &[u8], request: Request<Ticket>) -> Reply<DataStream> {
        let body = query_body(sql, &request);
        let query = move |gate: &Gate, principal: &Principal<'_>| {
            reading::query(gate, principal, &body, Via::Flight)
        };
        let answer = self.run(Lane::Query, request, query).await?.answer;
        let Ok(permit) = self.open_results.clone().try_acquire_owned() else {
            return Err(Status::resource_exhausted(
                "too many results are waiting to be fetched; close the cursors that you no longer \
                 read, and try again",
            ));
        };

        // The result is a local file that was written a moment ago, so reading it hardly blocks.
        let batches = answer.into_batches().map_err(status)?;
        let schema = batches.schema();
        let batches = stream::iter(batches).inspect(move |_| {
            // The stream owns the permit, and so frees it when it ends or its client has gone.
            let _ = &permit;
        });
        Ok(Response::new(encode(schema, batches.boxed())))
    }

    /// Answers with one batch that describes the catalog.
    async fn listing(
        &self,
        request: Request<Ticket>,
        build: impl FnOnce(&Gate, &Principal<'_>) -> icelock_base::Result<RecordBatch> + Send + 'static,
    ) -> Reply<DataStream> {
        let batch = self.run(Lane::Engine, request, build).await?;
        Ok(Response::new(encode(
            batch.schema(),
            stream::iter([Ok(batch)]).boxed(),
        )))
    }
}

#[tonic::async_trait]
impl FlightSqlService for FlightSql {
    type FlightService = Self;

    /// Takes a client's id and secret as a user name and a password. Drivers do this only once, so
    /// the token lasts as long as a browser's session.
    async fn do_handshake(
        &self,
        request: Request<Streaming<HandshakeRequest>>,
    ) -> Reply<BoxStream<'static, Result<HandshakeResponse, Status>>> {
        let authorization = header(&request, "authorization").unwrap_or_default();
        let peer = request.extensions().get::<SocketAddr>();
        let peer = peer.map_or(Ipv4Addr::UNSPECIFIED.into(), SocketAddr::ip);
        let signed_in = self.app.run(Lane::Engine, move |app, gate| {
            let Some(credentials) = basic_credentials(&authorization) else {
                authenticate(app, gate, Some(&authorization))?;
                return Ok(authorization);
            };
            let token = sign_in_client(app, gate, peer, credentials, gate.site().console.session)?;
            Ok(format!("Bearer {token}"))
        });
        let bearer = signed_in.await.flatten().map_err(unauthenticated)?;

        let mut response = Response::new(stream::iter([Ok(HandshakeResponse::default())]).boxed());
        let value = bearer
            .parse()
            .map_err(|_| Status::internal("cannot send a token"))?;
        response.metadata_mut().insert("authorization", value);
        Ok(response)
    }

    async fn get_flight_info_statement(
        &self,
        query: CommandStatementQuery,
        request: Request<FlightDescriptor>,
    ) -> Reply<FlightInfo> {
        self.ticket_for(
            TicketStatementQuery {
                statement_handle: query.query.into(),
            },
            request,
        )
        .await
    }

    async fn do_get_statement(
        &self,
        ticket: TicketStatementQuery,
        request: Request<Ticket>,
    ) -> Reply<DataStream> {
        self.query(&ticket.statement_handle, request).await
    }

    async fn do_action_create_prepared_statement(
        &self,
        statement: ActionCreatePreparedStatementRequest,
        request: Request<Action>,
    ) -> Result<ActionCreatePreparedStatementResult, Status> {
        let body = query_body(statement.query.as_bytes(), &request);
        let describe = move |gate: &Gate, principal: &Principal<'_>| {
            let schema = reading::describe(gate, principal, &body)?;
            IpcMessage::try_from(SchemaAsIpc::new(&schema, &IpcWriteOptions::default()))
                .or_fault("cannot encode a schema")
        };
        let IpcMessage(dataset_schema) = self.run(Lane::Query, request, describe).await?;
        Ok(ActionCreatePreparedStatementResult {
            prepared_statement_handle: statement.query.into(),
            dataset_schema,
            ..Default::default()
        })
    }

    async fn do_action_close_prepared_statement(
        &self,
        _: ActionClosePreparedStatementRequest,
        _: Request<Action>,
    ) -> Result<(), Status> {
        Ok(())
    }

    async fn get_flight_info_prepared_statement(
        &self,
        command: CommandPreparedStatementQuery,
        request: Request<FlightDescriptor>,
    ) -> Reply<FlightInfo> {
        self.ticket_for(command, request).await
    }

    async fn do_get_prepared_statement(
        &self,
        command: CommandPreparedStatementQuery,
        request: Request<Ticket>,
    ) -> Reply<DataStream> {
        self.query(&command.prepared_statement_handle, request)
            .await
    }

    async fn do_put_prepared_statement_query(
        &self,
        _: CommandPreparedStatementQuery,
        _: Request<PeekableFlightDataStream>,
    ) -> Result<DoPutPreparedStatementResult, Status> {
        Err(Status::unimplemented(
            "a query takes no parameters; write the values into its text",
        ))
    }

    async fn do_put_statement_update(
        &self,
        _: CommandStatementUpdate,
        _: Request<PeekableFlightDataStream>,
    ) -> Result<i64, Status> {
        Err(only_reads())
    }

    async fn do_put_prepared_statement_update(
        &self,
        _: CommandPreparedStatementUpdate,
        _: Request<PeekableFlightDataStream>,
    ) -> Result<i64, Status> {
        Err(only_reads())
    }

    async fn get_flight_info_catalogs(
        &self,
        command: CommandGetCatalogs,
        request: Request<FlightDescriptor>,
    ) -> Reply<FlightInfo> {
        self.ticket_for(command, request).await
    }

    async fn do_get_catalogs(
        &self,
        command: CommandGetCatalogs,
        request: Request<Ticket>,
    ) -> Reply<DataStream> {
        self.listing(request, move |_, _| {
            let mut catalogs = command.into_builder();
            catalogs.append(NO_CATALOG);
            catalogs.build().or_fault("cannot list the catalogs")
        })
        .await
    }

    async fn get_flight_info_schemas(
        &self,
        command: CommandGetDbSchemas,
        request: Request<FlightDescriptor>,
    ) -> Reply<FlightInfo> {
        self.ticket_for(command, request).await
    }

    async fn do_get_schemas(
        &self,
        command: CommandGetDbSchemas,
        request: Request<Ticket>,
    ) -> Reply<DataStream> {
        self.listing(request, |gate, principal| {
            let mut tables = readable_tables(gate, principal.caller.person)?;
            tables.dedup_by(|one, other| one.namespace() == other.namespace());
            let mut namespaces = command.into_builder();
            for table in &tables {
                namespaces.append(NO_CATALOG, table.namespace());
            }
            namespaces.build().or_fault("cannot list the namespaces")
        })
        .await
    }

    async fn get_flight_info_tables(
        &self,
        command: CommandGetTables,
        request: Request<FlightDescriptor>,
    ) -> Reply<FlightInfo> {
        self.ticket_for(command, request).await
    }

    async fn do_get_tables(
        &self,
        command: CommandGetTables,
        request: Request<Ticket>,
    ) -> Reply<DataStream> {
        self.listing(request, |gate, principal| {
            let person = principal.caller.person;
            let mut tables = command.into_builder();
            for table in readable_tables(gate, person)? {
                // One damaged table must not hide the others. A query of it says what is wrong.
                let mut schema = Schema::empty();
                if tables.include_schema() {
                    schema = readable_schema(gate, person, &table).unwrap_or(schema);
                }
                tables
                    .append(
                        NO_CATALOG,
                        table.namespace(),
                        table.name(),
                        TABLE_TYPE,
                        &schema,
                    )
                    .or_fault("cannot list the tables")?;
            }
            tables.build().or_fault("cannot list the tables")
        })
        .await
    }

    async fn get_flight_info_table_types(
        &self,
        command: CommandGetTableTypes,
        request: Request<FlightDescriptor>,
    ) -> Reply<FlightInfo> {
        self.ticket_for(command, request).await
    }

    async fn do_get_table_types(
        &self,
        _: CommandGetTableTypes,
        request: Request<Ticket>,
    ) -> Reply<DataStream> {
        self.listing(request, |_, _| {
            let types = Arc::new(StringArray::from(vec![TABLE_TYPE]));
            RecordBatch::try_from_iter([("table_type", types as _)])
                .or_fault("cannot list the types of table")
        })
        .await
    }

    async fn get_flight_info_sql_info(
        &self,
        command: CommandGetSqlInfo,
        request: Request<FlightDescriptor>,
    ) -> Reply<FlightInfo> {
        self.ticket_for(command, request).await
    }

    async fn do_get_sql_info(
        &self,
        command: CommandGetSqlInfo,
        request: Request<Ticket>,
    ) -> Reply<DataStream> {
        self.listing(request, |_, _| {
            let mut facts = SqlInfoDataBuilder::new();
            facts.append(SqlInfo::FlightSqlServerName, "icelock");
            facts.append(SqlInfo::FlightSqlServerVersion, env!("CARGO_PKG_VERSION"));
            facts.append(SqlInfo::FlightSqlServerReadOnly, true);
            facts.append(SqlInfo::FlightSqlServerSql, true);
            facts.append(SqlInfo::SqlIdentifierQuoteChar, "\"");
            let facts = facts.build().or_fault("cannot describe the server")?;
            command
                .into_builder(&facts)
                .build()
                .or_fault("cannot describe the server")
        })
        .await
    }

    async fn register_sql_info(&self, _: i32, _: &SqlInfo) {}
}

fn query_body<R>(sql: &[u8], request: &Request<R>) -> QueryBody {
    QueryBody {
        sql: String::from_utf8_lossy(sql).into_owned(),
        as_of: header(request, AS_OF_HEADER),
        request: None,
    }
}

fn header<R>(request: &Request<R>, name: &str) -> Option<String> {
    Some(request.metadata().get(name)?.to_str().ok()?.to_owned())
}

fn encode(
    schema: SchemaRef,
    batches: BoxStream<'static, icelock_base::Result<RecordBatch>>,
) -> DataStream {
    FlightDataEncoderBuilder::new()
        .with_dictionary_handling(DictionaryHandling::Resend)
        .with_schema(schema)
        .with_max_flight_data_size(MAX_MESSAGE_BYTES)
        .build(batches.map_err(|error| FlightError::from(status(error))))
        .map_err(Status::from)
        .boxed()
}

fn status(error: Error) -> Status {
    let message = in_one_line(&error);
    match error.kind {
        ErrorKind::Refused => Status::permission_denied(message),
        ErrorKind::Unknown => Status::not_found(message),
        ErrorKind::Invalid => Status::invalid_argument(message),
        ErrorKind::Fault => Status::unavailable(message),
    }
}

fn unauthenticated(error: Error) -> Status {
    match error.kind {
        ErrorKind::Fault => status(error),
        _ => Status::unauthenticated(in_one_line(&error)),
    }
}

fn only_reads() -> Status {
    Status::permission_denied(
        "this server only reads; rows come in as a signed delivery, which `icelock pack` makes",
    )
}
