//! Makes each call as each viewer, and records which markers come back.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use serde_json::{Value, json};

use super::calls;
use super::markers::{LEVELS, Marker, Viewer};
use crate::support::{Served, Site, Visitor, files_under, icelock};

/// A pass over the routes, commands and tools of a site, with the markers that it has found so far.
pub struct Tour<'a> {
    site: &'a Site,
    served: &'a Served<'a>,
    /// The id of every request on the site.
    requests: Vec<String>,
    /// A description of each leak, which says who was shown what, and where.
    pub leaks: BTreeSet<String>,
    /// The markers that were shown to someone who may not see them.
    pub leaked: BTreeSet<&'static str>,
    /// The markers that were shown to someone who may see them.
    pub rightly_seen: BTreeSet<&'static str>,
}

impl<'a> Tour<'a> {
    pub fn new(site: &'a Site, served: &'a Served<'a>) -> Self {
        let listed = site.json("list");
        let ids = listed
            .as_array()
            .unwrap()
            .iter()
            .map(|request| request["id"].as_str().unwrap().to_owned());
        Self {
            site,
            served,
            requests: ids.collect(),
            leaks: BTreeSet::new(),
            leaked: BTreeSet::new(),
            rightly_seen: BTreeSet::new(),
        }
    }

    pub fn get_every_route(&mut self, viewer: Viewer) {
        let visitor = self.served.browser(&viewer.name());
        let routes = icelock_server::served_routes();
        for path in routes
            .iter()
            .filter_map(|route| route.strip_prefix("GET "))
            .chain(calls::SEARCHES)
        {
            self.send(viewer, &visitor, "GET", path, "");
        }
    }

    pub fn get(&mut self, viewer: Viewer, paths: &[&str]) {
        let visitor = self.served.browser(&viewer.name());
        for path in paths {
            self.send(viewer, &visitor, "GET", path, "");
        }
    }

    /// Posts each body to its path, signed in as `viewer`.
    pub fn post<'p>(&mut self, viewer: Viewer, posts: impl IntoIterator<Item = (&'p str, String)>) {
        let visitor = self.served.browser(&viewer.name());
        for (path, body) in posts {
            self.send(viewer, &visitor, "POST", path, &body);
        }
    }

    /// Does the same as [`Tour::post`], for only some of the requests.
    pub fn post_on(&mut self, viewer: Viewer, ids: &[&str], posts: Vec<(&str, String)>) {
        let all = std::mem::replace(
            &mut self.requests,
            ids.iter().map(ToString::to_string).collect(),
        );
        self.post(viewer, posts);
        self.requests = all;
    }

    /// Runs each command with `viewer`'s key, once for each value of its placeholder.
    pub fn run_commands(&mut self, viewer: Viewer, templates: &[&str]) {
        for template in templates {
            for line in self.expand(template) {
                let output = self.output_of(&format!("{line} --key {}", viewer.name()));
                self.check_output(viewer, &line, &output);
                // Starting a process is slow, and this refusal is the same for every request.
                if output.contains("does not have the role") {
                    break;
                }
            }
        }
    }

    /// Runs a command, and returns what it printed and what it wrote into the folder `out`.
    fn output_of(&self, line: &str) -> String {
        let ran = self.site.run(line);
        assert!(!ran.err.contains("Usage:"), "{line}: {}", ran.err);
        let mut output = ran.out + &ran.err;

        let out = self.site.path("out");
        if out.exists() {
            for name in files_under(&out) {
                output += &self.site.read(&format!("out/{name}"));
            }
            std::fs::remove_dir_all(out).unwrap();
        }
        output
    }

    pub fn ask_the_catalog(&mut self, viewer: Viewer) {
        let visitor = self.with_token(viewer);
        for path in calls::CATALOG_PATHS {
            self.send(viewer, &visitor, "GET", path, "");
        }
    }

    fn with_token(&self, viewer: Viewer) -> Visitor {
        let token = self.served.run(&viewer.name(), "token").exits(0).out;
        self.served
            .nobody()
            .with("authorization", &format!("Bearer {}", token.trim()))
    }

    /// Calls every agent tool in three ways: through the API, by MCP over HTTP, and by MCP over
    /// standard input and output.
    pub fn call_every_tool(&mut self, viewer: Viewer) {
        let visitor = self.with_token(viewer);
        let visitor = visitor.with("accept", "application/json, text/event-stream");
        let visitor = visitor.with("content-type", "application/json");

        let mut messages = Vec::new();
        for (tool, arguments) in calls::tool_calls() {
            self.send(
                viewer,
                &visitor,
                "POST",
                &format!("/api/v1/tools/{tool}"),
                &arguments.to_string(),
            );
            let message = rpc(
                "tools/call",
                json!({ "name": tool, "arguments": arguments }),
            );
            let answer = visitor.post("/mcp", &message);
            assert_eq!(
                answer.status == 200,
                viewer.role == "agent",
                "{}",
                answer.body
            );
            self.check_output(viewer, &format!("/mcp {tool}"), &answer.body);
            messages.push(message);
        }

        let answers = self.talk_to_mcp(viewer, messages);
        assert_eq!(
            answers.contains("zq_released"),
            viewer.role == "agent" && viewer.level > 0,
            "{answers}"
        );
        self.check_output(viewer, "mcp", &answers);
    }

    /// Sends `messages` to `icelock mcp`, and returns its answers followed by its standard error.
    fn talk_to_mcp(&self, viewer: Viewer, messages: Vec<Value>) -> String {
        let mut command = icelock(self.site.root(), &format!("mcp --key {}", viewer.name()));
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut input = child.stdin.take().unwrap();
        let mut output = BufReader::new(child.stdout.take().unwrap());

        let client = json!({ "name": "test", "version": "1" });
        let parameters =
            json!({ "protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client });
        let initialized = json!({ "jsonrpc": "2.0", "method": "notifications/initialized" });

        let mut answers = String::new();
        for message in [rpc("initialize", parameters), initialized]
            .into_iter()
            .chain(messages)
        {
            // The command ends at once for a viewer who is not an agent, so the write can fail.
            let is_sent = writeln!(input, "{message}").is_ok();
            let expects_answer = message.get("id").is_some();
            if is_sent && expects_answer {
                output.read_line(&mut answers).unwrap();
            }
        }

        drop(input);
        answers + &String::from_utf8(child.wait_with_output().unwrap().stderr).unwrap()
    }

    /// Sends a request once for each value of its placeholder, and checks each response for
    /// markers. A page's banner must cover every marker on the page, and must not be above the
    /// viewer's clearance.
    fn send(&mut self, viewer: Viewer, visitor: &Visitor, method: &str, path: &str, body: &str) {
        for call in self.expand(&format!("{path} {body}")) {
            let (path, body) = call.split_once(' ').unwrap();
            let answer = visitor.send(method, path, body);
            assert!(answer.status < 500, "{method} {path}: {}", answer.body);

            let place = format!("{method} {path}");
            let highest = self.check_output(
                viewer,
                &place,
                &format!("{:?}{}", answer.headers, answer.body),
            );
            if answer.body.contains("Highest label on this page") {
                let banner = LEVELS
                    .iter()
                    .position(|level| *level == answer.banner())
                    .unwrap();
                if banner < highest || banner > viewer.level {
                    self.leaks.insert(format!(
                        "{place} shows {} the banner {}",
                        viewer.name(),
                        LEVELS[banner]
                    ));
                }
            }
        }
    }

    /// Records each marker in `output` as leaked or as rightly seen. Returns the highest level
    /// among those rightly seen, which is the level that the output must be marked with.
    fn check_output(&mut self, viewer: Viewer, place: &str, output: &str) -> usize {
        let mut highest = 0;
        for marker in Marker::all_in(output) {
            if marker.is_visible_to(viewer) {
                self.rightly_seen.insert(marker.word);
                highest = highest.max(marker.level_for(viewer));
            } else {
                self.leaked.insert(marker.word);
                self.leaks
                    .insert(format!("{place} shows {} {}", viewer.name(), marker.word));
            }
        }
        highest
    }

    /// Returns a copy of `template` for each value of its placeholder, or the template itself if it
    /// has none.
    fn expand(&self, template: &str) -> Vec<String> {
        let placeholders: [(&str, Vec<&str>); 6] = [
            ("{report}", vec!["notes"]),
            ("{client}", vec!["client-0"]),
            ("{id}", self.requests.iter().map(String::as_str).collect()),
            ("{feed}", calls::FEEDS.to_vec()),
            ("{table}", calls::TABLES.to_vec()),
            ("{name}", vec!["orders", "unknown"]),
        ];
        for (placeholder, values) in placeholders {
            if template.contains(placeholder) {
                return values
                    .into_iter()
                    .map(|value| template.replace(placeholder, value))
                    .collect();
            }
        }
        vec![template.to_owned()]
    }
}

/// Builds a JSON-RPC request.
fn rpc(method: &str, parameters: Value) -> Value {
    json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": parameters })
}
