//! A site's own server on a free port of this machine, and people who talk HTTP to it.

use icelock_trust::Namespace;
use rustix::process::Signal;
use serde_json::{Value, json};
use ureq::Agent;
use ureq::http::{HeaderMap, Request};

use super::{Ran, Running, Site, icelock};

pub struct Served<'a> {
    pub url: String,
    site: &'a Site,
    running: Running,
}

#[derive(Clone)]
pub struct Visitor {
    pub url: String,
    pub headers: Vec<(&'static str, String)>,
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: String,
}

impl Site {
    pub fn serve(&self) -> Served<'_> {
        self.served_by(self.start("serve --listen 127.0.0.1:0"))
    }

    pub fn served_by(&self, running: Running) -> Served<'_> {
        running.wait_for("The console is at");
        Served { url: self.read("state/console.url"), site: self, running }
    }
}

impl Served<'_> {
    #[track_caller]
    pub fn wait_for(&self, text: &str) {
        self.running.wait_for(text);
    }

    pub fn stop(self) -> Ran {
        self.running.stop(Signal::TERM)
    }

    /// From a folder that holds no site.
    pub fn run(&self, person: &str, line: &str) -> Ran {
        Ran::of(icelock(&self.site.path("keys"), line).args(["--server", &self.url, "--key", &format!("../{person}")]))
    }

    #[track_caller]
    pub fn json(&self, person: &str, line: &str) -> Value {
        self.run(person, &format!("{line} --json")).exits(0).json()
    }

    pub fn nobody(&self) -> Visitor {
        Visitor { url: self.url.clone(), headers: Vec::new() }
    }

    /// The path and query of a new sign-in link.
    pub fn link(&self, person: &str) -> String {
        self.site.run(&format!("login --key {person}")).exits(0).out.trim().strip_prefix(&self.url).unwrap().to_owned()
    }

    pub fn browser(&self, person: &str) -> Visitor {
        let entered = self.nobody().get(&self.link(person)).is(303);
        let visitor = self.nobody().with("cookie", entered.header("set-cookie").split(';').next().unwrap());
        let csrf = visitor.get("/requests").is(200).field("csrf");
        visitor.with("x-csrf-token", &csrf)
    }

    pub fn answered_challenge(&self, person: &str) -> Value {
        let asked = self.nobody().post("/api/v1/sign-in/challenge", "").is(200).json();
        let signature = self.site.sign_as(person, Namespace::SignIn, asked["statement"].as_str().unwrap());
        json!({ "challenge": asked["challenge"], "signature": signature })
    }

    pub fn program(&self, person: &str) -> Visitor {
        let given = self.nobody().post("/api/v1/sign-in", self.answered_challenge(person)).is(200).json();
        self.nobody().with("authorization", &format!("Bearer {}", given["token"].as_str().unwrap()))
    }
}

impl Visitor {
    pub fn with(mut self, name: &'static str, value: &str) -> Self {
        self.headers.retain(|(other, _)| *other != name);
        self.headers.push((name, value.to_owned()));
        self
    }

    pub fn get(&self, path: &str) -> Answer {
        self.send("GET", path, "")
    }

    pub fn post(&self, path: &str, body: impl ToString) -> Answer {
        self.send("POST", path, &body.to_string())
    }

    pub fn send(&self, method: &str, path: &str, body: &str) -> Answer {
        let agent =
            Agent::from(Agent::config_builder().proxy(None).max_redirects(0).http_status_as_error(false).build());
        let request = Request::builder().method(method).uri(format!("{}{path}", self.url));
        let request = self.headers.iter().fold(request, |request, (name, value)| request.header(*name, value));
        let (head, mut body) = agent.run(request.body(body).unwrap()).unwrap().into_parts();
        Answer {
            status: head.status.as_u16(),
            headers: head.headers,
            body: String::from_utf8_lossy(&body.read_to_vec().unwrap()).into(),
        }
    }
}

impl Answer {
    #[track_caller]
    pub fn is(self, status: u16) -> Self {
        assert_eq!(self.status, status, "{}", self.body);
        self
    }

    #[track_caller]
    pub fn shows(self, text: &str) -> Self {
        assert!(self.body.contains(text), "{text:?} is not in:\n{}", self.body);
        self
    }

    #[track_caller]
    pub fn hides(self, text: &str) -> Self {
        assert!(!self.body.contains(text), "{text:?} is in:\n{}", self.body);
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap()
    }

    #[track_caller]
    pub fn header(&self, name: &str) -> &str {
        self.headers[name].to_str().unwrap()
    }

    /// The value of a page's first hidden field of this name.
    #[track_caller]
    pub fn field(&self, name: &str) -> String {
        self.between(&format!("name=\"{name}\" value=\""), "\"")
    }

    #[track_caller]
    pub fn banner(&self) -> String {
        self.between("Highest label on this page\">", "<")
    }

    #[track_caller]
    fn between(&self, start: &str, end: &str) -> String {
        self.body.split_once(start).unwrap().1.split_once(end).unwrap().0.to_owned()
    }
}
