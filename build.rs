use std::{env, fs, path::PathBuf};

fn main() {
    println!("cargo::rerun-if-changed=include/seqlane.h");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libseqlane.so.0");
    translate_header();
}

/// Writes the header's items in Rust's syntax and names, for `src/capi/header_check.rs`.
fn translate_header() {
    let items = bindgen::builder()
        .header("include/seqlane.h")
        .allowlist_file("include/seqlane.h")
        .allowlist_recursively(false)
        // An opaque type, and an upper bound that nothing in Rust need equal.
        .blocklist_item("seqlane|seqlane_t|SEQLANE_ADDRESS_MAX")
        .generate_comments(false)
        .layout_tests(false)
        .formatter(bindgen::Formatter::None)
        .generate()
        .expect("libclang is needed (Debian: libclang-dev)")
        .to_string()
        .replace("* mut seqlane_t", "Handle")
        .replace("* const seqlane_options", "* const Options")
        .replace("SEQLANE_", "");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    fs::write(out.join("header.rs"), format!("compare! {{\n{}}}", items.replace(';', ";\n")))
        .expect("OUT_DIR is writable");
}
