//! Checks one client's answer to a call under privacy terms, and keeps its ticket or its words.

use redpoll_privacy::Error as PrivacyError;
use redpoll_privacy::words::ReplyLayout;
use redpoll_tensor::{Data, Value, record};
use redpoll_worker::Score;
use redpoll_worker::client::answer::Answer;
use redpoll_worker::client::protected::ProtectedAnswer;
use redpoll_worker::client::save::Save;

use super::accept::refusal;
use super::delivery::{ProtectedCall, StepCall, SumPart};
use super::results::CallResults;
use super::state::ServerCore;
use crate::policy::Success;
use crate::{Phase, Result};

/// The inner error is the client's failure.
type Accepted = Result<Result<Success, String>>;

impl CallResults {
    /// Keeps what the client at `index` adds to the sum.
    fn contribute(&mut self, index: usize, layout: ReplyLayout, contribution: SumPart) {
        let sum = self.sum.get_or_insert_default();
        sum.layouts.entry(contribution.form.1.clone()).or_insert(layout);
        sum.contributions.insert(index, contribution);
    }

    fn keep_words(
        &mut self,
        index: usize,
        call: &ProtectedCall,
        layout: ReplyLayout,
        words: Option<Data>,
    ) -> Result<()> {
        let (form, words) =
            ((call.request.clone(), layout.digest()?), self.retention.keep(words.into())?);
        self.contribute(index, layout, SumPart { form, ticket: None, words });
        Ok(())
    }

    /// Takes the answer to `mask` or `open` of the client at `index`.
    pub(super) fn accept_step(&mut self, step: &StepCall, index: usize, answer: Value) -> Accepted {
        if !matches!(&answer, Value::Bytes(bytes) if bytes.len() == step.bytes) {
            return Ok(Err(format!("its answer is not {} bytes", step.bytes)));
        }
        let contribution =
            SumPart { form: <_>::default(), ticket: None, words: self.retention.keep(answer)? };
        self.contribute(index, ReplyLayout::default(), contribution);
        Ok(Ok(Success::default()))
    }
}

impl ServerCore {
    /// Takes the answer of the client at `index`, which was told to make the save `next`.
    pub(super) fn accept_protected(
        &mut self,
        call: &ProtectedCall,
        results: &mut CallResults,
        index: usize,
        next: Save,
        answer: Value,
    ) -> Accepted {
        let (phase, mut success) = (results.phase, Success::default());
        let contributed = match call.is_at_sites {
            true => self.take_from_site(call, results, index, next, answer, &mut success),
            false => self.encode_for_client(call, results, index, next, answer, &mut success),
        };
        let cause = match contributed {
            Ok(has_reply) => {
                success.save.take_if(|_| phase != Phase::Train);
                return Ok(Ok(Success { score: has_reply.then(|| Score::new(0)), ..success }));
            }
            Err(
                crate::Error::Invalid(why) | crate::Error::Data(redpoll_sys::Error::Invalid(why)),
            ) => {
                format!("{}: {why}", refusal(phase))
            }
            Err(error) => return Err(error),
        };
        self.on_protected_failure(call, results, index, cause)
    }

    /// Under privacy, a client whose hook has failed adds a zero update. A real site sees to that itself.
    pub(super) fn on_protected_failure(
        &mut self,
        call: &ProtectedCall,
        results: &mut CallResults,
        index: usize,
        cause: String,
    ) -> Accepted {
        if call.is_at_sites || !call.encoding.is_clipped() {
            return Ok(Err(cause));
        }
        self.round.add_failure(&results.names[index], cause);
        self.add_answer(call, results, index, Answer::default())?;
        Ok(Ok(Success { score: Some(Score::new(0)), save: None }))
    }

    /// Keeps the ticket or the words that a real site has made itself. Gives whether the site has a
    /// reply.
    fn take_from_site(
        &mut self,
        call: &ProtectedCall,
        results: &mut CallResults,
        index: usize,
        next: Save,
        answer: Value,
        success: &mut Success,
    ) -> Result<bool> {
        let ProtectedAnswer { ticket, layout, words, saved } = record::from_value(answer)?;
        let invalid = |why: &str| Err(PrivacyError::Invalid(why.into()).into());
        success.save = saved.then_some(next);
        match (ticket, words, self.start.plan.terms.secure) {
            (None, None, _) if !call.encoding.is_clipped() => return Ok(false),
            (None, Some(words), None)
                if words.len() == 8 * call.encoding.words(&ReplyLayout::default()) =>
            {
                results.keep_words(index, call, ReplyLayout::default(), Some(words))?;
            }
            (Some(ticket), None, Some(_)) => {
                let (layout, claims) = (ReplyLayout::from_value(layout)?, &ticket.claims);
                if (&claims.name, &claims.call, &claims.request)
                    != (&results.names[index], &call.id, &call.request)
                {
                    return invalid("its ticket is for another site, call or request");
                }
                if !ticket.is_signed() || claims.layout != layout.digest()? {
                    return invalid("its ticket has a false signature or layout");
                }
                // Each word stands for at least one byte of an answer.
                if layout.words() > call.limit.bytes() {
                    return invalid("its layout is larger than max_reply allows");
                }
                let (form, words) = (
                    (claims.request.clone(), claims.layout.clone()),
                    results.retention.keep(Value::None)?,
                );
                results.contribute(index, layout, SumPart { form, ticket: Some(ticket), words });
            }
            _ => return invalid("it is not what the run's terms ask for"),
        }
        Ok(true)
    }

    /// Turns a client's plain answer into words on the coordinator. Gives whether the client has a
    /// reply.
    fn encode_for_client(
        &mut self,
        call: &ProtectedCall,
        results: &mut CallResults,
        index: usize,
        next: Save,
        answer: Value,
        success: &mut Success,
    ) -> Result<bool> {
        let mut answer = self.read(answer, call.limit).map_err(crate::Error::Invalid)?;
        self.note_answer(results, index, &mut answer).map_err(crate::Error::Invalid)?;
        success.save = answer.save(next);
        if let Some(compressed) = answer.compressed.take() {
            let sent = results.baseline.as_ref().and_then(|it| it.for_all()).map(|it| &**it);
            answer.model =
                Some(self.decompress(sent, compressed, &mut results.retention)?.1.to_value());
        }
        call.encoding.warning_about_metrics(&answer).inspect(|why| self.warn_once(why));
        self.add_answer(call, results, index, answer)
    }

    fn add_answer(
        &mut self,
        call: &ProtectedCall,
        results: &mut CallResults,
        index: usize,
        answer: Answer,
    ) -> Result<bool> {
        let has_own_noise =
            call.encoding.is_clipped() && self.start.plan.terms.are_applied_at_sites();
        if call.encoding.is_clipped()
            && !has_own_noise
            && answer.score.is_none()
            && answer.misfit.is_none()
        {
            return results.keep_words(index, call, ReplyLayout::default(), None).map(|()| true);
        }
        let Some((layout, mut words)) = call.encoding.encode(answer)? else { return Ok(false) };
        if has_own_noise {
            self.tools.privacy.key().add_noise(
                &results.names[index],
                call.place,
                &call.request,
                &mut words,
            )?;
        }
        results.keep_words(index, call, layout, Some(words.into())).map(|()| true)
    }
}
