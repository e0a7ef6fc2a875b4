//! Tasks as flat programs for a stack machine. Running one looks up no key, and never recurses.

mod compiled;
mod instructions;

pub use compiled::{CompiledGraph, ScheduleError};
pub use instructions::{Evaluator, Instruction, Programs};
