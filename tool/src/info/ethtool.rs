//! Questions to a NIC's driver, by the ioctl behind `ethtool`. Any user may ask them.

use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;

// From linux/ethtool.h.
const ETHTOOL_GCOALESCE: u32 = 0x0e;
const ETHTOOL_GRXFH: u32 = 0x29;
const ETHTOOL_GSTRINGS: u32 = 0x1b;
const ETHTOOL_GSSET_INFO: u32 = 0x37;
const ETHTOOL_GFEATURES: u32 = 0x3a;
const ETH_SS_FEATURES: u32 = 4;
const ETH_GSTRING_LEN: usize = 32;
const UDP_V4_FLOW: u32 = 0x02;
const UDP_V6_FLOW: u32 = 0x06;
const RXH_L4_B_0_1: u64 = 1 << 6;
const RXH_L4_B_2_3: u64 = 1 << 7;

/// Room for `struct ethtool_coalesce` (92 bytes) or `struct ethtool_rxnfc` (192).
const USUAL_WORDS: usize = 64;

#[derive(Clone, Copy)]
pub struct Feature {
    pub is_on: bool,
    /// It is off, and `ethtool -K` would switch it on.
    pub is_switched_off: bool,
}

/// How long a NIC may hold a received packet before it interrupts.
#[derive(Clone, Copy)]
pub struct Coalescing {
    pub microseconds: u32,
    /// It interrupts sooner once this many packets wait. 0 for no such limit.
    pub frames: u32,
    pub is_adaptive: bool,
}

/// `question` is how the command's structure starts, and `tail` the words of its array. `None` if the driver does
/// not say.
fn ask(interface: &str, question: &[u32], tail: usize) -> Option<Vec<u32>> {
    let mut words = question.to_vec();
    words.resize(USUAL_WORDS + tail, 0);
    // An alias such as `eth0:1` is its device's.
    let interface = interface.split_once(':').map_or(interface, |(device, _)| device);
    let mut request = libc::ifreq {
        ifr_name: [0; libc::IFNAMSIZ],
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_data: words.as_mut_ptr().cast() },
    };
    let name = request.ifr_name[..libc::IFNAMSIZ - 1].get_mut(..interface.len())?;
    name.iter_mut().zip(interface.bytes()).for_each(|(to, byte)| *to = byte as libc::c_char);
    let socket = UnixDatagram::unbound().ok()?;
    // SAFETY: the name ends in NUL, and `words` outlives the call and is longer than the command's answer.
    let status = unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) };
    (status == 0).then_some(words)
}

/// By the kernel's name for it, since a feature's number differs between kernels.
pub fn feature(interface: &str, name: &str) -> Option<Feature> {
    let sets = (1_u64 << ETH_SS_FEATURES).to_ne_bytes();
    let half = |at: usize| sets[at..].first_chunk().copied().map(u32::from_ne_bytes);
    let count = ask(interface, &[ETHTOOL_GSSET_INFO, 0, half(0)?, half(4)?], 0)?[4];
    let names =
        ask(interface, &[ETHTOOL_GSTRINGS, ETH_SS_FEATURES, count], count as usize * ETH_GSTRING_LEN / 4)?;
    let names: Vec<_> = names[3..].iter().flat_map(|word| word.to_ne_bytes()).collect();
    let is_wanted = |known: &[u8]| known.split(|&byte| byte == 0).next() == Some(name.as_bytes());
    let number = names.chunks(ETH_GSTRING_LEN).position(is_wanted)?;
    let blocks = count.div_ceil(u32::BITS);
    let words = ask(interface, &[ETHTOOL_GFEATURES, blocks], 4 * blocks as usize)?;
    let block: [u32; 4] = *words.get(2 + number / 32 * 4..)?.first_chunk()?;
    let [is_available, is_requested, is_on, is_fixed] = block.map(|bits| (bits >> (number % 32)) & 1 == 1);
    Some(Feature { is_on, is_switched_off: is_available && !(is_requested || is_on || is_fixed) })
}

pub fn coalescing(interface: &str) -> Option<Coalescing> {
    let words = ask(interface, &[ETHTOOL_GCOALESCE], 0)?;
    Some(Coalescing { microseconds: words[1], frames: words[2], is_adaptive: words[10] != 0 })
}

/// Whether both UDP ports go into the hash that picks a receive queue.
pub fn hashes_udp_ports(interface: &str, is_ipv6: bool) -> Option<bool> {
    const PORTS: u64 = RXH_L4_B_0_1 | RXH_L4_B_2_3;
    let words = ask(interface, &[ETHTOOL_GRXFH, if is_ipv6 { UDP_V6_FLOW } else { UDP_V4_FLOW }], 0)?;
    let fields = [words[2].to_ne_bytes(), words[3].to_ne_bytes()];
    Some(u64::from_ne_bytes(fields.as_flattened().try_into().ok()?) & PORTS == PORTS)
}
