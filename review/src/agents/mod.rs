//! The narrow gateway for agents. It decides who may call which tool, and records each call on the
//! ledger.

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

/// The record of one call of a tool, which is stored as an annex because it can quote data.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct CallRecord {
    pub arguments: Value,
    pub sql: Option<String>,
    /// The rules that were applied, each with its outcome.
    pub decisions: Vec<String>,
    pub refusal: Option<String>,
}

/// A call of a tool that is in progress, with what will be recorded about it.
struct ToolCall<'a> {
    gate: &'a Recorder<'a>,
    caller: &'a Caller<'a>,
    /// The entry for the ledger. Its event is a placeholder until the call has ended.
    entry: Entry,
    record: CallRecord,
    /// The query's result, once it is certain that the agent gets it. It holds a lock that keeps
    /// other requests waiting until the released cells are on the ledger.
    computed: Option<Computed>,
    /// The number of cells that count against the agent's budget.
    charged_cells: u64,
    /// Whether a query has been run on the table's rows.
    has_run_query: bool,
}

/// Returns the tools that the caller may call. Fails if the caller is not an agent.
pub fn list_tools(gate: &Gate, caller: &Caller<'_>) -> Result<Vec<Offer>> {
    let settings = agent_settings(gate, caller.person);
    let agent = gate.record_if_refused("list tools", caller.person, settings, |entry| entry)?;
    Ok(agent.tools.into_iter().map(Offer::of).collect())
}

/// Calls a tool for an agent. No answer is given before the call is on the ledger.
pub fn call_tool(gate: &Gate, caller: &Caller<'_>, name: &str, arguments: Value) -> Result<Value> {
    let gate = &gate.recorder()?;
    // An agent's calls run one at a time. Otherwise several together could exceed its rate or its
    // budget.
    let _agent_lock = gate
        .site()
        .layout
        .lock(LockName::Agent(caller.person.name.clone()))?;

    let mut call = ToolCall {
        gate,
        caller,
        entry: Entry::new(Event::Reopened).by(&caller.person.name),
        record: CallRecord {
            arguments,
            ..CallRecord::default()
        },
        computed: None,
        charged_cells: 0,
        has_run_query: false,
    };
    let answer = call
        .admit(name)
        .and_then(|(tool, agent)| call.run(tool, &agent));
    call.append_to_ledger(name, &answer)?;
    answer
}

impl ToolCall<'_> {
    /// Checks the caller's role, rate and list of tools. Returns the tool of this name, and the
    /// agent's settings.
    fn admit(&mut self, name: &str) -> Result<(Tool, Agent)> {
        let agent = agent_settings(self.gate, self.caller.person)?;

        let in_last_minute = Search {
            since: Some(clock::now() - TimeDelta::minutes(1)),
            limit: Some(agent.calls_per_minute.into()),
            ..self.search_for_agents_calls()
        };
        let recent_calls = self.gate.ledger().read()?.search(&in_last_minute)?.len();
        if recent_calls >= agent.calls_per_minute as usize {
            return Err(Error::refused(format!(
                "you may make {} a minute",
                text::counted(agent.calls_per_minute, "call")
            ))
            .hint("wait a minute: refused calls count too"));
        }

        let Some(tool) = agent
            .tools
            .iter()
            .copied()
            .find(|tool| tool.as_str() == name)
        else {
            let yours = if agent.tools.is_empty() {
                "none".to_owned()
            } else {
                text::list(&agent.tools)
            };
            return Err(Error::refused(format!(
                "{:?} is not on your list of tools",
                text::clipped(name)
            ))
            .hint(format!("yours are: {yours}")));
        };
        self.record
            .decisions
            .push(format!("{tool} is on the allow-list, and within the rate"));
        Ok((tool, agent))
    }

    /// Records the call and its outcome. The lock in `computed` is released only afterwards.
    fn append_to_ledger(self, name: &str, answer: &Result<Value>) -> Result<()> {
        let ToolCall {
            gate,
            entry,
            mut record,
            computed,
            charged_cells,
            has_run_query,
            ..
        } = self;
        let status = match answer {
            Ok(_) => "answered",
            Err(error) => {
                record.refusal = Some(error.message.clone());
                failure_status(error.kind)
            }
        };

        gate.write(|transaction| {
            let record_annex = transaction.attach(None, &record)?;
            let released_annex = match computed.as_ref().and_then(Computed::released_cells) {
                Some(released) => Some(transaction.attach(None, released)?),
                None => None,
            };
            let event = Event::Called {
                tool: text::clipped(name),
                status: status.to_owned(),
                call: record_annex,
                told: released_annex,
                cells: charged_cells,
                was_fruitless: has_run_query && released_annex.is_none(),
            };
            transaction.append(Entry { event, ..entry })
        })
    }

    /// Returns a search that finds all of this agent's calls.
    fn search_for_agents_calls(&self) -> Search {
        Search {
            actor: Some(self.caller.person.name.clone()),
            event: Some(EventKind::Called),
            ..Search::default()
        }
    }
}

/// Returns an agent's tools and limits. Fails if the person is not an agent.
fn agent_settings(gate: &Gate, person: &Person) -> Result<Agent> {
    if !person.is(Role::Agent) {
        return Err(
            Error::refused(format!("{} does not have the role agent", person.name))
                .hint("use the console or the commands"),
        );
    }
    Ok(gate
        .site()
        .agents
        .get(&person.name)
        .cloned()
        .unwrap_or_default())
}

/// Returns the status that the ledger records for a call that ended with this kind of error.
fn failure_status(kind: ErrorKind) -> &'static str {
    match kind {
        ErrorKind::Refused | ErrorKind::Unknown => "refused",
        ErrorKind::Invalid => "invalid",
        ErrorKind::Fault => "failed",
    }
}
