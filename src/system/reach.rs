//! Guesses how far an interface reaches, from what Linux says of it. The guess only orders addresses:
//! a rail carries data because it answered.

use std::fs;
use std::path::{Path, PathBuf};

use crate::fabric::RailSpec;

/// How container and machine managers name the ports that lead to their guests.
const GUEST_PORTS: [&str; 3] = ["veth", "vnet", "tap"];

/// From the likeliest to reach another host to the least likely.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    /// A NIC, or a bond, VLAN or bridge on top of one.
    Hardware,
    /// A route through it names a gateway.
    Routed,
    /// Such as a container's own interface, or one of which nothing is known.
    Virtual,
    /// A bridge over virtual ports, a tunnel, or a dummy.
    Doubtful,
    /// A bridge of this host's containers or virtual machines.
    Guests,
    Loopback,
    NoCarrier,
}

pub struct Survey {
    devices: PathBuf,
    routed: Vec<String>,
}

impl Survey {
    pub fn take() -> Survey {
        let table = |name| read(&Path::new("/proc/thread-self/net").join(name));
        let routed = [with_gateway(&table("route"), 0, 2), with_gateway(&table("ipv6_route"), 9, 4)].concat();
        Survey { devices: "/sys/class/net".into(), routed }
    }

    pub fn reach(&self, spec: &RailSpec) -> Reach {
        if spec.ip.is_some_and(|ip| ip.is_loopback()) { Reach::Loopback } else { self.of(&spec.interface) }
    }

    fn of(&self, interface: &str) -> Reach {
        let device = self.devices.join(interface);
        let flags = i32::from_str_radix(read(&device.join("flags")).trim().trim_start_matches("0x"), 16);
        let is_guest = |port: &String| GUEST_PORTS.iter().any(|prefix| port.starts_with(prefix));
        if read(&device.join("carrier")).trim() == "0" {
            Reach::NoCarrier
        } else if self.rests_on_hardware(interface) {
            Reach::Hardware
        } else if self.routed.iter().any(|name| name == interface) {
            Reach::Routed
        } else if device.join("bridge").exists() {
            if self.lower(interface).iter().all(is_guest) { Reach::Guests } else { Reach::Doubtful }
        } else if flags.is_ok_and(|flags| flags & (libc::IFF_NOARP | libc::IFF_LOOPBACK) != 0) {
            Reach::Doubtful
        } else {
            Reach::Virtual
        }
    }

    fn rests_on_hardware(&self, interface: &str) -> bool {
        self.devices.join(interface).join("device").exists()
            || self.lower(interface).iter().any(|lower| self.rests_on_hardware(lower))
    }

    /// The ports of a bridge or a bond, or the parent of a VLAN.
    fn lower(&self, interface: &str) -> Vec<String> {
        let entries = fs::read_dir(self.devices.join(interface)).into_iter().flatten().flatten();
        entries
            .filter_map(|entry| Some(entry.file_name().to_str()?.strip_prefix("lower_")?.to_owned()))
            .collect()
    }
}

fn read(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

/// The interfaces of the routes in `table` that have a gateway, given the columns of the two.
fn with_gateway(table: &str, interface: usize, gateway: usize) -> Vec<String> {
    let routed = |line: &str| {
        let column = |index| line.split_whitespace().nth(index);
        let has_gateway = u128::from_str_radix(column(gateway)?, 16).ok()? != 0;
        column(interface).filter(|_| has_gateway).map(str::to_owned)
    };
    table.lines().filter_map(routed).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_interface_is_told_from_the_others() {
        let cases = [
            ("eth0", "device", Reach::Hardware),
            ("bond0", "lower_eth0", Reach::Hardware),
            ("br0", "bridge lower_bond0 lower_vnet0", Reach::Hardware),
            ("br1", "bridge lower_veth1", Reach::Routed),
            ("pod0", "carrier=1 flags=0x1003", Reach::Virtual),
            ("unknown0", "", Reach::Virtual),
            ("br2", "bridge lower_pod0 lower_veth2", Reach::Doubtful),
            ("dummy0", "flags=0x83", Reach::Doubtful),
            ("docker0", "bridge lower_veth0 lower_tap0", Reach::Guests),
            ("docker1", "bridge", Reach::Guests),
            ("eth1", "device carrier=0", Reach::NoCarrier),
        ];
        let devices = std::env::temp_dir().join(format!("seqlane-reach-{}", std::process::id()));
        for (interface, files, _) in cases {
            fs::create_dir_all(devices.join(interface)).unwrap();
            for file in files.split_whitespace() {
                let (name, text) = file.split_once('=').unwrap_or((file, ""));
                fs::write(devices.join(interface).join(name), text).unwrap();
            }
        }
        let routes = "Iface Destination Gateway\nbr1 00000000 FE004D0A\ndocker0 000011AC 00000000\n";
        let survey = Survey { devices, routed: with_gateway(routes, 0, 2) };
        let found = cases.map(|(interface, ..)| (interface, survey.of(interface)));
        fs::remove_dir_all(&survey.devices).unwrap();
        assert_eq!(found, cases.map(|(interface, _, reach)| (interface, reach)));
    }
}
