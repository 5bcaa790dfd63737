//! Tests of the layer over our provider, the stock `udp` one and a strict one, on loopback only.

mod any_provider;
mod connected;
mod own_provider;
mod stock_provider;
mod strict;
mod strict_modes;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::process::Command;
use std::time::{Duration, Instant};

use super::*;
use crate::link::{Handling, Link, Metadata, RailName, Route};
use crate::system::open_provider;

const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
const PATIENCE: Duration = Duration::from_secs(5);

/// A sender and a receiver.
struct Pair {
    from: FabricLink,
    to: FabricLink,
    route: Route,
}

impl Pair {
    fn on(provider: &Provider, ip: IpAddr) -> Pair {
        let (mut from, to) = (open(provider, ip, 0).unwrap(), open(provider, ip, 0).unwrap());
        let route = from.resolve(&to.name()).unwrap();
        Pair { from, to, route }
    }

    /// Sends `datagrams` in as few batches as there is room for, and returns what arrives.
    fn carry(&mut self, datagrams: &[Vec<u8>]) -> Vec<Vec<u8>> {
        let (mut unsent, mut arrived) = (datagrams.iter(), Vec::new());
        until("all datagrams arrive", || {
            for datagram in unsent.by_ref().take(self.from.room()) {
                let (head, body) = datagram.split_at(datagram.len().min(32));
                let (left, right) = body.split_at(body.len() / 2);
                self.from.stage(self.route, head, &[left, &[], right]);
            }
            self.from.flush();
            arrived.extend(drain(&mut self.to));
            arrived.len() >= datagrams.len()
        });
        arrived
    }

    /// Polls both rails until `count` datagrams have arrived.
    fn collect(&mut self, count: usize) -> Vec<Vec<u8>> {
        let mut arrived = Vec::new();
        until("all datagrams arrive", || {
            drain(&mut self.from);
            arrived.extend(drain(&mut self.to));
            arrived.len() >= count
        });
        arrived
    }
}

/// Opens a rail on `ip`, or on the one spec of a provider that has no IP addresses.
fn open(provider: &Provider, ip: IpAddr, port: u16) -> Result<FabricLink, Error> {
    let spec = provider.specs().iter().find(|spec| spec.ip.is_none_or(|offered| offered == ip));
    let options = LinkOptions { port, socket_buffer: 208 << 10, ..LinkOptions::default() };
    FabricLink::open(spec.expect("the address is offered"), &options)
}

impl FabricLink {
    fn stage(&mut self, to: Route, head: &[u8], body: &[&[u8]]) {
        self.post(to, Handling { is_ect: true, joins_run: true, source_port: 0 }, head, body);
    }

    fn max_datagram(&self) -> usize {
        self.capabilities().max_datagram
    }

    fn socket_address(&self) -> Option<SocketAddr> {
        if let RailName::Socket(address) = self.name() { Some(address) } else { None }
    }

    fn send_errors(&mut self) -> (u64, Option<i32>) {
        let errors = self.take_send_errors();
        (errors.count, errors.latest)
    }
}

fn drain(rail: &mut FabricLink) -> Vec<Vec<u8>> {
    let mut arrived = Vec::new();
    while rail.read(|datagram, _| arrived.push(datagram.to_vec())) > 0 {}
    arrived
}

/// Datagrams of these sizes, no two alike.
fn datagrams(sizes: impl IntoIterator<Item = usize>) -> Vec<Vec<u8>> {
    let fill = |(index, size)| (0..size).map(|offset: usize| (index * 31 + offset % 251) as u8).collect();
    sizes.into_iter().enumerate().map(fill).collect()
}

#[track_caller]
fn until(what: &str, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < PATIENCE, "timed out waiting until {what}");
    }
}

fn is_readable(rail: &FabricLink, timeout: Duration) -> bool {
    let mut poll = libc::pollfd { fd: rail.wait_fd().unwrap(), events: libc::POLLIN, revents: 0 };
    // SAFETY: the pointer is to one `pollfd`.
    unsafe { libc::poll(&mut poll, 1, timeout.as_millis() as i32) == 1 }
}

/// The socket behind a rail of our own provider.
fn socket_of(rail: &FabricLink) -> socket2::Socket {
    // SAFETY: the descriptor is open as long as the rail.
    unsafe { BorrowedFd::borrow_raw(rail.wait_fd().unwrap()) }.try_clone_to_owned().unwrap().into()
}

/// Runs `test` in a process of its own, in a network namespace whose only interface is `lo`.
fn in_namespace(test: impl FnOnce()) {
    const INSIDE: &str = "INSIDE_TEST_NAMESPACE";
    if std::env::var_os(INSIDE).is_some() {
        configure("ip link set lo up");
        return test();
    }
    let name = std::thread::current().name().unwrap().to_owned();
    let unshare = ["60", "unshare", "--map-root-user", "--net"];
    if !Command::new("timeout").args(unshare).arg("true").output().unwrap().status.success() {
        // Written past the test harness, which would swallow `eprintln!`.
        let notice = format!("SKIPPED {name}: this machine allows no user namespace\n");
        return std::io::Write::write_all(&mut std::io::stderr(), notice.as_bytes()).unwrap();
    }
    let mut child = Command::new("timeout");
    child.args(unshare).arg(std::env::current_exe().unwrap()).args(["--exact", &name]).env(INSIDE, "1");
    let output = child.output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(report.contains("ok. 1 passed"), "{report}{}", String::from_utf8_lossy(&output.stderr));
}

/// Only for use inside [`in_namespace`].
fn configure(command: &str) {
    let status = Command::new("sh").args(["-ec", &format!("PATH=$PATH:/usr/sbin:/sbin; {command}")]).status();
    assert!(status.unwrap().success(), "`{command}` failed");
}
