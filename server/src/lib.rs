//! The HTTP API and the web console, and the client that `--server` uses. No rule lives here: all go through `review`.

mod api;
mod call;
mod client;
mod console;
mod dispatch;
mod listen;
mod mcp;
mod oidc;
mod openapi;
mod proof;
mod route;
mod sessions;
mod throttle;
mod watchdog;

pub use api::{DecisionBody, Me, ReportBody, RescanBody, TraceBody, VerifyBody, WaiverBody};
pub use client::{Client, path_part};
pub use dispatch::served;
pub use listen::{Server, console_url};
pub use mcp::{Toolbox, serve_stdio};
pub use openapi::openapi;
pub use proof::{LONGEST_LINK, sign_in_link};
pub use watchdog::Watchdog;
