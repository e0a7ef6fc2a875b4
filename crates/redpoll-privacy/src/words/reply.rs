//! A whole reply as words, and the mean that their sum stands for. Nothing is clipped: a number that
//! does not fit fails its site.
//!
//! The model's words come first: round(samples × (new − old) × 2^precision). Then come the samples, the
//! weighted metrics, the pooled metrics and the extra, and last the check words.

use std::collections::BTreeMap;

use redpoll_aggregate::pooled::Pooled;
use redpoll_aggregate::{Update, samples_from_value};
use redpoll_sys::memory::zeroed;
use redpoll_sys::text;
use redpoll_tensor::{Model, Value, record};

use super::layout::ReplyLayout;
use super::model::ModelWords;
use super::sum::{CHECK_WORDS, WordSum};
use super::values::{FlatValue, SumReader, write_floats, write_integers};
use super::wide;
use crate::error::{Result, bad_reply, invalid};
use crate::terms::SecureTerms;

/// The metric by which FedNova divides a site's change.
const STEPS: &str = "steps";

/// The encoding for one call. A score or a query's value is an update without a model.
pub struct ReplyEncoding {
    terms: SecureTerms,
    model: ModelWords,
    /// The entries of the model that hold text.
    texts: BTreeMap<String, String>,
    /// Under FedNova, whether each tensor is a buffer.
    fednova_buffers: Option<Vec<bool>>,
}

/// What the sum of sites' replies says.
pub struct ReplySum {
    /// The weighted means of the models and the metrics, and the sums of all else. Its `site_clients`
    /// is 1 plus the further clients that the sites stand for.
    pub update: Update,
    /// The metrics that were NaN or infinite somewhere, which their means leave out.
    pub incomplete: Vec<String>,
}

impl ReplyEncoding {
    /// For replies to a call that has `sent` this model to be trained, or an empty one.
    pub fn new(terms: SecureTerms, sent: &Model, fednova_buffers: Option<Vec<bool>>) -> Self {
        Self {
            terms,
            model: ModelWords::new(sent, |_| true),
            texts: texts_of(sent),
            fednova_buffers,
        }
    }

    /// How many words a reply of this `layout` has.
    pub fn words(&self, layout: &ReplyLayout) -> usize {
        layout.words().saturating_add(self.model.words() + CHECK_WORDS)
    }

    fn is_per_step(&self, tensor: usize) -> bool {
        self.fednova_buffers.as_ref().is_some_and(|buffers| !buffers[tensor])
    }

    /// The layout and the words of `update`.
    pub fn encode(&self, update: &Update) -> Result<(ReplyLayout, Vec<u8>)> {
        let (new, samples) = (self.model.pair(&update.model)?, update.samples);
        let steps = match (&self.fednova_buffers, update.metrics.get(STEPS)) {
            (None, _) => 1.0,
            (_, Some(steps)) if (1e-9..=1e15).contains(steps) => *steps,
            _ => return bad_reply(format!("fednova needs the metric {STEPS}, a count above 0")),
        };
        let rest = beside_the_model(update, &self.texts)?;
        let mut vector = zeroed(8 * self.words(&rest.layout))?;
        let (words, other_words) = vector.as_chunks_mut().0.split_at_mut(self.model.words());
        self.model.encode(words, |block, words, scratch| {
            let what =
                || format!("the change of tensor {} times its samples", text::line(block.name));
            if !block.dtype.is_float() {
                let weighted =
                    block.integer_differences(&new)?.into_iter().map(|it| it * i128::from(samples));
                return write_integers(weighted, &self.terms, words, what);
            }
            let weight = samples as f64 / if self.is_per_step(block.index) { steps } else { 1.0 };
            write_floats(block.differences(&new, scratch)?, weight, &self.terms, words, what)
        })?;
        rest.write(&self.terms, other_words)?;
        Ok((rest.layout, vector))
    }

    /// What the `sum` of replies with this `layout` says.
    pub fn decode(&self, layout: &ReplyLayout, sum: &WordSum) -> Result<ReplySum> {
        let (word, precision) = (self.model.words(), self.terms.precision);
        let mut reader = SumReader { items: layout.0.iter(), sum, word, precision };
        let samples = samples_from_value(&reader.value(0)?).or_else(invalid)?;
        let further_clients: u32 = record::from_value(reader.value(0)?)?;
        let weighted: BTreeMap<String, (u64, f64)> = record::from_value(reader.value(0)?)?;
        let (pooled, extra) = (Pooled::all_from_value(reader.value(0)?)?, reader.value(0)?);

        let incomplete = weighted.iter().filter(|(_, (weight, _))| *weight < samples);
        let incomplete = incomplete.map(|(name, _)| name.clone()).collect();
        let means = weighted.into_iter().map(|(name, (weight, sum))| (name, sum / weight as f64));
        let metrics: BTreeMap<_, _> = means.collect();
        let divisor = libm::ldexp(samples as f64, precision as i32);
        let steps = metrics.get(STEPS).copied().unwrap_or(f64::NAN);
        let divisor = |tensor| if self.is_per_step(tensor) { divisor / steps } else { divisor };
        let mut update = Update::new(self.model.moved_by(sum, divisor, samples)?, samples);
        (update.metrics, update.pooled, update.extra) = (metrics, pooled, extra);
        update.site_clients += u64::from(further_clients);
        Ok(ReplySum { update, incomplete })
    }
}

/// The entries of `model` that hold text, by their names.
fn texts_of(model: &Model) -> BTreeMap<String, String> {
    let text = |(name, value): &(String, Value)| match value {
        Value::Str(text) => Some((name.clone(), text.clone())),
        _ => None,
    };
    model.layout().constants().iter().filter_map(text).collect()
}

fn beside_the_model(update: &Update, models_texts: &BTreeMap<String, String>) -> Result<FlatValue> {
    let samples = record::to_value(&update.samples);
    // Each metric has its own weight, since a NaN counts for nothing.
    let metrics = update.metrics.iter().map(|(name, value)| {
        let pair = match value * update.samples as f64 {
            weighted if wide::fits(weighted) => vec![samples.clone(), weighted.into()],
            _ => vec![Value::Int(0), 0.0.into()],
        };
        (name.as_str(), Value::List(pair))
    });
    let mut flat = FlatValue::default();
    flat.add("samples", samples.clone())?;
    flat.add("clients", record::to_value(&update.site_clients.saturating_sub(1)))?;
    flat.add("metrics", Value::dict(metrics))?;
    flat.add("metrics", Pooled::all_to_value(&update.pooled))?;
    // An extra in the model's form, as SCAFFOLD's is, has each of the model's texts in the same place.
    flat.are_texts_public = !models_texts.is_empty()
        && Model::from_value(update.extra.clone()).is_ok_and(|it| texts_of(&it) == *models_texts);
    flat.add("its value", update.extra.clone()).map(|()| flat)
}
