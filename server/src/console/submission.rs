//! The page on which files are submitted, and the forms by which they are reviewed.

use askama::Template;
use axum::response::Response;
use icelock_api::operations::files::{self, ReturnBody};
use icelock_base::{Error, Result};
use icelock_ledger::RequestId;
use icelock_review::submissions::{SubmissionBody, VoteBody, may_submit};

use super::actions::on_request;
use super::forms::{Form, Next, submit};
use super::frame::{Frame, render};
use super::words;
use crate::call::HttpCall;

#[derive(Template)]
#[template(path = "submit.html")]
struct SubmitPage<'a> {
    frame: Frame<'a>,
    /// The destinations that take files, each with its label.
    destinations: Vec<(&'a String, String)>,
}

pub fn form(call: &HttpCall<'_>) -> Result<Response> {
    if !may_submit(call.caller()?.person) {
        return Err(Error::refused("only an analyst or a reader submits files")
            .hint("have one of them do it"));
    }
    let taking_files = call
        .gate
        .site()
        .destinations
        .values()
        .filter(|destination| destination.files);
    render(&SubmitPage {
        frame: Frame::new(call, "Submit files", [""; 0]),
        destinations: taking_files
            .map(|destination| (&destination.name, destination.label.to_string()))
            .collect(),
    })
}

pub fn submit_files(call: &HttpCall<'_>) -> Result<Response> {
    submit(call, "/submissions", |form| {
        let body = SubmissionBody {
            destination: call.optional_form_field("destination"),
            purpose: call.optional_form_field("purpose"),
            label: call.optional_form_field("label"),
            ..describe_uploads(call, form)
        };
        Ok(Next::request(call.run(&files::SUBMIT, (), body)?.id))
    })
}

/// Gives a submission a new version.
pub fn revise(call: &HttpCall<'_>) -> Result<Response> {
    on_request(call, |id: RequestId, form| {
        let mut body = describe_uploads(call, form);
        body.revises = Some(id);
        body.purpose = call.optional_form_field("purpose");
        body.remove = call.form_values("remove");
        for (name, description) in form.values("kept").zip(form.values("kept_description")) {
            let is_uploaded = call.uploads.iter().any(|(_, upload)| upload.name == name);
            if is_uploaded || !form.has("remove", name) {
                body.descriptions
                    .entry(name.to_owned())
                    .or_insert_with(|| description.to_owned());
            }
        }
        call.run(&files::SUBMIT, (), body).map(drop)
    })
}

/// Reads what the form says beside each chosen file. The field `file3` has `file3_description` and
/// `file3_supporting` beside it.
fn describe_uploads(call: &HttpCall<'_>, form: &Form) -> SubmissionBody {
    let mut body = SubmissionBody::default();
    for (field, upload) in call.uploads {
        let description = form.value(&format!("{field}_description")).trim();
        if !description.is_empty() {
            body.descriptions
                .insert(upload.name.clone(), description.to_owned());
        }
        if form.has(&format!("{field}_supporting"), "yes") {
            body.supporting.push(upload.name.clone());
        }
    }
    body
}

pub fn vote(call: &HttpCall<'_>) -> Result<Response> {
    on_request(call, |id, form| {
        let body = VoteBody {
            files: vec![form.value("file").to_owned()],
            change: Some(form.value("change").to_owned()).filter(|_| !form.has("vote", "accept")),
            digest: Some(form.value("digest").parse()?),
        };
        call.run(&files::VOTE, id, body).map(drop)
    })
}

pub fn send_back(call: &HttpCall<'_>) -> Result<Response> {
    on_request(call, |id, form| {
        call.run(
            &files::RETURN,
            id,
            ReturnBody {
                reason: form.value("reason").to_owned(),
            },
        )
        .map(drop)
    })
}
