//! The flags that choose a strategy, which `aggregate` and `run` share.

use super::Result;
use crate::Strategy;

/// The flags that say how updates are combined.
#[derive(clap::Args)]
pub(super) struct StrategyFlags {
    /// How updates are combined: fedavg, fedprox, fedavgm, fedadam, fedyogi, fedadagrad, diloco,
    /// scaffold, fednova, median, trimmed-mean, krum or bulyan [default: fedavg]
    #[arg(long, value_name = "NAME[:KEY=VALUE,...]")]
    pub(super) strategy: Option<String>,
    /// Treat these tensors as buffers too: a server optimiser gives them the plain mean
    #[arg(long, value_name = "GLOB", value_delimiter = ',')]
    pub(super) buffers: Vec<String>,
}

impl StrategyFlags {
    pub(super) fn parse_strategy(&self) -> Result<Strategy> {
        Ok(self.strategy.as_deref().map(str::parse).transpose()?.unwrap_or_default())
    }
}
