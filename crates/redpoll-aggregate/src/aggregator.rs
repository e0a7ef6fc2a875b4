//! Collects a round's updates one by one, and combines them when asked.

use std::collections::BTreeMap;

use redpoll_tensor::{Data, Model, Spool};

use crate::combiner::empty_round;
use crate::distances::DistanceTable;
use crate::reference::Reference;
use crate::update::Peer;
use crate::{Combiner, Label, Options, Result, Update, survey};

/// Takes a round's updates one by one, and combines them in the byte order of their peers' names,
/// whatever the order of arrival.
pub struct Aggregator {
    pub(crate) combiner: Combiner,
    /// Without a model, the round's first update is its reference.
    pub(crate) first: Option<Reference>,
    pub(crate) peers: BTreeMap<String, Peer>,
    budget: usize,
    in_memory: usize,
    spool: Spool,
}

impl Aggregator {
    /// An aggregator with no updates. `options` may be just a [`Strategy`](crate::Strategy).
    pub fn new(options: impl Into<Options>) -> Result<Self> {
        let mut options = options.into();
        let spool = options.spill_dir.take().map_or_else(Spool::default, Spool::new);
        let budget = options.memory;
        let mut combiner = Combiner::new(options)?;
        let reference = combiner.reference.take();
        combiner.reference = reference.map(|model| model.scanned(combiner.backend)).transpose()?;
        Ok(Self { combiner, first: None, peers: BTreeMap::new(), budget, in_memory: 0, spool })
    }

    /// Checks and copies `update`, in place of any that `peer` gave before in this round.
    pub fn contribute(&mut self, peer: &str, update: &Update) -> Result<()> {
        let label = Label::Peer(peer.to_owned());
        let backend = self.combiner.backend;
        let accepted =
            if let Some(reference) = self.combiner.reference.as_ref().or(self.first.as_ref()) {
                let paired = reference.pair(label, update)?;
                reference.check_values(backend, &paired)?;
                self.keep(paired)?
            } else {
                let reference = Reference::new(label.clone(), update.model.clone());
                let paired = reference.pair(label, update)?;
                let reference = reference.scanned(backend)?;
                let kept = self.keep(paired)?;
                self.first = Some(reference.with_model(update.model.with_data(kept.data.clone())));
                kept
            };
        if let Some(replaced) = self.peers.insert(peer.to_owned(), accepted) {
            self.in_memory -=
                replaced.data.iter().filter_map(Data::in_memory).map(<[u8]>::len).sum::<usize>();
        }
        Ok(())
    }

    /// Makes `peer` independent of its sender's arrays and files.
    fn keep(&mut self, peer: Peer) -> Result<Peer> {
        if peer.data.iter().all(Data::is_in_private_file) {
            return Ok(peer);
        }
        let len: usize = peer.data.iter().map(Data::len).sum();
        if self.in_memory + len > self.budget {
            return Ok(Peer { data: self.spool.append_all(&peer.data)?, ..peer });
        }
        let data = Data::copy_all(&peer.data)?;
        self.in_memory += len;
        Ok(Peer { data, ..peer })
    }

    /// Ends the round; the next one starts empty. After an error the round is still open.
    pub fn aggregate(&mut self) -> Result<Update> {
        self.combine(None).inspect(|_| self.clear())
    }

    /// Drops the updates that lie farthest from the model, if that is a thousand times as far as is
    /// usual, and gives their peers. Less extreme ones stay, since the result may be finite with them.
    #[doc(hidden)]
    pub fn drop_outliers(&mut self) -> Result<Vec<String>> {
        const FACTOR: f64 = 1000.0;
        let Some(model) = self.model() else { return Ok(Vec::new()) };
        let distances = self.distances(model)?;
        let mut ordered: Vec<_> = distances.values().copied().collect();
        ordered.sort_by(f64::total_cmp);
        let Some(farthest) = ordered.last() else { return Ok(Vec::new()) };
        // Beside peers that have changed nothing, every honest update would be far.
        let usual = ordered[(ordered.len() - 1) / 2].max(1.0);
        let limit = (FACTOR * usual).max((farthest / FACTOR).min(f64::MAX));
        self.peers.retain(|peer, _| distances[peer] <= limit);
        Ok(distances.into_keys().filter(|peer| !self.peers.contains_key(peer)).collect())
    }

    fn distances(&self, centre: &Model) -> Result<BTreeMap<String, f64>> {
        let updates: Vec<_> = self.peers.values().map(|peer| &peer.data[..]).collect();
        Ok(self.peers.keys().cloned().zip(survey::distances(centre, &updates)?).collect())
    }

    /// As [`Aggregator::aggregate`], and gives each peer's distance from the result. After an error
    /// other than [`Error::Round`](crate::Error::Round), the aggregator is of no more use.
    #[doc(hidden)]
    pub fn aggregate_and_measure(&mut self) -> Result<(Update, BTreeMap<String, f64>)> {
        let reference = self.combiner.reference.as_ref().or(self.first.as_ref());
        let table = reference
            .filter(|_| self.combiner.strategy.takes_one_pass())
            .and_then(|reference| DistanceTable::new(&reference.model, self.peers.len()));
        let result = self.combine(table.as_ref())?;
        let distances = match table {
            Some(table) => self.peers.keys().cloned().zip(table.finish()).collect(),
            None => self.distances(&result.model)?,
        };
        self.clear();
        Ok((result, distances))
    }

    fn combine(&mut self, distances: Option<&DistanceTable>) -> Result<Update> {
        let reference = self.combiner.reference.as_ref().or(self.first.as_ref());
        let reference = reference.ok_or_else(empty_round)?.clone();
        let peers: Vec<_> = self.peers.values().collect();
        self.combiner.end_round(&reference, &peers, true, distances)
    }

    /// Drops the open round's updates.
    pub fn clear(&mut self) {
        self.peers.clear();
        self.spool.reset();
        (self.first, self.in_memory) = (None, 0);
    }

    /// Who has contributed to the open round, in order.
    pub fn peers(&self) -> impl ExactSizeIterator<Item = &str> {
        self.peers.keys().map(String::as_str)
    }

    /// The last round's result or, before that, the model it was given. `None` if it was given none.
    pub fn model(&self) -> Option<&Model> {
        self.combiner.reference.as_ref().map(|reference| &reference.model)
    }

    #[doc(hidden)]
    pub fn combiner(&mut self) -> &mut Combiner {
        &mut self.combiner
    }
}
