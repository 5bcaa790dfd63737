//! Whether this user's traffic is encrypted. Nothing here holds the secret.

use std::fmt::{self, Display, Formatter};
use std::os::unix::fs::MetadataExt;

use seqlane::engine::{KeyFile, Settings};
use seqlane::system;
use serde::Serialize;

use super::{Problems, quoted};
use crate::output::printable;

#[derive(Default, Serialize)]
pub struct Key {
    /// Unknown while a setting or the key is bad.
    encrypted: Option<bool>,
    key_file: Option<String>,
}

impl Key {
    /// Takes a key that cannot be used out of `settings`, so that the rest can still be inspected.
    pub fn inspect(settings: Option<&mut Settings>, problems: &mut Problems) -> Key {
        let Some(settings) = settings else { return Key::default() };
        let Some(path) = system::key_path(settings) else {
            return Key { encrypted: Some(false), key_file: None };
        };
        let (key_file, loaded) = (path.display().to_string(), system::load_secret(settings));
        if let Err(error) = &loaded {
            let is_open = path.metadata().is_ok_and(|it| it.is_file() && it.mode() & 0o006 != 0);
            let command = if is_open { "chmod o-rw" } else { "scp -p OTHER_HOST:KEY_FILE" };
            problems.fail(error, format!("{command} {}", quoted(&key_file)));
            settings.key_file = KeyFile::None;
        }
        Key { encrypted: loaded.is_ok().then_some(true), key_file: Some(key_file) }
    }
}

impl Display for Key {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let state = match (self.encrypted, &self.key_file) {
            (Some(true), Some(file)) => format!("on, with the key in {file}"),
            (_, Some(file)) => format!("the key in {file} cannot be used"),
            (Some(_), None) => "off: there is no key in use. `seqlane keygen` makes one".into(),
            (None, None) => "unknown, until the settings are mended".into(),
        };
        writeln!(f, "Encryption\n  {}", printable(&state))
    }
}
