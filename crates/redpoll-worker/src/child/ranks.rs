//! The processes of one client: a single child, or several that all get the same messages.
//!
//! Several have the environment that `torchrun` gives. Rank 0's answer counts, once all have answered. If one
//! fails, the others may be waiting for it in a collective, so all are ended.

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use redpoll_sys::IoContext;
use rustix::net::{self, AddressFamily, SocketType, sockopt};

use super::launch::{Launch, Program};
use super::messages::ToChild;
use super::process::Child;
use crate::{Fault, Outcome, Result};

/// How long a wait for one rank goes on before the others are looked at.
const LOOK: Duration = Duration::from_millis(50);

pub(super) struct Ranks {
    children: Vec<Child>,
    /// Each rank's answer to the oldest message that not all ranks have answered.
    answers: Vec<Option<Outcome>>,
    /// The serial number of the shared value that they have; 0 for none.
    pub(super) shared: u64,
    /// Keeps the port of their rendezvous from being given to another program.
    _port: Option<OwnedFd>,
}

/// A free port on loopback, and a socket that holds it while rank 0 can still listen there.
fn reserve_port() -> io::Result<(u16, Option<OwnedFd>)> {
    let socket = net::socket(AddressFamily::INET, SocketType::STREAM, None)?;
    rustix::io::fcntl_setfd(&socket, rustix::io::FdFlags::CLOEXEC)?;
    net::bind(&socket, &SocketAddrV4::new(Ipv4Addr::LOCALHOST, 0))?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    let address = SocketAddrV4::try_from(net::getsockname(&socket)?)?;
    // Only Linux lets a second socket bind beside one that does not listen.
    Ok((address.port(), cfg!(target_os = "linux").then_some(socket)))
}

fn torchrun_environment(rank: usize, count: usize, port: u16) -> Vec<(&'static str, String)> {
    let loopback = if cfg!(target_os = "linux") { "lo" } else { "lo0" };
    let groups: [(&[&str], String); 9] = [
        (&["RANK", "LOCAL_RANK", "ROLE_RANK"], rank.to_string()),
        (&["WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"], count.to_string()),
        (&["GROUP_RANK", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"], "0".into()),
        (&["GROUP_WORLD_SIZE"], "1".into()),
        (&["ROLE_NAME"], "default".into()),
        (&["TORCHELASTIC_RUN_ID"], "redpoll".into()),
        (&["MASTER_ADDR"], Ipv4Addr::LOCALHOST.to_string()),
        (&["MASTER_PORT"], port.to_string()),
        (&["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], loopback.into()),
    ];
    let each =
        groups.into_iter().map(|(names, value)| names.iter().map(move |it| (*it, value.clone())));
    each.flatten().collect()
}

impl Ranks {
    /// Starts the processes of `launch`, whose first answer is their service's description.
    pub(super) fn spawn(program: &Program, launch: &Launch) -> Result<Self> {
        let count = launch.processes;
        let reserved = (count > 1).then(reserve_port).transpose();
        let (port, socket) = reserved.cannot("open", "a port on loopback".as_ref())?.unzip();
        let children = (0..count).map(|rank| {
            let environment = port.map(|port| torchrun_environment(rank, count, port));
            Child::spawn(program, launch, environment.unwrap_or_default())
        });
        let (children, answers) =
            (children.collect::<Result<_>>()?, (0..count).map(|_| None).collect());
        Ok(Self { children, answers, shared: 0, _port: socket.flatten() })
    }

    /// Sends each rank its `message`. See [`Child::send`].
    pub(super) fn send(&mut self, message: impl Fn(usize) -> ToChild, recurs: bool) -> Result<()> {
        let mut children = self.children.iter_mut().enumerate();
        children.try_for_each(|(rank, child)| child.send(message(rank), recurs))
    }

    /// The socket of the first rank whose answer is still to come.
    pub(super) fn socket(&self) -> BorrowedFd<'_> {
        self.children[self.answers.iter().position(Option::is_none).unwrap_or(0)].socket()
    }

    /// The next answer, or the failure of any rank, unless they are silent for `wait`.
    pub(super) fn poll(&mut self, wait: Duration) -> Option<Outcome> {
        if let [only] = self.children.as_mut_slice() {
            return only.poll(wait);
        }
        let start = Instant::now();
        loop {
            let mut pause = wait.saturating_sub(start.elapsed()).min(LOOK);
            for rank in 0..self.children.len() {
                let child = &mut self.children[rank];
                // A rank that has answered may already have its next answer ready, which must wait.
                let outcome = match self.answers[rank] {
                    None => child.poll(std::mem::take(&mut pause)),
                    Some(_) => child.has_exited().then(|| child.end()),
                };
                match outcome {
                    Some(answer @ Outcome::Returned(_)) => self.answers[rank] = Some(answer),
                    Some(failure) => return Some(self.fail(rank, failure)),
                    None => {}
                }
            }
            if self.answers.iter().all(Option::is_some) {
                self.answers[1..].fill_with(|| None);
                return self.answers[0].take();
            } else if start.elapsed() >= wait {
                return None;
            }
        }
    }

    /// Ends all after the `failure` of `rank`, and says what has happened.
    fn fail(&mut self, rank: usize, failure: Outcome) -> Outcome {
        // A rank whose peer has failed raises an error that names neither the peer nor the cause. So the
        // others get a moment, and a crash counts before an error.
        let (until, count) = (Instant::now() + LOOK, self.children.len());
        let mut failures = vec![(rank, failure)];
        for other in (0..count).filter(|other| *other != rank && self.answers[*other].is_none()) {
            let outcome =
                self.children[other].poll(until.saturating_duration_since(Instant::now()));
            failures.extend(outcome.map(|outcome| (other, outcome)));
        }
        self.children.iter_mut().for_each(Child::kill);
        let mut all: Option<Fault> = None;
        for (rank, failure) in failures {
            match failure {
                Outcome::Crashed(how) => {
                    return Outcome::Crashed(format!("rank {rank} of {count}: {how}"));
                }
                Outcome::Raised(fault) => {
                    let detail = format!("{}\n  (in rank {rank} of {count})", fault.detail);
                    all = Some(match all {
                        None => Fault { detail, ..fault },
                        Some(first) => {
                            Fault { detail: format!("{}\n{detail}", first.detail), ..first }
                        }
                    });
                }
                Outcome::Returned(_) => {}
            }
        }
        all.map_or_else(
            || Outcome::Crashed(format!("rank {rank} of {count} has failed")),
            Outcome::Raised,
        )
    }

    /// Whether they have been ended from this side.
    pub(super) fn are_killed(&self) -> bool {
        self.children.iter().any(Child::is_killed)
    }

    pub(super) fn has_any_exited(&self) -> bool {
        self.children.iter().any(Child::has_exited)
    }

    /// See [`Child::dismiss`].
    pub(super) fn dismiss(&mut self) {
        self.children.iter_mut().for_each(Child::dismiss);
    }

    pub(super) fn wait_for_exit(&self, until: Instant) {
        self.children.iter().for_each(|child| child.wait_for_exit(until));
    }
}
