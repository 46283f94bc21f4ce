//! Finds the caller of a request from its token or its session cookie, and starts and ends sessions.
//!
//! A cookie holds a random id and an expiry time, signed with the token. Logging in therefore writes nothing,
//! every replica accepts the cookie, and changing or removing the token ends its sessions. Logging out records
//! the id in the store until the cookie expires, so that a copy of the cookie stops working too.
//!
//! A browser sends a host's cookies to all of its ports. The store's identity is part of the cookie's name and
//! of its signature, so that two relays on one host neither replace nor accept each other's cookies.

use std::time::Duration;

use futures_util::FutureExt;
use http::HeaderMap;
use http::header::{AUTHORIZATION, COOKIE};
use subtle::ConstantTimeEq;

use super::access::{Caller, Permission, Session, Token};
use super::error::{Error, Result};
use super::handle::Ops;
use crate::signature::Key;
use crate::time::Timestamp;

const COOKIE_PREFIX: &str = "hookhold_session_";
const SESSION_LENGTH: Duration = Duration::from_hours(12);

impl Ops {
    pub fn has_token(&self) -> bool {
        !self.settings.load().tokens.is_empty()
    }

    /// Returns `None` if a token is needed, and the request has neither a valid one nor a live session.
    pub async fn authenticate(&self, headers: &HeaderMap) -> Result<Option<Caller>> {
        if !self.has_token() {
            return Ok(Some(Caller::anonymous()));
        }
        let bearer = headers
            .get(AUTHORIZATION)
            .and_then(|value| value.to_str().ok()?.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        match bearer.and_then(|(_, token)| self.caller_with_token(token)) {
            Some(caller) => Ok(Some(caller)),
            None => self.caller_with_cookie(headers).boxed().await,
        }
    }

    pub fn caller_with_token(&self, candidate: &str) -> Option<Caller> {
        let settings = self.settings.load();
        let matches = |token: &&Token| token.key.equals(candidate.trim().as_bytes());
        let token = settings.tokens.iter().find(matches)?;
        Some(Caller::of_token(token, None))
    }

    async fn caller_with_cookie(&self, headers: &HeaderMap) -> Result<Option<Caller>> {
        let cookies: Vec<_> = session_cookies(headers).collect();
        if cookies.is_empty() {
            return Ok(None);
        }
        let identity = self.identity().await?;
        let caller = cookies
            .into_iter()
            .filter(|(owner, _)| *owner == identity)
            .find_map(|(_, value)| self.verify_cookie(identity, value));
        match caller {
            Some(caller) if self.is_logged_in(&caller).await? => Ok(Some(caller)),
            _ => Ok(None),
        }
    }

    fn verify_cookie(&self, identity: &str, value: &str) -> Option<Caller> {
        let mut parts = value.split('.');
        let name = parts.next()?;
        let session = Session {
            id: parts.next()?.into(),
            expires_at: Timestamp::from_millis(parts.next()?.parse().ok()?),
        };
        let settings = self.settings.load();
        let token = settings.tokens.iter().find(|token| *token.name == *name)?;
        let expected = cookie_value(identity, name, &token.key, &session);
        let is_signed = bool::from(expected.as_bytes().ct_eq(value.as_bytes()));
        is_signed.then(|| Caller::of_token(token, Some(session)))
    }

    /// Whether the caller's session has neither expired nor ended. It is true of a caller with no session.
    pub(super) async fn is_logged_in(&self, caller: &Caller) -> Result<bool> {
        let Some(session) = &caller.session else {
            return Ok(true);
        };
        Ok(session.expires_at > self.clock.timestamp()
            && !self
                .store
                .admin
                .has_session_ended(session.id.clone())
                .await?)
    }

    /// The caller with the role that the current config gives its token, or `None` if the token is gone.
    pub(super) fn recheck(&self, caller: &Caller) -> Option<Caller> {
        let tokens = &self.settings.load().tokens;
        if tokens.is_empty() {
            return Some(Caller::anonymous());
        }
        let key = caller.key.as_ref()?;
        let token = tokens.iter().find(|token| key.equals(token.key.expose()))?;
        Some(Caller::of_token(token, caller.session.clone()))
    }

    /// Returns the `Set-Cookie` value that starts a session.
    pub async fn log_in(&self, caller: &Caller) -> Result<String> {
        caller.require(Permission::Read)?;
        let mut id = [0; 16];
        let key = caller.key.as_ref();
        let Some(key) = key.filter(|_| getrandom::fill(&mut id).is_ok()) else {
            return Err(Error::NoRandomness);
        };
        let session = Session {
            id: hex::encode(id),
            expires_at: self.clock.timestamp() + SESSION_LENGTH,
        };
        let identity = self.identity().await?;
        let value = cookie_value(identity, &caller.name, key, &session);
        Ok(self.set_cookie(identity, &value, SESSION_LENGTH))
    }

    /// Ends the request's session, if it has one. Returns the `Set-Cookie` value that removes the cookie.
    pub async fn log_out(&self, headers: &HeaderMap) -> Result<String> {
        let caller = self.caller_with_cookie(headers).await?;
        if let Some(Session { id, expires_at }) = caller.and_then(|caller| caller.session) {
            self.store.admin.end_session(id, expires_at).await?;
            self.access_changes.send_replace(());
        }
        Ok(self.set_cookie(self.identity().await?, "", Duration::ZERO))
    }

    fn set_cookie(&self, identity: &str, value: &str, lifetime: Duration) -> String {
        let secure = if self.settings.load().https {
            "; Secure"
        } else {
            ""
        };
        format!(
            "{COOKIE_PREFIX}{identity}={value}; Max-Age={}; Path=/; HttpOnly; SameSite=Strict{secure}",
            lifetime.as_secs()
        )
    }

    /// The store's identity. The first call on a new store writes it.
    async fn identity(&self) -> Result<&str> {
        let identity = self
            .identity
            .get_or_try_init(|| self.store.admin.identity().boxed());
        Ok(identity.await?)
    }
}

/// The store identity and the value of each session cookie in a request.
fn session_cookies(headers: &HeaderMap) -> impl Iterator<Item = (&str, &str)> {
    // Another application on this host may have set a cookie that is not ASCII.
    headers
        .get_all(COOKIE)
        .iter()
        .flat_map(|list| list.as_bytes().split(|&byte| byte == b';'))
        .filter_map(|cookie| str::from_utf8(cookie).ok())
        .filter_map(|cookie| cookie.trim().strip_prefix(COOKIE_PREFIX)?.split_once('='))
}

fn cookie_value(identity: &str, token_name: &str, key: &Key, session: &Session) -> String {
    let claims = format!(
        "{token_name}.{}.{}",
        session.id,
        session.expires_at.as_millis()
    );
    let signature = key.digest(format!("session {identity} ").as_bytes(), claims.as_bytes());
    format!("{claims}.{}", hex::encode(signature))
}
