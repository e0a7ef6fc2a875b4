//! The second and third phase of a secure call: real sites upload for their lists, and then open them.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use redpoll_privacy::Digest;
use redpoll_privacy::masking::{CallLists, StreamKey, TicketList};
use redpoll_privacy::words::{ListSum, WordSum};
use redpoll_sys::interrupt;
use redpoll_sys::notice::Notices;
use redpoll_tensor::{Data, Value, record};
use redpoll_worker::client::details::{MASK, OPEN};
use redpoll_worker::client::protected::{MaskRequest, OpenRequest};

use crate::Result;
use crate::error::describe_failures;
use crate::policy::{CallPolicy, CallRules, Goal};
use crate::privacy::{CallRecord, SavedLists};
use crate::server::delivery::{CallDelivery, ProtectedCall, StepCall};
use crate::server::input::CallInput;
use crate::server::results::CallResults;
use crate::server::state::ServerCore;

/// The time between two requests to a site that must open.
const PAUSE: Duration = Duration::from_millis(200);
const ABANDON: &str = "--abandon-round (abandon_round=True)";

/// What the sites have sent so far, by their names.
#[derive(Default)]
struct Gathered {
    /// Each with the hash of the list that it is for.
    uploads: HashMap<String, (Digest, Data)>,
    keys: HashMap<String, StreamKey>,
}

/// A request, for each list that lacks answers to it, and the sites that owe them.
type StepRequests = Vec<(Value, Vec<String>)>;

/// One `mask` or `open`, for the sites that have yet to answer it.
struct SiteStep {
    function: &'static str,
    requests: StepRequests,
    /// The length of each answer.
    bytes: usize,
    /// Absent sites are waited for only while more than this many have not answered.
    spare: usize,
}

impl Gathered {
    /// What is to be asked next: nothing once all lists are open.
    fn next_step(
        &mut self,
        record: &CallRecord,
        lists: &CallLists,
    ) -> Option<(&'static str, StepRequests)> {
        let (round, id) = (record.id.round, &record.id);
        let digests: Vec<_> = lists.lists().iter().map(TicketList::digest).collect();
        let owing = |has: &dyn Fn(&str, &Digest) -> bool,
                     request: &dyn Fn(&TicketList, &Digest) -> Value| {
            let owed = lists.lists().iter().zip(&digests).filter_map(|(list, digest)| {
                let names: Vec<_> =
                    list.names().filter(|name| !has(name, digest)).map(String::from).collect();
                (!names.is_empty()).then(|| (request(list, digest), names))
            });
            Some(owed.collect::<Vec<_>>()).filter(|it| !it.is_empty())
        };
        // An upload for a list that has since changed stays masked for good.
        self.uploads.retain(|_, (list, _)| digests.contains(list));
        let masks = owing(&|name, _| self.uploads.contains_key(name), &|list, _| {
            record::to_value(&MaskRequest { round, id: id.clone(), list: list.clone() })
        });
        let keys = || {
            owing(&|name, _| self.keys.contains_key(name), &|_, list| {
                record::to_value(&OpenRequest { round, id: id.clone(), list: list.clone() })
            })
        };
        masks.map(|it| (MASK, it)).or_else(|| keys().map(|it| (OPEN, it)))
    }

    fn sum_of(&self, list: &TicketList) -> ListSum {
        let mut sum = ListSum::default();
        list.names()
            .for_each(|name| sum.add(self.uploads[name].1.clone(), self.keys.get(name).cloned()));
        sum
    }
}

impl ServerCore {
    /// Has the `saved` lists uploaded and opened, and gives their sum of so many `words`. It is `None`
    /// if a round's evaluation has lost too many sites.
    pub(super) fn open_lists(
        &mut self,
        input: &CallInput,
        call: &ProtectedCall,
        results: &mut CallResults,
        record: &mut CallRecord,
        mut saved: SavedLists,
        words: usize,
    ) -> Result<Option<WordSum>> {
        let (mut gathered, mut notices) =
            (Gathered::default(), Notices::new(self.start.plan.notify.clone()));
        let min = self.start.plan.terms.secure.map_or(0, |terms| terms.min);
        let mut has_changed = record.lists.is_none();
        loop {
            let step = gathered.next_step(record, &saved.lists);
            if matches!(step, Some((OPEN, _))) && !saved.lists.is_opening() {
                saved.lists.begin_opening();
                record.place = call.encoding.is_clipped().then_some(call.place);
                has_changed = true;
            }
            if std::mem::take(&mut has_changed) {
                (saved.succeeded, saved.failures) = (Self::succeeded(results), results.failures());
                record.lists = Some(saved.clone());
                self.save_record(record, input.phase)?;
            }
            let (spare, is_opening) = (results.policy.results().spare(), saved.lists.is_opening());
            let (is_open, failures) = match step {
                Some((function, requests)) => {
                    let spare = match saved.lists.lists() {
                        _ if is_opening => usize::MAX,
                        [only] => spare.min(only.0.len().saturating_sub(min)),
                        _ => spare,
                    };
                    let bytes = if function == MASK { 8 * words } else { size_of::<StreamKey>() };
                    let step = SiteStep { function, requests, bytes, spare };
                    (false, self.ask_sites(input, results, step, &saved.lists, &mut gathered)?)
                }
                None => (true, spoilt_lists(&saved.lists, &gathered, words)?),
            };
            if failures.is_empty() && is_open {
                return Ok(Some(WordSum(
                    saved.lists.lists().iter().map(|list| gathered.sum_of(list)).collect(),
                )));
            } else if failures.is_empty() {
                continue;
            }

            let mut shorter = saved.lists.clone();
            let others = shorter.take_out(|name| failures.contains_key(name), min);
            let is_enough = !shorter.lists().is_empty() && failures.len() + others.len() <= spare;
            if !is_enough && is_open {
                return Err(results.failed(
                    format!("its sum is spoilt. To run the round again, give {ABANDON}"),
                    failures,
                ));
            } else if !is_enough && is_opening {
                // The next sum could be compared with this one, should the missing key come late.
                let (subject, causes) = (&results.subject, describe_failures(&failures));
                notices.say(format!("{subject} waits for the sites that must open its sum. If one is gone for good, start the run with {ABANDON}{causes}"));
                interrupt::sleep(PAUSE)?;
                continue;
            }
            let reason = match shorter.lists().is_empty() {
                true => format!(
                    "its sum has only {} of the {min} sites that min asks for",
                    others.len()
                ),
                false => format!(
                    "{} sites were lost in masking, and the quorum allows {spare}",
                    failures.len() + others.len()
                ),
            };
            if !is_enough {
                // The next attempt at the round gathers new tickets, since other sites may be there by
                // then.
                record.lists = None;
                self.save_record(record, input.phase)?;
            }
            for (client, cause) in failures {
                results.refuse(self.index_in_round(&client)?, cause);
            }
            if !is_enough && !results.policy.results().is_optional() {
                return Err(results.failed(reason, results.failures()));
            }
            for client in others {
                results
                    .refuse(self.index_in_round(&client)?, "its list has lost other sites".into());
            }
            if !is_enough {
                return Ok(None);
            }
            (saved.lists, has_changed) = (shorter, true);
        }
    }

    /// Sends the requests of `step`, adds the answers to `gathered`, and gives the failures.
    fn ask_sites(
        &mut self,
        input: &CallInput,
        results: &mut CallResults,
        SiteStep { function, requests, bytes, spare }: SiteStep,
        lists: &CallLists,
        gathered: &mut Gathered,
    ) -> Result<BTreeMap<String, String>> {
        let mut shared = HashMap::new();
        for (request, names) in requests {
            let request = Arc::new(request);
            for name in names {
                shared.insert(self.index_in_round(&name)?, request.clone());
            }
        }
        let mut named: Vec<_> = shared.keys().copied().collect();
        named.sort_unstable();
        let needed = named.len().saturating_sub(spare);
        let rules = CallRules {
            goal: if needed == 0 {
                Goal::Scores
            } else {
                Goal::Updates { strategy: <_>::default(), may_be_empty: true }
            },
            fraction: 1.0,
            quorum: needed as f64 / named.len() as f64,
            is_open: false,
            ..results.policy.rules().clone()
        };
        let step =
            input.followed_by(CallDelivery::Step(StepCall { function, shared, bytes }), named);
        // The step has a policy of its own, and shares all else with its call.
        let policy = std::mem::replace(&mut results.policy, CallPolicy::new(rules));
        let collected = self.collect(&step, results);
        let failures = results.failures();
        results.policy = policy;
        collected?;

        let list_of = lists
            .lists()
            .iter()
            .flat_map(|list| list.names().zip(std::iter::repeat(list.digest())));
        let list_of: HashMap<_, _> = list_of.collect();
        for (index, answer) in
            std::mem::take(&mut results.sum.get_or_insert_default().contributions)
        {
            let (name, answer) = (results.names[index].clone(), answer.words.get()?);
            match answer {
                Value::Bytes(upload) if function == MASK => {
                    drop(gathered.uploads.insert(name.clone(), (list_of[&*name].clone(), upload)))
                }
                key => drop(gathered.keys.insert(name, record::from_value(key)?)),
            }
        }
        let doing = if function == MASK { "masking" } else { "opening" };
        Ok(failures
            .into_iter()
            .map(|(client, cause)| (client, format!("in {doing}: {cause}")))
            .collect())
    }
}

/// The sites of the opened lists whose check words don't add up to zero.
fn spoilt_lists(
    lists: &CallLists,
    gathered: &Gathered,
    words: usize,
) -> Result<BTreeMap<String, String>> {
    let mut spoilt = BTreeMap::new();
    for list in lists.lists() {
        if !gathered.sum_of(list).is_intact(words)? {
            spoilt.extend(
                list.names()
                    .map(|name| (name.into(), "the masks of its list do not cancel".into())),
            );
        }
    }
    Ok(spoilt)
}
