//! The names that shipped files may have, so that they mean the same files at every site.

use std::collections::HashMap;

use redpoll_sys::text;

use super::manifest::{Manifest, WHOLE_FOLDER};

const MAX_NAME: usize = 255;
const MAX_DEPTH: usize = 8;

/// Fails unless the entry and all files of `manifest` can be written within one folder, on any system.
pub(super) fn check(manifest: &Manifest) -> Result<(), String> {
    // Each file and each folder, by its name in lower case: its spelling, and whether it is a file.
    let mut seen = HashMap::new();
    for name in manifest.files.keys() {
        check_name(name).map_err(|why| format!("the name {} {why}", shown(name)))?;
        if let Some(source) = source_hidden_by(name).filter(|it| manifest.files.contains_key(it)) {
            return Err(format!("Python would run {} in place of {}", shown(name), shown(&source)));
        }
        let folders = name.match_indices('/').map(|(at, _)| (&name[..at], false));
        for found in folders.chain([(name.as_str(), true)]) {
            let first = *seen.entry(found.0.to_uppercase().to_lowercase()).or_insert(found);
            if first != found {
                let (one, other) = (shown(first.0), shown(found.0));
                return Err(format!("{one} and {other} would have one name on some systems"));
            }
        }
    }
    let is_a_word = |name: &str| {
        (1..=MAX_NAME).contains(&name.len())
            && name.chars().all(|c| c.is_alphanumeric() || c == '_')
    };
    let is_among_them = match manifest.entry.rsplit_once(':') {
        Some((file, name)) => manifest.files.contains_key(file) && is_a_word(name),
        None => manifest.entry == WHOLE_FOLDER,
    };
    match is_among_them {
        true => Ok(()),
        false => Err(format!("its entry {} is not FILE:NAME of its files", shown(&manifest.entry))),
    }
}

/// `helper.py` for an extension module such as `helper.abi3.so`.
fn source_hidden_by(name: &str) -> Option<String> {
    let start = name.rfind('/').map_or(0, |slash| slash + 1);
    let stem = &name[..start + name[start..].find('.')?];
    name.to_lowercase().ends_with(".so").then(|| format!("{stem}.py"))
}

fn shown(name: &str) -> String {
    text::visible(&name.chars().take(MAX_NAME).collect::<String>())
}

fn check_name(name: &str) -> Result<(), String> {
    let (parts, lower) = (|| name.split('/'), name.to_lowercase());
    if name.len() > MAX_NAME || parts().count() > MAX_DEPTH {
        Err(format!("has more than {MAX_NAME} bytes or {MAX_DEPTH} parts"))
    } else if parts().any(|part| ["", ".", ".."].contains(&part)) {
        Err("is not within the app's folder".into())
    } else if name.chars().any(|c| text::is_hidden(c) || "\\:".contains(c)) {
        Err("has a backslash, a colon or a character that can't be seen".into())
    } else if lower.ends_with(".pyc") || lower.split('/').any(|part| part == "__pycache__") {
        // Python would run it in place of the source that the site has read.
        Err("is that of compiled Python, which nobody can review".into())
    } else {
        Ok(())
    }
}

/// Whether a file of this name usually holds a key, a token or a password.
pub(super) fn looks_secret(name: &str) -> bool {
    const ENDINGS: [&str; 8] = [".url", ".key", ".pem", ".p12", ".pfx", ".token", ".env", ".netrc"];
    const STARTS: [&str; 4] = [".env.", "id_rsa", "id_ecdsa", "id_ed25519"];
    let file = name.rsplit('/').next().unwrap_or(name).to_lowercase();
    !file.ends_with(".py")
        && (ENDINGS.iter().any(|end| file.ends_with(end))
            || STARTS.iter().any(|start| file.starts_with(start)))
}
