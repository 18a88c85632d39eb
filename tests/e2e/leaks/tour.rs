//! Making each call as each viewer, and noting which markers come back.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use serde_json::{Value, json};

use super::calls;
use super::markers::{LEVELS, Marker, Viewer};
use crate::support::{Served, Site, Visitor, files_under, icelock};

pub struct Tour<'a> {
    site: &'a Site,
    served: &'a Served<'a>,
    requests: Vec<String>,
    /// Each says who was shown what, and where.
    pub leaks: BTreeSet<String>,
    pub leaked: BTreeSet<&'static str>,
    pub rightly_seen: BTreeSet<&'static str>,
}

impl<'a> Tour<'a> {
    pub fn new(site: &'a Site, served: &'a Served<'a>) -> Self {
        let listed = site.json("list");
        let ids = listed.as_array().unwrap().iter().map(|request| request["id"].as_str().unwrap().to_owned());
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
        let routes = icelock_server::served();
        for path in routes.iter().filter_map(|route| route.strip_prefix("GET ")).chain(calls::SEARCHES) {
            self.send(viewer, &visitor, "GET", path, "");
        }
    }

    pub fn post<'p>(&mut self, viewer: Viewer, posts: impl IntoIterator<Item = (&'p str, String)>) {
        let visitor = self.served.browser(&viewer.name());
        for (path, body) in posts {
            self.send(viewer, &visitor, "POST", path, &body);
        }
    }

    pub fn run(&mut self, viewer: Viewer, templates: &[&str]) {
        for template in templates {
            for line in self.expanded(template) {
                let output = self.output_of(&format!("{line} --key {}", viewer.name()));
                self.judge(viewer, &line, &output);
                // A process is dear, and this refusal is the same for every request.
                if output.contains("does not have the role") {
                    break;
                }
            }
        }
    }

    fn output_of(&self, line: &str) -> String {
        let ran = self.site.run(line);
        assert!(!ran.err.contains("Usage:"), "{line}: {}", ran.err);
        let mut output = ran.out + &ran.err;
        let out = self.site.path("out");
        if out.exists() {
            files_under(&out).iter().for_each(|name| output += &self.site.read(&format!("out/{name}")));
            std::fs::remove_dir_all(out).unwrap();
        }
        output
    }

    /// By the API, by MCP over HTTP, and by MCP over standard input and output.
    pub fn call_every_tool(&mut self, viewer: Viewer) {
        let token = self.served.run(&viewer.name(), "token").exits(0).out;
        let visitor = self.served.nobody().with("authorization", &format!("Bearer {}", token.trim()));
        let visitor = visitor.with("accept", "application/json, text/event-stream");
        let visitor = visitor.with("content-type", "application/json");
        let mut messages = Vec::new();
        for (tool, arguments) in calls::tool_calls() {
            self.send(viewer, &visitor, "POST", &format!("/api/v1/tools/{tool}"), &arguments.to_string());
            let message = rpc("tools/call", json!({ "name": tool, "arguments": arguments }));
            let answer = visitor.post("/mcp", &message);
            assert_eq!(answer.status == 200, viewer.role == "agent", "{}", answer.body);
            self.judge(viewer, &format!("/mcp {tool}"), &answer.body);
            messages.push(message);
        }
        let answers = self.talk_to_mcp(viewer, messages);
        assert_eq!(answers.contains("zq_released"), viewer.role == "agent" && viewer.level > 0, "{answers}");
        self.judge(viewer, "mcp", &answers);
    }

    fn talk_to_mcp(&self, viewer: Viewer, messages: Vec<Value>) -> String {
        let mut command = icelock(self.site.root(), &format!("mcp --key {}", viewer.name()));
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut input = child.stdin.take().unwrap();
        let mut output = BufReader::new(child.stdout.take().unwrap());
        let client = json!({ "name": "test", "version": "1" });
        let hello = json!({ "protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client });
        let ready = json!({ "jsonrpc": "2.0", "method": "notifications/initialized" });
        let mut answers = String::new();
        for message in [rpc("initialize", hello), ready].into_iter().chain(messages) {
            // The command ends at once for whoever is no agent.
            if writeln!(input, "{message}").is_ok() && message.get("id").is_some() {
                output.read_line(&mut answers).unwrap();
            }
        }
        drop(input);
        answers + &String::from_utf8(child.wait_with_output().unwrap().stderr).unwrap()
    }

    fn send(&mut self, viewer: Viewer, visitor: &Visitor, method: &str, path: &str, body: &str) {
        for call in self.expanded(&format!("{path} {body}")) {
            let (path, body) = call.split_once(' ').unwrap();
            let answer = visitor.send(method, path, body);
            assert!(answer.status < 500, "{method} {path}: {}", answer.body);
            let place = format!("{method} {path}");
            let highest = self.judge(viewer, &place, &format!("{:?}{}", answer.headers, answer.body));
            if answer.body.contains("Highest label on this page") {
                let banner = LEVELS.iter().position(|level| *level == answer.banner()).unwrap();
                if banner < highest || banner > viewer.level {
                    self.leaks.insert(format!("{place} shows {} the banner {}", viewer.name(), LEVELS[banner]));
                }
            }
        }
    }

    /// Returns the highest level that the output must be marked with.
    fn judge(&mut self, viewer: Viewer, place: &str, output: &str) -> usize {
        let mut highest = 0;
        for marker in Marker::all_in(output) {
            if marker.is_for(viewer) {
                self.rightly_seen.insert(marker.word);
                highest = highest.max(marker.level);
            } else {
                self.leaked.insert(marker.word);
                self.leaks.insert(format!("{place} shows {} {}", viewer.name(), marker.word));
            }
        }
        highest
    }

    fn expanded(&self, template: &str) -> Vec<String> {
        let kinds: [(&str, Vec<&str>); 4] = [
            ("{id}", self.requests.iter().map(String::as_str).collect()),
            ("{feed}", calls::FEEDS.to_vec()),
            ("{table}", calls::TABLES.to_vec()),
            ("{name}", vec!["orders", "unknown"]),
        ];
        match kinds.into_iter().find(|(word, _)| template.contains(word)) {
            Some((word, things)) => things.into_iter().map(|thing| template.replace(word, thing)).collect(),
            None => vec![template.to_owned()],
        }
    }
}

fn rpc(method: &str, parameters: Value) -> Value {
    json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": parameters })
}
