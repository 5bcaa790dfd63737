//! What `fi_getinfo` says of the tagged endpoint.

use std::ffi::{c_int, c_void};
use std::iter;
use std::net::{IpAddr, SocketAddr};

use libfabric_sys::*;

use super::name::RdmName;
use super::region::{LEAST_MR_MODE, choose_mr_mode};
use super::setup::EVERY_INTERFACE;
use super::{INJECT_SIZE, IOV_LIMIT, SEND_FLAGS, atomic, mpi};
use crate::ofi::domain::NAME_LEN;
use crate::ofi::info::Query;
use crate::ofi::object::array;

/// `FI_PROV_SPECIFIC`, and "SQL".
const PROTOCOL: u32 = 1 << 31 | 0x53_51_4c;
/// Only memory limits the queues.
const QUEUE_SIZE: usize = 1 << 16;
/// libfabric's way to say that a tag is 64 bits with no structure.
const ANY_TAG_FORMAT: u64 = 0xaaaa_aaaa_aaaa_aaaa;
const ONE_SIDED: u64 = FI_RMA | FI_ATOMIC;

/// One entry: for the interface that the source or the hints name, or else for all. A reliable
/// endpoint's name holds a random key, so it can be neither chosen nor made of a host and a port.
/// The port of a source is ignored, as no peer could find the endpoint by it.
///
/// # Safety
/// The pointers of `query` are null or valid.
pub unsafe fn list(query: &Query<'_>, list: &mut InfoList) {
    // SAFETY: the hints are valid, and `offer` passes a whole entry.
    unsafe {
        let hints = query.hints.copied().unwrap_or_default();
        let given = |name: *mut c_void, len| (!name.is_null()).then(|| array(name.cast::<u8>(), len));
        let (source, destination) =
            (given(hints.src_addr, hints.src_addrlen), given(hints.dest_addr, hints.dest_addrlen));
        let named = query.named();
        if destination.is_some_and(|name| RdmName::parse(name).is_none()) {
            return query.refuse("dest_addr is not a name from fi_getname".to_owned());
        }
        if named.is_some() && query.flags & FI_SOURCE == 0 {
            return query.refuse(
                "a node or a service cannot name a peer, only with FI_SOURCE an interface".to_owned(),
            );
        }
        if hints.tx_attr.as_ref().is_some_and(|send| mpi::would_deadlock_on_atomics(query.api, &hints, send))
        {
            return query
                .refuse("FI_ATOMIC with FI_DELIVERY_COMPLETE needs an API version above 1.5".to_owned());
        }
        let accepted = hints.domain_attr.as_ref().map_or(!0, |attr| attr.mr_mode);
        let mr_mode = choose_mr_mode(accepted);
        if hints.caps & ONE_SIDED != 0 && mr_mode.is_none() {
            let lacking = Flags::MrMode.names((LEAST_MR_MODE & !accepted) as u64);
            return query
                .refuse(format!("domain_attr->mr_mode lacks {lacking}, which FI_RMA and FI_ATOMIC need"));
        }
        let is_source = |ip: Option<IpAddr>| {
            let names = |asked: &SocketAddr| asked.ip().is_unspecified() || Some(asked.ip()) == ip;
            named.as_ref().is_none_or(|named| named.iter().any(names))
        };
        let single = query.interfaces.iter().map(|interface| (interface.name.as_str(), Some(interface.ip)));
        for (domain, _) in iter::once((EVERY_INTERFACE, None)).chain(single).filter(|(_, ip)| is_source(*ip))
        {
            let own = source_name(domain);
            if source.is_some_and(|source| source != own) {
                continue;
            }
            let fill = |info: &mut fi_info| {
                (info.src_addr, info.src_addrlen) = (malloc_copy(&own), own.len());
                describe(info, hints.caps, mr_mode);
                if mpi::are_mpichs(&hints) {
                    info.mode = mpi::MPICH_MARK;
                    let asked = hints.tx_attr.as_ref().map_or(0, |attr| attr.inject_size);
                    (*info.tx_attr).inject_size = asked.clamp(mpi::MPICH_INJECT_SIZE, INJECT_SIZE);
                }
                if let Some(name) = destination {
                    (info.dest_addr, info.dest_addrlen) = (malloc_copy(name), name.len());
                }
            };
            if query.offer(list, domain, SEND_FLAGS, fill) {
                break;
            }
        }
    }
}

/// Fills in the attributes of a tagged endpoint. It gets only the primary capabilities in `asked`,
/// if any, and RMA only with an `mr_mode`.
///
/// # Safety
/// The attribute pointers of `info` are valid.
unsafe fn describe(info: &mut fi_info, asked: u64, mr_mode: Option<c_int>) {
    let chosen = |among: u64| if asked & among == 0 { among } else { asked & among };
    // Atomics must be asked for. MPICH takes all that is listed, and would then update one word now with our
    // atomics and now with its own arithmetic, which are not atomic to each other.
    let one_sided = if mr_mode.is_some() { FI_RMA | asked & FI_ATOMIC } else { 0 };
    let kinds = chosen(FI_MSG | FI_TAGGED | one_sided);
    let (directions, directed) =
        (chosen(FI_SEND | FI_RECV), if asked == 0 { FI_DIRECTED_RECV } else { asked & FI_DIRECTED_RECV });
    let accesses = if kinds & ONE_SIDED != 0 {
        chosen(FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE)
    } else {
        0
    };
    // SAFETY: the caller's promise.
    unsafe { data_progress(info.domain_attr).write(FI_PROGRESS_AUTO) };
    // SAFETY: as above.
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
    if kinds & FI_ATOMIC != 0 {
        (tx.msg_order, rx.msg_order) = (tx.msg_order | atomic::ORDER, rx.msg_order | atomic::ORDER);
        [ep.max_order_raw_size, ep.max_order_war_size, ep.max_order_waw_size] = [atomic::LONGEST; 3];
    }
    if let Some(mr_mode) = mr_mode.filter(|_| kinds & ONE_SIDED != 0) {
        (domain.mr_mode, domain.mr_key_size, domain.mr_cnt) = (mr_mode, size_of::<u64>(), domain.cq_cnt);
        (domain.mr_iov_limit, tx.rma_iov_limit) = (1, IOV_LIMIT);
    }
    info.caps = kinds | accesses | directions | directed | FI_MULTI_RECV | FI_LOCAL_COMM | FI_REMOTE_COMM;
}

/// The source address in an `fi_info`. It can only name the domain: the rest is chosen by `fi_endpoint`.
fn source_name(domain: &str) -> Vec<u8> {
    domain.bytes().chain(iter::repeat(0)).take(NAME_LEN).collect()
}
