//! The one container that holds a flat model's tensors.

use crate::{Dict, Key, Typed, Value};

/// The Python type that holds a model's tensors. A list's tensors are named `0`, `1`, ..., and a
/// single tensor `0`. A nested model counts as a dict, whose names are paths joined with dots.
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

/// The container that `value` is, if all that it holds is what `is_tensor` accepts.
pub(crate) fn flat_container(value: &Value, is_tensor: fn(&Value) -> bool) -> Option<Container> {
    let is_flat = |entries: &Dict| {
        entries.iter().all(|(key, item)| matches!(key, Key::Str(_)) && is_tensor(item))
    };
    match (value, Typed::of(value)) {
        _ if is_tensor(value) => Some(Container::Single),
        (_, Some(Typed::OrderedDict { entries, .. })) => {
            is_flat(entries).then_some(Container::OrderedDict)
        }
        (Value::Dict(entries), None) => is_flat(entries).then_some(Container::Dict),
        (Value::List(items), _) => items.iter().all(is_tensor).then_some(Container::List),
        (Value::Tuple(items), _) => items.iter().all(is_tensor).then_some(Container::Tuple),
        _ => None,
    }
}
