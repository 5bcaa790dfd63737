//! What `fi_getinfo` says of the reliable endpoint, and the opening of its engine.

use std::ffi::c_int;
use std::fmt::Display;
use std::io::Write;

use libfabric_sys::*;

use super::name::{NAME_LEN, Name};
use super::region::MR_MODE;
use super::{INJECT_SIZE, IOV_LIMIT, Token};
use crate::engine::{Engine, Error, Identity, Settings};
use crate::provider::interfaces;
use crate::provider::object::{Errno, Result};
use crate::wire::{Address, RailName};

/// The domain that uses every interface that the settings allow. No interface can have this name.
pub const EVERY_INTERFACE: &str = "seqlane/all";
/// `FI_PROV_SPECIFIC`, and "SQL".
const PROTOCOL: u32 = 1 << 31 | 0x53_51_4c;
/// Only memory limits the queues.
const QUEUE_SIZE: usize = 1 << 16;
/// libfabric's way to say that a tag is 64 bits with no structure.
const ANY_TAG_FORMAT: u64 = 0xaaaa_aaaa_aaaa_aaaa;

/// Fills in the attributes of a reliable endpoint. It gets only the primary capabilities in `asked`,
/// if any, and RMA only if the application accepts our `mr_mode`.
///
/// # Safety
/// The attribute pointers of `info` are valid.
pub unsafe fn describe(info: &mut fi_info, asked: u64, accepted_mr_mode: c_int) {
    let chosen = |among: u64| if asked & among == 0 { among } else { asked & among };
    let rma = if accepted_mr_mode & MR_MODE == MR_MODE { FI_RMA } else { 0 };
    let kinds = chosen(FI_MSG | FI_TAGGED | rma);
    let (directions, directed) =
        (chosen(FI_SEND | FI_RECV), if asked == 0 { FI_DIRECTED_RECV } else { asked & FI_DIRECTED_RECV });
    let accesses =
        if kinds & FI_RMA != 0 { chosen(FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE) } else { 0 };
    // SAFETY: the caller's promise.
    let (ep, tx, rx, domain) =
        unsafe { (&mut *info.ep_attr, &mut *info.tx_attr, &mut *info.rx_attr, &mut *info.domain_attr) };
    (ep.type_, ep.protocol, ep.protocol_version) = (FI_EP_RDM, PROTOCOL, 1);
    (ep.max_msg_size, ep.mem_tag_format) = (isize::MAX as usize, ANY_TAG_FORMAT);
    (ep.tx_ctx_cnt, ep.rx_ctx_cnt) = (1, 1);
    (tx.caps, tx.inject_size) = (kinds | FI_SEND | accesses & (FI_READ | FI_WRITE), INJECT_SIZE);
    rx.caps = kinds | FI_RECV | FI_MULTI_RECV | directed | accesses & (FI_REMOTE_READ | FI_REMOTE_WRITE);
    (tx.msg_order, tx.size, tx.iov_limit) = (FI_ORDER_SAS, QUEUE_SIZE, IOV_LIMIT);
    (rx.msg_order, rx.size, rx.iov_limit) = (FI_ORDER_SAS, QUEUE_SIZE, IOV_LIMIT);
    (domain.cq_data_size, domain.cntr_cnt) = (size_of::<u64>(), domain.cq_cnt);
    if kinds & FI_RMA != 0 {
        (domain.mr_mode, domain.mr_key_size, domain.mr_cnt) = (MR_MODE, size_of::<u64>(), domain.cq_cnt);
        (domain.mr_iov_limit, tx.rma_iov_limit) = (1, IOV_LIMIT);
    }
    info.caps = kinds | accesses | directions | directed | FI_MULTI_RECV | FI_LOCAL_COMM | FI_REMOTE_COMM;
}

/// The source address in an `fi_info`. It can only name the domain: the rest is chosen by `fi_endpoint`.
pub fn source_name(domain: &str) -> Vec<u8> {
    domain.bytes().chain(std::iter::repeat(0)).take(NAME_LEN).collect()
}

/// An error number cannot name the cause, so that is printed.
pub fn open_engine(domain: &str) -> Result<(Engine<Token>, Name, Settings)> {
    open_within_name(domain).map_err(|error| {
        print_line(&error);
        if matches!(error, Error::Setting(_)) { Errno::INVALID } else { Errno(FI_EIO) }
    })
}

fn open_within_name(domain: &str) -> std::result::Result<(Engine<Token>, Name, Settings), Error> {
    let mut only = if domain == EVERY_INTERFACE { inherited_interfaces()? } else { Some(domain.to_owned()) };
    // A name must hold all of an engine's rails. If it cannot, a second engine gets those that fit.
    for _ in 0..2 {
        let confined = only.iter().flat_map(|only| [("if_include", only.as_str()), ("if_exclude", "")]);
        let settings = Settings::gather(confined)?;
        let engine = open_with(settings.clone())?;
        let address = Address::parse(engine.address())?;
        if let Some(name) = Name::of(&address) {
            return Ok((engine, name, settings));
        }
        let (mut fitting, mut words) = (Address { rails: Vec::new(), ..address.clone() }, Vec::new());
        for (rail, report) in address.rails.into_iter().zip(engine.rails()?) {
            let word = match rail.name {
                RailName::Socket(socket) => socket.ip().to_string(),
                RailName::Opaque(_) => report.interface,
            };
            fitting.rails.push(rail);
            if Name::of(&fitting).is_some() {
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
    let has_ip_rails = ["seqlane", "udp"].contains(&settings.provider.as_str());
    let is_open = has_ip_rails && settings.if_include.is_empty() && settings.if_exclude.is_empty();
    let Some(chosen) = std::env::var("FI_TCP_IFACE").ok().filter(|name| is_open && !name.is_empty()) else {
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

/// For what happens before there is an engine, and so a log.
fn print_line(text: impl Display) {
    let _ = std::io::stderr().write_all(format!("seqlane: {text}\n").as_bytes());
}

/// libfabric knows nothing of ranks, but MPI's launchers tell them.
pub fn launched_rank() -> Option<u32> {
    ["PMIX_RANK", "PMI_RANK"].iter().find_map(|name| std::env::var(name).ok()?.parse().ok())
}

fn open_with(settings: Settings) -> std::result::Result<Engine<Token>, Error> {
    let rank = launched_rank();
    let name = rank.map(|rank| format!("rank {rank}"));
    let rank = rank.unwrap_or_else(std::process::id);
    let identity = Identity { name: name.as_deref(), rank, keeps_silent_peers: true };
    Engine::open(identity, settings)
}
