//! The ways in which a client's state can be gone, and what the run tells its user about each.

use super::save::Save;

/// How a state was lost. It travels as the type of a failure, since a failure's text may not leave a device.
#[derive(Clone, Copy, PartialEq)]
pub enum StateLoss {
    /// The slot has no file.
    Missing,
    /// The slot's file can't be read.
    Damaged,
    /// The slot holds an earlier save.
    Outdated,
    /// The slot holds a later save, or one of another history.
    Overwritten,
    /// A worker of the first release does not tell them apart.
    Unknown,
}

impl StateLoss {
    /// The type of the failure that reports it.
    pub fn kind(self) -> &'static str {
        match self {
            Self::Missing => "StateIsMissing",
            Self::Damaged => "StateIsDamaged",
            Self::Outdated => "StateIsOutdated",
            Self::Overwritten => "StateIsOverwritten",
            Self::Unknown => "StateIsLost",
        }
    }

    /// The loss that a failure of this `kind` reports, if it reports one.
    pub fn of_kind(kind: &str) -> Option<Self> {
        let all = [Self::Missing, Self::Damaged, Self::Outdated, Self::Overwritten, Self::Unknown];
        all.into_iter().find(|loss| loss.kind() == kind)
    }

    /// Why the state of `save` is gone, and what the user can do. `was_reset` says that `reset_state` names the
    /// client and has already been applied.
    pub fn explain(self, save: &Save, is_simulated: bool, was_reset: bool) -> String {
        let cause = match (self, is_simulated) {
            (Self::Missing, true) => {
                "is not in resume/clients: the client last trained on a real worker, or this folder is an incomplete copy"
            }
            (Self::Missing, false) => {
                "is not in its worker's --dir: that folder was lost or replaced, or the client last trained elsewhere"
            }
            (Self::Damaged, _) => "is damaged",
            (_, true) => {
                "has been replaced by another round's: this folder is a torn copy, made while its run was going on. `redpoll backup` makes whole ones"
            }
            (Self::Outdated, false) => {
                "is newer than what its worker has: the worker's --dir was restored from an older copy"
            }
            (Self::Overwritten, false) => {
                "has been overwritten by later rounds: this folder is an older copy of a run that went on. Workers keep the state for the last three copies that `redpoll backup` has made"
            }
            (Self::Unknown, false) => {
                "is gone: its worker's --dir was lost or replaced, or this folder is an older copy of a run that went on. The worker's log has more"
            }
        };
        let round = save.stamp.map_or(String::new(), |stamp| format!(" of round {}", stamp.round));
        let way_on = match was_reset {
            false => {
                "To let it go on with an empty state, give its name to --reset-state (reset_state=)."
            }
            true => {
                "Its reset_state has been used up: to use it again, first start the run without it."
            }
        };
        format!("StateIsLost: its ctx.state{round} {cause}.\n{way_on}")
    }
}
