//! Endpoint names. Both MPIs need one length on every rank, and no more than `FI_NAME_MAX`.

use std::sync::Once;

use libfabric_sys::fi_addr_t;

use super::mpi;
use crate::ofi::av::Av;
use crate::ofi::domain::{NAME_LEN, NameFormat, OpaqueName};
use crate::ofi::object::Result;
use crate::system::{host_name, launcher};
use crate::wire::{self, Address};

pub const FORMAT: NameFormat = NameFormat {
    peer: |bytes| Address::peek_id(RdmName::parse(bytes)?.as_bytes()).ok(),
    text: |bytes| Some(RdmName::parse(bytes)?.to_string()),
    successor: super::sessions::successor,
};

/// An engine's address, padded. Its label and then its release are left out unless there is room for them.
#[derive(Clone, Copy)]
pub struct RdmName(OpaqueName);

impl RdmName {
    /// `None` if the rails do not fit.
    pub fn of(address: &Address) -> Option<RdmName> {
        let unlabelled = Address { label: String::new(), ..address.clone() };
        let bare = Address { release: None, ..unlabelled.clone() };
        let mut bytes = [address, &unlabelled, &bare]
            .map(Address::to_bytes)
            .into_iter()
            .find(|bytes| bytes.len() <= NAME_LEN)?;
        bytes.resize(NAME_LEN, 0);
        bytes.try_into().ok().map(RdmName)
    }

    pub fn parse(bytes: &[u8]) -> Option<RdmName> {
        let address = Address::parse(bytes);
        // libfabric's error code cannot say this.
        if address.is_err()
            && let Some(mismatch) = wire::explain_other_version(bytes, &format!("host {}", host_name()))
        {
            // An MPI has no other way to that peer, and not every one looks whether it was inserted.
            if launcher::rank().is_some() {
                mpi::refuse_peer(mismatch);
            }
            static WARNED: Once = Once::new();
            WARNED.call_once(|| log::warn!("{mismatch}"));
        }
        address.ok().and(bytes.try_into().ok()).map(RdmName)
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn at(av: &Av, index: fi_addr_t) -> Result<RdmName> {
        av.opaque_name(index).map(RdmName)
    }

    pub fn address(&self) -> Address {
        let mut address = Address::parse(&self.0).expect("a name is a valid address");
        if address.label.is_empty() {
            address.label = format!("the endpoint at {}", address.rails[0].name);
        }
        address
    }
}

/// Shows the rails, and not the id, with which anyone could pose as a peer.
impl std::fmt::Display for RdmName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let rails: Vec<_> = self.address().rails.iter().map(|rail| rail.name.to_string()).collect();
        write!(f, "seqlane://{}", rails.join(","))
    }
}
