//! `Auc`: the area under the ROC curve, from counts of positives and negatives in bins of the score.

use redpoll_tensor::Value;

use super::fields::{self, Fields, MAX_BINS, Poolable, invalid};
use crate::Result;

/// The area under the ROC curve. Scores in one bin count as tied. Its headline is the area.
#[derive(Clone, Debug, PartialEq)]
pub struct Auc {
    pub(super) positives: Vec<u64>,
    pub(super) negatives: Vec<u64>,
}

impl Auc {
    /// Counts `scores`, which are from 0 to 1, in so many `bins` of equal width.
    pub fn new(is_positive: &[bool], scores: &[f64], bins: usize) -> Result<Self> {
        fields::check_lengths("true and scores", is_positive.len(), scores.len())?;
        if !(1..=MAX_BINS).contains(&bins) {
            return invalid(format!("give from 1 to {MAX_BINS} bins, not {bins}"));
        }
        let (mut positives, mut negatives) = (vec![0; bins], vec![0; bins]);
        for (is_positive, score) in is_positive.iter().zip(scores) {
            if score.is_nan() {
                return invalid("a score is missing or NaN: leave such rows out");
            }
            if !(0.0..=1.0).contains(score) {
                return invalid(format!(
                    "scores must be from 0 to 1, not {score}: put logits through a sigmoid"
                ));
            }
            let counts = if *is_positive { &mut positives } else { &mut negatives };
            counts[((score * bins as f64) as usize).min(bins - 1)] += 1;
        }
        Ok(Self { positives, negatives })
    }

    /// The area; NaN unless there are both positives and negatives.
    pub fn area(&self) -> f64 {
        self.share_of_pairs(|below, tied| below + tied / 2.0)
    }

    /// How far at most the area of the exact scores is from [`Auc::area`].
    pub fn error(&self) -> f64 {
        self.share_of_pairs(|_, tied| tied / 2.0)
    }

    /// The share of all pairs of a positive and a negative that `count` finds for each positive, from
    /// the negatives in lower bins and those in its own.
    fn share_of_pairs(&self, count: fn(f64, f64) -> f64) -> f64 {
        let (mut below, mut pairs) = (0.0, 0.0);
        for (positives, negatives) in self.positives.iter().zip(&self.negatives) {
            pairs += *positives as f64 * count(below, *negatives as f64);
            below += *negatives as f64;
        }
        pairs / (fields::total(&self.positives) * below)
    }

    /// The rates of false and of true positives, as the threshold falls from 1 to 0 bin by bin.
    pub fn curve(&self) -> (Vec<f64>, Vec<f64>) {
        let rates = |counts: &[u64]| {
            let total = fields::total(counts);
            let running = [0].iter().chain(counts.iter().rev()).scan(0.0, |sum, count| {
                *sum += *count as f64;
                Some(*sum / total)
            });
            running.collect()
        };
        (rates(&self.negatives), rates(&self.positives))
    }
}

impl Poolable for Auc {
    fn headline(&self) -> f64 {
        self.area()
    }

    fn difference_from(&self, expected: &Self) -> Option<String> {
        let (bins, expected) = (self.positives.len(), expected.positives.len());
        (bins != expected).then(|| format!("has {bins} bins, expected {expected}"))
    }

    fn add(&mut self, other: &Self) {
        fields::add_counts(&mut self.positives, &other.positives);
        fields::add_counts(&mut self.negatives, &other.negatives);
    }

    fn fields(&self) -> Fields {
        vec![
            ("positives", fields::counts(&self.positives)),
            ("negatives", fields::counts(&self.negatives)),
        ]
    }

    fn from_fields(fields: &mut Value) -> Result<Self> {
        let positives = fields::take_counts(fields, "positives", |len| len > 0)?;
        let negatives = fields::take_counts(fields, "negatives", |len| len == positives.len())?;
        Ok(Self { positives, negatives })
    }

    fn summary(&self) -> Fields {
        let (false_rate, true_rate) = self.curve();
        vec![
            ("area", self.area().into()),
            ("error", self.error().into()),
            ("curve", Value::Tuple(vec![fields::floats(&false_rate), fields::floats(&true_rate)])),
        ]
    }
}
