//! What the API takes and gives besides `review`'s own views.

use icelock_exporter::Filter;
use icelock_ledger::Verdict;
use icelock_review::{Presigned, Unapplied};
use icelock_trust::{Digest, Result, Role};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Challenge {
    /// The name of the site's ledger, which is part of all that is signed.
    pub site: String,
    pub challenge: String,
    /// The exact text to sign, in the namespace `icelock-sign-in`.
    pub statement: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct SignInBody {
    pub challenge: String,
    /// As `ssh-keygen -Y sign` writes it.
    pub signature: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Token {
    /// For the header `Authorization: Bearer`.
    pub token: String,
    pub person: String,
    /// In seconds.
    pub expires_in: u64,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Me {
    pub person: String,
    /// With those that are lent to them today.
    pub roles: Vec<Role>,
    pub clearance: String,
    /// Set while an edit of the configuration is not in force.
    pub unapplied_edit: Option<Unapplied>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DecisionBody {
    pub verdict: Verdict,
    /// The request's digest, as it was shown.
    pub digest: Digest,
    /// False if a program fetched the digest for someone who gave none. A request that has changed since they may
    /// have seen it is then not approved.
    #[serde(default = "yes")]
    pub was_shown: bool,
    pub reason: String,
    /// In the namespace `icelock-decision`. Only a browser's session may leave it out.
    pub signed: Option<Presigned>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WaiverBody {
    pub rule: String,
    pub file: Digest,
    pub reason: String,
    /// In the namespace `icelock-waiver`.
    pub signed: Presigned,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TraceBody {
    /// Each like `COLUMN=VALUE`. They stand in the body, so that no proxy logs them.
    pub filters: Vec<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct VerifyBody {
    /// The text of one that was kept elsewhere.
    pub checkpoint: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReportBody {
    pub since: Option<String>,
    pub until: Option<String>,
    pub destination: String,
    pub purpose: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RescanBody {
    pub feed: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Before {
    /// A position on the ledger.
    pub before: Option<u64>,
}

impl TraceBody {
    pub fn parsed(&self) -> Result<Vec<Filter>> {
        self.filters.iter().map(|filter| filter.parse()).collect()
    }
}

fn yes() -> bool {
    true
}
