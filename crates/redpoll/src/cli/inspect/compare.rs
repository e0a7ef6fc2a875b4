//! Finds the files that differ from the rest.

use std::collections::BTreeMap;

use redpoll_aggregate::survey;
use redpoll_sys::text;

use super::file::InspectedFile;
use crate::cli::Result;
use crate::cli::output::number;
use crate::{AggregateError, Model, Strategy, Update};

/// A file is far from the rest at this many times their usual distance from the median.
const FAR: f64 = 3.0;

impl InspectedFile {
    /// What files must share to be combined.
    fn signature(&self) -> BTreeMap<&str, (&str, &[usize], usize)> {
        let tensors = self.model.layout().iter().zip(&self.non_finite);
        tensors
            .map(|((name, spec), (_, infinities))| {
                (name, (spec.outer_dtype(), spec.outer_shape(), *infinities))
            })
            .collect()
    }

    fn tensor_with_nan(&self) -> Option<&str> {
        let mut tensors = self.model.layout().iter().zip(&self.non_finite);
        tensors.find(|(_, (nans, _))| *nans > 0).map(|((name, _), _)| name)
    }

    /// The tensors that distances are taken over.
    fn weights(&self) -> Result<Model> {
        let counts = survey::is_a_weight(&self.model);
        Ok(Model::new(self.model.iter().filter(|(_, tensor)| counts(tensor.spec())))?)
    }
}

/// Notes how each file differs. Returns the index of a file with the most common layout, and the
/// findings to print.
pub(super) fn compare(files: &mut [InspectedFile]) -> Result<(usize, Vec<String>)> {
    let mut groups = BTreeMap::<_, Vec<usize>>::new();
    files
        .iter()
        .enumerate()
        .for_each(|(index, file)| groups.entry(file.signature()).or_default().push(index));
    let most = groups
        .into_values()
        .max_by_key(|group| (group.len(), usize::MAX - group[0]))
        .unwrap_or_default();

    let (usual, usual_name) = (files[most[0]].model.clone(), files[most[0]].name.clone());
    let (mut alike, mut findings) = (Vec::new(), Vec::new());
    for (index, file) in files.iter_mut().enumerate() {
        if let Err(mismatch) = file.model.paired_with(usual.layout()) {
            file.note = "other layout".into();
            findings.push(format!("{} does not match {usual_name}\n  {mismatch}", file.name));
        } else if let Some(tensor) = file.tensor_with_nan() {
            file.note = format!("NaN in {}", text::line(tensor));
        } else if most.binary_search(&index).is_err() {
            let has_other_names = file.model.layout().iter().len() != usual.layout().iter().len()
                || file.model.layout().iter().any(|(name, _)| !usual.layout().has(name));
            file.note =
                if has_other_names { "other names, which pair" } else { "other infinities" }.into();
        } else {
            alike.push(file);
        }
    }
    findings.extend(measure(&mut alike)?);
    Ok((most[0], findings))
}

/// Sets each file's distance from the median model, and returns a finding for each outlier.
fn measure(files: &mut [&mut InspectedFile]) -> Result<Vec<String>> {
    if files.len() < 2 {
        return Ok(Vec::new());
    }
    let updates =
        files.iter().map(|file| Ok(Update::new(file.weights()?, 1))).collect::<Result<Vec<_>>>()?;
    let median = match crate::aggregate(&updates, "median".parse::<Strategy>()?) {
        Ok(median) => median.model,
        Err(AggregateError::BadUpdate(_)) => {
            return Ok(vec!["The files' infinities are in different places.".into()]);
        }
        Err(error) => return Err(error.into()),
    };
    let squares = updates.iter().map(|update| survey::squared_distances(&median, &update.model));
    let squares = squares.collect::<Result<Vec<_>, _>>()?;
    let distances: Vec<_> =
        squares.iter().map(|tensors| (tensors.iter().sum::<f64>() + 0.0).sqrt()).collect();
    let mut ordered = distances.clone();
    ordered.sort_by(f64::total_cmp);
    let usual = ordered[ordered.len() / 2];

    let mut findings = Vec::new();
    for ((file, distance), squares) in files.iter_mut().zip(distances).zip(squares) {
        file.distance = Some(distance);
        let worst = median.layout().iter().zip(squares).max_by(|a, b| a.1.total_cmp(&b.1));
        if let Some(((tensor, _), _)) = worst.filter(|_| distance > FAR * usual) {
            file.note = "far from the rest".into();
            let (name, tensor, distance, usual) =
                (&file.name, text::line(tensor), number(distance), number(usual));
            findings.push(format!("{name} lies far from the rest: {distance} where {usual} is usual, most of all in tensor {tensor}"));
        }
    }
    Ok(findings)
}
