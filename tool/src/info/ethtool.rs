//! Two questions to a NIC's driver, by the ioctl behind `ethtool`. Any user may ask them.

use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;

// From linux/ethtool.h.
const ETHTOOL_GCOALESCE: u32 = 0x0e;
const ETHTOOL_GRXFH: u32 = 0x29;
const UDP_V4_FLOW: u32 = 0x02;
const UDP_V6_FLOW: u32 = 0x06;
const RXH_L4_B_0_1: u64 = 1 << 6;
const RXH_L4_B_2_3: u64 = 1 << 7;

/// Room for `struct ethtool_coalesce` (92 bytes) or `struct ethtool_rxnfc` (192).
type Words = [u32; 64];

/// How long a NIC may hold a received packet before it interrupts.
#[derive(Clone, Copy)]
pub struct Coalescing {
    pub microseconds: u32,
    /// It interrupts sooner once this many packets wait. 0 for no such limit.
    pub frames: u32,
    pub is_adaptive: bool,
}

/// `None` if the driver does not say.
fn ask(interface: &str, command: u32, argument: u32) -> Option<Words> {
    let mut words: Words = [0; 64];
    (words[0], words[1]) = (command, argument);
    let mut request = libc::ifreq {
        ifr_name: [0; libc::IFNAMSIZ],
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_data: words.as_mut_ptr().cast() },
    };
    let name = request.ifr_name[..libc::IFNAMSIZ - 1].get_mut(..interface.len())?;
    name.iter_mut().zip(interface.bytes()).for_each(|(to, byte)| *to = byte as libc::c_char);
    let socket = UnixDatagram::unbound().ok()?;
    // SAFETY: the name ends in NUL, and `words` outlives the call and is longer than either command's answer.
    let status = unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) };
    (status == 0).then_some(words)
}

pub fn coalescing(interface: &str) -> Option<Coalescing> {
    let words = ask(interface, ETHTOOL_GCOALESCE, 0)?;
    Some(Coalescing { microseconds: words[1], frames: words[2], is_adaptive: words[10] != 0 })
}

/// Whether both UDP ports go into the hash that picks a receive queue.
pub fn hashes_udp_ports(interface: &str, is_ipv6: bool) -> Option<bool> {
    const PORTS: u64 = RXH_L4_B_0_1 | RXH_L4_B_2_3;
    let words = ask(interface, ETHTOOL_GRXFH, if is_ipv6 { UDP_V6_FLOW } else { UDP_V4_FLOW })?;
    let fields = [words[2].to_ne_bytes(), words[3].to_ne_bytes()];
    Some(u64::from_ne_bytes(fields.as_flattened().try_into().ok()?) & PORTS == PORTS)
}
