//! The policy on a virtual clock.

use std::time::{Duration, Instant};

use redpoll_aggregate::Strategy;
use redpoll_tensor::Value;
use redpoll_worker::{Fault, Outcome, Score};

use super::NextStep::{CutOff, Done, Fail, ListAvailable, Retry, Start, Wait};
use super::{CallPolicy, CallRules, Goal, NextStep, Success};

const SECOND: Duration = Duration::from_secs(1);

fn rules() -> CallRules {
    CallRules {
        goal: Goal::Updates { strategy: Strategy::default(), may_be_empty: false },
        seed: (0, 1, "train"),
        fraction: 1.0,
        quorum: 1.0,
        deadline: None,
        retries: 0,
        is_open: false,
    }
}

/// Stands in for the server, with a roster of ten.
struct Driver {
    policy: CallPolicy,
    now: Instant,
    held_up: Option<(usize, Instant)>,
}

impl Driver {
    /// Starts the first try with the first `online` clients available, and gives whom it calls.
    fn start(rules: CallRules, online: usize) -> (Self, Vec<usize>) {
        let mut driver =
            Self { policy: CallPolicy::new(rules), now: Instant::now(), held_up: None };
        let Start(picked) = driver.list((0..online).collect()) else { panic!("nobody is called") };
        (driver, picked)
    }

    fn step(&mut self) -> NextStep {
        let names: Vec<_> = (0..10).map(|index| index.to_string()).collect();
        let step = self.policy.next_step(&names, self.now);
        match &step {
            Start(clients) => self.policy.on_started(clients, self.now),
            CutOff(clients, cause) => {
                clients
                    .iter()
                    .for_each(|client| self.policy.on_result(*client, Err(cause.clone())));
            }
            _ => {}
        }
        step
    }

    fn list(&mut self, available: Vec<usize>) -> NextStep {
        assert_eq!(self.step(), ListAvailable);
        self.policy.on_available(available);
        self.step()
    }

    /// Gives "again", "ok" or the cause of the failure. The value `None` sits the round out.
    fn reply(&mut self, client: usize, outcome: Outcome) -> String {
        let held_up = self.held_up.filter(|(whose, _)| *whose == client).map(|(_, until)| until);
        let Some(result) = self.policy.on_reply(client, outcome, self.now, self.now, held_up)
        else {
            return "again".into();
        };
        let success =
            |value| Success { score: (value != Value::None).then(|| Score::new(1)), save: None };
        let result = result.map(success).map_err(|fault| fault.detail);
        let shown = result.as_ref().map_or_else(String::clone, |_| "ok".into());
        self.policy.on_result(client, result);
        shown
    }

    fn succeed(&mut self, clients: &[usize]) {
        for client in clients {
            assert_eq!(self.reply(*client, Outcome::Returned(true.into())), "ok");
        }
    }

    fn fail(&mut self, client: usize) {
        assert_eq!(self.reply(client, Outcome::Raised(Fault::new("KeyError", "no x"))), "no x");
    }

    /// Polls in vain once a second.
    fn wait(&mut self, seconds: u32, are_all_absent: bool) -> NextStep {
        for _ in 0..seconds {
            self.now += SECOND;
            let held_up = |client| self.held_up.filter(|it| it.0 == client).map(|it| it.1);
            self.policy.on_silence(self.now, self.now, || are_all_absent, held_up);
        }
        self.step()
    }
}

#[test]
fn a_crash_or_a_lack_of_memory_is_forgiven_once_and_an_exception_never() {
    let (mut driver, _) = Driver::start(rules(), 4);
    let crash = || Outcome::Crashed("signal 9".into());
    let no_memory = || Outcome::Raised(Fault::new("MemoryError", "full"));
    assert_eq!([driver.reply(0, crash()), driver.reply(1, crash())], ["again"; 2]);
    driver.succeed(&[0]);
    assert_eq!(driver.reply(1, crash()), "its process crashed twice: signal 9");
    driver.fail(2);
    assert_eq!([(); 2].map(|()| driver.reply(3, no_memory())), ["again", "full"]);
    assert_eq!(driver.step(), Fail("1 of 4 clients succeeded, and the quorum is 4".into()));
}

#[test]
fn the_deadline_runs_neither_for_a_call_that_is_held_up_nor_while_the_coordinator_is_suspended() {
    let (mut driver, _) =
        Driver::start(CallRules { deadline: Some(10 * SECOND), quorum: 0.5, ..rules() }, 4);
    driver.held_up = Some((1, driver.now + 7 * SECOND));
    assert_eq!(driver.wait(4, false), Wait(6 * SECOND));
    driver.now += 100 * SECOND;
    assert_eq!(driver.wait(1, false), Wait(5 * SECOND));
    driver.succeed(&[0]);
    driver.held_up = Some((1, driver.now + 2 * SECOND));
    assert_eq!(driver.wait(5, false), Wait(7 * SECOND));
    assert_eq!(driver.reply(2, Outcome::Returned(Value::None)), "it missed the deadline of 10 s");
    driver.succeed(&[1]);
    assert_eq!(driver.wait(7, false), CutOff(vec![3], "it missed the deadline of 10 s".into()));
    assert_eq!(driver.step(), Done);
}

#[test]
fn an_absent_worker_is_waited_for_only_while_it_can_make_the_quorum() {
    let absent = |clients: &[usize]| CutOff(clients.into(), "its worker is not there".into());
    let (mut driver, _) = Driver::start(CallRules { quorum: 0.5, ..rules() }, 4);
    driver.succeed(&[0]);
    assert!(matches!(driver.wait(1000, true), Wait(_)));
    driver.succeed(&[1]);
    assert!(matches!(driver.wait(1, false), Wait(_)));
    assert_eq!(driver.wait(1, true), absent(&[2, 3]));

    let (mut driver, _) = Driver::start(rules(), 2);
    driver.fail(0);
    assert_eq!(driver.wait(1, true), absent(&[1]));

    let (mut driver, _) = Driver::start(CallRules { goal: Goal::Scores, ..rules() }, 1);
    assert_eq!([driver.wait(1, true), driver.step()], [absent(&[0]), Done]);
}

#[test]
fn a_fixed_roster_tries_again_those_that_failed_with_growing_pauses() {
    let (mut driver, picked) =
        Driver::start(CallRules { fraction: 0.3, retries: 4, ..rules() }, 10);
    let [a, b, unlucky] = picked[..] else { panic!("{picked:?}") };
    driver.succeed(&[a, b]);
    let reason = || "2 of 3 clients succeeded, and the quorum is 3".to_owned();
    for millis in [0, 0, 250, 500] {
        driver.fail(unlucky);
        assert_eq!(driver.step(), Retry(reason(), Duration::from_millis(millis)));
        assert_eq!(driver.list((0..10).collect()), Start(vec![unlucky]));
    }
    driver.fail(unlucky);
    assert_eq!(driver.step(), Fail(reason()));
}

#[test]
fn an_open_roster_prefers_new_clients_and_shrinks_to_those_that_are_online() {
    let (mut driver, _) = Driver::start(CallRules { is_open: true, retries: 2, ..rules() }, 3);
    driver.succeed(&[0, 1]);
    driver.fail(2);
    assert!(matches!(driver.step(), Retry(..)));
    assert_eq!(driver.list(vec![0, 1, 2, 7]), Start(vec![7]));
    assert!(matches!([driver.wait(1, true), driver.step()], [CutOff(..), Retry(..)]));
    assert_eq!(driver.list(vec![0, 1]), Done);
    // An update that is refused now gets the try that was not needed.
    driver.policy.on_result(1, Err("it lies far from the rest".into()));
    assert_eq!(driver.step(), Start(vec![1]));
}

#[test]
fn clients_that_sat_out_are_asked_again_if_updates_are_lacking() {
    let (mut driver, _) = Driver::start(CallRules { retries: 1, ..rules() }, 2);
    assert_eq!(
        [0, 1].map(|client| driver.reply(client, Outcome::Returned(Value::None))),
        ["ok"; 2]
    );
    assert_eq!(
        driver.step(),
        Retry("every client that succeeded sat it out".into(), Duration::ZERO)
    );
    assert_eq!(driver.list(vec![0, 1]), Start(vec![0, 1]));
}
