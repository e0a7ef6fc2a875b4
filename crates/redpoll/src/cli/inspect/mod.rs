//! `redpoll inspect`: shows what checkpoints hold, and how they differ.

mod compare;
mod file;

use redpoll_sys::text;
use redpoll_tensor::checkpoint::Files;
use serde_json::{Value as Json, json};
use tracing::{error, info};

use super::inputs::Inputs;
use super::output::{self, counted, number, size, table};
use super::{CommandHost, Result};
use file::InspectedFile;

#[derive(clap::Args)]
pub(super) struct InspectArguments {
    #[command(flatten)]
    inputs: Inputs,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(super) fn run(arguments: InspectArguments, host: &dyn CommandHost) -> Result {
    let inputs = arguments.inputs.read()?;
    let mut opener = Files::new(host.torch(), None).with_entry(arguments.inputs.entry.clone());
    let mut files = Vec::new();
    for input in &inputs {
        match opener.open(&input.path) {
            Ok(model) if model.any_value().is_some() => {
                let (path, kind) = (text::path(&input.path), model.to_value().kind());
                error!("{path} holds {kind}, not named tensors: read it with redpoll.load");
            }
            Ok(model) => files.push(InspectedFile::new(text::path(&input.path), model)?),
            Err(error) if inputs.len() == 1 => return Err(error.into()),
            Err(error) => error!("{error}"),
        }
    }
    let (usual, findings) =
        if files.len() > 1 { compare::compare(&mut files)? } else { (0, Vec::new()) };
    if arguments.json {
        let files: Json = files.iter().map(InspectedFile::to_json).collect();
        output::json(&json!({"files": files, "findings": findings}))?;
    } else if let Some(usual) = files.get(usual) {
        describe(usual);
        list(&files);
        findings.iter().for_each(|finding| info!("\n{finding}"));
    }
    match inputs.len() - files.len() {
        0 => Ok(()),
        unread => Err(format!("{} could not be read", counted(unread, "file")).into()),
    }
}

fn describe(file: &InspectedFile) {
    let layout = file.model.layout();
    let (tensors, values) =
        (counted(layout.iter().len(), "tensor"), counted(file.elements(), "value"));
    info!("{}: {tensors}, {values}, {}", file.name, size(layout.bytes()));
    for (key, value) in file.model.metadata() {
        info!("  {}: {}", text::line(key), text::line(value));
    }
    let rows = layout.iter().zip(&file.non_finite).map(|((name, spec), (nans, infinities))| {
        let notes =
            [(nans, "NaN"), (infinities, "infinite")].into_iter().filter(|(count, _)| **count > 0);
        let notes: Vec<_> = notes.map(|(count, what)| format!("{count} {what}")).collect();
        [
            text::line(name),
            spec.outer_dtype().to_string(),
            format!("{:?}", spec.outer_shape()),
            size(spec.bytes()),
            notes.join(", "),
        ]
    });
    info!("");
    table(["tensor", "dtype", "shape", "size", ""], &[3], rows);
}

fn list(files: &[InspectedFile]) {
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
    info!("");
    table(["file", "tensors", "size", "distance from the median", ""], &[1, 2, 3], rows);
}
