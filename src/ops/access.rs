//! Tokens, their roles, and what each role permits.
//!
//! Every request to the admin listener has a [`Caller`]. If no token is configured, the listener is on
//! loopback, and every caller is an anonymous admin.

use std::sync::Arc;

use super::error::{Error, Result};
use super::views;
use super::views::RoleName;
use crate::signature::Key;
use crate::time::Timestamp;

#[derive(Clone, Debug)]
pub struct Token {
    pub name: Arc<str>,
    pub role: Role,
    pub key: Key,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Role {
    Read,
    Operate,
    Admin,
    Worker { targets: Vec<Arc<str>> },
}

/// What a request needs of its caller's role.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Permission {
    /// See the status and the events, with their bodies.
    Read,
    /// Change what is delivered, and when.
    Operate,
    /// Do what affects the whole relay, such as stopping ingest or copying the store.
    Admin,
    /// Take and answer a target's deliveries. A worker has this only for its own targets.
    Work,
}

impl Role {
    pub fn name(&self) -> RoleName {
        match self {
            Self::Read => RoleName::Read,
            Self::Operate => RoleName::Operate,
            Self::Admin => RoleName::Admin,
            Self::Worker { .. } => RoleName::Worker,
        }
    }

    pub fn allows(&self, permission: Permission) -> bool {
        match self {
            Self::Read => permission == Permission::Read,
            Self::Operate => matches!(permission, Permission::Read | Permission::Operate),
            Self::Admin => true,
            Self::Worker { .. } => permission == Permission::Work,
        }
    }
}

/// Who made a request. A handler gets it with `Extension<Caller>`.
#[derive(Clone, Debug)]
pub struct Caller {
    /// The token's name. It is `admin` for `admin.token`, and `anonymous` if no token is configured.
    pub name: Arc<str>,
    pub role: Role,
    /// The token's value, which signs its sessions, and which a long request compares with the config again.
    pub(super) key: Option<Key>,
    /// Set if the caller presented a cookie in place of the token.
    pub(super) session: Option<Session>,
}

/// One login to the dashboard.
#[derive(Clone, Debug)]
pub struct Session {
    pub id: String,
    pub expires_at: Timestamp,
}

impl Caller {
    pub(super) fn anonymous() -> Self {
        Self {
            name: "anonymous".into(),
            role: Role::Admin,
            key: None,
            session: None,
        }
    }

    pub(super) fn of_token(token: &Token, session: Option<Session>) -> Self {
        Self {
            name: token.name.clone(),
            role: token.role.clone(),
            key: Some(token.key.clone()),
            session,
        }
    }

    /// Returns `None` if no token is configured.
    pub fn view(&self) -> Option<views::Caller> {
        self.key.is_some().then(|| views::Caller {
            name: self.name.to_string(),
            role: self.role.name(),
        })
    }

    pub fn require(&self, permission: Permission) -> Result<()> {
        if self.role.allows(permission) {
            return Ok(());
        }
        let roles = match permission {
            Permission::Read => "read, operate or admin",
            Permission::Operate => "operate or admin",
            Permission::Admin => "admin",
            Permission::Work => "worker or admin",
        };
        Err(Error::Forbidden(format!(
            "the token \"{}\" has the role {}, which does not allow this: use a token with the role {roles}",
            self.name,
            self.role.name()
        )))
    }

    /// Requires that the caller may take and answer the deliveries of this target.
    pub fn require_target(&self, target: &str) -> Result<()> {
        match &self.role {
            Role::Worker { targets } if !targets.iter().any(|allowed| **allowed == *target) => {
                Err(Error::Forbidden(format!(
                    "the token \"{}\" may not work on the target {target:?}: add it to the token's `targets`",
                    self.name
                )))
            }
            _ => self.require(Permission::Work),
        }
    }

    /// Those of a route's targets that the caller may work on. A worker that has none of them is refused.
    pub fn own_targets(&self, mut targets: Vec<Arc<str>>) -> Result<Vec<Arc<str>>> {
        self.require(Permission::Work)?;
        targets.retain(|target| self.require_target(target).is_ok());
        if targets.is_empty() && self.role != Role::Admin {
            return Err(Error::Forbidden(format!(
                "the token \"{}\" has no target that this route serves: add one to the token's `targets`",
                self.name
            )));
        }
        Ok(targets)
    }
}
