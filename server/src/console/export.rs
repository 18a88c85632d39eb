//! The analysts' pages.

use askama::Template;
use axum::response::Response;
use icelock_api::NoInput;
use icelock_api::operations::{metrics, requests};
use icelock_base::Result;
use icelock_exporter::MetricView;
use icelock_review::agents::ExportBody;
use icelock_review::reports::{ReportView, RunBody};
use icelock_trust::Role;

use super::forms::{Next, submit};
use super::frame::{Frame, render};
use super::words;
use crate::call::HttpCall;

#[derive(Template)]
#[template(path = "metrics.html")]
struct MetricsPage<'a> {
    frame: Frame<'a>,
    /// The metrics, grouped by their metric file.
    files: Vec<&'a [MetricView]>,
    reports: Vec<ReportView>,
    /// The destinations to choose from. It is empty for someone who may only look.
    destinations: Vec<&'a String>,
}

/// Shows the saved reports and the metrics, with forms in which an analyst can ask for an export.
pub fn form(call: &HttpCall<'_>) -> Result<Response> {
    let metrics = call.run(&metrics::LIST, (), NoInput {})?;
    let is_analyst = call.caller()?.person.is(Role::Analyst);

    let reports = call.run(&metrics::REPORTS, (), NoInput {})?;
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
        reports,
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
    submit(call, "/metrics", |form| {
        let body = ExportBody {
            metrics: call.form_values("metric"),
            dimensions: call.form_values("by"),
            filters: form.filters()?,
            totals: call.optional_form_field("totals").is_some(),
            as_of: call.optional_form_field("as_of"),
            format: call
                .optional_form_field("format")
                .map(|name| name.parse())
                .transpose()?,
            destination: form.value("destination").to_owned(),
            purpose: form.value("purpose").to_owned(),
        };
        Ok(Next::request(call.run(&requests::EXPORT, (), body)?.id))
    })
}

/// Runs a saved report, and shows the new request.
pub fn run_report(call: &HttpCall<'_>) -> Result<Response> {
    submit(call, "/metrics", |_| {
        let body = RunBody {
            period: call.optional_form_field("period"),
        };
        Ok(Next::request(
            call.run(&metrics::RUN_REPORT, call.parameter.to_owned(), body)?
                .id,
        ))
    })
}
