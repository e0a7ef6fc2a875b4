//! The checkpoints that a command is given, and their counts of samples.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use redpoll_sys::text;
use redpoll_tensor::checkpoint::split_entry;

use super::samples::{Input, samples};
use super::{Result, client_list};

#[derive(clap::Args)]
pub(super) struct Inputs {
    /// The checkpoints. Give each one a count of samples, or give none a count
    #[arg(value_name = "FILE[:SAMPLES]", required_unless_present = "from")]
    files: Vec<OsString>,
    /// A CSV file with the columns path and samples. Its paths are relative to its folder
    #[arg(long, value_name = "CSV")]
    from: Option<PathBuf>,
    /// The entry that holds the weights in PyTorch's files, as in ema or model.generator. FILE#ENTRY
    /// sets it for one file
    #[arg(long, value_name = "ENTRY")]
    pub(super) entry: Option<String>,
}

impl Inputs {
    /// The inputs on the command line, then those in the `--from` list.
    pub(super) fn read(&self) -> Result<Vec<Input>> {
        let mut inputs = self.files.iter().map(|file| parse(file)).collect::<Result<Vec<_>>>()?;
        if let Some(list) = &self.from {
            inputs.extend(client_list::read(list)?);
        }
        Ok(inputs)
    }
}

/// Reads `FILE[:SAMPLES]`. A path may contain a colon, so a file with the whole name wins.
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
    if !split_entry(path).0.exists() && count.parse::<f64>().is_err() {
        return Ok(whole);
    }
    let samples = samples(&count).map_err(|cause| format!("{}: {cause}", text::path(path)))?;
    Ok(Input { path: path.to_owned(), samples: Some(samples) })
}
