//! What all of a manager's connections share, and how a worker joins.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use prost::Message;
use redpoll_sys::notice::Notify;
use redpoll_sys::process::lock;
use redpoll_sys::text;
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use super::RpcCaller;
use super::names::{Binding, Names};
use super::queue::{Time, WorkerId};
use super::state::{HubState, JoinedWorker};
use super::tokens::Tokens;
use super::tvm::Tracker;
use crate::checks::check_name;
use crate::wire::{JoinRequest, MAX_PROFILE, Profile, Summons};
use crate::{Error, Result};

/// How late a timeout may be.
const TICK: Duration = Duration::from_millis(50);

pub(crate) struct Hub {
    pub(crate) runtime: Handle,
    /// Whether this manager is part of a listening worker, and has only that worker.
    pub(super) is_a_worker: bool,
    pub(super) tokens: Mutex<Tokens>,
    /// Taken before `state` where both are needed.
    pub(super) names: Mutex<Names>,
    pub(super) tracker: Arc<Mutex<Tracker>>,
    pub(super) log: Notify,
    state: Mutex<HubState>,
    start: Instant,
}

/// Takes a worker off the list when its stream is dropped.
struct Membership(
    Arc<Hub>,
    WorkerId,
    #[expect(dead_code, reason = "it counts the stream")] RpcCaller,
);

impl Drop for Membership {
    fn drop(&mut self) {
        if let Some(name) = self.0.change(|state, _| state.dismiss(self.1, None)) {
            (self.0.log)(&format!("worker {} has left", text::line(&name)));
        }
    }
}

impl Hub {
    pub(super) fn new(
        runtime: Handle,
        tokens: Tokens,
        names: Names,
        is_a_worker: bool,
        log: Notify,
    ) -> Arc<Self> {
        let (tokens, names, start) = (tokens.into(), names.into(), Instant::now());
        Arc::new(Self {
            runtime,
            is_a_worker,
            tokens,
            names,
            tracker: Arc::default(),
            log,
            state: Mutex::default(),
            start,
        })
    }

    /// Every use of the state goes through here, so that the queue's effects are always passed on.
    pub(super) fn change<T>(&self, change: impl FnOnce(&mut HubState, Time) -> T) -> T {
        let mut state = lock(&self.state);
        let result = change(&mut state, self.start.elapsed());
        state.pass_effects_on();
        result
    }

    pub(super) async fn keep_time(self: Arc<Self>) {
        loop {
            tokio::time::sleep(TICK).await;
            self.change(|state, now| state.queue.on_tick(now));
        }
    }

    pub(crate) async fn join(
        self: &Arc<Self>,
        request: JoinRequest,
        caller: RpcCaller,
    ) -> Result<BoxStream<'static, Result<Summons, Status>>> {
        let (profile, binding) = self.admit(request, &caller).await?;
        let (name, (summonses, summoned)) = (text::line(&profile.name), mpsc::channel(64));
        let names = lock(&self.names);
        if binding.is_some_and(|binding| !names.holds(&binding)) {
            return Err(released(&name).into());
        }
        let (id, is_profile_update) = self.change(|state, since| {
            // A worker announces a changed profile by joining again on the same connection.
            let earlier = state.by_name.get(&profile.name).and_then(|id| state.members.get(id));
            let is_profile_update = earlier.is_some_and(|it| it.connection == caller.connection);
            // The worker's old connection may be dead without anyone knowing yet.
            let why =
                format!("another process has joined as {name}, with a copy of this one's --dir");
            state.dismiss_named(&profile.name, Status::already_exists(why));
            // A worker that only trains is queued without its kind: runs ask for it by name, and other users
            // can't use it.
            let kind = (self.is_a_worker || !profile.train_only).then_some(profile.kind.as_str());
            let id = state.queue.on_join(Some(&profile.name), kind, since);
            state.by_name.insert(profile.name.clone(), id);
            let (address, connection) = (caller.address.clone(), caller.connection);
            state.members.insert(
                id,
                JoinedWorker { profile, address, connection, since, lingering: None, summonses },
            );
            (id, is_profile_update)
        });
        drop(names);
        if !self.is_a_worker && !is_profile_update {
            (self.log)(&format!("worker {name} has joined from {}", caller.address));
        }
        let membership = Membership(self.clone(), id, caller);
        Ok(ReceiverStream::new(summoned).inspect(move |_| _ = &membership).boxed())
    }

    /// Checks what a worker says, and binds its name.
    async fn admit(
        self: &Arc<Self>,
        request: JoinRequest,
        caller: &RpcCaller,
    ) -> Result<(Profile, Option<Binding>)> {
        let profile = request.profile.unwrap_or_default();
        check_name("a worker's name", &profile.name)?;
        check_name("a worker's kind", &profile.kind)?;
        if profile.encoded_len() > MAX_PROFILE || !(16..=64).contains(&request.secret.len()) {
            let limits = "a worker's profile takes at most 64 KiB, and its secret 16 to 64 bytes";
            return Err(Error::Invalid(limits.into()));
        }
        if self.is_a_worker {
            return match &caller.credential {
                Some(_) => {
                    Err(Error::AccessDenied("that is a worker, which no other can join".into()))
                }
                None => Ok((profile, None)),
            };
        }
        let only =
            caller.credential.as_ref().and_then(|credential| credential.token.worker.as_ref());
        if let Some(only) = only.filter(|only| **only != profile.name) {
            return Err(Error::AccessDenied(format!(
                "the token is for the worker {} alone",
                text::line(only)
            )));
        }
        if only.is_none() && lock(&self.tokens).reserves(&profile.name) {
            let name = text::line(&profile.name);
            return Err(Error::AccessDenied(format!(
                "the name {name} has a token of its own: join with that"
            )));
        }
        let binding = Binding::new(&profile.name, &profile.kind, &request.secret);
        let Some(path) = lock(&self.names).bind(&binding)? else {
            return Ok((profile, Some(binding)));
        };
        let (hub, name) = (self.clone(), profile.name.clone());
        let save = move || {
            binding.save(path).map(|()| binding).inspect_err(|_| lock(&hub.names).forget(&name))
        };
        let saved = self.runtime.spawn_blocking(save).await;
        Ok((profile, Some(saved.map_err(|_| Error::Other("the manager is stopping".into()))??)))
    }

    pub(super) fn release_name(&self, name: &str) -> Result<()> {
        let mut names = lock(&self.names);
        names.release(name)?;
        self.change(|state, _| state.dismiss_named(name, released(&text::line(name))));
        Ok(())
    }
}

fn released(name: &str) -> Status {
    Status::permission_denied(format!("an admin has released the name {name}"))
}
