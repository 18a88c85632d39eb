//! How programs get in.

use icelock_review::{Caller, Gate, Gates, Offer};
use icelock_server::{Client, Toolbox, path_part, serve_stdio};
use icelock_trust::{Error, PersonalKey, Result};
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
    let token = client.authorization()?.replace("Bearer ", "");
    context.print(&json!({ "token": token }), |_| format!("{token}\n")).map(|()| Status::Done)
}

impl AtSite {
    fn with<T>(&self, work: impl FnOnce(&Gate, &Caller<'_>) -> Result<T>) -> Result<T> {
        self.0.with(|gate| work(gate, &gate.identify(&self.1, "mcp")?))?
    }
}

impl Toolbox for AtSite {
    fn tools(&self) -> Result<Vec<Offer>> {
        self.with(|gate, caller| gate.tools(caller))
    }

    fn call(&self, name: &str, arguments: Value) -> Result<Value> {
        self.with(|gate, caller| gate.call_tool(caller, name, arguments))
    }
}

impl Toolbox for ThroughServer {
    fn tools(&self) -> Result<Vec<Offer>> {
        self.0.get("/tools", &json!({}))
    }

    fn call(&self, name: &str, arguments: Value) -> Result<Value> {
        self.0.post(&format!("/tools/{}", path_part(name)), &arguments)
    }
}
