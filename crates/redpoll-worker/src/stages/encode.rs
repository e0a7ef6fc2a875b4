//! The stage that turns an answer into words under a run's terms: for a sum, or clipped for noise.
//!
//! A real worker's guard goes on to noise and mask them. A simulation's coordinator applies this stage
//! for its clients, and every coordinator reads the sum through it.

use redpoll_aggregate::{Update, buffers, samples_from_value};
use redpoll_privacy::noise::ClientMechanism;
use redpoll_privacy::terms::PrivacyTerms;
use redpoll_privacy::words::{ReplyEncoding, ReplyLayout};
use redpoll_privacy::{Error, Result};
use redpoll_sys::text;
use redpoll_tensor::{Model, Value, record};

use crate::client::answer::Answer;
use crate::client::details::{QUERY, TRAIN, hook_of};
use crate::client::messages::{RoundInput, entry};
use crate::client::protected::EncodingSettings;

/// How the answers to one call become words.
pub struct CallEncoding {
    #[allow(missing_docs)]
    pub scheme: EncodingScheme,
    hook: String,
    max_samples: u64,
}

/// What the words stand for.
pub enum EncodingScheme {
    /// The whole reply, exactly.
    Exact(ReplyEncoding),
    /// A clipped update, which is to get noise.
    Clipped(ClientMechanism),
}

impl CallEncoding {
    /// For a call of `function` with this `shared` value. Fails if the `terms` allow no such call.
    pub fn new(terms: &PrivacyTerms, function: &str, shared: &Value) -> Result<Self> {
        let settings = entry(shared, "encoding").cloned().unwrap_or_default();
        let EncodingSettings { max_samples, buffers, clip } = record::from_value(settings)?;
        let (RoundInput { model, call, .. }, hook) =
            (RoundInput::from_value(shared.clone())?, hook_of(function));
        let sent = if hook == TRAIN { model } else { Model::default() };
        sent.check_tensors()?;
        let buffers = || buffers::find(sent.layout(), &buffers).map(|(buffers, _)| buffers);
        let scheme =
            match (&terms.privacy, terms.secure) {
                (Some(privacy), _) if hook == TRAIN => EncodingScheme::Clipped(
                    ClientMechanism::new(privacy, terms.noise_shares(), clip, &sent, &buffers()?)?,
                ),
                (None, Some(secure)) => EncodingScheme::Exact(ReplyEncoding::new(
                    secure,
                    &sent,
                    call.fednova.then(buffers).transpose()?,
                )),
                _ => return Err(Error::Invalid(format!("a run with {terms} has no such call"))),
            };
        Ok(Self { scheme, hook: hook.into(), max_samples: max_samples.unwrap_or(u64::MAX).max(1) })
    }

    /// Whether each client has a vector, whatever happens in its hook.
    pub fn is_clipped(&self) -> bool {
        matches!(self.scheme, EncodingScheme::Clipped(_))
    }

    /// How many words a reply of this `layout` has.
    pub fn words(&self, layout: &ReplyLayout) -> usize {
        match &self.scheme {
            EncodingScheme::Exact(encoding) => encoding.words(layout),
            EncodingScheme::Clipped(mechanism) => mechanism.words(),
        }
    }

    /// What to log if `answer` lacks a metric that privacy declares, or has one that pools. Nobody else can tell.
    pub fn warning_about_metrics(&self, answer: &Answer) -> Option<String> {
        let EncodingScheme::Clipped(mechanism) = &self.scheme else { return None };
        let score = answer.score.as_ref()?;
        let mut lacking = mechanism.lacking(&score.metrics);
        lacking.retain(|name| !score.pooled.contains_key(*name));
        let pooled: Vec<_> = score.pooled.keys().collect();
        let warnings = [
            (!lacking.is_empty()).then(|| format!(
                "train gives no metric {}, which privacy declares: it counts as the middle of its range",
                text::first_of(&lacking, 10)
            )),
            (!pooled.is_empty()).then(|| format!(
                "privacy withholds the pooled metric {}: it releases only plain numbers, so a declared one counts as the middle of its range",
                text::first_of(&pooled, 10)
            )),
        ];
        warnings.into_iter().flatten().reduce(|first, second| format!("{first}; {second}"))
    }

    /// The layout and the words of `answer`, or `None` if it sits out. Under privacy that is a zero update.
    pub fn encode(&self, answer: Answer) -> Result<Option<(ReplyLayout, Vec<u8>)>> {
        Ok(match (&self.scheme, self.update_in(answer)?) {
            (EncodingScheme::Exact(encoding), update) => {
                update.map(|it| encoding.encode(&it)).transpose()?
            }
            (EncodingScheme::Clipped(mechanism), Some(update)) => {
                Some((ReplyLayout::default(), mechanism.clipped(&update)?))
            }
            (EncodingScheme::Clipped(mechanism), None) => {
                Some((ReplyLayout::default(), mechanism.zero()?))
            }
        })
    }

    fn update_in(&self, answer: Answer) -> Result<Option<Update>> {
        if let Some(how) = answer.misfit {
            return Err(Error::BadReply(how));
        }
        if self.hook == QUERY {
            return Ok(answer
                .extra
                .map(|value| Update::new(Model::default(), 1).with_extra(value)));
        }
        let Some(score) = answer.score else { return Ok(None) };
        let samples =
            samples_from_value(&record::to_value(&score.samples)).map_err(Error::BadReply)?;
        let model = answer.model.filter(|_| self.hook == TRAIN).map(Model::of_value);
        let mut update = Update::new(model.unwrap_or_default(), samples.min(self.max_samples));
        (update.metrics, update.pooled) = (score.metrics, score.pooled);
        (update.extra, update.site_clients) =
            (answer.extra.unwrap_or_default(), answer.site_clients.unwrap_or(1));
        Ok(Some(update))
    }
}
