//! The parts that every page has: its banner and its navigation. The error page is here too.

use askama::Template;
use axum::http::StatusCode;
use axum::response::Response;
use icelock_base::{Context, Error, Result, random_hex, text};
use icelock_review::submissions::may_submit;
use icelock_review::tables::table_names;
use icelock_review::{Caller, Unapplied};
use icelock_site::Site;
use icelock_site::TableName;
use icelock_trust::Role;

use super::forms::Form;
use super::words;
use crate::call::{HttpCall, SignedIn};
use crate::dispatch::status_of;
use crate::route::response;

/// The values that `base.html` puts around a page's content.
pub struct Frame<'a> {
    call: &'a HttpCall<'a>,
    pub title: String,
    /// The site's name. It is empty unless someone is signed in.
    pub site: String,
    /// The server's address, for the commands that a page suggests.
    pub url: String,
    /// The highest label of anything on the page.
    pub banner: String,
    /// The banner's colour, from 0 for the lowest level to 3 for the highest. Its text says the
    /// same as its colour.
    pub tone: u8,
    /// A warning that is shown while an edit of the configuration is not in force.
    pub notice: Option<&'static str>,
    pub person: Option<String>,
    /// The session's CSRF token, which every form that changes something must send back.
    pub csrf: String,
    pub is_auditor: bool,
    pub sections: Vec<Section>,
    /// A number that is new for each page, by which a form that is sent twice is recognised.
    pub once: String,
    /// The form that led to this page, if it is to be shown again.
    pub sent: Form,
    blank: Form,
}

/// A link in the navigation bar.
pub struct Section {
    pub path: &'static str,
    pub name: &'static str,
    /// Whether this page belongs to the section.
    pub is_current: bool,
}

#[derive(Template)]
#[template(path = "error.html")]
struct ErrorPage<'a> {
    frame: Frame<'a>,
    error: &'a Error,
}

impl<'a> Frame<'a> {
    /// Makes the frame of a page. `labels` are the labels of all that the page shows.
    pub fn new(
        call: &'a HttpCall<'a>,
        title: impl Into<String>,
        labels: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Self {
        let site = call.gate.site();
        let banner = site.labels.highest(labels);
        let mut frame = Self {
            title: title.into(),
            site: String::new(),
            url: call.app.url.clone(),
            banner: banner.to_string(),
            tone: (site.labels.relative_rank(&banner) * 3.0).round() as u8,
            notice: None,
            person: None,
            csrf: String::new(),
            is_auditor: false,
            sections: Vec::new(),
            call,
            once: random_hex::<16>().unwrap_or_default(),
            sent: Form::recall(call),
            blank: Form::default(),
        };

        if let Some(SignedIn { caller, session }) = &call.signed_in {
            frame.site = site.name.clone();
            frame.notice = call.gate.unapplied().map(unapplied_edit_notice);
            frame.person = Some(caller.person.name.clone());
            frame.csrf = session.csrf.clone();
            frame.is_auditor = caller.person.is(Role::Auditor);
            frame.sections = sections(site, caller, call.uri.path());
        }
        frame
    }

    /// Makes the frame of a page that shows no labelled data.
    pub fn unlabelled(call: &'a HttpCall<'a>, title: impl Into<String>) -> Self {
        Self::new(call, title, None::<&str>)
    }

    /// Returns what was typed into the form of this name, which is nothing if another was sent.
    pub fn form(&self, name: impl ToString) -> &Form {
        if self.sent.has("which", name) {
            &self.sent
        } else {
            &self.blank
        }
    }

    /// Returns whether a link to a request would lead anywhere for this viewer.
    pub fn can_open(&self, id: impl ToString) -> bool {
        let Ok(id) = id.to_string().parse() else {
            return false;
        };
        self.call
            .viewer()
            .is_ok_and(|viewer| self.call.gate.may_open(viewer, id))
    }

    /// Returns the same for a table.
    pub fn can_open_table(&self, table: &TableName) -> bool {
        self.call
            .viewer()
            .is_ok_and(|viewer| table_names(self.call.gate, viewer).contains(table))
    }
}

/// Renders a page as a response. The templates escape markup, and this function spells out the
/// characters that could reorder a line.
pub fn render(page: &impl Template) -> Result<Response> {
    let html = page.render().or_fault("cannot render the page")?;
    Ok(response(
        StatusCode::OK,
        "text/html; charset=utf-8",
        text::printable_lines(&html),
    ))
}

/// Gives a page the status of the error that it shows beside a form, if there is one.
pub fn with_status_of(mut page: Response, error: Option<&Error>) -> Response {
    if let Some(error) = error
        && page.status() == StatusCode::OK
    {
        *page.status_mut() = status_of(error.kind);
    }
    page
}

pub fn error_page(call: &HttpCall<'_>, status: StatusCode, error: &Error) -> Response {
    let title = match status.as_u16() {
        400 => "That cannot be read",
        401 | 429 => "Not signed in",
        403 => "Refused",
        404 => "Not found",
        _ => "That did not work",
    };
    let mut page = render(&ErrorPage {
        frame: Frame::unlabelled(call, title),
        error,
    })
    .unwrap_or_default();
    *page.status_mut() = status;
    page
}

/// Returns the links that the navigation bar offers to someone with the caller's roles.
fn sections(site: &Site, caller: &Caller<'_>, current_path: &str) -> Vec<Section> {
    let is_reviewer = caller.person.is(Role::Reviewer);
    let is_auditor = caller.person.is(Role::Auditor);

    let mut links = Vec::new();
    if is_reviewer {
        links.push(("/", "Queue"));
    }
    links.push(("/requests", "Requests"));
    if is_reviewer || is_auditor || caller.person.is(Role::Analyst) {
        links.push(("/metrics", "Metrics"));
    }
    if may_submit(caller.person)
        && site
            .destinations
            .values()
            .any(|destination| destination.files)
    {
        links.push(("/submissions", "Submit files"));
    }
    if is_reviewer || is_auditor || caller.person.is(Role::Operator) {
        links.push(("/feeds", "Feeds"));
        links.push(("/tables", "Tables"));
    } else if caller.person.is(Role::Reader) {
        links.push(("/tables", "Tables"));
    }
    if is_auditor {
        links.push(("/audit", "Audit"));
        links.push(("/trace", "Trace"));
    }
    if is_reviewer {
        links.push(("/passkey", "Passkey"));
    }

    let current = first_segment(current_path);
    links
        .into_iter()
        .map(|(path, name)| Section {
            path,
            name,
            is_current: first_segment(path) == current,
        })
        .collect()
}

fn first_segment(path: &str) -> Option<&str> {
    path.split('/').nth(1)
}

fn unapplied_edit_notice(reason: Unapplied) -> &'static str {
    match reason {
        Unapplied::Broken => {
            "An edit of the configuration is broken, and is not in force, except for the access \
             that it takes away. The administrator's icelock init says where."
        }
        Unapplied::AwaitingReview => {
            "An edit of the configuration has not been approved, and is not in force, except for \
             the access that it takes away."
        }
    }
}
