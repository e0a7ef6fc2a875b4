//! `Histogram`: counts between fixed edges, and the quantiles that they give.

use redpoll_tensor::Value;

use super::fields::{self, Fields, Poolable, invalid};
use crate::Result;

/// How many values lie between each two edges. A bin holds its lower edge, and the last bin its upper
/// one too. Its headline is the median.
#[derive(Clone, Debug, PartialEq)]
pub struct Histogram {
    edges: Vec<f64>,
    /// The values below the first edge, those of each bin, those above the last edge, and the NaNs.
    counts: Vec<u64>,
}

impl Histogram {
    /// Fails unless there are two or more `edges`, which rise.
    pub fn new(values: &[f64], edges: &[f64]) -> Result<Self> {
        fields::check_edges(edges, 2)?;
        let (mut counts, last) = (vec![0; edges.len() + 2], edges.len() - 1);
        for &x in values {
            counts[match x {
                _ if x.is_nan() => last + 2,
                _ if x == edges[last] => last,
                _ => edges.partition_point(|edge| *edge <= x),
            }] += 1;
        }
        Ok(Self { edges: edges.to_vec(), counts })
    }

    /// The edges.
    pub fn edges(&self) -> &[f64] {
        &self.edges
    }

    /// The count of each bin.
    pub fn counts(&self) -> &[u64] {
        &self.counts[1..self.edges.len()]
    }

    /// How many values lie below the first edge.
    pub fn below(&self) -> u64 {
        self.counts[0]
    }

    /// How many values lie above the last edge.
    pub fn above(&self) -> u64 {
        self.counts[self.edges.len()]
    }

    /// How many values are NaN.
    pub fn missing(&self) -> u64 {
        self.counts[self.edges.len() + 1]
    }

    /// The value below which the share `q` of the values lies, if each bin's are spread evenly. It is
    /// infinite if it lies outside the edges, and NaN if there are no values.
    pub fn quantile(&self, q: f64) -> Result<f64> {
        if !(0.0..=1.0).contains(&q) {
            return invalid(format!("q must be from 0 to 1, not {q}"));
        }
        let counts = &self.counts[..=self.edges.len()];
        let (rank, mut before) = (q * fields::total(counts), 0.0);
        for (bin, count) in counts.iter().map(|count| *count as f64).enumerate() {
            if count > 0.0 && before + count >= rank {
                let low = bin.checked_sub(1).map_or(f64::NEG_INFINITY, |edge| self.edges[edge]);
                let high = self.edges.get(bin).copied().unwrap_or(f64::INFINITY);
                return Ok(match low.is_finite() && high.is_finite() {
                    true => low + (high - low) * (rank - before) / count,
                    false => low + high,
                });
            }
            before += count;
        }
        Ok(f64::NAN)
    }
}

impl Poolable for Histogram {
    fn headline(&self) -> f64 {
        self.quantile(0.5).unwrap_or(f64::NAN)
    }

    fn difference_from(&self, expected: &Self) -> Option<String> {
        fields::edges_difference(&self.edges, &expected.edges)
    }

    fn add(&mut self, other: &Self) {
        fields::add_counts(&mut self.counts, &other.counts);
    }

    fn fields(&self) -> Fields {
        let others = [self.below(), self.above(), self.missing()];
        vec![
            ("edges", fields::floats(&self.edges)),
            ("counts", fields::counts(self.counts())),
            ("below_above_missing", fields::counts(&others)),
        ]
    }

    fn from_fields(fields: &mut Value) -> Result<Self> {
        let edges = fields::take_floats(fields, "edges")?;
        fields::check_edges(&edges, 2)?;
        let bins = fields::take_counts(fields, "counts", |len| len == edges.len() - 1)?;
        let others = fields::take_counts(fields, "below_above_missing", |len| len == 3)?;
        Ok(Self { edges, counts: [&others[..1], &bins, &others[1..]].concat() })
    }

    fn summary(&self) -> Fields {
        vec![
            ("median", self.headline().into()),
            ("below", fields::signed(self.below()).into()),
            ("above", fields::signed(self.above()).into()),
            ("missing", fields::signed(self.missing()).into()),
            ("edges", fields::floats(&self.edges)),
            ("counts", fields::counts(self.counts())),
        ]
    }
}
