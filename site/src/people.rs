//! The `[people]` of `icelock.toml`.

use chrono::{DateTime, NaiveDate, NaiveTime, TimeDelta, Utc};
use icelock_trust::{HeldKey, Lent, Person, PublicKey, Result};
use toml::Spanned;

use crate::config_reader::Reader;
use crate::settings_file::{self as file, Text};
use crate::{Site, Source};

impl Reader<'_> {
    pub(crate) fn person(
        &self,
        site: &Site,
        name: &Text,
        person: &file::Person,
        sources: &mut Vec<Source>,
    ) -> Result<Person> {
        let lasting = person.key.clone().map(|file| file::Key { file, from: None, until: None, revoked: false });
        let mut keys = Vec::<HeldKey>::new();
        for written in lasting.iter().chain(&person.keys) {
            let source = self.source(&written.file)?;
            let key =
                self.at(&written.file, PublicKey::parse(source.text()?).map_err(|error| error.at(&source.name)))?;
            if let Some(other) = site.holder_of(&key) {
                let problem = format!("{} and {} have the same key", other.name, name.get_ref());
                return self.refuse(&written.file, problem, "one person counts once: give each their own key");
            } else if keys.iter().any(|held| held.key == key) {
                return self.refuse(
                    &written.file,
                    "this key is listed twice".into(),
                    "keep only the entry that should hold",
                );
            }
            let (from, until) = (self.time(&written.from, 0)?, self.time(&written.until, 1)?);
            keys.push(HeldKey { key, from, until, revoked: written.revoked });
            sources.push(source);
        }
        if let Some(subject) = &person.oidc
            && let Some(other) = site.people.values().find(|other| other.oidc.as_ref() == Some(subject.get_ref()))
        {
            return self.refuse(
                subject,
                format!("{} has the same `oidc`", other.name),
                "one person counts once: give each their own",
            );
        }
        let lent = person.lent.iter().map(|lent| {
            Ok(Lent {
                role: lent.role,
                from: self.time(&lent.from, 0)?,
                until: self.time(&Some(lent.until.clone()), 1)?.unwrap_or_default(),
            })
        });
        if keys.is_empty() && person.oidc.is_none() {
            return self.refuse(
                name,
                format!("{} has no key", name.get_ref()),
                "add `key`, a list of `keys`, or `oidc`",
            );
        }
        Ok(Person {
            name: self.name(name)?,
            keys,
            oidc: person.oidc.clone().map(Spanned::into_inner),
            lent: lent.collect::<Result<_>>()?,
            roles: person.roles.iter().copied().collect(),
            clearance: self.label(site, &person.clearance)?,
        })
    }

    /// With or without quotes. A bare date means its start in UTC, plus `days`.
    fn time(&self, written: &Option<Spanned<toml::Value>>, days: i64) -> Result<Option<DateTime<Utc>>> {
        let Some(written) = written else { return Ok(None) };
        let value = written.get_ref();
        let text =
            value.as_datetime().map(ToString::to_string).or(value.as_str().map(str::to_owned)).unwrap_or_default();
        let day = text.parse::<NaiveDate>().ok().map(|date| date.and_time(NaiveTime::MIN).and_utc());
        match day.and_then(|day| day.checked_add_signed(TimeDelta::days(days))).or(text.parse().ok()) {
            Some(time) => Ok(Some(time)),
            None => {
                self.refuse(written, "this is not a date".into(), "write it like 2026-03-31 or 2026-03-31T17:00:00Z")
            }
        }
    }
}
