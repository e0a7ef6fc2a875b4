//! A lease on a key: a value that soon expires, and that a thread of its process keeps renewing.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use redpoll_sys::interrupt;
use redpoll_sys::process::{self, PerProcess, lock};
use redpoll_sys::wait::Wait;
use redpoll_tensor::{Value, record};
use serde::{Deserialize, Serialize};

use crate::{Condition, Entry, Error, Id, Result, Space, Terms};

/// How often a claim is renewed.
pub const RENEWAL: Duration = Duration::from_secs(2);
const TTL: Duration = Duration::from_secs(10);
const VERSION: i64 = 1;

/// This process's claims, by their tokens.
static OWN: PerProcess<HashMap<Id, Weak<SharedClaim>>> = PerProcess::new();

/// A claim as it is stored.
#[derive(Serialize, Deserialize)]
struct ClaimRecord {
    #[serde(skip_deserializing)]
    version: i64,
    token: String,
    since: Option<u64>,
    host: String,
    process: i64,
    id_space: Option<String>,
    #[serde(default, with = "record::raw")]
    details: Value,
}

/// Who has claimed a key.
#[derive(Clone, Debug)]
pub struct Holder {
    /// The key, and when the claim was last renewed.
    pub entry: Entry,
    /// What tells this claim from all others.
    pub token: Id,
    /// When the claim was made, by the store's clock.
    pub since: u64,
    /// What the holder has published about itself.
    pub details: Value,
    host: String,
    process: i64,
    id_space: Option<String>,
}

impl Holder {
    fn parse(entry: Entry, mut value: Value) -> Result<Self> {
        match value.take("version")? {
            VERSION => {}
            version => return Err(Error::too_new("another device's claim", version)),
        }
        let ClaimRecord { token, since, host, process, id_space, details, .. } =
            record::from_value(value)?;
        let (token, since) = (token.parse()?, since.unwrap_or(entry.written));
        Ok(Self { entry, token, since, details, host, process, id_space })
    }

    fn find(space: &Space, key: &str) -> Result<Option<Self>> {
        space.get(key)?.map(|(entry, value)| Self::parse(entry, value)).transpose()
    }

    /// The holder of `key`, unless it is known to be dead. Fails during an outage, as [`Holder::all`] does.
    pub fn of(space: &Space, key: &str) -> Result<Option<Self>> {
        space.check_no_outage(RENEWAL)?;
        Ok(Self::find(space, key)?.filter(|holder| !holder.is_dead(&process::id_space())))
    }

    /// All holders in `space` that are not known to be dead, in key order.
    ///
    /// While a store takes no writes it can still be read, but live processes' claims expire in it.
    /// So this fails with the outage's cause, until the holders have had time to renew.
    pub fn all(space: &Space) -> Result<Vec<Self>> {
        let holders = Self::listed(space)?;
        space.check_no_outage(RENEWAL).map(|()| holders)
    }

    /// As [`Holder::all`], for a caller to whom a missing holder only means a longer wait.
    pub(crate) fn listed(space: &Space) -> Result<Vec<Self>> {
        let (mut holders, here) = (Vec::new(), process::id_space());
        let read = space.list().and_then(|listing| {
            space.for_each(&listing.entries, |entry, value| {
                holders.extend(
                    Some(Self::parse(entry, value)?).filter(|holder| !holder.is_dead(&here)),
                );
                Ok(())
            })
        });
        if let Err(Error::Damaged(_)) = read {
            // A damaged claim might never expire. Live holders write theirs again.
            space.clear()?;
        }
        read.map(|()| holders)
    }

    /// Whether the holder's process ran on this machine and has ended, before its claim expires.
    fn is_dead(&self, here: &Option<String>) -> bool {
        here.is_some() && self.id_space == *here && process::is_gone(self.process)
    }

    fn describe(&self) -> String {
        format!("process {} on {}", self.process, self.host)
    }
}

/// This process's claim on a key. It is released when dropped, and expires if the process is
/// killed.
pub struct Claim {
    shared: Arc<SharedClaim>,
    since: u64,
    displaced: bool,
    process: u32,
    /// Dropping this sender ends the renewing thread.
    alive: Option<Sender<()>>,
    /// Setting this flag ends a renewal that waits for the store.
    stop_renewal: Arc<AtomicBool>,
}

struct SharedClaim {
    space: Space,
    key: String,
    token: Id,
    /// Who has taken the key over.
    lost_to: OnceLock<String>,
    /// Why the last renewal failed, if that was for lack of room.
    full: Mutex<Option<String>>,
    state: Mutex<ClaimState>,
}

#[derive(Default)]
struct ClaimState {
    id: Option<Id>,
    since: Option<u64>,
    details: Value,
    is_given_up: bool,
}

impl Claim {
    /// Claims `key`. If another process holds it, this waits to see whether that claim is renewed
    /// or expires. A holder in this process is displaced if `displace` is set, as when a notebook's
    /// cell runs again.
    pub fn take(space: &Space, key: &str, details: Value, displace: bool) -> Result<Self> {
        let state = Mutex::new(ClaimState { details, ..ClaimState::default() });
        let (token, lost_to) = (Id::new()?, OnceLock::new());
        let shared = Arc::new(SharedClaim {
            space: space.clone(),
            key: key.into(),
            token,
            lost_to,
            full: <_>::default(),
            state,
        });
        let displaced = shared.acquire(displace)?;
        let since = match space.entry(key)? {
            Some(entry) => entry.written,
            None => space.list()?.now,
        };
        lock(&shared.state).since = Some(since);
        OWN.lock().insert(token, Arc::downgrade(&shared));
        let (alive, dropped) = mpsc::channel();
        let claim = Self {
            shared: shared.clone(),
            since,
            displaced,
            process: std::process::id(),
            alive: Some(alive),
            stop_renewal: Arc::default(),
        };
        let renew = move || {
            while dropped.recv_timeout(RENEWAL) == Err(RecvTimeoutError::Timeout) {
                // A failed renewal is tried again. The store's users see the error in their own
                // calls.
                let failure = shared.renew(&mut lock(&shared.state)).err();
                *lock(&shared.full) = failure.filter(Error::is_full).map(|error| error.to_string());
            }
        };
        let stop = claim.stop_renewal.clone();
        let thread = std::thread::Builder::new().name("redpoll-claim".into());
        let thread = thread.spawn(|| interrupt::watching_flag(stop, renew));
        thread.map_err(|cause| Error::Refused(format!("cannot start a thread: {cause}")))?;
        Ok(claim)
    }

    /// Fails if another process has taken the key, as it can while this one is asleep or cut off.
    pub fn check(&self) -> Result<()> {
        self.shared.lost_to.get().map_or(Ok(()), |holder| Err(self.shared.in_use(holder.clone())))
    }

    /// The cause, if the store had no room for the last renewal. Others' claims then expire too.
    pub fn lacks_room(&self) -> Option<String> {
        lock(&self.shared.full).clone()
    }

    /// Replaces the claim's details. They reach the store now, or with a later renewal.
    pub fn announce(&self, details: Value) {
        let mut state = lock(&self.shared.state);
        state.details = details;
        let _ = self.shared.renew(&mut state);
    }

    /// What tells this claim from all others.
    pub fn token(&self) -> Id {
        self.shared.token
    }

    /// When the claim was made, by the store's clock. Older values may be left over from another
    /// job.
    pub fn since(&self) -> u64 {
        self.since
    }

    pub(crate) fn has_displaced(&self) -> bool {
        self.displaced
    }
}

impl SharedClaim {
    fn in_use(&self, holder: String) -> Error {
        Error::KeyInUse { key: self.key.clone(), holder }
    }

    /// Takes the key, and returns whether that displaced another claim of this process.
    fn acquire(&self, displace: bool) -> Result<bool> {
        const RIVAL: &str = "another object in this process";
        let (wait, mut first_seen) = (Wait::start(), None);
        loop {
            let holder = match Holder::find(&self.space, &self.key) {
                Err(Error::Damaged(_)) if self.space.remove(&self.key, Condition::Always)? => None,
                other => other?,
            };
            let own = holder.as_ref().and_then(|holder| OWN.lock().get(&holder.token)?.upgrade());
            match (&holder, &own) {
                (_, Some(_)) if !displace => return Err(self.in_use(RIVAL.into())),
                (_, Some(own)) => drop(own.lost_to.set(RIVAL.into())),
                (Some(holder), None) if !holder.is_dead(&process::id_space()) => {
                    let is_renewed = *first_seen.get_or_insert(holder.entry.id) != holder.entry.id;
                    if is_renewed || wait.elapsed() > 2 * TTL {
                        return Err(self.in_use(holder.describe()));
                    }
                    wait.pause()?;
                    continue;
                }
                _ => {}
            }
            if self.write(&mut lock(&self.state), holder.map(|holder| holder.entry.id))? {
                return Ok(own.is_some());
            }
        }
    }

    /// Writes the claim if the key still holds `seen`, and returns whether it did.
    fn write(&self, state: &mut ClaimState, seen: Option<Id>) -> Result<bool> {
        let value = record::to_value(&ClaimRecord {
            version: VERSION,
            token: self.token.to_string(),
            since: state.since,
            host: process::host_name(),
            process: std::process::id().into(),
            id_space: process::id_space(),
            details: state.details.clone(),
        });
        let terms = Terms { ttl: Some(TTL), condition: Condition::unchanged(seen), vital: true };
        let id = self.space.put(&self.key, &value, terms)?;
        state.id = id.or(state.id);
        Ok(id.is_some())
    }

    fn renew(&self, state: &mut ClaimState) -> Result<()> {
        if state.is_given_up || self.lost_to.get().is_some() || self.write(state, state.id)? {
            return Ok(());
        }
        // The claim has expired or been taken over, or the reply to the last renewal was lost.
        match Holder::find(&self.space, &self.key) {
            Ok(Some(holder)) if holder.token != self.token => {
                drop(self.lost_to.set(holder.describe()))
            }
            Ok(holder) => drop(self.write(state, holder.map(|holder| holder.entry.id))?),
            Err(Error::Damaged(_)) => drop(self.write(state, None)?),
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if std::process::id() != self.process {
            // A fork has no thread, and leaves the claim to its parent.
            return std::mem::forget(self.alive.take());
        }
        OWN.lock().remove(&self.shared.token);
        if self.shared.space.check_no_outage(RENEWAL).is_err() {
            self.stop_renewal.store(true, Ordering::Relaxed);
        }
        let mut state = lock(&self.shared.state);
        state.is_given_up = true;
        let _ = self.shared.space.remove(&self.shared.key, Condition::unchanged(state.id));
    }
}
