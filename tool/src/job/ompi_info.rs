//! What an Open MPI says of its build.

use std::path::{Path, PathBuf};
use std::process::Command;

use super::answer_of;
use crate::installed;

/// Open MPI reads this in preference to the name without `opal_`. Unlike that, 5.0's launcher neither applies it to
/// PMIx, which complains, nor overwrites it with PMIx's own, as Debian 13 would have it.
pub const COMPONENT_PATH: &str = "OMPI_MCA_opal_mca_base_component_path";

#[derive(Debug, PartialEq)]
pub struct OmpiInfo {
    program: PathBuf,
    listing: String,
}

impl OmpiInfo {
    /// Asks with our component on its path.
    pub fn ask(program: &Path) -> Option<OmpiInfo> {
        let mut command = Command::new(program);
        command.args(["--parsable", "--path", "all", "--param", "btl", "all"]);
        // With a key the component is listed even where it does not fit, so as to end the job.
        command.env("OMPI_MCA_btl_seqlane_key_file", "none");
        if let Some(folder) = installed::component().as_deref().and_then(Path::parent) {
            command.env(COMPONENT_PATH, format!("{}:SYSTEM_DEFAULT", folder.display()));
        }
        Some(OmpiInfo { program: program.canonicalize().ok()?, listing: answer_of(&mut command)? })
    }

    fn field(&self, name: &str) -> Option<&str> {
        self.listing.lines().find_map(|line| line.strip_prefix(name))
    }

    /// Our component stays off the list under a build that it does not fit.
    pub fn has_btl(&self, name: &str) -> bool {
        self.field(&format!("mca:btl:{name}:")).is_some()
    }

    pub fn components(&self) -> Option<&str> {
        self.field("path:pkglibdir:")
    }

    /// One that has been moved, as PyPI's is, still names the place that it was built for.
    pub fn site_parameters(&self) -> Option<PathBuf> {
        let folders = [self.program.parent()?.with_file_name("etc"), self.field("path:sysconfdir:")?.into()];
        folders.into_iter().map(|folder| folder.join("openmpi-mca-params.conf")).find(|file| file.exists())
    }
}
