//! Whether the hosts have the same key. They compare fingerprints, which tell nothing of the secret.

use seqlane::engine::Settings;
use seqlane::seal::Secret;
use seqlane::system;
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub enum Key {
    None,
    Unusable(String),
    Usable { fingerprint: u32, file: String },
}

/// No process has the id 0, so this is no address's fingerprint.
pub fn fingerprint(secret: &Secret) -> u32 {
    secret.fingerprint(0)
}

impl Key {
    /// This host's, with its secret if it can be used.
    pub fn load(settings: &Settings) -> (Key, Option<Secret>) {
        let file = system::key_path(settings).unwrap_or_default().display().to_string();
        match system::load_secret(settings) {
            Ok(Some(secret)) => (Key::Usable { fingerprint: fingerprint(&secret), file }, Some(secret)),
            Ok(None) => (Key::None, None),
            Err(error) => (Key::Unusable(error.to_string()), None),
        }
    }

    pub fn fingerprint(&self) -> Option<u32> {
        if let Key::Usable { fingerprint, .. } = self { Some(*fingerprint) } else { None }
    }

    /// Why its host could not be in a job with `model`, which has the `wanted` fingerprint.
    pub fn objection(&self, model: &str, wanted: Option<u32>) -> Option<String> {
        let cause = match self {
            Key::Unusable(why) => return Some(why.clone()),
            _ if self.fingerprint() == wanted => return None,
            Key::None => format!("it has no key, and {model} has one"),
            Key::Usable { file, .. } if wanted.is_none() => {
                format!("it has the key {file}, and {model} has none")
            }
            Key::Usable { file, .. } => format!("its key {file} differs from that of {model}"),
        };
        Some(format!("{cause}. Give every host the same key file"))
    }
}
