//! Which release an address is from. Every wire version keeps the start of an address up to its release, so that any
//! two can name each other.

use std::fmt;

use super::VERSION;
use super::address::{HAS_RELEASE, get_label};

/// A packet has four bits for the version, so an address that starts with more is just garbage.
const LAST_VERSION: u8 = 15;
/// The id, the host and the rank.
const NUMBERS_LEN: usize = 20;

/// Major, minor and patch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Release(pub [u8; 3]);

impl Release {
    pub const OURS: Release = Release([
        number(env!("CARGO_PKG_VERSION_MAJOR")),
        number(env!("CARGO_PKG_VERSION_MINOR")),
        number(env!("CARGO_PKG_VERSION_PATCH")),
    ]);
}

const fn number(text: &str) -> u8 {
    let Ok(number) = u8::from_str_radix(text, 10) else { panic!("each part of the version must fit a byte") };
    number
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [major, minor, patch] = self.0;
        write!(f, "seqlane {major}.{minor}.{patch}")
    }
}

fn label_and_release(after_version: &[u8]) -> Option<(&str, Option<Release>)> {
    let (flags, mut rest) = after_version.get(NUMBERS_LEN..)?.split_first()?;
    let label = get_label(&mut rest).ok()?;
    Some((label, rest.first_chunk().filter(|_| flags & HAS_RELEASE != 0).copied().map(Release)))
}

/// What to tell the user of the process called `us`, if `address` is of another wire version.
pub fn explain_other_version(address: &[u8], us: &str) -> Option<String> {
    let (&version @ 1..=LAST_VERSION, rest) = address.split_first()? else { return None };
    let (label, release) = label_and_release(rest).unwrap_or_default();
    let them = if label.is_empty() { "the peer" } else { label };
    let theirs = release.map_or_else(|| "another seqlane".into(), |release| release.to_string());
    (version != VERSION).then(|| {
        format!(
            "a peer's address is of another wire version: {them} runs {theirs} (wire version {version}), and {us} \
             runs {} (wire version {VERSION}). Install one release on every host",
            Release::OURS
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn explain(version: u8, flags: u8, rest: &[u8]) -> Option<String> {
        explain_other_version(&[&[version][..], &[7; NUMBERS_LEN], &[flags], rest].concat(), "alice")
    }

    #[test]
    fn the_other_release_is_named_if_its_address_holds_it() {
        let says =
            |text: Option<String>, words: &str| assert!(text.as_ref().unwrap().contains(words), "{text:?}");
        says(
            explain(4, 1, b"\x03bob\x01"),
            "bob runs another seqlane (wire version 4), and alice runs seqlane ",
        );
        says(explain(9, HAS_RELEASE, b"\x03bob\x02\x0b\x01"), "bob runs seqlane 2.11.1 (wire version 9)");
        says(explain(9, HAS_RELEASE, b"\x03bo"), "the peer runs another seqlane (wire version 9)");
        assert_eq!([0, VERSION, 16].map(|version| explain(version, 0, b"\x03bob")), [None, None, None]);
    }
}
