//! The Model Context Protocol, over streamable HTTP and over standard input and output.
//!
//! rmcp speaks the protocol on the runtime. The tools block and borrow their site, so each call is
//! handed back to the thread that is waiting for it.

use std::sync::Arc;

use axum::body::Body;
use axum::http::{Method, Request, StatusCode, header};
use axum::response::Response;
use icelock_api::NoInput;
use icelock_api::operations::metrics;
use icelock_base::{Context, Error, Result};
use icelock_review::agents::Offer;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, Implementation, ListToolsResult,
    PaginatedRequestParams, ServerCapabilities, ServerConfig, Tool,
};
use rmcp::service::RequestContext;
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::{StreamableHttpServerConfig, StreamableHttpService};
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use serde_json::{Value, json};
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};

use crate::call::HttpCall;
use crate::route::{Route, response, with_header};

const INSTRUCTIONS: &str = "\
    Aggregates of declared metrics, under disclosure control. Begin with list_metrics. There is \
    no SQL and no row-level data. Every call is recorded.";

/// One agent's tools, which run either at the site or through its server.
pub trait Toolbox {
    fn tools(&self) -> Result<Vec<Offer>>;
    fn call(&self, name: &str, arguments: Value) -> Result<Value>;
}

/// Work for the thread that has the toolbox.
type Job = Box<dyn FnOnce(&dyn Toolbox) + Send>;

/// The handler that rmcp calls on the runtime. It turns each call into a [`Job`].
#[derive(Clone)]
struct Handler {
    jobs: mpsc::UnboundedSender<Job>,
}

/// What wakes the thread that has the toolbox.
enum Event<T> {
    Job(Job),
    Finished(T),
}

pub fn routes() -> Vec<Route> {
    vec![
        Route::page(Method::POST, "/mcp", serve_http),
        Route::page(Method::GET, "/mcp", refuse_stream),
    ]
}

/// Serves MCP on standard input and output, until standard input ends.
pub fn serve_stdio(runtime: &Handle, toolbox: &dyn Toolbox) -> Result<()> {
    run_with_toolbox(runtime, toolbox, async |handler| {
        let running = handler
            .serve(rmcp::transport::stdio())
            .await
            .or_invalid("the client does not speak MCP")?;
        running
            .waiting()
            .await
            .or_fault("the conversation broke off")?;
        Ok(())
    })
}

/// Answers one MCP message that came over HTTP.
fn serve_http(call: &HttpCall<'_>) -> Result<Response> {
    // A caller who may not use the tools is refused before their message is parsed.
    call.tools()?;

    let mut request = Request::new(Body::from(call.body.clone()));
    *request.method_mut() = Method::POST;
    *request.uri_mut() = call.uri.clone();
    *request.headers_mut() = call.headers.clone();

    // The host that the request names need not be checked, because only a request with a token gets
    // this far.
    let config = StreamableHttpServerConfig::default()
        .with_legacy_session_mode(false)
        .with_json_response(true)
        .disable_allowed_hosts();

    run_with_toolbox(&Handle::current(), call, async |handler| {
        let service = StreamableHttpService::new(
            move || Ok(handler.clone()),
            Arc::new(NeverSessionManager::default()),
            config,
        );
        let (head, body) = service.handle(request).await.into_parts();
        let body = axum::body::to_bytes(Body::new(body), usize::MAX)
            .await
            .or_fault("cannot encode the answer")?;
        Ok(Response::from_parts(head, body.into()))
    })
}

/// Refuses to open a stream of events. There are no MCP sessions, so there is nothing to stream.
fn refuse_stream(_: &HttpCall<'_>) -> Result<Response> {
    Ok(with_header(
        response(StatusCode::METHOD_NOT_ALLOWED, "text/plain", ""),
        header::ALLOW,
        "POST",
    ))
}

/// Drives `conversation` to its end. Meanwhile, this thread runs the jobs that the conversation's
/// handler sends, outside the runtime.
fn run_with_toolbox<T>(
    runtime: &Handle,
    toolbox: &dyn Toolbox,
    conversation: impl AsyncFnOnce(Handler) -> T,
) -> T {
    let (sender, mut jobs) = mpsc::unbounded_channel();
    let mut conversation = std::pin::pin!(conversation(Handler { jobs: sender }));
    loop {
        let next_event = async {
            tokio::select! {
                outcome = &mut conversation => Event::Finished(outcome),
                Some(job) = jobs.recv() => Event::Job(job),
            }
        };
        match runtime.block_on(next_event) {
            Event::Job(job) => job(toolbox),
            Event::Finished(outcome) => return outcome,
        }
    }
}

impl Toolbox for HttpCall<'_> {
    fn tools(&self) -> Result<Vec<Offer>> {
        self.run(&metrics::TOOLS, (), NoInput {})
    }

    fn call(&self, name: &str, arguments: Value) -> Result<Value> {
        self.run(&metrics::CALL_TOOL, name.to_owned(), arguments)
    }
}

impl Handler {
    /// Sends work to the thread that has the toolbox, and waits for its result.
    async fn run_job<T: Send + 'static>(
        &self,
        work: impl FnOnce(&dyn Toolbox) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (sender, receiver) = oneshot::channel();
        let job: Job = Box::new(move |toolbox| {
            let _ = sender.send(work(toolbox));
        });

        // If the job cannot be sent, it is dropped with its sender, and the receiver then fails.
        let _ = self.jobs.send(job);
        receiver
            .await
            .unwrap_or_else(|_| Err(Error::fault("the server is stopping")))
    }
}

impl ServerHandler for Handler {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("icelock", env!("CARGO_PKG_VERSION")))
            .with_instructions(INSTRUCTIONS)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        match self.run_job(|toolbox| toolbox.tools()).await {
            Ok(offers) => Ok(ListToolsResult::with_all_items(
                offers.into_iter().map(to_mcp_tool).collect(),
            )),
            Err(error) => Err(ErrorData::invalid_request(error.message, None)),
        }
    }

    /// Calls a tool. A refusal is returned as a result and not as a protocol error, so that the
    /// model reads it and its hint.
    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        _: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let outcome = self
            .run_job(move |toolbox| {
                toolbox.call(&request.name, request.arguments.unwrap_or_default().into())
            })
            .await;
        let result = match outcome {
            Ok(value) => CallToolResult::structured(value),
            Err(error) => CallToolResult::structured_error(json!({ "error": error })),
        };
        Ok(result.into())
    }
}

fn to_mcp_tool(offer: Offer) -> Tool {
    let input_schema = offer.arguments.as_object().cloned().unwrap_or_default();
    Tool::new(offer.name.as_str(), offer.description, input_schema)
}
