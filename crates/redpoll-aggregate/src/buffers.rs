//! Finds a model's *buffers*: its integer tensors, batch statistics, and tensors that the user
//! names.
//!
//! Buffers are statistics, not weights: momentum would carry a variance below zero. So server
//! optimisers, FedNova and FedBuff give buffers the plain mean, and compression leaves them exact.
//! Other strategies, such as the median, treat them like any tensor.

use glob::Pattern;
use redpoll_sys::text;
use redpoll_tensor::{Container, Layout};

use crate::{Error, Result};

const SUFFIXES: [&str; 4] = ["running_mean", "running_var", "moving_mean", "moving_variance"];

/// Whether `name` is that of a batch statistic in Flax. Linen keeps batch statistics under
/// `batch_stats`. NNX has a `mean` and a `var` beside a layer's parameters.
fn is_of_flax(name: &str, layout: &Layout) -> bool {
    let is_under = |collection| name.split('.').any(|part| part == collection);
    let has_other = |own, other| {
        name.strip_suffix(own).is_some_and(|layer| layout.has(&format!("{layer}{other}")))
    };
    is_under("batch_stats")
        || !is_under("params") && (has_other(".mean", ".var") || has_other(".var", ".mean"))
}

/// For each tensor whether it is a buffer, and any warnings about `patterns`.
pub fn find(layout: &Layout, patterns: &[String]) -> Result<(Vec<bool>, Vec<String>)> {
    let is_list = matches!(layout.container(), Container::List | Container::Tuple);
    let mut buffers: Vec<_> = layout
        .iter()
        .map(|(name, spec)| {
            !spec.dtype().is_float()
                || SUFFIXES.iter().any(|end| name.ends_with(end))
                || layout.is_nested() && is_of_flax(name, layout)
        })
        .collect();
    let mut warnings = Vec::new();
    if is_list && patterns.is_empty() {
        warnings.push(
            "a list has no names, so batch-norm statistics will be treated as weights: \
             give their indices as buffers"
                .to_owned(),
        );
    }
    for pattern in patterns {
        let shown = text::line(pattern);
        let glob = Pattern::new(pattern).map_err(|error| {
            Error::Invalid(format!("buffers: {shown} is no glob: {}", error.msg))
        })?;
        let from_end = pattern.strip_prefix('-').and_then(|n| n.parse::<usize>().ok());
        let index = from_end.map_or(pattern.parse().ok(), |n| buffers.len().checked_sub(n));
        let index = index.filter(|_| is_list || layout.is_a_named_tuple());
        let mut found = false;
        for (at, (name, _)) in layout.iter().enumerate() {
            if glob.matches(name) || name == pattern || index == Some(at) {
                (buffers[at], found) = (true, true);
            }
        }
        if !found {
            warnings.push(format!("buffers: {shown} matches no tensor"));
        }
    }
    Ok((buffers, warnings))
}
