//! The commands that give AI agents and other programs access to a site: `mcp` and `token`.

use icelock_api::operations::metrics;
use icelock_api::{Call, Client, NoInput};
use icelock_base::{Error, Result};
use icelock_review::GatePool;
use icelock_review::agents::Offer;
use icelock_server::{Toolbox, serve_stdio};
use icelock_trust::PersonalKey;
use serde_json::{Value, json};

use crate::context::{Context, Status};

/// Serves an agent's tools on standard input and output.
pub fn serve_mcp(context: &Context) -> Result<Status> {
    let toolbox: Box<dyn Toolbox> = match context.client()? {
        Some(client) => Box::new(RemoteToolbox { client }),
        None => {
            let gates = GatePool::new(&context.gate()?)?;
            let key = context.require_key("act as an agent")?;
            Box::new(LocalToolbox { gates, key })
        }
    };

    // Listing the tools makes the command fail at once if this key may not use them.
    toolbox.tools()?;
    serve_stdio(context.runtime(), &*toolbox)?;
    Ok(Status::Done)
}

pub fn print_token(context: &Context) -> Result<Status> {
    let Some(client) = context.client()? else {
        return Err(Error::invalid("only a server gives tokens").hint("name it with --server"));
    };

    let token = client.token()?;
    context.print(&json!({ "token": token }), |_| format!("{token}\n"))?;
    Ok(Status::Done)
}

/// The tools of a site on this machine.
struct LocalToolbox {
    gates: GatePool,
    key: PersonalKey,
}

impl LocalToolbox {
    /// Runs `work` as the agent. The process may run for weeks, so the agent is identified again
    /// for each call, under the configuration as it is then.
    fn run_as_agent<T>(&self, work: impl FnOnce(&Call<'_>) -> Result<T>) -> Result<T> {
        self.gates.with(|gate| -> Result<T> {
            let caller = gate.identify(&self.key, "mcp")?;
            work(&Call::local(gate, Some(&caller)))
        })?
    }
}

impl Toolbox for LocalToolbox {
    fn tools(&self) -> Result<Vec<Offer>> {
        self.run_as_agent(|call| metrics::TOOLS.execute(call, (), NoInput {}))
    }

    fn call(&self, name: &str, arguments: Value) -> Result<Value> {
        self.run_as_agent(|call| metrics::CALL_TOOL.execute(call, name.to_owned(), arguments))
    }
}

/// The tools of a site that is reached through its server.
struct RemoteToolbox {
    client: Client,
}

impl Toolbox for RemoteToolbox {
    fn tools(&self) -> Result<Vec<Offer>> {
        self.client.call(&metrics::TOOLS, (), NoInput {})
    }

    fn call(&self, name: &str, arguments: Value) -> Result<Value> {
        self.client
            .call(&metrics::CALL_TOOL, name.to_owned(), arguments)
    }
}
