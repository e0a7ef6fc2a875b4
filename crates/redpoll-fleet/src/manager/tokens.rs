//! A manager's tokens and their roles: issues, checks, stores and revokes them.

use std::collections::HashMap;
use std::time::{SystemTime, UNIX_EPOCH};

use redpoll_sys::{random, text};
use redpoll_tensor::codec::sealed::Format;
use redpoll_tensor::record;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use super::folder::ManagerFolder;
use crate::checks::check_name;
use crate::net::tls::sha256;
use crate::wire::Token;
use crate::{Error, Result};

const FORMAT: Format = Format { name: "token list", version: 1 };
const MAX_TOKENS: usize = 100_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Role {
    Join,
    Lease,
    Admin,
}

impl Role {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Join => "join",
            Self::Lease => "lease",
            Self::Admin => "admin",
        }
    }

    fn called(name: &str) -> Result<Self> {
        let found =
            [Self::Join, Self::Lease, Self::Admin].into_iter().find(|role| role.name() == name);
        found.ok_or_else(|| Error::Invalid("a token's role is join, lease or admin".into()))
    }
}

#[derive(Clone)]
pub(crate) struct Credential {
    pub(super) token: Token,
    pub(super) role: Role,
    pub(super) revoked: CancellationToken,
    /// Kept only for the `join` and `admin` tokens, whose URLs the manager writes at each start.
    secret: Option<String>,
}

pub(super) struct Tokens {
    /// Keyed by the hash of the secret, so that a lookup's timing reveals nothing about the secrets.
    credentials: HashMap<String, Credential>,
    folder: ManagerFolder,
}

#[derive(Default, Serialize, Deserialize)]
struct TokenFile {
    tokens: Vec<SavedToken>,
}

#[derive(Serialize, Deserialize)]
struct SavedToken {
    name: String,
    role: String,
    worker: Option<String>,
    issued: u64,
    hash: String,
    secret: Option<String>,
}

fn hash(secret: &str) -> String {
    hex::encode(sha256(secret.as_bytes()))
}

impl Tokens {
    pub(super) fn open(folder: ManagerFolder) -> Result<Self> {
        let (path, mut credentials) = (folder.path("tokens"), HashMap::new());
        let saved = path.exists().then(|| record::from_value(FORMAT.open(&path)?)).transpose()?;
        let TokenFile { tokens } = saved.unwrap_or_default();
        for SavedToken { name, role, worker, issued, hash, secret } in tokens {
            let (role, token) = (Role::called(&role)?, Token { name, role, worker, issued });
            credentials.insert(hash, Credential { token, role, revoked: <_>::default(), secret });
        }
        Ok(Self { credentials, folder })
    }

    fn save(&self) -> Result<()> {
        let tokens = self.credentials.iter().map(|(hash, Credential { token, secret, .. })| {
            let Token { name, role, worker, issued } = token.clone();
            SavedToken { name, role, worker, issued, hash: hash.clone(), secret: secret.clone() }
        });
        let content = record::to_value(&TokenFile { tokens: tokens.collect() });
        Ok(FORMAT.save_private(content, &self.folder.path("tokens"))?)
    }

    pub(super) fn check(&self, secret: &str) -> Option<Credential> {
        self.credentials.get(&hash(secret)).cloned()
    }

    /// Whether some token is for the worker called `name` alone.
    pub(super) fn reserves(&self, name: &str) -> bool {
        self.credentials.values().any(|credential| credential.token.worker.as_deref() == Some(name))
    }

    fn named(&self, name: &str) -> Option<(&String, &Credential)> {
        self.credentials.iter().find(|(_, credential)| credential.token.name == name)
    }

    /// The secret of the token that has its role's name. A revoked one is made anew.
    pub(super) fn own(&mut self, role: Role) -> Result<String> {
        let token =
            Token { name: role.name().into(), role: role.name().into(), ..Token::default() };
        let known = self.named(role.name()).and_then(|(_, credential)| credential.secret.clone());
        known.map_or_else(|| self.add(token, true), Ok)
    }

    /// Gives the new token's secret.
    pub(super) fn issue(&mut self, token: Token) -> Result<String> {
        check_name("a token's name", &token.name)?;
        token.worker.iter().try_for_each(|name| check_name("a worker's name", name))?;
        let is_taken =
            ["join", "admin"].contains(&&*token.name) || self.named(&token.name).is_some();
        Err(Error::Invalid(if is_taken {
            format!(
                "the name {} is taken: give the token another, or first revoke the one that has it",
                text::line(&token.name)
            )
        } else if token.worker.is_some() && Role::called(&token.role)? != Role::Join {
            "only a join token can be bound to a worker's name".into()
        } else if self.credentials.len() >= MAX_TOKENS {
            format!("a manager has at most {MAX_TOKENS} tokens: revoke some")
        } else {
            return self.add(token, false);
        }))
    }

    fn add(&mut self, mut token: Token, is_own: bool) -> Result<String> {
        let role = Role::called(&token.role)?;
        let secret = format!("{}-{}", role.name(), hex::encode(random::bytes::<16>()?));
        token.issued = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let credential = Credential {
            token,
            role,
            revoked: <_>::default(),
            secret: is_own.then(|| secret.clone()),
        };
        self.credentials.insert(hash(&secret), credential);
        self.save().inspect_err(|_| drop(self.credentials.remove(&hash(&secret))))?;
        Ok(secret)
    }

    pub(super) fn list(&self) -> Vec<Token> {
        let mut tokens: Vec<_> =
            self.credentials.values().map(|credential| credential.token.clone()).collect();
        tokens.sort_by(|a, b| a.name.cmp(&b.name));
        tokens
    }

    pub(super) fn revoke(&mut self, name: &str) -> Result<()> {
        let hash = self.named(name).map(|(hash, _)| hash.clone());
        let (hash, credential) = hash
            .and_then(|hash| self.credentials.remove_entry(&hash))
            .ok_or_else(|| Error::Invalid(format!("no token is called {}", text::line(name))))?;
        // If the list can't be saved, the token stays valid. It would otherwise seem revoked, and work again
        // after a restart.
        self.save().inspect_err(|_| drop(self.credentials.insert(hash, credential.clone())))?;
        credential.revoked.cancel();
        if credential.secret.is_some() {
            let _ = std::fs::remove_file(self.folder.url_file(name));
        }
        Ok(())
    }
}
