//! Defines a unique word for each place that can hold classified text, and says who may read it
//! there.

/// The classification levels, from the lowest to the highest.
pub const LEVELS: [&str; 4] = ["PUBLIC", "INTERNAL", "CONFIDENTIAL", "RESTRICTED"];
pub const ROLES: [&str; 6] = [
    "operator", "reviewer", "analyst", "auditor", "agent", "reader",
];

const INTERNAL: usize = 1;
const CONFIDENTIAL: usize = 2;
const RESTRICTED: usize = 3;

const NO_ONE: &[&str] = &[];
const AUDITORS: &[&str] = &["auditor"];
const REVIEWERS_AND_AUDITORS: &[&str] = &["reviewer", "auditor"];
const OPERATORS_REVIEWERS_AND_AUDITORS: &[&str] = &["operator", "reviewer", "auditor"];
const FETCHERS: &[&str] = &["reviewer", "analyst", "auditor"];
const ALL_BUT_OPERATORS: &[&str] = &["reviewer", "analyst", "auditor", "agent"];

/// One of the people who make the calls. There is one for each role at each clearance.
#[derive(Clone, Copy)]
pub struct Viewer {
    pub role: &'static str,
    /// The viewer's clearance, as an index into [`LEVELS`].
    pub level: usize,
}

/// A word that is planted in exactly one kind of place, with the rule for who may see it.
pub struct Marker {
    pub word: &'static str,
    /// The lowest clearance that may see the marker, as an index into [`LEVELS`].
    pub level: usize,
    /// The roles that may see the marker, given enough clearance.
    pub roles: &'static [&'static str],
    pub kind: Kind,
}

/// The kind of text that a marker stands for, which decides whether the logs or the outbox may
/// contain it.
#[derive(PartialEq)]
pub enum Kind {
    /// Data, which must never appear in a log or leave the site.
    Value,
    /// A name, which may appear in the administrator's logs.
    Name,
    /// Data in a released export, which must appear in the outbox.
    Released,
}

pub const MARKERS: [Marker; 45] = [
    // These markers are in deliveries.
    Marker::new("zq_cell", CONFIDENTIAL, REVIEWERS_AND_AUDITORS, Kind::Value),
    Marker::new("zq_card", RESTRICTED, REVIEWERS_AND_AUDITORS, Kind::Value),
    Marker::new(
        "zq_bad_amount",
        CONFIDENTIAL,
        REVIEWERS_AND_AUDITORS,
        Kind::Value,
    ),
    Marker::new(
        "zq_bad_card",
        RESTRICTED,
        REVIEWERS_AND_AUDITORS,
        Kind::Value,
    ),
    Marker::new(
        "zq_pattern",
        RESTRICTED,
        REVIEWERS_AND_AUDITORS,
        Kind::Value,
    ),
    Marker::new("zq_header", RESTRICTED, REVIEWERS_AND_AUDITORS, Kind::Value),
    Marker::new(
        "zq_correction",
        CONFIDENTIAL,
        OPERATORS_REVIEWERS_AND_AUDITORS,
        Kind::Value,
    ),
    Marker::new("zq_was", CONFIDENTIAL, REVIEWERS_AND_AUDITORS, Kind::Value),
    Marker::new(
        "zq_remark",
        CONFIDENTIAL,
        REVIEWERS_AND_AUDITORS,
        Kind::Value,
    ),
    Marker::new("zq_concealed", RESTRICTED, NO_ONE, Kind::Value),
    Marker::new("zq_purged", RESTRICTED, NO_ONE, Kind::Value),
    Marker::new("zq_title", RESTRICTED, NO_ONE, Kind::Value),
    Marker::new("zq_trailer", RESTRICTED, NO_ONE, Kind::Value),
    Marker::new("zq_markup", RESTRICTED, NO_ONE, Kind::Value),
    // These markers are in the second table of a delivery, some of whose rows were set aside.
    Marker::new(
        "zq_second_table",
        RESTRICTED,
        REVIEWERS_AND_AUDITORS,
        Kind::Value,
    ),
    Marker::new(
        "zq_set_aside",
        CONFIDENTIAL,
        REVIEWERS_AND_AUDITORS,
        Kind::Value,
    ),
    Marker::new(
        "zq_rejected_secret",
        RESTRICTED,
        REVIEWERS_AND_AUDITORS,
        Kind::Value,
    ),
    Marker::new(
        "zq_rejecting_pattern",
        RESTRICTED,
        REVIEWERS_AND_AUDITORS,
        Kind::Value,
    ),
    Marker::new(
        "zq_reopening",
        CONFIDENTIAL,
        REVIEWERS_AND_AUDITORS,
        Kind::Value,
    ),
    // These markers are in the names of files.
    Marker::new("zq_file", CONFIDENTIAL, REVIEWERS_AND_AUDITORS, Kind::Name),
    Marker::new(
        "zq_above_its_feed",
        CONFIDENTIAL,
        OPERATORS_REVIEWERS_AND_AUDITORS,
        Kind::Name,
    ),
    Marker::new(
        "zq_unknown_signer",
        RESTRICTED,
        OPERATORS_REVIEWERS_AND_AUDITORS,
        Kind::Name,
    ),
    Marker::new("zq_stray", RESTRICTED, AUDITORS, Kind::Name),
    // These markers are in exports.
    Marker::new("zq_released", INTERNAL, ALL_BUT_OPERATORS, Kind::Released),
    Marker::new("zq_pending", INTERNAL, REVIEWERS_AND_AUDITORS, Kind::Value),
    Marker::new(
        "zq_withdrawn",
        CONFIDENTIAL,
        REVIEWERS_AND_AUDITORS,
        Kind::Value,
    ),
    Marker::new(
        "zq_withheld",
        CONFIDENTIAL,
        REVIEWERS_AND_AUDITORS,
        Kind::Value,
    ),
    Marker::new("zq_joined", RESTRICTED, REVIEWERS_AND_AUDITORS, Kind::Value),
    Marker::new(
        "zq_row_filter",
        CONFIDENTIAL,
        REVIEWERS_AND_AUDITORS,
        Kind::Value,
    ),
    Marker::new(
        "zq_reason",
        CONFIDENTIAL,
        REVIEWERS_AND_AUDITORS,
        Kind::Value,
    ),
    Marker::new(
        "zq_purpose",
        RESTRICTED,
        REVIEWERS_AND_AUDITORS,
        Kind::Value,
    ),
    Marker::new("zq_where", RESTRICTED, REVIEWERS_AND_AUDITORS, Kind::Value),
    Marker::new("zq_metric", RESTRICTED, ALL_BUT_OPERATORS, Kind::Name),
    // These markers are in changes, and in what people have typed.
    Marker::new(
        "zq_new_pattern",
        RESTRICTED,
        REVIEWERS_AND_AUDITORS,
        Kind::Value,
    ),
    Marker::new(
        "zq_answer",
        CONFIDENTIAL,
        REVIEWERS_AND_AUDITORS,
        Kind::Value,
    ),
    Marker::new(
        "zq_question",
        CONFIDENTIAL,
        REVIEWERS_AND_AUDITORS,
        Kind::Value,
    ),
    Marker::new(
        "zq_for_sender",
        CONFIDENTIAL,
        REVIEWERS_AND_AUDITORS,
        Kind::Value,
    ),
    Marker::new(
        "zq_reported",
        RESTRICTED,
        REVIEWERS_AND_AUDITORS,
        Kind::Value,
    ),
    Marker::new("zq_report_name", RESTRICTED, ALL_BUT_OPERATORS, Kind::Name),
    Marker::new("zq_hold", CONFIDENTIAL, REVIEWERS_AND_AUDITORS, Kind::Value),
    Marker::new("zq_key", RESTRICTED, REVIEWERS_AND_AUDITORS, Kind::Value),
    Marker::new("zq_query", RESTRICTED, AUDITORS, Kind::Value),
    Marker::new(
        "zq_attached",
        RESTRICTED,
        REVIEWERS_AND_AUDITORS,
        Kind::Value,
    ),
    Marker::new("zq_denial", RESTRICTED, AUDITORS, Kind::Value),
    Marker::new("zq_call", RESTRICTED, AUDITORS, Kind::Name),
];

/// The markers in files that come in and go out. `files` plants them.
pub const FILE_MARKERS: [Marker; 12] = [
    Marker::new("zq_fetched", CONFIDENTIAL, FETCHERS, Kind::Value),
    Marker::new("zq_listed", CONFIDENTIAL, FETCHERS, Kind::Name),
    Marker::new("zq_unpublished", RESTRICTED, NO_ONE, Kind::Value),
    Marker::new(
        "zq_component",
        CONFIDENTIAL,
        REVIEWERS_AND_AUDITORS,
        Kind::Value,
    ),
    Marker::new(
        "zq_submitted",
        INTERNAL,
        REVIEWERS_AND_AUDITORS,
        Kind::Value,
    ),
    Marker::new(
        "zq_described",
        INTERNAL,
        REVIEWERS_AND_AUDITORS,
        Kind::Value,
    ),
    Marker::new(
        "zq_supporting",
        INTERNAL,
        REVIEWERS_AND_AUDITORS,
        Kind::Value,
    ),
    Marker::new(
        "zq_beside_a_value",
        RESTRICTED,
        REVIEWERS_AND_AUDITORS,
        Kind::Value,
    ),
    Marker::new(
        "zq_to_change",
        INTERNAL,
        REVIEWERS_AND_AUDITORS,
        Kind::Value,
    ),
    Marker::new("zq_returned", INTERNAL, REVIEWERS_AND_AUDITORS, Kind::Value),
    Marker::new("zq_marked", RESTRICTED, NO_ONE, Kind::Value),
    Marker::new("zq_left", INTERNAL, REVIEWERS_AND_AUDITORS, Kind::Released),
];

/// The markers in published rows and files, each with the lowest clearance at which a reader gets it.
const PUBLISHED: [(&str, usize); 9] = [
    ("zq_fetched", CONFIDENTIAL),
    ("zq_listed", CONFIDENTIAL),
    ("zq_released", CONFIDENTIAL),
    ("zq_pending", CONFIDENTIAL),
    ("zq_withdrawn", CONFIDENTIAL),
    ("zq_was", CONFIDENTIAL),
    ("zq_card", RESTRICTED),
    ("zq_joined", RESTRICTED),
    // The row filter of the reader who is cleared for less leaves out this row.
    ("zq_withheld", RESTRICTED),
];

/// The markers in messages on an export. Each has the requester, who reads it whatever their role,
/// and the export's own label, under which they read it.
const ADDRESSED: [(&str, &str, usize); 1] = [("zq_question", "analyst2", INTERNAL)];

impl Marker {
    const fn new(
        word: &'static str,
        level: usize,
        roles: &'static [&'static str],
        kind: Kind,
    ) -> Self {
        Self {
            word,
            level,
            roles,
            kind,
        }
    }

    /// Returns the markers that `text` contains.
    pub fn all_in(text: &str) -> impl Iterator<Item = &'static Self> {
        MARKERS
            .iter()
            .chain(&FILE_MARKERS)
            .filter(|marker| text.contains(marker.word))
    }

    pub fn is_visible_to(&self, viewer: Viewer) -> bool {
        if viewer.role == "reader" {
            return PUBLISHED
                .iter()
                .any(|(word, level)| *word == self.word && viewer.level >= *level);
        }
        self.level_as_addressee(viewer).is_some()
            || (viewer.level >= self.level && self.roles.contains(&viewer.role))
    }

    /// Returns the level that a page must be marked with, if it shows the marker to this viewer.
    pub fn level_for(&self, viewer: Viewer) -> usize {
        self.level_as_addressee(viewer).unwrap_or(self.level)
    }

    fn level_as_addressee(&self, viewer: Viewer) -> Option<usize> {
        ADDRESSED
            .iter()
            .find(|(word, name, _)| *word == self.word && *name == viewer.name())
            .map(|(_, _, level)| *level)
    }
}

impl Viewer {
    /// Returns every viewer. The lowest clearances come first, so that they look before anyone has
    /// decided anything.
    pub fn all() -> impl Iterator<Item = Self> {
        (0..LEVELS.len()).flat_map(|level| ROLES.map(|role| Self { role, level }))
    }

    /// Returns the viewer's name in the site's configuration, such as `reviewer2`.
    pub fn name(self) -> String {
        format!("{}{}", self.role, self.level)
    }
}
