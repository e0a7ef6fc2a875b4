//! Many calls side by side.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, mpsc};

use redpoll_sys::process::lock;
use redpoll_sys::{Error, interrupt};

const MAX_THREADS: usize = 1024;

/// The result of `call` for each input, in order, with up to `width` calls under way. `width` is asked again
/// each second, since workers come and go. The first error, or Ctrl-C, interrupts the other calls.
pub fn spread<I: Send, T: Send, E: From<Error> + Send>(
    inputs: Vec<I>,
    mut width: impl FnMut() -> Result<usize, E>,
    call: impl Fn(I) -> Result<T, E> + Sync,
) -> Result<Vec<T>, E> {
    let mut results: Vec<Option<T>> = inputs.iter().map(|_| None).collect();
    let (count, stop) = (inputs.len(), Arc::new(AtomicBool::new(false)));
    let inputs = Mutex::new(inputs.into_iter().enumerate());
    let next = || lock(&inputs).next();
    let (report, reports) = mpsc::channel();
    let work = || {
        interrupt::watching_flag(stop.clone(), || {
            while let Some((index, input)) = next().filter(|_| interrupt::check().is_ok()) {
                let result = call(input);
                let has_failed = result.is_err();
                if report.send((index, result)).is_err() || has_failed {
                    break;
                }
            }
        });
    };
    std::thread::scope(|scope| {
        let mut collect = || {
            let (mut threads, mut done, mut asked) = (0, 0, None::<std::time::Instant>);
            while done < count {
                if threads < count && asked.is_none_or(|at| at.elapsed().as_secs() >= 1) {
                    asked = Some(std::time::Instant::now());
                    let wanted = width()?.clamp(1, count.min(MAX_THREADS));
                    while threads < wanted {
                        let started = std::thread::Builder::new().spawn_scoped(scope, work);
                        started.map_err(|error| Error::Invalid(format!("no thread: {error}")))?;
                        threads += 1;
                    }
                }
                if let Ok((index, result)) = reports.recv_timeout(interrupt::TICK) {
                    (results[index], done) = (Some(result?), done + 1);
                }
                interrupt::check()?;
            }
            Ok::<_, E>(())
        };
        let collected = collect();
        stop.store(true, Ordering::Relaxed);
        collected
    })?;
    Ok(results.into_iter().flatten().collect())
}
