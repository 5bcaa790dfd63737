//! This program, and the plug-ins that were installed with it, by paths that other hosts know too.

use std::cmp::Reverse;
use std::path::{self, Path, PathBuf};
use std::{env, fs, io};

/// By the prefix that the user has named. A link on the way there may lead elsewhere on each host, as /home does on the
/// host that serves it.
pub fn program() -> io::Result<PathBuf> {
    let real = env::current_exe()?;
    let named = env::args_os().next().and_then(|name| path::absolute(which::which(name).ok()?).ok());
    let is_same_install = |named: &PathBuf| {
        let prefix = prefix_of(named).and_then(|it| it.canonicalize().ok());
        prefix.as_deref() == prefix_of(&real) && named.canonicalize().is_ok_and(|it| it == real)
    };
    // A folder that `..` leaves again need not be on every host.
    let is_direct = |named: &PathBuf| named.components().all(|it| it != path::Component::ParentDir);
    Ok(named.filter(is_direct).filter(is_same_install).unwrap_or(real))
}

fn prefix_of(program: &Path) -> Option<&Path> {
    program.parent()?.parent()
}

pub fn component() -> Option<PathBuf> {
    find("openmpi/mca_btl_seqlane.so")
}

pub fn provider() -> Option<PathBuf> {
    find("libfabric/libseqlane-fi.so")
}

fn find(file: &str) -> Option<PathBuf> {
    find_under(prefix_of(&program().ok()?)?, file)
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
