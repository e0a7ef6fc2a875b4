//! The command, for machines without Python.

use std::process::ExitCode;

fn main() -> ExitCode {
    // A worker loads uploaded libraries in this same program, started again.
    redpoll::App::default().serve_if_worker();
    redpoll::cli::run(std::env::args_os().skip(1), &redpoll::cli::NoPython).into()
}
