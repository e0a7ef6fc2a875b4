//! A site's guard: its policy, its keys and its records, and which runs it serves.

use std::path::PathBuf;

use redpoll_privacy::Error as PrivacyError;
use redpoll_privacy::accounting::Spending;
use redpoll_privacy::masking::{HeldTicket, Peers, SigningKey};
use redpoll_privacy::terms::{PrivacyTerms, SitePolicy, Unit};
use redpoll_sys::notice::Notify;
use redpoll_sys::{Error as DataError, atomic, text};
use redpoll_tensor::{Data, Value};

use super::journal::Journal;
use super::keys::{SIGNING_KEY, pinned_peers, read_peers, signing_key};
use super::ledger_file::{LedgerFile, RecordedPolicy};
use crate::client::protected::{BUDGET_SPENT, terms_in};
use crate::{Error, Fault, Outcome, Result, RunInfo, Worker};

pub(crate) struct Guard {
    pub(super) name: String,
    pub(super) dir: PathBuf,
    pub(super) policy: SitePolicy,
    /// The site's signing key, which is made when it is first needed.
    signer: Option<SigningKey>,
    pub(super) file: LedgerFile,
    pub(super) journal: Journal,
    /// The journal's newest ticket, and its words until they are first uploaded. It spares reading them.
    pub(super) newest: Option<(HeldTicket, Option<Data>)>,
    pub(super) log: Notify,
}

/// Why a guarded call has no reply.
pub(crate) enum GuardError {
    /// The site refuses it. The text holds nothing private, so all of it leaves.
    Refused(Fault),
    /// It has failed, for a cause that may depend on the site's data.
    Failed(Outcome),
    /// The worker's own files are at fault.
    Files(DataError),
}

impl From<DataError> for GuardError {
    fn from(error: DataError) -> Self {
        match error {
            DataError::Invalid(why) => PrivacyError::Invalid(why).into(),
            other => Self::Files(other),
        }
    }
}

impl From<PrivacyError> for GuardError {
    fn from(error: PrivacyError) -> Self {
        match error {
            PrivacyError::Data(error) => error.into(),
            PrivacyError::BadReply(why) => {
                Self::Failed(Outcome::Raised(Fault::new("ReplyDoesNotFitTheSum", &why)))
            }
            PrivacyError::BudgetSpent(why) => {
                Self::Refused(Fault::new(BUDGET_SPENT, &format!("{BUDGET_SPENT}: {why}")))
            }
            other => Self::Refused(Fault::refusal(&other.to_string())),
        }
    }
}

pub(super) fn refuse<T>(why: impl Into<String>) -> Result<T, GuardError> {
    Err(PrivacyError::Invalid(why.into()).into())
}

/// What one release under `terms` costs a site that adds noise itself.
pub(super) fn client_spending(terms: &PrivacyTerms, clip: f64) -> Option<Spending> {
    let privacy = terms.privacy.as_ref().filter(|_| terms.are_applied_at_sites())?;
    // The coordinator knows which sites it calls, so sampling gives no amplification: the rate is 1.
    let charge = redpoll_privacy::accounting::Charge { rate: 1.0, ..privacy.charge(1) };
    Some(Spending { unit: Unit::Client, charge, clip, trusts_peers: terms.noise_shares() > 1 })
}

/// The peers in the worker's file, with the site itself.
fn peers_of(worker: &Worker, signer: Option<&SigningKey>) -> Result<Option<Peers>> {
    let Some((path, signer)) = worker.peers.as_ref().zip(signer) else { return Ok(None) };
    let mut peers = read_peers(path)?;
    let added = peers.add(&worker.name, signer.public()).map_err(|_| {
        let own = text::path(&worker.dir.join(SIGNING_KEY));
        format!("it gives {} another key than {own} holds: give `redpoll identity` the worker's own --dir. If its key was lost, all sites need its new line", text::line(&worker.name))
    });
    let checked = added.and_then(|()| peers.check_distinct().map_err(|why| why.to_string()));
    checked.map_err(|why| DataError::invalid(why).in_file(path))?;
    Ok(Some(peers))
}

impl Guard {
    /// Fails if the worker's demands don't go together, or one of its files in `dir` is damaged.
    pub(crate) fn start(worker: &Worker, dir: PathBuf, log: Notify) -> Result<Self> {
        let has_signer = worker.peers.is_some() || dir.join(SIGNING_KEY).exists();
        let signer = has_signer.then(|| signing_key(&dir)).transpose()?;
        let policy = SitePolicy {
            peers: peers_of(worker, signer.as_ref())?,
            require_secure: worker.require_secure.clone(),
            budget: worker.budget.clone(),
            allow_unnoised: worker.allow_unnoised,
        };
        policy.check().map_err(|why| Error::Invalid(why.to_string()))?;
        pinned_peers(&dir)?;
        let (mut file, journal) = (LedgerFile::open(&dir)?, Journal::of(&dir));
        atomic::remove_drafts(&dir);
        journal.remove_drafts();
        journal.settle(file.ledger.spent.releases)?;

        let mut ledger = file.ledger.clone();
        if let (Some(budget), None) = (&ledger.policy.budget, &policy.budget) {
            return Err(Error::Invalid(format!(
                "the worker in {} has the budget {budget}: give --budget again. To serve without one, use another --dir",
                text::path(&dir)
            )));
        }
        policy.budget.iter().for_each(|budget| ledger.spent.set_budget(budget));
        ledger.policy = RecordedPolicy {
            name: worker.name.clone(),
            peers: policy.peers.as_ref().map(Peers::to_text),
            require_secure: policy.demanded_terms(),
            budget: policy.budget.as_ref().map(ToString::to_string),
            allow_unnoised: policy.allow_unnoised,
        };
        let (then, now) = (&file.ledger.policy, &ledger.policy);
        for (flag, then, now) in [
            ("--require-secure", &then.require_secure, &now.require_secure),
            ("--budget", &then.budget, &now.budget),
        ] {
            if let Some(then) = then.as_ref().filter(|_| then != now) {
                let now = now.as_deref().unwrap_or("not given");
                log(&format!("note: {flag} was {then}, and is now {now}"));
            }
        }
        if ledger.policy != file.ledger.policy && (worker.has_privacy_terms() || file.is_stored()) {
            file.replace(ledger)?;
        } else {
            file.ledger = ledger;
        }
        Ok(Self {
            name: worker.name.clone(),
            dir,
            policy,
            signer,
            file,
            journal,
            newest: None,
            log,
        })
    }

    pub(super) fn signer(&mut self) -> Result<&SigningKey, DataError> {
        let signer = self.signer.take().map_or_else(|| signing_key(&self.dir), Ok)?;
        Ok(self.signer.insert(signer))
    }

    /// Why the site won't serve `run` at all, if it has heard that run's opening.
    pub(crate) fn objection_to(&self, run: &RunInfo) -> Option<String> {
        let check = || {
            let terms = terms_in(&run.opening)?;
            self.policy.admit_run(&terms)?;
            // A run that the site has served may still need a reply that is paid for.
            let first = client_spending(&terms, 0.0).filter(|_| !self.journal.knows(&run.id));
            self.file.ledger.spent.after(first.as_slice(), self.policy.budget.as_ref())
        };
        (run.opening != Value::None).then(check)?.err().map(|why| why.to_string())
    }

    /// Whether its ledger has an account for records. Nothing of a `train` that has not been released
    /// may then stay in the app's process.
    pub(crate) fn counts_steps(&self) -> bool {
        self.file.ledger.spent.accounts.iter().any(|it| it.unit == Unit::Record)
    }

    pub(super) fn protects_records(&self) -> bool {
        self.policy.protects(Unit::Record)
    }
}
