//! Matching an application's hints, which libfabric's core leaves to each provider.

use std::ffi::{CStr, c_char};
use std::fmt::Display;

use libfabric_sys::*;

/// The default flags that any of our endpoints accepts.
pub const SEND_FLAGS: u64 = FI_COMPLETION | FI_INJECT | FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE;
pub const RECEIVE_FLAGS: u64 = FI_COMPLETION | FI_MULTI_RECV;
const SCOPES: u64 = FI_LOCAL_COMM | FI_REMOTE_COMM;

/// The error names the first hint that is not met, for the log.
pub type Verdict = Result<(), String>;

/// Checks that none of these fields of `$asked` exceeds that of `$offer`.
macro_rules! at_most {
    ($attr:literal, $asked:ident, $offer:ident, $($field:ident),+) => {
        $(check($asked.$field <= $offer.$field, || {
            let (field, asked, most) = (stringify!($field), $asked.$field, $offer.$field);
            format!("{}->{field} is {asked}, and the most on offer is {most}", $attr)
        })?;)+
    };
}

/// Checks that `offer` meets `hints`. Where the application may choose, its choice is copied to `offer`.
/// `send_flags` are the default flags that a send may have.
///
/// # Safety
/// The attribute pointers of `hints` are null or valid, and those of `offer` are valid.
pub unsafe fn apply(hints: &fi_info, offer: &mut fi_info, send_flags: u64) -> Verdict {
    within("caps", Flags::Caps, hints.caps, offer.caps)?;
    let is_ip = matches!(offer.addr_format, FI_SOCKADDR_IN | FI_SOCKADDR_IN6);
    if !(hints.addr_format == FI_SOCKADDR && is_ip) {
        same("addr_format", hints.addr_format, FI_FORMAT_UNSPEC, offer.addr_format)?;
    }
    // SAFETY: the caller's promise.
    unsafe {
        hints.ep_attr.as_ref().map_or(Ok(()), |asked| endpoint(asked, &mut *offer.ep_attr))?;
        hints.tx_attr.as_ref().map_or(Ok(()), |asked| transmit(asked, &mut *offer.tx_attr, send_flags))?;
        hints.rx_attr.as_ref().map_or(Ok(()), |asked| receive(asked, &mut *offer.rx_attr))?;
        if let Some(asked) = hints.fabric_attr.as_ref() {
            named("fabric_attr->name", asked.name, (*offer.fabric_attr).name)?;
        }
        if let Some(asked) = hints.domain_attr.as_ref() {
            progress(*data_progress(hints.domain_attr), &mut *data_progress(offer.domain_attr))?;
            domain(asked, &mut *offer.domain_attr)?;
            named("domain_attr->name", asked.name, (*offer.domain_attr).name)?;
        }
    }
    Ok(())
}

pub fn check(is_met: bool, complaint: impl FnOnce() -> String) -> Verdict {
    if is_met { Ok(()) } else { Err(complaint()) }
}

fn unavailable(hint: &str, asked: impl Display) -> String {
    format!("{hint} asks for {asked}, which is not on offer")
}

fn within(hint: &str, kind: Flags, asked: u64, offered: u64) -> Verdict {
    check(asked & !offered == 0, || unavailable(hint, kind.names(asked & !offered)))
}

fn same(hint: &str, asked: u32, unspecified: u32, offered: u32) -> Verdict {
    check(asked == unspecified || asked == offered, || unavailable(hint, format_args!("number {asked}")))
}

/// # Safety
/// `asked` is null or a C string, and `offered` is a C string.
unsafe fn named(hint: &str, asked: *const c_char, offered: *const c_char) -> Verdict {
    // SAFETY: the caller's promise.
    unsafe {
        check(asked.is_null() || CStr::from_ptr(asked) == CStr::from_ptr(offered), || {
            unavailable(hint, format_args!("{:?}", CStr::from_ptr(asked)))
        })
    }
}

fn endpoint(asked: &fi_ep_attr, offer: &mut fi_ep_attr) -> Verdict {
    if asked.mem_tag_format != 0 && offer.mem_tag_format != 0 {
        offer.mem_tag_format = asked.mem_tag_format;
    }
    same("ep_attr->type", asked.type_, FI_EP_UNSPEC, offer.type_)?;
    same("ep_attr->protocol", asked.protocol, FI_PROTO_UNSPEC, offer.protocol)?;
    at_most!("ep_attr", asked, offer, protocol_version, max_msg_size, tx_ctx_cnt, rx_ctx_cnt, auth_key_size);
    Ok(())
}

fn transmit(asked: &fi_tx_attr, offer: &mut fi_tx_attr, send_flags: u64) -> Verdict {
    offer.op_flags = asked.op_flags;
    // Applications often repeat the endpoint's capabilities for each direction.
    let of_receiving = FI_RECV | FI_MULTI_RECV | FI_DIRECTED_RECV | FI_REMOTE_READ | FI_REMOTE_WRITE;
    within("tx_attr->caps", Flags::Caps, asked.caps & !(of_receiving | SCOPES), offer.caps)?;
    within("tx_attr->op_flags", Flags::Operation, asked.op_flags, send_flags)?;
    within("tx_attr->msg_order", Flags::Order, asked.msg_order, offer.msg_order)?;
    within("tx_attr->comp_order", Flags::Unnamed, asked.comp_order, offer.comp_order)?;
    at_most!("tx_attr", asked, offer, inject_size, size, iov_limit, rma_iov_limit);
    Ok(())
}

fn receive(asked: &fi_rx_attr, offer: &mut fi_rx_attr) -> Verdict {
    offer.op_flags = asked.op_flags;
    within("rx_attr->caps", Flags::Caps, asked.caps & !(FI_SEND | FI_READ | FI_WRITE | SCOPES), offer.caps)?;
    within("rx_attr->op_flags", Flags::Operation, asked.op_flags, RECEIVE_FLAGS)?;
    within("rx_attr->msg_order", Flags::Order, asked.msg_order, offer.msg_order)?;
    within("rx_attr->comp_order", Flags::Unnamed, asked.comp_order, offer.comp_order)?;
    at_most!("rx_attr", asked, offer, size, iov_limit);
    Ok(())
}

/// Automatic progress serves those who ask for manual too.
fn progress(asked: fi_progress, offer: &mut fi_progress) -> Verdict {
    if asked == FI_PROGRESS_MANUAL {
        *offer = asked;
    }
    check(asked != FI_PROGRESS_AUTO || *offer == asked, || {
        unavailable("domain_attr->data_progress", "FI_PROGRESS_AUTO")
    })
}

fn domain(asked: &fi_domain_attr, offer: &mut fi_domain_attr) -> Verdict {
    if asked.threading != FI_THREAD_UNSPEC {
        offer.threading = asked.threading;
    }
    if asked.control_progress != FI_PROGRESS_UNSPEC {
        offer.control_progress = asked.control_progress;
    }
    if asked.av_type != FI_AV_UNSPEC {
        offer.av_type = asked.av_type;
    }
    within("domain_attr->caps", Flags::Caps, asked.caps, offer.caps)?;
    at_most!(
        "domain_attr",
        asked,
        offer,
        cq_data_size,
        mr_iov_limit,
        cq_cnt,
        ep_cnt,
        cntr_cnt,
        auth_key_size
    );
    at_most!("domain_attr", asked, offer, max_ep_tx_ctx, max_ep_rx_ctx, max_ep_stx_ctx, max_ep_srx_ctx);
    Ok(())
}
