//! A TCP port on which a job's ranks report as they close. The library's `system/collector.rs` is the other end.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::ifaddrs::getifaddrs;
use nix::net::if_::InterfaceFlags;
use nix::poll::{PollFd, PollFlags, poll};
use socket2::{Domain, Socket, Type};

use super::process::without_signals;
use super::traffic::{Tally, Traffic};

/// A rank opens a socket for each.
const MOST_ADDRESSES: usize = 32;
/// The rest wait in the kernel's backlog.
const MOST_CALLERS: usize = 512;
const LONGEST_REPORT: u64 = 16 << 10;
const LONGEST_CALL: Duration = Duration::from_secs(2);

pub struct Collector {
    /// The value of the setting `report_to` that leads here.
    pub address: String,
    stop: PipeWriter,
    thread: JoinHandle<io::Result<Tally>>,
}

struct Caller {
    stream: TcpStream,
    said: Vec<u8>,
    deadline: Instant,
}

impl Collector {
    /// With `port` 0 the system picks one.
    pub fn open(port: u16) -> Result<Collector> {
        let listener = listen(Ipv6Addr::UNSPECIFIED.into(), port)
            .or_else(|_| listen(Ipv4Addr::UNSPECIFIED.into(), port))
            .with_context(|| format!("cannot listen for the ranks' reports on TCP port {port}"))?;
        let (port, key) = (listener.local_addr()?.port(), u128::from(getrandom::u64()?) << 64);
        let key = key | u128::from(getrandom::u64()?);
        let places: String =
            own_addresses()?.iter().map(|&ip| format!(",{}", SocketAddr::new(ip, port))).collect();
        let (stopped, stop) = io::pipe()?;
        let thread = without_signals(|| thread::spawn(move || serve(&listener, key, &stopped)))?;
        Ok(Collector { address: format!("{key:x}{places}"), stop, thread })
    }

    /// `is_whole_job`: every rank of the job was told to report here.
    pub fn conclude(self, is_whole_job: bool) -> Result<Traffic> {
        drop(self.stop);
        let tally = self.thread.join().expect("the collector does not panic");
        Ok(tally.context("cannot collect the ranks' reports")?.conclude(is_whole_job))
    }
}

fn listen(ip: IpAddr, port: u16) -> io::Result<TcpListener> {
    let address = SocketAddr::new(ip, port);
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    if ip.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    // All ranks close at once. The kernel caps this.
    socket.listen(i32::MAX)?;
    Ok(socket.into())
}

/// Loopback only if there is no other: to a rank on another host it would name that host.
fn own_addresses() -> Result<Vec<IpAddr>> {
    let mut found: Vec<IpAddr> = getifaddrs()?
        .filter(|it| it.flags.contains(InterfaceFlags::IFF_UP))
        .filter_map(|it| match (it.address?.as_sockaddr_in(), it.address?.as_sockaddr_in6()) {
            (Some(v4), _) => Some(v4.ip().into()),
            (_, v6) => Some(v6?.ip()).filter(|ip| !ip.is_unicast_link_local()).map(IpAddr::from),
        })
        .filter(|ip| !ip.is_loopback())
        .collect();
    found.sort_by_key(IpAddr::is_ipv6);
    found.truncate(MOST_ADDRESSES);
    Ok(if found.is_empty() { vec![Ipv4Addr::LOCALHOST.into()] } else { found })
}

fn serve(listener: &TcpListener, key: u128, stopped: &PipeReader) -> io::Result<Tally> {
    let (mut tally, mut callers) = (Tally::default(), Vec::<Caller>::new());
    let (greeting, password) = (&key.to_be_bytes()[..8], format!("{}\n", key as u64));
    loop {
        let door = (callers.len() < MOST_CALLERS).then(|| listener.as_fd());
        let fds = [stopped.as_fd()].into_iter().chain(door).chain(callers.iter().map(|it| it.stream.as_fd()));
        let mut fds: Vec<_> = fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        poll(&mut fds, (!callers.is_empty()).then_some(100u8))?;
        if fds[0].any() == Some(true) {
            return Ok(tally);
        }
        callers.retain_mut(|Caller { stream, said, deadline }| {
            let room = LONGEST_REPORT - said.len() as u64;
            if let Err(error) = stream.take(room).read_to_end(said) {
                return error.kind() == io::ErrorKind::WouldBlock && Instant::now() < *deadline;
            }
            if let Some(report) = String::from_utf8_lossy(said).strip_prefix(&password) {
                tally.add(report);
            }
            false
        });
        while callers.len() < MOST_CALLERS
            && let Ok((mut stream, _)) = listener.accept()
        {
            if stream.set_nonblocking(true).and_then(|()| stream.write_all(greeting)).is_ok() {
                callers.push(Caller { stream, said: Vec::new(), deadline: Instant::now() + LONGEST_CALL });
            }
        }
    }
}
