//! Providers, interfaces, offloads and socket buffers.

use std::fmt::{self, Display, Formatter};
use std::fs;
use std::net::IpAddr;

use seqlane::engine::{Error, Settings};
use seqlane::fabric::{FabricLink, LinkOptions, Provider, RailSpec};
use seqlane::system::{self, Identity, Runtime};
use seqlane::wire::Address;
use serde::Serialize;

use super::settings::undo;
use super::{Problems, devices, ethtool, quoted};
use crate::output::{Table, or_dash};

/// Ours, and those of libfabric's that have datagram endpoints.
const PROVIDERS: [&str; 5] = ["seqlane", "udp", "verbs", "efa", "usnic"];
const UDP_SEGMENTATION: &str = "tx-udp-segmentation";

#[derive(Serialize)]
pub struct Network {
    providers: Vec<Availability>,
    /// Those that a job would have: "udp", "tcp" or both.
    links: Vec<&'static str>,
    interfaces: Vec<Interface>,
    socket_buffer: SocketBuffer,
}

#[derive(Serialize)]
struct Availability {
    name: String,
    used: bool,
    /// Why it cannot be used.
    unavailable: Option<String>,
}

/// One address of one interface. Offloads are unknown where it is not used.
#[derive(Serialize)]
struct Interface {
    name: String,
    address: Option<IpAddr>,
    mtu: Option<u32>,
    packet_size: usize,
    used: bool,
    gso: Option<bool>,
    gro: Option<bool>,
    nic_segmentation: Option<bool>,
    nic_gro: Option<bool>,
}

#[derive(Serialize)]
struct SocketBuffer {
    asked: Option<usize>,
    granted: Option<usize>,
    rmem_max: Option<usize>,
    wmem_max: Option<usize>,
}

fn read_number<T: std::str::FromStr>(path: &str) -> Option<T> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

pub fn mtu(interface: &str) -> Option<u32> {
    read_number(&format!("/sys/class/net/{interface}/mtu"))
}

pub fn offloads_udp(interface: &str) -> Option<bool> {
    ethtool::feature(interface, UDP_SEGMENTATION).map(|feature| feature.is_on)
}

fn uses_udp(settings: Option<&Settings>) -> bool {
    settings.is_none_or(|settings| settings.links.udp)
}

impl Network {
    /// Without `settings` it opens no socket.
    pub fn inspect(settings: Option<&Settings>, problems: &mut Problems) -> Network {
        let chosen = settings.map_or(PROVIDERS[0], |settings| &settings.provider);
        let mut network = Network {
            providers: Vec::new(),
            links: Vec::new(),
            interfaces: Vec::new(),
            socket_buffer: SocketBuffer {
                asked: settings.map(|settings| settings.socket_buffer),
                granted: None,
                rmem_max: read_number("/proc/sys/net/core/rmem_max"),
                wmem_max: read_number("/proc/sys/net/core/wmem_max"),
            },
        };
        for name in PROVIDERS.into_iter().filter(|&name| name != chosen).chain([chosen]) {
            let (provider, used) = (system::open_provider(name), name == chosen);
            match &provider {
                Ok(provider) if used => network.inspect_rails(provider, settings, problems),
                Err(error) if used && name != PROVIDERS[0] => {
                    problems.fail(error, undo(settings, "provider"))
                }
                Err(error) if used => problems.fail(error, "sudo ip link set lo up"),
                _ => {}
            }
            let unavailable = provider.err().map(|error| error.to_string());
            network.providers.push(Availability { name: name.into(), used, unavailable });
        }
        network.providers.sort_by_key(|provider| !provider.used);
        if uses_udp(settings) {
            network.socket_buffer.judge(problems);
        }
        network
    }

    fn inspect_rails(&mut self, provider: &Provider, settings: Option<&Settings>, problems: &mut Problems) {
        let selected =
            settings.map_or(Vec::new(), |settings| select(provider, settings, &mut self.links, problems));
        for spec in provider.specs() {
            let options = LinkOptions {
                socket_buffer: self.socket_buffer.asked.unwrap_or(0),
                ..LinkOptions::default()
            };
            let is_selected = selected.iter().any(|other| std::ptr::eq(*other, spec));
            let rail = is_selected.then(|| FabricLink::open(spec, &options).ok()).flatten();
            let mut interface = Interface {
                name: spec.interface.clone(),
                address: spec.ip,
                mtu: mtu(&spec.interface),
                packet_size: spec.max_datagram.min(seqlane::protocol::LARGEST_PACKET.into()),
                used: rail.is_some(),
                gso: rail.as_ref().map(|rail| rail.offloads().gso),
                gro: rail.as_ref().map(|rail| rail.offloads().gro),
                nic_segmentation: None,
                nic_gro: None,
            };
            if let Some(rail) = rail {
                // Linux reports twice what it grants.
                self.socket_buffer.granted = Some(rail.receive_buffer() / 2);
                interface.inspect_nic(&rail, uses_udp(settings), problems);
            }
            self.interfaces.push(interface);
        }
    }
}

/// The rails that an application would use. Opening an engine as it would finds what else stops it.
fn select<'a>(
    provider: &'a Provider,
    settings: &Settings,
    links: &mut Vec<&str>,
    problems: &mut Problems,
) -> Vec<&'a RailSpec> {
    let unset = |name| undo(Some(settings), name);
    let selected = system::select_rails(provider.specs(), settings);
    match (&selected, Runtime::<()>::open(Identity::default(), settings.clone())) {
        (_, Ok(engine)) => {
            let kinds = Address::parse(engine.address()).map_or(settings.links, |address| address.links);
            links.extend(kinds.udp.then_some("udp").into_iter().chain(kinds.tcp.then_some("tcp")));
        }
        (Ok(_), Err(error @ Error::Setting(_))) if !settings.links.udp && settings.port_range.is_none() => {
            problems.fail(error, unset("links"))
        }
        (Err(_), Err(error)) if !settings.if_include.is_empty() => problems.fail(error, unset("if_include")),
        (Err(_), Err(error)) if !settings.if_exclude.is_empty() => problems.fail(error, unset("if_exclude")),
        (Ok(_), Err(error)) if settings.port_range.is_some() => problems.fail(error, unset("port_range")),
        (_, Err(error)) => problems.fail(error, "sudo ip link set INTERFACE up"),
    }
    selected.unwrap_or_default()
}

impl Interface {
    fn inspect_nic(&mut self, link: &FabricLink, uses_udp: bool, problems: &mut Problems) {
        let (mut mendable, name) = (Vec::new(), quoted(&self.name));
        let mut is_on = |feature, switch, matters| {
            let feature = ethtool::feature(&self.name, feature)?;
            if feature.is_switched_off && matters {
                mendable.push(format!("{switch} on"));
            }
            Some(feature.is_on)
        };
        self.nic_segmentation = is_on(UDP_SEGMENTATION, UDP_SEGMENTATION, uses_udp);
        self.nic_gro = is_on("rx-gro", "gro", true);

        if self.address.is_some_and(|ip| ip.is_loopback()) || !link.is_tunable() {
            return;
        }
        devices::inspect(&self.name, self.address.is_some_and(|ip| ip.is_ipv6()), uses_udp, problems);
        if !mendable.is_empty() {
            let what = format!("{} has offloads switched off, which costs bandwidth", self.name);
            problems.warn(what, format!("sudo ethtool -K {name} {}", mendable.join(" ")));
        }
        if uses_udp && (self.gso, self.gro) != (Some(true), Some(true)) {
            let what = "the kernel lacks UDP GSO or GRO, which costs bandwidth; Linux has both from 5.0 on";
            problems.warn(what, "sudo apt full-upgrade");
        }
    }
}

impl SocketBuffer {
    fn judge(&self, problems: &mut Problems) {
        let Some(asked) = self.asked else { return };
        let is_short = |(_, cap): &(&str, Option<usize>)| cap.is_some_and(|cap| cap < asked);
        let caps = [("rmem_max", self.rmem_max.or(self.granted)), ("wmem_max", self.wmem_max)];
        let raises: Vec<_> =
            caps.into_iter().filter(is_short).map(|(name, _)| format!("net.core.{name}={asked}")).collect();
        if !raises.is_empty() {
            let what = format!(
                "the system caps socket buffers below the {asked} bytes asked, which can limit bandwidth"
            );
            problems.warn(what, format!("sudo sysctl -w {}", raises.join(" ")));
        }
    }
}

impl Display for Network {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "Providers")?;
        for Availability { name, used, unavailable } in &self.providers {
            let state = unavailable.as_deref().unwrap_or(if *used { "in use" } else { "available" });
            writeln!(f, "  {name:<8} {state}")?;
        }

        writeln!(
            f,
            "\nLinks\n  {}",
            if self.links.is_empty() { "none".into() } else { self.links.join(" and ") }
        )?;

        let yes = |answer: Option<bool>| or_dash(answer.map(|yes| if yes { "yes" } else { "no" }));
        let titles = ["name", "address", "used", "MTU", "packet", "GSO", "GRO", "NIC UDP offload", "NIC GRO"];
        let mut table = Table::new(titles);
        for it in &self.interfaces {
            let (name, address, used) = (it.name.clone(), or_dash(it.address), yes(Some(it.used)));
            let (mtu, packet) = (or_dash(it.mtu), it.packet_size.to_string());
            let [gso, gro, nic_segmentation, nic_gro] =
                [it.gso, it.gro, it.nic_segmentation, it.nic_gro].map(yes);
            table.push([name, address, used, mtu, packet, gso, gro, nic_segmentation, nic_gro]);
        }
        write!(f, "\nInterfaces\n{table}")?;

        let SocketBuffer { asked, granted, rmem_max, wmem_max } = self.socket_buffer;
        let [asked, granted, rmem_max, wmem_max] = [asked, granted, rmem_max, wmem_max].map(or_dash);
        writeln!(f, "\nSocket buffer, in bytes")?;
        writeln!(
            f,
            "  asked {asked}, granted {granted}; net.core.rmem_max {rmem_max}, net.core.wmem_max {wmem_max}"
        )
    }
}
