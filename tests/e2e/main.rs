//! The real binary, used as its users use it. One test program, because linking it is the slow part.
#![allow(clippy::unwrap_used)]

mod access;
mod arrival;
mod audit;
mod bags;
mod changing;
mod configuration;
mod contract;
mod correcting;
mod deciding;
mod describing;
mod differencing;
mod export;
mod inspector;
mod keys;
mod metrics;
mod newcomer;
mod operating;
mod packing;
mod papers;
mod reading;
mod recovery;
mod refusals;
mod remote;
mod review;
mod routes;
mod saving;
mod scanning;
mod serve;
mod signers;
mod support;
mod tracing;
mod upkeep;
