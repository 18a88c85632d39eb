//! The analysts' pages.

use askama::Template;
use axum::response::Response;
use icelock_api::NoInput;
use icelock_api::operations::{metrics, requests};
use icelock_base::Result;
use icelock_exporter::MetricView;
use icelock_review::agents::ExportBody;
use icelock_trust::Role;

use super::frame::{Frame, render};
use super::{non_blank_lines, words};
use crate::call::HttpCall;
use crate::route::redirect;

#[derive(Template)]
#[template(path = "metrics.html")]
struct MetricsPage<'a> {
    frame: Frame,
    /// The metrics, grouped by their metric file.
    files: Vec<&'a [MetricView]>,
    /// The destinations to choose from. It is empty for someone who may only look.
    destinations: Vec<&'a String>,
}

/// Shows the metrics, with a form in which an analyst can ask for an export.
pub fn form(call: &HttpCall<'_>) -> Result<Response> {
    let metrics = call.run(&metrics::LIST, (), NoInput {})?;
    let is_analyst = call.caller()?.person.is(Role::Analyst);

    let mut labels = Vec::new();
    for metric in &metrics {
        labels.extend(
            metric
                .dimensions
                .iter()
                .filter_map(|dimension| dimension.label.as_ref()),
        );
        labels.push(&metric.label);
    }

    render(&MetricsPage {
        frame: Frame::new(call, "Metrics", labels),
        files: metrics.chunk_by(|a, b| a.file == b.file).collect(),
        destinations: if is_analyst {
            call.gate.site().destinations.keys().collect()
        } else {
            Vec::new()
        },
    })
}

/// Asks for the export that the posted form describes, and shows the new request.
pub fn request_export(call: &HttpCall<'_>) -> Result<Response> {
    let format = match optional_field(call, "format") {
        Some(name) => Some(name.parse()?),
        None => None,
    };
    let body = ExportBody {
        metrics: call.form_values("metric"),
        dimensions: call.form_values("by"),
        filters: non_blank_lines(&call.form_field("filters")),
        totals: optional_field(call, "totals").is_some(),
        as_of: optional_field(call, "as_of"),
        format,
        destination: call.form_field("destination"),
        purpose: call.form_field("purpose"),
    };

    let request = call.run(&requests::EXPORT, (), body)?;
    Ok(redirect(&format!("/requests/{}", request.id)))
}

/// Withdraws an export or a change, and shows it again.
pub fn withdraw(call: &HttpCall<'_>) -> Result<Response> {
    let id = call.parse_parameter()?;
    call.run(&requests::WITHDRAW, id, NoInput {})?;
    Ok(redirect(&format!("/requests/{id}")))
}

/// Returns the trimmed value of a field of the posted form, or `None` if it is missing or blank.
fn optional_field(call: &HttpCall<'_>, name: &str) -> Option<String> {
    let value = call.form_field(name).trim().to_owned();
    if value.is_empty() { None } else { Some(value) }
}
