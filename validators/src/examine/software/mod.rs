//! What travels with software: container images and their signatures, bills of materials, records
//! of vulnerabilities, and scan rules.

pub mod cosign;
pub mod image;
pub mod osv;
pub mod rule_file;
pub mod sbom;
mod versions;
