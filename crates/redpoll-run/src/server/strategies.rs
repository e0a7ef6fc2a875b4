//! The strategies that a run's rounds aggregate with, and the state of each.
//!
//! State goes by a strategy's name, so a hook can change the options, such as a rate, from round to round.

use std::collections::{BTreeMap, HashSet};

use redpoll_aggregate::{Combiner, Strategy};
use redpoll_tensor::{Dict, Key, Value};

use crate::{Error, Result, Settings};

pub(crate) struct RunStrategies {
    /// The run's own strategy. Its state has a file of its own.
    pub(crate) own: Combiner,
    own_name: String,
    buffers: Vec<String>,
    /// The others that a round hook has used, by their names.
    others: BTreeMap<String, Combiner>,
    /// The saved state of others that have not been used since the run was resumed.
    pub(crate) saved: Dict,
    /// The strategies whose state has changed in this round.
    stepped: HashSet<String>,
}

impl RunStrategies {
    pub(crate) fn new(Settings { strategy, buffers, .. }: &Settings) -> Self {
        Self {
            own: Combiner::for_run(strategy.clone(), buffers.clone()),
            own_name: strategy.name().into(),
            buffers: buffers.clone(),
            others: BTreeMap::new(),
            saved: Dict::new(),
            stepped: HashSet::new(),
        }
    }

    pub(super) fn start_round(&mut self) {
        self.stepped.clear();
    }

    /// Has `step` use the combiner of `strategy`. Fails if that has state, and has stepped in this round.
    pub(super) fn step<T>(
        &mut self,
        strategy: &Strategy,
        step: impl FnOnce(&mut Combiner) -> redpoll_aggregate::Result<T>,
    ) -> Result<T> {
        let name = strategy.name();
        if self.stepped.contains(name) {
            return Err(Error::Invalid(format!(
                "{name} keeps state, so it can aggregate only once in a round: give the other calls one that keeps none, such as fedavg",
            )));
        }
        if name != self.own_name && !self.others.contains_key(name) {
            let mut combiner = Combiner::for_run(strategy.clone(), self.buffers.clone());
            if let Some(state) = self.saved.get(name) {
                combiner.take_over(state.clone())?;
            }
            self.saved.shift_remove(name);
            self.others.insert(name.into(), combiner);
        }
        let combiner = self.others.get_mut(name).unwrap_or(&mut self.own);
        let result = combiner.with_options_of(strategy, step)?;
        if combiner.holds_state() {
            self.stepped.insert(name.into());
        } else {
            self.others.remove(name);
        }
        Ok(result)
    }

    /// The state of each strategy but the run's own, by its name.
    pub(crate) fn state_of_others(&self) -> Dict {
        let used = self.others.iter().filter(|(_, combiner)| combiner.holds_state());
        let used = used.map(|(name, combiner)| (Key::from(name.as_str()), combiner.state()));
        let mut states: Dict = self.saved.clone().into_iter().chain(used).collect();
        states.sort_by_cached_key(|name, _: &Value| name.to_string());
        states
    }
}
