//! A unique word for each place that can hold classified text, and who may read it there.

pub const LEVELS: [&str; 4] = ["PUBLIC", "INTERNAL", "CONFIDENTIAL", "RESTRICTED"];
pub const ROLES: [&str; 5] = ["operator", "reviewer", "analyst", "auditor", "agent"];

const INTERNAL: usize = 1;
const CONFIDENTIAL: usize = 2;
const RESTRICTED: usize = 3;

const NO_ONE: &[&str] = &[];
const AUDITORS: &[&str] = &["auditor"];
const JUDGES: &[&str] = &["reviewer", "auditor"];
const JUDGES_AND_SENDERS: &[&str] = &["operator", "reviewer", "auditor"];
const ALL_BUT_SENDERS: &[&str] = &["reviewer", "analyst", "auditor", "agent"];

/// One of the twenty people who look: each role, at each clearance.
#[derive(Clone, Copy)]
pub struct Viewer {
    pub role: &'static str,
    pub level: usize,
}

pub struct Marker {
    pub word: &'static str,
    /// The lowest clearance that covers it.
    pub level: usize,
    pub roles: &'static [&'static str],
    pub kind: Kind,
}

#[derive(PartialEq)]
pub enum Kind {
    /// It is in no log, and it never leaves.
    Value,
    /// The administrator's logs may have it.
    Name,
    Released,
}

pub const MARKERS: [Marker; 32] = [
    // Deliveries.
    Marker::new("zq_cell", CONFIDENTIAL, JUDGES, Kind::Value),
    Marker::new("zq_card", RESTRICTED, JUDGES, Kind::Value),
    Marker::new("zq_bad_amount", CONFIDENTIAL, JUDGES, Kind::Value),
    Marker::new("zq_bad_card", RESTRICTED, JUDGES, Kind::Value),
    Marker::new("zq_pattern", RESTRICTED, JUDGES, Kind::Value),
    Marker::new("zq_header", RESTRICTED, JUDGES, Kind::Value),
    Marker::new("zq_correction", CONFIDENTIAL, JUDGES_AND_SENDERS, Kind::Value),
    Marker::new("zq_was", CONFIDENTIAL, JUDGES, Kind::Value),
    Marker::new("zq_remark", CONFIDENTIAL, JUDGES, Kind::Value),
    Marker::new("zq_concealed", RESTRICTED, NO_ONE, Kind::Value),
    Marker::new("zq_purged", RESTRICTED, NO_ONE, Kind::Value),
    Marker::new("zq_title", RESTRICTED, NO_ONE, Kind::Value),
    Marker::new("zq_trailer", RESTRICTED, NO_ONE, Kind::Value),
    Marker::new("zq_markup", RESTRICTED, NO_ONE, Kind::Value),
    // The names of files.
    Marker::new("zq_file", CONFIDENTIAL, JUDGES, Kind::Name),
    Marker::new("zq_above_its_feed", CONFIDENTIAL, JUDGES_AND_SENDERS, Kind::Name),
    Marker::new("zq_unknown_signer", RESTRICTED, JUDGES, Kind::Name),
    Marker::new("zq_stray", RESTRICTED, AUDITORS, Kind::Name),
    // Exports.
    Marker::new("zq_released", INTERNAL, ALL_BUT_SENDERS, Kind::Released),
    Marker::new("zq_pending", INTERNAL, JUDGES, Kind::Value),
    Marker::new("zq_withdrawn", CONFIDENTIAL, JUDGES, Kind::Value),
    Marker::new("zq_withheld", CONFIDENTIAL, JUDGES, Kind::Value),
    Marker::new("zq_joined", RESTRICTED, JUDGES, Kind::Value),
    Marker::new("zq_row_filter", CONFIDENTIAL, JUDGES, Kind::Value),
    Marker::new("zq_reason", CONFIDENTIAL, JUDGES, Kind::Value),
    Marker::new("zq_purpose", RESTRICTED, JUDGES, Kind::Value),
    Marker::new("zq_where", RESTRICTED, JUDGES, Kind::Value),
    Marker::new("zq_metric", RESTRICTED, ALL_BUT_SENDERS, Kind::Name),
    // Changes, and what people have typed.
    Marker::new("zq_new_pattern", RESTRICTED, JUDGES, Kind::Value),
    Marker::new("zq_hold", CONFIDENTIAL, JUDGES, Kind::Value),
    Marker::new("zq_denial", RESTRICTED, AUDITORS, Kind::Value),
    Marker::new("zq_call", RESTRICTED, AUDITORS, Kind::Name),
];

impl Marker {
    const fn new(word: &'static str, level: usize, roles: &'static [&'static str], kind: Kind) -> Self {
        Self { word, level, roles, kind }
    }

    pub fn all_in(text: &str) -> impl Iterator<Item = &'static Self> {
        MARKERS.iter().filter(|marker| text.contains(marker.word))
    }

    pub fn is_for(&self, viewer: Viewer) -> bool {
        viewer.level >= self.level && self.roles.contains(&viewer.role)
    }
}

impl Viewer {
    /// The lowest clearances come first, so that they look before anyone has decided anything.
    pub fn all() -> impl Iterator<Item = Self> {
        (0..LEVELS.len()).flat_map(|level| ROLES.map(|role| Self { role, level }))
    }

    pub fn name(self) -> String {
        format!("{}{}", self.role, self.level)
    }
}
