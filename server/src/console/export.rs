//! The analysts' pages.

use askama::Template;
use axum::response::Response;
use icelock_api::NoInput;
use icelock_api::operations::{metrics, requests};
use icelock_base::Result;
use icelock_exporter::MetricView;
use icelock_review::agents::ExportBody;
use icelock_trust::Role;

use super::frame::{Frame, html};
use super::words;
use crate::call::Call;
use crate::route::redirect;

#[derive(Template)]
#[template(path = "metrics.html")]
struct MetricsPage<'a> {
    frame: Frame,
    /// By metric file.
    files: Vec<&'a [MetricView]>,
    /// None for someone who may only look.
    destinations: Vec<&'a String>,
}

pub fn form(call: &Call<'_>) -> Result<Response> {
    let (metrics, is_analyst) = (call.run(&metrics::LIST, (), NoInput {})?, call.caller()?.person.is(Role::Analyst));
    let labels = metrics
        .iter()
        .flat_map(|view| view.dimensions.iter().flat_map(|dimension| &dimension.label).chain([&view.label]));
    html(&MetricsPage {
        frame: Frame::new(call, "Metrics", labels),
        files: metrics.chunk_by(|a, b| a.file == b.file).collect(),
        destinations: call.gate.site().destinations.keys().filter(|_| is_analyst).collect(),
    })
}

pub fn ask(call: &Call<'_>) -> Result<Response> {
    let all =
        |field: &str| Vec::from_iter(call.form().into_iter().filter(|(name, _)| name == field).map(|(_, value)| value));
    let given = |field: &str| Some(call.field(field).trim().to_owned()).filter(|value| !value.is_empty());
    let body = ExportBody {
        metrics: all("metric"),
        dimensions: all("by"),
        filters: call.field("filters").lines().filter(|line| !line.trim().is_empty()).map(str::to_owned).collect(),
        totals: given("totals").is_some(),
        as_of: given("as_of"),
        format: given("format").map(|format| format.parse()).transpose()?,
        destination: call.field("destination"),
        purpose: call.field("purpose"),
    };
    let request = call.run(&requests::EXPORT, (), body)?;
    Ok(redirect(&format!("/requests/{}", request.id)))
}

pub fn withdraw(call: &Call<'_>) -> Result<Response> {
    let id = call.parameter()?;
    call.run(&requests::WITHDRAW, id, NoInput {})?;
    Ok(redirect(&format!("/requests/{id}")))
}
