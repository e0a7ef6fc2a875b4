//! Hugging Face's folders, in which an index may spread one model over several files.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use redpoll_sys::{Error, IoContext, Result, text};
use serde::Deserialize;

use crate::{Data, Model};

/// The same limit as for a safetensors header.
const MAX_INDEX: usize = 100_000_000;

#[derive(Deserialize)]
struct Index {
    weight_map: serde_json::Map<String, serde_json::Value>,
}

/// The checkpoint in `folder`. Where there are several, Transformers' order of preference holds.
pub(super) fn find_in(folder: &Path) -> Result<PathBuf> {
    let entries = folder.read_dir().cannot("open", folder)?;
    let mut names: Vec<_> =
        entries.flatten().filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.retain(|name| !name.starts_with('.'));
    names.sort_unstable();
    let usual = [
        "model.safetensors",
        "model.safetensors.index.json",
        "pytorch_model.bin",
        "pytorch_model.bin.index.json",
    ];
    if let Some(name) = usual.into_iter().find(|usual| names.iter().any(|name| name == usual)) {
        return Ok(folder.join(name));
    }
    for ending in [".safetensors.index.json", ".safetensors", ".bin.index.json", "model.bin"] {
        let found: Vec<_> =
            names.iter().filter(|name| name.to_ascii_lowercase().ends_with(ending)).collect();
        let reason = match found.as_slice() {
            [] => continue,
            // One shard of several would pass for a whole model.
            shards if shards.iter().all(|name| name.contains("-of-0")) => {
                "holds shards, but not their index".into()
            }
            [name] => return Ok(folder.join(name)),
            several => format!("holds several checkpoints ({}): name one", text::some_of(several)),
        };
        return Err(Error::invalid(format!("the folder {reason}")).in_file(folder));
    }
    names.retain(|name| name.starts_with("checkpoint-"));
    let hint = match names.is_empty() {
        true => String::new(),
        false => format!(": name one of its checkpoints ({})", text::some_of(&names)),
    };
    let reason = "the folder holds no model.safetensors, pytorch_model.bin or index of shards";
    Err(Error::invalid(format!("{reason}{hint}")).in_file(folder))
}

/// The model that the index in `data` describes, whose shards `open` gives.
pub(super) fn read(
    data: &Data,
    folder: &Path,
    mut open: impl FnMut(&Path) -> Result<Model>,
) -> Result<Model> {
    if data.len() > MAX_INDEX {
        return Err(Error::invalid(format!("an index takes at most {MAX_INDEX} bytes")));
    }
    let index: Index = serde_json::from_str(&text::decode(&data.to_vec()?).0).map_err(|error| {
        Error::invalid(format!("not an index of shards: {}", text::line(&error.to_string())))
    })?;

    let mut shards = BTreeMap::new();
    let mut tensors = Vec::new();
    for (name, shard) in &index.weight_map {
        let inside = |shard: &&str| {
            Path::new(shard)
                .components()
                .all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
        };
        let Some(shard) = shard.as_str().filter(inside) else {
            let (name, shard) = (text::line(name), text::line(&shard.to_string()));
            return Err(Error::invalid(format!(
                "tensor {name} is put in {shard}, which is no file in this folder"
            )));
        };
        if !shards.contains_key(shard) {
            shards.insert(shard, open(&folder.join(shard))?);
        }
        let missing = || {
            Error::invalid(format!("tensor {} is not in {}", text::line(name), text::line(shard)))
        };
        tensors.push((name, shards[shard].get(name).ok_or_else(missing)?));
    }
    let (mut metadata, mut ties) = (BTreeMap::new(), BTreeMap::new());
    for (shard, model) in shards {
        if let Some((name, _)) =
            model.layout().iter().find(|(name, _)| !index.weight_map.contains_key(*name))
        {
            let (name, shard) = (text::line(name), text::line(shard));
            return Err(Error::invalid(format!(
                "{shard} holds tensor {name}, which the index does not list"
            )));
        }
        metadata.extend(model.metadata().clone());
        ties.extend(model.layout().tied_names());
    }
    Ok(Model::new(tensors)?.with_metadata(metadata).with_tied_names(&ties))
}

/// `path` itself or, if it is a folder, the checkpoint in it.
pub(super) fn file_at(path: &Path) -> Result<PathBuf> {
    if path.is_dir() { find_in(path) } else { Ok(path.to_owned()) }
}
