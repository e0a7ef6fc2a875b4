//! Times the coding of one model's difference from another, for `benchmarks/lines.py`.
//!
//! It takes the two files, and prints a line for each scheme: the median seconds of coding and of
//! decoding, and the coded bytes.

use std::hint::black_box;
use std::time::Instant;

use redpoll_aggregate::compression::{Feedback, encode};
use redpoll_aggregate::{UserError, buffers, copies};
use redpoll_tensor::Model;

const RUNS: usize = 15;

fn median_seconds(mut work: impl FnMut() -> Result<(), UserError>) -> Result<f64, UserError> {
    let mut times = Vec::new();
    for _ in 0..RUNS {
        let start = Instant::now();
        work()?;
        times.push(start.elapsed());
    }
    times.sort_unstable();
    Ok(times[RUNS / 2].as_secs_f64())
}

fn main() -> Result<(), UserError> {
    let load = |at| {
        Ok::<_, UserError>(
            Model::load(std::env::args().nth(at).ok_or("give two files")?)?.copied()?,
        )
    };
    let (base, new) = (load(1)?, load(2)?);
    let (is_buffer, _) = buffers::find(base.layout(), &[])?;
    for scheme in ["int8", "int4", "topk"] {
        let compression = scheme.parse()?;
        let code =
            |feedback: &Feedback| encode(compression, &base, new.data(), &is_buffer, feedback);
        let (difference, mut feedback) = code(&Feedback::new())?;
        let coding = median_seconds(|| {
            feedback = code(&feedback)?.1;
            Ok(())
        })?;
        let decoding = median_seconds(|| {
            black_box(copies::copied(&difference.applied_to(&base)?)?);
            Ok(())
        })?;
        println!("{scheme} {coding} {decoding} {}", difference.bytes());
    }
    Ok(())
}
