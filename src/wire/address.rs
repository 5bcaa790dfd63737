//! What a process publishes so that others can reach it.

use std::net::IpAddr;

use bytes::{Buf, BufMut};

use super::{Error, Release, VERSION};
use crate::link::{LinkKinds, RailName};

pub const MAX_RAILS: usize = 16;
pub const MAX_LABEL: usize = 96;
pub const MAX_RAIL_NAME: usize = 56;

const WANTS_CHECKSUM: u8 = 1;
pub(super) const HAS_RELEASE: u8 = 2;
const USES_UDP: u8 = 4;
const USES_TCP: u8 = 8;
const HAS_FINGERPRINT: u8 = 16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    /// Random, and never 0. Packets to the process must carry it, which keeps out strays and blind guesses.
    pub id: u64,
    /// Equal for processes that share a loopback interface.
    pub host: u64,
    /// What the static path policies spread by.
    pub rank: u32,
    /// The process wants every packet to and from it checksummed.
    pub checksum: bool,
    /// How messages name the process, such as "rank 3 on node7".
    pub label: String,
    pub release: Option<Release>,
    /// Of its secret, if it has one. It then seals all that it sends.
    pub fingerprint: Option<u32>,
    /// With TCP, each rail listens on the address and the port that take its datagrams.
    pub links: LinkKinds,
    pub rails: Vec<RailAddress>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RailAddress {
    /// Equal for rails on the same interface.
    pub interface: u8,
    pub max_datagram: u16,
    pub name: RailName,
}

fn get_counted<'a>(input: &mut &'a [u8], most: usize) -> Result<&'a [u8], Error> {
    let len = usize::from(input.try_get_u8()?);
    input.split_off(..len).filter(|_| len <= most).ok_or(Error::Malformed)
}

pub(super) fn get_label<'a>(input: &mut &'a [u8]) -> Result<&'a str, Error> {
    str::from_utf8(get_counted(input, MAX_LABEL)?).map_err(|_| Error::Malformed)
}

impl Address {
    pub fn to_bytes(&self) -> Vec<u8> {
        fn put_counted(out: &mut Vec<u8>, bytes: &[u8]) {
            out.put_u8(bytes.len() as u8);
            out.put_slice(bytes);
        }
        let mut out = vec![VERSION];
        out.put_u64_le(self.id);
        out.put_u64_le(self.host);
        out.put_u32_le(self.rank);
        let flags = [
            (self.checksum, WANTS_CHECKSUM),
            (self.release.is_some(), HAS_RELEASE),
            (self.links.udp, USES_UDP),
            (self.links.tcp, USES_TCP),
            (self.fingerprint.is_some(), HAS_FINGERPRINT),
        ];
        out.put_u8(flags.iter().map(|&(is_set, bit)| u8::from(is_set) * bit).sum());
        put_counted(&mut out, self.label.as_bytes());
        self.release.inspect(|release| out.put_slice(&release.0));
        self.fingerprint.inspect(|&fingerprint| out.put_u32_le(fingerprint));
        out.put_u8(self.rails.len() as u8);
        for rail in &self.rails {
            out.put_u8(rail.interface);
            out.put_u16_le(rail.max_datagram);
            match &rail.name {
                RailName::Socket(socket) => {
                    match socket.ip() {
                        IpAddr::V4(ip) => out.extend([4].into_iter().chain(ip.octets())),
                        IpAddr::V6(ip) => out.extend([6].into_iter().chain(ip.octets())),
                    }
                    out.put_u16_le(socket.port());
                }
                RailName::Opaque(name) => {
                    out.put_u8(0);
                    put_counted(&mut out, name);
                }
            }
        }
        out
    }

    /// The id alone, so that a stray can be told from a peer before anything is allocated.
    pub fn peek_id(mut input: &[u8]) -> Result<u64, Error> {
        match input.try_get_u8()? {
            VERSION => Ok(input.try_get_u64_le()?),
            other => Err(Error::Version(other)),
        }
    }

    /// Bytes after the address are ignored, so that a carrier may pad it.
    pub fn parse(input: &[u8]) -> Result<Self, Error> {
        let id = Self::peek_id(input)?;
        let input = &mut &input[1 + size_of::<u64>()..];
        let (host, rank, flags) = (input.try_get_u64_le()?, input.try_get_u32_le()?, input.try_get_u8()?);
        let (checksum, label) = (flags & WANTS_CHECKSUM != 0, get_label(input)?.to_owned());
        let mut release = (flags & HAS_RELEASE != 0).then_some(Release([0; 3]));
        release.iter_mut().try_for_each(|release| input.try_copy_to_slice(&mut release.0))?;
        let fingerprint = (flags & HAS_FINGERPRINT != 0).then(|| input.try_get_u32_le()).transpose()?;
        let links = LinkKinds { udp: flags & USES_UDP != 0, tcp: flags & USES_TCP != 0 };
        let count = usize::from(input.try_get_u8()?);
        if id == 0 || !(1..=MAX_RAILS).contains(&count) {
            return Err(Error::Malformed);
        }
        let mut rails = Vec::with_capacity(count);
        for _ in 0..count {
            let (interface, max_datagram) = (input.try_get_u8()?, input.try_get_u16_le()?);
            let name = match input.try_get_u8()? {
                4 => RailName::Socket((input.try_get_u32()?.to_be_bytes(), input.try_get_u16_le()?).into()),
                6 => RailName::Socket((input.try_get_u128()?.to_be_bytes(), input.try_get_u16_le()?).into()),
                0 => RailName::Opaque(get_counted(input, MAX_RAIL_NAME)?.into()),
                _ => return Err(Error::Malformed),
            };
            rails.push(RailAddress { interface, max_datagram, name });
        }
        Ok(Address { id, host, rank, checksum, label, release, fingerprint, links, rails })
    }
}
