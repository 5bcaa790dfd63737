//! Holds `include/seqlane.h` to the Rust definitions. `build.rs` translates the header with bindgen, and this
//! module fails to compile if one of its functions, fields or constants is missing here, or differs.
//! `mpi-harness/tests/test_install.py` checks that the library exports no function beyond the header's.
#![allow(non_camel_case_types)]

use std::mem::offset_of;

use libc::iovec;

use super::handles::Handle;
use super::{context::*, describe::*, messages::*, one_sided::*, status::*, waiting::*};

const ALLOW_GET: u32 = crate::protocol::Access::GET.0;
const ALLOW_PUT: u32 = crate::protocol::Access::PUT.0;
const ALLOW_ATOMIC: u32 = crate::protocol::Access::ATOMIC.0;

/// Turns each item of the translated header into a check. An item of another kind is an error.
macro_rules! compare {
    () => {};
    (unsafe extern "C" { pub fn $name:ident $parameters:tt $(-> $result:ty)?; } $($rest:tt)*) => {
        const _: unsafe extern "C" fn $parameters $(-> $result)? = $name;
        compare!($($rest)*);
    };
    (pub const $name:ident: $type:ty = $value:literal; $($rest:tt)*) => {
        const _: () = assert!($name as i64 == $value, concat!("SEQLANE_", stringify!($name), " differs"));
        compare!($($rest)*);
    };
    ($(#[$attribute:meta])* pub struct seqlane_options { $(pub $field:ident: $type:ty,)* } $($rest:tt)*) => {
        $(#[$attribute])*
        struct Declared { $($field: $type,)* }
        // Names every field, so that one which only Rust has is an error too.
        const _: fn(Declared) -> Options = |declared| Options { $($field: declared.$field,)* };
        $(const _: fn(&mut Options) -> &mut $type = |options| &mut options.$field;)*
        $(const _: () = assert!(
            offset_of!(Options, $field) == offset_of!(Declared, $field),
            concat!("the option `", stringify!($field), "` is at another offset")
        );)*
        const _: () = assert!(size_of::<Options>() == size_of::<Declared>());
        compare!($($rest)*);
    };
    // The callbacks' types are checked where functions and fields use them.
    (pub type $name:ident = $type:ty; $($rest:tt)*) => {
        #[allow(dead_code)]
        type $name = $type;
        compare!($($rest)*);
    };
}

include!(concat!(env!("OUT_DIR"), "/header.rs"));

const _: () = assert!(size_of::<Handle>() == size_of::<*mut ()>());

#[test]
fn the_header_has_every_status_code() {
    let header = include_str!(concat!(env!("OUT_DIR"), "/header.rs"));
    for (name, ..) in CODES {
        assert!(header.contains(&format!("const {name} :")), "SEQLANE_{name} is missing");
    }
}
