//! The queue on a virtual clock, beside a model that searches everything at each step.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

#[derive(Clone, Debug)]
enum Event {
    Join { name: u8, kind: u8 },
    Leave(usize),
    QueuedRequest(LeaseTerms),
    Release(usize),
    Wait(u64),
}

fn event() -> impl Strategy<Value = Event> {
    let wanted = prop_oneof![
        Just(WorkerFilter::Any),
        (0..3u8).prop_map(|kind| WorkerFilter::Key(format!("kind {kind}"))),
        (0..5u8).prop_map(|name| WorkerFilter::Key(format!("name {name}"))),
        (0..5u8).prop_map(|name| WorkerFilter::Name(format!("name {name}"))),
        Just(WorkerFilter::Name("kind 0".into())),
    ];
    let time = || proptest::option::of((0..20u64).prop_map(Duration::from_secs));
    let terms =
        (wanted, -1..2, time(), time()).prop_map(|(wanted, priority, timeout, lease_timeout)| {
            LeaseTerms { wanted, priority, timeout, lease_timeout }
        });
    prop_oneof![
        2 => (0..5u8, 0..2u8).prop_map(|(name, kind)| Event::Join { name, kind }),
        1 => any::<usize>().prop_map(Event::Leave),
        5 => terms.prop_map(Event::QueuedRequest),
        3 => any::<usize>().prop_map(Event::Release),
        2 => (0..8u64).prop_map(Event::Wait),
    ]
}

#[derive(Default)]
struct ReferenceQueue {
    /// Each with its name and kind. One that is released goes to the end.
    workers: Vec<(WorkerId, String, String)>,
    /// The oldest first.
    requests: Vec<(RequestId, LeaseTerms, Option<WorkerId>, Option<Time>)>,
    effects: Vec<(RequestId, Effect)>,
}

impl ReferenceQueue {
    fn meeting(&self, wanted: &WorkerFilter) -> Vec<WorkerId> {
        let meeting = self.workers.iter().filter(|(_, name, kind)| match wanted {
            WorkerFilter::Any => true,
            WorkerFilter::Key(key) => key == name || key == kind,
            WorkerFilter::Name(key) => key == name,
        });
        meeting.map(|worker| worker.0).collect()
    }

    fn serve(&mut self, now: Time) {
        let mut order: Vec<_> = (0..self.requests.len()).collect();
        order.sort_by_key(|entry| Reverse(self.requests[*entry].1.priority));
        for entry in order {
            let (id, terms, lease, _) = self.requests[entry].clone();
            let is_free = |id: &WorkerId| self.requests.iter().all(|other| other.2 != Some(*id));
            if let (None, Some(worker)) =
                (lease, self.meeting(&terms.wanted).into_iter().find(is_free))
            {
                let end = terms.lease_timeout.map(|timeout| now + timeout);
                self.requests[entry] = (id, terms, Some(worker), end);
                self.effects.push((id, Effect::Granted(worker)));
            }
        }
    }

    fn release(&mut self, entry: usize, now: Time) {
        let (_, _, lease, _) = self.requests.remove(entry);
        self.workers.sort_by_key(|worker| Some(worker.0) == lease);
        self.serve(now);
    }

    fn why(&self, entry: usize) -> Option<WaitReason> {
        let (id, terms, lease, _) = &self.requests[entry];
        let ahead = self.requests.iter().filter(|(other_id, other, lease, _)| {
            lease.is_none()
                && other.wanted == terms.wanted
                && (-other.priority, other_id) < (-terms.priority, id)
        });
        let why = WaitReason { workers: self.meeting(&terms.wanted).len(), ahead: ahead.count() };
        lease.is_none().then_some(why)
    }

    fn tick(&mut self, now: Time) {
        let due = |model: &Self| {
            let ends =
                model.requests.iter().enumerate().filter_map(|(entry, r)| Some((r.3?, entry)));
            ends.filter(|(end, _)| *end <= now).min()
        };
        while let Some((_, entry)) = due(self) {
            let effect = self.why(entry).map_or(Effect::LeaseRanOut, Effect::WaitedTooLong);
            self.effects.push((self.requests[entry].0, effect));
            self.release(entry, now);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn it_does_what_a_plain_search_does(events in proptest::collection::vec(event(), 0..150)) {
        let (mut queue, mut model, mut now) = (Queue::default(), ReferenceQueue::default(), Time::ZERO);
        for event in events {
            match event {
                Event::Join { name, kind } => {
                    let (name, kind) = (format!("name {name}"), format!("kind {kind}"));
                    model.workers.push((queue.on_join(Some(&name), Some(&kind), now), name, kind));
                }
                Event::Leave(pick) if !model.workers.is_empty() => {
                    let (id, ..) = model.workers.remove(pick % model.workers.len());
                    queue.on_leave(id);
                    let lost = model.requests.extract_if(.., |request| request.2 == Some(id));
                    model.effects.extend(lost.map(|request| (request.0, Effect::WorkerLeft)));
                }
                Event::QueuedRequest(terms) => {
                    let end = terms.timeout.map(|timeout| now + timeout);
                    model.requests.push((queue.on_request(terms.clone(), now), terms, None, end));
                }
                Event::Release(pick) if !model.requests.is_empty() => {
                    let entry = pick % model.requests.len();
                    // The second release is that of a user whose lease has just run out.
                    (0..2).for_each(|_| queue.on_release(model.requests[entry].0, now));
                    model.release(entry, now);
                }
                Event::Wait(seconds) => {
                    now += Duration::from_secs(seconds);
                    queue.on_tick(now);
                    model.tick(now);
                }
                Event::Leave(_) | Event::Release(_) => {}
            }
            model.serve(now);
            prop_assert_eq!(queue.effects(), std::mem::take(&mut model.effects));
            prop_assert_eq!(queue.requests().count(), model.requests.len());
            for (entry, request) in model.requests.iter().enumerate() {
                prop_assert_eq!(queue.why(request.0), model.why(entry));
            }
            prop_assert!(queue.wait_lists.values().all(|list| list.free.is_empty() || list.waiting.is_empty()));
        }
        model.requests.iter().for_each(|request| queue.on_release(request.0, now));
        model.workers.iter().for_each(|worker| queue.on_leave(worker.0));
        prop_assert_eq!((queue.wait_lists.len(), queue.ends.len(), queue.waiting), (0, 0, 0));
    }
}

#[test]
fn a_full_queue_refuses_only_those_that_would_wait() {
    let mut queue = Queue::default();
    let ask = |queue: &mut Queue, kind: &str| {
        let terms = LeaseTerms {
            wanted: WorkerFilter::Key(kind.into()),
            priority: 0,
            timeout: None,
            lease_timeout: None,
        };
        queue.on_request(terms, Time::ZERO);
        queue.effects().pop().map(|(_, effect)| effect)
    };
    let worker = queue.on_join(None, Some("here"), Time::ZERO);
    assert!((0..MAX_WAITING).all(|_| ask(&mut queue, "absent").is_none()));
    assert_eq!(ask(&mut queue, "absent"), Some(Effect::QueueIsFull));
    assert_eq!(ask(&mut queue, "here"), Some(Effect::Granted(worker)));
}
