//! The stage that keeps back a reply which is past the run's `max_reply`.

use redpoll_aggregate::pooled::Pooled;
use redpoll_sys::Result;
use redpoll_tensor::Value;
use redpoll_tensor::codec::Encoded;

use super::stage::Stage;
use crate::Fault;
use crate::client::answer::Answer;
use crate::client::details::ReplyLimit;
use crate::client::messages::RoundInput;

pub(super) struct MaxReply;

impl Stage for MaxReply {
    fn apply(&mut self, shared: &Value, answer: &mut Answer) -> Result<(), Fault> {
        Ok(RoundInput::limit_in(shared).map_or(Ok(()), |limit| limit_reply(answer, limit))?)
    }
}

/// Withholds a reply that is past `limit`, or only its pooled metrics if they are the cause. The run
/// applies this again, since it trusts no client.
pub fn limit_reply(answer: &mut Answer, limit: ReplyLimit) -> Result<()> {
    let (mut bytes, mut items) = (0, 0);
    let mut excess_with = |part: &Value| -> Result<Option<String>> {
        let encoded = Encoded::new(part)?;
        (bytes, items) = (bytes + encoded.size(), items + encoded.items());
        let ReplyLimit { sent, max_reply } = limit;
        Ok(match limit.items() {
            _ if bytes > limit.bytes() => Some(format!(
                "it takes {bytes} bytes, and max_reply allows {max_reply} beyond the {sent} that it was sent"
            )),
            most if items > most => Some(format!(
                "it has {items} items, and max_reply allows {most}: put long lists in arrays"
            )),
            _ => None,
        })
    };
    let mut excess = None;
    for part in [&answer.model, &answer.compressed, &answer.extra].into_iter().flatten() {
        excess = excess_with(part)?;
    }
    if let Some(why) = excess {
        answer.withhold(why);
    } else if let Some(score) = answer.score.as_mut().filter(|score| !score.pooled.is_empty())
        && let Some(why) = excess_with(&Pooled::all_to_value(&score.pooled))?
    {
        score.pooled.clear();
        answer.skipped.push(format!("with its pooled metrics {why}"));
    }
    Ok(())
}
