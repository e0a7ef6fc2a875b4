//! One peer's part in a step of `all_reduce`.
//!
//! Each peer puts a contribution under `STEP TOKEN KEY`. The last to arrive reduces them and puts
//! the result under `STEP`. If that peer fails to, another does, and the first result stands. So
//! each value is read once, and all peers get the same bits. A contribution counts only while its
//! peer's claim is live, so what a killed job has left never enters the next one.

use std::collections::HashMap;
use std::time::Duration;

use redpoll_aggregate::fold::Op;
use redpoll_sys::text;
use redpoll_sys::wait::Wait;
use redpoll_tensor::Value;
use redpoll_tensor::codec::Encoded;

use super::Mapper;
use super::step_result::StepResult;
use crate::reduce::{Reduction, arranged_like};
use crate::{Claim, Condition, Entry, Error, Holder, Id, RENEWAL, Result, Terms};

/// How long the others wait for the last peer to reduce, on top of the time to read the values.
const GRACE_PERIOD: Duration = Duration::from_millis(200);
const BYTES_PER_SECOND: f64 = 100e6;

struct StepOptions {
    op: Op,
    peers: usize,
    timeout: Option<Duration>,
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

fn digest(value: &Value) -> Result<blake3::Hash> {
    let mut hasher = blake3::Hasher::new();
    Encoded::new(value)?.for_each_piece(|piece| {
        hasher.update(piece);
        Ok::<_, Error>(())
    })?;
    Ok(hasher.finalize())
}

fn device_key(key: &str) -> &str {
    key.splitn(3, ' ').last().unwrap_or(key)
}

struct Participant<'a> {
    mapper: &'a Mapper,
    claim: &'a Claim,
    options: &'a StepOptions,
    step: u64,
    /// The key and the id of its contribution.
    key: String,
    id: Id,
    /// A result of this step that does not include this peer's contribution, if one has been seen.
    foreign: Option<(Entry, StepResult)>,
    wait: Wait,
    /// How long this peer had waited when enough peers were first there.
    complete_at: Option<Duration>,
    /// The keys of the peers that have contributed.
    arrived: Vec<String>,
}

impl Mapper {
    /// Waits until `peers` devices have given a value for `step`, and gives each the same reduction of
    /// them. Without a step, it is the one after this Mapper's last. These values are kept apart
    /// from those that [`Mapper::map`] publishes.
    pub fn all_reduce(
        &self,
        value: &Value,
        op: Op,
        peers: usize,
        step: Option<u64>,
        timeout: Option<Duration>,
    ) -> Result<Value> {
        if peers == 0 {
            return Err(Error::Invalid("peers must be at least 1".into()));
        }
        let step = step.unwrap_or(self.own.lock().step_state.next_step);
        if !self.own.lock().step_state.under_way.insert(step) {
            return Err(Error::Invalid(format!(
                "another thread is in step {step} of this Mapper: each peer needs a Mapper of its own"
            )));
        }
        let result = take_part(self, value, step, StepOptions { op, peers, timeout });
        self.own.lock().step_state.under_way.remove(&step);
        result
    }
}

fn take_part(mapper: &Mapper, value: &Value, step: u64, options: StepOptions) -> Result<Value> {
    let claim = mapper.claim()?;
    let key = format!("{step} {} {}", claim.token(), mapper.key);
    let contribute =
        || Ok::<_, Error>(mapper.steps.put(&key, value, Terms::default())?.unwrap_or_default());
    let (id, wait, arrived) = (contribute()?, Wait::start(), vec![mapper.key.clone()]);
    let mut peer = Participant {
        mapper,
        claim: &claim,
        options: &options,
        step,
        key: key.clone(),
        id,
        foreign: None,
        wait,
        complete_at: None,
        arrived,
    };
    let (taken, step_result, entries) = loop {
        let is_last_poll = options.timeout.is_some_and(|timeout| peer.wait.elapsed() >= timeout);
        let entries = mapper.steps.list()?.entries;
        if let Some((id, step_result)) = peer.poll(&entries, is_last_poll)? {
            break (id, step_result, entries);
        }
        if is_last_poll {
            // The contribution stays, for peers that come later.
            mapper.own.lock().step_state.leftover_digest = digest(value).ok();
            let timeout = options.timeout.unwrap_or_default();
            let others =
                entries.iter().filter_map(Contribution::of).filter(|other| other.step != step);
            let elsewhere = others
                .map(|other| format!("{} at step {}", device_key(&other.entry.key), other.step));
            return Err(Error::Timeout {
                step,
                peers: options.peers,
                arrived: peer.arrived,
                elsewhere: elsewhere.collect(),
                timeout,
            });
        }
        if !entries.iter().any(|entry| entry.id == peer.id) {
            // The store has been restarted or cleared.
            peer.id = contribute()?;
            mapper.own.lock().step_state.leftover_digest = digest(value).ok();
        }
        claim.check()?;
        peer.wait.pause().inspect_err(|_| drop(mapper.steps.remove(&key, Condition::Always)))?;
    };
    {
        let step_state = &mut mapper.own.lock().step_state;
        (step_state.next_step, step_state.last_result) = (step.wrapping_add(1), Some(taken));
    }
    // Whatever this fails to remove is removed after a later step.
    let _ = peer.clean_up(&entries);
    if (step_result.op.as_str(), step_result.members.len())
        != (&options.op.to_string(), options.peers)
    {
        let (op, peers) = (text::line(&step_result.op), step_result.members.len());
        return Err(Error::Invalid(format!(
            "the peers of step {step} disagree: this one asks for the {} of {}, another for the {op} of {peers}",
            options.op, options.peers
        )));
    }
    let left = mapper.own.lock().step_state.leftover_digest.take();
    let is_from_before =
        step_result.members.iter().any(|&(token, id)| token == claim.token() && id != peer.id);
    if is_from_before && left != Some(digest(value)?) {
        return Err(Error::Invalid(format!(
            "step {step} has ended meanwhile, with another value that this peer gave it before"
        )));
    }
    Ok(arranged_like(step_result.outcome?, value))
}

impl Participant<'_> {
    /// The step's result, if another peer has published it or this peer can compute it now.
    fn poll(&mut self, entries: &[Entry], is_last: bool) -> Result<Option<(Id, StepResult)>> {
        let result_key = self.step.to_string();
        let listed = entries.iter().find(|entry| entry.key == result_key).map(|entry| entry.id);
        if listed != self.foreign_id() {
            self.foreign = None;
            let Some((entry, value)) = self.mapper.steps.get(&result_key)? else {
                return Ok(None);
            };
            let step_result = StepResult::from_value(value)?;
            if step_result.members.iter().any(|(_, id)| *id == self.id) {
                return Ok(Some((entry.id, step_result)));
            }
            self.foreign = Some((entry, step_result));
        }
        let used = self.foreign.as_ref().map_or(&[][..], |(_, step_result)| &step_result.members);
        let mut present: Vec<_> = entries.iter().filter_map(Contribution::of).collect();
        present.retain(|other| {
            other.step == self.step && !used.contains(&(other.token, other.entry.id))
        });
        if present.len() < self.options.peers && self.foreign.is_none() && !is_last {
            return Ok(None);
        }

        let holders = self.holders()?;
        present.retain(|other| {
            other.token == self.claim.token() || holders.contains_key(&other.token)
        });
        self.arrived = present.iter().map(|other| device_key(&other.entry.key).into()).collect();
        self.arrived.sort_unstable();
        let is_alive = self.liveness_check(&present, &holders);
        if present.iter().any(|other| other.entry.id == self.id && !is_alive(other)) {
            self.claim.announce(Value::None);
        }
        present.retain(|other| other.entry.id == self.id || is_alive(other));
        if present.len() >= self.options.peers {
            present.sort_by_key(|other| (other.entry.written, other.token));
            present.truncate(self.options.peers);
            return if is_last || self.should_reduce(&present) {
                self.reduce_and_publish(present)
            } else {
                Ok(None)
            };
        }
        let is_at_work =
            |other: &Contribution<'_>| holders.contains_key(&other.token) && is_alive(other);
        Ok(self.accept_foreign(entries, is_last, is_at_work))
    }

    /// A test of whether a contribution's peer is alive. A claim outlives its process by some
    /// seconds, in which the process may be back under another key. So each peer must have written
    /// something since the newest peer in `present` made its claim.
    fn liveness_check<'h>(
        &self,
        present: &[Contribution<'_>],
        holders: &'h HashMap<Id, Holder>,
    ) -> impl Fn(&Contribution<'_>) -> bool + use<'h> {
        let starts = present.iter().filter_map(|other| Some(holders.get(&other.token)?.since));
        let newest = starts.fold(self.claim.since(), u64::max);
        move |other| {
            let renewed = holders.get(&other.token).map_or(0, |holder| holder.entry.written);
            other.entry.written.max(renewed) >= newest
        }
    }

    /// Accepts a result that lacks this peer's contribution only if it can't be an earlier job's:
    /// this peer is repeating the step, a member waits at a later step, or the result is newer than
    /// this peer's claim.
    fn accept_foreign(
        &mut self,
        entries: &[Entry],
        is_last: bool,
        is_at_work: impl Fn(&Contribution<'_>) -> bool,
    ) -> Option<(Id, StepResult)> {
        let (taken, has_waited) = (
            self.mapper.own.lock().step_state.last_result,
            is_last || self.wait.elapsed() > RENEWAL,
        );
        let foreign = self.foreign.take_if(|(entry, step_result)| {
            let has = |token: Id| step_result.members.iter().any(|member| member.0 == token);
            let is_tried_again = has(self.claim.token());
            let is_one_too_many = self.claim.since() < entry.written;
            let mut others = entries.iter().filter_map(Contribution::of);
            let is_awaited_further_on = others
                .any(|other| other.step > self.step && has(other.token) && is_at_work(&other));
            taken != Some(entry.id)
                && (is_tried_again || is_awaited_further_on || is_one_too_many && has_waited)
        });
        foreign.map(|(entry, step_result)| (entry.id, step_result))
    }

    fn foreign_id(&self) -> Option<Id> {
        self.foreign.as_ref().map(|(entry, _)| entry.id)
    }

    /// The live claims, by their tokens.
    fn holders(&self) -> Result<HashMap<Id, Holder>> {
        Ok(Holder::listed(&self.mapper.claims)?
            .into_iter()
            .map(|holder| (holder.token, holder))
            .collect())
    }

    fn should_reduce(&mut self, by_arrival: &[Contribution<'_>]) -> bool {
        let bytes: f64 = by_arrival.iter().map(|other| other.entry.size as f64).sum();
        let grace_period = GRACE_PERIOD + Duration::from_secs_f64(bytes / BYTES_PER_SECOND);
        let waited = self.wait.elapsed();
        by_arrival.last().is_some_and(|last| last.entry.id == self.id)
            || waited > *self.complete_at.get_or_insert(waited) + grace_period
    }

    /// Reduces `members` and publishes the result, unless another peer is quicker.
    fn reduce_and_publish(
        &self,
        mut members: Vec<Contribution<'_>>,
    ) -> Result<Option<(Id, StepResult)>> {
        members.sort_by_key(|member| device_key(&member.entry.key));
        let entries: Vec<_> = members.iter().map(|member| member.entry.clone()).collect();
        let reduction = Reduction { op: self.options.op, initial: None, label: device_key };
        let steps = &self.mapper.steps;
        let outcome = match reduction.run(steps, &entries) {
            Ok((value, used)) if used == entries => Ok(value),
            Ok(_) => return Ok(None),
            Err(error @ (Error::Misfit(_) | Error::Reduce(_))) => Err(error),
            Err(error) => return Err(error),
        };
        let members = members.iter().map(|member| (member.token, member.entry.id)).collect();
        let step_result = StepResult { op: self.options.op.to_string(), members, outcome };
        let condition = Condition::unchanged(self.foreign_id());
        let terms = Terms {
            condition,
            ttl: self.mapper.ttl.map(|ttl| ttl.max(10 * RENEWAL)),
            vital: false,
        };
        Ok(steps
            .put(&self.step.to_string(), &step_result.to_value(), terms)?
            .map(|id| (id, step_result)))
    }

    /// Removes this peer's contributions and dead peers', and the results that nobody waits for.
    fn clean_up(&self, entries: &[Entry]) -> Result<()> {
        let (steps, own) = (&self.mapper.steps, self.claim.token());
        steps.remove(&self.key, Condition::Is(self.id))?;
        let mut others: Vec<_> = entries.iter().filter_map(Contribution::of).collect();
        others.retain(|other| other.entry.id != self.id);
        let holders = if others.is_empty() { HashMap::new() } else { self.holders()? };
        let under_way = self.mapper.own.lock().step_state.under_way.clone();
        let (awaited, left): (Vec<_>, Vec<_>) =
            others.iter().partition(|other| match other.token == own {
                true => under_way.contains(&other.step),
                false => holders.contains_key(&other.token),
            });
        let is_over = |entry: &&Entry| {
            let step = entry.key.parse::<u64>();
            step.is_ok_and(|step| {
                step != self.step && awaited.iter().all(|other| other.step != step)
            })
        };
        steps.remove_all(left.iter().map(|other| other.entry).chain(entries.iter().filter(is_over)))
    }
}
