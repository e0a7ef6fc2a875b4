//! Real servers on loopback, which end with the test.

use std::hash::{BuildHasher, RandomState};
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use redis::{FromRedisValue, RedisResult};
use tempfile::TempDir;

pub(crate) struct Server {
    pub(crate) port: u16,

    process: Child,
    _folder: TempDir,
}

pub(crate) fn wait_until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(60), "waited in vain");
        std::thread::sleep(Duration::from_millis(10));
    }
}

impl Server {
    pub(crate) fn start(in_cluster: bool) -> Self {
        // Below the ports of outgoing connections. A cluster's bus is 10,000 above.
        let is_free = |port: u16| TcpListener::bind(("127.0.0.1", port)).is_ok();
        let mut ports = (0..).map(|n| 11_000 + (RandomState::new().hash_one(n) % 10_000) as u16);
        let port = ports.find(|port| is_free(*port) && is_free(port + 10_000)).unwrap();
        let folder = TempDir::new().unwrap();
        let mut options = format!("--bind 127.0.0.1 --port {port}");
        if in_cluster {
            options += " --cluster-enabled yes";
        }
        let spawn = |program| {
            let mut command = Command::new(program);
            command.args(options.split(' ')).current_dir(&folder).stdout(Stdio::null()).spawn()
        };
        let process = spawn("redis-server").or_else(|_| spawn("valkey-server"));
        let process =
            process.expect("install redis-server or valkey-server; `make servers` tries to");
        let server = Self { port, process, _folder: folder };
        wait_until(|| server.ask::<()>("PING").is_ok());
        server
    }

    pub(crate) fn cluster() -> [Self; 3] {
        let nodes = [(); 3].map(|()| Self::start(true));
        for (node, slots) in nodes.iter().zip([0..5461, 5461..10923, 10923..16384]) {
            let slots: Vec<_> = slots.map(|slot| slot.to_string()).collect();
            node.ask::<()>(&format!("CLUSTER ADDSLOTS {}", slots.join(" "))).unwrap();
            for Self { port, .. } in &nodes {
                node.ask::<()>(&format!("CLUSTER MEET 127.0.0.1 {port}")).unwrap();
            }
        }
        let is_ok = |node: &Self| node.ask::<String>("CLUSTER INFO").unwrap().contains("state:ok");
        wait_until(|| nodes.iter().all(is_ok));
        nodes
    }

    fn ask<T: FromRedisValue>(&self, words: &str) -> RedisResult<T> {
        let mut connection = redis::Client::open(("127.0.0.1", self.port))?.get_connection()?;
        redis::Cmd::new().arg(words.split(' ').collect::<Vec<_>>()).query(&mut connection)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
