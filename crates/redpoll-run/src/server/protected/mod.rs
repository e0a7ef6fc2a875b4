//! A call under a run's privacy terms, of which a round sees only the sum.
//!
//! `begin` checks and numbers it. `contributions` takes its clients' tickets or words, `lists` has real
//! sites mask and open, and `call` joins these and reads the sum. A simulation makes no masks: its
//! coordinator encodes and noises for each client, and gets the same integers.

mod begin;
mod call;
mod contributions;
mod lists;
