//! The opening of the endpoint's engine.

use libfabric_sys::*;

use super::name::RdmName;
use super::{Caller, Token, mpi};
use crate::engine::{Error, Settings};
use crate::ofi::domain::NAME_LEN;
use crate::ofi::interfaces;
use crate::ofi::object::{Errno, Result};
use crate::system::{Identity, Runtime, host_name, launcher, open_provider, print_line};
use crate::wire::{Address, RailName};

/// The domain that uses every interface that the settings allow. No interface can have this name.
pub const EVERY_INTERFACE: &str = "seqlane/all";

/// An error number cannot name the cause, so that is printed. An MPI would leave its other ranks waiting for this one,
/// or go on over another transport.
pub fn open_engine(domain: &str, caller: Caller) -> Result<(Runtime<Token>, RdmName, Settings)> {
    open_within_name(domain).map_err(|error| {
        if caller != Caller::Plain {
            mpi::refuse_job(format_args!("cannot start on host {}: {error}", host_name()));
        }
        print_line(&error);
        if matches!(error, Error::Setting(_) | Error::Key(_)) { Errno::INVALID } else { Errno(FI_EIO) }
    })
}

fn open_within_name(domain: &str) -> std::result::Result<(Runtime<Token>, RdmName, Settings), Error> {
    let mut only = if domain == EVERY_INTERFACE { inherited_interfaces()? } else { Some(domain.to_owned()) };
    // A name must hold all of an engine's rails. If it cannot, a second engine gets those that fit.
    for _ in 0..2 {
        let confined = only.iter().flat_map(|only| [("if_include", only.as_str()), ("if_exclude", "")]);
        let settings = Settings::gather(confined)?;
        let engine = open_with(settings.clone())?;
        let address = Address::parse(engine.address())?;
        if let Some(name) = RdmName::of(&address) {
            return Ok((engine, name, settings));
        }
        let (mut fitting, mut words) = (Address { rails: Vec::new(), ..address.clone() }, Vec::new());
        for (rail, report) in address.rails.into_iter().zip(engine.rails()?) {
            let word = match rail.name {
                RailName::Socket(socket) => socket.ip().to_string(),
                RailName::Opaque(_) => report.interface,
            };
            fitting.rails.push(rail);
            if RdmName::of(&fitting).is_some() {
                words.push(word);
            } else {
                fitting.rails.pop();
                log::info!("{}: not using {word}: a libfabric name has no room for it", address.label);
            }
        }
        only = Some(words.join(","));
    }
    Err(Error::Setting(format!(
        "this host's addresses do not fit a name of {NAME_LEN} bytes; choose with if_include"
    )))
}

/// What the site chose for libfabric's tcp provider, as an `if_include`, unless our own settings choose.
/// To that provider the variable is one exact name. Loopback carries nothing off the host, and stays.
fn inherited_interfaces() -> std::result::Result<Option<String>, Error> {
    let settings = Settings::gather([])?;
    let is_open = settings.if_include.is_empty() && settings.if_exclude.is_empty();
    let has_ip_rails = || {
        open_provider(&settings.provider)
            .is_ok_and(|found| found.specs().iter().any(|spec| spec.ip.is_some()))
    };
    let chosen = std::env::var("FI_TCP_IFACE").ok();
    let Some(chosen) = chosen.filter(|name| is_open && !name.is_empty() && has_ip_rails()) else {
        return Ok(None);
    };
    let label = if chosen == "loopback" { "lo" } else { &chosen };
    let mut found = interfaces::list().unwrap_or_default();
    found.retain(|interface| interface.label == label || interface.ip.is_loopback());
    if found.iter().all(|interface| interface.label != label) {
        if settings.log >= log::Level::Warn {
            print_line(format_args!(
                "ignoring FI_TCP_IFACE = {chosen}: no interface of that name has an address"
            ));
        }
        return Ok(None);
    }
    Ok(Some(found.iter().map(|interface| interface.ip.to_string()).collect::<Vec<_>>().join(",")))
}

fn open_with(settings: Settings) -> std::result::Result<Runtime<Token>, Error> {
    let rank = launcher::rank();
    let name = rank.map(|rank| format!("rank {rank}"));
    let rank = rank.unwrap_or_else(std::process::id);
    let identity = Identity { name: name.as_deref(), rank, keeps_silent_peers: true };
    Runtime::open(identity, settings)
}
