//! `Counts`: how often each label comes.

use indexmap::IndexMap;
use redpoll_tensor::{Key, Value};

use super::fields::{self, Fields, Poolable, invalid};
use crate::Result;
use crate::integers::integer;

/// How often each label comes. Clients may know different labels. Its headline is the total.
///
/// One site may read as numbers a column that another reads as text. So where both 1 and "1" come, they
/// count together, under the text.
#[derive(Clone, Debug)]
pub struct Counts {
    counts: IndexMap<Key, u64>,
    missing: u64,
    /// Whether the labels are to be sorted when they are read. A sort at each `add` would be too slow.
    needs_sorting: bool,
    /// Whether its labels were given, and not found in the data.
    pub(super) has_categories: bool,
}

impl PartialEq for Counts {
    fn eq(&self, other: &Self) -> bool {
        let [own, others] = [self, other].map(|it| it.counts().collect::<IndexMap<_, _>>());
        (own, self.missing) == (others, other.missing)
    }
}

/// The labels in a list or a vector. None and NaN are missing, and 1.0 and true are the label 1.
pub fn labels_from_value(labels: Value) -> Result<Vec<Option<Key>>> {
    let label = |item: Value| match (item.as_f64(), item) {
        (_, Value::None) => Ok(None),
        (_, Value::Str(text)) => Ok(Some(Key::Str(text))),
        (_, Value::Int(number)) => Ok(Some(Key::Int(number))),
        (Some(x), _) if x.is_nan() => Ok(None),
        (Some(x), _) if x == x as i64 as f64 => Ok(Some(Key::Int(x as i64))),
        (Some(x), _) => invalid(format!("a label is text or a whole number, not {x}")),
        (None, other) => {
            invalid(format!("a label is text or a whole number, not {}", other.kind()))
        }
    };
    match labels {
        Value::List(items) => items.into_iter().map(label).collect(),
        Value::Tensor(tensor) if tensor.spec().dtype().is_float() => {
            tensor.to_f64()?.into_iter().map(Value::Float).map(label).collect()
        }
        Value::Tensor(tensor) => {
            let (dtype, bytes) = (tensor.spec().dtype(), tensor.data().to_vec()?);
            let label = |bytes| match i64::try_from(integer(dtype, bytes)) {
                Ok(number) => Ok(Some(number.into())),
                Err(_) => invalid("a label that is a number must be below 2^63"),
            };
            bytes.chunks_exact(dtype.size()).map(label).collect()
        }
        other => invalid(format!("labels must be a list, not {}", other.kind())),
    }
}

/// The labels of a metric's field, none of which is missing.
pub(super) fn take_labels(fields: &mut Value, name: &str) -> Result<Vec<Key>> {
    let labels = labels_from_value(fields.take(name)?)?.into_iter().collect::<Option<_>>();
    labels.map_or_else(|| invalid(format!("{name} has None")), Ok)
}

/// Maps each of `labels` to `value(index)`. Fails if a label comes twice; the error calls the
/// labels `what`.
pub(super) fn distinct<T>(
    what: &str,
    labels: &[Key],
    value: impl Fn(usize) -> T,
) -> Result<IndexMap<Key, T>> {
    let mut found = IndexMap::with_capacity(labels.len());
    for (index, label) in labels.iter().enumerate() {
        if found.insert(label.clone(), value(index)).is_some() {
            return invalid(format!("{} comes twice in the {what}", fields::shown(label)));
        }
    }
    Ok(found)
}

impl Counts {
    /// Counts `labels`, of which `None` is missing. With `categories`, the counts are of exactly
    /// these labels, in this order, and any other label is an error. Without, they are of the
    /// labels that occur, sorted.
    pub fn new(
        labels: impl IntoIterator<Item = Option<Key>>,
        categories: Option<&[Key]>,
    ) -> Result<Self> {
        let counts = distinct("categories", categories.unwrap_or_default(), |_| 0)?;
        let has_categories = categories.is_some();
        let mut found = Self { counts, missing: 0, needs_sorting: !has_categories, has_categories };
        for label in labels {
            match label {
                None => found.missing += 1,
                Some(label) if categories.is_some() && !found.counts.contains_key(&label) => {
                    return invalid(format!("{} is not in the categories", fields::shown(&label)));
                }
                Some(label) => *found.counts.entry(label).or_default() += 1,
            }
        }
        Ok(found)
    }

    /// Each label, and its count.
    pub fn counts(&self) -> impl ExactSizeIterator<Item = (&Key, u64)> {
        let mut merged: Vec<_> = self.counts.values().copied().map(Some).collect();
        for (index, (label, count)) in self.counts.iter().enumerate() {
            if let Key::Int(number) = label
                && let Some(text) = self.counts.get_index_of(number.to_string().as_str())
            {
                (merged[text], merged[index]) =
                    (Some(self.counts[text].saturating_add(*count)), None);
            }
        }
        let labelled = self.counts.keys().zip(merged);
        let mut counts: Vec<_> =
            labelled.filter_map(|(label, count)| Some((label, count?))).collect();
        if self.needs_sorting {
            // Numbers come before text.
            counts.sort_by_key(|&(label, _)| match label {
                Key::Int(number) => (None, *number),
                Key::Str(text) => (Some(text), 0),
            });
        }
        counts.into_iter()
    }

    /// How many labels are missing.
    pub fn missing(&self) -> u64 {
        self.missing
    }
}

impl Poolable for Counts {
    fn headline(&self) -> f64 {
        fields::total(&self.counts.values().copied().collect::<Vec<_>>())
    }

    fn difference_from(&self, _: &Self) -> Option<String> {
        None
    }

    fn add(&mut self, other: &Self) {
        self.needs_sorting =
            self.needs_sorting || !self.counts.keys().eq(other.counts().map(|(label, _)| label));
        for (label, more) in &other.counts {
            let count = self.counts.entry(label.clone()).or_default();
            *count = count.saturating_add(*more);
        }
        self.has_categories &= other.has_categories;
        self.missing = self.missing.saturating_add(other.missing);
    }

    fn fields(&self) -> Fields {
        let (labels, numbers): (Vec<_>, Vec<_>) = self.counts().unzip();
        let mut fields = vec![
            ("labels", fields::labels(labels.into_iter())),
            ("counts", fields::counts(&numbers)),
            ("missing", fields::signed(self.missing).into()),
        ];
        fields.extend(self.has_categories.then(|| ("categories", true.into())));
        fields
    }

    fn from_fields(fields: &mut Value) -> Result<Self> {
        let labels = take_labels(fields, "labels")?;
        let counts = fields::take_counts(fields, "counts", |len| len == labels.len())?;
        let counts = distinct("labels", &labels, |index| counts[index])?;
        let has_categories = fields.take::<Option<bool>>("categories")? == Some(true);
        Ok(Self { counts, missing: fields.take("missing")?, needs_sorting: false, has_categories })
    }

    fn summary(&self) -> Fields {
        let counts = self.counts().map(|(label, n)| (label.clone(), fields::signed(n).into()));
        vec![("counts", Value::dict(counts)), ("missing", fields::signed(self.missing).into())]
    }
}
