//! Measures a function where it runs, so that the network is no part of the time.

use std::time::{Duration, Instant};

use redpoll_sys::{Error, Result};
use redpoll_tensor::Value;

const MAX_REPEAT: u64 = 1_000_000;

/// How to measure. Start from the default, and set what you need.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Timing {
    /// The calls that one result is the mean of; 10 by default.
    pub number: u64,
    /// How many results there are; 1 by default.
    pub repeat: u64,
    /// `number` is raised until its calls take this long.
    pub min_repeat: Duration,
    /// The rest between one result's calls and the next's.
    pub cooldown_interval: Duration,
}

impl Default for Timing {
    fn default() -> Self {
        Self {
            number: 10,
            repeat: 1,
            min_repeat: Duration::ZERO,
            cooldown_interval: Duration::ZERO,
        }
    }
}

impl Timing {
    #[doc(hidden)]
    pub fn check(&self) -> Result<()> {
        match (self.number, self.repeat) {
            (0, _) => Err(Error::Invalid("number must be at least 1".into())),
            (_, 1..=MAX_REPEAT) => Ok(()),
            _ => Err(Error::Invalid(format!("repeat must be from 1 to {MAX_REPEAT}"))),
        }
    }

    /// The seconds of a call, for each repeat. `run` makes so many calls and waits for the device.
    #[doc(hidden)]
    pub fn measure<E>(&self, mut run: impl FnMut(u64) -> Result<(), E>) -> Result<Vec<f64>, E> {
        // The first call may compile, load or fill caches.
        run(1)?;
        let (mut number, mut results) = (self.number, Vec::new());
        while (results.len() as u64) < self.repeat {
            let start = Instant::now();
            run(number)?;
            let took = start.elapsed().max(Duration::from_nanos(1));
            if took < self.min_repeat {
                let enough = number as f64 * 1.2 * self.min_repeat.div_duration_f64(took);
                number = (enough as u64).saturating_add(1);
                continue;
            }
            results.push(took.as_secs_f64() / number as f64);
            if (results.len() as u64) < self.repeat {
                std::thread::sleep(self.cooldown_interval);
            }
        }
        Ok(results)
    }
}

/// The seconds that a call took.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Measurement {
    /// One for each repeat.
    pub results: Vec<f64>,
    pub mean: f64,
    pub median: f64,
    pub min: f64,
    pub max: f64,
    /// The standard deviation of the results themselves, without Bessel's correction.
    pub std: f64,
}

impl Measurement {
    /// Reads the answer to [`Action::Time`](super::Action::Time).
    #[doc(hidden)]
    pub fn from_value(value: Value) -> Result<Self> {
        let results: Vec<f64> = Value::dict([("seconds", value)]).take("seconds")?;
        let (mut sorted, count) = (results.clone(), results.len());
        sorted.sort_by(f64::total_cmp);
        let Some((&min, &max)) = sorted.first().zip(sorted.last()) else {
            return Err(Error::Invalid("a measurement has no results".into()));
        };
        let mean = results.iter().sum::<f64>() / count as f64;
        let squares: f64 = results.iter().map(|result| (result - mean).powi(2)).sum();
        let median = (sorted[(count - 1) / 2] + sorted[count / 2]) / 2.0;
        Ok(Self { results, mean, median, min, max, std: (squares / count as f64).sqrt() })
    }
}
