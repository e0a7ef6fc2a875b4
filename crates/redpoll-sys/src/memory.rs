//! Allocates and reuses large buffers. Faulting a fresh one in, 4 KiB at a time, costs several
//! times as much as filling it.

use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::process::PerProcess;
use crate::{Error, Result};

/// The most bytes that [`recycle`] keeps.
static MOST_KEPT: AtomicUsize = AtomicUsize::new(0);
static KEPT: PerProcess<KeptBuffers> = PerProcess::new();
/// The allocator reuses shorter buffers well enough.
const SHORTEST_KEPT: usize = 16 << 10;

#[derive(Default)]
struct KeptBuffers {
    by_capacity: HashMap<usize, Vec<Vec<u8>>>,
    bytes: usize,
}

/// Has [`recycle`] keep up to `most` bytes, for a process that fills the same buffers call after call.
pub fn keep_buffers(most: usize) {
    if MOST_KEPT.swap(most, Ordering::Relaxed) != most {
        *KEPT.lock() = KeptBuffers::default();
    }
}

/// Frees `bytes`, or keeps it for the next [`reserved`] of the same length.
pub fn recycle(mut bytes: Vec<u8>) {
    let (capacity, most) = (bytes.capacity(), MOST_KEPT.load(Ordering::Relaxed));
    if (SHORTEST_KEPT..=most).contains(&capacity)
        && let mut kept = KEPT.lock()
        && kept.bytes + capacity <= most
    {
        bytes.clear();
        kept.bytes += capacity;
        kept.by_capacity.entry(capacity).or_default().push(bytes);
    }
}

fn recycled(len: usize) -> Option<Vec<u8>> {
    let may_be_kept = (SHORTEST_KEPT..=MOST_KEPT.load(Ordering::Relaxed)).contains(&len);
    let mut kept = may_be_kept.then(|| KEPT.lock())?;
    kept.by_capacity.get_mut(&len)?.pop().inspect(|_| kept.bytes -= len)
}

/// An empty buffer with room for `len` bytes. Fails if memory is short, where `vec!` would abort.
pub fn reserved(len: usize) -> Result<Vec<u8>> {
    if let Some(bytes) = recycled(len) {
        return Ok(bytes);
    }
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(len).map_err(|_| too_large(len))?;
    use_huge_pages(bytes.spare_capacity_mut());
    Ok(bytes)
}

/// As [`reserved`], and filled with zeros.
pub fn zeroed(len: usize) -> Result<Vec<u8>> {
    if let Some(mut bytes) = recycled(len) {
        bytes.resize(len, 0);
        return Ok(bytes);
    }
    // Fresh pages are zero already, so the allocator does not write to them.
    let mut bytes = bytemuck::try_zeroed_vec(len).map_err(|()| too_large(len))?;
    use_huge_pages(&mut bytes);
    Ok(bytes)
}

fn too_large(len: usize) -> Error {
    Error::invalid(format!("not enough memory for {len} bytes"))
}

#[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
fn use_huge_pages<Byte>(bytes: &mut [Byte]) {
    #[cfg(target_os = "linux")]
    advise(bytes, 2 << 20, rustix::mm::Advice::LinuxHugepage);
}

/// Faults `bytes` in at once, on systems that can.
#[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
pub fn populate(bytes: &mut [MaybeUninit<u8>]) {
    #[cfg(target_os = "linux")]
    advise(bytes, 64 << 10, rustix::mm::Advice::LinuxPopulateWrite);
}

/// Gives `advice` on the whole, aligned `unit`s in `bytes`. It is only a hint, so it may fail.
#[cfg(target_os = "linux")]
fn advise<Byte>(bytes: &mut [Byte], unit: usize, advice: rustix::mm::Advice) {
    const { assert!(size_of::<Byte>() == 1) };
    let Some(aligned) = bytes.get_mut(bytes.as_ptr().align_offset(unit)..) else { return };
    let len = aligned.len() / unit * unit;
    if len > 0 {
        // SAFETY: the range lies inside `bytes`, and neither advice that we give changes contents.
        let _ = unsafe { rustix::mm::madvise(aligned.as_mut_ptr().cast(), len, advice) };
    }
}
