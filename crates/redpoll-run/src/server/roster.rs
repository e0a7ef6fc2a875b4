//! Whom a round can call: the roster, or whoever is online, and clients by their names.

use std::sync::Arc;

use redpoll_sys::text;

use super::state::ServerCore;
use crate::policy::pick;
use crate::shares::share_of;
use crate::{Error, Phase, Result};

impl ServerCore {
    pub(super) fn index_of(&mut self, client: &str) -> Option<usize> {
        let (names, known) = (&self.start.plan.names, self.indices.len());
        self.indices.extend(names[known..].iter().cloned().zip(known..));
        self.indices.get(client).copied()
    }

    /// The indices from which clients are picked: the whole roster's or, if that is open, those of the
    /// workers that are there now. It `waits` until they are as many as the run wants.
    pub(super) fn available(&mut self, waits: bool) -> Result<Vec<usize>> {
        let plan = &self.start.plan;
        if !plan.is_open {
            return Ok((0..plan.names.len()).collect());
        }
        let least = if waits { plan.settings.clients.len() } else { 0 };
        let there = plan.wait_for_workers(self.tools.session.as_mut(), &[], least..=usize::MAX)?;
        let indices = there.unwrap_or_default().into_iter().map(|name| {
            self.index_of(&name).unwrap_or_else(|| {
                Arc::make_mut(&mut self.start.plan.names).push(name);
                self.start.plan.names.len() - 1
            })
        });
        Ok(indices.collect())
    }

    /// As `available`, but the same all through the round.
    pub(super) fn listed(&mut self) -> Result<Vec<usize>> {
        let listed = self.online.clone().map_or_else(|| self.available(true), Ok)?;
        self.online = self.start.plan.is_open.then(|| listed.clone());
        Ok(listed)
    }

    pub(super) fn names_of(&self, indices: Vec<usize>) -> Vec<String> {
        indices.into_iter().map(|index| self.start.plan.names[index].clone()).collect()
    }

    /// The clients that the built-in round would train with `fraction`, or else with the run's.
    pub(super) fn pick(&mut self, fraction: Option<f64>) -> Result<Vec<usize>> {
        self.check_no_lots("pick()")?;
        let fraction = fraction.unwrap_or(self.start.plan.settings.fraction);
        if fraction.is_nan() || fraction <= 0.0 || fraction > 1.0 {
            return Err(Error::Invalid(format!(
                "fraction must be above 0 and at most 1, not {fraction}"
            )));
        }
        let among = self.listed()?;
        let (plan, count) = (&self.start.plan, share_of(fraction, among.len()));
        let seed = (plan.settings.seed, self.start.number, Phase::Train.name());
        Ok(pick(seed, &plan.names, among, count))
    }

    /// The indices of `clients`, in order. Fails if one is unknown, or comes twice.
    pub(super) fn indices_of(&mut self, clients: &[&String]) -> Result<Vec<usize>> {
        if self.start.plan.is_open {
            self.listed()?;
        }
        let mut indices = Vec::with_capacity(clients.len());
        for client in clients {
            indices.push(self.index_of(client).ok_or_else(|| {
                let (client, known) =
                    (text::line(client), text::first_of(&self.start.plan.names, 10));
                Error::Invalid(format!(
                    "there is no client called {client}; the clients are {known}"
                ))
            })?);
        }
        indices.sort_unstable();
        match indices.windows(2).find(|two| two[0] == two[1]) {
            Some(twice) => {
                let client = text::line(&self.start.plan.names[twice[0]]);
                Err(Error::Invalid(format!("client {client} comes twice in one call")))
            }
            None => Ok(indices),
        }
    }
}
