//! The first phase of a call under privacy terms: calls the hooks, until enough replies have one form.

use std::collections::{BTreeMap, HashMap};

use redpoll_privacy::words::ReplyLayout;
use redpoll_sys::text;
use redpoll_worker::Score;
use redpoll_worker::client::save::Save;

use crate::policy::Success;
use crate::server::accept::refusal;
use crate::server::delivery::{CallSum, SumPart};
use crate::server::input::CallInput;
use crate::server::results::CallResults;
use crate::server::state::ServerCore;
use crate::{Error, Result};

/// The layout that most contributions have, and why each other can't be added to them. A tie goes to
/// the client that is first in the roster.
fn majority(sum: &CallSum) -> (ReplyLayout, Vec<(usize, String)>) {
    let mut counts = HashMap::<_, usize>::new();
    sum.contributions.values().for_each(|it| *counts.entry(&it.form).or_default() += 1);
    let Some(most) =
        sum.contributions.values().rev().map(|it| &it.form).max_by_key(|form| counts[form])
    else {
        return <_>::default();
    };
    let layout = sum.layouts[&most.1].clone();
    let others = sum.contributions.iter().filter(|(_, it)| it.form != *most).map(|(index, it)| {
        let how = sum.layouts[&it.form.1].difference_from(&layout);
        (*index, how.unwrap_or("it has another layout than the others".into()))
    });
    let others = others.collect();
    (layout, others)
}

impl ServerCore {
    /// Gives the layout, and each client's contribution.
    pub(super) fn collect_contributions(
        &mut self,
        input: &CallInput,
        results: &mut CallResults,
    ) -> Result<(ReplyLayout, BTreeMap<usize, SumPart>)> {
        while !input.named.as_ref().is_some_and(Vec::is_empty) {
            self.collect(input, results)?;
            let (scores, sum) =
                (&results.policy.results().scores, results.sum.get_or_insert_default());
            sum.contributions.retain(|index, _| scores.contains_key(index));
            let (layout, others) = majority(sum);
            if others.is_empty() {
                return Ok((layout, std::mem::take(&mut sum.contributions)));
            }
            for (index, how) in others {
                sum.contributions.remove(&index);
                results.policy.on_result(index, Err(format!("{}: {how}", refusal(input.phase))));
            }
        }
        Ok(<_>::default())
    }

    /// The clients that have succeeded by their names, each with the save that it has made.
    pub(super) fn succeeded(results: &CallResults) -> BTreeMap<String, Option<Save>> {
        let succeeded = results.policy.results().succeeded.iter();
        succeeded.map(|(index, save)| (results.names[*index].clone(), save.clone())).collect()
    }

    /// Gives `results` the clients that had `succeeded` before a crash. Those that `has_reply` did not sit out.
    pub(super) fn restore_successes(
        &mut self,
        results: &mut CallResults,
        succeeded: BTreeMap<String, Option<Save>>,
        has_reply: impl Fn(&str) -> bool,
    ) -> Result<()> {
        for (client, save) in succeeded {
            let score = has_reply(&client).then(|| Score::new(0));
            results.policy.on_result(self.index_in_round(&client)?, Ok(Success { score, save }));
        }
        Ok(())
    }

    /// The index of a `client` that the ledger names.
    pub(super) fn index_in_round(&mut self, client: &str) -> Result<usize> {
        self.index_of(client).ok_or_else(|| {
            Error::Invalid(format!(
                "round {} is under way with client {}, which the roster lacks: put it back, or give --abandon-round (abandon_round=True)",
                self.start.number,
                text::line(client)
            ))
        })
    }
}
