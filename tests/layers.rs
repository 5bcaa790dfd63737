//! Keeps the imports among the top-level modules of `src/`, and among the files of `openmpi/`, pointing one way.

use std::path::{Path, PathBuf};

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// What each module may import. A row names only rows above it, so there can be no cycle.
const LAYERS: &[(&str, &[&str])] = &[
    ("time", &[]),
    ("sync", &[]),
    ("waiting", &["sync", "time"]),
    ("timer", &["waiting", "time"]),
    ("link", &["time"]),
    ("wire", &["link"]),
    ("seal", &["wire"]),
    ("protocol", &["seal", "wire", "link", "time"]),
    ("engine", &["protocol", "seal", "wire", "link", "waiting", "sync", "time"]),
    ("ofi", &["timer", "waiting", "sync", "time"]),
    ("descriptors", &["link"]),
    ("udp", &["ofi", "descriptors"]),
    ("fabric", &["link", "ofi", "time"]),
    ("tcp", &["link", "descriptors", "time"]),
    (
        "system",
        &["engine", "protocol", "seal", "wire", "link", "fabric", "tcp", "udp", "timer", "waiting", "time"],
    ),
    ("capi", &["system", "engine", "protocol", "wire", "time"]),
    ("rdm", &["ofi", "system", "engine", "protocol", "wire", "waiting", "time"]),
    ("plugin", &["ofi", "udp", "rdm", "system", "engine"]),
];
/// The simulator runs these, so they must not reach the operating system.
const PURE: &[&str] = &["time", "waiting", "wire", "link", "seal", "protocol", "engine"];
/// The ends of the paths that do. A glob would hide them.
const IMPURE: &str = "libc nix rustix io_uring::IoUring socket2 libfabric_sys std::thread std::fs std::time::Instant net::UdpSocket \
                      std::* std::time::* std::net::*";

/// The parts of `openmpi/`. Each is a header, a C file or both, and may use only the parts before it.
const OPEN_MPI: &str = "binding objects pool module convertor neighbours procs jobs failures closure device modex \
                        params inherit osc osc_peers osc_units osc_pt2pt osc_rdma windows \
                        messages rendezvous region_lock one_sided peers component";

/// Calls `visit` with the line of each name, and the path up to it with `self` and `super` resolved.
/// `stem` is the path before the braces of a grouped import.
fn walk(tokens: TokenStream, module: &str, stem: &str, visit: &mut impl FnMut(usize, &str)) {
    let (mut path, mut before) = (String::new(), String::new());
    for token in tokens {
        let (text, continues) = (token.to_string(), before.ends_with(": : "));
        let base = if continues { &path } else { stem };
        match &token {
            TokenTree::Group(group) if group.delimiter() == Delimiter::Brace && continues => {
                walk(group.stream(), module, &path, visit)
            }
            TokenTree::Group(group) => match before.rsplit(' ').nth(2) {
                Some("mod") if before.contains("[cfg (test)]") => {}
                Some("mod") => walk(group.stream(), &format!("{module}::{path}"), "", visit),
                _ => walk(group.stream(), module, "", visit),
            },
            _ if text == "self" => path = if base.is_empty() { module } else { base }.to_owned(),
            _ if text == "super" => {
                let child = if base.is_empty() { module } else { base };
                path = child.rsplit_once("::").map_or("", |(parent, _)| parent).to_owned();
            }
            _ if text == "*" || matches!(token, TokenTree::Ident(_)) => {
                path = if base.is_empty() { text.clone() } else { format!("{base}::{text}") };
                visit(token.span().start().line, &path);
            }
            _ => {}
        }
        // The tokens of this item so far.
        before = if text == ";" || text.starts_with('{') { String::new() } else { before + &text + " " };
    }
}

/// `file` is relative to `src/`.
fn violations(file: &str, source: &str) -> Vec<String> {
    let module = file.trim_end_matches(".rs").trim_end_matches("/mod").replace('/', "::");
    let layer = module.split("::").next().unwrap();
    let Some((_, allowed)) = LAYERS.iter().find(|(name, _)| *name == layer) else {
        return vec![format!("src/{file}:1: {layer} has no row in LAYERS")];
    };
    let mut found = Vec::new();
    walk(source.parse().unwrap(), &format!("crate::{module}"), "", &mut |line, path| {
        let is_impure = |end| path == end || path.ends_with(&format!("::{end}"));
        if let Some(other) = path.strip_prefix("crate::") {
            if !other.contains("::") && other != layer && !allowed.contains(&other) {
                found.push(format!("src/{file}:{line}: {layer} may import {allowed:?}, not {other}"));
            }
        } else if PURE.contains(&layer) && IMPURE.split(' ').any(is_impure) {
            found.push(format!("src/{file}:{line}: {layer} is pure, and may not use {path}"));
        }
    });
    found.dedup();
    found
}

/// `files` are the names and texts of all that `openmpi/` holds.
fn c_violations(files: &[(&str, &str)]) -> Vec<String> {
    let place = |file: &str| OPEN_MPI.split(' ').position(|part| Some(part) == file.split('.').next());
    let words = |text| str::split(text, |c: char| !c.is_alphanumeric() && c != '_');
    // A name belongs to the first header that has it, so a declaration by hand gets round nothing.
    let owner = |name: &str| {
        let headers = files.iter().filter(|(file, _)| file.ends_with(".h"));
        let declaring = headers.filter(|(_, text)| words(text).any(|word| word == name));
        declaring.map(|&(file, _)| file).min_by_key(|file| place(file))
    };
    let mut found = Vec::new();
    for &(file, text) in files {
        let Some(own) = place(file) else {
            found.push(format!("openmpi/{file}:1: it has no place in OPEN_MPI"));
            continue;
        };
        for (number, line) in (1..).zip(text.lines()) {
            let included = line.strip_prefix("#include \"");
            let named = words(line).filter(|word| word.starts_with("btl_seqlane_")).filter_map(owner);
            if let Some(later) = included.into_iter().chain(named).find(|other| place(other) > Some(own)) {
                found.push(format!("openmpi/{file}:{number}: {} comes later", later.trim_end_matches('"')));
            }
        }
    }
    found
}

#[test]
fn the_component_keeps_to_its_order() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("openmpi");
    let paths: Vec<_> = folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    let is_c = |path: &&PathBuf| path.extension().is_some_and(|end| end == "c" || end == "h");
    let texts: Vec<_> =
        paths.iter().filter(is_c).map(|path| (path, std::fs::read_to_string(path).unwrap())).collect();
    let files: Vec<_> =
        texts.iter().map(|(path, text)| (path.file_name().unwrap().to_str().unwrap(), &text[..])).collect();
    assert!(OPEN_MPI.split(' ').all(|part| files.iter().any(|(file, _)| file[..file.len() - 2] == *part)));
    let found = c_violations(&files);
    assert!(found.is_empty(), "\n{}", found.join("\n"));
}

#[test]
fn each_use_of_a_later_part_is_caught() {
    let found = c_violations(&[
        ("peers.h", "#include \"procs.h\"\nint btl_seqlane_add(void);"),
        ("procs.c", "#include \"procs.h\"\n#include \"peers.h\"\nextern int btl_seqlane_add(void);"),
        ("new.c", ""),
    ]);
    let expected = [
        "procs.c:2: peers.h comes later",
        "procs.c:3: peers.h comes later",
        "new.c:1: it has no place in OPEN_MPI",
    ];
    assert_eq!(found, expected.map(|text| format!("openmpi/{text}")));
}

#[test]
fn the_source_keeps_to_the_table() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let (mut pending, mut found) = (vec![root.clone()], Vec::new());
    while let Some(path) = pending.pop() {
        let file = path.strip_prefix(&root).unwrap().to_str().unwrap();
        if file == "lib.rs" || path.file_stem().unwrap() == "tests" {
            continue;
        } else if path.is_dir() {
            pending.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
        } else if file.ends_with(".rs") {
            found.extend(violations(file, &std::fs::read_to_string(&path).unwrap()));
        }
    }
    assert!(found.is_empty(), "\n{}", found.join("\n"));
}

#[test]
fn the_table_has_no_cycle() {
    for (row, (layer, allowed)) in LAYERS.iter().enumerate() {
        let is_above = |other: &&str| LAYERS[..row].iter().any(|(name, _)| name == other);
        assert!(allowed.iter().all(is_above), "{layer} may import only rows above its own");
    }
}

#[test]
fn each_kind_of_violation_is_caught() {
    let imports =
        ["src/protocol/a.rs:2: protocol may import [\"seal\", \"wire\", \"link\", \"time\"], not engine"];
    for source in [
        "use crate::engine::Engine;",
        "use crate::{wire::{self, Address}, engine};",
        "use super::{super::engine, engine};",
        "mod inner { fn f() { log!(super::super::super::engine::clock()) } }",
        "#[cfg(test)] mod tests { use crate::rdm; } use crate::engine;",
    ] {
        assert_eq!(violations("protocol/a.rs", &format!("// crate::udp\n{source}")), imports, "{source}");
    }
    for (source, path) in [
        ("use std::{fmt, time::{Duration, Instant}};", "std::time::Instant"),
        ("use std::net::*;", "std::net::*"),
        ("fn f(x: libc::c_int) {}", "libc"),
    ] {
        let expected = format!("src/engine/mod.rs:1: engine is pure, and may not use {path}");
        assert_eq!(violations("engine/mod.rs", source), [expected]);
    }
    assert_eq!(violations("new.rs", ""), ["src/new.rs:1: new has no row in LAYERS"]);
}
