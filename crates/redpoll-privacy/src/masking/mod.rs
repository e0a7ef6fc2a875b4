//! Secure aggregation by double masking, with the sites of a sum fixed before anyone masks.
//!
//! Bonawitz et al. 2017, "Practical Secure Aggregation for Privacy-Preserving Machine Learning". A call
//! has three phases, each a file of the site's side: it issues a `ticket`, it checks a `list` and gets
//! its `masks`, and it makes one `opening`. The coordinator's side is `call_lists`.

mod call_lists;
mod identity;
mod list;
mod masks;
#[cfg(test)]
mod mock_coordinator;
mod opening;
mod peers;
mod rules;
mod ticket;

pub use crate::keystream::StreamKey;
pub use call_lists::CallLists;
pub use identity::{PublicKey, SigningKey, is_signed};
pub use list::TicketList;
pub use masks::{Mask, apply_masks};
pub use opening::Openings;
pub use peers::Peers;
pub(crate) use rules::SiteRule;
pub use ticket::{CallId, Floor, HeldTicket, Ticket, TicketClaims, TicketSecrets};
