//! The operations, by subject. To add one, define it in its module and name it in that module's
//! `ALL`.

pub mod audit;
pub mod feeds;
pub mod files;
pub mod metrics;
pub mod people;
pub mod reading;
pub mod requests;
pub mod tables;

use crate::Endpoint;

/// Returns every operation, in the order in which the OpenAPI document lists them.
pub fn all() -> Vec<&'static dyn Endpoint> {
    [
        people::ALL,
        requests::ALL,
        files::ALL,
        metrics::ALL,
        feeds::ALL,
        tables::ALL,
        reading::ALL,
        audit::ALL,
    ]
    .concat()
}
