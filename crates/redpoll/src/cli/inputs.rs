//! The checkpoints that a command is given, and their counts of samples.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use redpoll_aggregate::samples_from_value;
use redpoll_sys::text;
use redpoll_tensor::Value;

use super::{Result, client_list};

#[derive(Debug, PartialEq)]
pub(super) struct Input {
    pub(super) path: PathBuf,
    pub(super) samples: Option<u64>,
}

#[derive(clap::Args)]
pub(super) struct Inputs {
    /// Checkpoints, each with its count of samples or all without
    #[arg(value_name = "FILE[:SAMPLES]", required_unless_present = "from")]
    files: Vec<OsString>,
    /// A CSV file with the columns path and samples; paths start from its folder
    #[arg(long, value_name = "CSV")]
    from: Option<PathBuf>,
}

impl Inputs {
    /// Those of the command line, then those of the list.
    pub(super) fn read(&self) -> Result<Vec<Input>> {
        let mut inputs = self.files.iter().map(|file| parse(file)).collect::<Result<Vec<_>>>()?;
        if let Some(list) = &self.from {
            inputs.extend(client_list::read(list)?);
        }
        Ok(inputs)
    }
}

/// A colon may be part of the path, so a file that has the whole name comes first.
fn parse(argument: &OsStr) -> Result<Input> {
    let whole = Input { path: argument.into(), samples: None };
    let bytes = argument.as_bytes();
    let Some(colon) = bytes.iter().rposition(|byte| *byte == b':').filter(|_| !whole.path.exists())
    else {
        return Ok(whole);
    };
    let (path, count) = (
        Path::new(OsStr::from_bytes(&bytes[..colon])),
        String::from_utf8_lossy(&bytes[colon + 1..]),
    );
    if !path.exists() && count.parse::<f64>().is_err() {
        return Ok(whole);
    }
    let samples = samples(&count).map_err(|cause| format!("{}: {cause}", text::path(path)))?;
    Ok(Input { path: path.to_owned(), samples: Some(samples) })
}

pub(super) fn samples(count: &str) -> Result<u64, String> {
    let refuse = |advice: &str| {
        let count = text::line(count);
        Err(format!("samples must be a positive integer, at most 2^53, not \"{count}\"{advice}"))
    };
    match count.parse().ok().or_else(|| scientific(count)) {
        Some(0) => refuse(": leave out a file without samples"),
        Some(count) => samples_from_value(&Value::Int(count)),
        None => refuse(""),
    }
}

/// The integer that `text` is in scientific notation, as 1.200E+03 and 1,2e3 are. It goes by the
/// digits, since a float would round a fraction or a large count to some other integer.
fn scientific(text: &str) -> Option<i64> {
    let (mantissa, exponent) = text.split_once(['e', 'E'])?;
    let (whole, decimals) = mantissa.split_once(['.', ',']).unwrap_or((mantissa, ""));
    let decimals = decimals.trim_end_matches('0');
    let zeros = exponent.parse::<u32>().ok()?.checked_sub(decimals.len().try_into().ok()?)?;
    format!("{whole}{decimals}").parse::<i64>().ok()?.checked_mul(10_i64.checked_pow(zeros)?)
}
