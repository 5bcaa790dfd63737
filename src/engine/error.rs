use crate::protocol::Failure;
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
    pub(crate) fn cannot_wait(error: std::io::Error) -> Error {
        Error::System(format!("cannot wait for packets: {error}"))
    }
}
