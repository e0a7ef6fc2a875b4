//! One step of `all_reduce`, as one peer lives it.
//!
//! Each peer puts a contribution under `STEP TOKEN KEY`. The last to arrive reduces them and puts the
//! verdict under `STEP`; if it fails to, another does, and the first verdict stands. So each value is
//! read once, and all get the same bits. A contribution counts only while its peer's claim lives, so
//! what a killed job has left never enters the next one.

use std::collections::HashMap;
use std::time::Duration;

use redpoll_aggregate::fold::Op;
use redpoll_tensor::{Value, text};

use super::Mapper;
use super::verdict::Verdict;
use crate::reduce::{Reduction, arranged_like};
use crate::wait::Wait;
use crate::{Claim, Condition, Entry, Error, Holder, Id, RENEWAL, Result, Terms};

/// How long the others leave the work to the last peer: this, and the time to read the values.
const COURTESY: Duration = Duration::from_millis(200);
const BYTES_PER_SECOND: f64 = 100e6;

pub(super) struct Ask {
    pub(super) op: Op,
    pub(super) peers: usize,
    pub(super) step: Option<u64>,
    pub(super) timeout: Option<Duration>,
}

/// What a Mapper keeps from step to step.
#[derive(Default)]
pub(super) struct Memory {
    next_step: u64,
    /// The verdict that it took last. If the same step is asked for again, that one is over.
    taken: Option<Id>,
}

struct Contribution<'a> {
    entry: &'a Entry,
    step: u64,
    token: Id,
}

impl<'a> Contribution<'a> {
    fn of(entry: &'a Entry) -> Option<Self> {
        let mut words = entry.key.splitn(3, ' ');
        Some(Self { entry, step: words.next()?.parse().ok()?, token: words.next()?.parse().ok()? })
    }
}

fn device_key(key: &str) -> &str {
    key.splitn(3, ' ').last().unwrap_or(key)
}

struct Peer<'a> {
    mapper: &'a Mapper,
    claim: &'a Claim,
    ask: &'a Ask,
    step: u64,
    /// The key and the id of its contribution.
    key: String,
    id: Id,
    /// The step's verdict, if one has been seen that this peer has no part in.
    foreign: Option<(Id, Verdict)>,
    wait: Wait,
    /// How long it had waited when enough peers were there.
    complete_at: Option<Duration>,
    /// The keys of those that are there.
    arrived: Vec<String>,
}

pub(super) fn run(mapper: &Mapper, value: &Value, ask: Ask) -> Result<Value> {
    let claim = mapper.claim()?;
    let step = ask.step.unwrap_or(mapper.own.lock().memory.next_step);
    let key = format!("{step} {} {}", claim.token(), mapper.key);
    let contribute =
        || Ok::<_, Error>(mapper.steps.put(&key, value, Terms::default())?.unwrap_or_default());
    let (id, wait, arrived) = (contribute()?, Wait::start(), vec![mapper.key.clone()]);
    let mut peer = Peer {
        mapper,
        claim: &claim,
        ask: &ask,
        step,
        key: key.clone(),
        id,
        foreign: None,
        wait,
        complete_at: None,
        arrived,
    };
    let (taken, verdict, entries) = loop {
        let is_last_look = ask.timeout.is_some_and(|timeout| peer.wait.elapsed() >= timeout);
        let entries = mapper.steps.list()?.entries;
        if let Some((id, verdict)) = peer.look(&entries, is_last_look)? {
            break (id, verdict, entries);
        }
        if is_last_look {
            // The contribution stays, for those who come later.
            let timeout = ask.timeout.unwrap_or_default();
            return Err(Error::Timeout { step, peers: ask.peers, arrived: peer.arrived, timeout });
        }
        if !entries.iter().any(|entry| entry.id == peer.id) {
            // The store has been restarted or cleared.
            peer.id = contribute()?;
        }
        claim.check()?;
        peer.wait.pause()?;
    };
    mapper.own.lock().memory = Memory { next_step: step.wrapping_add(1), taken: Some(taken) };
    // What stays is removed after a later step.
    let _ = peer.clean_up(&entries);
    if (verdict.op.as_str(), verdict.members.len()) != (&ask.op.to_string(), ask.peers) {
        let (op, peers) = (text::line(&verdict.op), verdict.members.len());
        return Err(Error::Setting(format!(
            "the peers of step {step} disagree: this one asks for the {} of {}, another for the {op} of {peers}",
            ask.op, ask.peers
        )));
    }
    Ok(arranged_like(verdict.outcome?, value))
}

impl Peer<'_> {
    /// The verdict for this peer, if there is one or it can make one.
    fn look(&mut self, entries: &[Entry], is_last: bool) -> Result<Option<(Id, Verdict)>> {
        let verdict_key = self.step.to_string();
        let listed = entries.iter().find(|entry| entry.key == verdict_key).map(|entry| entry.id);
        if listed != self.foreign.as_ref().map(|(id, _)| *id) {
            self.foreign = None;
            let Some((entry, value)) = self.mapper.steps.get(&verdict_key)? else {
                return Ok(None);
            };
            let verdict = Verdict::from_value(value)?;
            if verdict.members.iter().any(|(_, id)| *id == self.id) {
                return Ok(Some((entry.id, verdict)));
            }
            self.foreign = Some((entry.id, verdict));
        }
        let used = self.foreign.as_ref().map_or(&[][..], |(_, verdict)| &verdict.members);
        let mut present: Vec<_> = entries.iter().filter_map(Contribution::of).collect();
        present.retain(|other| {
            other.step == self.step && !used.contains(&(other.token, other.entry.id))
        });
        if present.len() < self.ask.peers && self.foreign.is_none() && !is_last {
            return Ok(None);
        }

        let renewals = self.renewals()?;
        present.retain(|other| {
            other.token == self.claim.token() || renewals.contains_key(&other.token)
        });
        self.arrived = present.iter().map(|other| device_key(&other.entry.key).into()).collect();
        self.arrived.sort_unstable();
        // A claim outlives its process by some seconds. A write since this peer came proves life.
        let since = self.claim.since();
        let is_alive = |token: &Id| renewals.get(token).is_some_and(|renewed| *renewed >= since);
        present.retain(|other| other.entry.written >= since || is_alive(&other.token));
        if present.len() >= self.ask.peers {
            present.sort_by_key(|other| (other.entry.written, other.token));
            present.truncate(self.ask.peers);
            return if is_last || self.is_my_turn(&present) {
                self.decide(present)
            } else {
                Ok(None)
            };
        }
        // One that was restarted, or one too many, gets the verdict of its job, unless it turns out
        // to be the first of a job that does the step anew.
        let taken = self.mapper.own.lock().memory.taken;
        let has_waited = is_last || self.wait.elapsed() > RENEWAL;
        Ok(self.foreign.take_if(|(id, verdict)| {
            has_waited
                && taken != Some(*id)
                && verdict.members.iter().any(|(token, _)| is_alive(token))
        }))
    }

    /// When each live claim was last renewed, by its token.
    fn renewals(&self) -> Result<HashMap<Id, u64>> {
        let holders = Holder::all(&self.mapper.claims)?;
        Ok(holders.iter().map(|holder| (holder.token, holder.entry.written)).collect())
    }

    fn is_my_turn(&mut self, by_arrival: &[Contribution<'_>]) -> bool {
        let bytes: f64 = by_arrival.iter().map(|other| other.entry.size as f64).sum();
        let courtesy = COURTESY + Duration::from_secs_f64(bytes / BYTES_PER_SECOND);
        let waited = self.wait.elapsed();
        by_arrival.last().is_some_and(|last| last.entry.id == self.id)
            || waited > *self.complete_at.get_or_insert(waited) + courtesy
    }

    /// Reduces `members` and publishes the verdict, unless another peer is quicker.
    fn decide(&self, mut members: Vec<Contribution<'_>>) -> Result<Option<(Id, Verdict)>> {
        members.sort_by_key(|member| device_key(&member.entry.key));
        let entries: Vec<_> = members.iter().map(|member| member.entry.clone()).collect();
        let reduction = Reduction { op: self.ask.op, initial: None, label: device_key };
        let steps = &self.mapper.steps;
        let outcome = match reduction.run(steps, &entries) {
            Ok((value, used)) if used == entries => Ok(value),
            Ok(_) => return Ok(None),
            Err(error @ (Error::Misfit(_) | Error::Reduce(_))) => Err(error),
            Err(error) => return Err(error),
        };
        let members = members.iter().map(|member| (member.token, member.entry.id)).collect();
        let verdict = Verdict { op: self.ask.op.to_string(), members, outcome };
        let condition = Condition::unchanged(self.foreign.as_ref().map(|(id, _)| *id));
        let terms = Terms {
            condition,
            ttl: self.mapper.ttl.map(|ttl| ttl.max(10 * RENEWAL)),
            vital: false,
        };
        Ok(steps.put(&self.step.to_string(), &verdict.to_value(), terms)?.map(|id| (id, verdict)))
    }

    /// Removes this peer's contributions and dead peers', and the verdicts that nobody waits for.
    fn clean_up(&self, entries: &[Entry]) -> Result<()> {
        let (steps, own) = (&self.mapper.steps, self.claim.token());
        steps.remove(&self.key, Condition::Is(self.id))?;
        let mut others: Vec<_> = entries.iter().filter_map(Contribution::of).collect();
        others.retain(|other| other.entry.id != self.id);
        let renewals = if others.is_empty() { HashMap::new() } else { self.renewals()? };
        let (left, awaited): (Vec<_>, Vec<_>) = others
            .iter()
            .partition(|other| other.token == own || !renewals.contains_key(&other.token));
        let is_over = |entry: &&Entry| {
            let step = entry.key.parse::<u64>();
            step.is_ok_and(|step| {
                step != self.step && awaited.iter().all(|other| other.step != step)
            })
        };
        steps.remove_all(left.iter().map(|other| other.entry).chain(entries.iter().filter(is_over)))
    }
}
