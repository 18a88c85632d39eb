//! The sessions of those who are signed in. Only this process knows them, so a restart signs
//! everyone out.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use icelock_base::{Digest, Result, random_hex};
use icelock_ledger::SignIn;
use icelock_review::{Caller, Gate};

use crate::call::HttpCall;
use crate::console::SentForms;
use crate::proof::Proof;

/// The lifetime of a program's bearer token. The site's configuration sets that of a browser's
/// session.
pub const TOKEN_LIFETIME: Duration = Duration::from_secs(15 * 60);
/// The purpose of the cookie that holds a browser's session token.
pub const SESSION_COOKIE: &str = "session";

/// All sessions, by the digests of their tokens.
#[derive(Default)]
pub struct Sessions(Mutex<HashMap<Digest, Session>>);

/// One sign-in of a browser or a program.
#[derive(Clone)]
pub struct Session {
    /// The name that the person had when they signed in.
    pub person: String,
    pub sign_in: SignIn,
    /// The token that a browser's forms must send back, to show that they came from our own pages.
    pub csrf: String,
    pub forms: SentForms,
    token_digest: Digest,
    expires_at: Instant,
}

/// What someone is told when they have signed in.
pub struct NewSession {
    pub token: String,
    pub person: String,
}

impl Sessions {
    /// Returns the session that has this token, unless it has expired.
    pub fn find(&self, token: &str) -> Option<Session> {
        self.lock()
            .get(&Digest::of(token))
            .filter(|session| session.is_live())
            .cloned()
    }

    /// Looks a session's person up again, under today's configuration. If their key or account is
    /// no longer valid, or no longer theirs, the session ends and the denial is recorded.
    pub fn recognise<'g>(&self, gate: &'g Gate, session: &Session) -> Result<Caller<'g>> {
        let refusal = match gate.recognise_as(&session.sign_in, &session.person) {
            Ok(caller) => return Ok(caller),
            Err(refusal) => refusal,
        };

        self.end(session);
        let _ = gate.deny_sign_in("continue a session", &session.sign_in, &refusal);
        Err(refusal)
    }

    pub fn end(&self, session: &Session) {
        self.lock().remove(&session.token_digest);
    }

    /// Adds a session, and forgets those that have expired.
    fn insert(&self, session: Session) {
        let mut sessions = self.lock();
        sessions.retain(|_, other| other.is_live());
        sessions.insert(session.token_digest, session);
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<Digest, Session>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Session {
    fn is_live(&self) -> bool {
        self.expires_at > Instant::now()
    }
}

impl<'a> HttpCall<'a> {
    /// Signs someone in, given the outcome of verifying their proof. A failure, of the proof or of
    /// the sign-in, is recorded on the ledger unless there have been too many.
    pub fn begin_session(&self, proof: Result<Proof>) -> Result<NewSession> {
        let caller = self.record_attempt(proof)?;

        let token = random_hex::<32>()?;
        let lifetime = if caller.sign_in.is_browser() {
            self.gate.site().console.session
        } else {
            TOKEN_LIFETIME
        };
        self.app.sessions.insert(Session {
            person: caller.person.name.clone(),
            sign_in: caller.sign_in,
            csrf: random_hex::<32>()?,
            forms: SentForms::default(),
            token_digest: Digest::of(&token),
            expires_at: Instant::now() + lifetime,
        });
        Ok(NewSession {
            token,
            person: caller.person.name.clone(),
        })
    }

    /// Ends the session in which this request was sent, if there is one.
    pub fn end_session(&self) {
        if let Some(signed_in) = &self.signed_in {
            self.app.sessions.end(&signed_in.session);
        }
    }

    /// Records an attempt as a sign-in or as a denial, and returns who has signed in.
    fn record_attempt(&self, proof: Result<Proof>) -> Result<Caller<'a>> {
        let proof = match proof {
            Ok(proof) => proof,
            Err(refusal) => {
                if self.app.throttle.count_failure(self.peer) {
                    self.gate.deny_anonymous("sign in", &refusal)?;
                }
                return Err(refusal);
            }
        };

        let outcome = self.record_sign_in(&proof);
        if let Err(refusal) = &outcome
            && self.app.throttle.count_failure(self.peer)
        {
            self.gate.deny_sign_in("sign in", &proof.sign_in, refusal)?;
        }
        outcome
    }

    /// Fails if the site does not know the key or the account, or if the proof has been used
    /// before.
    fn record_sign_in(&self, proof: &Proof) -> Result<Caller<'a>> {
        let caller = self.gate.recognise(&proof.sign_in)?;
        self.gate.sign_in(&caller, proof.single_use_digest)?;
        Ok(caller)
    }
}
