//! The key file. Users keep these, so whatever one release accepts, every later one must.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::sync::atomic::Ordering::Relaxed;

use zeroize::Zeroizing;

use super::{is_absent, user_folder};
use crate::engine::{Error, KeyFile, Settings};
use crate::seal::{FORKS, Keyring, Secret};

const NAME: &str = "seqlane-key-v";
const VERSION: &str = "1";
const MOST_BYTES: usize = 1024;
/// The right of every user to read or to write.
const OPEN_TO_ALL: u32 = 0o006;

/// Where `keygen` puts a key, and where one is looked for unless `key_file` is set.
pub fn usual_key_path() -> Option<PathBuf> {
    user_folder().map(|folder| folder.join("key"))
}

/// The file that holds this process's key, if it is to have one.
pub fn key_path(settings: &Settings) -> Option<PathBuf> {
    match &settings.key_file {
        KeyFile::Usual => usual_key_path().filter(|path| !is_absent(path)),
        KeyFile::None => None,
        // Every rank may work in another folder, so a settings file names the key from its own.
        KeyFile::At(path) => Some(match settings.places.get("key_file") {
            Some(place) => place.file.with_file_name(path),
            None => path.clone(),
        }),
    }
}

pub fn load_secret(settings: &Settings) -> Result<Option<Secret>, Error> {
    let load = |path: PathBuf| {
        read(&path).map_err(|why| Error::Key(format!("cannot use the key file {}: {why}", path.display())))
    };
    key_path(settings).map(load).transpose()
}

fn read(path: &Path) -> io::Result<Secret> {
    // Opening a pipe would otherwise wait for a writer.
    let mut file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    } else if metadata.mode() & OPEN_TO_ALL != 0 {
        return Err(io::Error::other(format!(
            "it is open to all users (mode {:o}). Close it with chmod 600, or in Kubernetes with defaultMode: 0400",
            metadata.mode() & 0o777
        )));
    } else if metadata.len() > MOST_BYTES as u64 {
        return Err(io::Error::other(format!("it is longer than {MOST_BYTES} bytes, and so is no key")));
    }
    let mut bytes = Zeroizing::new(vec![0; metadata.len() as usize]);
    file.read_exact(&mut bytes)?;
    parse_key(&bytes).map_err(io::Error::other)
}

/// An error never quotes the text.
pub fn parse_key(bytes: &[u8]) -> Result<Secret, &'static str> {
    let text = str::from_utf8(bytes).unwrap_or_default().trim_start_matches('\u{feff}').trim();
    let (version, digits) = text
        .split_at_checked(NAME.len())
        .and_then(|(name, rest)| rest.split_once(':').filter(|_| name.eq_ignore_ascii_case(NAME)))
        .ok_or("it does not begin with seqlane-key-v1: as one from `seqlane keygen` does")?;
    if version.trim() != VERSION {
        return Err("its format is not version 1, and so needs a later seqlane");
    }
    let mut secret = Zeroizing::new([0; Secret::LEN]);
    hex::decode_to_slice(digits.trim(), &mut *secret)
        .map_err(|_| "it is damaged: 64 hexadecimal digits must follow the colon, and nothing else")?;
    Ok(Secret::new(&secret))
}

/// Writes a new secret that only the owner can read. It never replaces a file, and leaves none behind if it fails.
pub fn create_key_file(path: &Path) -> io::Result<()> {
    let (mut secret, mut digits) = (Zeroizing::new([0; Secret::LEN]), Zeroizing::new([0; 2 * Secret::LEN]));
    getrandom::fill(&mut *secret).map_err(|error| io::Error::other(error.to_string()))?;
    hex::encode_to_slice(secret.as_slice(), &mut *digits).expect("there are two digits for each byte");
    let line = Zeroizing::new([NAME.as_bytes(), VERSION.as_bytes(), b":", &*digits, b"\n"].concat());
    path.parent().map_or(Ok(()), |folder| DirBuilder::new().recursive(true).mode(0o700).create(folder))?;
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
    file.write_all(&line).and_then(|()| file.sync_all()).inspect_err(|_| drop(fs::remove_file(path)))
}

/// For the process or the channel `id`.
pub(super) fn new_keyring(secret: Secret, id: u64) -> Result<Keyring, Error> {
    extern "C" fn count_fork() {
        FORKS.fetch_add(1, Relaxed);
    }
    static WATCH_FORKS: Once = Once::new();
    // SAFETY: the handler only touches an atomic, and the C library drops it if we are unloaded.
    WATCH_FORKS.call_once(|| assert_eq!(unsafe { libc::pthread_atfork(None, None, Some(count_fork)) }, 0));
    Ok(Keyring::new(secret, id, super::setup::random()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Never edit this text.
    const FIRST_RELEASED: &str =
        "seqlane-key-v1:000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f";

    #[test]
    fn a_key_opens_however_it_was_copied() {
        let expected = Secret::new(&std::array::from_fn(|index| index as u8)).fingerprint(1);
        let (key, upper, spaced) =
            (FIRST_RELEASED, FIRST_RELEASED.to_uppercase(), FIRST_RELEASED.replace(':', " : "));
        for text in [key.into(), format!("{key}\n"), format!("\u{feff}\r\n {key}\t\r\n\r\n"), upper, spaced] {
            assert_eq!(
                parse_key(text.as_bytes()).map(|secret| secret.fingerprint(1)),
                Ok(expected),
                "{text:?}"
            );
        }
    }

    #[test]
    fn a_bad_key_gets_its_cause() {
        let key = FIRST_RELEASED;
        for (text, cause) in [
            (String::new(), "does not begin"),
            (key[15..].into(), "does not begin"),
            (key.replace("v1", "v2"), "later seqlane"),
            (key[..key.len() - 2].into(), "damaged"),
            (key.replace('f', "g"), "damaged"),
            (format!("{key}\n{key}"), "damaged"),
        ] {
            assert!(parse_key(text.as_bytes()).is_err_and(|error| error.contains(cause)), "{text:?}");
        }
    }
}
