//! `redpoll aggregate`: combines checkpoints into one.

use std::ffi::OsString;
use std::io::Write;
use std::num::NonZero;
use std::path::PathBuf;

use redpoll_aggregate::{Combiner, Label};
use redpoll_sys::{IoContext, atomic, text};
use redpoll_tensor::checkpoint::{Files, PretrainedFolder, names_a_file};
use tracing::{info, warn};

use super::inputs::Inputs;
use super::output::counted;
use super::strategy::StrategyFlags;
use super::{CommandHost, Result};
use crate::{Options, Update};

#[derive(clap::Args)]
pub(super) struct AggregateArguments {
    #[command(flatten)]
    inputs: Inputs,
    /// The file to write: .safetensors, .npz, .npy or .pt. For Hugging Face folders, also a folder
    #[arg(short, long, value_name = "PATH")]
    out: PathBuf,
    #[command(flatten)]
    strategy_flags: StrategyFlags,
    /// The current model, which the files must match and a server optimiser steps from
    #[arg(long, value_name = "FILE")]
    model: Option<PathBuf>,
    /// The file in which a server optimiser keeps its state between calls. The first call makes it
    #[arg(long, value_name = "FILE")]
    state: Option<PathBuf>,
    /// A Python file that registers a strategy of your own
    #[arg(long, value_name = "FILE")]
    import: Vec<OsString>,
    /// How many threads to use; the result does not depend on it [default: one for each core]
    #[arg(long, value_name = "N")]
    threads: Option<NonZero<usize>>,
    /// Where compressed and PyTorch files are unpacked [default: the temporary folder]
    #[arg(long, value_name = "DIR")]
    spill_dir: Option<PathBuf>,
}

pub(super) fn run(arguments: AggregateArguments, host: &dyn CommandHost) -> Result {
    let AggregateArguments {
        inputs,
        out,
        strategy_flags,
        model,
        state,
        import,
        threads,
        spill_dir,
    } = arguments;
    import.iter().try_for_each(|file| host.import(file))?;
    let strategy = strategy_flags.parse_strategy()?;
    let mut files = Files::new(host.torch(), spill_dir).with_entry(inputs.entry.clone());
    if names_a_file(&out) {
        files.check_output(&out)?;
    }
    if state
        .as_ref()
        .is_some_and(|state| std::path::absolute(state).ok() == std::path::absolute(&out).ok())
    {
        return Err("--state and --out name the same file".into());
    }

    let inputs = inputs.read()?;
    let [counted_one, bare] =
        [true, false].map(|has| inputs.iter().find(|input| input.samples.is_some() == has));
    if let (Some(counted), Some(bare)) = (counted_one, bare) {
        let (counted, bare) = (text::path(&counted.path), text::path(&bare.path));
        return Err(format!(
            "{counted} has a count of samples and {bare} has none: give every file one, or none"
        )
        .into());
    }
    strategy.check_count(inputs.len())?;
    // The config and the tokenizer come from --model or, if that has none, from the first input.
    let folder = match inputs.first().filter(|_| !names_a_file(&out)) {
        Some(first) => {
            let of_model =
                model.as_ref().and_then(|model| PretrainedFolder::plan(&out, model).ok());
            Some(of_model.map_or_else(|| PretrainedFolder::plan(&out, &first.path), Ok)?)
        }
        None => None,
    };
    if let Some(warning) = folder.as_ref().map_or(Ok(None), PretrainedFolder::check_old_files)? {
        warn!("{warning}");
    }

    let mut options = Options::from(strategy.clone());
    options.model = model.map(|path| files.open_update(&path)).transpose()?;
    (options.buffers, options.threads) = (strategy_flags.buffers, threads);
    let mut combiner = Combiner::new(options)?;
    combiner.warnings().iter().for_each(|warning| warn!("{warning}"));
    match &state {
        Some(state) if state.try_exists().cannot("open", state)? => combiner.load_state(state)?,
        None if strategy.is_optimiser() => {
            warn!("without --state, each call is the optimiser's first step");
        }
        _ => {}
    }

    let updates = inputs
        .iter()
        .map(|input| Ok(Update::new(files.open_update(&input.path)?, input.samples.unwrap_or(1))));
    let updates = updates.collect::<Result<Vec<_>>>()?;
    let save =
        |model| folder.as_ref().map_or_else(|| files.save(model, &out), |it| it.write(model));
    let result = combiner
        .combine(inputs.iter().map(|input| Label::File(input.path.clone())).zip(&updates))?;
    combiner.doubts().iter().for_each(|doubt| warn!("{doubt}"));
    match &state {
        // The state file is renamed into place after the model is written, so a failure leaves both
        // files as they were.
        Some(state) => atomic::write(state, |writer| {
            combiner.write_state(writer)?;
            writer.flush()?;
            atomic::sync(writer.get_ref().file)?;
            Ok(save(&result.model)?)
        })?,
        None => save(&result.model)?,
    }
    let samples =
        counted_one.map(|_| format!(", {}", counted(result.samples, "sample"))).unwrap_or_default();
    info!(
        "wrote {}: {} of {}{samples}",
        text::path(&out),
        strategy.name(),
        counted(inputs.len(), "file")
    );
    Ok(())
}
