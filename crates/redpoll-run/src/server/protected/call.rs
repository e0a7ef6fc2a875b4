//! One call under privacy terms from its start to its sum. A replay takes over what the ledger has of it.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use redpoll_aggregate::{Update, buffers};
use redpoll_privacy::masking::CallLists;
use redpoll_privacy::noise::{ClientMechanism, ClientRelease};
use redpoll_privacy::words::{ListSum, ReplyLayout, ReplySum, WordSum};
use redpoll_sys::text;
use redpoll_tensor::Value;
use redpoll_worker::stages::EncodingScheme;

use crate::error::COORDINATOR;
use crate::privacy::{CallRecord, SavedLists};
use crate::server::delivery::{CallDelivery, CallSum, ProtectedCall, SumPart};
use crate::server::input::CallInput;
use crate::server::results::CallResults;
use crate::server::state::ServerCore;
use crate::{Error, Phase, Result};

/// The sum of words that have no masks, of which any `group` add up without an overflow.
fn unmasked_sum(contributions: BTreeMap<usize, SumPart>, group: usize) -> Result<WordSum> {
    let mut lists: Vec<ListSum> = Vec::new();
    for (number, contribution) in contributions.into_values().enumerate() {
        lists.resize_with(number / group + 1, ListSum::default);
        if let Value::Bytes(words) = contribution.words.get()? {
            lists[number / group].add(words, None);
        }
    }
    Ok(WordSum(lists))
}

impl ServerCore {
    /// Puts `input` under the run's terms, and draws its clients' lots.
    pub(in crate::server) fn begin_delivery(
        &mut self,
        input: &mut CallInput,
    ) -> Result<(Arc<ProtectedCall>, CallRecord)> {
        let (call, record) = self.begin_protected(input)?;
        let (call, plan) = (Arc::new(call), &self.start.plan);
        if let Some(rate) = plan.lot_rate() {
            let key = self.tools.privacy.key();
            let drawn = (0..plan.names.len())
                .filter(|index| key.draws(&plan.names[*index], call.place, rate));
            input.named = Some(drawn.collect());
        }
        input.delivery = CallDelivery::Protected(call.clone());
        Ok((call, record))
    }

    /// Makes the call that `begin_delivery` has begun. Its `results` get only a sum.
    pub(in crate::server) fn call_protected(
        &mut self,
        input: &CallInput,
        call: &ProtectedCall,
        mut record: CallRecord,
        results: &mut CallResults,
    ) -> Result<()> {
        results.policy.require(self.start.plan.terms.secure.map_or(0, |terms| terms.min));
        let update = match &call.encoding.scheme {
            EncodingScheme::Exact(encoding) => {
                self.add_up(input, call, results, &mut record).and_then(|found| {
                    let Some((layout, sum)) = found else { return Ok(None) };
                    self.tools.privacy.mark_done(&record);
                    Ok(Some(self.warn_of_gaps(encoding.decode(&layout, &sum)?, input.phase)))
                })
            }
            EncodingScheme::Clipped(mechanism) => {
                self.release(input, call, results, &mut record, mechanism)
            }
        };
        results.retention.reset();
        results.forget_derived();
        let sum = results
            .sum
            .insert(CallSum { is_noised: call.encoding.is_clipped(), ..CallSum::default() });
        update.map(|update| sum.update = update)
    }

    /// The layout and the sum of the clients' words, unless there are no replies or too few scores.
    fn add_up(
        &mut self,
        input: &CallInput,
        call: &ProtectedCall,
        results: &mut CallResults,
        record: &mut CallRecord,
    ) -> Result<Option<(ReplyLayout, WordSum)>> {
        let secure = self.start.plan.terms.secure;
        let saved = match record.lists.clone() {
            Some(_) if !call.is_at_sites => {
                return Err(Error::Invalid(format!(
                    "round {} is under way with real workers: go on with those, or give --abandon-round (abandon_round=True)",
                    self.start.number
                )));
            }
            Some(saved) => self.restore_lists(results, saved)?,
            None => {
                if call.is_at_sites {
                    // Without masks, the coordinator sees each site's release as soon as it has asked.
                    record.place = secure.is_none().then_some(call.place);
                    self.save_record(record, input.phase)?;
                }
                let (layout, contributions) = self.collect_contributions(input, results)?;
                let Some(terms) = secure else {
                    return Ok(Some((layout, unmasked_sum(contributions, usize::MAX)?)));
                };
                if contributions.len() < terms.min {
                    return Ok(None);
                } else if !call.is_at_sites {
                    return Ok(Some((layout, unmasked_sum(contributions, terms.group)?)));
                }
                let lists = CallLists::cut(
                    contributions.into_values().filter_map(|it| it.ticket).collect(),
                    &terms,
                );
                if let Some(short) =
                    lists.lists().iter().map(|list| list.0.len()).find(|len| *len < terms.min)
                {
                    let reason = format!(
                        "with group={} a list has {short} sites, and min is {}",
                        terms.group, terms.min
                    );
                    return Err(results.failed(reason, results.failures()));
                }
                let (layout, picked) = (layout.to_value(), results.policy.results().picked);
                SavedLists {
                    lists,
                    layout,
                    picked,
                    succeeded: <_>::default(),
                    failures: <_>::default(),
                }
            }
        };
        let layout = ReplyLayout::from_value(saved.layout.clone())?;
        let words = call.encoding.words(&layout);
        Ok(self.open_lists(input, call, results, record, saved, words)?.map(|sum| (layout, sum)))
    }

    /// Gives `results` what the first phase had brought before a crash.
    fn restore_lists(
        &mut self,
        results: &mut CallResults,
        saved: SavedLists,
    ) -> Result<SavedLists> {
        let listed: HashSet<_> = saved.lists.names().collect();
        results.policy.restore(saved.picked);
        self.restore_successes(results, saved.succeeded.clone(), |client| listed.contains(client))?;
        for (client, cause) in &saved.failures {
            self.index_of(client)
                .into_iter()
                .for_each(|index| results.policy.on_result(index, Err(cause.clone())));
        }
        Ok(saved)
    }

    fn warn_of_gaps(&mut self, ReplySum { update, incomplete }: ReplySum, phase: Phase) -> Update {
        if !incomplete.is_empty() {
            let (names, hook) = (text::some_of(&incomplete), phase.name());
            self.warn_once(&format!(
                "{hook}'s {names} is NaN or infinite at some clients, which its mean leaves out"
            ));
        }
        update
    }

    /// The noised mean of a `train`. It is stored and charged before any hook sees it.
    fn release(
        &mut self,
        input: &CallInput,
        call: &ProtectedCall,
        results: &mut CallResults,
        record: &mut CallRecord,
        mechanism: &ClientMechanism,
    ) -> Result<Option<Update>> {
        self.warn_of_buffers(input)?;
        let release = if record.is_done {
            let (release, succeeded) =
                self.tools.privacy.release(call.place, &mut self.start.privacy)?;
            self.restore_successes(results, succeeded, |_| true)?;
            release
        } else {
            let Some((_, sum)) = self.add_up(input, call, results, record)? else {
                return Ok(None);
            };
            let plan = &self.start.plan;
            let divisor = plan.lot_rate().map_or(results.policy.results().picked as f64, |rate| {
                rate * plan.names.len() as f64
            });
            if divisor == 0.0 {
                return Ok(None);
            }
            let sum = match plan.terms.are_applied_at_sites() {
                true => sum,
                false => {
                    let mut vector = sum.to_vector(mechanism.words())?;
                    self.tools.privacy.key().add_noise(
                        COORDINATOR,
                        call.place,
                        &call.request,
                        &mut vector,
                    )?;
                    WordSum::of(vector)
                }
            };
            let release = mechanism.release(&sum, divisor)?;
            self.tools.privacy.save_release(
                call.place,
                &release,
                Self::succeeded(results),
                &self.start.privacy,
            )?;
            (record.place, record.lists, record.is_done) = (Some(call.place), None, true);
            self.save_record(record, input.phase).map(|()| release)?
        };
        let ClientRelease { update, clip } = release;
        self.start.privacy.clip = Some(clip);
        Ok(Some(update))
    }

    fn warn_of_buffers(&mut self, input: &CallInput) -> Result<()> {
        let Some(model) = input.model.for_all() else { return Ok(()) };
        let (buffers, _) = buffers::find(model.layout(), &self.start.plan.settings.buffers)?;
        let floats = model
            .layout()
            .iter()
            .zip(buffers)
            .filter(|((_, spec), is_buffer)| *is_buffer && spec.dtype().is_float());
        let names: Vec<_> = floats.map(|((name, _), _)| name).collect();
        if !names.is_empty() {
            self.warn_once(&format!(
                "under privacy, buffers keep their first values: {}. Batch norm does not work so: use group norm or layer norm",
                text::some_of(&names)
            ));
        }
        Ok(())
    }
}
