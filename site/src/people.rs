//! Reads the `[people]` of `icelock.toml`.

use chrono::{DateTime, NaiveDate, NaiveTime, TimeDelta, Utc};
use icelock_base::Result;
use icelock_trust::{HeldKey, Lent, Person, VerifyingKey};
use toml::Spanned;

use crate::config_reader::Reader;
use crate::settings_file::{self as file, Text};
use crate::{Site, Source};

/// The end of a period that a time stands for, which decides what a date without a time of day
/// means.
#[derive(Clone, Copy)]
enum Bound {
    /// A bare date means the start of that day in UTC.
    From,
    /// A bare date includes that day, so it means the start of the next one in UTC.
    Until,
}

impl Reader<'_> {
    /// Reads one person, and adds the files of their keys to `sources`. `site` has the people who
    /// were read before.
    pub(crate) fn person(
        &self,
        site: &Site,
        name: &Text,
        person: &file::Person,
        sources: &mut Vec<Source>,
    ) -> Result<Person> {
        let (keys, verifying_keys): (Vec<_>, Vec<_>) =
            self.keys(site, name, person, sources)?.into_iter().unzip();
        if let Some(subject) = &person.oidc
            && let Some(other) = site
                .people
                .values()
                .find(|other| other.oidc.as_ref() == Some(subject.get_ref()))
        {
            let problem = format!("{} has the same `oidc`", other.name);
            return self.refuse(
                subject,
                problem,
                "one person counts once: give each their own",
            );
        }
        if keys.is_empty() && person.oidc.is_none() {
            let problem = format!("{} has no key", name.get_ref());
            return self.refuse(name, problem, "add `key`, a list of `keys`, or `oidc`");
        }

        Ok(Person {
            name: self.name(name)?,
            keys,
            verifying_keys,
            oidc: person.oidc.clone().map(Spanned::into_inner),
            lent: person
                .lent
                .iter()
                .map(|lent| self.lent_role(lent))
                .collect::<Result<_>>()?,
            roles: person.roles.iter().copied().collect(),
            clearance: self.label(site, &person.clearance)?,
        })
    }

    /// Reads a person's `key` and `keys`, and adds their files to `sources`.
    fn keys(
        &self,
        site: &Site,
        name: &Text,
        person: &file::Person,
        sources: &mut Vec<Source>,
    ) -> Result<Vec<(HeldKey, VerifyingKey)>> {
        if person.key.is_none() && (person.subject.is_some() || person.crl.is_some()) {
            let problem = "`subject` and `crl` belong to a `key`".to_owned();
            return self.refuse(name, problem, "put them into the key's entry in `keys`");
        }
        let permanent_key = person.key.clone().map(|file| file::Key {
            file,
            subject: person.subject.clone(),
            crl: person.crl.clone(),
            from: None,
            until: None,
            revoked: false,
        });

        let mut keys = Vec::<(HeldKey, VerifyingKey)>::new();
        for written in permanent_key.iter().chain(&person.keys) {
            let verifying_key = self.verifying_key(written, sources)?;
            let key = verifying_key.public();

            if let Some(other) = site.holder_of(&key) {
                let problem = format!("{} and {} have the same key", other.name, name.get_ref());
                return self.refuse(
                    &written.file,
                    problem,
                    "one person counts once: give each their own key",
                );
            }
            if keys.iter().any(|(held, _)| held.key == key) {
                let hint = "keep only the entry that should hold";
                return self.refuse(&written.file, "this key is listed twice".into(), hint);
            }

            let from = self.optional_time(&written.from, Bound::From)?;
            let until = self.optional_time(&written.until, Bound::Until)?;
            let held = HeldKey {
                key,
                from,
                until,
                revoked: written.revoked,
            };
            keys.push((held, verifying_key));
        }
        Ok(keys)
    }

    /// Reads a key's file and its revocation lists, and adds them to `sources`.
    fn verifying_key(
        &self,
        written: &file::Key,
        sources: &mut Vec<Source>,
    ) -> Result<VerifyingKey> {
        let source = self.source(&written.file)?;
        let subject = written
            .subject
            .as_ref()
            .map(|subject| subject.get_ref().as_str());
        let parsed = VerifyingKey::parse(&source.content, subject);
        let mut key = self.at(
            &written.file,
            parsed.map_err(|error| error.at(&source.name)),
        )?;
        sources.push(source);

        let Some(crl) = &written.crl else {
            return Ok(key);
        };
        for path in crl.get_ref().items() {
            let source = self.source(&Spanned::new(crl.span(), path.clone()))?;
            let added = key.add_crl(&source.content);
            self.at(crl, added.map_err(|error| error.at(&source.name)))?;
            sources.push(source);
        }
        Ok(key)
    }

    fn lent_role(&self, lent: &file::Lent) -> Result<Lent> {
        let from = self.optional_time(&lent.from, Bound::From)?;
        let until = self.time(&lent.until, Bound::Until)?;
        Ok(Lent {
            role: lent.role,
            from,
            until,
        })
    }

    fn optional_time(
        &self,
        written: &Option<Spanned<toml::Value>>,
        bound: Bound,
    ) -> Result<Option<DateTime<Utc>>> {
        let Some(written) = written else {
            return Ok(None);
        };
        Ok(Some(self.time(written, bound)?))
    }

    /// Reads a date or a time, which may be written with or without quotes.
    fn time(&self, written: &Spanned<toml::Value>, bound: Bound) -> Result<DateTime<Utc>> {
        let text = match written.get_ref() {
            toml::Value::Datetime(time) => time.to_string(),
            toml::Value::String(text) => text.clone(),
            _ => String::new(),
        };

        if let Some(time) = parse_bare_date(&text, bound) {
            return Ok(time);
        }
        match text.parse() {
            Ok(time) => Ok(time),
            Err(_) => self.refuse(
                written,
                "this is not a date".into(),
                "write it like 2026-03-31 or 2026-03-31T17:00:00Z",
            ),
        }
    }
}

fn parse_bare_date(text: &str, bound: Bound) -> Option<DateTime<Utc>> {
    let start_of_day = text
        .parse::<NaiveDate>()
        .ok()?
        .and_time(NaiveTime::MIN)
        .and_utc();
    match bound {
        Bound::From => Some(start_of_day),
        Bound::Until => start_of_day.checked_add_signed(TimeDelta::days(1)),
    }
}
