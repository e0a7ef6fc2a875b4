//! Requests and their answers, on the user's end of a link.

use std::path::Path;

use bytes::Bytes;
use redpoll_sys::text;
use redpoll_tensor::Data;

use crate::access::Access;
use crate::body::Body;
use crate::link::Link;
use crate::partial::PartialBody;
use crate::wire::frame::Head;
use crate::wire::{Done, Failure, Frame, LeaseRequest, Nothing, Profile};
use crate::{Error, Result};

pub(crate) struct Exchange {
    link: Link,
    pub(crate) profile: Profile,
    /// The last request's number.
    id: u64,
    awaits_answer: bool,
    /// Why the lease is over.
    end: Option<Failure>,
}

impl Exchange {
    /// Waits for a worker's welcome.
    pub(crate) async fn open(access: &Access, request: LeaseRequest) -> Result<Self> {
        let mut link = access.lease();
        let _ = link.out.send(Head::Lease(request).into()).await;
        match link.inbox.receive().await?.head {
            Some(Head::Welcome(profile)) => {
                Ok(Self { link, profile, id: 0, awaits_answer: false, end: None })
            }
            Some(Head::Failure(failure)) => Err(failure.into()),
            _ => Err(Error::garbled("a session begins with a welcome")),
        }
    }

    /// Sends a request, and gives the first frame of its answer.
    pub(crate) async fn ask(&mut self, head: Head, body: Body) -> Result<(Done, Frame)> {
        if let Some(end) = &self.end {
            return Err(end.clone().into());
        }
        self.id += 1;
        let id = self.id;
        self.link.send(id, head, body, |frame| frame.id == id || frame.id == 0).await?;
        self.awaits_answer = true;
        let answer = self.answer().await;
        self.awaits_answer = false;
        answer
    }

    async fn answer(&mut self) -> Result<(Done, Frame)> {
        let id = self.id;
        self.link.inbox.skip_to(|frame| frame.head.is_some() && [id, 0].contains(&frame.id)).await;
        let mut frame = self.link.inbox.receive().await.map_err(|error| self.lost(error))?;
        match frame.head.take() {
            Some(Head::Done(done)) if frame.id == id => Ok((done, frame)),
            Some(Head::Failure(failure)) if frame.id == id => Err(failure.into()),
            Some(Head::Failure(failure)) => Err(self.end.insert(failure).clone().into()),
            _ => Err(Error::garbled("that is no answer")),
        }
    }

    fn lost(&mut self, error: Error) -> Error {
        if !matches!(error, Error::Unreachable(_)) {
            return error;
        }
        let lost =
            Error::Lost(format!("worker {} is lost: {error}", text::line(&self.profile.name)));
        self.end.insert(lost.into()).clone().into()
    }

    /// Why an answer was cut off.
    async fn cut_off(&mut self) -> Error {
        self.answer().await.err().unwrap_or_else(|| Error::garbled("a request has two answers"))
    }

    /// Hands `keep` each piece of the answer that `first` begins.
    pub(crate) async fn body(
        &mut self,
        first: &Frame,
        keep: impl FnMut(&Bytes) -> Result<()>,
    ) -> Result<()> {
        match self.link.inbox.body(first, keep).await.map_err(|error| self.lost(error))? {
            true => Ok(()),
            false => Err(self.cut_off().await),
        }
    }

    /// The answer that `first` begins, if it takes at most `most` bytes. A long one lies in `folder`.
    pub(crate) async fn data(&mut self, first: &Frame, most: u64, folder: &Path) -> Result<Data> {
        check_size(first, most)?;
        match self.link.inbox.data(first, folder).await.map_err(|error| self.lost(error))? {
            Some(data) => Ok(data),
            None => Err(self.cut_off().await),
        }
    }

    /// Adds the answer that `first` begins to `reply`.
    pub(crate) async fn reply(&mut self, first: &Frame, reply: &mut PartialBody) -> Result<()> {
        match self.link.inbox.split(first, 0, reply).await.map_err(|error| self.lost(error))? {
            Some(_) => Ok(()),
            None => Err(self.cut_off().await),
        }
    }

    /// Whether the last request has been sent whole, and its answer has not begun.
    pub(crate) fn awaits_answer(&self) -> bool {
        self.awaits_answer
    }

    /// Ends the lease, once the worker has been told that the last request's answer is not wanted.
    pub(crate) async fn call_off(self) {
        let _ = self.link.out.send(Frame { id: self.id, ..Head::Cancel(Nothing {}).into() }).await;
        self.close().await;
    }

    /// Tells the worker that the last request's answer is not wanted. So does any later request.
    pub(crate) fn cancel(&mut self) {
        let _ = self.link.out.try_send(Frame { id: self.id, ..Head::Cancel(Nothing {}).into() });
    }

    /// Ends the lease after a whole answer, and has the manager keep the worker's end for the next.
    pub(crate) async fn linger(self) {
        let _ = self.link.out.send(Head::Linger(Nothing {}).into()).await;
        self.close().await;
    }

    /// Ends the lease, and waits until the manager has.
    pub(crate) async fn close(self) {
        let Link { out, mut inbox } = self.link;
        drop(out);
        inbox.skip_to(|_| false).await;
    }
}

pub(crate) fn check_size(first: &Frame, most: u64) -> Result<()> {
    match first.size {
        size if size > most => {
            Err(Error::Invalid(format!("the answer takes {size} bytes, and the limit is {most}")))
        }
        _ => Ok(()),
    }
}
