//! The coordinator's side of a call: its lists, and how they shrink when sites are lost.

use serde::{Deserialize, Serialize};

use super::list::TicketList;
use super::ticket::Ticket;
use crate::terms::SecureTerms;

/// The lists of one call. Each change must be stored before a site hears of it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct CallLists {
    lists: Vec<TicketList>,
    /// Whether a site may have been asked for its key. From then on a list can't change.
    is_opening: bool,
}

impl CallLists {
    /// Cuts `tickets` evenly into as few lists as `terms` allow.
    pub fn cut(mut tickets: Vec<Ticket>, terms: &SecureTerms) -> Self {
        tickets.sort_by(|a, b| a.claims.name.cmp(&b.claims.name));
        let mut lists = Vec::new();
        for left in (1..=tickets.len().div_ceil(terms.group)).rev() {
            lists.push(TicketList(tickets.split_off(tickets.len() - tickets.len() / left)));
        }
        lists.reverse();
        Self { lists, is_opening: false }
    }

    /// The lists, in the order of their names.
    pub fn lists(&self) -> &[TicketList] {
        &self.lists
    }

    /// The sites in all lists.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.lists.iter().flat_map(TicketList::names)
    }

    /// Whether opening has begun.
    pub fn is_opening(&self) -> bool {
        self.is_opening
    }

    /// Marks the lists as final.
    pub fn begin_opening(&mut self) {
        self.is_opening = true;
    }

    /// Takes out the sites that are `lost`, and gives the others that go with them: those of a list that
    /// falls below `min` or, once opening has begun, of any list that has lost a site.
    pub fn take_out(&mut self, is_lost: impl Fn(&str) -> bool, min: usize) -> Vec<String> {
        let mut others = Vec::new();
        self.lists.retain_mut(|list| {
            let least = if self.is_opening { list.0.len() } else { min };
            list.0.retain(|ticket| !is_lost(&ticket.claims.name));
            if list.0.len() < least {
                others.extend(list.names().map(String::from));
            }
            list.0.len() >= least
        });
        others
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::masking::HeldTicket;

    #[test]
    fn tickets_are_cut_evenly() {
        let terms = SecureTerms { min: 4, colluders: 1, group: 8, precision: 28 };
        let tickets: Vec<_> =
            (0..40).rev().map(|site| HeldTicket::of_test_site(site, terms).ticket).collect();
        for count in 1..=40 {
            let lists = CallLists::cut(tickets[..count].to_vec(), &terms);
            let lens: Vec<_> = lists.lists().iter().map(|list| list.0.len()).collect();
            assert!(lists.names().is_sorted() && lens.iter().sum::<usize>() == count);
            assert_eq!(lens.len(), count.div_ceil(8));
            assert!(lens.iter().max().unwrap() - lens.iter().min().unwrap() <= 1);
        }
    }
}
