use std::collections::BTreeMap;

use redpoll_aggregate::survey;
use redpoll_tensor::checkpoint::Files;
use redpoll_tensor::text;
use serde_json::{Value as Json, json};

use super::inputs::Inputs;
use super::output::{self, complain, counted, number, say, size, table};
use super::{Host, Result};
use crate::{AggregateError, Model, Strategy, Update};

/// A file is far from the rest at this many times their usual distance from the median.
const FAR: f64 = 3.0;

#[derive(clap::Args)]
pub(super) struct Arguments {
    #[command(flatten)]
    inputs: Inputs,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

struct File {
    name: String,
    model: Model,
    /// Each tensor's counts of NaNs and of infinities.
    non_finite: Vec<(usize, usize)>,
    distance: Option<f64>,
    note: String,
}

pub(super) fn run(arguments: Arguments, host: &dyn Host) -> Result {
    let inputs = arguments.inputs.read()?;
    let mut opener = Files::new(host.torch(), None);
    let mut files = Vec::new();
    for input in &inputs {
        match opener.open(&input.path) {
            Ok(model) => files.push(File::new(text::path(&input.path), model)?),
            Err(error) if inputs.len() == 1 => return Err(error.into()),
            Err(error) => complain("error", error),
        }
    }
    let (usual, findings) = if files.len() > 1 { compare(&mut files)? } else { (0, Vec::new()) };
    if arguments.json {
        let files: Json = files.iter().map(File::to_json).collect();
        output::json(&json!({"files": files, "findings": findings}))?;
    } else if let Some(usual) = files.get(usual) {
        describe(usual);
        list(&files);
        findings.iter().for_each(|finding| say(format!("\n{finding}")));
    }
    match inputs.len() - files.len() {
        0 => Ok(()),
        unread => Err(format!("{} could not be read", counted(unread, "file")).into()),
    }
}

impl File {
    fn new(name: String, model: Model) -> Result<Self> {
        let tensors = model.layout().iter().zip(model.data());
        let non_finite = tensors
            .map(|((_, spec), data)| survey::non_finite(spec, data))
            .collect::<Result<_, _>>()?;
        Ok(Self { name, model, non_finite, distance: None, note: String::new() })
    }

    fn to_json(&self) -> Json {
        let tensors = self.model.layout().iter().zip(&self.non_finite).map(
            |((name, spec), (nans, infinities))| {
                json!({
                    "name": name,
                    "dtype": spec.dtype().name(),
                    "shape": spec.shape(),
                    "bytes": spec.bytes(),
                    "nans": nans,
                    "infinities": infinities,
                })
            },
        );
        json!({
            "file": self.name,
            "bytes": self.model.layout().bytes(),
            "metadata": self.model.metadata().iter().map(|(key, text)| (key, text.as_str())).collect::<Json>(),
            "tensors": tensors.collect::<Json>(),
            "distance": self.distance,
            "note": self.note,
        })
    }

    fn elements(&self) -> usize {
        self.model.layout().iter().map(|(_, spec)| spec.elements()).sum()
    }

    /// What files must share to be combined.
    fn signature(&self) -> BTreeMap<&str, (&str, &[usize], usize)> {
        let tensors = self.model.layout().iter().zip(&self.non_finite);
        tensors
            .map(|((name, spec), (_, infinities))| {
                (name, (spec.dtype().name(), spec.shape(), *infinities))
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

fn describe(file: &File) {
    let layout = file.model.layout();
    let (tensors, values) =
        (counted(layout.iter().len(), "tensor"), counted(file.elements(), "value"));
    say(format!("{}: {tensors}, {values}, {}", file.name, size(layout.bytes())));
    for (key, value) in file.model.metadata() {
        say(format!("  {}: {}", text::line(key), text::line(value)));
    }
    let rows = layout.iter().zip(&file.non_finite).map(|((name, spec), (nans, infinities))| {
        let notes =
            [(nans, "NaN"), (infinities, "infinite")].into_iter().filter(|(count, _)| **count > 0);
        let notes: Vec<_> = notes.map(|(count, what)| format!("{count} {what}")).collect();
        [
            text::line(name),
            spec.dtype().to_string(),
            format!("{:?}", spec.shape()),
            size(spec.bytes()),
            notes.join(", "),
        ]
    });
    say("");
    table(["tensor", "dtype", "shape", "size", ""], &[3], rows);
}

/// Notes how each file differs. Gives the place of one that is like most, and what stands out.
fn compare(files: &mut [File]) -> Result<(usize, Vec<String>)> {
    let mut groups = BTreeMap::<_, Vec<usize>>::new();
    files
        .iter()
        .enumerate()
        .for_each(|(place, file)| groups.entry(file.signature()).or_default().push(place));
    let most = groups
        .into_values()
        .max_by_key(|group| (group.len(), usize::MAX - group[0]))
        .unwrap_or_default();

    let (usual, usual_name) = (files[most[0]].model.clone(), files[most[0]].name.clone());
    let (mut alike, mut findings) = (Vec::new(), Vec::new());
    for (place, file) in files.iter_mut().enumerate() {
        if let Err(mismatch) = file.model.layout().pair_with(usual.layout()) {
            file.note = "other layout".into();
            findings.push(format!("{} does not match {usual_name}\n  {mismatch}", file.name));
        } else if let Some(tensor) = file.tensor_with_nan() {
            file.note = format!("NaN in {}", text::line(tensor));
        } else if most.binary_search(&place).is_err() {
            file.note = "other infinities".into();
        } else {
            alike.push(file);
        }
    }
    findings.extend(measure(&mut alike)?);
    Ok((most[0], findings))
}

fn list(files: &[File]) {
    if files.len() < 2 {
        return;
    }

    let rows = files.iter().map(|file| {
        let layout = file.model.layout();
        let distance = file.distance.map_or("-".into(), number);
        [
            file.name.clone(),
            layout.iter().len().to_string(),
            size(layout.bytes()),
            distance,
            file.note.clone(),
        ]
    });
    say("");
    table(["file", "tensors", "size", "distance from the median", ""], &[1, 2, 3], rows);
}

/// Sets each file's distance from the median of them all, and says what stands out.
fn measure(files: &mut [&mut File]) -> Result<Vec<String>> {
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
