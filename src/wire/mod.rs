//! The bytes that seqlane sends, as `docs/internals/wire.md` specifies them. Parsers check every length, so
//! the protocol sees only well-formed values.
#![forbid(unsafe_code)]

mod ack;
mod address;
mod frame;
mod numbers;
mod packet;
mod record;
mod release;
mod sealed;
mod update;

pub use ack::{Ack, MAX_ACK_RANGES};
pub use address::{Address, MAX_LABEL, MAX_RAIL_NAME, MAX_RAILS, RailAddress};
pub use frame::{Frame, MAX_FRAME_HEADER, Refusal};
pub use numbers::{Offset, PacketNumber};
pub use packet::{HeadWriter, Header, Kind, Packet, pair_id, sender_id};
pub use record::{
    Greeting, LARGEST_WHOLE_BODY, PathAck, Receipt, Record, RecordBody, RecordHeader, RecordKind,
};
pub use release::{Release, explain_other_version};
pub use sealed::{SealedPacket, SealedRecord, Serial, TAG_LEN};
pub use update::{Datatype, Operator, Update};

pub use crate::link::{LinkKinds, RailName};

/// Both ends must speak the same version.
pub const VERSION: u8 = 7;

/// Why bytes could not be parsed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error(
        "it is of wire version {0}, and this seqlane speaks {VERSION}. Install one release on every host"
    )]
    Version(u8),
    #[error("it is truncated or malformed")]
    Malformed,
    #[error("its checksum is wrong")]
    Checksum,
    #[error("its seal is wrong or missing")]
    Unauthentic,
    #[error("it has come before")]
    Replayed,
}

impl From<bytes::TryGetError> for Error {
    fn from(_: bytes::TryGetError) -> Self {
        Error::Malformed
    }
}

#[cfg(test)]
mod tests;
