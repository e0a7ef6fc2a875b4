//! An aggregator, or just its strategy's state, as bytes. `docs/formats.md` describes both.

use std::io::{self, Write};
use std::path::Path;

use redpoll_tensor::codec::sealed::Format;
use redpoll_tensor::{Data, Model, Value};

use crate::pooled::Pooled;
use crate::reference::Reference;
use crate::update::Peer;
use crate::{Aggregator, Combiner, Label, Options, Result, Update};

const SNAPSHOT: Format = Format { name: "snapshot", version: 2 };
/// Version 2 only adds extras and pooled metrics, so the first release reads a snapshot without them.
const PLAIN_SNAPSHOT: Format = Format { version: 1, ..SNAPSHOT };
const STATE: Format = Format { name: "strategy state", version: 1 };

impl Aggregator {
    /// Writes the strategy, its state, the model and the open round's updates.
    pub fn snapshot(&self, writer: &mut impl Write) -> io::Result<()> {
        let reference = self.reference();
        let is_plain = |peer: &Peer| peer.extra == Value::None && peer.pooled.is_empty();
        let updates = reference.into_iter().flat_map(|reference| {
            self.peers.iter().map(|(name, peer)| {
                let metrics =
                    peer.metrics.iter().map(|(name, x)| (name.as_str(), Value::Float(*x)));
                let plain = [
                    ("peer", name.as_str().into()),
                    ("model", reference.model.with_data(peer.data.clone()).to_value()),
                    ("samples", Value::Int(peer.samples as i64)),
                    ("metrics", Value::dict(metrics)),
                ];
                let more =
                    [("extra", peer.extra.clone()), ("pooled", Pooled::all_to_value(&peer.pooled))];
                Value::dict(plain.into_iter().chain(more.into_iter().filter(|_| !is_plain(peer))))
            })
        });
        let patterns = self.combiner.patterns.iter().map(|pattern| pattern.as_str().into());
        let content = Value::dict([
            ("strategy", self.combiner.strategy.to_string().into()),
            ("buffers", Value::List(patterns.collect())),
            ("state", self.combiner.state()),
            ("reference", reference.map(|reference| reference.model.to_record()).into()),
            ("first", self.first.as_ref().map(|first| first.label.name()).into()),
            ("updates", Value::List(updates.collect())),
        ]);
        let format = if self.peers.values().all(is_plain) { PLAIN_SNAPSHOT } else { SNAPSHOT };
        format.write_to(content, writer)
    }

    /// The aggregator that wrote `snapshot`. Only the `options` about this machine are used:
    /// `threads`, `memory` and `spill_dir`.
    pub fn restore(snapshot: &Data, mut options: Options) -> Result<Self> {
        let mut saved = SNAPSHOT.read(snapshot)?;
        let reference = saved.take::<Option<Value>>("reference")?;
        let mut reference =
            reference.map(|record| Model::from_record(record)?.copied()).transpose()?;
        let first = saved.take::<Option<String>>("first")?;
        options.strategy = saved.take::<String>("strategy")?.parse()?;
        options.buffers = saved.take("buffers")?;
        options.model = reference.take_if(|_| first.is_none());

        let mut aggregator = Self::new(options)?;
        aggregator.combiner.set_state(saved.take("state")?)?;
        if let Some((name, model)) = first.zip(reference) {
            let first = Reference::new(Label::Peer(name), model);
            aggregator.first = Some(first.scanned(aggregator.combiner.backend)?);
        }
        for mut saved in saved.take::<Vec<Value>>("updates")? {
            let model = Model::from_value(saved.take("model")?)?;
            let mut update = Update::new(model, saved.take("samples")?);
            (update.metrics, update.extra) = (saved.take("metrics")?, saved.take("extra")?);
            update.pooled = Pooled::all_from_value(saved.take("pooled")?)?;
            aggregator.contribute(&saved.take::<String>("peer")?, &update)?;
        }
        Ok(aggregator)
    }
}

/// Fails unless the file at `path` is a strategy's state, and whole.
pub fn check_state(path: &Path) -> Result<()> {
    Ok(STATE.open(path).map(drop)?)
}

impl Combiner {
    /// Writes the strategy's state to `path`, atomically.
    pub fn save_state(&self, path: &Path) -> Result<()> {
        Ok(STATE.save(self.state(), path)?)
    }

    /// Writes what [`Combiner::save_state`] would.
    pub fn write_state(&self, writer: &mut impl Write) -> io::Result<()> {
        STATE.write_to(self.state(), writer)
    }

    /// Goes on from the state at `path`.
    pub fn load_state(&mut self, path: &Path) -> Result<()> {
        self.set_state(STATE.open(path)?).map_err(|error| match error {
            crate::Error::Invalid(reason) => {
                redpoll_sys::Error::Invalid(reason).in_file(path).into()
            }
            other => other,
        })
    }
}
