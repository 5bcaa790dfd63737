//! The plug-ins that were installed with this program.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};
use std::{env, fs};

pub fn component() -> Option<PathBuf> {
    find("openmpi/mca_btl_seqlane.so")
}

pub fn provider() -> Option<PathBuf> {
    find("libfabric/libseqlane-fi.so")
}

fn find(file: &str) -> Option<PathBuf> {
    find_under(env::current_exe().ok()?.parent()?.parent()?, file)
}

/// Looks in `lib`, `lib64`, the wheel's `lib/seqlane`, and multiarch folders such as `lib/x86_64-linux-gnu`.
/// `make install` and `pip install --user` share a prefix. The later one wrote this program too.
fn find_under(prefix: &Path, file: &str) -> Option<PathBuf> {
    let nested = fs::read_dir(prefix.join("lib")).into_iter().flatten().flatten().map(|entry| entry.path());
    let folders = [prefix.join("lib"), prefix.join("lib64")].into_iter().chain(nested);
    let paths = folders.map(|folder| folder.join(file));
    let dated = paths.filter_map(|path| Some((path.metadata().ok()?.modified().ok()?, path)));
    dated.min_by_key(|(written, _)| Reverse(*written)).map(|(_, path)| path)
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use super::*;

    #[test]
    fn the_later_of_two_installs_counts() {
        let prefix = tempfile::tempdir().unwrap();
        assert_eq!(find_under(prefix.path(), "plugin"), None);
        for (second, folder) in (1..).zip(["lib/seqlane", "lib", "lib/seqlane"]) {
            let path = prefix.path().join(folder).join("plugin");
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::File::create(&path).unwrap().set_modified(UNIX_EPOCH + Duration::from_secs(second)).unwrap();
            assert_eq!(find_under(prefix.path(), "plugin"), Some(path));
        }
    }
}
