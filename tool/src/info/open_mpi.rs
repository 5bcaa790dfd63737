//! Which Open MPI the installed component fits, and whether the one on PATH finds it.

use std::fmt::{self, Display, Formatter};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use object::{Object, ObjectSection, ObjectSymbol};
use serde::Serialize;

use super::{Problems, quoted};

const COMPONENT: &str = "openmpi/mca_btl_seqlane.so";
/// Every component's struct starts with three ints, a name of 16 bytes, and Open MPI's version.
const VERSION_OFFSET: u64 = 28;

#[derive(Serialize)]
pub struct OpenMpi {
    /// The one installed with this program.
    component: Option<PathBuf>,
    built_for: Option<String>,
    /// The version of the `ompi_info` on PATH.
    on_path: Option<String>,
    finds_component: bool,
}

/// Looks in `lib`, `lib64` and multiarch folders such as `lib/x86_64-linux-gnu`.
fn installed_component() -> Option<PathBuf> {
    let prefix = env::current_exe().ok()?.parent()?.parent()?.to_owned();
    let nested = fs::read_dir(prefix.join("lib")).into_iter().flatten().flatten().map(|entry| entry.path());
    let folders = [prefix.join("lib"), prefix.join("lib64")].into_iter().chain(nested);
    folders.map(|folder| folder.join(COMPONENT)).find(|path| path.exists())
}

/// Read from the file, because only Open MPI can load it.
fn built_for(component: &Path) -> Option<String> {
    let bytes = fs::read(component).ok()?;
    let file = object::File::parse(&*bytes).ok()?;
    let symbol = file.dynamic_symbols().find(|symbol| symbol.name() == Ok("mca_btl_seqlane_component"))?;
    let section = file.section_by_index(symbol.section_index()?).ok()?;
    let (numbers, _) = section.data_range(symbol.address() + VERSION_OFFSET, 12).ok()??.as_chunks();
    Some(numbers.iter().map(|&number| i32::from_ne_bytes(number).to_string()).collect::<Vec<_>>().join("."))
}

fn series(version: &str) -> Vec<&str> {
    version.split('.').take(2).collect()
}

impl OpenMpi {
    pub fn inspect(problems: &mut Problems) -> OpenMpi {
        let listing = Command::new("ompi_info").arg("--parsable").output();
        let listing =
            listing.map_or(String::new(), |output| String::from_utf8_lossy(&output.stdout).into_owned());
        let field = |name| listing.lines().find_map(|line| line.strip_prefix(name));
        let component = installed_component();
        let found = OpenMpi {
            built_for: component.as_deref().and_then(built_for),
            component,
            on_path: field("ompi:version:full:").map(String::from),
            finds_component: field("mca:btl:seqlane:").is_some(),
        };
        found.judge(problems);
        found
    }

    fn judge(&self, problems: &mut Problems) {
        const REBUILD: &str = "make install MPICC=\"$(command -v mpicc)\"  # in seqlane's source";
        let folder = self.component.as_deref().and_then(Path::parent);
        match (folder, &self.built_for, &self.on_path) {
            (Some(_), _, None) => problems.warn("no Open MPI is on PATH", "sudo apt install openmpi-bin"),
            (Some(_), None, _) => problems.warn("the component is damaged", REBUILD),
            (_, Some(built), Some(running)) if series(built) != series(running) => {
                problems
                    .warn(format!("the component was built for Open MPI {built}, not {running}"), REBUILD);
            }
            _ if self.finds_component => {}
            (Some(folder), ..) => {
                let path = quoted(&format!("{}:SYSTEM_DEFAULT", folder.display()));
                let mend = format!("export OMPI_MCA_mca_base_component_path={path}");
                problems.warn("Open MPI does not find the component, and will use TCP", mend);
            }
            (None, _, Some(_)) => problems.warn("the Open MPI component is not installed", REBUILD),
            (None, _, None) => {}
        }
    }
}

impl Display for OpenMpi {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "Open MPI")?;
        match (&self.component, self.built_for.as_deref()) {
            (Some(path), built) => {
                writeln!(f, "  component  {}, built for {}", path.display(), built.unwrap_or("?"))?
            }
            (None, _) => writeln!(f, "  component  none beside this program")?,
        }
        let finds = if self.finds_component { "finds" } else { "does not find" };
        match &self.on_path {
            Some(version) => writeln!(f, "  on PATH    {version}, which {finds} seqlane"),
            None => writeln!(f, "  on PATH    none"),
        }
    }
}
