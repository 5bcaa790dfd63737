//! The settings. MCA parameters, environment variables, `seqlane info` and the docs derive from this list.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytesize::ByteSize;
use ipnet::IpNet;
use log::LevelFilter;

use super::Error;
use crate::link::{LinkKinds, MOST_SOURCE_PORTS};
use crate::protocol::PathPolicy;

/// With this many, one pair of hosts in 2,500 misses a link of four.
const USUAL_SOURCE_PORTS: u8 = 32;

/// One setting's name, default and help, each NUL-terminated for C.
pub struct Description {
    pub name: &'static str,
    pub default: &'static str,
    pub help: &'static str,
}

/// A line of a settings file.
#[derive(Clone, Debug, PartialEq)]
pub struct Place {
    pub file: PathBuf,
    pub line: usize,
}

impl Display for Place {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}, line {}", self.file.display(), self.line)
    }
}

macro_rules! settings {
    ($($name:ident: $type:ty = $default:literal, $parse:path, $help:literal;)*) => {
        #[derive(Clone, Debug, PartialEq)]
        pub struct Settings {
            $(#[doc = $help] pub $name: $type,)*
            /// Of the values that came from a file, by name.
            pub places: BTreeMap<String, Place>,
        }

        impl Default for Settings {
            fn default() -> Self {
                Settings { $($name: $parse($default).expect("a default parses"),)* places: BTreeMap::new() }
            }
        }

        impl Settings {
            pub const DESCRIPTIONS: &[Description] = &[$(Description {
                name: concat!(stringify!($name), "\0"),
                default: concat!($default, "\0"),
                help: concat!($help, "\0"),
            },)*];

            /// Letter case and surrounding space do not matter, and an empty value means the default.
            pub fn set(&mut self, name: &str, value: &str) -> Result<(), Error> {
                let (name, value) = (name.trim().to_ascii_lowercase(), value.trim());
                if value.to_ascii_lowercase().contains("seqlane-key-v1:") {
                    return Err(Error::Key(format!("{name} holds a key itself. Put that in a file, and give key_file its path")));
                }
                let outcome = match name.as_str() {
                    $(stringify!($name) => {
                        $parse(if value.is_empty() { $default } else { value }).map(|parsed| self.$name = parsed)
                    })*
                    _ => Err(format!("there is no such setting; there are {}", [$(stringify!($name)),*].join(", "))),
                };
                outcome.map_err(|why| Error::Setting(format!("{name} = {value:?}: {why}")))
            }
        }
    };
}

settings! {
    provider: String = "seqlane", provider,
        "The libfabric provider whose datagram endpoints carry the traffic";
    links: LinkKinds = "auto", links,
        "Which links carry the traffic: auto uses both and picks the faster, and udp or tcp only that one";
    if_include: Interfaces = "", interfaces,
        "Use only these interfaces: names, addresses or CIDR blocks, comma-separated";
    if_exclude: Interfaces = "", interfaces,
        "Use all but these interfaces; not together with if_include";
    port_range: Option<RangeInclusive<u16>> = "", port_range,
        "The ports to use, as FIRST-LAST; each process takes one on each rail for both UDP and TCP, or up to source_ports";
    socket_buffer: usize = "4MiB", socket_buffer,
        "The socket buffer to ask for on each rail, from 16KiB to 1GiB; net.core.rmem_max caps it";
    peer_timeout: Duration = "60", duration,
        "How long a peer and its host may stay silent before it counts as dead, in seconds or with a unit; 0 waits for ever";
    detect_exits: bool = "on", switch,
        "Give a silent peer up at once if its host refuses TCP connections for it; never under MPI";
    close_timeout: Option<Duration> = "", optional_duration,
        "A limit on how long closing waits for peers that are alive, in seconds or with a unit; past it their data is lost";
    path_policy: PathPolicy = "adaptive", path_policy,
        "How traffic is spread over rails: adaptive, source, destination or first";
    checksum: bool = "off", switch,
        "Protect all that goes to and from this process with a CRC32C, beside UDP's and TCP's own checksums";
    key_file: KeyFile = "", key_file,
        "The key that encrypts all traffic, or none; by default seqlane/key in the user's configuration folder, if that exists";
    stats: bool = "off", switch,
        "Print the counters to standard error at close";
    report_to: Option<(u128, Vec<SocketAddr>)> = "", report_to,
        "Where to send the counters at close, by TCP; seqlane run and seqlane compare set it";
    log: LevelFilter = "warn", log_level,
        "What to print to standard error: off, warn or info";
    gso: bool = "on", switch,
        "Hand the kernel runs of packets to cut up (UDP segmentation offload), where that works";
    ecn: bool = "on", switch,
        "Send packets that switches can mark as congested, where the network passes them";
    io_uring: Option<bool> = "auto", switch_or_auto,
        "Let idle polls watch a flag of io_uring's in place of the sockets; auto does so unless a seccomp filter is in force";
    read_ahead: usize = "8MiB", size,
        "The most memory that large messages may fill before their receiver asks for them; 0 makes them wait for that";
    source_ports: Option<u8> = "auto", source_ports,
        "The most UDP ports to send from on each rail, from 1 to 64; auto is 32, or 1 if port_range is set";
    dscp: u8 = "0", dscp,
        "The class of service in each packet's IP header: 0 to 63, or a name such as CS3, AF41 or EF";
    busy_poll: bool = "off", switch,
        "Have each read poll the NIC's queue, and not wait for its interrupt (SO_BUSY_POLL)";
}

impl Settings {
    pub fn names() -> impl Iterator<Item = &'static str> {
        Self::DESCRIPTIONS.iter().map(|setting| setting.name.trim_end_matches('\0'))
    }

    /// For a valid setting that cannot be honoured. `why` goes on from "name = ".
    pub fn blame(&self, name: &str, why: impl Display) -> Error {
        let place = self.places.get(name).map(|place| format!("{place}: "));
        Error::Setting(format!("{}{name} = {why}", place.unwrap_or_default()))
    }

    /// A firewall that needs `port_range` was probably opened for one port a process.
    pub fn ports_on_a_rail(&self) -> u8 {
        self.source_ports.unwrap_or(if self.port_range.is_some() { 1 } else { USUAL_SOURCE_PORTS })
    }

    /// The environment variable for the setting `name`.
    pub fn variable(name: &str) -> String {
        format!("SEQLANE_{}", name.to_ascii_uppercase())
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum KeyFile {
    Usual,
    None,
    At(PathBuf),
}

/// Only a shell would expand `~`, and a file or an MCA parameter passes through none.
fn key_file(text: &str) -> Result<KeyFile, String> {
    Ok(match Path::new(text).strip_prefix("~") {
        _ if text.is_empty() => KeyFile::Usual,
        _ if text.eq_ignore_ascii_case("none") => KeyFile::None,
        Ok(rest) => KeyFile::At(std::env::home_dir().ok_or("this user has no home")?.join(rest)),
        Err(_) => KeyFile::At(text.into()),
    })
}

#[derive(Clone, Debug, PartialEq)]
enum Pattern {
    Name(String),
    Block(IpNet),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Interfaces(Vec<Pattern>);

impl Interfaces {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn matches(&self, interface: &str, ip: Option<IpAddr>) -> bool {
        self.0.iter().any(|pattern| match pattern {
            Pattern::Name(name) => name.eq_ignore_ascii_case(interface),
            Pattern::Block(block) => ip.is_some_and(|ip| block.contains(&ip)),
        })
    }
}

impl Display for Interfaces {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let text = |pattern: &Pattern| match pattern {
            Pattern::Name(name) => name.clone(),
            Pattern::Block(block) => block.to_string(),
        };
        f.write_str(&self.0.iter().map(text).collect::<Vec<_>>().join(","))
    }
}

type Parsed<T> = Result<T, String>;

fn provider(text: &str) -> Parsed<String> {
    Ok(text.to_ascii_lowercase())
}

fn interfaces(text: &str) -> Parsed<Interfaces> {
    let pattern = |word: &str| match word.parse::<IpAddr>() {
        Ok(ip) => Ok(Pattern::Block(ip.into())),
        Err(_) if !word.contains('/') => Ok(Pattern::Name(word.into())),
        Err(_) => word
            .parse()
            .map(Pattern::Block)
            .map_err(|_| format!("{word:?} is not a block such as 10.1.0.0/16")),
    };
    let words = text.split(|c: char| c == ',' || c.is_whitespace()).filter(|word| !word.is_empty());
    words.map(pattern).collect::<Parsed<_>>().map(Interfaces)
}

fn port_range(text: &str) -> Parsed<Option<RangeInclusive<u16>>> {
    if text.is_empty() {
        return Ok(None);
    }
    let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first), Ok(last)) if 0 < first && first <= last => Ok(Some(first..=last)),
        _ => Err("expected FIRST-LAST, in rising order, between 1 and 65535".into()),
    }
}

fn report_to(text: &str) -> Parsed<Option<(u128, Vec<SocketAddr>)>> {
    let parse = |(key, addresses): (&str, &str)| {
        let addresses = addresses.split(',').map(|it| it.parse().ok()).collect::<Option<_>>()?;
        Some((u128::from_str_radix(key, 16).ok()?, addresses))
    };
    let parsed = || text.split_once(',').and_then(parse).ok_or("expected KEY,ADDRESS:PORT,...".into());
    (!text.is_empty()).then(parsed).transpose()
}

fn source_ports(text: &str) -> Parsed<Option<u8>> {
    match text.parse() {
        Ok(count @ 1..=MOST_SOURCE_PORTS) => Ok(Some(count)),
        _ if text.eq_ignore_ascii_case("auto") => Ok(None),
        _ => Err(format!("expected auto, or a number from 1 to {MOST_SOURCE_PORTS}")),
    }
}

fn dscp(text: &str) -> Parsed<u8> {
    let text = text.to_ascii_lowercase();
    let value = match *text.as_bytes() {
        [b'e', b'f'] => Some(46),
        [b'c', b's', class @ b'0'..=b'7'] => Some(8 * (class - b'0')),
        [b'a', b'f', class @ b'1'..=b'4', drop @ b'1'..=b'3'] => Some(8 * (class - b'0') + 2 * (drop - b'0')),
        [b'0', b'x', ..] => u8::from_str_radix(&text[2..], 16).ok(),
        _ => text.parse().ok(),
    };
    value
        .filter(|&value| value < 64)
        .ok_or("expected 0 to 63, CS0 to CS7, AF11 to AF43 or EF; divide a TOS byte by 4".into())
}

fn socket_buffer(text: &str) -> Parsed<usize> {
    match text.parse::<ByteSize>() {
        Ok(size) if (ByteSize::kib(16)..=ByteSize::gib(1)).contains(&size) => Ok(size.as_u64() as usize),
        _ => Err("expected a size from 16KiB to 1GiB, such as 212992 or 4MiB".into()),
    }
}

fn size(text: &str) -> Parsed<usize> {
    let bytes = text.parse::<ByteSize>().ok().and_then(|size| size.as_u64().try_into().ok());
    bytes.ok_or("expected a size, such as 0 or 64MiB".into())
}

fn duration(text: &str) -> Parsed<Duration> {
    let parsed = match text.parse::<f64>() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(&text.to_ascii_lowercase()).ok(),
    };
    const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);
    parsed
        .filter(|time| *time <= YEAR)
        .ok_or_else(|| "expected seconds, or a time such as 500ms, up to a year".into())
}

fn optional_duration(text: &str) -> Parsed<Option<Duration>> {
    (!text.is_empty()).then(|| duration(text)).transpose()
}

fn one_of<T: Copy>(text: &str, choices: &[(&str, T)]) -> Parsed<T> {
    let names = || choices.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ");
    let choice = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
    choice.map(|(_, value)| *value).ok_or_else(|| format!("expected one of {}", names()))
}

fn links(text: &str) -> Parsed<LinkKinds> {
    one_of(text, &[("auto", LinkKinds::BOTH), ("udp", LinkKinds::UDP), ("tcp", LinkKinds::TCP)])
}

fn path_policy(text: &str) -> Parsed<PathPolicy> {
    use PathPolicy::{Adaptive, Destination, First, Source};
    one_of(
        text,
        &[("adaptive", Adaptive), ("source", Source), ("destination", Destination), ("first", First)],
    )
}

fn switch(text: &str) -> Parsed<bool> {
    let pairs = [["on", "off"], ["1", "0"], ["true", "false"], ["yes", "no"]];
    one_of(text, pairs.map(|[on, off]| [(on, true), (off, false)]).as_flattened())
}

fn switch_or_auto(text: &str) -> Parsed<Option<bool>> {
    let chosen = (!text.eq_ignore_ascii_case("auto")).then(|| switch(text)).transpose();
    chosen.map_err(|expected| format!("{expected}, auto"))
}

fn log_level(text: &str) -> Parsed<LevelFilter> {
    one_of(text, &[("off", LevelFilter::Off), ("warn", LevelFilter::Warn), ("info", LevelFilter::Info)])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Result<Settings, String> {
        let mut settings = Settings::default();
        settings.set(name, value).map(|()| settings).map_err(|error| error.to_string())
    }

    #[test]
    fn values_as_people_type_them_equal_the_clean_ones() {
        for (name, clean, typed) in [
            ("provider", "udp", " UDP\r\n"),
            ("if_include", "eth0,10.0.0.0/8", " eth0 , 10.0.0.0/8,\r\n"),
            ("port_range", "5000-5010", "5000 : 5010"),
            ("socket_buffer", "212992", "208 kib"),
            ("peer_timeout", "0.5", "500MS"),
            ("peer_timeout", "120", "2 min"),
            ("path_policy", "first", "First"),
            ("checksum", "on", "TRUE"),
            ("links", "tcp", " TCP\r\n"),
            ("source_ports", "4", " 4\r\n"),
            ("dscp", "34", "Af41"),
            ("dscp", "24", "CS3"),
            ("dscp", "0x2E", "ef"),
        ] {
            assert_ne!(with(name, clean).unwrap(), Settings::default(), "{name}");
            assert_eq!(with(&name.to_uppercase(), typed), with(name, clean));
            assert_eq!(with(name, " ").unwrap(), Settings::default());
        }
    }

    #[test]
    fn a_bad_value_is_named_with_its_setting() {
        for (name, value) in [
            ("if_exclude", "10.0.0.0/33"),
            ("port_range", "10-5"),
            ("port_range", "0-70000"),
            ("socket_buffer", "1"),
            ("peer_timeout", "-1"),
            ("peer_timeout", "nan"),
            ("close_timeout", "1e30"),
            ("path_policy", "%s%n"),
            ("checksum", "maybe"),
            ("source_ports", "0"),
            ("source_ports", "65"),
            ("dscp", "184"),
            ("dscp", "af44"),
            ("chekcsum", "on"),
        ] {
            let message = with(name, value).unwrap_err();
            assert!(message.contains(name) && message.contains(value), "{message}");
        }
    }

    #[test]
    fn interfaces_match_by_name_address_or_block() {
        let list = interfaces("ETH0, 10.1.2.3/16, fd00::7").unwrap();
        assert!(list.matches("eth0", None));
        assert!(list.matches("x", "10.1.200.1".parse().ok()) && list.matches("x", "fd00::7".parse().ok()));
        assert!(!list.matches("eth01", "10.2.0.1".parse().ok()));
    }

    #[test]
    fn the_manual_lists_every_setting_and_counter() {
        let bare = |text: &'static str| text.trim_end_matches('\0');
        let settings = Settings::DESCRIPTIONS.iter().map(|Description { name, default, help }| {
            let default =
                if bare(default).is_empty() { "none".into() } else { format!("`{}`", bare(default)) };
            format!("| `{}` | {default} | {} |\n", bare(name), bare(help))
        });
        let counters = crate::protocol::Counters::DESCRIPTIONS.iter();
        let counters = counters.map(|(name, help)| format!("| `{}` | {} |\n", bare(name), bare(help)));
        for rows in [settings.collect::<String>(), counters.collect()] {
            let is_listed = include_str!("../../docs/settings.md").contains(&format!("---|\n{rows}\n"));
            assert!(is_listed, "docs/settings.md needs this table:\n{rows}");
        }
    }
}
