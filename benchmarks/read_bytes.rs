//! The least that any aggregation must do: read each byte of each update once. `fedavg.py` compiles
//! this for the machine that it runs on, and calls it with the arrays that Redpoll gets.

use std::{slice, thread};

/// Four streams at once keep more reads in flight than one does.
fn xor_of_four([a, b, c, d]: [&[u32]; 4]) -> u32 {
    a.iter().zip(b).zip(c).zip(d).fold(0, |sum, (((a, b), c), d)| sum ^ a ^ b ^ c ^ d)
}

/// Reads one array as four streams, for the updates that fill no group of four.
fn xor_of_one(words: &[u32]) -> u32 {
    let quarter = words.len() / 4;
    let sum = xor_of_four([0, 1, 2, 3].map(|i| &words[i * quarter..][..quarter]));
    words[4 * quarter..].iter().fold(sum, |sum, word| sum ^ word)
}

/// Reads share `index` of `shares` of one tensor, in every update.
fn xor_of_share(updates: &[&[u32]], index: usize, shares: usize) -> u32 {
    let length = updates[0].len();
    let range = length * index / shares..length * (index + 1) / shares;
    let groups = updates.chunks_exact(4);
    let rest = groups.remainder().iter().map(|words| xor_of_one(&words[range.clone()]));
    let whole = groups.map(|group| xor_of_four([0, 1, 2, 3].map(|i| &group[i][range.clone()])));
    whole.chain(rest).fold(0, |a, b| a ^ b)
}

/// The XOR of all words, read with a thread for each core.
///
/// # Safety
///
/// `starts` and `lengths` describe `arrays` arrays of words: the first tensor of each of `updates`
/// updates, then the second, and so on.
#[no_mangle]
pub unsafe extern "C" fn xor_of_all(
    starts: *const *const u32,
    lengths: *const usize,
    arrays: usize,
    updates: usize,
) -> u32 {
    let arrays: Vec<&[u32]> =
        (0..arrays).map(|i| slice::from_raw_parts(*starts.add(i), *lengths.add(i))).collect();
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let read = |core| {
        arrays.chunks(updates).fold(0, |sum, tensor| sum ^ xor_of_share(tensor, core, cores))
    };
    thread::scope(|scope| {
        let others: Vec<_> = (1..cores).map(|core| scope.spawn(move || read(core))).collect();
        others.into_iter().fold(read(0), |sum, other| sum ^ other.join().unwrap())
    })
}
