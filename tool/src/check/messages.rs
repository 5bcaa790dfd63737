//! What the coordinator and its agents say to each other: one JSON object a line.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use ipnet::IpNet;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::keys::Key;

const LONGEST_LINE: u64 = 64 << 10;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Transport {
    Seqlane,
    Tcp,
}

/// One of seqlane's two links.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Kind {
    Udp,
    Tcp,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Test {
    /// Answers with half the median round trip, in microseconds.
    Latency(Duration),
    /// Answers in Gbit/s.
    Bandwidth(Duration),
    /// Traffic too light to fill a queue, for [`Request::Count`] to count.
    Trickle,
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Adopt these settings, over the host's own. Answers with [`Surveyed`].
    Survey(Vec<(String, String)>),
    /// Open a fresh endpoint on this address, in place of the last: as a job would, or with `only` one link.
    /// Answers with [`Opened`].
    Open {
        ip: IpAddr,
        only: Option<Kind>,
    },
    /// Meet the other end by seqlane, and unless there is a key by plain TCP. Answers with [`Reached`].
    Reach {
        other: Opened,
        dials: bool,
    },
    /// Take the other end as a peer. Answers whether it has answered, if this end `calls`.
    Meet {
        other: Opened,
        calls: bool,
    },
    Lead(Transport, Test),
    /// Answer the other end, until it ends its test.
    Follow(Transport),
    /// Answers with [`Counts`].
    Count,
}

/// An agent's first words.
#[derive(Serialize, Deserialize)]
pub struct Hello {
    /// The version. Whatever else changes, this stays.
    pub seqlane: String,
}

#[derive(Serialize, Deserialize)]
pub struct Surveyed {
    /// Those that a job would use, best first.
    pub interfaces: Vec<Interface>,
    pub key: Key,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Interface {
    pub name: String,
    /// Its address, with its subnet's length.
    pub net: IpNet,
    /// Whether its NIC cuts up UDP super-packets, if the driver says.
    pub offloads_udp: Option<bool>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Opened {
    pub address: Vec<u8>,
    /// For plain TCP, which a host with a key does not speak.
    pub tcp: Option<SocketAddr>,
    /// The largest packet that the interface allows.
    pub packet_size: u16,
}

#[derive(Serialize, Deserialize)]
pub struct Reached {
    pub seqlane: bool,
    pub tcp: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Counts {
    pub sent: u64,
    pub received: u64,
    pub packet_size: u16,
}

/// One end of a conversation. Dropping it closes the way out, which ends the other side.
pub struct Channel {
    writer: Box<dyn Write + Send>,
    messages: Receiver<Value>,
}

impl Channel {
    pub fn new(reader: impl Read + Send + 'static, writer: impl Write + Send + 'static) -> Channel {
        let (sender, messages) = mpsc::sync_channel(1);
        std::thread::spawn(move || {
            let (mut reader, mut line) = (BufReader::new(reader), Vec::new());
            while reader.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line).is_ok_and(|len| len > 0) {
                // A login shell may print lines of its own.
                let message = serde_json::from_slice(&line).ok().filter(Value::is_object);
                if message.is_some_and(|message| sender.send(message).is_err()) {
                    break;
                }
                line.clear();
            }
        });
        Channel { writer: Box::new(writer), messages }
    }

    pub fn send(&mut self, outcome: Result<impl Serialize>) -> Result<()> {
        let message = match outcome {
            Ok(value) => json!({ "ok": value }),
            Err(error) => json!({ "error": format!("{error:#}") }),
        };
        let line = message.to_string() + "\n";
        self.writer.write_all(line.as_bytes()).and_then(|()| self.writer.flush()).context("it has gone")
    }

    /// The outer error is the channel's, and the inner one is what the other side reports.
    pub fn receive<T: DeserializeOwned>(&mut self, patience: Duration) -> Result<Result<T>> {
        let mut message = match self.messages.recv_timeout(patience) {
            Ok(message) => message,
            Err(RecvTimeoutError::Timeout) => bail!("it did not answer in {} s", patience.as_secs()),
            Err(RecvTimeoutError::Disconnected) => bail!("it has gone"),
        };
        match message["error"].as_str() {
            Some(reason) => Ok(Err(anyhow!("{reason}"))),
            None => Ok(Ok(serde_json::from_value(message["ok"].take()).context("its answer is malformed")?)),
        }
    }
}

impl Hello {
    pub fn ours() -> Hello {
        Hello { seqlane: crate::version() }
    }

    pub fn check(&self) -> Result<()> {
        ensure!(
            self.seqlane == crate::version(),
            "it has seqlane {}, not {}",
            self.seqlane,
            crate::version()
        );
        Ok(())
    }
}
