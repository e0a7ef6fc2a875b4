//! Pairs a model's tensors with a reference's, or says how the two differ.

use std::cell::OnceCell;
use std::collections::{BTreeSet, HashMap};
use std::fmt;

use redpoll_sys::text;

use crate::json::to_json;
use crate::{Data, Layout, Model, Typed, Value};

/// What PyTorch's wrappers add to the names of a module's tensors, and who adds it.
const WRAPPERS: &[(&str, &str)] =
    &[("module", "DataParallel"), ("_orig_mod", "torch.compile"), ("_module", "Opacus")];

/// How a model differs from its reference.
#[derive(Clone, Debug)]
pub struct Mismatch {
    /// What the message calls the item at fault: "tensor", or "entry" for any other leaf.
    noun: &'static str,
    /// Each name at fault, with its cause. Never empty.
    faults: Vec<(String, String)>,
    hint: Option<String>,
}

impl Mismatch {
    /// The first tensor at fault.
    pub fn tensor(&self) -> &str {
        &self.faults[0].0
    }
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {}", self.noun, text::line(self.tensor()), self.faults[0].1)?;
        let others: Vec<_> = self.faults[1..].iter().map(|(name, _)| name).collect();
        if !others.is_empty() {
            write!(f, "\n  (and {} more: {})", others.len(), text::some_of(&others))?;
        }
        self.hint.iter().try_for_each(|hint| write!(f, "\n  {hint}"))
    }
}

#[doc(hidden)]
impl Model {
    /// Each tensor's bytes, in the order of `reference`. The leaves that are not tensors must be equal.
    pub fn paired_with(&self, reference: &Layout) -> Result<Vec<Data>, Mismatch> {
        let data = self.tensors_paired_with(reference)?;
        let faults = differing_constants(self.layout(), reference);
        let hint = "Only arrays are combined. Any other entry must equal the reference's.";
        match faults.is_empty() {
            true => Ok(data),
            false => Err(Mismatch { noun: "entry", faults, hint: Some(hint.into()) }),
        }
    }

    /// As [`Model::paired_with`], for the tensors alone.
    ///
    /// Of tensors that are tied, either side may have only one, as `save_pretrained` writes them.
    pub fn tensors_paired_with(&self, reference: &Layout) -> Result<Vec<Data>, Mismatch> {
        let (own, mut is_used) = (self.layout(), vec![false; self.data().len()]);
        let (mut data, mut faults) = (Vec::with_capacity(reference.specs.len()), Vec::new());
        let by_position = OnceCell::new();
        for (at, (name, expected)) in reference.specs.iter().enumerate() {
            let found = own.specs.get_index_of(name).or_else(|| {
                let mut tied = reference.tied_with(at).map(|other| reference.name(other));
                own.index_in_a_list(name)
                    .filter(|_| reference.index_in_a_list(name).is_none())
                    .or_else(|| tied.find_map(|it| own.specs.get_index_of(it)))
                    .or_else(|| {
                        (*by_position.get_or_init(|| pair_by_position(own, reference)))
                            .then_some(at)
                    })
            });
            let Some(index) = found else {
                faults.push((name.clone(), "is missing".to_owned()));
                continue;
            };
            faults.extend(own.specs[index].difference_from(expected).map(|it| (name.clone(), it)));
            is_used[index] = true;
            data.push(self.data()[index].clone());
        }
        for index in (0..is_used.len()).filter(|index| !is_used[*index]) {
            let stands_in =
                |other: usize| is_used[other] && self.data()[other] == self.data()[index];
            if !own.tied_with(index).any(stands_in) {
                faults.push((own.name(index).to_owned(), "is not expected".to_owned()));
            }
        }
        if faults.is_empty() {
            return Ok(data);
        }
        let hint = wrapper_hint(own, reference)
            .or_else(|| prefix_hint(own, reference))
            .or_else(|| tie_hint(own, reference, &faults[0].0))
            .or_else(|| observer_hint(own, reference, &faults[0].0));
        Err(Mismatch { noun: "tensor", faults, hint })
    }
}

impl Layout {
    /// Whether the model is one named tuple that holds only tensors.
    #[doc(hidden)]
    pub fn is_a_named_tuple(&self) -> bool {
        let typed = self.tree().and_then(Typed::of);
        let Some(Typed::NamedTuple { items, .. }) = typed else { return false };
        items.iter().all(|item| matches!(item, Value::Tensor(_)))
    }

    /// Whether the model is a named tuple of tensors, and `other` has as many tensors, named `0`,
    /// `1` and so on.
    #[doc(hidden)]
    pub fn is_named_form_of(&self, other: &Self) -> bool {
        self.is_a_named_tuple()
            && self.specs.len() == other.specs.len()
            && other.specs.keys().enumerate().all(|(at, name)| *name == at.to_string())
    }

    /// A list's tensor `3` is `arr_3` in a file of `np.savez`, and the reverse.
    fn index_in_a_list(&self, name: &str) -> Option<usize> {
        let (number, other) = match name.strip_prefix("arr_") {
            Some(number) => (number, number.to_owned()),
            None => (name, format!("arr_{name}")),
        };
        number.parse::<u32>().ok().and_then(|_| self.specs.get_index_of(&other))
    }
}

/// Whether one layout is a named tuple of tensors and the other a plain tuple, as which the first
/// release stored named tuples.
fn pair_by_position(own: &Layout, reference: &Layout) -> bool {
    own.is_named_form_of(reference) || reference.is_named_form_of(own)
}

fn differing_constants(own: &Layout, reference: &Layout) -> Vec<(String, String)> {
    let (ours, theirs) = (own.constants(), reference.constants());
    let is_same =
        |((a, x), (b, y)): (&(String, Value), &(String, Value))| a == b && x.is_identical(y);
    if ours.len() == theirs.len() && ours.iter().zip(theirs).all(is_same) {
        return Vec::new();
    }
    let shown =
        |value| text::line(&to_json(value).to_string().chars().take(60).collect::<String>());
    let mut left: HashMap<_, _> = ours.iter().map(|(name, value)| (name, value)).collect();
    let mut faults = Vec::new();
    for (name, expected) in theirs {
        let cause = match left.remove(name) {
            None => "is missing".into(),
            Some(found) if found.is_identical(expected) => continue,
            Some(found) if shown(found) == shown(expected) => "has another value".into(),
            Some(found) => format!("is {}, expected {}", shown(found), shown(expected)),
        };
        faults.push((name.clone(), cause));
    }
    let extra = ours.iter().filter(|(name, _)| left.contains_key(name));
    faults.extend(extra.map(|(name, _)| (name.clone(), "is not expected".into())));
    faults
}

/// The advice for names that differ only by what one of PyTorch's wrappers adds.
fn wrapper_hint(own: &Layout, reference: &Layout) -> Option<String> {
    let is_wrapper = |part: &str| WRAPPERS.iter().any(|(wrapper, _)| part == *wrapper);
    let bare = |layout: &Layout| -> BTreeSet<String> {
        let bare = |name: &String| {
            name.split('.').filter(|part| !is_wrapper(part)).collect::<Vec<_>>().join(".")
        };
        layout.specs.keys().map(bare).collect()
    };
    let uses = |layout: &Layout, wrapper: &str| {
        layout.specs.keys().flat_map(|name| name.split('.')).filter(|it| *it == wrapper).count()
    };
    let (wrapper, source) =
        WRAPPERS.iter().find(|(wrapper, _)| uses(own, wrapper) != uses(reference, wrapper))?;
    (bare(own) == bare(reference)).then(|| format!(
        "The names differ only by the prefix \"{wrapper}.\", which {source} adds: save model.{wrapper}.state_dict() instead."
    ))
}

/// The advice for names that differ only by any other prefix, such as a Lightning module's `model.`.
fn prefix_hint(own: &Layout, reference: &Layout) -> Option<String> {
    let prefix_of = |longer: &Layout, shorter: &Layout| {
        let first = longer.specs.keys().next()?;
        let ends = first.match_indices('.').take(8).map(|(at, _)| &first[..=at]);
        let mut prefixes = ends.filter(|prefix| {
            let is_there = |rest: &str| shorter.specs.contains_key(rest);
            longer.specs.keys().all(|name| name.strip_prefix(prefix).is_some_and(is_there))
        });
        prefixes.next().map(text::line).filter(|_| longer.specs.len() == shorter.specs.len())
    };
    let prefix = prefix_of(own, reference).or_else(|| prefix_of(reference, own))?;
    Some(format!(
        "The names differ only by the prefix \"{prefix}\": one of the two was saved from a module or a dict that holds the other."
    ))
}

/// The advice for a tensor that only one side has, and that has the shape of an embedding.
fn tie_hint(own: &Layout, reference: &Layout, name: &str) -> Option<String> {
    let spec = own.specs.get(name).xor(reference.specs.get(name))?;
    let (embedding, _) = reference.iter().find(|(other, its)| {
        ["emb", "wte", "shared"].iter().any(|word| other.contains(word))
            && *other != name
            && (its.shape(), its.shape().len()) == (spec.shape(), 2)
    })?;
    Some(format!(
        "It may be tied to {}. save_pretrained writes one of two tied tensors, and a .safetensors file can't say that they are tied: save all alike, or as .pt files.",
        text::line(embedding)
    ))
}

/// The advice for an observer of quantisation-aware training whose shape has changed.
fn observer_hint(own: &Layout, reference: &Layout, name: &str) -> Option<String> {
    let is_observer =
        ["fake_quant.", "activation_post_process."].iter().any(|it| name.contains(it));
    (is_observer && own.specs.get(name)?.shape() != reference.specs.get(name)?.shape()).then(|| {
        "An observer with a range for each channel gets its shape in its first forward pass: run one before you take the first model's state_dict().".into()
    })
}
