//! Works out who is calling, and records on the ledger what they were refused and what they were
//! shown.

use icelock_base::{Digest, Error, ErrorKind, Result, clock};
use icelock_exporter::pipeline::Order;
use icelock_ledger::{Entry, Event, Search, SignIn};
use icelock_trust::{Person, PersonalKey};

use crate::{Gate, Viewer};

/// A person who has shown who they are.
#[derive(Clone)]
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
        Order {
            requester: self.person,
            key: self.sign_in.key(),
            destination,
            purpose,
            reuses_pending: self.sign_in.is_browser(),
        }
    }
}

impl Gate {
    /// Returns the person who holds `key`, on the site's own machine. If the key is refused, that
    /// is recorded as a denial of `action`.
    pub fn identify(&self, key: &PersonalKey, action: &str) -> Result<Caller<'_>> {
        let sign_in = SignIn::Local { key: key.public() };
        let recognised = self.recognise(&sign_in);
        if let Err(refusal) = &recognised {
            self.deny_sign_in(action, &sign_in, refusal)?;
        }
        recognised
    }

    /// Works like [`Self::recognise`], and fails unless the person is still the one called `name`.
    pub fn recognise_as(&self, sign_in: &SignIn, name: &str) -> Result<Caller<'_>> {
        let caller = self.recognise(sign_in)?;
        if caller.person.name != name {
            return Err(Error::refused(
                "the key or the account has passed to someone else",
            ));
        }
        Ok(caller)
    }

    /// Returns the person to whom a sign-in belongs. It uses today's configuration, so that
    /// removing a person or a key ends whatever they had begun.
    pub fn recognise(&self, sign_in: &SignIn) -> Result<Caller<'_>> {
        self.require_people()?;

        let Some(person) = sign_in.person(self.site()) else {
            let what = match sign_in.key() {
                Some(key) => format!("the key {}", key.fingerprint()),
                None => "this account".to_owned(),
            };
            return Err(Error::refused(format!("{what} belongs to no one at this site")).hint(
                "use your own, or have this one declared under [people] in icelock.toml, and that \
                 edit approved",
            ));
        };

        if let Some(key) = sign_in.key()
            && let Some(held_key) = person.find_key(&key)
            && let Some(objection) = held_key.objection(clock::now())
        {
            return Err(
                Error::refused(format!("this key of {} {objection}", person.name))
                    .hint("use a key that is valid today"),
            );
        }
        Ok(Caller {
            person,
            sign_in: sign_in.clone(),
        })
    }

    /// Records a sign-in whose proof has already been checked. `once` is the digest of a proof that
    /// may be used only once, and this fails if it has been used before.
    pub fn sign_in(&self, caller: &Caller<'_>, once: Option<Digest>) -> Result<()> {
        self.recorder()?.write(|transaction| {
            if once.is_some() {
                let earlier_uses = transaction.search(&Search {
                    once,
                    ..Search::default()
                })?;
                if !earlier_uses.is_empty() {
                    return Err(Error::refused("this has been used to sign in already")
                        .hint("make a new link with `icelock login`"));
                }
            }

            let event = Event::SignedIn {
                sign_in: caller.sign_in.clone(),
                once,
            };
            transaction.append(Entry::new(event).by(&caller.person.name))
        })
    }

    /// Records that a sign-in was refused.
    pub fn deny_sign_in(&self, action: &str, sign_in: &SignIn, refusal: &Error) -> Result<()> {
        self.ledger.record_denial(
            action,
            sign_in.key(),
            sign_in.person(self.site()),
            refusal,
            Entry::new,
        )
    }

    /// Records a refusal of someone who has not even shown a key. The calling code must limit how
    /// often it does this.
    pub fn deny_anonymous(&self, action: &str, refusal: &Error) -> Result<()> {
        self.ledger
            .record_denial(action, None, None, refusal, Entry::new)
    }

    /// Returns `result`, and first records it on the ledger if it is a refusal. `describe` adds to
    /// the entry what the person asked for.
    pub fn record_if_refused<T>(
        &self,
        action: &str,
        person: &Person,
        result: Result<T>,
        describe: impl FnOnce(Entry) -> Entry,
    ) -> Result<T> {
        if let Err(error) = &result
            && matches!(error.kind, ErrorKind::Refused | ErrorKind::Unknown)
        {
            self.ledger
                .record_denial(action, None, Some(person), error, |event| {
                    describe(Entry::new(event))
                })?;
        }
        result
    }

    /// Fails with `refusal`, and records it on the ledger if the viewer is a person.
    pub fn refuse<T>(&self, viewer: Viewer<'_>, action: &str, refusal: Error) -> Result<T> {
        match viewer {
            Viewer::Person(person) => {
                self.record_if_refused(action, person, Err(refusal), |entry| entry)
            }
            Viewer::Administrator | Viewer::Log => Err(refusal),
        }
    }

    /// Records that a person is about to be shown data, so call it first. `describe` makes the
    /// entries from the event.
    ///
    /// The administrator's views are not recorded, since the administrator could read the site's
    /// files without leaving a trace.
    pub fn record_view(
        &self,
        viewer: Viewer<'_>,
        what: &str,
        describe: impl Fn(Event) -> Vec<Entry>,
    ) -> Result<()> {
        let Viewer::Person(person) = viewer else {
            return Ok(());
        };

        let entries = describe(Event::Viewed {
            what: what.to_owned(),
            disclosed: None,
        });
        self.recorder()?.write(|transaction| {
            for entry in entries {
                transaction.append(entry.by(&person.name))?;
            }
            Ok(())
        })
    }
}
