//! HTTP: the JSON API, the web console, signing in, the gateway for agents, and the catalog and
//! Flight SQL for readers' engines.
//!
//! This crate may listen on the configured addresses, and contact the declared identity provider.
//! It holds no rule on who may see or do what, and never opens the ledger or a table itself: each
//! page and route runs an operation of the `api` crate, except that monitoring asks `ops::health`,
//! and that `engines/`, whose protocols are not ours, asks `review::reading`.
//! It writes the console's address into the site's folder. Start with `dispatch.rs`, through which
//! every other request passes.

mod api;
mod call;
mod console;
mod dispatch;
mod download;
mod engines;
mod lanes;
mod listen;
mod mcp;
mod monitor;
mod oidc;
mod proof;
mod route;
mod sessions;
mod throttle;
mod upload;

pub use api::openapi;
pub use dispatch::served_routes;
pub use listen::{Server, console_url};
pub use mcp::{Toolbox, serve_stdio};
pub use monitor::MonitorServer;
