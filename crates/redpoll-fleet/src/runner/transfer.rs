//! Carries one request and its answer over a lease, and goes on from where an earlier lease was cut.

use std::sync::Arc;

use redpoll_sys::random;
use redpoll_tensor::Data;
use redpoll_tensor::file_pool::FilePool;
use tokio::runtime::Handle;

use super::shared_body::SharedBody;
use crate::body::Body;
use crate::partial::PartialBody;
use crate::session::Exchange;
use crate::wire::frame::Head;
use crate::wire::{Done, Frame, Holdings, Hook, SILENCE};
use crate::{Error, Result};

/// A shorter shared value is sent at once. Asking first what the worker has would save nothing.
const WORTH_ASKING: usize = 256 << 10;

/// The most tries on one lease. A worker may lack the model that it was thought to hold, and may then fail to
/// apply a step.
const MOST_ASKS: usize = 4;

/// How far a request has come.
#[derive(Default)]
pub(super) struct Transfer {
    /// The request's id; `None` until the first try.
    request: Option<String>,
    /// The hash of the model from which the worker was to complete the shared value.
    pub(super) base: Option<String>,
    answer: Option<PartialBody>,
}

impl Transfer {
    /// Sends the request to a worker that can resume, and again each time that the worker answers only with its
    /// holdings. `known` are its holdings as of its last answer.
    pub(super) async fn ask(
        &mut self,
        exchange: &mut Exchange,
        (hook, preamble): (Hook, Body),
        shared: &SharedBody,
        known: Option<Holdings>,
    ) -> Result<(Done, Frame)> {
        let is_short = shared.whole.size() < WORTH_ASKING;
        let mut holdings =
            known.or_else(|| is_short.then(Holdings::default)).filter(|_| self.request.is_none());
        let request = self.request.take().map_or_else(|| random::hex_digits(32), Ok)?;
        self.request = Some(request.clone());
        for _ in 0..MOST_ASKS {
            let (part, rest) = holdings.map(|holdings| shared.part_for(holdings)).unzip();
            part.iter().for_each(|part| self.base.clone_from(&part.base));
            let received = self.answer.as_ref().map(PartialBody::position);
            let hook = Hook { request: request.clone(), shared: part, received, ..hook.clone() };
            let body = Body([preamble.0.clone(), rest.unwrap_or_default().0].concat());
            let (mut done, first) = exchange.ask(Head::Hook(hook), body).await?;
            holdings = done.holdings.take();
            if holdings.is_none() {
                return Ok((done, first));
            }
        }
        Err(Error::garbled("a worker asks for the model again and again"))
    }

    /// The whole answer, of which `first` begins what is still missing. It may take `most` bytes.
    pub(super) async fn receive(
        &mut self,
        exchange: &mut Exchange,
        (done, first): (&Done, &Frame),
        most: usize,
        files: &FilePool,
    ) -> Result<Data> {
        let start = done.start.clone().unwrap_or_default();
        if let size = start.offset.saturating_add(first.size)
            && size > most as u64
        {
            return Err(Error::Invalid(format!(
                "its reply is refused: it takes {size} bytes, and max_reply allows {most} with all metrics"
            )));
        }
        let mut answer = PartialBody::at(start, first.size, self.answer.take(), files)
            .ok_or_else(|| Error::garbled("an answer does not go on from where it was cut"))?;
        match exchange.reply(first, &mut answer).await {
            Ok(()) => answer.into_data(),
            Err(error) => {
                self.answer = Some(answer);
                Err(error)
            }
        }
    }
}

/// A lease that calls its request off when it is dropped. The end of a lease alone does not tell a worker
/// that, since a cut line ends one too.
pub(super) struct CallLease {
    /// `None` once it has been taken.
    pub(super) exchange: Option<Exchange>,
    /// A clone of the run's `lease_token`, held until the worker has been told.
    pub(super) token: Arc<()>,
}

impl Drop for CallLease {
    fn drop(&mut self) {
        let (exchange, token) =
            (self.exchange.take().filter(Exchange::awaits_answer), self.token.clone());
        if let (Some(exchange), Ok(runtime)) = (exchange, Handle::try_current()) {
            runtime.spawn(async move {
                let _ = tokio::time::timeout(SILENCE, exchange.call_off()).await;
                drop(token);
            });
        }
    }
}
