//! Picks this host's interfaces, opens a rail on each, and makes the address that names them.

use std::io;
use std::ops::RangeInclusive;
use std::os::unix::fs::MetadataExt;

use rustc_hash::FxHashSet;

use super::Identity;
use super::reach::{Reach, Survey};
use crate::engine::{Error, Settings};
use crate::fabric::{self, FabricLink, LinkOptions, Provider, RailSpec, SocketOptions};
use crate::link::{Link, LinkKinds, RailName};
use crate::protocol::{LARGEST_PACKET, SMALLEST_PACKET};
use crate::seal::Secret;
use crate::tcp::{Listener, TcpConnector};
use crate::wire::{Address, MAX_LABEL, MAX_RAIL_NAME, MAX_RAILS, RailAddress, Release};

const OWN_PROVIDER: &str = "seqlane";
/// A port that the kernel picks for UDP may be taken for TCP.
const PORTS_TRIED: usize = 64;
/// Below this a socket buffer limits bandwidth.
const AMPLE_BUFFER: usize = 1 << 20;

pub struct OpenRail {
    pub interface: String,
    pub link: FabricLink,
    listener: Option<Listener>,
}

fn list(specs: &[RailSpec]) -> String {
    let describe = |spec: &RailSpec| match spec.ip {
        Some(ip) => format!("{} ({ip})", spec.interface),
        None => spec.interface.clone(),
    };
    if specs.is_empty() { "none".into() } else { specs.iter().map(describe).collect::<Vec<_>>().join(", ") }
}

/// Only the first few may find room, so those that are likeliest to reach another host come first.
/// Among equals, every interface gets one address of each family before any gets two.
fn rank<'a>(
    specs: impl Iterator<Item = &'a RailSpec>,
    reach: impl Fn(&RailSpec) -> Reach,
) -> Vec<&'a RailSpec> {
    let mut seen = FxHashSet::default();
    let keyed = specs.map(|spec| {
        let (reach, is_ipv6) = (reach(spec), spec.ip.is_some_and(|ip| ip.is_ipv6()));
        let repeats = !seen.insert((&spec.interface, is_ipv6));
        ((reach.max(Reach::Virtual), repeats, is_ipv6, reach), spec)
    });
    let mut keyed: Vec<_> = keyed.collect();
    keyed.sort_by_key(|(key, _)| *key);
    let mut ranked: Vec<_> = keyed.into_iter().map(|(_, spec)| spec).collect();
    let is_loopback = |spec: &RailSpec| spec.ip.is_some_and(|ip| ip.is_loopback());
    ranked.dedup_by(|a, b| is_loopback(a) && is_loopback(b));
    ranked
}

/// The rails that the settings allow, best first.
pub fn select<'a>(specs: &'a [RailSpec], settings: &Settings) -> Result<Vec<&'a RailSpec>, Error> {
    let survey = Survey::take();
    let (include, exclude) = (&settings.if_include, &settings.if_exclude);
    let is_allowed = |spec: &&RailSpec| {
        (include.is_empty() || include.matches(&spec.interface, spec.ip))
            && !exclude.matches(&spec.interface, spec.ip)
            && spec.max_datagram >= SMALLEST_PACKET.into()
    };
    let ranked = rank(specs.iter().filter(is_allowed), |spec| survey.reach(spec));
    let found = || format!("provider {} has these interfaces: {}", settings.provider, list(specs));
    match ranked.len() {
        0 if !include.is_empty() => {
            Err(settings.blame("if_include", format!("{include} matches nothing; {}", found())))
        }
        0 if !exclude.is_empty() => {
            Err(settings.blame("if_exclude", format!("{exclude} leaves nothing; {}", found())))
        }
        0 => Err(Error::System(format!("there is no usable interface; {}", found()))),
        _ => Ok(ranked),
    }
}

/// Opens our own provider directly, and any other through libfabric.so. Letter case does not matter.
pub fn open_provider(name: &str) -> Result<Provider, fabric::Error> {
    // SAFETY: the entry is static and complete.
    let own = unsafe { Provider::from_entry(OWN_PROVIDER, crate::udp::PROVIDER) };
    match &*name.trim().to_lowercase() {
        OWN_PROVIDER => own,
        other => Provider::load(other, own.as_ref().map_or(&[], Provider::specs)),
    }
}

#[derive(Debug, thiserror::Error)]
enum RailError {
    #[error(transparent)]
    Datagrams(#[from] fabric::Error),
    #[error("cannot listen for TCP: {0}")]
    Tcp(io::Error),
}

impl RailError {
    fn is_port_taken(&self) -> bool {
        match self {
            RailError::Datagrams(error) => error.is_address_in_use(),
            RailError::Tcp(error) => error.kind() == io::ErrorKind::AddrInUse,
        }
    }
}

/// Both links get the same port, so that an address need name only one, and a firewall open only one.
fn open_on_port(spec: &RailSpec, port: u16, settings: &Settings) -> Result<OpenRail, RailError> {
    let Settings { socket_buffer, ecn, dscp, busy_poll, .. } = *settings;
    let (first_port, last_port) = settings.port_range.clone().map_or((0, 0), RangeInclusive::into_inner);
    let (socket, source_ports) =
        (SocketOptions { dscp, busy_poll, first_port, last_port }, settings.ports_on_a_rail());
    let link = FabricLink::open(spec, &LinkOptions { port, socket_buffer, ecn, source_ports, socket })?;
    let listener = match link.name() {
        RailName::Socket(address) if settings.links.tcp => match Listener::open(address, dscp) {
            Ok(listener) => Some(listener),
            Err(error) if error.kind() == io::ErrorKind::AddrInUse || !settings.links.udp => {
                return Err(RailError::Tcp(error));
            }
            Err(error) => {
                log::info!("going on without TCP, since {address} cannot listen: {error}");
                None
            }
        },
        _ => None,
    };
    Ok(OpenRail { interface: spec.interface.clone(), link, listener })
}

/// The outer error is the user's to mend. The inner one says only that this address will not do.
fn open_rail(spec: &RailSpec, settings: &Settings) -> Result<Result<OpenRail, RailError>, Error> {
    let open = |port| open_on_port(spec, port, settings);
    let is_settled = |opened: &Result<_, RailError>| !opened.as_ref().is_err_and(RailError::is_port_taken);
    let Some(ports) = settings.port_range.clone() else {
        return Ok((1..PORTS_TRIED).map(|_| open(0)).find(is_settled).unwrap_or_else(|| open(0)));
    };
    let range = format!("{}-{}", ports.start(), ports.end());
    if let Some((port, opened)) = ports.map(|port| (port, open(port))).find(|(_, opened)| is_settled(opened))
    {
        return opened
            .map(Ok)
            .map_err(|error| settings.blame("port_range", format!("{range}: port {port}: {error}")));
    }
    let source_ports = settings.ports_on_a_rail();
    let interface = list(std::slice::from_ref(spec));
    let needs =
        if source_ports > 1 { format!("{source_ports} ports (source_ports)") } else { "a free port".into() };
    Err(settings.blame(
        "port_range",
        format!("{range} is used up on {interface}: it needs {needs} for each process on the host"),
    ))
}

pub fn open_rails(settings: &Settings, label: &str) -> Result<Vec<OpenRail>, Error> {
    let provider = open_provider(&settings.provider).map_err(|error| {
        let is_chosen = settings.provider != Settings::default().provider;
        if is_chosen {
            settings.blame("provider", format!("{}: {error}", settings.provider))
        } else {
            Error::System(error.to_string())
        }
    })?;
    let (mut rails, mut refusal) = (Vec::new(), None);
    let mut specs = select(provider.specs(), settings)?.into_iter();
    while rails.len() < MAX_RAILS
        && let Some(spec) = specs.next()
    {
        match open_rail(spec, settings)? {
            Ok(rail) if matches!(rail.link.name(), RailName::Opaque(name) if name.len() > MAX_RAIL_NAME) => {
                refusal = Some(format!("the provider's addresses are over {MAX_RAIL_NAME} bytes"));
            }
            Ok(rail) => rails.push(rail),
            // An address can be listed and yet unusable, as IPv6 ones are just after an interface comes up.
            Err(error) => {
                log::info!("{label}: not using {}: {error}", list(std::slice::from_ref(spec)));
                refusal = Some(error.to_string());
            }
        }
    }
    report_left_out(specs.as_slice(), &rails, label);
    refusal.filter(|_| rails.is_empty()).map_or(Ok(rails), |why| Err(Error::System(why)))
}

/// The TCP link, if every rail listens.
pub fn connector(rails: &mut [OpenRail], settings: &Settings) -> Result<Option<TcpConnector>, Error> {
    match rails.iter_mut().map(|rail| rail.listener.take()).collect() {
        Some(listeners) => TcpConnector::new(listeners, settings.dscp)
            .map(Some)
            .map_err(|error| Error::System(format!("cannot watch TCP's ports: {error}"))),
        None if settings.links.udp => Ok(None),
        None => {
            Err(settings.blame("links", format!("tcp: provider {} has no IP addresses", settings.provider)))
        }
    }
}

/// Warns only if a whole interface is lost that could reach other hosts.
fn report_left_out(specs: &[&RailSpec], rails: &[OpenRail], label: &str) {
    if specs.is_empty() {
        return;
    }
    let survey = Survey::take();
    let (missed, spare): (Vec<_>, Vec<_>) = specs.iter().copied().cloned().partition(|spec| {
        survey.reach(spec) <= Reach::Virtual && rails.iter().all(|rail| rail.interface != spec.interface)
    });
    let limit = format!("{label}: using only the first {MAX_RAILS} addresses of this host");
    if missed.is_empty() {
        log::info!("{limit}, and not {}", list(&spare));
    } else {
        log::warn!("{limit}, and not {}; choose with if_include", list(&missed));
    }
}

/// The same for two processes exactly when they share a kernel and a network namespace.
fn host_id() -> Option<u64> {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let boot = u128::from_str_radix(&boot.trim().replace('-', ""), 16).ok()?;
    Some(boot as u64 ^ (boot >> 64) as u64 ^ std::fs::metadata("/proc/thread-self/ns/net").ok()?.ino())
}

pub fn host_name() -> String {
    std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default().trim().into()
}

pub fn label(identity: &Identity<'_>) -> String {
    let name = identity.name.map_or_else(|| format!("process {}", std::process::id()), str::to_owned);
    let mut label = format!("{name} on {}", host_name());
    while label.len() > MAX_LABEL {
        label.pop();
    }
    label
}

pub fn random() -> Result<u64, Error> {
    getrandom::u64().map_err(|error| Error::System(format!("no random numbers: {error}")))
}

pub fn address(
    rails: &[OpenRail],
    links: LinkKinds,
    label: String,
    rank: u32,
    secret: Option<&Secret>,
    settings: &Settings,
) -> Result<Address, Error> {
    // Neither 0 nor all ones, which callers like to keep for "no peer" and "any peer".
    let id = random()?.clamp(1, u64::MAX - 1);
    let describe = |OpenRail { interface, link, .. }: &OpenRail| RailAddress {
        interface: rails.iter().take_while(|other| other.interface != *interface).count() as u8,
        max_datagram: link.capabilities().max_datagram.min(LARGEST_PACKET.into()) as u16,
        name: link.name(),
    };
    // A seal finds all that a checksum would.
    let (host, checksum) = (host_id().unwrap_or(id), settings.checksum && secret.is_none());
    let fingerprint = secret.map(|secret| secret.fingerprint(id));
    let rails = rails.iter().map(describe).collect();
    Ok(Address { id, host, rank, checksum, label, release: Some(Release::OURS), fingerprint, links, rails })
}

/// Tells a user who asks that seqlane is in use, and how.
pub fn announce(rails: &[OpenRail], address: &Address, settings: &Settings) {
    let label = &address.label;
    let describe = |(open, rail): (&OpenRail, &RailAddress)| {
        format!("{} {} ({}-byte packets)", open.interface, rail.name, rail.max_datagram)
    };
    let described: Vec<_> = rails.iter().zip(&address.rails).map(describe).collect();
    let sealing = if address.fingerprint.is_some() { ", encrypted" } else { "" };
    log::info!("{label}: provider {}, rails {}{sealing}", settings.provider, described.join(", "));
    let needs_socket = settings.dscp > 0 || settings.busy_poll || settings.source_ports > Some(1);
    if needs_socket && !rails.iter().any(|open| open.link.is_tunable()) {
        log::warn!(
            "{label}: dscp, busy_poll and source_ports have no effect on datagrams with provider {}",
            settings.provider
        );
    }
    // Linux reports twice what it grants.
    let granted =
        rails.iter().filter(|open| open.link.is_tunable()).map(|open| open.link.receive_buffer() / 2).min();
    if let Some(granted) = granted.filter(|&granted| granted < settings.socket_buffer.max(AMPLE_BUFFER)) {
        let wanted = settings.socket_buffer.max(Settings::default().socket_buffer);
        log::info!(
            "{label}: the socket buffer is only {granted} bytes, which can limit bandwidth. It is the lesser \
             of socket_buffer and the system's cap; raise that with: sysctl -w net.core.rmem_max={wanted} \
             net.core.wmem_max={wanted}"
        );
    }
}
