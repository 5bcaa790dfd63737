//! `seqlane keygen`.

use std::io::ErrorKind;
use std::path::{self, PathBuf};

use anyhow::{Context, Result, bail};
use seqlane::engine::Settings;
use seqlane::system::{create_key_file, key_path, usual_key_path};

use crate::output::{Output, quoted};

pub fn run(path: Option<PathBuf>, output: &Output) -> Result<()> {
    let path =
        path.or_else(usual_key_path).context("this user has no configuration folder; give the key's path")?;
    let path = path::absolute(&path).context("the key's path cannot be used")?;
    let shown = quoted(&path.to_string_lossy());
    match create_key_file(&path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists && path.symlink_metadata().is_ok() => {
            bail!("{shown} exists, and is left as it is. To change the key, remove it while no job runs")
        }
        created => created.with_context(|| format!("cannot write {shown}"))?,
    }
    let is_in_use = Settings::gather([]).is_ok_and(|settings| key_path(&settings).as_ref() == Some(&path));
    let effect = match is_in_use {
        true => "From now on, all that seqlane carries for you is encrypted.".into(),
        false => {
            format!("It is not in use until the setting key_file names it: export SEQLANE_KEY_FILE={shown}")
        }
    };
    output.text(format!("Wrote a new key to {shown}.\n{effect}\nEvery host needs the same file.\n"))?;
    output.json(&serde_json::json!({ "key_file": path.to_string_lossy(), "in_use": is_in_use }))
}
