//! Pipelines requests to one server or to a cluster's nodes, and follows redirections.
//!
//! The `redis` crate's own cluster connection follows none inside a pipeline. A request may be sent
//! twice, so each must be idempotent.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::{Duration, Instant};

use redis::{Cmd, FromRedisValue, Value, cmd};
use redpoll_sys::process::PerProcess;
use redpoll_sys::wait::Wait;

use super::connection::{ExchangeError, RedisConnection, RedisServer};
use super::topology::Topology;
use crate::address::{Node, RedisUrl};
use crate::{Error, Result};

/// The most idle connections to a node.
const IDLE: usize = 8;

pub(super) struct RedisRequest {
    slot: u16,
    packed: Vec<u8>,
}

impl RedisRequest {
    pub(super) fn at(slot: u16, command: &Cmd) -> Self {
        Self { slot, packed: command.get_packed_command() }
    }
}

pub(super) struct RedisPool {
    pub(super) url: RedisUrl,
    state: PerProcess<PoolState>,
}

#[derive(Default)]
struct PoolState {
    idle: Vec<Connections>,
    topology: Option<Arc<Topology>>,
    is_stale: bool,
    /// How often the idle connections have been dropped. A connection that was in use at such a
    /// time is not kept either.
    generation: u64,
    /// When a server was last unavailable on a new connection too, and why.
    outage: Option<(Instant, String)>,
}

/// At most one connection to each node, with no reply outstanding.
type Connections = HashMap<Node, RedisConnection>;

impl RedisPool {
    pub(super) fn new(url: RedisUrl) -> Self {
        Self { url, state: PerProcess::new() }
    }

    pub(super) fn ask<T: FromRedisValue>(&self, request: RedisRequest) -> Result<T> {
        self.ask_within(self.url.timeout, request)
    }

    /// As [`RedisPool::ask`], but waits no longer than `max_wait` for a server that can't serve
    /// yet.
    pub(super) fn ask_within<T: FromRedisValue>(
        &self,
        max_wait: Duration,
        request: RedisRequest,
    ) -> Result<T> {
        let mut answer = Value::Nil;
        self.run_within(max_wait, &[request], |_, reply| {
            answer = reply;
            Ok(())
        })?;
        super::reply::parse(answer)
    }

    /// Hands `visit` the reply to each of `requests`, in order, as it comes.
    pub(super) fn run(
        &self,
        requests: &[RedisRequest],
        visit: impl FnMut(usize, Value) -> Result<()>,
    ) -> Result<()> {
        self.run_within(self.url.timeout, requests, visit)
    }

    fn run_within(
        &self,
        max_wait: Duration,
        requests: &[RedisRequest],
        mut visit: impl FnMut(usize, Value) -> Result<()>,
    ) -> Result<()> {
        let (mut done, mut redirect, mut broke_before) = (0, None::<Node>, false);
        let mut stuck = None::<(usize, Wait)>;
        while done < requests.len() {
            let end = if redirect.is_some() { done + 1 } else { requests.len() };
            let exchanged =
                self.exchange(&requests[done..end], redirect.take().as_ref(), &mut |reply| {
                    done += 1;
                    visit(done - 1, reply)
                });
            let waiting = stuck.as_ref().filter(|(at, _)| *at == done).map(|(_, wait)| wait);
            let error = match exchanged {
                Ok(()) => continue,
                Err(ExchangeError::Fatal(error)) => {
                    if matches!(error, Error::Unreachable(_)) {
                        self.reset();
                    }
                    return Err(error);
                }
                // During a failover, connections may also be closed and new ones refused.
                Err(ExchangeError::Unavailable(error) | ExchangeError::Broken(error))
                    if waiting.is_some() =>
                {
                    self.reset();
                    self.state.lock().outage = Some((Instant::now(), error.to_string()));
                    error
                }
                Err(ExchangeError::Unavailable(error)) => {
                    self.reset();
                    error
                }
                Err(ExchangeError::Broken(error)) => {
                    self.reset();
                    if std::mem::replace(&mut broke_before, true) {
                        return Err(error);
                    }
                    continue;
                }
                Err(ExchangeError::TryAgain(error) | ExchangeError::Moved(error)) => {
                    self.state.lock().is_stale = true;
                    error
                }
                Err(ExchangeError::Ask(node, error)) => {
                    redirect = Some(node);
                    error
                }
            };
            match waiting {
                Some(wait) if wait.elapsed() >= max_wait => return Err(error),
                Some(wait) => wait.pause()?,
                None => stuck = Some((done, Wait::start())),
            }
        }
        Ok(())
    }

    /// Drops the idle connections and the topology: after a restart those connections are dead too,
    /// and a replica may have taken over.
    fn reset(&self) {
        let mut state = self.state.lock();
        (state.idle, state.is_stale) = (Vec::new(), true);
        state.generation += 1;
    }

    /// Fails if any request has had to wait for an unavailable server within the last `period`.
    pub(super) fn check_no_outage(&self, period: Duration) -> Result<()> {
        match &self.state.lock().outage {
            Some((at, cause)) if at.elapsed() < period => Err(Error::Unreachable(cause.clone())),
            _ => Ok(()),
        }
    }

    /// Sends all of `requests`, and visits the replies up to the first that is a refusal.
    fn exchange(
        &self,
        requests: &[RedisRequest],
        redirect: Option<&Node>,
        visit: &mut dyn FnMut(Value) -> Result<()>,
    ) -> Result<(), ExchangeError> {
        let topology = self.topology()?;
        let server_of = |request: &RedisRequest| RedisServer {
            url: &self.url,
            node: redirect.unwrap_or(topology.node_of(request.slot)),
        };
        let (generation, mut connections) = {
            let mut state = self.state.lock();
            (state.generation, state.idle.pop().unwrap_or_default())
        };
        for request in requests {
            let server = server_of(request);
            let connection = connection_to(server, &mut connections)?;
            if redirect.is_some() {
                server.ask(connection, &cmd("ASKING"))?;
            }
            server.send(connection, &request.packed)?;
        }
        let mut outcome = Ok(());
        for request in requests {
            let server = server_of(request);
            match server.receive(connection_to(server, &mut connections)?)? {
                _ if outcome.is_err() => {}
                Value::ServerError(error) => match server.refusal(&error) {
                    // The server may have hung up, and the connection is not used again.
                    failure @ ExchangeError::Unavailable(_) => return Err(failure),
                    failure => outcome = Err(failure),
                },
                reply => visit(reply).map_err(ExchangeError::Fatal)?,
            }
        }
        let mut state = self.state.lock();
        if state.idle.len() < IDLE && state.generation == generation {
            state.idle.push(connections);
        }
        outcome
    }

    pub(super) fn a_slot_of_each_node(&self) -> Result<Vec<u16>> {
        self.state.lock().is_stale = true;
        Ok(self.topology()?.nodes().map(|(slot, _)| *slot).collect())
    }

    fn topology(&self) -> Result<Arc<Topology>, ExchangeError> {
        let known = match &*self.state.lock() {
            PoolState { topology: Some(topology), is_stale: false, .. } => {
                return Ok(topology.clone());
            }
            state => state.topology.clone(),
        };
        let found = Arc::new(match self.url.cluster {
            true => self.discover(known.as_deref())?,
            false => Topology::of_one(self.url.nodes[0].clone()),
        });
        let mut state = self.state.lock();
        (state.topology, state.is_stale) = (Some(found.clone()), false);
        Ok(found)
    }

    /// Asks the nodes of the URL, and then those `known` from before, until one answers.
    fn discover(&self, known: Option<&Topology>) -> Result<Topology, ExchangeError> {
        let ask = |node: &Node| {
            let server = RedisServer { url: &self.url, node };
            let reply = server.ask(&mut server.connect()?, cmd("CLUSTER").arg("SLOTS"))?;
            let no_slots =
                || Error::Unreachable(format!("the cluster of Redis at {node} has no slots"));
            Topology::parse(reply, node).ok_or_else(|| ExchangeError::Fatal(no_slots()))
        };
        let others = known.into_iter().flat_map(Topology::nodes).map(|(_, node)| node);
        let others =
            self.url.nodes[1..].iter().chain(others.filter(|node| !self.url.nodes.contains(node)));
        others.fold(ask(&self.url.nodes[0]), |found, node| {
            found.or_else(|first| ask(node).or(Err(first)))
        })
    }
}

fn connection_to<'a>(
    server: RedisServer<'_>,
    connections: &'a mut Connections,
) -> Result<&'a mut RedisConnection, ExchangeError> {
    Ok(match connections.entry(server.node.clone()) {
        Entry::Occupied(entry) => entry.into_mut(),
        Entry::Vacant(entry) => entry.insert(server.connect()?),
    })
}
