//! The plug-ins that were installed with this program.

use std::path::PathBuf;
use std::{env, fs};

pub fn component() -> Option<PathBuf> {
    find("openmpi/mca_btl_seqlane.so")
}

pub fn provider() -> Option<PathBuf> {
    find("libfabric/libseqlane-fi.so")
}

/// Looks in `lib`, `lib64` and multiarch folders such as `lib/x86_64-linux-gnu`.
fn find(file: &str) -> Option<PathBuf> {
    let prefix = env::current_exe().ok()?.parent()?.parent()?.to_owned();
    let nested = fs::read_dir(prefix.join("lib")).into_iter().flatten().flatten().map(|entry| entry.path());
    let folders = [prefix.join("lib"), prefix.join("lib64")].into_iter().chain(nested);
    folders.map(|folder| folder.join(file)).find(|path| path.exists())
}
