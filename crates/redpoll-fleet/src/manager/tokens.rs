//! Who may do what.

use std::collections::HashMap;
use std::time::{SystemTime, UNIX_EPOCH};

use redpoll_sys::text;
use redpoll_tensor::Value;
use redpoll_tensor::codec::sealed::Format;
use tokio_util::sync::CancellationToken;

use super::folder::Folder;
use crate::net::tls::sha256;
use crate::runtime::random;
use crate::wire::{Token, check_name};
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
pub(crate) struct Pass {
    pub(super) token: Token,
    pub(super) role: Role,
    pub(super) revoked: CancellationToken,
    /// Kept only for the two whose URLs the manager writes at each start.
    secret: Option<String>,
}

pub(super) struct Tokens {
    /// By the hash of their secrets, so that the time of a search tells nothing of those.
    passes: HashMap<String, Pass>,
    folder: Folder,
}

fn hash(secret: &str) -> String {
    hex::encode(sha256(secret.as_bytes()))
}

impl Tokens {
    pub(super) fn open(folder: Folder) -> Result<Self> {
        let (path, mut passes) = (folder.path("tokens"), HashMap::new());
        let saved =
            if path.exists() { FORMAT.open(&path)?.take("tokens")? } else { Vec::<Value>::new() };
        for mut entry in saved {
            let token = Token {
                name: entry.take("name")?,
                role: entry.take("role")?,
                worker: entry.take("worker")?,
                issued: entry.take("issued")?,
            };
            let (role, secret) = (Role::called(&token.role)?, entry.take("secret")?);
            passes
                .insert(entry.take("hash")?, Pass { token, role, revoked: <_>::default(), secret });
        }
        Ok(Self { passes, folder })
    }

    fn save(&self) -> Result<()> {
        let entries = self.passes.iter().map(|(hash, Pass { token, secret, .. })| {
            Value::dict([
                ("name", token.name.as_str().into()),
                ("role", token.role.as_str().into()),
                ("worker", token.worker.clone().into()),
                ("issued", Value::Int(token.issued as i64)),
                ("hash", hash.as_str().into()),
                ("secret", secret.clone().into()),
            ])
        });
        let content = Value::dict([("tokens", Value::List(entries.collect()))]);
        Ok(FORMAT.save_private(content, &self.folder.path("tokens"))?)
    }

    pub(super) fn check(&self, secret: &str) -> Option<Pass> {
        self.passes.get(&hash(secret)).cloned()
    }

    /// Whether some token is for the worker called `name` alone.
    pub(super) fn reserves(&self, name: &str) -> bool {
        self.passes.values().any(|pass| pass.token.worker.as_deref() == Some(name))
    }

    fn named(&self, name: &str) -> Option<(&String, &Pass)> {
        self.passes.iter().find(|(_, pass)| pass.token.name == name)
    }

    /// The secret of the token that has its role's name. A revoked one is made anew.
    pub(super) fn own(&mut self, role: Role) -> Result<String> {
        let token =
            Token { name: role.name().into(), role: role.name().into(), ..Token::default() };
        let known = self.named(role.name()).and_then(|(_, pass)| pass.secret.clone());
        known.map_or_else(|| self.add(token, true), Ok)
    }

    /// Gives the new token's secret.
    pub(super) fn issue(&mut self, token: Token) -> Result<String> {
        check_name("a token's name", &token.name)?;
        token.worker.iter().try_for_each(|name| check_name("a worker's name", name))?;
        let is_taken =
            ["join", "admin"].contains(&&*token.name) || self.named(&token.name).is_some();
        Err(Error::Invalid(if is_taken {
            format!("the name {} is taken: give the token another", text::line(&token.name))
        } else if token.worker.is_some() && Role::called(&token.role)? != Role::Join {
            "only a join token can be bound to a worker's name".into()
        } else if self.passes.len() >= MAX_TOKENS {
            format!("a manager has at most {MAX_TOKENS} tokens: revoke some")
        } else {
            return self.add(token, false);
        }))
    }

    fn add(&mut self, mut token: Token, is_own: bool) -> Result<String> {
        let role = Role::called(&token.role)?;
        let secret = format!("{}-{}", role.name(), hex::encode(random::<16>()?));
        token.issued = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let pass =
            Pass { token, role, revoked: <_>::default(), secret: is_own.then(|| secret.clone()) };
        self.passes.insert(hash(&secret), pass);
        self.save().inspect_err(|_| drop(self.passes.remove(&hash(&secret))))?;
        Ok(secret)
    }

    pub(super) fn list(&self) -> Vec<Token> {
        let mut tokens: Vec<_> = self.passes.values().map(|pass| pass.token.clone()).collect();
        tokens.sort_by(|a, b| a.name.cmp(&b.name));
        tokens
    }

    pub(super) fn revoke(&mut self, name: &str) -> Result<()> {
        let hash = self.named(name).map(|(hash, _)| hash.clone());
        let (hash, pass) = hash
            .and_then(|hash| self.passes.remove_entry(&hash))
            .ok_or_else(|| Error::Invalid(format!("no token is called {}", text::line(name))))?;
        // If it can't be saved it stays, so that it does not seem revoked until the next start.
        self.save().inspect_err(|_| drop(self.passes.insert(hash, pass.clone())))?;
        pass.revoked.cancel();
        if pass.secret.is_some() {
            let _ = std::fs::remove_file(self.folder.url_file(name));
        }
        Ok(())
    }
}
