//! A TCP port on which a job's ranks report as they close. The library's `system/collector.rs` is the other end.

use std::io::{self, ErrorKind, PipeReader, PipeWriter, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::ifaddrs::getifaddrs;
use nix::net::if_::InterfaceFlags;
use nix::poll::{PollFd, PollFlags, poll};
use seqlane::seal::Secret;
use seqlane::system::{Role, SEALED_GREETING, SealedChannel};
use socket2::{Domain, Socket, Type};

use super::process::without_signals;
use super::traffic::{Carrier, Tally, Traffic};

/// A rank opens a socket for each.
const MOST_ADDRESSES: usize = 32;
/// The rest wait in the kernel's backlog.
const MOST_CALLERS: usize = 512;
const LONGEST_REPORT: u64 = 16 << 10;
const CALLERS_STACK: usize = 256 << 10;
const LONGEST_CALL: Duration = Duration::from_secs(2);

pub struct Collector {
    /// The value of the setting `report_to` that leads here.
    pub address: String,
    stop: PipeWriter,
    thread: JoinHandle<io::Result<()>>,
    desk: Arc<Desk>,
}

/// What the callers' threads share.
struct Desk {
    /// It tells this job's reports from another's. It stands in command lines, so only a `secret` proves anything.
    token: u128,
    secret: Option<Secret>,
    tally: Mutex<Tally>,
}

/// A connection that fails once its time is up, however slowly its bytes come.
struct Call {
    stream: TcpStream,
    deadline: Instant,
}

impl Read for &Call {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let left = self.deadline.checked_duration_since(Instant::now()).ok_or(ErrorKind::TimedOut)?;
        self.stream.set_read_timeout(Some(left))?;
        (&self.stream).read(out)
    }
}

/// Only a greeting is written, for which a new socket has room.
impl Write for &Call {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (&self.stream).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Desk {
    /// A rank waits for the call to be dropped, so its report is counted before the job can end.
    fn hear(&self, call: &Call) {
        let report = self.read_report(call);
        let tally = &mut self.tally.lock().expect("no caller's thread panics");
        match report {
            Ok(text) => text
                .strip_prefix(&format!("{}\n", self.token as u64))
                .into_iter()
                .for_each(|it| tally.add(it)),
            Err(error) => tally.has_met_another_key |= error.kind() == ErrorKind::PermissionDenied,
        }
    }

    fn read_report(&self, mut call: &Call) -> io::Result<String> {
        let mut said = Vec::new();
        if let Some(secret) = &self.secret {
            SealedChannel::open(call, Role::Server, secret)?.take(LONGEST_REPORT).read_to_end(&mut said)?;
        } else {
            call.write_all(&self.token.to_be_bytes()[..8])?;
            let read = call.take(LONGEST_REPORT).read_to_end(&mut said);
            if said.starts_with(SEALED_GREETING) {
                return Err(ErrorKind::PermissionDenied.into());
            }
            read?;
        }
        Ok(String::from_utf8_lossy(&said).into_owned())
    }
}

impl Collector {
    /// With `port` 0 the system picks one. With a `secret`, only ranks that have it are heard.
    pub fn open(port: u16, secret: Option<Secret>) -> Result<Collector> {
        let listener = listen(Ipv6Addr::UNSPECIFIED.into(), port)
            .or_else(|_| listen(Ipv4Addr::UNSPECIFIED.into(), port))
            .with_context(|| format!("cannot listen for the ranks' reports on TCP port {port}"))?;
        let port = listener.local_addr()?.port();
        let token = u128::from(getrandom::u64()?) << 64 | u128::from(getrandom::u64()?);
        let places: String =
            own_addresses()?.iter().map(|&ip| format!(",{}", SocketAddr::new(ip, port))).collect();
        let (stopped, stop) = io::pipe()?;
        let desk = Arc::new(Desk { token, secret, tally: Mutex::default() });
        let shared = desk.clone();
        let thread = without_signals(|| thread::spawn(move || serve(&listener, &shared, &stopped)))?;
        Ok(Collector { address: format!("{token:x}{places}"), stop, thread, desk })
    }

    /// `is_whole_job`: every rank of the job was told to report here.
    pub fn conclude(self, is_whole_job: bool) -> Result<Traffic> {
        drop(self.stop);
        self.thread
            .join()
            .expect("the collector does not panic")
            .context("cannot collect the ranks' reports")?;
        let tally = std::mem::take(&mut *self.desk.tally.lock().expect("no caller's thread panics"));
        let traffic = tally.conclude(is_whole_job);
        Ok(Traffic {
            encrypted: self.desk.secret.is_some() && traffic.carrier == Carrier::Seqlane,
            ..traffic
        })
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

fn serve(listener: &TcpListener, desk: &Arc<Desk>, stopped: &PipeReader) -> io::Result<()> {
    loop {
        // Each caller's thread holds the desk.
        let has_room = Arc::strong_count(desk) < MOST_CALLERS;
        let fds = [stopped.as_fd()].into_iter().chain(has_room.then(|| listener.as_fd()));
        let mut fds: Vec<_> = fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        poll(&mut fds, (!has_room).then_some(10u8))?;
        if fds[0].any() == Some(true) {
            return Ok(());
        }
        let Some((stream, _)) = has_room.then(|| listener.accept().ok()).flatten() else { continue };
        let call = Arc::new(Call { stream, deadline: Instant::now() + LONGEST_CALL });
        let (its_desk, its_call) = (desk.clone(), call.clone());
        // A login node may allow few threads.
        if thread::Builder::new().stack_size(CALLERS_STACK).spawn(move || its_desk.hear(&its_call)).is_err() {
            desk.hear(&call);
        }
    }
}
