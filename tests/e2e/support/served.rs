//! Runs a site's server on a free port of this machine, and sends HTTP requests to it as different
//! people.

use icelock_trust::Namespace;
use rustix::process::Signal;
use serde_json::{Value, json};
use ureq::Agent;
use ureq::http::{HeaderMap, Request};

use super::{Ran, Running, Site, icelock};

/// A running `icelock serve`. It is killed when this value is dropped.
pub struct Served<'a> {
    pub url: String,
    site: &'a Site,
    running: Running,
}

/// An HTTP client that sends the same headers, such as its credentials, with every request.
#[derive(Clone)]
pub struct Visitor {
    pub url: String,
    pub headers: Vec<(&'static str, String)>,
}

/// An HTTP response. The methods that assert return it again, so that they can be chained.
#[derive(Debug)]
pub struct Response {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: String,
}

impl Site {
    /// Starts the site's server, and waits until it is listening.
    pub fn serve(&self) -> Served<'_> {
        self.served_by(self.start("serve --listen 127.0.0.1:0"))
    }

    /// Waits until a server that the test started itself is listening.
    pub fn served_by(&self, running: Running) -> Served<'_> {
        running.wait_for("The console is at");
        Served {
            url: self.read("state/console.url"),
            site: self,
            running,
        }
    }
}

impl Served<'_> {
    /// Waits until the server's output contains `text`.
    #[track_caller]
    pub fn wait_for(&self, text: &str) {
        self.running.wait_for(text);
    }

    pub fn stop(self) -> Ran {
        self.running.stop(Signal::TERM)
    }

    /// Runs a command through the server as `person`, from a folder that holds no site.
    pub fn run(&self, person: &str, line: &str) -> Ran {
        Ran::of(icelock(&self.site.path("keys"), line).args([
            "--server",
            &self.url,
            "--key",
            &format!("../{person}"),
        ]))
    }

    /// Runs a command through the server with `--json`, asserts that it succeeds, and parses its
    /// output.
    #[track_caller]
    pub fn json(&self, person: &str, line: &str) -> Value {
        self.run(person, &format!("{line} --json")).exits(0).json()
    }

    /// Returns a client that has no credentials.
    pub fn nobody(&self) -> Visitor {
        Visitor {
            url: self.url.clone(),
            headers: Vec::new(),
        }
    }

    /// Returns the path and query of a new sign-in link for `person`.
    pub fn link(&self, person: &str) -> String {
        let login = self.site.run(&format!("login --key {person}")).exits(0);
        login.out.trim().strip_prefix(&self.url).unwrap().to_owned()
    }

    /// Signs in with a link, as a browser does. The client sends the session cookie and the CSRF
    /// token.
    pub fn browser(&self, person: &str) -> Visitor {
        let redirect = self.nobody().get(&self.link(person)).is(303);
        let cookie = redirect.header("set-cookie").split(';').next().unwrap();
        let visitor = self.nobody().with("cookie", cookie);

        let csrf = visitor.get("/requests").is(200).field("csrf");
        visitor.with("x-csrf-token", &csrf)
    }

    /// Fetches a sign-in challenge and signs it with `person`'s key. Returns the body of the
    /// request that signs in.
    pub fn answered_challenge(&self, person: &str) -> Value {
        let challenge = self
            .nobody()
            .post("/api/v1/sign-in/challenge", "")
            .is(200)
            .json();
        let signature = self.site.sign_as(
            person,
            Namespace::SignIn,
            challenge["statement"].as_str().unwrap(),
        );
        json!({ "challenge": challenge["challenge"], "signature": signature })
    }

    /// Signs in with a challenge, as a client of the API does. The client sends the bearer token.
    pub fn program(&self, person: &str) -> Visitor {
        let session = self
            .nobody()
            .post("/api/v1/sign-in", self.answered_challenge(person))
            .is(200)
            .json();
        self.nobody().with(
            "authorization",
            &format!("Bearer {}", session["token"].as_str().unwrap()),
        )
    }
}

impl Visitor {
    /// Sets a header, replacing any earlier value.
    pub fn with(mut self, name: &'static str, value: &str) -> Self {
        self.headers.retain(|(other, _)| *other != name);
        self.headers.push((name, value.to_owned()));
        self
    }

    pub fn get(&self, path: &str) -> Response {
        self.send("GET", path, "")
    }

    pub fn post(&self, path: &str, body: impl ToString) -> Response {
        self.send("POST", path, &body.to_string())
    }

    /// Sends a request, and returns the response whatever its status is. The only redirect that it
    /// follows is the one to the page that shows what came of a form.
    pub fn send(&self, method: &str, path: &str, body: &str) -> Response {
        let answer = self.send_once(method, path, body);
        if answer.status == 303 && answer.header("location").contains("?form=") {
            return self.send_once("GET", answer.header("location"), "");
        }
        answer
    }

    fn send_once(&self, method: &str, path: &str, body: &str) -> Response {
        let agent = Agent::from(
            Agent::config_builder()
                .proxy(None)
                .max_redirects(0)
                .http_status_as_error(false)
                .build(),
        );

        let mut request = Request::builder()
            .method(method)
            .uri(format!("{}{path}", self.url));
        for (name, value) in &self.headers {
            request = request.header(*name, value);
        }

        let (head, mut body) = agent.run(request.body(body).unwrap()).unwrap().into_parts();
        Response {
            status: head.status.as_u16(),
            headers: head.headers,
            body: String::from_utf8_lossy(&body.read_to_vec().unwrap()).into(),
        }
    }
}

impl Response {
    /// Asserts that the response has this status.
    #[track_caller]
    pub fn is(self, status: u16) -> Self {
        assert_eq!(self.status, status, "{}", self.body);
        self
    }

    /// Asserts that the body contains `text`.
    #[track_caller]
    pub fn shows(self, text: &str) -> Self {
        assert!(
            self.body.contains(text),
            "{text:?} is not in:\n{}",
            self.body
        );
        self
    }

    /// Asserts that the body does not contain `text`.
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

    /// Returns the value of the page's first hidden field with this name.
    #[track_caller]
    pub fn field(&self, name: &str) -> String {
        self.between(&format!("name=\"{name}\" value=\""), "\"")
    }

    /// Returns the label in the page's classification banner.
    #[track_caller]
    pub fn banner(&self) -> String {
        self.between("Highest label on this page\">", "<")
    }

    #[track_caller]
    fn between(&self, start: &str, end: &str) -> String {
        let (_, rest) = self.body.split_once(start).unwrap();
        let (inside, _) = rest.split_once(end).unwrap();
        inside.to_owned()
    }
}
