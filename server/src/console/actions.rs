//! The forms on a request's page, and on a batch's.

use axum::response::Response;
use icelock_api::NoInput;
use icelock_api::operations::requests::{self, DecisionBody, ReopeningBody, WaiverBody};
use icelock_base::{Error, Result};
use icelock_ledger::{Action, RequestId, State, Verdict};
use icelock_review::changes::ChangeBody;
use icelock_review::comments::CommentBody;
use icelock_review::view::DecisionView;

use super::forms::{Form, Next, submit};
use super::passkey;
use crate::call::HttpCall;

pub fn decide(call: &HttpCall<'_>) -> Result<Response> {
    on_request(call, |id, form| {
        let mut body = decision_body(form, form.value("digest"))?;
        body.signed = passkey::signature_in(call, id, form)?;
        decide_once(call, id, body)
    })
}

/// Decides each delivery that is ticked on the batch page. Each is a decision of its own, on the
/// digest that the page listed, so one that is refused holds up no other.
pub fn decide_batch(call: &HttpCall<'_>) -> Result<Response> {
    let page = call.uri.path();
    submit(call, page, |form| {
        if form.value("reason").trim().is_empty() {
            return Err(Error::invalid("a decision needs a reason").in_field("reason"));
        }
        for item in call.form_values("item") {
            let (id, digest) = item.split_once(' ').unwrap_or_default();
            let id = id.parse()?;
            let decided = decide_once(call, id, decision_body(form, digest)?);
            form.outcomes.push((id, decided.err()));
        }
        if form.outcomes.is_empty() {
            return Err(
                Error::invalid("no delivery is ticked").hint("tick those that you decide on")
            );
        }
        Ok(Next::PageWithForm("/decisions".to_owned()))
    })
}

/// The query runs on the page that this leads to.
pub fn query(call: &HttpCall<'_>) -> Result<Response> {
    let id: RequestId = call.parse_parameter()?;
    submit(call, &format!("/requests/{id}"), |_| {
        Ok(Next::PageWithForm(format!("/requests/{id}/query")))
    })
}

pub fn comment(call: &HttpCall<'_>) -> Result<Response> {
    on_request(call, |id, form| {
        let body = CommentBody {
            text: form.value("text").to_owned(),
            to: call.optional_form_field("to"),
        };
        call.run(&requests::COMMENT, id, body).map(drop)
    })
}

pub fn waive(call: &HttpCall<'_>) -> Result<Response> {
    on_request(call, |id, form| {
        let body = WaiverBody {
            rule: form.value("rule").to_owned(),
            file: form.value("file").parse()?,
            reason: form.value("reason").to_owned(),
            signed: passkey::signature_in(call, id, form)?,
        };
        call.run(&requests::WAIVE, id, body).map(drop)
    })
}

pub fn reopen(call: &HttpCall<'_>) -> Result<Response> {
    on_request(call, |id, form| {
        let body = ReopeningBody {
            reason: form.value("reason").to_owned(),
        };
        call.run(&requests::REOPEN, id, body).map(drop)
    })
}

/// Asks for a delivery's retraction, and shows the new request.
pub fn retract(call: &HttpCall<'_>) -> Result<Response> {
    let id: RequestId = call.parse_parameter()?;
    submit(call, &format!("/requests/{id}"), |form| {
        let body = ChangeBody {
            delivery: Some(id),
            ..ChangeBody::new(Action::Retract, form.value("reason").to_owned())
        };
        Ok(Next::request(call.run(&requests::PROPOSE, (), body)?.id))
    })
}

pub fn withdraw(call: &HttpCall<'_>) -> Result<Response> {
    on_request(call, |id, _| {
        if call.run(&requests::SUMMARY, id, NoInput {})?.state == State::Withdrawn {
            return Ok(());
        }
        call.run(&requests::WITHDRAW, id, NoInput {}).map(drop)
    })
}

/// Reads a decision on `digest` from a form. Without a signature, the site countersigns it.
pub fn decision_body(form: &Form, digest: &str) -> Result<DecisionBody> {
    let mut queries = Vec::new();
    for entry in form.values("query") {
        queries.push(
            entry
                .parse()
                .map_err(|_| Error::invalid("an attached query is not the number of an entry"))?,
        );
    }
    let verdict: Verdict = form.value("verdict").parse()?;
    Ok(DecisionBody {
        verdict,
        digest: digest.parse()?,
        was_shown: true,
        reason: form.value("reason").to_owned(),
        queries,
        message: Some(form.value("message").trim().to_owned())
            .filter(|message| !message.is_empty()),
        signed: None,
    })
}

/// Acts on a form about the request in the path, and shows that request again.
pub(super) fn on_request(
    call: &HttpCall<'_>,
    act: impl FnOnce(RequestId, &Form) -> Result<()>,
) -> Result<Response> {
    let id: RequestId = call.parse_parameter()?;
    submit(call, &format!("/requests/{id}"), |form| {
        act(id, form)?;
        Ok(Next::request(id))
    })
}

/// Records a decision, unless the caller has made the same one already, as from another tab.
fn decide_once(call: &HttpCall<'_>, id: RequestId, body: DecisionBody) -> Result<()> {
    let name = &call.caller()?.person.name;
    if call.gate.may_open(call.viewer()?, id) {
        let view = call.run(&requests::SUMMARY, id, NoInput {})?;
        let is_the_same = |decision: &DecisionView| {
            decision.by.as_ref() == Some(name)
                && decision.verdict == body.verdict
                && !decision.has_lapsed
        };
        // A request that is held up moves on when one of its approvers approves again.
        if view.digest == Some(body.digest)
            && view.blocked_on.is_none()
            && view.decisions.iter().any(is_the_same)
        {
            return Ok(());
        }
    }
    call.run(&requests::DECIDE, id, body).map(drop)
}
