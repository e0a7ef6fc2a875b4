//! Reads what a Hugging Face folder says about the meaning of its tensors.

use std::collections::BTreeMap;
use std::path::Path;

use redpoll_sys::{Error, Result, sha256, text};
use serde_json::Value as Json;

use crate::Data;
use crate::codec::sealed::checksum_of_path;

/// The most bytes of a config or a tokenizer.
const MAX_BYTES: usize = 256 << 20;
pub(super) const ADAPTER_CONFIG: &str = "adapter_config.json";
const QUANTISATION: &str = "quantization_config";
/// The subfolder in which an exported adapter keeps a base model that can't be loaded by its name.
pub(super) const BASE: &str = "base";

/// For each file, the entries that change what a weight means without changing its shape.
#[rustfmt::skip]
const MUST_MATCH: [(&str, &[&str]); 2] = [
    ("config.json", &[
        "model_type", "id2label", ROPE, QUANTISATION,
        // Each family of models has its own names for the heads and the activation.
        "num_attention_heads", "n_head", "n_heads", "num_heads", "encoder_attention_heads", "decoder_attention_heads",
        "hidden_act", "hidden_activation", "activation", "activation_function", "feed_forward_proj",
    ]),
    (ADAPTER_CONFIG, &[
        "peft_type", "use_rslora", "use_dora", "fan_in_fan_out", INIT,
        // Each kind of adapter has its own names for its scale, and for the seed of its frozen random parts.
        "lora_alpha", "alpha", "alpha_pattern", "scaling", "paca_alpha", "psoft_alpha", "randlora_alpha", "shadow_alpha",
        "projection_prng_key", "projection_seed", "proj_seed", "random_loc_seed", "random_seed",
    ]),
];
const ROPE: &str = "rope_theta";
const INIT: &str = "init_lora_weights";
/// If the value of `INIT` starts with one of these, loading the adapter changes its base model.
const INITS_OF_THE_BASE: [&str; 6] = ["pissa", "olora", "corda", "astra", "loftq", "lora_ga"];

/// The settings that must be the same in all folders of a mean.
#[derive(Debug, Default, PartialEq)]
pub struct FolderSettings {
    /// The config entries, by file and name. A file that the folder lacks has no entries.
    entries: BTreeMap<(&'static str, &'static str), Json>,
    /// For each tokenizer file, a hash of its map from tokens to ids.
    vocabularies: BTreeMap<&'static str, String>,
    /// The name or path of an adapter's base model.
    base: Option<String>,
    /// The checksum of the base model's weights, if they are beside the adapter.
    base_weights: Option<u32>,
}

fn read_text(path: &Path) -> Result<Option<String>> {
    if !path.is_file() {
        return Ok(None);
    }
    let data = Data::open(path)?;
    if data.len() > MAX_BYTES {
        return Err(Error::invalid(format!("it has over {} MiB", MAX_BYTES >> 20)).in_file(path));
    }
    Ok(Some(text::decode(&data.to_vec()?).0.into()))
}

fn read_json(path: &Path) -> Result<Option<Json>> {
    let Some(json) = read_text(path)? else { return Ok(None) };
    // Python writes infinities and NaN, which JSON lacks. The replacement also changes strings, but
    // in all folders alike, so comparisons still hold.
    let json = json.replace(" Infinity", " 1e308");
    let json = json.replace(" -Infinity", " -1e308").replace(" NaN", " null");
    serde_json::from_str(&json).map(Some).map_err(|error| {
        Error::invalid(format!("it is not JSON: {}", text::line(&error.to_string()))).in_file(path)
    })
}

/// Libraries leave out an entry that has its default, or that an older release did not know.
fn is_unset(value: &Json) -> bool {
    value.is_null() || *value == false || value.as_object().is_some_and(|it| it.is_empty())
}

fn changes_the_base(init: &Json) -> bool {
    let init = init.as_str().unwrap_or_default().to_lowercase();
    INITS_OF_THE_BASE.iter().any(|start| init.starts_with(start))
}

/// The hashes of those files of a tokenizer that `folder` has.
fn vocabularies(folder: &Path) -> Result<BTreeMap<&'static str, String>> {
    let [whole, by_name, by_line] = ["tokenizer.json", "vocab.json", "vocab.txt"];
    let of_whole = |it: Json| vocabulary(&it["model"]["vocab"], &it["added_tokens"]);
    let of_lines =
        |it: String| sha256::of(it.replace("\r\n", "\n").replace('\r', "\n").trim_end().as_bytes());
    let hashes = [
        (whole, read_json(&folder.join(whole))?.map(of_whole)),
        (by_name, read_json(&folder.join(by_name))?.map(|it| vocabulary(&it, &Json::Null))),
        (by_line, read_text(&folder.join(by_line))?.map(of_lines)),
    ];
    Ok(hashes.into_iter().filter_map(|(file, hash)| Some((file, hash?))).collect())
}

fn vocabulary(vocab: &Json, added: &Json) -> String {
    let mut tokens: BTreeMap<u64, &str> = BTreeMap::new();
    let by_name = vocab.as_object().into_iter().flatten();
    tokens.extend(by_name.filter_map(|(token, id)| Some((id.as_u64()?, token.as_str()))));
    let in_order = (0..).zip(vocab.as_array().into_iter().flatten());
    tokens.extend(in_order.filter_map(|(id, entry)| Some((id, entry[0].as_str()?))));
    let added = added.as_array().into_iter().flatten();
    tokens.extend(added.filter_map(|it| Some((it["id"].as_u64()?, it["content"].as_str()?))));
    sha256::of(format!("{tokens:?}").as_bytes())
}

impl FolderSettings {
    /// The settings in `folder`.
    pub(super) fn read(folder: &Path) -> Result<Self> {
        let mut settings = Self::default();
        for (file, names) in MUST_MATCH {
            let Some(config) = read_json(&folder.join(file))? else { continue };
            for name in names {
                // Transformers 5 has moved `rope_theta` into `rope_parameters`.
                let moved = config["rope_parameters"].get(name).filter(|_| *name == ROPE);
                let value = match moved.unwrap_or(&config[name]) {
                    value if is_unset(value) => Json::Null,
                    value if *name == INIT && !changes_the_base(value) => Json::Null,
                    // 16 and 16.0 are one number.
                    value => value.as_f64().map_or(value.clone(), Json::from),
                };
                settings.entries.insert((file, name), value);
            }
            settings.base = config["base_model_name_or_path"].as_str().map(Into::into);
        }
        let weights = folder.join(BASE).join("model.safetensors");
        let has_them = folder.join(ADAPTER_CONFIG).is_file() && weights.is_file();
        settings.base_weights = has_them.then(|| checksum_of_path(&weights)).transpose()?;
        settings.vocabularies = vocabularies(folder)?;
        Ok(settings)
    }

    pub(crate) fn is_quantised(&self) -> bool {
        self.entries.get(&("config.json", QUANTISATION)).is_some_and(|it| !it.is_null())
    }

    /// Why a model with these settings can't be combined with one that has the `expected` ones.
    pub fn difference_from(&self, expected: &Self) -> Option<String> {
        let shown = |value: &Json| match value.as_f64() {
            Some(number) => number.to_string(),
            None => text::line(&value.to_string().chars().take(200).collect::<String>()),
        };
        let entry = self.entries.iter().find_map(|(key @ (file, name), found)| {
            let expected = expected.entries.get(key).filter(|expected| *expected != found)?;
            let one_lacks_it = found.is_null() || expected.is_null();
            let may_differ = match *name {
                // If both models are quantised, their tensors are compared instead.
                QUANTISATION => !one_lacks_it,
                // Default labels, such as `LABEL_0`, are no evidence of a difference.
                "id2label" => one_lacks_it || found["0"] == "LABEL_0" || expected["0"] == "LABEL_0",
                // Releases of Transformers differ in which entries of a config they write.
                _ => one_lacks_it && *file != ADAPTER_CONFIG,
            };
            (!may_differ).then(|| {
                format!("its {file} has the {name} {}, expected {}", shown(found), shown(expected))
            })
        });
        let tokens = (self.vocabularies.iter())
            .find(|(file, found)| expected.vocabularies.get(*file).is_some_and(|it| it != *found));
        let bases = self.base_weights.zip(expected.base_weights).filter(|(a, b)| a != b);
        let cause = (entry.or(tokens.map(|(file, _)| format!("its {file} has other tokens"))))
            .or(bases.map(|_| format!("its folder {BASE} has another base model")))?;
        Some(format!("{cause}, so the same weights mean different things in the two"))
    }

    /// A warning for adapters whose base models have different names. Two sites may have one model under
    /// two paths, so this is no error.
    pub(crate) fn doubt_about(&self, expected: &Self) -> Option<String> {
        let (found, expected) = (self.base.as_ref()?, expected.base.as_ref()?);
        (Path::new(found).file_name() != Path::new(expected).file_name()).then(|| {
            let (found, expected) = (text::line(found), text::line(expected));
            format!("is an adapter for {found}, and the reference for {expected}: the mean is meaningless unless those are one model")
        })
    }
}
