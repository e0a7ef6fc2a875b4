//! The protocol of TVM's tracker: a magic number, and then frames of a length and JSON.

mod tracker;

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use redpoll_sys::process::lock;
use serde_json::Value as Json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::net::Listener;

pub(super) use tracker::Tracker;

const MAGIC: i32 = 0x2F271;
const MAX_FRAME: i32 = 1 << 20;
const MAX_CONNECTIONS: usize = 1024;
/// How long to wait for the magic number, and for the rest of a frame that has begun.
const PATIENCE: Duration = Duration::from_secs(10);
/// A server asks for its match keys every 2 s while it has an offer, and is silent while it serves.
const IDLE_SERVER: Duration = Duration::from_secs(20);

pub(super) async fn serve(mut listener: Listener, tracker: Arc<Mutex<Tracker>>) {
    let mut connections = JoinSet::new();
    for number in 0.. {
        let (socket, peer) = listener.accept().await;
        while connections.try_join_next().is_some() {}
        if connections.len() < MAX_CONNECTIONS {
            let tracker = tracker.clone();
            connections.spawn(async move {
                let (replies, to_send) = mpsc::channel(2 * tracker::MAX_OPEN);
                lock(&tracker).on_connect(number, peer.ip().to_string(), replies);
                let _ = converse(socket, number, &tracker, to_send).await;
                lock(&tracker).on_close(number);
            });
        } else {
            listener.warn_of_limit(MAX_CONNECTIONS);
        }
    }
}

async fn converse(
    mut socket: TcpStream,
    number: u64,
    tracker: &Mutex<Tracker>,
    mut replies: mpsc::Receiver<Json>,
) -> io::Result<()> {
    let invalid = || io::Error::from(io::ErrorKind::InvalidData);
    if timeout(PATIENCE, socket.read_i32_le()).await?? != MAGIC {
        return Err(invalid());
    }
    socket.write_i32_le(MAGIC).await?;
    let (mut reader, mut writer) = socket.split();
    let read = async {
        loop {
            let has_offers = lock(tracker).has_offers(number);
            let len =
                timeout(if has_offers { IDLE_SERVER } else { Duration::MAX }, reader.read_i32_le())
                    .await??;
            if !(1..=MAX_FRAME).contains(&len) {
                return Err(invalid());
            }
            let mut frame = Vec::new();
            timeout(PATIENCE, (&mut reader).take(len as u64).read_to_end(&mut frame)).await??;
            let request: Vec<Json> = serde_json::from_slice(&frame)?;
            lock(tracker).on_request(number, &request).ok_or_else(invalid)?;
        }
    };
    let write = async {
        while let Some(reply) = replies.recv().await {
            let json = reply.to_string();
            writer
                .write_all(&[&(json.len() as i32).to_le_bytes(), json.as_bytes()].concat())
                .await?;
        }
        Ok(())
    };
    tokio::select! {
        ended = read => ended,
        ended = write => ended,
    }
}
