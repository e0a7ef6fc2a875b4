//! `redpoll store`: lists, reads, writes and removes the values in a store.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use redpoll_store::Address;
use redpoll_sys::{atomic, text};
use redpoll_tensor::checkpoint::Files;
use serde_json::{Value as Json, json};
use tracing::info;

use super::output::{self, counted, print, shell_quoted, size, table};
use super::spelling::{json_spelling, warn_of_value};
use super::values::{parse_value, seconds, show};
use super::{CommandHost, Result};
use crate::{Mapper, Model, Value};

#[derive(clap::Subcommand)]
pub(super) enum StoreCommand {
    /// List the Mappers in a store, or the keys of one
    Ls {
        /// The store: a directory, a URL, or a file that holds one
        store: OsString,
        /// The Mapper's name
        name: Option<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Show a value, or save it
    Get {
        #[command(flatten)]
        mapper: MapperFlags,
        /// The value's key
        key: String,
        /// Save the value to this file: a model as a checkpoint, or bytes as they are
        #[arg(short, long, value_name = "FILE")]
        out: Option<PathBuf>,
    },
    /// Publish a checkpoint or a plain value
    #[command(allow_negative_numbers = true)]
    Put {
        #[command(flatten)]
        mapper: MapperFlags,
        /// The value's key
        key: String,
        /// The checkpoint to publish
        #[arg(required_unless_present = "value", conflicts_with = "value")]
        file: Option<PathBuf>,
        /// The value to publish in place of a file, as JSON or text
        #[arg(long)]
        value: Option<String>,
        /// Let the value expire after this time
        #[arg(long, value_name = "SECONDS", value_parser = seconds)]
        ttl: Option<Duration>,
    },
    /// Remove values
    Rm {
        #[command(flatten)]
        mapper: MapperFlags,
        /// The keys of the values to remove
        #[arg(required_unless_present = "all", conflicts_with = "all")]
        keys: Vec<String>,
        /// Remove all of the Mapper's values
        #[arg(long)]
        all: bool,
    },
}

#[derive(clap::Args)]
pub(super) struct MapperFlags {
    /// The store: a directory, a URL, or a file that holds one
    store: OsString,
    /// The Mapper's name
    name: String,
}

impl MapperFlags {
    fn open(&self) -> Result<Mapper> {
        Ok(Mapper::new(&self.name, &self.store)?)
    }
}

pub(super) fn run(command: StoreCommand, host: &dyn CommandHost) -> Result {
    let mut files = Files::new(host.torch(), None);
    match command {
        StoreCommand::Ls { store, name: None, json } => list_mappers(&store, json),
        StoreCommand::Ls { store, name: Some(name), json } => {
            list_keys(&MapperFlags { store, name }.open()?, json)
        }
        StoreCommand::Get { mapper, key, out } => {
            let mapper = mapper.open()?;
            let value = mapper.get(&key)?.ok_or_else(|| missing(&mapper, &[&key]))?;
            match out {
                Some(path) => save(value, &path, &mut files)?,
                None => print(show(&value)?),
            }
            Ok(())
        }
        StoreCommand::Put { mapper, key, file, value, ttl } => {
            let value = match file {
                Some(path) => files.open(&path)?.to_value(),
                None => read_value(&value.unwrap_or_default())?,
            };
            Ok(mapper.open()?.map_as(&key, &value, ttl)?)
        }
        StoreCommand::Rm { mapper, all: true, .. } => Ok(mapper.open()?.clear()?),
        StoreCommand::Rm { mapper, keys, .. } => {
            let (mapper, mut absent) = (mapper.open()?, Vec::new());
            for key in &keys {
                absent.extend((!mapper.remove(key)?).then_some(key));
            }
            if absent.is_empty() { Ok(()) } else { Err(missing(&mapper, &absent).into()) }
        }
    }
}

fn read_value(given: &str) -> Result<Value> {
    let argument = |value: &str| format!("--value={}", shell_quoted(value));
    if given.starts_with(['{', '['])
        && let Err(cause) = serde_json::from_str::<Json>(given)
    {
        let advice = json_spelling(given).map(|json| format!("; you may mean {}", argument(&json)));
        return Err(format!("--value is not JSON: {cause}{}", advice.unwrap_or_default()).into());
    }
    warn_of_value(given, argument);
    Ok(parse_value(given))
}

fn missing(mapper: &Mapper, keys: &[&String]) -> String {
    format!("{} has no value for {}", text::line(mapper.name()), text::some_of(keys))
}

fn save(value: Value, path: &Path, files: &mut Files) -> Result {
    match value {
        Value::Bytes(data) => Ok(atomic::write(path, |writer| data.write_to(writer))?),
        other => {
            let model = Model::from_value(other)
                .map_err(|cause| format!("only a model or bytes can be saved: {cause}"))?;
            Ok(files.save(&model, path)?)
        }
    }
}

fn list_mappers(store: &OsString, as_json: bool) -> Result {
    let address = Address::parse(store)?;
    let mut rows = Vec::new();
    for name in Mapper::names(&address)? {
        let entries = Mapper::new(&name, store)?.list()?.entries;
        let bytes = entries.iter().fold(0, |sum, entry| entry.size.saturating_add(sum));
        rows.extend((!entries.is_empty()).then_some((name, entries.len(), bytes)));
    }
    if as_json {
        let row = |(name, keys, bytes)| json!({"name": name, "keys": keys, "bytes": bytes});
        return output::json(&rows.into_iter().map(row).collect::<Json>());
    }
    let rows = rows
        .iter()
        .map(|(name, keys, bytes)| [text::line(name), counted(*keys, "key"), size(*bytes)]);
    match rows.len() {
        0 => info!("{address} has no values"),
        _ => table(["name", "keys", "size"], &[1, 2], rows),
    }
    Ok(())
}

fn list_keys(mapper: &Mapper, as_json: bool) -> Result {
    let listing = mapper.list()?;
    if as_json {
        let seconds = |millis: u64| millis as f64 / 1e3;
        let rows = listing.entries.iter().map(|entry| {
            let (written, expires) = (seconds(entry.written), entry.expires.map(seconds));
            json!({"key": entry.key, "bytes": entry.size, "written": written, "expires": expires})
        });
        return output::json(&rows.collect::<Json>());
    }
    let span = |from: u64, to: u64| {
        indicatif::HumanDuration(Duration::from_millis(to.saturating_sub(from)))
    };
    let rows = listing.entries.iter().map(|entry| {
        let expires =
            entry.expires.map_or("never".into(), |at| format!("in {}", span(listing.now, at)));
        [
            text::line(&entry.key),
            size(entry.size),
            format!("{} ago", span(entry.written, listing.now)),
            expires,
        ]
    });
    match listing.entries.is_empty() {
        true => info!("{} has no values", text::line(mapper.name())),
        false => table(["key", "size", "written", "expires"], &[1], rows),
    }
    Ok(())
}
