//! A model's names, dtypes and shapes, and how two layouts differ.

use std::collections::BTreeSet;
use std::fmt;

use indexmap::IndexMap;
use redpoll_sys::text;

use crate::Spec;

/// What PyTorch's wrappers add to the names of a module's tensors, and who adds it.
const WRAPPERS: &[(&str, &str)] =
    &[("module", "DataParallel"), ("_orig_mod", "torch.compile"), ("_module", "Opacus")];

/// The Python type that holds a model's tensors. A list's tensors are named `0`, `1`, ..., and a
/// single tensor `0`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[allow(missing_docs)]
pub enum Container {
    #[default]
    Dict,
    OrderedDict,
    List,
    Tuple,
    Single,
}

/// A model's names, dtypes and shapes, in order.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Layout {
    pub(crate) container: Container,
    pub(crate) specs: IndexMap<String, Spec>,
}

impl Layout {
    /// Each tensor's name and spec.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Spec)> {
        self.specs.iter().map(|(name, spec)| (name.as_str(), spec))
    }

    /// The bytes that the tensors take together.
    pub fn bytes(&self) -> usize {
        self.specs.values().map(Spec::bytes).sum()
    }

    #[doc(hidden)]
    pub fn container(&self) -> Container {
        self.container
    }

    /// Whether the two are equal, and have their tensors in the same order.
    #[doc(hidden)]
    pub fn is_identical_to(&self, other: &Self) -> bool {
        self.container == other.container && self.specs.iter().eq(&other.specs)
    }

    /// For each tensor of `reference`, its index in this layout.
    #[doc(hidden)]
    pub fn pair_with(&self, reference: &Self) -> Result<Vec<usize>, Mismatch> {
        let mut indices = Vec::with_capacity(self.specs.len());
        let mut faults = Vec::new();
        for (name, expected) in &reference.specs {
            let Some((index, _, spec)) = self.specs.get_full(name) else {
                faults.push((name.clone(), "is missing".to_owned()));
                continue;
            };
            faults.extend(spec.difference_from(expected).map(|cause| (name.clone(), cause)));
            indices.push(index);
        }
        if indices.len() < self.specs.len() {
            let extra = self.specs.keys().filter(|name| !reference.specs.contains_key(*name));
            faults.extend(extra.map(|name| (name.clone(), "is not expected".to_owned())));
        }
        match faults.is_empty() {
            true => Ok(indices),
            false => Err(Mismatch { faults, wrapper: self.wrapper_against(reference) }),
        }
    }

    /// The wrapper that the names differ by, if that is all that they differ by.
    fn wrapper_against(&self, reference: &Self) -> Option<&'static (&'static str, &'static str)> {
        let is_wrapper = |part: &str| WRAPPERS.iter().any(|(wrapper, _)| part == *wrapper);
        let bare = |layout: &Self| -> BTreeSet<String> {
            let bare = |name: &String| {
                name.split('.').filter(|part| !is_wrapper(part)).collect::<Vec<_>>().join(".")
            };
            layout.specs.keys().map(bare).collect()
        };
        let uses = |layout: &Self, wrapper: &str| {
            layout
                .specs
                .keys()
                .flat_map(|name| name.split('.'))
                .filter(|part| *part == wrapper)
                .count()
        };
        let differing =
            WRAPPERS.iter().find(|(wrapper, _)| uses(self, wrapper) != uses(reference, wrapper));
        differing.filter(|_| bare(self) == bare(reference))
    }
}

/// How a layout differs from its reference.
#[derive(Clone, Debug)]
pub struct Mismatch {
    /// Each tensor at fault, with its cause. Never empty.
    faults: Vec<(String, String)>,
    wrapper: Option<&'static (&'static str, &'static str)>,
}

impl Mismatch {
    /// The first tensor at fault.
    pub fn tensor(&self) -> &str {
        &self.faults[0].0
    }
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "tensor {} {}", text::line(self.tensor()), self.faults[0].1)?;
        let others: Vec<_> = self.faults[1..].iter().map(|(name, _)| name).collect();
        if !others.is_empty() {
            write!(f, "\n  (and {} more: {})", others.len(), text::some_of(&others))?;
        }
        if let Some((wrapper, source)) = self.wrapper {
            write!(
                f,
                "\n  The names differ only by the prefix \"{wrapper}.\", which {source} adds: "
            )?;
            write!(f, "save model.{wrapper}.state_dict() instead.")?;
        }
        Ok(())
    }
}
