//! How programs get in.

use icelock_api::operations::metrics;
use icelock_api::{Call, Client, NoInput};
use icelock_base::{Error, Result};
use icelock_review::Gates;
use icelock_review::agents::Offer;
use icelock_server::{Toolbox, serve_stdio};
use icelock_trust::PersonalKey;
use serde_json::{Value, json};

use crate::context::{Context, Status};

/// It may run for weeks, so each call is judged by the configuration as it is then.
struct AtSite(Gates, PersonalKey);

struct ThroughServer(Client);

pub fn mcp(context: &Context) -> Result<Status> {
    let toolbox: Box<dyn Toolbox> = match context.client()? {
        Some(client) => Box::new(ThroughServer(client)),
        None => Box::new(AtSite(Gates::new(&context.gate()?)?, context.signing_key("act as an agent")?)),
    };
    toolbox.tools()?;
    serve_stdio(context.runtime(), &*toolbox).map(|()| Status::Done)
}

pub fn token(context: &Context) -> Result<Status> {
    let client =
        context.client()?.ok_or_else(|| Error::invalid("only a server gives tokens").hint("name it with --server"))?;
    let token = client.token()?;
    context.print(&json!({ "token": token }), |_| format!("{token}\n")).map(|()| Status::Done)
}

impl AtSite {
    fn with<T>(&self, work: impl FnOnce(&Call<'_>) -> Result<T>) -> Result<T> {
        self.0.with(|gate| work(&Call::local(gate, Some(&gate.identify(&self.1, "mcp")?))))?
    }
}

impl Toolbox for AtSite {
    fn tools(&self) -> Result<Vec<Offer>> {
        self.with(|call| metrics::TOOLS.execute(call, (), NoInput {}))
    }

    fn call(&self, name: &str, arguments: Value) -> Result<Value> {
        self.with(|call| metrics::CALL_TOOL.execute(call, name.to_owned(), arguments))
    }
}

impl Toolbox for ThroughServer {
    fn tools(&self) -> Result<Vec<Offer>> {
        self.0.call(&metrics::TOOLS, (), NoInput {})
    }

    fn call(&self, name: &str, arguments: Value) -> Result<Value> {
        self.0.call(&metrics::CALL_TOOL, name.to_owned(), arguments)
    }
}
