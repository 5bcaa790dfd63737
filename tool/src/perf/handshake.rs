//! The client says who it is and what it wants; the server refuses, or answers in kind.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use seqlane::seal::Secret;
use seqlane::system::Role;
use seqlane::wire::{Address, RailName};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::control::{self, Control};
use super::options::Options;
use super::plan::Plan;
use super::session::Engine;
use crate::{info, output, version};

/// One end, as the report shows it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Host {
    pub name: String,
    pub provider: String,
    /// The rail that the handshake came by, or else the first.
    pub interface: String,
    pub mtu: Option<u32>,
}

#[derive(Serialize, Deserialize)]
pub struct Hello {
    /// The version. Whatever else changes, this stays.
    seqlane: String,
    pub host: Host,
    mixed_mtu: bool,
    pub address: Vec<u8>,
    /// The key of the region for puts and gets.
    pub region: u64,
    pub plan: Plan,
}

impl Host {
    pub fn this(engine: &Engine, provider: &str, reached_at: IpAddr) -> Result<Host> {
        let address = Address::parse(engine.address())?;
        let is_reached =
            |name: &RailName| matches!(name, RailName::Socket(socket) if socket.ip() == reached_at);
        let rail = address.rails.iter().position(|rail| is_reached(&rail.name)).unwrap_or(0);
        let interface = engine.rails()?.swap_remove(rail).interface;
        Ok(Host { name: address.label, provider: provider.into(), mtu: info::mtu(&interface), interface })
    }
}

impl Hello {
    pub fn new(host: Host, options: &Options, engine: &Engine, region: u64, plan: Plan) -> Hello {
        let (mixed_mtu, address) = (options.common.mixed_mtu, engine.address().to_vec());
        Hello { seqlane: version(), host, mixed_mtu, address, region, plan }
    }

    /// The version comes first, as another one's greeting may have another shape.
    pub fn parse(greeting: Value, from: &str) -> Result<Hello> {
        let (theirs, ours) = (greeting["seqlane"].as_str().unwrap_or("none"), version());
        ensure!(theirs == ours, "mismatch in version: {from} has {theirs}, not {ours}");
        serde_json::from_value(greeting).with_context(|| format!("the greeting of {from} is malformed"))
    }

    /// The server's judgement of a client's greeting. It names every difference.
    pub fn judge(&self, server: &Host, options: &Options) -> Result<()> {
        self.plan.check_limits()?;
        let wanted = options.imposed_on(&self.plan).parameters().into_iter().zip(self.plan.parameters());
        let mut pairs: Vec<_> = wanted.map(|((name, ours), (_, theirs))| (name, ours, theirs)).collect();
        pairs.push(("provider", server.provider.clone(), self.host.provider.clone()));
        if let (Some(ours), Some(theirs)) = (server.mtu, self.host.mtu)
            && !(self.mixed_mtu || options.common.mixed_mtu)
        {
            pairs.push(("MTU (--mixed-mtu allows that)", ours.to_string(), theirs.to_string()));
        }
        let differences: Vec<_> = (pairs.iter().filter(|(_, ours, theirs)| ours != theirs))
            .map(|(name, ours, theirs)| format!("{name}: the server has {ours}, the client {theirs}"))
            .collect();
        ensure!(differences.is_empty(), "mismatch in {}", differences.join("; and in "));
        Ok(())
    }
}

/// Returns the first connection that greets us, with its greeting. Port scans do not count, nor does another key.
pub fn await_client(options: &Options, secret: Option<&Secret>) -> Result<(Control, Value)> {
    let listener = control::listen(options.common.bind, options.common.port)?;
    output::note(format_args!("waiting for a client on TCP port {}", listener.local_addr()?.port()));
    loop {
        let (stream, from) = listener.accept().context("cannot accept a client")?;
        match Control::new(stream, Role::Server, secret).and_then(|control| Ok((control.receive()?, control)))
        {
            Ok((greeting, control)) if greeting["seqlane"].is_string() => return Ok((control, greeting)),
            Ok(_) => output::note(format_args!("ignoring {from}: the client is not seqlane")),
            Err(error) => output::note(format_args!("ignoring {from}: {error}")),
        }
    }
}
