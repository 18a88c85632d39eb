//! Who is calling, and the record of what they were refused and shown.

use icelock_base::{Digest, Error, ErrorKind, Result, clock};
use icelock_exporter::pipeline::Order;
use icelock_ledger::{Entry, Event, Search, SignIn};
use icelock_trust::{Person, PersonalKey};

use crate::{Gate, Viewer};

/// A person who has shown who they are.
pub struct Caller<'a> {
    pub person: &'a Person,
    pub sign_in: SignIn,
}

impl<'a> Caller<'a> {
    pub fn viewer(&self) -> Viewer<'a> {
        Viewer::Person(self.person)
    }

    /// Describes an export that this person asks for.
    pub fn order(&self, destination: &'a str, purpose: &'a str) -> Order<'a> {
        Order { requester: self.person, key: self.sign_in.key(), destination, purpose }
    }
}

impl Gate {
    /// The person who holds `key`, on the site's own machine. `action` is what the ledger says was denied, should the
    /// key be refused.
    pub fn identify(&self, key: &PersonalKey, action: &str) -> Result<Caller<'_>> {
        let sign_in = SignIn::Local { key: key.public() };
        self.recognise(&sign_in).or_else(|refusal| self.deny_sign_in(action, &sign_in, &refusal).and(Err(refusal)))
    }

    /// Under today's configuration, so that removing a person or a key ends what they had begun.
    pub fn recognise(&self, sign_in: &SignIn) -> Result<Caller<'_>> {
        self.require_people()?;
        let Some(person) = sign_in.person(self.site()) else {
            let what = sign_in.key().map_or("this account".to_owned(), |key| format!("the key {}", key.fingerprint()));
            return Err(Error::refused(format!("{what} belongs to no one at this site")).hint(
                "use your own, or have this one declared under [people] in icelock.toml, and that edit approved",
            ));
        };
        match sign_in.key().and_then(|key| person.find_key(&key)?.objection(clock::now())) {
            Some(objection) => Err(Error::refused(format!("this key of {} {objection}", person.name))
                .hint("use a key that is valid today")),
            None => Ok(Caller { person, sign_in: sign_in.clone() }),
        }
    }

    /// Records a sign-in whose proof the caller has checked. What `once` names is good for no other.
    pub fn sign_in(&self, caller: &Caller<'_>, once: Option<Digest>) -> Result<()> {
        self.recorder()?.write(|transaction| {
            if once.is_some() && !transaction.search(&Search { once, ..Search::default() })?.is_empty() {
                return Err(Error::refused("this has been used to sign in already")
                    .hint("make a new link with `icelock login`"));
            }
            transaction
                .append(Entry::new(Event::SignedIn { sign_in: caller.sign_in.clone(), once }).by(&caller.person.name))
        })
    }

    pub fn deny_sign_in(&self, action: &str, sign_in: &SignIn, refusal: &Error) -> Result<()> {
        self.ledger.deny(action, sign_in.key(), sign_in.person(self.site()), refusal, Entry::new)
    }

    /// For someone who has not even shown a key. The caller keeps these few.
    pub fn deny_anonymous(&self, action: &str, refusal: &Error) -> Result<()> {
        self.ledger.deny(action, None, None, refusal, Entry::new)
    }

    /// Passes a result on, and puts it on the ledger if it is a refusal. `describe` adds what was asked for.
    pub fn logging_denial<T>(
        &self,
        action: &str,
        person: &Person,
        result: Result<T>,
        describe: impl FnOnce(Entry) -> Entry,
    ) -> Result<T> {
        if let Some(refusal) =
            result.as_ref().err().filter(|error| matches!(error.kind, ErrorKind::Refused | ErrorKind::Unknown))
        {
            self.ledger.deny(action, None, Some(person), refusal, |event| describe(Entry::new(event)))?;
        }
        result
    }

    pub fn refuse<T>(&self, viewer: Viewer<'_>, action: &str, refusal: Error) -> Result<T> {
        match viewer {
            Viewer::Person(person) => self.logging_denial(action, person, Err(refusal), |entry| entry),
            Viewer::Administrator | Viewer::Log => Err(refusal),
        }
    }

    /// Before data is shown. The administrator could read the site's files without leaving a trace, so is not recorded.
    pub fn record_view(&self, viewer: Viewer<'_>, what: &str, describe: impl Fn(Event) -> Vec<Entry>) -> Result<()> {
        let Viewer::Person(person) = viewer else { return Ok(()) };
        let entries = describe(Event::Viewed { what: what.to_owned(), disclosed: None });
        self.recorder()?
            .write(|transaction| entries.into_iter().try_for_each(|entry| transaction.append(entry.by(&person.name))))
    }
}
