//! The TCP connection beside the test: one JSON object a line, sealed if there is a key.

use std::cell::{Cell, RefCell};
use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use seqlane::seal::Secret;
use seqlane::system::{Role, SEALED_GREETING, SealedChannel};
use serde::Serialize;
use serde_json::{Value, json};

/// How long a connection or a line may take.
const PATIENCE: Duration = Duration::from_secs(5);
const LONGEST_LINE: usize = 16 << 10;
const SAME_KEY: &str = "Give both hosts the same key file";

/// A connection whose reads end at a deadline, however the bytes trickle in.
#[derive(Clone)]
struct Timed(Rc<(TcpStream, Cell<Instant>)>);

impl Timed {
    fn stream(&self) -> &TcpStream {
        &self.0.0
    }

    fn restart(&self) {
        self.0.1.set(Instant::now() + PATIENCE);
    }
}

impl Read for Timed {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let left = self.0.1.get().checked_duration_since(Instant::now()).filter(|left| !left.is_zero());
        self.stream().set_read_timeout(Some(left.ok_or(ErrorKind::WouldBlock)?))?;
        self.stream().read(out)
    }
}

impl Write for Timed {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stream().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

trait Conversation: Read + Write {}
impl<T: Read + Write> Conversation for T {}

pub struct Control {
    socket: Timed,
    /// Over that socket.
    words: RefCell<Box<dyn Conversation>>,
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

fn explain(other: &str, error: io::Error) -> anyhow::Error {
    match error.kind() {
        ErrorKind::WouldBlock => anyhow!("{other} did not answer in {PATIENCE:?}"),
        ErrorKind::PermissionDenied => anyhow!("cannot talk to {other}: {error}. {SAME_KEY}"),
        ErrorKind::InvalidData => anyhow!("cannot hear {other}: {error}"),
        _ => anyhow!("{other} has gone"),
    }
}

impl Control {
    pub fn new(stream: TcpStream, role: Role, secret: Option<&Secret>) -> Result<Control> {
        let other = match role {
            Role::Client => "the server",
            Role::Server => "the client",
        };
        let socket = Timed(Rc::new((stream, Cell::new(Instant::now() + PATIENCE))));
        let words: Box<dyn Conversation> = match secret {
            Some(secret) => {
                Box::new(SealedChannel::open(socket.clone(), role, secret).map_err(|it| explain(other, it))?)
            }
            None => Box::new(socket.clone()),
        };
        Ok(Control { socket, words: RefCell::new(words), other })
    }

    pub fn connect(host: &str, port: u16, secret: Option<&Secret>) -> Result<Control> {
        let host = host.trim().trim_matches(['[', ']']);
        let mut failure = anyhow!("it has no address");
        for address in (host, port).to_socket_addrs().with_context(|| format!("cannot find host {host:?}"))? {
            match TcpStream::connect_timeout(&address, PATIENCE) {
                Ok(stream) => return Control::new(stream, Role::Client, secret),
                Err(error) => failure = error.into(),
            }
        }
        Err(failure.context(format!("no server answers at {host}, TCP port {port} (start it first)")))
    }

    pub fn local_ip(&self) -> Result<IpAddr> {
        Ok(self.socket.stream().local_addr()?.ip().to_canonical())
    }

    pub fn send(&self, message: &impl Serialize) -> Result<()> {
        let line = serde_json::to_string(message)? + "\n";
        self.words.borrow_mut().write_all(line.as_bytes()).with_context(|| format!("{} has gone", self.other))
    }

    /// Fails with the other end's reason, if it has given up.
    pub fn receive(&self) -> Result<Value> {
        let line = self.read_line()?;
        if line == SEALED_GREETING {
            // Any words tell it that we have none.
            let _ = self.send(&json!({ "error": "there is no key here" }));
            bail!("{} has a key, and this end has none. {SAME_KEY}", self.other);
        }
        let message: Value =
            serde_json::from_slice(&line).map_err(|_| anyhow!("{} is not seqlane", self.other))?;
        match message["error"].as_str() {
            Some(reason) => bail!("{} says: {reason}", self.other),
            None => Ok(message),
        }
    }

    /// A byte at a time, so that nothing of the next line is taken.
    fn read_line(&self) -> Result<Vec<u8>> {
        let (mut line, mut byte) = (Vec::new(), [0]);
        self.socket.restart();
        while byte != *b"\n" {
            ensure!(line.len() < LONGEST_LINE, "{} sent a line of over {LONGEST_LINE} bytes", self.other);
            self.words.borrow_mut().read_exact(&mut byte).map_err(|error| explain(self.other, error))?;
            line.extend(byte);
        }
        Ok(line)
    }

    /// During the test nothing comes this way but bad news. Does not wait for it.
    pub fn check(&self) -> Result<()> {
        let stream = self.socket.stream();
        stream.set_nonblocking(true)?;
        let peeked = stream.peek(&mut [0]);
        stream.set_nonblocking(false)?;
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
