//! Generates the bindings from the installed headers, and compiles their static inline functions.

use std::{env, path::PathBuf};

use bindgen::callbacks::{IntKind, ParseCallbacks};

/// Inline functions that only follow an ops table, and so need no symbol of libfabric.so.
const INLINE_FUNCTIONS: &str = "fi_(close|control|open_ops|domain|endpoint|ep_bind|enable|cancel|[gs]etopt|getname\
    |trywait|av_(open|insert|insertsvc|remove|lookup|straddr)|mr_(reg|desc)|cq_(open|readerr|sread|signal)\
    |eq_(open|read|sread|write)|send|sendv|recv|recvv|t?inject)";

/// Gives each macro the type of the field or result that holds it.
#[derive(Debug)]
struct MacroTypes;

impl ParseCallbacks for MacroTypes {
    fn int_macro(&self, name: &str, value: i64) -> Option<IntKind> {
        Some(match name {
            _ if name == "FI_EVENT" || value > i32::MAX.into() => IntKind::U64,
            _ if name.starts_with("FI_E") || name.starts_with("FI_MR_") => IntKind::Int,
            _ if name.ends_with("_VERSION") => IntKind::U32,
            _ => IntKind::U64,
        })
    }
}

fn main() {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let wrappers = out.join("inline.c");
    println!("cargo::rerun-if-env-changed=CPATH");
    bindgen::builder()
        .header("wrapper.h")
        .allowlist_type("fid?_.*")
        .allowlist_var("FI_.*")
        .allowlist_function(INLINE_FUNCTIONS)
        .blocklist_type("iovec")
        .prepend_enum_name(false)
        .derive_default(true)
        .generate_comments(false)
        .parse_callbacks(Box::new(MacroTypes))
        .parse_callbacks(Box::new(bindgen::CargoCallbacks::new()))
        .wrap_static_fns(true)
        .wrap_static_fns_suffix("_seqlane")
        .wrap_static_fns_path(&wrappers)
        .generate()
        .expect("libfabric's headers and libclang are needed (Debian: libfabric-dev, libclang-dev)")
        .write_to_file(out.join("bindings.rs"))
        .expect("OUT_DIR is writable");
    cc::Build::new().file(wrappers).include(".").flag("-fvisibility=hidden").compile("fabric_inline");
}
