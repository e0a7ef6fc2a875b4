//! `resume/table-ID`: a large run's entries for each client, so that a checkpoint need not repeat them.
//!
//! The checkpoint names its table, and holds only what has changed since. A new table is written once
//! those changes have taken as many entries, over all checkpoints, as the table would.

use std::path::{Path, PathBuf};

use redpoll_sys::{Result, random};
use redpoll_tensor::codec::sealed::Format;
use redpoll_tensor::{Value, record};
use serde::{Deserialize, Serialize};

use super::checkpoint::Checkpoint;
use crate::saves::Saves;

const FORMAT: Format = Format { name: "client table", version: 1 };
pub(super) const PREFIX: &str = "table-";
/// Fewer entries than this stay in the checkpoint, since a second file would cost more.
const LEAST_ENTRIES: usize = 1000;
/// The setting that lists the clients, if the run was given their names.
const CLIENTS: &str = "clients";

#[derive(Serialize, Deserialize)]
pub(super) struct ClientTable {
    #[serde(with = "record::raw")]
    clients: Value,
    roster: Vec<String>,
    saves: Saves,
    #[serde(skip)]
    pub(super) id: u64,
    /// How many entries of changes the checkpoints that name this table have held, in this process.
    #[serde(skip)]
    changes_written: usize,
}

fn clients_of(checkpoint: &Checkpoint) -> &Value {
    checkpoint.settings.get(CLIENTS).unwrap_or(&Value::None)
}

fn entries_of(checkpoint: &Checkpoint) -> usize {
    let names = if let Value::List(names) = clients_of(checkpoint) { names.len() } else { 0 };
    names + checkpoint.roster.len() + checkpoint.saves.len()
}

impl ClientTable {
    pub(super) fn is_needed_for(checkpoint: &Checkpoint) -> bool {
        entries_of(checkpoint) >= LEAST_ENTRIES
    }

    pub(super) fn path(resume: &Path, id: u64) -> PathBuf {
        resume.join(format!("{PREFIX}{id:x}"))
    }

    /// Writes the table of `checkpoint` to a new file in `resume`.
    pub(super) fn write(checkpoint: &Checkpoint, resume: &Path) -> Result<Self> {
        let table = Self {
            clients: clients_of(checkpoint).clone(),
            roster: checkpoint.roster.clone(),
            saves: (*checkpoint.saves).clone(),
            // A random id, so that a copy of the run never takes another history's table for its own.
            id: u64::from_le_bytes(random::bytes()?) >> 4,
            changes_written: 0,
        };
        FORMAT.save(record::to_value(&table), &Self::path(resume, table.id)).map(|()| table)
    }

    pub(super) fn open(path: &Path, id: u64) -> Result<Self> {
        let table = record::from_value(FORMAT.open(path)?.copied()?);
        Ok(Self { id, ..table.map_err(|error| error.in_file(path))? })
    }

    /// `checkpoint` as it is stored right after this table has been written for it.
    pub(super) fn named_by(&self, checkpoint: &Checkpoint) -> Checkpoint {
        let settings = checkpoint.settings.iter().map(|(key, value)| {
            (key.clone(), if *key == CLIENTS.into() { Value::None } else { value.clone() })
        });
        Checkpoint {
            table: Some(self.id),
            settings: settings.collect(),
            ..checkpoint.without_clients()
        }
    }

    /// `checkpoint` without what this table holds. `None` if it is time for a new table, or if
    /// `checkpoint` has done more than add to this one.
    pub(super) fn subtract_from(&mut self, checkpoint: &Checkpoint) -> Option<Checkpoint> {
        let roster = checkpoint.roster.strip_prefix(&self.roster[..])?.to_vec();
        // Both maps are in order, so one walk finds the saves that are new, changed or gone.
        let (mut old, mut saves) = (self.saves.iter().peekable(), Saves::new());
        for (client, save) in checkpoint.saves.iter() {
            if old.next_if(|(name, _)| *name == client).is_none_or(|(_, old)| old != save) {
                saves.insert(client.clone(), save.clone());
            }
        }
        let written = self.changes_written + roster.len() + saves.len();
        let only_adds = old.next().is_none() && self.clients.is_identical(clients_of(checkpoint));
        (only_adds && written < entries_of(checkpoint)).then(|| {
            self.changes_written = written;
            Checkpoint { roster, saves: saves.into(), ..self.named_by(checkpoint) }
        })
    }

    /// The whole checkpoint, of which `stored` has only the changes since this table.
    pub(super) fn add_to(&self, mut stored: Checkpoint) -> Checkpoint {
        stored.settings.insert(CLIENTS.into(), self.clients.clone());
        let mut saves = self.saves.clone();
        saves.extend((*stored.saves).clone());
        let roster = [&self.roster[..], &stored.roster].concat();
        Checkpoint { table: None, roster, saves: saves.into(), ..stored }
    }
}
