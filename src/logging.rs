//! Writes the events of `tracing` to standard error, as text for people or as one line of JSON
//! each.
//!
//! An event may have the fields `details` and `hint`. Inside a span with the field `request`, it is
//! about that request.

use std::fmt::Debug;

use console::Style;
use icelock_base::text::printable;
use icelock_ledger::RequestId;
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, EnteredSpan, Id};
use tracing::{Event, Level, Metadata, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;

use crate::cli::{LogFormat, LogLevel};
use crate::terminal;

/// The layer that formats each event and writes it.
struct StderrLayer {
    format: LogFormat,
    max_level: Level,
}

/// The fields of an event or a span that icelock shows.
#[derive(Default)]
struct Fields {
    message: String,
    details: String,
    hint: Option<String>,
    request: Option<String>,
}

/// Sends all later events of `level` or above to standard error.
pub fn start(format: LogFormat, level: LogLevel) {
    let max_level = match level {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warning => Level::WARN,
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
    };
    let subscriber = tracing_subscriber::registry().with(StderrLayer { format, max_level });
    // This fails only if there is a subscriber already, in which case that one is used.
    let _ = tracing::subscriber::set_global_default(subscriber);
}

/// Marks the messages of this thread as being about a request, until the result is dropped.
pub fn enter_request(id: RequestId) -> EnteredSpan {
    tracing::info_span!("request", request = %id).entered()
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for StderrLayer {
    /// Libraries log SQL with its values, and other things that can quote data, so only our own
    /// crates are logged.
    fn enabled(&self, metadata: &Metadata<'_>, _: Context<'_, S>) -> bool {
        metadata.target().starts_with("icelock")
            && (metadata.is_span() || *metadata.level() <= self.max_level)
    }

    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let mut fields = Fields::default();
        attributes.record(&mut fields);
        if let Some(span) = context.span(id) {
            span.extensions_mut().insert(fields);
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let mut fields = Fields::default();
        event.record(&mut fields);
        if let Some(mut spans) = context.event_scope(event) {
            fields.request =
                spans.find_map(|span| span.extensions().get::<Fields>()?.request.clone());
        }

        let level = *event.metadata().level();
        let text = match self.format {
            LogFormat::Text => fields.to_text(level),
            LogFormat::Json => fields.to_json(level),
        };
        terminal::print_to_stderr(&text);
    }
}

impl Fields {
    fn to_text(&self, level: Level) -> String {
        let heading =
            |word: &str, style: Style| style.bold().for_stderr().apply_to(format!("{word}:"));
        let message = printable(&self.message);

        let mut text = match (level, &self.request) {
            (Level::ERROR, _) => format!("{} {message}\n", heading("error", Style::new().red())),
            (Level::WARN, _) => {
                format!("{} {message}\n", heading("warning", Style::new().yellow()))
            }
            (Level::INFO, _) => format!("{message}\n"),
            (_, Some(request)) => {
                format!("{} {request}: {message}\n", heading("debug", Style::new()))
            }
            (_, None) => format!("{} {message}\n", heading("debug", Style::new())),
        };
        text += &self.details;
        if let Some(hint) = &self.hint {
            text += &format!(
                "{} {}\n",
                heading("hint", Style::new().cyan()),
                printable(hint)
            );
        }
        text
    }

    fn to_json(&self, level: Level) -> String {
        let level = match level {
            Level::ERROR => "error",
            Level::WARN => "warning",
            Level::INFO => "info",
            _ => "debug",
        };

        let mut line = serde_json::json!({
            "time": chrono::Utc::now(),
            "level": level,
            "message": printable(&self.message),
        });
        if let Some(request) = &self.request {
            line["request"] = request.as_str().into();
        }
        if !self.details.trim_end().is_empty() {
            line["details"] = self.details.trim_end().into();
        }
        if let Some(hint) = &self.hint {
            line["hint"] = printable(hint).into();
        }
        format!("{line}\n")
    }
}

impl Visit for Fields {
    fn record_str(&mut self, field: &Field, value: &str) {
        let value = value.to_owned();
        match field.name() {
            "message" => self.message = value,
            "details" => self.details = value,
            "hint" => self.hint = Some(value),
            "request" => self.request = Some(value),
            _ => {}
        }
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}
