//! A lying coordinator against the sites' rules. Elimination on all that it has gathered shows which
//! combinations of updates it can compute: only the allowed sums, and more once a rule is taken out.

use std::collections::{BTreeMap, BTreeSet};

use super::rules::{SiteRule, TAKEN_OUT};
use super::*;
use crate::bytes::{ByteArray, Digest};
use crate::error::Result;
use crate::keystream::RandomWords;
use crate::terms::{CallKind, PrivacyTerms, SecureTerms, SitePolicy};

/// The site that sides with the coordinator.
const COLLUDER: &str = "z";
const PRIME: i64 = 1_000_003;

/// What the coordinator asks of a site. Any `model` or `state` but 0 is crafted so that it knows the update.
#[derive(Clone, Copy)]
struct MockRequest {
    run: u8,
    round: u64,
    number: u64,
    model: u8,
    state: u8,
    min: usize,
}

impl MockRequest {
    fn id(&self) -> CallId {
        CallId {
            run: self.run.to_string(),
            branch: String::new(),
            round: self.round,
            number: self.number,
        }
    }

    fn terms(&self) -> SecureTerms {
        SecureTerms { min: self.min, colluders: 1, group: 64, precision: 28 }
    }
}

struct MockSite {
    policy: SitePolicy,
    held: Vec<(MockRequest, HeldTicket)>,
    openings: BTreeMap<u8, Openings>,
}

/// An unknown: a mask's key or an honest site's update. Masks sort first, so they are eliminated first.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Unknown {
    Mask(StreamKey),
    Update(String, Option<(u8, u64, u64)>),
}

type Equation = BTreeMap<Unknown, i64>;

struct MockWorld {
    sites: BTreeMap<String, MockSite>,
    call: MockRequest,
    random: RandomWords,
    /// The tickets whose secrets the coordinator has.
    own: Vec<HeldTicket>,
    equations: Vec<Equation>,
    /// Whether a site has the same update in each call, as where training repeats.
    repeats: bool,
}

fn signer(name: &str) -> SigningKey {
    SigningKey::new(&crate::FieldHasher::new("mock").bytes(name).digest())
}

impl MockWorld {
    /// Honest sites with these names and `--require-secure`, and the colluder.
    fn new(honest: &[(&str, &str)], min: usize, seed: u8) -> Self {
        let mut peers = Peers::default();
        for name in honest.iter().map(|(name, _)| *name).chain([COLLUDER]) {
            peers.add(name, signer(name).public()).unwrap();
        }
        let site = |(name, floor): &(&str, &str)| {
            let policy = SitePolicy {
                peers: Some(peers.clone()),
                require_secure: floor.parse().ok(),
                ..<_>::default()
            };
            (name.to_string(), MockSite { policy, held: Vec::new(), openings: BTreeMap::new() })
        };
        Self {
            sites: honest.iter().map(site).collect(),
            call: MockRequest { run: 0, round: 1, number: 1, model: 0, state: 0, min },
            random: RandomWords::new(&ByteArray([seed; 16])),
            own: Vec::new(),
            equations: Vec::new(),
            repeats: honest.iter().any(|(_, floor)| *floor == "min=all"),
        }
    }

    fn alike(names: &str, floor: &str, min: usize) -> Self {
        Self::new(&names.split(' ').map(|name| (name, floor)).collect::<Vec<_>>(), min, 0)
    }

    fn issue(&mut self, name: &str, key: &SigningKey, floor: Floor) -> HeldTicket {
        let mut secret = || ByteArray(std::array::from_fn(|_| self.random.word() as u8));
        let (secrets, call) = (TicketSecrets { exchange: secret(), mask: secret() }, self.call);
        let request = crate::FieldHasher::new("mock")
            .number(call.model.into())
            .number(call.min as u64)
            .digest();
        let (layout, history) = (Digest::default(), ByteArray([call.state; 32]));
        let claims =
            TicketClaims { call: call.id(), name: name.into(), request, layout, history, floor };
        HeldTicket::issue(claims, call.terms(), secrets, key)
    }

    /// A ticket of the coordinator's own making, signed by the key of `signed_by`.
    fn forge(&mut self, name: &str, signed_by: &str) -> Ticket {
        let held = self.issue(name, &signer(signed_by), self.sites["a"].policy.floor());
        self.own.push(held.clone());
        held.ticket
    }

    fn admit(&self, name: &str, is_protected: bool) -> Result<()> {
        let terms = PrivacyTerms { secure: Some(self.call.terms()), privacy: None };
        self.sites[name].policy.admit_call(&terms, CallKind { trains: true, is_protected })
    }

    fn update_of(&self, name: &str, call: MockRequest) -> Equation {
        let which = (!self.repeats).then_some((call.run, call.round, call.number));
        let is_secret = call.model == 0 && call.state == 0;
        is_secret.then(|| (Unknown::Update(name.into(), which), 1)).into_iter().collect()
    }

    fn ask_plainly(&mut self, name: &str) -> Result<()> {
        self.admit(name, false).map(|()| self.equations.push(self.update_of(name, self.call)))
    }

    fn ticket(&mut self, name: &str) -> Result<Ticket> {
        if name == COLLUDER {
            return Ok(self.forge(name, name));
        }
        self.admit(name, true)?;
        let (call, site) = (self.call, self.sites.get_mut(name).unwrap());
        if let Some((_, held)) = site.held.iter().find(|(it, _)| it.id() == call.id()) {
            return Ok(held.ticket.clone());
        }
        site.openings.entry(call.run).or_default().check_new(&call.id())?;
        let floor = site.policy.floor();
        let held = self.issue(name, &signer(name), floor);
        self.sites.get_mut(name).unwrap().held.push((call, held.clone()));
        Ok(held.ticket)
    }

    fn tickets(&mut self, names: &str) -> Result<Vec<Ticket>> {
        names.split(' ').map(|name| self.ticket(name)).collect()
    }

    /// What the honest site `name` holds for the current call.
    fn held(&self, name: &str) -> Result<(MockRequest, HeldTicket)> {
        let found = self
            .sites
            .get(name)
            .and_then(|site| site.held.iter().find(|(it, _)| it.id() == self.call.id()));
        found.cloned().map_or_else(|| crate::error::invalid("it has no ticket"), Ok)
    }

    fn know(&mut self, key: StreamKey) {
        self.equations.push([(Unknown::Mask(key), 1)].into());
    }

    fn mask(&mut self, name: &str, list: &TicketList) -> Result<()> {
        let (call, held) = self.held(name)?;
        let masks = held.masks(list, self.sites[name].policy.peers.as_ref().unwrap())?;
        let mut upload = self.update_of(name, call);
        for Mask { key, adds } in masks {
            *upload.entry(Unknown::Mask(key)).or_default() += if adds { 1 } else { PRIME - 1 };
        }
        self.equations.push(upload);
        for own in self.own.clone() {
            self.know(own.mask_with(&held.ticket, &list.digest())?.key);
        }
        Ok(())
    }

    fn open(&mut self, name: &str, list: &TicketList) -> Result<()> {
        let (call, held) = self.held(name)?;
        let openings = self.sites.get_mut(name).unwrap().openings.entry(call.run).or_default();
        openings.open(&held, &list.digest()).map(|key| self.know(key))
    }

    /// Has each honest site with one of `tickets` upload and open, and gives the first refusal.
    fn sum(&mut self, tickets: Vec<Ticket>) -> Result<()> {
        let list = TicketList(tickets);
        let is_honest = |ticket: &&Ticket| {
            self.held(&ticket.claims.name).is_ok_and(|it| it.1.ticket == **ticket)
        };
        let names: Vec<_> =
            list.0.iter().filter(is_honest).map(|it| it.claims.name.clone()).collect();
        let outcomes: Vec<_> = names
            .iter()
            .map(|name| self.mask(name, &list).and_then(|()| self.open(name, &list)))
            .collect();
        outcomes.into_iter().collect()
    }

    fn sum_of(&mut self, names: &str) -> Result<()> {
        self.tickets(names).and_then(|tickets| self.sum(tickets))
    }

    /// A basis, in reduced form, of the combinations of updates that the coordinator can compute.
    fn learnt(&self) -> Vec<Equation> {
        let subtract = |from: &mut Equation, pivot: &Unknown, row: &Equation| {
            let factor = from.get(pivot).copied().unwrap_or(0);
            for (unknown, value) in row.iter().filter(|_| factor != 0) {
                let entry = from.entry(unknown.clone()).or_default();
                *entry = (*entry - factor * value).rem_euclid(PRIME);
            }
            from.retain(|_, value| *value % PRIME != 0);
        };
        let inverse = |x: i64| {
            (0..20).rev().fold(1, |y, bit| {
                y * y % PRIME * if (PRIME - 2) >> bit & 1 == 1 { x } else { 1 } % PRIME
            })
        };
        let mut rows = BTreeMap::<Unknown, Equation>::new();
        for mut equation in self.equations.clone() {
            rows.iter().for_each(|(pivot, row)| subtract(&mut equation, pivot, row));
            equation.retain(|_, value| *value % PRIME != 0);
            let Some((pivot, scale)) =
                equation.first_key_value().map(|(it, value)| (it.clone(), inverse(*value)))
            else {
                continue;
            };
            equation.values_mut().for_each(|value| *value = *value * scale % PRIME);
            rows.values_mut().for_each(|row| subtract(row, &pivot, &equation));
            rows.insert(pivot, equation);
        }
        rows.into_iter()
            .filter(|(pivot, _)| matches!(pivot, Unknown::Update(..)))
            .map(|(_, row)| row)
            .collect()
    }

    /// Whether it has learnt more than disjoint sums, each of at least `honest` sites.
    fn leaks(&self, honest: usize) -> bool {
        let (learnt, mut seen) = (self.learnt(), BTreeSet::new());
        !learnt.iter().all(|sum| {
            sum.len() >= honest
                && sum.iter().all(|(update, weight)| *weight == 1 && seen.insert(update))
        })
    }
}

/// Fails unless `attack` is refused with these words and leaks nothing, but leaks without `rules`.
fn check_attack(
    rules: &'static [SiteRule],
    refusal: &str,
    world: fn() -> MockWorld,
    attack: fn(&mut MockWorld) -> Result<()>,
) {
    for taken_out in [&[], rules] {
        TAKEN_OUT.set(taken_out);
        let mut world = world();
        let (honest, outcome) = (world.call.min - 1, attack(&mut world));
        assert_eq!(world.leaks(honest), !taken_out.is_empty(), "without {taken_out:?}");
        if taken_out.is_empty() {
            let found = outcome.unwrap_err().to_string();
            assert!(found.contains(refusal), "{found}");
        }
    }
}

fn four() -> MockWorld {
    MockWorld::alike("a b c d", "min=4", 4)
}

fn all_of_four() -> MockWorld {
    MockWorld::alike("a b c", "min=all", 4)
}

#[test]
fn an_honest_coordinator_learns_the_sum() {
    for mut world in [four(), all_of_four()] {
        world.sum_of("a b c z").unwrap();
        assert_eq!(world.learnt().iter().map(Equation::len).collect::<Vec<_>>(), [3]);
    }
}

#[test]
fn forged_keys() {
    check_attack(&[SiteRule::KnownPeers], "another key than --peers", four, |world| {
        let forged = ["b", "c", "d"].map(|name| world.forge(name, &format!("false {name}")));
        world.tickets("a").and_then(|own| world.sum([own, forged.into()].concat()))
    });
    check_attack(&[SiteRule::KnownPeers], "not in --peers", four, |world| {
        let invented = ["w", "x", "y"].map(|name| world.forge(name, name));
        world.tickets("a").and_then(|own| world.sum([own, invented.into()].concat()))
    });
    check_attack(&[SiteRule::Signatures], "false signature", four, |world| {
        let forged = ["b", "c", "d"]
            .map(|name| Ticket { signer: signer(name).public(), ..world.forge(name, COLLUDER) });
        world.tickets("a").and_then(|own| world.sum([own, forged.into()].concat()))
    });
}

#[test]
fn short_lists_and_a_colluder_that_counts_thrice() {
    check_attack(&[SiteRule::ListSize], "the list has 2 sites", four, |world| world.sum_of("a z"));
    let rules = &[SiteRule::DistinctNames, SiteRule::DistinctKeys];
    check_attack(rules, "not distinct", four, |world| world.sum_of("a z z z"));
}

#[test]
fn a_list_without_the_sites_own_ticket() {
    let mut world = four();
    let mut tickets = world.tickets("a b c d z").unwrap();
    tickets.remove(0);
    assert!(
        world
            .mask("a", &TicketList(tickets))
            .unwrap_err()
            .to_string()
            .contains("lacks this site's")
    );
}

#[test]
fn differing_models() {
    check_attack(&[SiteRule::SameRequest], "another model", four, |world| {
        let own = world.tickets("a")?;
        world.call.model = 1;
        world.tickets("b c z").and_then(|others| world.sum([own, others].concat()))
    });
}

#[test]
fn a_false_dropout_and_a_second_opening() {
    check_attack(&[SiteRule::OneOpening], "opened another list", four, |world| {
        world.sum_of("a b c d z").and_then(|()| world.sum_of("b c d z"))
    });
    // An upload that comes after its site has been dropped stays masked, even if that site opens.
    let mut world = four();
    let first = TicketList(world.tickets("a b c d z").unwrap());
    ["a", "b", "c", "d"].iter().for_each(|name| world.mask(name, &first).unwrap());
    world.sum_of("b c d z").and_then(|()| world.open("a", &first)).unwrap();
    assert_eq!(world.learnt().iter().map(Equation::len).collect::<Vec<_>>(), [3]);
}

#[test]
fn split_lists_give_nothing() {
    let mut world = four();
    for (name, names) in [("a", "a b c z"), ("b", "a b d z"), ("c", "a b c z"), ("d", "a b d z")] {
        let list = TicketList(world.tickets(names).unwrap());
        world.mask(name, &list).and_then(|()| world.open(name, &list)).unwrap();
    }
    assert!(world.learnt().is_empty());
}

#[test]
fn old_rounds() {
    // The journal drops a round's tickets when the next begins.
    check_attack(
        &[SiteRule::NoOldCalls, SiteRule::OneOpening],
        "has opened call 2 in round 2",
        four,
        |world| {
            world.sum_of("a b c d z")?;
            (world.call.round, world.call.number) = (2, 2);
            world.sum_of("a b c d z")?;
            world.sites.values_mut().for_each(|site| site.held.clear());
            (world.call.round, world.call.number) = (1, 1);
            world.sum_of("b c d z")
        },
    );
}

#[test]
fn tickets_of_other_calls_and_layouts() {
    let mut world = four();
    let old = world.tickets("b c z").unwrap();
    world.call.run = 1;
    let mixed = [world.tickets("a").unwrap(), old].concat();
    assert!(world.sum(mixed).unwrap_err().to_string().contains("another run, round or call"));
    let mut tickets = world.tickets("a b c z").unwrap();
    let claims = TicketClaims { layout: ByteArray([1; 32]), ..tickets[3].claims.clone() };
    tickets[3] = HeldTicket::issue(
        claims,
        world.call.terms(),
        world.own[0].secrets.clone(),
        &signer(COLLUDER),
    )
    .ticket;
    assert!(world.sum(tickets).unwrap_err().to_string().contains("another layout"));
}

#[test]
fn plain_calls_and_new_runs_with_weaker_terms() {
    check_attack(&[SiteRule::OnlyMaskedCalls], "not masked", four, |world| world.ask_plainly("a"));
    check_attack(&[SiteRule::StrongEnoughTerms], "demands secure min=4", four, |world| {
        world.sum_of("a b c d z")?;
        (world.call.run, world.call.min) = (1, 3);
        world.sum_of("a b z")
    });
}

#[test]
fn under_min_all_asking_twice_gives_nothing_new() {
    let rules = &[SiteRule::ListSize, SiteRule::AllPeers];
    check_attack(rules, "the list has 3 sites", all_of_four, |world| {
        world.sum_of("a b c z")?;
        world.call.run = 1;
        world.sum_of("b c z")
    });
    let with_laxer_peers =
        || MockWorld::new(&[("a", "min=all"), ("b", "min=3"), ("c", "min=3")], 4, 0);
    check_attack(&[SiteRule::SameFloor], "does not demand min=all", with_laxer_peers, |world| {
        world.sum_of("a b c z")?;
        (world.call.run, world.call.min) = (1, 3);
        world.sum_of("b c z")
    });
    check_attack(&[SiteRule::SameHistory], "ctx.state of other rounds", all_of_four, |world| {
        world.sum_of("a b c z")?;
        (world.call.number, world.call.state) = (2, 1);
        let rolled_back = world.tickets("a")?;
        world.call.state = 0;
        world.tickets("b c z").and_then(|others| world.sum([rolled_back, others].concat()))
    });
}

/// How many of so many random coordinators learn a sum, and how many learn too much.
fn random_coordinators(count: u8) -> (usize, usize) {
    let play = |seed: u8| {
        let names = &["a", "b", "c", "d", "e"][..3 + usize::from(seed % 3)];
        let mut world =
            MockWorld::new(&names.iter().map(|name| (*name, "min=3")).collect::<Vec<_>>(), 3, seed);
        let mut tickets = Vec::new();
        for name in names.iter().chain([&COLLUDER]) {
            world.call.model = u8::from(world.random.word().is_multiple_of(8));
            tickets.push(world.ticket(name).unwrap());
        }
        for _ in 0..6 {
            let list = TicketList(
                tickets
                    .iter()
                    .filter(|_| !world.random.word().is_multiple_of(4))
                    .cloned()
                    .collect(),
            );
            let opens = world.random.word().is_multiple_of(2);
            for name in list.names() {
                let _ = (!world.random.word().is_multiple_of(10)).then(|| world.mask(name, &list));
                let _ = (opens && !world.random.word().is_multiple_of(10))
                    .then(|| world.open(name, &list));
            }
        }
        (!world.learnt().is_empty(), world.leaks(2))
    };
    let outcomes: Vec<_> = (0..count).map(play).collect();
    (outcomes.iter().filter(|it| it.0).count(), outcomes.iter().filter(|it| it.1).count())
}

#[test]
fn random_coordinators_learn_only_allowed_sums() {
    let (learn, leak) = random_coordinators(255);
    assert!(learn > 30 && leak == 0, "{learn} learn, {leak} too much");
    for rule in [&[SiteRule::OneOpening], &[SiteRule::ListSize], &[SiteRule::SameRequest]] {
        TAKEN_OUT.set(rule);
        assert!(random_coordinators(100).1 > 0, "without {rule:?}");
    }
}
