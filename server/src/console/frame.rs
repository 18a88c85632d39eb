//! What is the same on every page.

use askama::Template;
use axum::http::StatusCode;
use axum::response::Response;
use icelock_base::{Context, Error, Result, text};
use icelock_review::Unapplied;
use icelock_trust::Role;

use crate::call::Call;
use crate::route::response;

pub struct Frame {
    pub title: String,
    pub site: String,
    pub url: String,
    pub banner: String,
    /// From 0 to 3. The banner's text says the same as its colour.
    pub tone: u8,
    /// Set while an edit of the configuration is not in force.
    pub notice: Option<&'static str>,
    pub person: Option<String>,
    pub csrf: String,
    pub is_auditor: bool,
    /// Each one's path and name, and whether this page is in it.
    pub sections: Vec<(&'static str, &'static str, bool)>,
}

#[derive(Template)]
#[template(path = "error.html")]
struct ErrorPage<'a> {
    frame: Frame,
    error: &'a Error,
}

impl Frame {
    /// `labels` are those of all that the page shows.
    pub fn new(call: &Call<'_>, title: impl Into<String>, labels: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let (site, person) = (call.gate.site(), call.caller().ok().map(|caller| caller.person));
        let (banner, has) = (site.labels.highest(labels), |role| person.is_some_and(|person| person.is(role)));
        let knows_feeds = has(Role::Reviewer) || has(Role::Operator) || has(Role::Auditor);
        let sections = [
            ("/", "Queue", has(Role::Reviewer)),
            ("/requests", "Requests", person.is_some()),
            ("/metrics", "Metrics", has(Role::Analyst) || has(Role::Reviewer) || has(Role::Auditor)),
            ("/feeds", "Feeds", knows_feeds),
            ("/tables", "Tables", knows_feeds),
            ("/audit", "Audit", has(Role::Auditor)),
            ("/trace", "Trace", has(Role::Auditor)),
        ];
        let is_here = |path: &str| call.uri.path().split('/').nth(1) == path.split('/').nth(1);
        Self {
            title: title.into(),
            site: if person.is_some() { site.name.clone() } else { String::new() },
            url: call.app.url.clone(),
            tone: (site.labels.relative_rank(&banner) * 3.0).round() as u8,
            banner: banner.to_string(),
            notice: person.and(call.gate.unapplied()).map(|why| match why {
                Unapplied::Broken => "An edit of the configuration is broken, and is not in force, except for the access that it takes away. The administrator's icelock init says where.",
                Unapplied::AwaitingReview => "An edit of the configuration has not been approved, and is not in force, except for the access that it takes away.",
            }),
            person: person.map(|person| person.name.clone()),
            csrf: call.signed_in.as_ref().map(|(_, session)| session.csrf.clone()).unwrap_or_default(),
            is_auditor: has(Role::Auditor),
            sections: sections
                .into_iter()
                .filter(|(.., is_shown)| *is_shown)
                .map(|(path, name, _)| (path, name, is_here(path)))
                .collect(),
        }
    }

    pub fn unlabelled(call: &Call<'_>, title: impl Into<String>) -> Self {
        Self::new(call, title, None::<&str>)
    }
}

/// The templates escape markup. Characters that could reorder a line are spelt out here.
pub fn html(page: &impl Template) -> Result<Response> {
    Ok(response(
        StatusCode::OK,
        "text/html; charset=utf-8",
        text::printable_lines(&page.render().or_fault("cannot render the page")?),
    ))
}

pub fn error_page(call: &Call<'_>, status: StatusCode, error: &Error) -> Response {
    let title = match status.as_u16() {
        400 => "That cannot be read",
        401 | 429 => "Not signed in",
        403 => "Refused",
        404 => "Not found",
        _ => "That did not work",
    };
    let mut page = html(&ErrorPage { frame: Frame::unlabelled(call, title), error }).unwrap_or_default();
    *page.status_mut() = status;
    page
}
