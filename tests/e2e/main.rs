//! The real binary, used as its users use it. One test program, because linking it is the slow part.
#![allow(clippy::unwrap_used)]

mod arrival;
mod audit;
mod configuration;
mod contract;
mod export;
mod inspector;
mod newcomer;
mod operating;
mod packing;
mod reading;
mod recovery;
mod refusals;
mod review;
mod saving;
mod serve;
mod signers;
mod support;
