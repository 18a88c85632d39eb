//! A delivery that has fully arrived, through its checks and onto a branch.

use icelock_lakehouse::Edit;
use icelock_ledger::{ContractRef, ImportDossier, Inspected, Request, SecondScanner, Waived, new_folder};
use icelock_trust::{Finding, Report, Result, TABLE_SUFFIX};
use icelock_validators::{Inspector, Labelling, RuleSet};

use crate::Landing;
use crate::admission::{Admission, Admitted, Authenticated};
use crate::content::{Content, Passed};
use crate::profile::Profiler;
use crate::publish::StagedFiles;
use crate::seal::{Gathered, Sealed};
use crate::verdict::{Case, Verdict};

impl Landing<'_> {
    pub(crate) fn examine(
        &self,
        request: &Request,
        delivery: &Authenticated<'_>,
        gathered: Gathered,
        unlisted: Vec<Finding>,
        rules: &RuleSet,
    ) -> Result<(Case, Verdict)> {
        let label = delivery.label().and_then(|label| self.site.labels.parse(&label).ok());
        let import = ImportDossier {
            label: label.map(|label| label.to_string()),
            files: gathered.files(),
            attachments: gathered.attachments(),
            is_escaped: delivery.manifest().headers.is_escaped,
            ..ImportDossier::default()
        };
        let mut case = Case { import, ..Case::default() };
        let admission = delivery.admit(&mut self.ledger.read()?, &mut case.report)?;
        let verdict = match admission {
            Admission::Refused => Verdict::Quarantined,
            Admission::Duplicate(of) => Verdict::Duplicate(of),
            Admission::Admitted(admitted) => match gathered.seal(self, unlisted, &mut case.report)? {
                Some(sealed) => match self.check_repeats(request, admitted.feed(), &case.import, &mut case.report)? {
                    Some(of) => Verdict::Duplicate(of),
                    None => {
                        self.stage(request, &admitted, &sealed, delivery.manifest().headers.rows, rules, &mut case)?
                    }
                },
                None => Verdict::Quarantined,
            },
        };
        Ok((case, verdict))
    }

    fn stage(
        &self,
        request: &Request,
        admitted: &Admitted<'_>,
        sealed: &Sealed,
        stated_rows: Option<u64>,
        rules: &RuleSet,
        case: &mut Case,
    ) -> Result<Verdict> {
        let (id, feed) = (request.id, admitted.feed());
        let plan = self.feeds.plan(&feed.name)?;
        let table = self.lakehouse.find_or_create(&plan.table, self.feeds.design(&plan.table)?)?;
        let staged = StagedFiles { table: plan.table.clone(), folder: new_folder(id) };
        self.ledger.write(|transaction| transaction.intend(id, &staged))?;

        let digests = Vec::from_iter(sealed.files().iter().filter_map(|file| file.delivered));
        case.import.waivers = self.ledger.read()?.waived(self.site, request, &digests)?;
        case.import.waivers.retain(Waived::is_in_force);
        let labelling = Labelling {
            scheme: self.site.labels.clone(),
            label: case.import.label.clone().unwrap_or_default(),
            column: feed.label_column.clone(),
        };
        let content = Content {
            contract: &plan.contract,
            mode: feed.mode,
            table: &table,
            referenced: Some(&self.referenced(plan)?),
            delivery: &id.to_string(),
            folder: &staged.folder,

            inspector: Inspector {
                rules: Some(rules),
                labelling: Some(&labelling),
                settings: &self.site.inspection,
                formats: &feed.formats,
                scratch: &self.site.layout.scratch(),
                monitor: self.monitor,
            },
            sql: &|purpose| self.sql(purpose),
        };
        let (mut report, mut profiler) = (Report::default(), Profiler::new(&plan.contract));
        let (files, observe) = (sealed.for_inspection(&case.import), |batch: &_| profiler.add(batch));
        let outcome = match files.iter().any(|file| file.name.ends_with(TABLE_SUFFIX)) {
            true => content.check_table(&files, &mut report, observe)?,
            false => content.check(&files, stated_rows, &mut report, observe)?,
        };
        let contract = &plan.contract;
        case.report.extend(report);
        case.inspected = Some(Inspected {
            scanner: RuleSet::scanner(),
            rules: rules.count,
            rules_digest: rules.digest,
            sandboxed: outcome.sandboxed,
            second_scanner: outcome.clamav.map(|(scanner, rules_digest)| SecondScanner { scanner, rules_digest }),
        });
        case.import.rows = outcome.rows;
        case.import.contract = Some(ContractRef {
            file: contract.source.name.clone(),
            id: contract.id.clone(),
            version: contract.version.clone(),
            object: contract.object.clone(),
            digest: contract.source.digest,
        });
        let Some(checked) = outcome.checked else { return Ok(Verdict::Quarantined) };
        case.rows_described = Some((profiler.finish(), outcome.landmarks));
        let staging = match checked.into_inner() {
            Passed::Rows(written, None) => self.lakehouse.stage(&table, id, &written, &Edit::append(&written))?,
            Passed::Rows(written, Some(correction)) => {
                self.weigh(request, &correction, case)?;
                self.lakehouse.stage(&table, id, &written, &correction.edit)?
            }
            Passed::Table { site, staging } => {
                case.import.transferred_from = Some(site);
                *staging
            }
        };
        Ok(Verdict::Staged(staging.into()))
    }
}
