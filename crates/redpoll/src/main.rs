//! The command, for machines without Python.

use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use redpoll::cli::{self, NoPython};
use redpoll_sys::interrupt;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

fn main() -> ExitCode {
    // A worker loads uploaded libraries in this same program, started again.
    redpoll::App::default().serve_if_worker();

    let (stop, status) = (Arc::new(AtomicBool::new(false)), Arc::new(AtomicUsize::new(0)));
    for signal in [SIGINT, SIGTERM] {
        // The first signal asks for a clean stop, and a second ends the process at once.
        let _ = flag::register_conditional_default(signal, stop.clone())
            .and_then(|_| flag::register_usize(signal, status.clone(), 128 + signal as usize))
            .and_then(|_| flag::register(signal, stop.clone()));
    }
    match interrupt::watching_flag(stop, || cli::run(std::env::args_os().skip(1), &NoPython)) {
        cli::STOPPED => (status.load(Ordering::SeqCst) as u8).into(),
        other => other.into(),
    }
}
