//! Everything that a person can ask of a site, each defined once.
//!
//! An [`Operation`] has a path, an input, an output, a rule on who may call it, and a function that
//! does the work. The server's route, the OpenAPI document and the remote [`Client`] all follow
//! from that definition, and the command line runs it through a [`Backend`]. This crate may call
//! `review` and `audit`, and connect to the server that `--server` names. It never touches a site's
//! storage itself. Start with [`operations`].

mod backend;
mod call;
mod client;
pub mod openapi;
mod operation;
pub mod operations;
mod output;
pub mod sign_in;

pub use backend::{Backend, Ruling};
pub use call::{Call, missing_key_error};
pub use client::Client;
pub use operation::{Endpoint, Input, Method, NoInput, Operation, Parameter, Who};
pub use output::{Download, Json, Output, Reply, Tar};

/// Every path of the API begins with this.
pub const PREFIX: &str = "/api/v1";
