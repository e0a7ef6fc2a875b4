//! The model that a run has sent to its clients: their updates are checked and measured against it.

use redpoll_tensor::Model;

use crate::pass::Pass;
use crate::reference::Reference;
use crate::strategies::fedbuff::{self, UpdateStart};
use crate::{Label, Result, Strategy, Update, buffers, kernel, strategies, survey, threads};

/// A model whose values have been checked.
#[derive(Clone)]
pub struct Baseline(pub(crate) Reference);

impl Baseline {
    /// Fails if `model` holds a NaN, or is not named tensors.
    pub fn new(model: Model) -> Result<Self> {
        model.check_tensors()?;
        Reference::new(Label::Model, model).scanned(kernel::fastest()).map(Self)
    }

    /// The baseline for updates that did not all start from one model: the first update. A strategy
    /// is then given no model.
    pub fn of_update(first: &Update) -> Result<Self> {
        Reference::new(first.client_label(), first.model.clone())
            .scanned(kernel::fastest())
            .map(Self)
    }

    /// This baseline as a model that clients can be sent, even if it came from [`Baseline::of_update`].
    pub fn into_sent(mut self) -> Self {
        self.0.label = Label::Model;
        self
    }

    /// The model.
    pub fn model(&self) -> &Model {
        &self.0.model
    }

    /// Checks the update of `client`, and gives its tensors in the order and form of this model.
    pub fn check(&self, client: &str, update: Model) -> Result<Model> {
        let peer = self.0.pair(Label::Peer(client.into()), &Update::new(update, 1))?;
        self.0.check_values(kernel::fastest(), &peer)?;
        Ok(self.model().with_data(peer.data))
    }

    /// Why `strategy` can't use the checked `update`, if the update lacks a metric or an extra that
    /// the strategy needs.
    pub fn lack_of(&self, update: &Update, strategy: &Strategy) -> Result<Option<String>> {
        let peer = self.0.pair(update.client_label(), update)?;
        Ok(strategies::check_peer(strategy, self.model(), &peer)
            .err()
            .map(|bad| bad.cause().into()))
    }

    /// This model, moved by FedBuff's mean of the checked `updates`, each of which has its own start.
    /// `patterns` name more buffers.
    pub fn moved_by(
        &self,
        updates: &[Update],
        starts: &[UpdateStart<'_>],
        patterns: &[String],
    ) -> Result<Model> {
        let (peers, layout) = (self.0.pair_clients(updates)?, self.model().layout());
        let pass = Pass {
            reference: &self.0,
            peers: &peers.iter().collect::<Vec<_>>(),
            checked: true,
            backend: kernel::fastest(),
            threads: threads::count(None, layout.bytes().saturating_mul(peers.len())),
            one_allocation: true,
            distances: None,
        };
        Ok(self.model().with_data(fedbuff::mean(
            pass,
            starts,
            &buffers::find(layout, patterns)?.0,
        )?))
    }

    /// The Euclidean distance of each of the checked `updates` from this model.
    pub fn distances(&self, updates: &[&Model]) -> Result<Vec<f64>> {
        let updates: Vec<_> = updates.iter().map(|update| update.data()).collect();
        survey::distances(self.model(), &updates)
    }

    /// The indices of the checked `updates` that lie extremely far from this model.
    pub fn outliers(&self, updates: &[&Model]) -> Result<Vec<usize>> {
        Ok(survey::outliers(&self.distances(updates)?))
    }
}
