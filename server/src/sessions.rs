//! Who is signed in. Only this process knows, so a restart signs everyone out.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use icelock_base::{Digest, Result, random_hex};
use icelock_ledger::SignIn;

use crate::call::Call;

pub const TOKEN_LIFETIME: Duration = Duration::from_secs(15 * 60);

/// By the digest of their token.
#[derive(Default)]
pub struct Sessions(Mutex<HashMap<Digest, Session>>);

#[derive(Clone)]
pub struct Session {
    pub person: String,
    pub sign_in: SignIn,
    pub csrf: String,
    key: Digest,
    ends: Instant,
}

impl Sessions {
    pub fn find(&self, token: &str) -> Option<Session> {
        self.all().get(&Digest::of(token)).filter(|session| session.ends > Instant::now()).cloned()
    }

    pub fn end(&self, session: &Session) {
        self.all().remove(&session.key);
    }

    fn all(&self) -> MutexGuard<'_, HashMap<Digest, Session>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Call<'_> {
    /// Takes what checking a proof gave: who it shows, and what makes it good for one use. Returns a new token, and
    /// the person's name. A failure is on the ledger unless there have been too many.
    pub fn begin_session(&self, proved: Result<(SignIn, Option<Digest>)>) -> Result<(String, String)> {
        let shown = proved.as_ref().ok().map(|(sign_in, _)| sign_in.clone());
        let caller = proved.and_then(|(sign_in, once)| {
            let caller = self.gate.recognise(&sign_in)?;
            self.gate.sign_in(&caller, once).map(|()| caller)
        });
        if let Err(refusal) = &caller
            && self.app.throttle.may_record(self.peer)
        {
            shown.map_or_else(
                || self.gate.deny_anonymous("sign in", refusal),
                |shown| self.gate.deny_sign_in("sign in", &shown, refusal),
            )?;
        }
        let (caller, token) = (caller?, random_hex::<32>()?);
        let lifetime = if caller.sign_in.is_browser() { self.gate.site().console.session } else { TOKEN_LIFETIME };
        let session = Session {
            person: caller.person.name.clone(),
            sign_in: caller.sign_in,
            csrf: random_hex::<32>()?,
            key: Digest::of(&token),
            ends: Instant::now() + lifetime,
        };
        let mut all = self.app.sessions.all();
        all.retain(|_, session| session.ends > Instant::now());
        all.insert(session.key, session);
        Ok((token, caller.person.name.clone()))
    }
}
