//! Calls an app's `export`, on the coordinator or in a worker's child.

use std::path::{Path, PathBuf};

use redpoll_sys::folder::files_in;
use redpoll_tensor::{Model, record};
use serde::{Deserialize, Serialize};

use super::hooks::guarded;
use crate::{App, Context, Fault};

/// The argument with which a worker asks its own child for an export. The model is the shared value.
#[derive(Serialize, Deserialize)]
pub(crate) struct ExportInput {
    #[serde(with = "record::path")]
    pub(crate) folder: PathBuf,
    pub(crate) round: u64,
}

/// Has the `export` of `app` write `model` into the empty `folder`. Fails if it writes nothing.
pub fn export(app: &App, model: Model, folder: &Path, context: &mut Context) -> Result<(), Fault> {
    let hook =
        app.export.as_ref().ok_or_else(|| Fault::new("Error", "the app has no export hook"))?;
    guarded(|| hook(model, folder, context))?;
    match files_in(folder)?.is_empty() && context.rank == 0 {
        true => Err(Fault::new("Error", "export has written no file into its folder")),
        false => Ok(()),
    }
}
