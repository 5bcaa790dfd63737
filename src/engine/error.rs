use crate::protocol::{Failure, KeyMismatch};
use crate::wire;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A setting is invalid, or cannot be honoured on this host.
    #[error("{0}")]
    Setting(String),
    #[error("{0}")]
    System(String),
    #[error("the peer's address cannot be used: {0}")]
    Address(#[from] wire::Error),
    #[error("{0}")]
    OtherVersion(String),
    /// The key file cannot be used, or a peer does not have the same key.
    #[error("{0}")]
    Key(String),
    /// No rail of ours could exchange packets with any of the peer's.
    #[error("{0}")]
    NoCommonNetwork(String),
    #[error(transparent)]
    Failure(#[from] Failure),
    #[error("the send would have to wait; make progress, then try again")]
    Again,
    #[error("no such region")]
    UnknownRegion,
    #[error("closed before every peer had acknowledged what was sent to it")]
    Undrained,
    #[error("seqlane has stopped after an internal error")]
    Poisoned,
}

impl Error {
    pub fn of_keys(mismatch: KeyMismatch, us: &str, them: &str) -> Error {
        let cause = match mismatch {
            KeyMismatch::TheyHaveNone => format!("{them} has no key, and {us} sends nothing unencrypted"),
            KeyMismatch::WeHaveNone => format!("{us} has no key, and {them} accepts nothing unencrypted"),
            KeyMismatch::Different => format!("{them} has another key than {us}"),
        };
        Error::Key(format!("{cause}. Give every host the same key file"))
    }

    pub(crate) fn cannot_wait(error: std::io::Error) -> Error {
        Error::System(format!("cannot wait for packets: {error}"))
    }
}
