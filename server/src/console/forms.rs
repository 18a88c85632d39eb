//! What happens to a form once it is sent.
//!
//! Every POST is answered with a redirect, so that Back and a reload only ever fetch a page. The
//! session remembers its last forms. A form that comes a second time, as after a double click, is
//! sent where the first one went. A form that failed is shown again as it was typed, with its
//! error.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use axum::response::Response;
use icelock_base::{Digest, Error, ErrorKind, Result};
use icelock_ledger::RequestId;

use crate::call::HttpCall;
use crate::route::redirect;

const REMEMBERED_FORMS: usize = 40;

/// The field of a page's query that names a sent form, by its ticket.
pub const TICKET: &str = "form";

/// The fields in which people write at length.
const PROSE_FIELDS: [&str; 5] = ["change", "reason", "message", "text", "purpose"];

/// The forms that one session has sent last.
#[derive(Clone, Default)]
pub struct SentForms(Arc<Mutex<VecDeque<Sent>>>);

struct Sent {
    /// The digest of the form's address and content. That includes a number which is new each time
    /// that a page is shown, so only the very same form has the same ticket.
    ticket: String,
    form: Form,
    /// Where the browser was sent, if the form succeeded.
    location: Option<String>,
}

/// What someone typed into a form, and what came of it.
#[derive(Clone, Default)]
pub struct Form {
    fields: Vec<(String, String)>,
    pub error: Option<Error>,
    /// For a form that decides several requests, each of them, with its error if it was refused.
    pub outcomes: Vec<(RequestId, Option<Error>)>,
    is_error_shown: Cell<bool>,
}

/// Where a form leads when it has succeeded.
pub enum Next {
    Page(String),
    /// This page, which is given the form to work from.
    PageWithForm(String),
}

/// Acts on the posted form, unless it has been acted on already. If that fails, the browser goes
/// back to `page`.
pub fn submit(
    call: &HttpCall<'_>,
    page: &str,
    act: impl FnOnce(&mut Form) -> Result<Next>,
) -> Result<Response> {
    let ticket = Digest::of([call.uri.path().as_bytes(), b"\n", call.body].concat()).hex();
    let with_ticket = |page: &str| format!("{page}?{TICKET}={ticket}");

    // The lock makes the second of two clicks wait for the outcome of the first.
    let mut sent = sent_forms(call)?;
    if let Some(location) = sent
        .iter()
        .find(|earlier| earlier.ticket == ticket)
        .and_then(|earlier| earlier.location.as_ref())
    {
        return Ok(redirect(location));
    }

    let mut form = Form::of(call.form_pairs());
    let location = match act(&mut form) {
        Ok(Next::Page(location)) => Some(location),
        Ok(Next::PageWithForm(page)) => Some(with_ticket(&page)),
        // There is no page to go back to.
        Err(error) if error.kind == ErrorKind::Unknown && error.field.is_none() => {
            return Err(error);
        }
        Err(error) => {
            form.error = Some(error);
            None
        }
    };
    let response = redirect(location.as_ref().unwrap_or(&with_ticket(page)));
    sent.retain(|earlier| earlier.ticket != ticket);
    sent.truncate(REMEMBERED_FORMS - 1);
    sent.push_front(Sent {
        ticket,
        form,
        location,
    });
    Ok(response)
}

impl Next {
    pub fn request(id: RequestId) -> Self {
        Self::Page(format!("/requests/{id}"))
    }
}

impl Form {
    pub fn of(fields: Vec<(String, String)>) -> Self {
        Self {
            fields,
            ..Self::default()
        }
    }

    /// Returns the form that the page's address names, or an empty one if it names none that the
    /// session still has.
    pub fn recall(call: &HttpCall<'_>) -> Self {
        if let Some(ticket) = call.query_field(TICKET)
            && let Ok(sent) = sent_forms(call)
            && let Some(found) = sent.iter().find(|earlier| earlier.ticket == ticket)
        {
            return found.form.clone();
        }
        Self::default()
    }

    pub fn fields(&self) -> &[(String, String)] {
        &self.fields
    }

    pub fn is_empty(&self) -> bool {
        self.fields.is_empty()
    }

    /// Returns the first value of a field, or an empty text.
    pub fn value(&self, name: &str) -> &str {
        self.nth(name, &0)
    }

    /// Returns the value of a field or, if the form has not been sent, `default`.
    pub fn value_or<'a>(&'a self, name: &str, default: &'a str) -> &'a str {
        if self.is_empty() {
            default
        } else {
            self.value(name)
        }
    }

    /// Returns one value of a field that the form repeats, or an empty text.
    pub fn nth(&self, name: &str, index: &usize) -> &str {
        self.values(name).nth(*index).unwrap_or_default()
    }

    pub fn values(&self, name: &str) -> impl Iterator<Item = &str> {
        self.fields
            .iter()
            .filter(move |(key, _)| key == name)
            .map(|(_, value)| value.as_str())
    }

    /// Returns whether a box with this value was ticked, or an option with it chosen.
    pub fn has(&self, name: &str, value: impl ToString) -> bool {
        let value = value.to_string();
        self.values(name).any(|own| own == value)
    }

    /// Returns the error if it is about this field.
    pub fn error_at(&self, field: &str) -> Option<&Error> {
        self.error
            .as_ref()
            .filter(|error| error.field == Some(field))?;
        self.unshown_error()
    }

    /// Returns the error, unless the page has shown it already.
    pub fn unshown_error(&self) -> Option<&Error> {
        self.error
            .as_ref()
            .filter(|_| !self.is_error_shown.replace(true))
    }

    /// Returns what was written at length, for a page that no longer has the form.
    pub fn prose(&self) -> Vec<&str> {
        PROSE_FIELDS
            .iter()
            .map(|name| self.value(name))
            .filter(|text| !text.trim().is_empty())
            .collect()
    }

    /// Returns the filters of a form that has rows of a name, a comparison and values.
    pub fn filters(&self) -> Result<Vec<String>> {
        let mut filters = Vec::new();
        for (row, name) in self.values("filter_name").map(str::trim).enumerate() {
            let values = self.nth("filter_values", &row);
            if !name.is_empty() {
                // The space keeps a sign at the start of a value from joining the comparison.
                filters.push(format!(
                    "{name}{} {values}",
                    self.nth("filter_comparison", &row)
                ));
            } else if !values.trim().is_empty() {
                return Err(Error::invalid(format!(
                    "condition {} has a value, and nothing to compare it with",
                    row + 1
                ))
                .hint("complete it, or empty it")
                .in_field("filters"));
            }
        }
        Ok(filters)
    }
}

fn sent_forms<'a>(call: &'a HttpCall<'_>) -> Result<MutexGuard<'a, VecDeque<Sent>>> {
    let signed_in = call
        .signed_in
        .as_ref()
        .ok_or_else(|| Error::refused("no one is signed in"))?;
    Ok(signed_in
        .session
        .forms
        .0
        .lock()
        .unwrap_or_else(PoisonError::into_inner))
}
