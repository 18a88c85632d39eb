//! The narrow gateway for agents: who may call which tool, and the record of each call.

mod arguments;
mod tools;

use chrono::TimeDelta;
use icelock_base::{Error, ErrorKind, Result, clock, text};
use icelock_exporter::Computed;
use icelock_ledger::{Entry, Event, EventKind, Search};
use icelock_site::{Agent, LockName, Tool};
use icelock_trust::{Person, Role};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::arguments::{ExportBody, Offer};
use crate::{Caller, Gate, Recorder};

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct CallRecord {
    pub arguments: Value,
    pub sql: Option<String>,
    /// Each rule that was applied, and what came of it.
    pub decisions: Vec<String>,
    pub refusal: Option<String>,
}

/// One call, and what has been learnt about it so far.
struct Visit<'a> {
    gate: &'a Recorder<'a>,
    caller: &'a Caller<'a>,
    /// Its event is put in at the end.
    entry: Entry,
    record: CallRecord,
    /// Set once its cells are to be told. It holds off other requests until they are on the ledger.
    computed: Option<Computed>,
    /// How many of them count against the budget.
    cells: u64,
    /// Set once its query has been run on the rows.
    has_run: bool,
}

pub fn tools(gate: &Gate, caller: &Caller<'_>) -> Result<Vec<Offer>> {
    let agent = gate.logging_denial("list tools", caller.person, agent_settings(gate, caller.person), |entry| entry)?;
    Ok(agent.tools.into_iter().map(Offer::of).collect())
}

/// No answer is given before the call is on the ledger.
pub fn call_tool(gate: &Gate, caller: &Caller<'_>, name: &str, arguments: Value) -> Result<Value> {
    let gate = &gate.recorder()?;
    // One at a time, or several could pass its rate and its budget together.
    let _turn = gate.site().layout.lock(LockName::Agent(caller.person.name.clone()))?;
    let (entry, record) =
        (Entry::new(Event::Reopened).by(&caller.person.name), CallRecord { arguments, ..CallRecord::default() });
    let mut visit = Visit { gate, caller, entry, record, computed: None, cells: 0, has_run: false };
    let answer = visit.admit(name).and_then(|(tool, agent)| visit.run(tool, &agent));
    let Visit { entry, mut record, computed, cells, has_run, .. } = visit;
    record.refusal = answer.as_ref().err().map(|error| error.message.clone());
    let status = answer.as_ref().map_or_else(|error| status(error.kind), |_| "answered").to_owned();
    gate.write(|transaction| {
        let (call, told) = (transaction.attach(None, &record)?, computed.as_ref().and_then(Computed::told));
        let told = told.map(|told| transaction.attach(None, told)).transpose()?;
        transaction.append(Entry {
            event: Event::Called {
                tool: text::clipped(name),
                status,
                call,
                told,
                cells,
                was_fruitless: has_run && told.is_none(),
            },
            ..entry
        })
    })?;
    answer
}

fn agent_settings(gate: &Gate, person: &Person) -> Result<Agent> {
    match person.is(Role::Agent) {
        true => Ok(gate.site().agents.get(&person.name).cloned().unwrap_or_default()),
        false => Err(Error::refused(format!("{} does not have the role agent", person.name))
            .hint("use the console or the commands")),
    }
}

impl Visit<'_> {
    fn admit(&mut self, name: &str) -> Result<(Tool, Agent)> {
        let agent = agent_settings(self.gate, self.caller.person)?;
        let recent = Search {
            since: Some(clock::now() - TimeDelta::minutes(1)),
            limit: Some(agent.calls_per_minute.into()),
            ..self.own_calls()
        };
        if self.gate.ledger().read()?.search(&recent)?.len() >= agent.calls_per_minute as usize {
            return Err(Error::refused(format!(
                "you may make {} a minute",
                text::counted(agent.calls_per_minute, "call")
            ))
            .hint("wait a minute: refused calls count too"));
        }
        let tool = agent.tools.iter().copied().find(|tool| tool.as_str() == name).ok_or_else(|| {
            let yours = if agent.tools.is_empty() { "none".to_owned() } else { text::list(&agent.tools) };
            Error::refused(format!("{:?} is not on your list of tools", text::clipped(name)))
                .hint(format!("yours are: {yours}"))
        })?;
        self.record.decisions.push(format!("{tool} is on the allow-list, and within the rate"));
        Ok((tool, agent))
    }

    fn own_calls(&self) -> Search {
        Search { actor: Some(self.caller.person.name.clone()), event: Some(EventKind::Called), ..Search::default() }
    }
}

fn status(kind: ErrorKind) -> &'static str {
    match kind {
        ErrorKind::Refused | ErrorKind::Unknown => "refused",
        ErrorKind::Invalid => "invalid",
        ErrorKind::Fault => "failed",
    }
}
