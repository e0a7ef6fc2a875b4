//! The strategies that a run's rounds aggregate with, and the state of each.

use std::collections::{BTreeMap, HashSet};

use redpoll_aggregate::{Combiner, Strategy};
use redpoll_tensor::{Dict, Key, Value};

use crate::{Error, Result, Settings};

pub(crate) struct RunStrategies {
    /// The run's own strategy. Its state has a file of its own.
    pub(crate) own: Combiner,
    own_text: String,
    buffers: Vec<String>,
    /// The others that a round hook has used, by their texts.
    others: BTreeMap<String, Combiner>,
    /// The saved state of others that have not been used since the run was resumed.
    pub(crate) saved: Dict,
    /// Those whose state has moved on in this round.
    stepped: HashSet<String>,
}

impl RunStrategies {
    pub(crate) fn new(Settings { strategy, buffers, .. }: &Settings) -> Self {
        Self {
            own: Combiner::for_run(strategy.clone(), buffers.clone()),
            own_text: strategy.to_string(),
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
        let text = strategy.to_string();
        if self.stepped.contains(&text) {
            return Err(Error::Invalid(format!(
                "{} keeps state, so it can aggregate only once in a round: give the other calls one that keeps none, such as fedavg",
                strategy.name()
            )));
        }
        if text != self.own_text && !self.others.contains_key(&text) {
            let mut combiner = Combiner::for_run(strategy.clone(), self.buffers.clone());
            if let Some(state) = self.saved.get(text.as_str()) {
                combiner.set_state(state.clone())?;
            }
            self.saved.shift_remove(text.as_str());
            self.others.insert(text.clone(), combiner);
        }
        let combiner = self.others.get_mut(&text).unwrap_or(&mut self.own);
        let result = step(combiner)?;
        if combiner.holds_state() {
            self.stepped.insert(text);
        } else {
            self.others.remove(&text);
        }
        Ok(result)
    }

    /// The state of each strategy but the run's own, by its text.
    pub(crate) fn state_of_others(&self) -> Dict {
        let used = self.others.iter().filter(|(_, combiner)| combiner.holds_state());
        let used = used.map(|(text, combiner)| (Key::from(text.as_str()), combiner.state()));
        let mut states: Dict = self.saved.clone().into_iter().chain(used).collect();
        states.sort_by_cached_key(|text, _: &Value| text.to_string());
        states
    }
}
