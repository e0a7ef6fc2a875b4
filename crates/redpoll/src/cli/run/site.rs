//! `redpoll run --join`: a site, which is a run that acts as one client of a larger run.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use redpoll_run::Site;
use redpoll_tensor::checkpoint::Files;
use tracing::{info, warn};

use super::report;
use crate::cli::log::note;
use crate::cli::network::ConnectFlags;
use crate::cli::site_terms::{SiteTermsFlags, shipped_loader};
use crate::cli::{CommandHost, Result};
use crate::{Settings, Venue, Worker};

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "As one site of a larger run")]
pub(super) struct SiteFlags {
    /// Join the run at this join.url as one site: pass its model down to the clients, and their mean up,
    /// until it ends
    #[arg(long, value_name = "URL", conflicts_with_all = ["rounds", "seed", "interval", "evaluate_every", "keep_best", "model", "keep_every", "fork", "patience", "deliver", "evaluate_first", "check"])]
    join: Option<OsString>,
    /// This site's name as a client of the larger run [default: the machine's name]
    #[arg(long, requires = "join")]
    name: Option<String>,
    /// Add a line to this file for each message, before it is sent up
    #[arg(long, value_name = "FILE", requires = "join")]
    audit: Option<PathBuf>,
    /// Send a failure's text, which names the site's clients, and not only its type
    #[arg(long, requires = "join")]
    send_tracebacks: bool,
    /// Seed the global random generators of the site's clients from secret entropy
    #[arg(long, requires = "join")]
    secret_seed: bool,
    #[command(flatten)]
    terms: SiteTermsFlags,
}

impl SiteFlags {
    /// Objects to a site's flags in an ordinary run. Clap does not, since it drops `requires =
    /// "join"` when `--rounds` excludes `--join`.
    pub(super) fn check_unused(&self) -> Result {
        if self.secret_seed {
            return Err("--secret-seed hides a client's seed from this run, so the run can't set it: give it to each `redpoll worker`, or to a site (--join)".into());
        }
        if self.terms.has_privacy_terms() {
            return Err("--peers, --require-secure, --budget and --allow-unnoised are a site's demands of its run: give them to each `redpoll worker`, or to a site (--join). A run has --secure and --privacy".into());
        }
        if let Some(flag) = self.terms.other_given() {
            return Err(format!("{flag} is a site's rule for its runs: give it to each `redpoll worker`, or to a site (--join)").into());
        }
        let given = [
            ("--name", self.name.is_some()),
            ("--audit", self.audit.is_some()),
            ("--send-tracebacks", self.send_tracebacks),
        ];
        for (flag, _) in given.into_iter().filter(|(_, is_given)| *is_given) {
            warn!("{flag} does nothing here: it is for a worker, or a site (--join)");
        }
        Ok(())
    }

    pub(super) fn serve(
        self,
        mut site: Site,
        connect: ConnectFlags,
        settings: Settings,
        out: &Path,
        host: &dyn CommandHost,
    ) -> Result {
        let mut worker = Worker::new(self.name.unwrap_or_else(redpoll_sys::process::host_name));
        (worker.kind, worker.dir, worker.set) =
            ("redpoll-site".into(), out.join("site"), settings.config);
        worker.include = settings.include;
        (worker.train_only, worker.once) = (true, true);
        (worker.audit, worker.send_tracebacks) = (self.audit, self.send_tracebacks);
        worker.secret_seed = self.secret_seed;
        self.terms.apply(&mut worker)?;
        if worker.budget.as_ref().is_some_and(|budget| budget.unit == crate::Unit::Record) {
            return Err("--budget unit=record counts a worker's own steps, and a site (--join) takes none: give it to each of the site's workers".into());
        }
        worker.save_model = Some(out.join("model.safetensors"));
        if out.join("resume").exists() {
            return Err("--out holds a run of its own, whose model a site would overwrite".into());
        }
        std::fs::create_dir_all(out)?;
        site.notify = Arc::new(|notice| note!("{notice}"));
        site.report = |phase, round| report::show(round, &format!(" {}", phase.name()));
        let (venue, code) = (
            Venue::Join(connect.endpoint(self.join.unwrap_or_default())?),
            site.into_code(worker.scratch(), shipped_loader(&worker, host)?),
        );
        Ok(venue.serve_code(code, &worker, Files::default(), Arc::new(|line| info!("{line}")))?)
    }
}
