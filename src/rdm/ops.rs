//! The tagged endpoint's C tables. The data calls are in `calls` and `atomic_calls`.

use std::ffi::c_void;

use libfabric_sys::*;

use super::{RdmEndpoint, atomic_calls, calls};
use crate::ofi::endpoint::{cm_ops, ep_ops};
use crate::ofi::object::{Object, UNSUPPORTED, table};

static FID_OPS: fi_ops = <RdmEndpoint>::FID_OPS;
static EP_OPS: fi_ops_ep = ep_ops::<RdmEndpoint>();
static CM_OPS: fi_ops_cm = cm_ops::<RdmEndpoint>();

pub fn header(context: *mut c_void) -> fid_ep {
    fid_ep {
        fid: Object::<RdmEndpoint>::fid(&FID_OPS, context),
        ops: table(&EP_OPS),
        cm: table(&CM_OPS),
        msg: table(&calls::MSG_OPS),
        rma: table(&calls::RMA_OPS),
        tagged: table(&calls::TAGGED_OPS),
        atomic: table(&atomic_calls::ATOMIC_OPS),
        collective: table(&UNSUPPORTED).cast(),
    }
}

pub fn is_reliable_endpoint(object: &fid) -> bool {
    std::ptr::eq(object.ops, &FID_OPS)
}
