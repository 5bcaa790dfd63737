//! Endpoint names in the formats `FI_SOCKADDR_IN` and `FI_SOCKADDR_IN6`.

use std::ffi::c_void;
use std::net::{SocketAddr, SocketAddrV6};
use std::slice;

const V4_LEN: usize = size_of::<libc::sockaddr_in>();
const V6_LEN: usize = size_of::<libc::sockaddr_in6>();
const V4_FAMILY: [u8; 2] = (libc::AF_INET as libc::sa_family_t).to_ne_bytes();
const V6_FAMILY: [u8; 2] = (libc::AF_INET6 as libc::sa_family_t).to_ne_bytes();

/// The bytes of a `sockaddr_in` or a `sockaddr_in6`: a fifth of the size of a `sockaddr_storage`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C, align(4))]
pub struct SocketName([u8; V6_LEN]);

impl SocketName {
    /// `None` unless the family is IPv4 or IPv6 and the length is that family's.
    pub fn parse(bytes: &[u8]) -> Option<SocketName> {
        let mut name = [0; V6_LEN];
        name.get_mut(..bytes.len())?.copy_from_slice(bytes);
        (length_for([name[0], name[1]])? == bytes.len()).then_some(SocketName(name))
    }

    /// Reads a name whose length only its family tells.
    ///
    /// # Safety
    /// `address` is null or points at a whole socket address, aligned or not.
    pub unsafe fn read(address: *const c_void) -> Option<SocketName> {
        // SAFETY: every socket address starts with its family.
        unsafe {
            let len = length_for(*address.cast::<[u8; 2]>().as_ref()?)?;
            SocketName::parse(slice::from_raw_parts(address.cast(), len))
        }
    }

    #[inline]
    pub fn is_ipv4(&self) -> bool {
        self.0[..2] == V4_FAMILY
    }

    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        &self.0[..if self.is_ipv4() { V4_LEN } else { V6_LEN }]
    }

    pub fn address(&self) -> SocketAddr {
        let port = u16::from_be_bytes(self.field(2));
        if self.is_ipv4() {
            return (self.field::<4>(4), port).into();
        }
        SocketAddrV6::new(self.field::<16>(8).into(), port, 0, u32::from_ne_bytes(self.field(24))).into()
    }

    fn field<const N: usize>(&self, offset: usize) -> [u8; N] {
        std::array::from_fn(|index| self.0[offset + index])
    }
}

impl From<SocketAddr> for SocketName {
    fn from(address: SocketAddr) -> Self {
        let mut name = [0; V6_LEN];
        name[2..4].copy_from_slice(&address.port().to_be_bytes());
        match address {
            SocketAddr::V4(v4) => {
                name[..2].copy_from_slice(&V4_FAMILY);
                name[4..8].copy_from_slice(&v4.ip().octets());
            }
            SocketAddr::V6(v6) => {
                name[..2].copy_from_slice(&V6_FAMILY);
                name[8..24].copy_from_slice(&v6.ip().octets());
                name[24..].copy_from_slice(&v6.scope_id().to_ne_bytes());
            }
        }
        SocketName(name)
    }
}

fn length_for(family: [u8; 2]) -> Option<usize> {
    match family {
        V4_FAMILY => Some(V4_LEN),
        V6_FAMILY => Some(V6_LEN),
        _ => None,
    }
}
