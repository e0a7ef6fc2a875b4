//! TVM's offers and requests, in a queue of their own: they show no token, so they meet no worker or
//! user that does. An offer is a worker that leaves as soon as it is leased.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Instant;

use serde_json::{Value as Json, json};
use tokio::sync::mpsc;

use crate::manager::queue::{Effect, LeaseTerms, Queue, RequestId, Time, WorkerFilter, WorkerId};
use crate::manager::wait_reasons::waiting;
use crate::wire::{Profile, Summary, WorkerStatus};

/// The offers and requests that one connection may have open.
pub(super) const MAX_OPEN: usize = 64;
const MAX_TEXT: usize = 1024;

const PING: i64 = 1;
const STOP: i64 = 2;
const PUT: i64 = 3;
const REQUEST: i64 = 4;
const UPDATE_INFO: i64 = 5;
const SUMMARY: i64 = 6;
const PENDING_MATCH_KEYS: i64 = 7;

pub(in crate::manager) struct Tracker {
    queue: Queue,
    peers: BTreeMap<u64, TvmPeer>,
    offers: HashMap<WorkerId, TvmServer>,
    /// Each request's connection and user.
    requests: HashMap<RequestId, (u64, String)>,
    start: Instant,
}

struct TvmPeer {
    host: String,
    since: Time,
    replies: mpsc::Sender<Json>,
    /// A server's key, host and port.
    server: Option<(String, String, Json)>,
    offers: BTreeSet<WorkerId>,
    requests: BTreeSet<RequestId>,
}

struct TvmServer {
    peer: u64,
    kind: String,
    host: String,
    port: Json,
    match_key: String,
}

impl Default for Tracker {
    fn default() -> Self {
        Self {
            queue: Queue::default(),
            peers: BTreeMap::new(),
            offers: HashMap::new(),
            requests: HashMap::new(),
            start: Instant::now(),
        }
    }
}

fn text(json: &Json) -> Option<String> {
    json.as_str().filter(|text| text.len() <= MAX_TEXT).map(str::to_owned)
}

/// Reads a port, which some servers send as a string.
fn port(json: &Json) -> Option<Json> {
    let number = json.as_u64().or_else(|| json.as_str()?.parse().ok())?;
    u16::try_from(number).ok().map(Json::from)
}

impl Tracker {
    pub(super) fn on_connect(&mut self, number: u64, host: String, replies: mpsc::Sender<Json>) {
        let (since, offers, requests) = (self.start.elapsed(), BTreeSet::new(), BTreeSet::new());
        self.peers.insert(number, TvmPeer { host, since, replies, server: None, offers, requests });
    }

    pub(super) fn on_close(&mut self, number: u64) {
        let Some(peer) = self.peers.remove(&number) else { return };
        for id in peer.offers {
            self.offers.remove(&id);
            self.queue.on_leave(id);
        }
        for id in peer.requests {
            self.requests.remove(&id);
            self.queue.on_release(id, self.start.elapsed());
        }
    }

    pub(super) fn has_offers(&self, number: u64) -> bool {
        self.peers.get(&number).is_some_and(|peer| !peer.offers.is_empty())
    }

    /// `None` if the connection is to be closed.
    pub(super) fn on_request(&mut self, number: u64, request: &[Json]) -> Option<()> {
        let (now, peer) = (self.start.elapsed(), self.peers.get_mut(&number)?);
        let has_room = peer.offers.len() + peer.requests.len() < MAX_OPEN;
        let host = |given: Option<&Json>| given.and_then(text).unwrap_or_else(|| peer.host.clone());
        let reply = match (request.first()?.as_i64()?, &request[1..]) {
            (PING, _) => json!(0),
            // Only its owner stops a manager.
            (STOP, _) => json!(-1),
            (PUT, [kind, offer, rest @ ..]) if has_room => {
                let (kind, host) = (text(kind)?, host(rest.first()));
                let (port, match_key) = (port(offer.get(0)?)?, text(offer.get(1)?)?);
                let id = self.queue.on_join(None, Some(&kind), now);
                peer.offers.insert(id);
                self.offers.insert(id, TvmServer { peer: number, kind, host, port, match_key });
                json!(0)
            }
            (REQUEST, [kind, user, priority]) if has_room => {
                let (wanted, priority) =
                    (WorkerFilter::Key(text(kind)?), priority.as_f64()? as i32);
                let id = self.queue.on_request(
                    LeaseTerms { wanted, priority, timeout: None, lease_timeout: None },
                    now,
                );
                peer.requests.insert(id);
                self.requests.insert(id, (number, text(user).unwrap_or_default()));
                Json::Null
            }
            (UPDATE_INFO, [info]) => {
                let address = &info["addr"];
                let port = port(&address[1]).unwrap_or_default();
                peer.server = Some((text(&info["key"])?, host(address.get(0)), port));
                json!(0)
            }
            (SUMMARY, _) => json!([0, self.summary()]),
            (PENDING_MATCH_KEYS, _) => peer
                .offers
                .iter()
                .filter_map(|id| Some(self.offers.get(id)?.match_key.as_str()))
                .collect(),
            _ => return None,
        };
        self.hand_out();
        if reply.is_null() {
            Some(())
        } else {
            self.peers.get(&number)?.replies.try_send(reply).ok()
        }
    }

    fn hand_out(&mut self) {
        for (id, effect) in self.queue.effects() {
            let Some((client, _)) = self.requests.remove(&id) else { continue };
            let mut reply = json!([-1, null]);
            if let Effect::Granted(worker) = effect
                && let Some(offer) = self.offers.remove(&worker)
            {
                self.queue.on_leave(worker);
                self.peers.get_mut(&offer.peer).map(|server| server.offers.remove(&worker));
                reply = json!([0, [offer.host, offer.port, offer.match_key]]);
            }
            if let Some(client) = self.peers.get_mut(&client) {
                client.requests.remove(&id);
                let _ = client.replies.try_send(reply);
            }
        }
    }

    fn servers(&self) -> impl Iterator<Item = (&TvmPeer, &(String, String, Json))> {
        let all = self.peers.values().filter_map(|peer| Some((peer, peer.server.as_ref()?)));
        all.filter(|(_, (key, ..))| key.starts_with("server"))
    }

    fn summary(&self) -> Json {
        let mut lines = BTreeMap::<&str, (usize, usize)>::new();
        lines.extend(self.servers().map(|(_, (key, ..))| (kind_of(key), (0, 0))));
        self.offers.values().for_each(|offer| lines.entry(&offer.kind).or_default().0 += 1);
        for (_, request) in self.queue.requests() {
            if let WorkerFilter::Key(kind) = &request.terms.wanted {
                lines.entry(kind).or_default().1 += 1;
            }
        }
        let lines = lines
            .into_iter()
            .map(|(kind, (free, pending))| (kind, json!({"free": free, "pending": pending})));
        let servers =
            self.servers().map(|(_, (key, host, port))| json!({"key": key, "addr": [host, port]}));
        json!({"queue_info": lines.collect::<Json>(), "server_info": servers.collect::<Json>()})
    }

    /// Adds the servers and the requests to a manager's summary, with `tvm:` before their kinds.
    pub(in crate::manager) fn describe(&self, summary: &mut Summary) {
        let now = self.start.elapsed();
        summary.workers.extend(self.servers().map(|(peer, (key, host, port))| {
            let (name, kind) = (format!("tvm:{host}:{port}"), format!("tvm:{}", kind_of(key)));
            WorkerStatus {
                profile: Some(Profile { name, kind, ..Profile::default() }),
                address: format!("{host}:{port}"),
                seconds: (now - peer.since).as_secs_f64(),
                leased: peer.offers.is_empty(),
            }
        }));
        for (id, request) in self.queue.requests() {
            let user = self.requests.get(&id).map(|(_, user)| user.clone()).unwrap_or_default();
            let mut status = waiting(&self.queue, id, request, user, now);
            status.reason = "no TVM server with that key is free".into();
            status.wanted.insert_str(0, "tvm:");
            summary.waiting.push(status);
        }
    }
}

fn kind_of(key: &str) -> &str {
    key.strip_prefix("server:").unwrap_or(key)
}
