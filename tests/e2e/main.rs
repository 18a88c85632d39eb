//! End-to-end tests, which run the real binary as its users do.
//!
//! All of them are modules of one test program, because linking is the slow part. The shared
//! helpers are in `support`.
#![allow(clippy::unwrap_used)]

mod access;
mod arrival;
mod audit;
mod backups;
mod bags;
mod changing;
mod clock;
mod configuration;
mod contract;
mod correcting;
mod deciding;
mod describing;
mod dialects;
mod differencing;
mod doctor;
mod export;
mod failpoints;
mod faults;
mod folders;
mod grounds;
mod inspector;
mod keys;
mod labels;
mod leaks;
mod metrics;
mod monitoring;
mod newcomer;
mod operating;
mod packing;
mod papers;
mod purging;
mod reading;
mod recovery;
mod refusals;
mod remote;
mod repairing;
mod repeats;
mod review;
mod revoking;
mod rotating;
mod routes;
mod saving;
mod scanning;
mod serve;
mod signers;
mod support;
mod thresholds;
mod tracing;
mod upkeep;
mod warehouse;
mod workers;
mod xml;
