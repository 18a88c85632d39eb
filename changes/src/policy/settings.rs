//! Narrowing an edit of the settings that apply to the whole site.

use icelock_base::text;
use icelock_site::{Exports, Inspection, Limits, Maintenance, Site};

use super::narrowing::Narrowing;
use super::quorum::are_edits_reviewed;

impl Narrowing {
    pub(super) fn narrow_settings(&mut self, site: &mut Site, before: &Site) {
        self.narrow_review(site, before);

        if site.warehouse_group.is_some() && site.warehouse_group != before.warehouse_group {
            let group = text::or_blank(site.warehouse_group.take());
            self.record(format!(
                "the members of the group {group} may read the warehouse"
            ));
        }
        self.revert_if(
            site.console != before.console,
            &mut site.console,
            &before.console,
            |_| "the console is reached, or signed in to, in another way".to_owned(),
        );
        self.revert_if(
            site.monitoring != before.monitoring,
            &mut site.monitoring,
            &before.monitoring,
            |_| "the ledger, the metrics or notices go elsewhere".to_owned(),
        );

        self.narrow_inspection(&mut site.inspection, &before.inspection);
        self.revert_if(
            site.inbox.path != before.inbox.path,
            &mut site.inbox.path,
            &before.inbox.path,
            |path| format!("the inbox is at {}", path.display()),
        );
        self.revert_if(
            site.reading.access > before.reading.access,
            &mut site.reading.access,
            &before.reading.access,
            |_| "an engine's access to a table lasts longer".to_owned(),
        );
        self.narrow_exports(&mut site.exports, &before.exports);
        self.narrow_maintenance(&mut site.maintenance, &before.maintenance);
    }

    fn narrow_review(&mut self, site: &mut Site, before: &Site) {
        let is_switched_off =
            are_edits_reviewed(before, self.is_in_use) && !are_edits_reviewed(site, self.is_in_use);
        let new = &mut site.review;
        let old = &before.review;
        self.revert_if(is_switched_off, &mut new.setting, &old.setting, |_| {
            "edits of the configuration are no longer reviewed".to_owned()
        });

        // Without a stated number of approvals, the quorum follows the number of reviewers.
        let drops_stated_approvals = old.has_stated_approvals && !new.has_stated_approvals;
        if drops_stated_approvals && old.quorum.approvals > 1 {
            self.record(
                "a change of policy needs fewer approvals whenever there are fewer reviewers",
            );
            new.has_stated_approvals = true;
            new.quorum.approvals = old.quorum.approvals;
        } else if new.quorum.approvals < old.quorum.approvals {
            new.has_stated_approvals = old.has_stated_approvals;
        }
        self.narrow_quorum("a change of policy", &mut new.quorum, &old.quorum);
    }

    fn narrow_inspection(&mut self, new: &mut Inspection, old: &Inspection) {
        let drops_sandbox = new.allow_unsandboxed && !old.allow_unsandboxed;
        self.revert_if(drops_sandbox, &mut new.allow_unsandboxed, &false, |_| {
            "deliveries may be parsed without the sandbox".to_owned()
        });

        let changes_clamav = old.clamav.is_some() && new.clamav != old.clamav;
        self.revert_if(changes_clamav, &mut new.clamav, &old.clamav, |_| {
            "ClamAV is another, or gone".to_owned()
        });

        let raises_limit = is_any_limit_higher(&new.limits, &old.limits);
        self.revert_if(raises_limit, &mut new.limits, &old.limits, |_| {
            "a limit on deliveries is higher".to_owned()
        });
    }

    fn narrow_exports(&mut self, new: &mut Exports, old: &Exports) {
        self.revert_if(
            new.max_rows > old.max_rows,
            &mut new.max_rows,
            &old.max_rows,
            |rows| format!("a release may have {}", text::counted(*rows, "row")),
        );
        self.revert_if(new.floor < old.floor, &mut new.floor, &old.floor, |floor| {
            format!("a metric file may have a `min_units` as low as {floor}")
        });

        for file in new
            .below_floor
            .extract_if(.., |file| !old.below_floor.contains(file))
        {
            self.record(format!("{file} may have any `min_units`"));
        }
        for forgotten in new.forget.extract_if(.., |id| !old.forget.contains(id)) {
            self.record(format!(
                "exports are no longer protected against {forgotten}"
            ));
        }
    }

    fn narrow_maintenance(&mut self, new: &mut Maintenance, old: &Maintenance) {
        let deletes_snapshots_sooner = new.keep < old.keep || new.max_snapshots < old.max_snapshots;
        let deletes_originals_sooner = match (new.vault, old.vault) {
            (Some(new_retention), Some(old_retention)) => new_retention < old_retention,
            (Some(_), None) => true,
            (None, _) => false,
        };
        self.revert_if(
            deletes_snapshots_sooner || deletes_originals_sooner || new.dropped < old.dropped,
            new,
            old,
            |_| "maintenance deletes snapshots, originals or dropped tables sooner".to_owned(),
        );
    }
}

fn is_any_limit_higher(new: &Limits, old: &Limits) -> bool {
    new.file_size > old.file_size
        || new.files > old.files
        || new.expansion_ratio > old.expansion_ratio
        || new.nesting > old.nesting
        || new.record_size > old.record_size
        || new.cell_size > old.cell_size
        || new.columns > old.columns
        || new.partitions > old.partitions
}
