//! The rules that a site enforces against its coordinator. A test can take one out, to see what then leaks.

use crate::error::{Result, invalid};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum SiteRule {
    StrongEnoughTerms,
    OnlyMaskedCalls,
    NoOldCalls,
    ListSize,
    DistinctNames,
    DistinctKeys,
    OwnTicket,
    SameCall,
    SameRequest,
    SameLayout,
    KnownPeers,
    Signatures,
    AllPeers,
    SameFloor,
    SameHistory,
    OneOpening,
}

#[cfg(test)]
thread_local! {
    pub(super) static TAKEN_OUT: std::cell::Cell<&'static [SiteRule]> = const { std::cell::Cell::new(&[]) };
}

impl SiteRule {
    /// Fails, and says `why`, unless the rule `holds`.
    pub(crate) fn enforce(self, holds: bool, why: impl FnOnce() -> String) -> Result<()> {
        #[cfg(test)]
        let holds = holds || TAKEN_OUT.get().contains(&self);
        if holds { Ok(()) } else { invalid(why()) }
    }
}
