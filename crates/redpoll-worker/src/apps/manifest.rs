//! An app's files with their hashes. The hash of that list is the app's digest.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use glob::{MatchOptions, Pattern};
use redpoll_sys::{Error, IoContext, Result, sha256, text};
use redpoll_tensor::{Data, record};
use serde::{Deserialize, Serialize};

/// The entry of a Flower project, which is its whole folder.
pub(super) const WHOLE_FOLDER: &str = ".";

/// Where an app's code is.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AppSource {
    /// The app's folder or, if the app is in a package, the folder that holds the package.
    #[serde(with = "record::path")]
    pub root: PathBuf,
    /// What to load within `root`: `FILE:NAME`, or `.` for a Flower project.
    pub entry: String,
    /// The files that loading it has read, within `root`.
    pub files: Vec<String>,
}

/// An app's entry, and the SHA-256 of each of its files by name.
#[derive(Clone, Default, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Manifest {
    pub entry: String,
    pub files: BTreeMap<String, String>,
}

impl Manifest {
    /// The SHA-256 of the text that `docs/formats.md` describes.
    pub fn digest(&self) -> String {
        let lines = self.files.iter().map(|(name, hash)| format!("{hash}  {name}\n"));
        let lines: String = lines.collect();
        sha256::of(format!("redpoll app 1\n{}\n{lines}", self.entry).as_bytes())
    }
}

impl AppSource {
    /// Hashes its files, and those that the globs of `include` find in the app's folder.
    pub fn manifest(&self, include: &[String]) -> Result<Manifest> {
        let (mut names, mut files) = (self.files.clone(), BTreeMap::new());
        for pattern in include {
            names.extend(self.matches_of(pattern)?);
        }
        for name in names {
            let path = self.root.join(&name);
            let data = Data::open(&path)?;
            files.insert(name, sha256::of_written(|it| data.write_to(it)).cannot("read", &path)?);
        }
        Ok(Manifest { entry: self.entry.clone(), files })
    }

    /// Whether `pattern` finds any file.
    pub(crate) fn has_match(&self, pattern: &str) -> bool {
        self.matches_of(pattern).is_ok()
    }

    fn matches_of(&self, pattern: &str) -> Result<Vec<String>> {
        let refuse = |why: &str| Error::invalid(format!("include {}: {why}", text::line(pattern)));
        let is_inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        if !Path::new(pattern).components().all(is_inside) {
            return Err(refuse(
                "give a pattern within the app's folder, with no .. and no leading /",
            ));
        }
        let file = self.entry.rsplit_once(':').map_or("", |(file, _)| file);
        let folder = self.root.join(Path::new(file).parent().unwrap_or("".as_ref()));
        let whole = format!("{}/{pattern}", Pattern::escape(&folder.to_string_lossy()));
        // As in a shell, so that `*` finds no `.env`.
        let options = MatchOptions { require_literal_leading_dot: true, ..MatchOptions::new() };
        let mut names = Vec::new();
        for path in glob::glob_with(&whole, options).map_err(|error| refuse(error.msg))? {
            let path = path.map_err(|error| refuse(&error.to_string()))?;
            let name: PathBuf =
                path.strip_prefix(&self.root).unwrap_or(&path).components().collect();
            if path.is_file() && !name.iter().any(|part| part == "__pycache__") {
                names.push(name.to_string_lossy().into_owned());
            }
        }
        if names.is_empty() {
            let folder = text::path(&folder);
            return Err(refuse(&format!(
                "it matches no file in {folder}; for a folder, give FOLDER/**/*"
            )));
        }
        Ok(names)
    }
}
