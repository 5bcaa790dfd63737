//! Matching an application's hints, which libfabric's core leaves to each provider.

use std::ffi::{CStr, c_char};

use libfabric_sys::*;

/// The default flags that any of our endpoints accepts.
pub const SEND_FLAGS: u64 = FI_COMPLETION | FI_INJECT | FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE;
pub const RECEIVE_FLAGS: u64 = FI_COMPLETION | FI_MULTI_RECV;

/// Whether `offer` meets `hints`. Where the application may choose, its choice is copied to `offer`.
/// `send_flags` are the default flags that a send may have.
///
/// # Safety
/// The attribute pointers of `hints` are null or valid, and those of `offer` are valid.
pub unsafe fn apply(hints: &fi_info, offer: &mut fi_info, send_flags: u64) -> bool {
    let format = hints.addr_format;
    // SAFETY: the caller's promise.
    unsafe {
        within(hints.caps, offer.caps)
            && (format == FI_FORMAT_UNSPEC
                || (format == FI_SOCKADDR && matches!(offer.addr_format, FI_SOCKADDR_IN | FI_SOCKADDR_IN6))
                || format == offer.addr_format)
            && hints.ep_attr.as_ref().is_none_or(|asked| endpoint(asked, &mut *offer.ep_attr))
            && hints.tx_attr.as_ref().is_none_or(|asked| transmit(asked, &mut *offer.tx_attr, send_flags))
            && hints.rx_attr.as_ref().is_none_or(|asked| receive(asked, &mut *offer.rx_attr))
            && hints.fabric_attr.as_ref().is_none_or(|asked| named(asked.name, (*offer.fabric_attr).name))
            && hints.domain_attr.as_ref().is_none_or(|asked| {
                progress(*data_progress(hints.domain_attr), &mut *data_progress(offer.domain_attr))
                    && named(asked.name, (*offer.domain_attr).name)
                    && domain(asked, &mut *offer.domain_attr)
            })
    }
}

fn within(asked: u64, offered: u64) -> bool {
    asked & !offered == 0
}

/// # Safety
/// `asked` is null or a C string, and `offered` is a C string.
unsafe fn named(asked: *const c_char, offered: *const c_char) -> bool {
    // SAFETY: the caller's promise.
    asked.is_null() || unsafe { CStr::from_ptr(asked) == CStr::from_ptr(offered) }
}

fn endpoint(asked: &fi_ep_attr, offer: &mut fi_ep_attr) -> bool {
    if asked.mem_tag_format != 0 && offer.mem_tag_format != 0 {
        offer.mem_tag_format = asked.mem_tag_format;
    }
    (asked.type_ == FI_EP_UNSPEC || asked.type_ == offer.type_)
        && (asked.protocol == FI_PROTO_UNSPEC || asked.protocol == offer.protocol)
        && asked.protocol_version <= offer.protocol_version
        && asked.max_msg_size <= offer.max_msg_size
        && asked.tx_ctx_cnt <= offer.tx_ctx_cnt
        && asked.rx_ctx_cnt <= offer.rx_ctx_cnt
        && asked.auth_key_size == 0
}

fn transmit(asked: &fi_tx_attr, offer: &mut fi_tx_attr, send_flags: u64) -> bool {
    offer.op_flags = asked.op_flags;
    // Applications often repeat the endpoint's capabilities for each direction.
    within(
        asked.caps
            & !(FI_RECV
                | FI_MULTI_RECV
                | FI_DIRECTED_RECV
                | FI_REMOTE_READ
                | FI_REMOTE_WRITE
                | FI_LOCAL_COMM
                | FI_REMOTE_COMM),
        offer.caps,
    ) && within(asked.op_flags, send_flags)
        && within(asked.msg_order, offer.msg_order)
        && within(asked.comp_order, offer.comp_order)
        && asked.inject_size <= offer.inject_size
        && asked.size <= offer.size
        && asked.iov_limit <= offer.iov_limit
        && asked.rma_iov_limit <= offer.rma_iov_limit
}

fn receive(asked: &fi_rx_attr, offer: &mut fi_rx_attr) -> bool {
    offer.op_flags = asked.op_flags;
    within(asked.caps & !(FI_SEND | FI_READ | FI_WRITE | FI_LOCAL_COMM | FI_REMOTE_COMM), offer.caps)
        && within(asked.op_flags, RECEIVE_FLAGS)
        && within(asked.msg_order, offer.msg_order)
        && within(asked.comp_order, offer.comp_order)
        && asked.size <= offer.size
        && asked.iov_limit <= offer.iov_limit
}

/// Automatic progress serves those who ask for manual too.
fn progress(asked: fi_progress, offer: &mut fi_progress) -> bool {
    if asked == FI_PROGRESS_MANUAL {
        *offer = asked;
    }
    asked != FI_PROGRESS_AUTO || *offer == asked
}

fn domain(asked: &fi_domain_attr, offer: &mut fi_domain_attr) -> bool {
    if asked.threading != FI_THREAD_UNSPEC {
        offer.threading = asked.threading;
    }
    if asked.control_progress != FI_PROGRESS_UNSPEC {
        offer.control_progress = asked.control_progress;
    }
    if asked.av_type != FI_AV_UNSPEC {
        offer.av_type = asked.av_type;
    }
    within(asked.caps, offer.caps)
        && asked.cq_data_size <= offer.cq_data_size
        && asked.mr_iov_limit <= offer.mr_iov_limit
        && asked.cq_cnt <= offer.cq_cnt
        && asked.ep_cnt <= offer.ep_cnt
        && asked.cntr_cnt <= offer.cntr_cnt
        && asked.max_ep_tx_ctx <= offer.max_ep_tx_ctx
        && asked.max_ep_rx_ctx <= offer.max_ep_rx_ctx
        && asked.max_ep_stx_ctx <= offer.max_ep_stx_ctx
        && asked.max_ep_srx_ctx <= offer.max_ep_srx_ctx
        && asked.auth_key_size == 0
}
