//! A model: named tensors in order or, for a round of the user's own, any value.

use std::collections::BTreeMap;
use std::sync::Arc;

use redpoll_sys::{Error, Result, text};

use crate::checkpoint::settings::FolderSettings;
use crate::container::flat_container;
use crate::tree::{self, Tree};
use crate::{Container, Data, Home, Layout, Tensor, Typed, Value};

/// Named tensors, in order. Clones share the elements.
///
/// A [nested](Model::of_value) model's tensors are named by their paths, joined with dots. A model can also
/// be a value without tensors, such as the bytes of trees. No strategy combines such models.
#[derive(Clone, Debug, Default)]
pub struct Model {
    pub(crate) layout: Arc<Layout>,
    pub(crate) data: Vec<Data>,
    pub(crate) metadata: BTreeMap<String, String>,
    /// The whole model, if it is not named tensors.
    any_value: Option<Arc<Value>>,
    /// What its Hugging Face folder says, if it has been opened as an update.
    pub(crate) settings: Option<Arc<FolderSettings>>,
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
        let tensors = tensors.into_iter().map(|(name, tensor)| match tensor.spec.home {
            Home::NumPyScalar => (name, tensor.at_home(Home::NumPy)),
            _ => (name, tensor),
        });
        Self::with_layout(Layout::default(), tensors)
    }

    /// A model of `tensors`, whose specs are added to `layout`.
    fn with_layout<N: Into<String>>(
        mut layout: Layout,
        tensors: impl IntoIterator<Item = (N, Tensor)>,
    ) -> Result<Self> {
        let mut data = Vec::new();
        for (name, tensor) in tensors {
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

    /// Makes a model of `value`. Tensors in any nesting of dicts, lists and tuples give named
    /// tensors, and the other leaves are carried along. Any other value, such as the bytes of
    /// trees, is kept as it is.
    pub fn of_value(value: Value) -> Self {
        let may_be_named = value.has_tensors() || flat_container(&value, is_tensor).is_some();
        let named = may_be_named.then(|| Self::from_value(value.clone()).ok()).flatten();
        named.unwrap_or_else(|| Self { any_value: Some(value.into()), ..Self::default() })
    }

    /// The model as the value that it was made of, or else as a dict. It has no metadata.
    pub fn to_value(&self) -> Value {
        match (self.any_value(), &self.layout.tree) {
            (Some(value), _) => value.clone(),
            (_, Some(tree)) if tree.is_nested => tree.filled(self.iter().map(|(_, tensor)| tensor)),
            _ => self.layout.flat_value(self.iter().map(|(_, tensor)| tensor)),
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
    /// The whole model as a value, or `None` if the model is named tensors.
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

    /// A model like this one, with other bytes of the same lengths.
    pub fn with_data(&self, data: Vec<Data>) -> Self {
        assert!(data.iter().map(Data::len).eq(self.data.iter().map(Data::len)));
        let (metadata, any_value) = (self.metadata.clone(), self.any_value.clone());
        let (layout, settings) = (self.layout.clone(), self.settings.clone());
        Self { layout, data, metadata, any_value, settings }
    }

    /// As [`Model::to_value`], with all the [`Typed`] forms of a flat model too. The tensors are
    /// moved, so bytes that had one owner still have one.
    pub fn into_typed_value(self) -> Value {
        if let Some(value) = self.any_value {
            return Arc::unwrap_or_clone(value);
        }
        let specs = self.layout.specs.values().cloned();
        let tensors = specs.zip(self.data).map(|(spec, data)| Tensor { spec, data });
        match (&self.layout.tree, self.layout.container) {
            (Some(tree), _) => tree.filled(tensors),
            (None, container) => match self.layout.flat_value(tensors) {
                Value::Dict(entries) if container == Container::OrderedDict => {
                    Typed::ordered_dict(entries, Value::None)
                }
                other => other,
            },
        }
    }

    /// Whether a worker of the first release, which knows only flat models and its own dtypes, can
    /// read the model.
    pub fn is_of_version_1(&self) -> bool {
        self.any_value.is_none()
            && !self.layout.is_nested()
            && self.layout.specs.values().all(|spec| spec.is_of_version_1())
    }

    /// The model with the form of `tree`, which is what [`Layout::tree`] gave. Fails if the tree's
    /// tensors have other names than the model's.
    pub fn in_tree(&self, tree: Value) -> Result<Self> {
        let (tree, container, places) = Tree::split(tree)?;
        let tensors = places.into_iter().map(|(name, _)| match self.get(&name) {
            Some(tensor) => Ok((name, tensor)),
            None => Err(Error::invalid(format!("tensor {} is missing", text::line(&name)))),
        });
        let layout = Layout { container, tree: Some(tree), ..Layout::default() };
        let model = Self::with_layout(layout, tensors.collect::<Result<Vec<_>>>()?)?;
        if let Some(name) =
            self.layout.specs.keys().find(|it| !model.layout.specs.contains_key(*it))
        {
            return Err(Error::invalid(format!("tensor {} has no place in it", text::line(name))));
        }
        Ok(model.with_metadata(self.metadata.clone()).with_tied_names(&self.layout.tied_names()))
    }

    pub(crate) fn layout_mut(&mut self) -> &mut Layout {
        Arc::make_mut(&mut self.layout)
    }

    pub fn in_container(mut self, container: Container) -> Self {
        self.layout_mut().container = container;
        self
    }

    /// The model with each tensor's [`Home`] replaced by `home(index, old)`.
    pub fn rehomed(mut self, home: impl Fn(usize, &Home) -> Home) -> Self {
        for (index, spec) in self.layout_mut().specs.values_mut().enumerate() {
            spec.home = home(index, &spec.home);
        }
        self
    }

    /// As [`Model::of_value`], but fails unless that gives named tensors.
    pub fn from_value(value: Value) -> Result<Self> {
        let (value, container) = match (flat_container(&value, is_tensor), Typed::of(&value)) {
            (Some(container), None) => (value, container),
            (Some(container), Some(Typed::OrderedDict { entries, metadata: Value::None })) => {
                (entries.clone().into(), container)
            }
            (None, _) if !value.has_tensors() => return Err(tree::without_tensors(&value)),
            _ => {
                let (tree, container, tensors) = Tree::split(value)?;
                let layout = Layout { container, tree: Some(tree), ..Layout::default() };
                return Self::with_layout(layout, tensors);
            }
        };
        let numbered = |items: Vec<Value>| (0..).map(|n: u64| n.to_string()).zip(items).collect();
        let entries: Vec<_> = match value {
            Value::Dict(entries) => {
                entries.into_iter().map(|(key, it)| (key.to_string(), it)).collect()
            }
            Value::List(items) | Value::Tuple(items) => numbered(items),
            tensor => numbered(vec![tensor]),
        };
        let tensors = entries.into_iter().filter_map(|entry| match entry {
            (name, Value::Tensor(tensor)) => Some((name, tensor)),
            _ => None,
        });
        Ok(Self::new(tensors)?.in_container(container))
    }
}

fn is_tensor(value: &Value) -> bool {
    matches!(value, Value::Tensor(_))
}
