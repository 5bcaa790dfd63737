//! The TCP connection beside the test: one JSON object a line.

use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Serialize;
use serde_json::{Value, json};

/// How long a connection or a line may take.
const PATIENCE: Duration = Duration::from_secs(5);
const LONGEST_LINE: usize = 16 << 10;

pub struct Control {
    stream: TcpStream,
    /// "the server" or "the client".
    pub other: &'static str,
}

pub fn listen(address: Option<IpAddr>, port: u16) -> Result<TcpListener> {
    let any = vec![Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()];
    let addresses: Vec<SocketAddr> =
        address.map_or(any, |ip| vec![ip]).iter().map(|&ip| (ip, port).into()).collect();
    TcpListener::bind(&addresses[..])
        .with_context(|| format!("cannot listen on TCP port {port}; -p picks another"))
}

impl Control {
    pub fn accept(listener: &TcpListener) -> Result<(Control, SocketAddr)> {
        let (stream, from) = listener.accept().context("cannot accept a client")?;
        Ok((Control { stream, other: "the client" }, from))
    }

    pub fn connect(host: &str, port: u16) -> Result<Control> {
        let host = host.trim().trim_matches(['[', ']']);
        let mut failure = anyhow!("it has no address");
        for address in (host, port).to_socket_addrs().with_context(|| format!("cannot find host {host:?}"))? {
            match TcpStream::connect_timeout(&address, PATIENCE) {
                Ok(stream) => return Ok(Control { stream, other: "the server" }),
                Err(error) => failure = error.into(),
            }
        }
        Err(failure.context(format!("no server answers at {host}, TCP port {port} (start it first)")))
    }

    pub fn local_ip(&self) -> Result<IpAddr> {
        Ok(self.stream.local_addr()?.ip().to_canonical())
    }

    pub fn send(&self, message: &impl Serialize) -> Result<()> {
        let line = serde_json::to_string(message)? + "\n";
        (&self.stream).write_all(line.as_bytes()).with_context(|| format!("{} has gone", self.other))
    }

    /// Fails with the other end's reason, if it has given up.
    pub fn receive(&self) -> Result<Value> {
        let line = self.read_line()?;
        let message: Value =
            serde_json::from_slice(&line).map_err(|_| anyhow!("{} is not seqlane", self.other))?;
        match message["error"].as_str() {
            Some(reason) => bail!("{} says: {reason}", self.other),
            None => Ok(message),
        }
    }

    /// A byte at a time, so that the limit on time holds and nothing of the next line is taken.
    fn read_line(&self) -> Result<Vec<u8>> {
        let (other, deadline) = (self.other, Instant::now() + PATIENCE);
        let (mut line, mut byte) = (Vec::new(), [0]);
        while byte != *b"\n" {
            ensure!(line.len() < LONGEST_LINE, "{other} sent a line of over {LONGEST_LINE} bytes");
            let left = deadline.saturating_duration_since(Instant::now());
            let read =
                self.stream.set_read_timeout(Some(left)).and_then(|()| (&self.stream).read_exact(&mut byte));
            match read.map_err(|error| error.kind()) {
                Ok(()) => line.extend(byte),
                Err(ErrorKind::WouldBlock | ErrorKind::InvalidInput) => {
                    bail!("{other} did not answer in {PATIENCE:?}")
                }
                Err(_) => bail!("{other} has gone"),
            }
        }
        Ok(line)
    }

    /// During the test nothing comes this way but bad news. Does not wait for it.
    pub fn check(&self) -> Result<()> {
        self.stream.set_nonblocking(true)?;
        let peeked = self.stream.peek(&mut [0]);
        self.stream.set_nonblocking(false)?;
        if peeked.is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
            return Ok(());
        }
        self.receive()?;
        bail!("{} spoke out of turn", self.other)
    }

    /// Tells the other end why we give up, if it still listens.
    pub fn give_up(&self, error: &anyhow::Error) {
        let _ = self.send(&json!({ "error": format!("{error:#}") }));
    }
}
