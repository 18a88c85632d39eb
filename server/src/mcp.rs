//! The Model Context Protocol, over streamable HTTP and over standard input and output.
//!
//! rmcp speaks the protocol on the runtime. The tools block and borrow their site, so each call is handed back to the
//! thread that is waiting for it.

use std::sync::Arc;

use axum::body::Body;
use axum::http::{Method, Request, StatusCode, header};
use axum::response::Response;
use icelock_api::NoInput;
use icelock_api::operations::metrics;
use icelock_base::{Context, Error, Result};
use icelock_review::agents::Offer;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, Implementation, ListToolsResult, PaginatedRequestParams,
    ServerCapabilities, ServerConfig, Tool,
};
use rmcp::service::RequestContext;
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::{StreamableHttpServerConfig, StreamableHttpService};
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use serde_json::{Value, json};
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};

use crate::call::Call;
use crate::route::{Route, response, with_header};

const INSTRUCTIONS: &str = "Aggregates of declared metrics, under disclosure control. Begin with list_metrics. There is no \
    SQL and no row-level data. Every call is recorded.";

/// One agent's tools: at the site, or through its server.
pub trait Toolbox {
    fn tools(&self) -> Result<Vec<Offer>>;
    fn call(&self, name: &str, arguments: Value) -> Result<Value>;
}

type Job = Box<dyn FnOnce(&dyn Toolbox) + Send>;

#[derive(Clone)]
struct Handler(mpsc::UnboundedSender<Job>);

pub fn routes() -> Vec<Route> {
    // There are no sessions, so there is nothing to stream.
    let no_stream = |_: &Call<'_>| {
        Ok(with_header(response(StatusCode::METHOD_NOT_ALLOWED, "text/plain", ""), header::ALLOW, "POST"))
    };
    vec![Route::page(Method::POST, "/mcp", over_http), Route::page(Method::GET, "/mcp", no_stream)]
}

/// Until standard input ends.
pub fn serve_stdio(runtime: &Handle, toolbox: &dyn Toolbox) -> Result<()> {
    working_for(runtime, toolbox, async |handler| {
        let running = handler.serve(rmcp::transport::stdio()).await.or_invalid("the client does not speak MCP")?;
        running.waiting().await.map(drop).or_fault("the conversation broke off")
    })
}

fn over_http(call: &Call<'_>) -> Result<Response> {
    call.tools()?;
    let mut request = Request::new(Body::from(call.body.clone()));
    (*request.method_mut(), *request.uri_mut(), *request.headers_mut()) =
        (Method::POST, call.uri.clone(), call.headers.clone());
    // Whatever host it was asked under, only a token has got this far.
    let config = StreamableHttpServerConfig::default()
        .with_legacy_session_mode(false)
        .with_json_response(true)
        .disable_allowed_hosts();
    working_for(&Handle::current(), call, async |handler| {
        let service =
            StreamableHttpService::new(move || Ok(handler.clone()), Arc::new(NeverSessionManager::default()), config);
        let (head, body) = service.handle(request).await.into_parts();
        let body = axum::body::to_bytes(Body::new(body), usize::MAX).await.or_fault("cannot encode the answer")?;
        Ok(Response::from_parts(head, body.into()))
    })
}

fn working_for<T>(runtime: &Handle, toolbox: &dyn Toolbox, conversation: impl AsyncFnOnce(Handler) -> T) -> T {
    let (sender, mut jobs) = mpsc::unbounded_channel();
    let mut conversation = std::pin::pin!(conversation(Handler(sender)));
    loop {
        let next = async {
            tokio::select! {
                outcome = &mut conversation => Err(outcome),
                Some(job) = jobs.recv() => Ok(job),
            }
        };
        match runtime.block_on(next) {
            Ok(job) => job(toolbox),
            Err(outcome) => return outcome,
        }
    }
}

impl Toolbox for Call<'_> {
    fn tools(&self) -> Result<Vec<Offer>> {
        self.run(&metrics::TOOLS, (), NoInput {})
    }

    fn call(&self, name: &str, arguments: Value) -> Result<Value> {
        self.run(&metrics::CALL_TOOL, name.to_owned(), arguments)
    }
}

impl Handler {
    async fn have<T: Send + 'static>(
        &self,
        work: impl FnOnce(&dyn Toolbox) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (done, outcome) = oneshot::channel();
        let _ = self.0.send(Box::new(move |toolbox| drop(done.send(work(toolbox)))));
        outcome.await.unwrap_or_else(|_| Err(Error::fault("the server is stopping")))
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
        let offers = self
            .have(|toolbox| toolbox.tools())
            .await
            .map_err(|error| ErrorData::invalid_request(error.message, None))?;
        let tool = |offer: Offer| {
            Tool::new(offer.name.as_str(), offer.description, offer.arguments.as_object().cloned().unwrap_or_default())
        };
        Ok(ListToolsResult::with_all_items(offers.into_iter().map(tool).collect()))
    }

    /// A refusal is a result, so that the model reads it and its hint.
    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        _: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let answer =
            self.have(move |toolbox| toolbox.call(&request.name, request.arguments.unwrap_or_default().into())).await;
        Ok(answer
            .map_or_else(
                |error| CallToolResult::structured_error(json!({ "error": error })),
                CallToolResult::structured,
            )
            .into())
    }
}
