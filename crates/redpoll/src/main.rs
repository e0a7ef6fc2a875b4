//! The command, for machines without Python.

use std::process::ExitCode;

fn main() -> ExitCode {
    redpoll::cli::run(std::env::args_os().skip(1), &redpoll::cli::NoPython).into()
}
