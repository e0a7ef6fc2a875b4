mod compare;

use redpoll_aggregate::survey;
use redpoll_sys::text;
use redpoll_tensor::checkpoint::Files;
use serde_json::{Value as Json, json};

use super::inputs::Inputs;
use super::output::{self, complain, counted, number, say, size, table};
use super::{Host, Result};
use crate::Model;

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
    let (usual, findings) =
        if files.len() > 1 { compare::compare(&mut files)? } else { (0, Vec::new()) };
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
