//! Collects a round's updates one by one, and combines them when asked.

use std::collections::BTreeMap;

use redpoll_tensor::{Model, Retention, Spool};

use crate::combiner::empty_round;
use crate::folders::SeenFolders;
use crate::reference::Reference;
use crate::update::Peer;
use crate::{Combiner, Label, Options, Result, Update};

/// Takes a round's updates one by one, and combines them in the byte order of their peers' names,
/// whatever the order of arrival.
pub struct Aggregator {
    pub(crate) combiner: Combiner,
    /// Without a model, the round's first update is its reference.
    pub(crate) first: Option<Reference>,
    pub(crate) peers: BTreeMap<String, Peer>,
    folders: SeenFolders,
    retention: Retention,
}

impl Aggregator {
    /// An aggregator with no updates. `options` may be just a [`Strategy`](crate::Strategy).
    pub fn new(options: impl Into<Options>) -> Result<Self> {
        let mut options = options.into();
        let spool = options.spill_dir.take().map_or_else(Spool::default, Spool::new);
        let retention = Retention::new(options.memory, spool);
        let mut combiner = Combiner::new(options)?;
        let reference = combiner.reference.take();
        combiner.reference = reference.map(|model| model.scanned(combiner.backend)).transpose()?;
        Ok(Self {
            combiner,
            first: None,
            peers: BTreeMap::new(),
            folders: SeenFolders::default(),
            retention,
        })
    }

    /// Checks and copies `update`, in place of any that `peer` gave before in this round.
    pub fn contribute(&mut self, peer: &str, update: &Update) -> Result<()> {
        let label = Label::Peer(peer.to_owned());
        let backend = self.combiner.backend;
        self.folders.check(&label, &update.model)?;
        let accepted = if let Some(reference) = self.reference() {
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
        let label = accepted.label.clone();
        if let Some(replaced) = self.peers.insert(peer.to_owned(), accepted) {
            self.retention.release(&replaced.data);
            self.folders.remove(&label);
        }
        self.folders.add(&label, &update.model);
        Ok(())
    }

    /// What updates are checked against: the model or, without one, the round's first update.
    pub(crate) fn reference(&self) -> Option<&Reference> {
        self.combiner.reference.as_ref().or(self.first.as_ref())
    }

    /// Makes `peer` independent of its sender's arrays and files.
    fn keep(&mut self, peer: Peer) -> Result<Peer> {
        let extra = self.retention.keep(peer.extra)?.get()?;
        Ok(Peer { data: self.retention.keep_all(&peer.data)?, extra, ..peer })
    }

    /// Ends the round; the next one starts empty. After an error the round is still open.
    pub fn aggregate(&mut self) -> Result<Update> {
        let reference = self.reference().ok_or_else(empty_round)?.clone();
        let peers: Vec<_> = self.peers.values().collect();
        self.combiner.end_round(&reference, &peers, true).inspect(|_| self.clear())
    }

    /// Drops the open round's updates.
    pub fn clear(&mut self) {
        self.peers.clear();
        self.retention.reset();
        self.first = None;
        self.folders = SeenFolders::default();
    }

    /// The peers that have contributed to the open round, in name order.
    pub fn peers(&self) -> impl ExactSizeIterator<Item = &str> {
        self.peers.keys().map(String::as_str)
    }

    /// The last round's result or, before that, [`Options::model`]. Always `None` if the options
    /// had no model.
    pub fn model(&self) -> Option<&Model> {
        self.combiner.reference.as_ref().map(|reference| &reference.model)
    }

    #[doc(hidden)]
    pub fn combiner(&mut self) -> &mut Combiner {
        &mut self.combiner
    }
}
