//! Writes a model as a folder that `from_pretrained` loads, with another folder's config and tokenizer.

use std::fs;
use std::path::{Path, PathBuf};

use redpoll_sys::{Error, IoContext, Result, atomic, text};

use super::settings::{ADAPTER_CONFIG, BASE};
use super::{safetensors, sharded};
use crate::{Data, Model};

/// The extensions of configs, tokenizers, chat templates and a model's own code.
const COPIED: [&str; 8] = ["json", "txt", "model", "jinja", "py", "tiktoken", "spm", "codes"];
/// The endings of files that describe the old weights or one site's training, and are not copied.
const LEFT_OUT: [&str; 3] = [".index.json", "trainer_state.json", "_results.json"];
/// The starts of the names that `from_pretrained` looks for by itself.
#[rustfmt::skip]
const LOADED: [&str; 15] = [
    "config.json", ADAPTER_CONFIG, "generation_config.json", "preprocessor_config.json", "processor_config.json",
    "tokenizer", "special_tokens_map.json", "added_tokens.json", "vocab.", "merges.txt", "spiece.model",
    "sentencepiece.", "chat_template.", "additional_chat_templates", "modules.json",
];
/// Extensions that Redpoll can't write. A path with one of them is meant as a file, so no folder is
/// made.
const FILE_EXTENSIONS: [&str; 6] = ["safetensor", "gguf", "onnx", "h5", "keras", "pkl"];

/// The folder and the stem of the checkpoint at `path`, if Hugging Face's libraries have named it.
pub(super) fn folder_and_stem(path: &Path) -> Option<(&Path, &str)> {
    let stem = match path.file_name()?.to_str()?.split('.').next()? {
        "pytorch_model" => "model",
        stem @ ("model" | "adapter_model" | "diffusion_pytorch_model") => stem,
        _ => return None,
    };
    Some((atomic::folder_of(path), stem))
}

/// A folder that is about to be written.
pub struct PretrainedFolder {
    out: PathBuf,
    weights: String,
    source: PathBuf,
    /// Paths within `source`.
    copied: Vec<PathBuf>,
}

impl PretrainedFolder {
    /// The folder `out`, modelled on the checkpoint `like`. Nothing is written yet.
    pub fn plan(out: &Path, like: &Path) -> Result<Self> {
        if let Some(extension) =
            out.extension().filter(|it| FILE_EXTENSIONS.iter().any(|end| it == end))
        {
            let reason = format!(
                "cannot write .{}: end the name in .safetensors, .npz, .npy or .pt, or name a folder",
                extension.display()
            );
            return Err(Error::invalid(reason).in_file(out));
        }
        let file = sharded::file_at(like)?;
        let has_config = |(folder, _): &(&Path, &str)| {
            ["config.json", ADAPTER_CONFIG].iter().any(|name| folder.join(name).is_file())
        };
        let Some((source, stem)) = folder_and_stem(&file).filter(has_config) else {
            return Err(Error::invalid(format!(
                "cannot tell which format to write: end the name in .safetensors, .npz, .npy or .pt. Only Hugging Face folders are combined into a folder, and {} is not one with a config",
                text::path(like)
            ))
            .in_file(out));
        };
        let mut copied = files_to_copy(source, "".as_ref())?;
        let is_adapter = stem == "adapter_model";
        // With an adapter's config, `from_pretrained` would load an adapter that is not there, or an old one.
        copied.retain(|path| is_adapter || path != ADAPTER_CONFIG);
        if is_adapter && source.join(BASE).is_dir() {
            let of_base = redpoll_sys::folder::files_in(&source.join(BASE))?;
            copied.extend(of_base.into_iter().map(|path| Path::new(BASE).join(path)));
        }
        let other_kind = if is_adapter { "model.safetensors" } else { ADAPTER_CONFIG };
        if out.join(other_kind).exists() {
            let reason = format!("it holds another model's {other_kind}: choose another folder");
            return Err(Error::invalid(reason).in_file(out));
        }
        if out.exists() && !out.is_dir() {
            return Err(Error::invalid("it is a file, not a folder").in_file(out));
        }
        fs::metadata(atomic::folder_of(out)).cannot("write", out)?;
        Ok(Self {
            out: out.into(),
            weights: format!("{stem}.safetensors"),
            source: source.into(),
            copied,
        })
    }

    /// Fails if writing would replace a file that is not an earlier model's. Gives a warning if an earlier
    /// model's files would stay, and be loaded with the new one.
    pub fn check_old_files(&self) -> Result<Option<String>> {
        if !self.out.exists() {
            return Ok(None);
        }
        let holds_a_model = sharded::find_in(&self.out).is_ok();
        for path in self.copied.iter().filter(|path| self.out.join(path).is_file()) {
            let is_model_file = is_loaded(path) || path.components().count() > 1;
            let (source, target) = (self.source.join(path), self.out.join(path));
            if !(holds_a_model && is_model_file || Data::open(&source)? == Data::open(&target)?) {
                let source = text::path(&source);
                let reason =
                    format!("{source} would replace it: move it, or choose another folder");
                return Err(Error::invalid(reason).in_file(&target));
            }
        }
        let mut old = Vec::new();
        for entry in self.out.read_dir().cannot("open", &self.out)? {
            let name = PathBuf::from(entry.cannot("open", &self.out)?.file_name());
            if (is_loaded(&name) || name == Path::new(BASE)) && !self.source.join(&name).exists() {
                old.push(text::path(&name));
            }
        }
        old.sort_unstable();
        Ok((!old.is_empty()).then(|| {
            let (out, source) = (text::path(&self.out), text::path(&self.source));
            let old = text::some_of(&old);
            format!("{out} keeps files that {source} lacks ({old}), and they will be loaded with the new weights: remove them if they are another model's")
        }))
    }

    /// Writes each file atomically, and the weights last. Other files in the folder stay.
    pub fn write(&self, model: &Model) -> Result<()> {
        fs::create_dir_all(&self.out).cannot("make the folder", &self.out)?;
        for path in &self.copied {
            let (source, target) = (self.source.join(path), self.out.join(path));
            let mut file = fs::File::open(&source).cannot("open", &source)?;
            let folder = atomic::folder_of(&target);
            fs::create_dir_all(folder).cannot("make the folder", folder)?;
            atomic::write(&target, |writer| std::io::copy(&mut file, writer))?;
        }
        let mut metadata = model.metadata().clone();
        metadata.entry("format".into()).or_insert("pt".into());
        let model = model.clone().with_metadata(metadata);
        atomic::write(&self.out.join(&self.weights), |writer| safetensors::write(&model, writer))
    }
}

/// Whether `from_pretrained` reads this file or folder without being told to.
fn is_loaded(path: &Path) -> bool {
    let is_code = path.extension().is_some_and(|it| it == "py");
    !is_code && LOADED.iter().any(|start| path.to_string_lossy().starts_with(start))
}

/// The files to copy from the folder `inner` of `source`.
fn files_to_copy(source: &Path, inner: &Path) -> Result<Vec<PathBuf>> {
    let (folder, mut files) = (source.join(inner), Vec::new());
    for entry in folder.read_dir().cannot("open", &folder)? {
        let name = entry.cannot("open", &folder)?.file_name().to_string_lossy().into_owned();
        let (path, extension) = (inner.join(&name), name.rsplit('.').next().unwrap_or_default());
        // Sentence Transformers keeps its further modules in folders such as `1_Pooling`.
        let is_a_module = name.split_once('_').is_some_and(|(n, _)| n.parse::<u8>().is_ok());
        if source.join(&path).is_file() {
            let is_left_out = name.starts_with('.') || LEFT_OUT.iter().any(|it| name.ends_with(it));
            files.extend((COPIED.contains(&extension) && !is_left_out).then_some(path));
        } else if inner == "" && (is_a_module || name == "additional_chat_templates") {
            if sharded::find_in(&source.join(&path)).is_ok() {
                let reason = "it has weights of its own, which would be left out: combine each part into a file";
                return Err(Error::invalid(reason).in_file(&source.join(path)));
            }
            files.extend(files_to_copy(source, &path)?);
        }
    }
    Ok(files)
}
