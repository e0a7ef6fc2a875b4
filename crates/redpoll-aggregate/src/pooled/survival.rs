//! `Survival`: the Kaplan-Meier curve, from counts of events and of censored times at fixed edges.

use redpoll_tensor::Value;

use super::fields::{self, Fields, Poolable, invalid};
use crate::Result;

/// The Kaplan-Meier estimate. Each time is rounded up to an edge, so the curve is exact if the times
/// lie on edges. Its headline is the median time.
#[derive(Clone, Debug, PartialEq)]
pub struct Survival {
    edges: Vec<f64>,
    /// The events at each edge, and then those after the last.
    pub(super) events: Vec<u64>,
    /// The same for the times that ended without an event.
    pub(super) censored: Vec<u64>,
}

impl Survival {
    /// `events` says of each of `times` whether it ended in the event, or was censored.
    pub fn new(times: &[f64], events: &[bool], edges: &[f64]) -> Result<Self> {
        fields::check_lengths("times and events", times.len(), events.len())?;
        fields::check_edges(edges, 1)?;
        let zeros = vec![0; edges.len() + 1];
        let mut found = Self { edges: edges.to_vec(), events: zeros.clone(), censored: zeros };
        for (time, is_event) in times.iter().zip(events) {
            if time.is_nan() || *time < 0.0 {
                return invalid(format!("times must be 0 or more, not {time}"));
            }
            let counts = if *is_event { &mut found.events } else { &mut found.censored };
            counts[edges.partition_point(|edge| edge < time)] += 1;
        }
        Ok(found)
    }

    /// The edges.
    pub fn edges(&self) -> &[f64] {
        &self.edges
    }

    /// The share that is still without the event just after each edge; NaN if there are no times.
    pub fn curve(&self) -> Vec<f64> {
        let mut at_risk = fields::total(&self.events) + fields::total(&self.censored);
        let mut share = if at_risk > 0.0 { 1.0 } else { f64::NAN };
        let after = |(events, censored): (&u64, &u64)| {
            if *events > 0 {
                share *= (at_risk - *events as f64) / at_risk;
            }
            at_risk -= *events as f64 + *censored as f64;
            share
        };
        self.events.iter().zip(&self.censored).take(self.edges.len()).map(after).collect()
    }

    /// The first edge at which the curve is down to a half; infinite if there is none.
    pub fn median(&self) -> f64 {
        // A product that is exactly a half may have been rounded to a little more.
        const HALF: f64 = 0.5 + 1e-12;
        let curve = self.curve();
        match curve.iter().position(|share| *share <= HALF) {
            Some(edge) => self.edges[edge],
            None if curve[0].is_nan() => f64::NAN,
            None => f64::INFINITY,
        }
    }
}

impl Poolable for Survival {
    fn headline(&self) -> f64 {
        self.median()
    }

    fn difference_from(&self, expected: &Self) -> Option<String> {
        fields::edges_difference(&self.edges, &expected.edges)
    }

    fn add(&mut self, other: &Self) {
        fields::add_counts(&mut self.events, &other.events);
        fields::add_counts(&mut self.censored, &other.censored);
    }

    fn fields(&self) -> Fields {
        vec![
            ("edges", fields::floats(&self.edges)),
            ("events", fields::counts(&self.events)),
            ("censored", fields::counts(&self.censored)),
        ]
    }

    fn from_fields(fields: &mut Value) -> Result<Self> {
        let edges = fields::take_floats(fields, "edges")?;
        fields::check_edges(&edges, 1)?;
        let mut take = |name| fields::take_counts(fields, name, |len| len == edges.len() + 1);
        Ok(Self { events: take("events")?, censored: take("censored")?, edges })
    }

    fn summary(&self) -> Fields {
        vec![
            ("median", self.median().into()),
            ("edges", fields::floats(&self.edges)),
            ("curve", fields::floats(&self.curve())),
        ]
    }
}
