//! What a round calls its clients through. A run's rounds and a site's use the same [`Server`].

mod calls;
mod replies;
mod state;

pub(crate) use state::{RoundEnd, RoundStart, Server};
