//! `redpoll new`: writes a small app from a template.

use std::io::Write;
use std::path::PathBuf;

use redpoll_sys::{IoContext, atomic, text};
use tracing::info;

use super::Result;
use super::output::shell_quoted;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Template {
    Numpy,
    Pytorch,
    Transformers,
    Lightning,
    Flax,
    Keras,
}

#[derive(clap::Args)]
pub(super) struct NewArguments {
    /// The folder for app.py
    name: PathBuf,
    /// The framework that the app trains with
    #[arg(long, value_enum, default_value = "numpy")]
    template: Template,
}

pub(super) fn run(NewArguments { name, template }: NewArguments) -> Result {
    let path = name.join("app.py");
    if path.symlink_metadata().is_ok() {
        return Err(format!("{} is there already: choose another name", text::path(&path)).into());
    }
    let (app, packages) = match template {
        Template::Numpy => (include_str!("../../templates/numpy_app.py"), ""),
        Template::Pytorch => (include_str!("../../templates/pytorch_app.py"), "torch"),
        Template::Transformers => (
            include_str!("../../templates/transformers_app.py"),
            "torch transformers accelerate peft",
        ),
        Template::Lightning => (include_str!("../../templates/lightning_app.py"), "lightning"),
        Template::Flax => (include_str!("../../templates/flax_app.py"), "flax optax"),
        Template::Keras => (include_str!("../../templates/keras_app.py"), "keras jax"),
    };
    let needs =
        if packages.is_empty() { String::new() } else { format!("\n  pip install {packages}") };
    std::fs::create_dir_all(&name).cannot("make the folder", &name)?;
    atomic::write(&path, |file| file.write_all(app.as_bytes()))?;
    let folder = if name.as_os_str().as_encoded_bytes().starts_with(b"-") { "./" } else { "" };
    let folder = shell_quoted(&format!("{folder}{}", name.to_string_lossy()));
    info!("wrote {}. To train it:{needs}", text::path(&path));
    info!("  cd {folder}\n  redpoll run app.py --clients 10 --rounds 20");
    Ok(())
}
