//! A model: named tensors in order or, for a round of the user's own, any value.

use std::collections::BTreeMap;
use std::sync::Arc;

use redpoll_sys::{Error, Result, text};

use crate::{Container, Data, Home, Key, Layout, Tensor, Value};

/// Named tensors, in order. Clones share the elements.
///
/// A model can also be [any value](Model::of_value), which has no named tensors. No strategy combines those.
#[derive(Clone, Debug, Default)]
pub struct Model {
    layout: Arc<Layout>,
    data: Vec<Data>,
    metadata: BTreeMap<String, String>,
    /// The whole model, if it is not named tensors.
    any_value: Option<Arc<Value>>,
}

/// Equal models have the same tensors, bit for bit, in the same order.
impl PartialEq for Model {
    fn eq(&self, other: &Self) -> bool {
        self.layout.is_identical_to(&other.layout)
            && (&self.metadata, &self.any_value) == (&other.metadata, &other.any_value)
            && self.data == other.data
    }
}

impl Model {
    /// A model of `tensors`. Fails if a name comes twice.
    pub fn new<N: Into<String>>(tensors: impl IntoIterator<Item = (N, Tensor)>) -> Result<Self> {
        let mut layout = Layout::default();
        let mut data = Vec::new();
        for (name, mut tensor) in tensors {
            if tensor.spec.home == Home::NumPyScalar {
                tensor.spec.home = Home::NumPy;
            }
            let entry = layout.specs.entry(name.into());
            if let indexmap::map::Entry::Occupied(entry) = entry {
                let name = text::line(entry.key());
                return Err(Error::invalid(format!("tensor {name} comes twice")));
            }
            entry.or_insert(tensor.spec);
            data.push(tensor.data);
        }
        Ok(Self { layout: Arc::new(layout), data, ..Self::default() })
    }

    /// The model that `value` is. A dict or a list of tensors, or one tensor, gives named tensors.
    /// Any other value, such as the bytes of trees, is kept as it is.
    pub fn of_value(value: Value) -> Self {
        let is_tensor = |item: &Value| matches!(item, Value::Tensor(_));
        let is_flat = match &value {
            Value::Dict(entries) => entries.values().all(is_tensor),
            Value::List(items) | Value::Tuple(items) => items.iter().all(is_tensor),
            other => is_tensor(other),
        };
        let named = is_flat.then(|| Self::from_value(value.clone()).ok()).flatten();
        named.unwrap_or_else(|| Self { any_value: Some(value.into()), ..Self::default() })
    }

    /// The model as a dict, a list or a tensor, or the value that it was made of. It has no metadata.
    pub fn to_value(&self) -> Value {
        if let Some(value) = self.any_value() {
            return value.clone();
        }
        let mut tensors = self.iter().map(|(_, tensor)| Value::Tensor(tensor));
        match self.layout.container {
            Container::Dict | Container::OrderedDict => {
                Value::dict(self.layout.specs.keys().map(String::as_str).zip(tensors))
            }
            Container::List => Value::List(tensors.collect()),
            Container::Tuple => Value::Tuple(tensors.collect()),
            Container::Single => tensors.next().unwrap_or_default(),
        }
    }

    /// The names, dtypes and shapes.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The tensor called `name`.
    pub fn get(&self, name: &str) -> Option<Tensor> {
        let (index, _, spec) = self.layout.specs.get_full(name)?;
        Some(Tensor { spec: spec.clone(), data: self.data[index].clone() })
    }

    /// Each tensor, with its name.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, Tensor)> {
        let tensors = self.layout.iter().zip(&self.data);
        tensors
            .map(|((name, spec), data)| (name, Tensor { spec: spec.clone(), data: data.clone() }))
    }

    /// The text that a safetensors file keeps beside its tensors.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.metadata
    }

    /// The model with other metadata.
    pub fn with_metadata(self, metadata: BTreeMap<String, String>) -> Self {
        Self { metadata, ..self }
    }

    /// A copy in memory that depends on no file, and on nobody else's array.
    pub fn copied(&self) -> Result<Self> {
        let data = self.data.iter().map(|data| data.to_vec().map(Data::from));
        let any_value = self.any_value().cloned().map(Value::copied).transpose()?.map(Arc::new);
        Ok(Self { any_value, ..self.with_data(data.collect::<Result<_>>()?) })
    }
}

/// For the other crates of the workspace.
#[doc(hidden)]
impl Model {
    /// The value that the model is, unless it is named tensors.
    pub fn any_value(&self) -> Option<&Value> {
        self.any_value.as_deref()
    }

    /// Fails, with the reason, unless the model is named tensors.
    pub fn check_tensors(&self) -> Result<()> {
        self.any_value().map_or(Ok(()), |value| Self::from_value(value.clone()).map(drop))
    }

    /// Each tensor's bytes, in the layout's order.
    pub fn data(&self) -> &[Data] {
        &self.data
    }

    /// Each tensor's bytes, in the order of `reference`.
    pub fn paired_with(&self, reference: &Layout) -> Result<Vec<Data>, crate::Mismatch> {
        let indices = self.layout.pair_with(reference)?;
        Ok(indices.into_iter().map(|index| self.data[index].clone()).collect())
    }

    /// A model like this one, with other bytes of the same lengths.
    pub fn with_data(&self, data: Vec<Data>) -> Self {
        assert!(data.iter().map(Data::len).eq(self.data.iter().map(Data::len)));
        let (metadata, any_value) = (self.metadata.clone(), self.any_value.clone());
        Self { layout: self.layout.clone(), data, metadata, any_value }
    }

    pub fn into_tensors(self) -> impl ExactSizeIterator<Item = (String, Tensor)> {
        let specs = Arc::unwrap_or_clone(self.layout).specs.into_iter();
        specs.zip(self.data).map(|((name, spec), data)| (name, Tensor { spec, data }))
    }

    pub fn in_container(mut self, container: Container) -> Self {
        Arc::make_mut(&mut self.layout).container = container;
        self
    }

    /// The model with each tensor's [`Home`] replaced by `home(index, old)`.
    pub fn rehomed(mut self, home: impl Fn(usize, &Home) -> Home) -> Self {
        for (index, spec) in Arc::make_mut(&mut self.layout).specs.values_mut().enumerate() {
            spec.home = home(index, &spec.home);
        }
        self
    }

    /// All of the model as a value, for formats that give it back as it was.
    pub fn to_record(&self) -> Value {
        let metadata = self.metadata.iter().map(|(key, text)| (key.as_str(), text.as_str().into()));
        Value::dict([
            ("tensors", self.to_value()),
            ("ordered", (self.layout.container == Container::OrderedDict).into()),
            ("metadata", Value::dict(metadata)),
        ])
    }

    /// The inverse of [`Model::to_record`].
    pub fn from_record(mut record: Value) -> Result<Self> {
        let mut model = Self::of_value(record.take("tensors")?);
        if record.take("ordered")? {
            model = model.in_container(Container::OrderedDict);
        }
        Ok(model.with_metadata(record.take("metadata")?))
    }

    /// As [`Model::of_value`], but fails unless that gives named tensors.
    pub fn from_value(value: Value) -> Result<Self> {
        let numbered =
            |items: Vec<Value>| (0..).map(|n: u64| Key::from(n.to_string())).zip(items).collect();
        let (container, entries): (_, Vec<_>) = match value {
            Value::Dict(entries) => (Container::Dict, entries.into_iter().collect()),
            Value::List(items) => (Container::List, numbered(items)),
            Value::Tuple(items) => (Container::Tuple, numbered(items)),
            Value::Tensor(_) => (Container::Single, numbered(vec![value])),
            other => {
                return Err(Error::invalid(format!(
                    "a model is a mapping of names to arrays, a list of arrays or one array, not {}",
                    other.kind()
                )));
            }
        };
        let tensors = entries.into_iter().map(|entry| match entry {
            (Key::Str(name), Value::Tensor(tensor)) => Ok((name, tensor)),
            (Key::Str(name), other) => Err(Error::invalid(format!(
                "tensor {} is {}, not an array",
                text::line(&name),
                other.kind()
            ))),
            (Key::Int(name), _) => Err(Error::invalid(format!("the name {name} is not a string"))),
        });
        Ok(Self::new(tensors.collect::<Result<Vec<_>>>()?)?.in_container(container))
    }
}
