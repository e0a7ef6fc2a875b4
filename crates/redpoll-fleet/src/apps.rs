//! Converts between a worker's apps and its profile, and checks a profile against a run.

use redpoll_worker::apps::{AppIdentity, Obstacle, RunHeader, ServedApps};
use redpoll_worker::capabilities;

use crate::wire::{AppProfile, Profile};

impl Profile {
    pub(crate) fn has_capability(&self, capability: &str) -> bool {
        self.capabilities.iter().any(|own| own == capability)
    }

    pub(crate) fn with_apps(self, served: ServedApps) -> Self {
        let ServedApps { own, takes_offers, approved, waiting: waiting_offers } = served;
        let apps = own.into_iter().map(|AppIdentity { name, version, digest }| AppProfile {
            name,
            version,
            digest,
        });
        Self {
            trains: apps.len() > 0,
            apps: apps.collect(),
            takes_offers,
            approved,
            waiting_offers,
            ..self
        }
    }

    /// Why its worker can't serve a run with this `header` and these `needs`.
    pub(crate) fn obstacle_to(&self, header: &RunHeader, needs: &[&str]) -> Option<Obstacle> {
        let own = self.apps.iter().cloned();
        let own =
            own.map(|AppProfile { name, version, digest }| AppIdentity { name, version, digest });
        let apps = match self.trains && self.apps.is_empty() {
            true => ServedApps::of_version(&self.version),
            false => ServedApps {
                own: own.collect(),
                takes_offers: self.takes_offers,
                approved: self.approved.clone(),
                waiting: self.waiting_offers,
            },
        };
        let lacking = || capabilities::shortfall(needs, &self.capabilities).map(Obstacle::Terms);
        apps.choose(header).err().or_else(lacking)
    }
}
