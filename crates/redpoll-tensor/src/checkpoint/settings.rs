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
/// Where the export of an adapter has a base model that can't be loaded by its name.
pub(super) const BASE: &str = "base";

/// For each file, the entries that change what a weight means without changing its shape.
const MUST_MATCH: [(&str, &[&str]); 2] = [
    ("config.json", &["model_type", "id2label", "num_attention_heads", "hidden_act", QUANTISATION]),
    (
        ADAPTER_CONFIG,
        &["peft_type", "lora_alpha", "alpha_pattern", "use_rslora", "use_dora", "fan_in_fan_out"],
    ),
];

/// The settings that must be the same in all folders of a mean.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct FolderSettings {
    /// By their file and their name. A file that the folder lacks has none.
    entries: BTreeMap<(&'static str, &'static str), Json>,
    /// A hash of the number that each token has.
    vocabulary: Option<String>,
    /// The name or path of an adapter's base model.
    base: Option<String>,
    /// The checksum of the base model's weights, if they are beside the adapter.
    base_weights: Option<u32>,
}

fn read_json(path: &Path) -> Result<Option<Json>> {
    if !path.is_file() {
        return Ok(None);
    }
    let data = Data::open(path)?;
    if data.len() > MAX_BYTES {
        return Err(Error::invalid(format!("it has over {} MiB", MAX_BYTES >> 20)).in_file(path));
    }
    // Python writes infinities and NaN, which JSON lacks. Inside strings this changes all folders alike.
    let json = text::decode(&data.to_vec()?).0.replace(" Infinity", " 1e308");
    let json = json.replace(" -Infinity", " -1e308").replace(" NaN", " null");
    serde_json::from_str(&json).map(Some).map_err(|error| {
        Error::invalid(format!("it is not JSON: {}", text::line(&error.to_string()))).in_file(path)
    })
}

/// Libraries leave out an entry that has its default, or that an older release did not know.
fn is_unset(value: &Json) -> bool {
    value.is_null() || *value == false || value.as_object().is_some_and(|it| it.is_empty())
}

fn vocabulary(tokenizer: &Json) -> String {
    let vocab = &tokenizer["model"]["vocab"];
    let mut tokens: BTreeMap<u64, &str> = BTreeMap::new();
    let by_name = vocab.as_object().into_iter().flatten();
    tokens.extend(by_name.filter_map(|(token, id)| Some((id.as_u64()?, token.as_str()))));
    let in_order = (0..).zip(vocab.as_array().into_iter().flatten());
    tokens.extend(in_order.filter_map(|(id, entry)| Some((id, entry[0].as_str()?))));
    let added = tokenizer["added_tokens"].as_array().into_iter().flatten();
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
                let value = match &config[name] {
                    value if is_unset(value) => Json::Null,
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
        settings.vocabulary = read_json(&folder.join("tokenizer.json"))?.as_ref().map(vocabulary);
        Ok(settings)
    }

    pub(crate) fn is_quantised(&self) -> bool {
        self.entries.get(&("config.json", QUANTISATION)).is_some_and(|it| !it.is_null())
    }

    /// Why a model with these settings can't be combined with one that has the `expected` ones.
    pub(crate) fn difference_from(&self, expected: &Self) -> Option<String> {
        let shown = |value: &Json| match value.as_f64() {
            Some(number) => number.to_string(),
            None => text::line(&value.to_string().chars().take(200).collect::<String>()),
        };
        let entry = self.entries.iter().find_map(|(key @ (file, name), found)| {
            let expected = expected.entries.get(key).filter(|expected| *expected != found)?;
            // Of a quantised model, the tensors decide. Labels that nobody has named say nothing.
            let is_unnamed = |labels: &Json| labels.is_null() || labels["0"] == "LABEL_0";
            let may_differ = *name == QUANTISATION && !found.is_null() && !expected.is_null()
                || *name == "id2label" && (is_unnamed(found) || is_unnamed(expected));
            (!may_differ).then(|| {
                format!("its {file} has the {name} {}, expected {}", shown(found), shown(expected))
            })
        });
        let tokens = self.vocabulary.as_ref().zip(expected.vocabulary.as_ref());
        let tokens = tokens.filter(|(found, expected)| found != expected);
        let bases = self.base_weights.zip(expected.base_weights).filter(|(a, b)| a != b);
        let cause = (entry.or(tokens.map(|_| "its tokenizer.json has other tokens".into())))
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
