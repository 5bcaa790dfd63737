//! Which Open MPI the installed component fits, whether the one on PATH finds it, and what serves its windows.

use std::fmt::{self, Display, Formatter};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use object::{Object, ObjectSection, ObjectSymbol};
use serde::Serialize;

use super::{Problems, quoted};
use crate::installed;

/// Every component's struct starts with three ints, a name of 16 bytes, and Open MPI's version.
const VERSION_OFFSET: u64 = 28;
const RDMA_DEFECTS: &str =
    "a strided accumulate is very slow, and an access across two attached regions aborts";

#[derive(Serialize)]
pub struct OpenMpi {
    /// The one installed with this program.
    component: Option<PathBuf>,
    built_for: Option<String>,
    /// The version of the `ompi_info` on PATH.
    on_path: Option<String>,
    finds_component: bool,
    /// Under 4.1, the component that takes a window across hosts, short of `MPI_THREAD_MULTIPLE`.
    windows: Option<&'static str>,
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

/// Whether an MCA selection, such as `a,b` or `^a,b`, lets Open MPI load a component.
fn allows(selection: &str, name: &str) -> bool {
    let is_listed = selection.trim_start_matches('^').split(',').any(|listed| listed == name);
    selection.is_empty() || is_listed != selection.starts_with('^')
}

/// Follows the component's own choice, in `openmpi/windows.c`.
fn windows<'a>(field: impl Fn(&str) -> Option<&'a str>) -> Option<&'static str> {
    let one_sided = field("mca:btl:seqlane:param:btl_seqlane_one_sided:value:")?.trim().to_ascii_lowercase();
    let selection = field("mca:osc:base:param:osc:value:").unwrap_or_default().trim_matches('"');
    let order: &[_] = match one_sided.as_str() {
        "on" | "true" | "yes" | "1" => &["rdma", "ucx", "pt2pt"],
        "off" | "false" | "no" | "0" => &["ucx", "pt2pt"],
        _ => &["ucx", "pt2pt", "rdma"],
    };
    order.iter().copied().find(|name| allows(selection, name) && field(&format!("mca:osc:{name}:")).is_some())
}

impl OpenMpi {
    pub fn inspect(problems: &mut Problems) -> OpenMpi {
        let listing = Command::new("ompi_info").args(["--parsable", "--all"]).output();
        let listing =
            listing.map_or(String::new(), |output| String::from_utf8_lossy(&output.stdout).into_owned());
        let field = |name: &str| listing.lines().find_map(|line| line.strip_prefix(name));
        let component = installed::component();
        let on_path = field("ompi:version:full:");
        let found = OpenMpi {
            built_for: component.as_deref().and_then(built_for),
            component,
            on_path: on_path.map(String::from),
            finds_component: field("mca:btl:seqlane:").is_some(),
            windows: on_path.filter(|version| series(version) == ["4", "1"]).and_then(|_| windows(field)),
        };
        let has_headers = |folder| Path::new(folder).join("openmpi/opal/mca/btl/btl.h").exists();
        let needs_provider = field("mca:btl:ofi:").is_some()
            && on_path.is_some_and(|version| !version.starts_with(['3', '4']))
            && !field("path:incdir:").is_some_and(has_headers);
        found.judge(needs_provider, problems);
        if found.windows == Some("rdma") {
            problems.warn(
                format!("windows across hosts use osc/rdma, in which {RDMA_DEFECTS}"),
                "export OMPI_MCA_osc=^ucx OMPI_MCA_btl_seqlane_one_sided=auto  # for osc/pt2pt",
            );
        }
        found
    }

    /// `needs_provider`: it can use libfabric, and no component can be built for it.
    fn judge(&self, needs_provider: bool, problems: &mut Problems) {
        const REBUILD: &str = "make install MPICC=\"$(command -v mpicc)\"  # in seqlane's source";
        let folder = self.component.as_deref().and_then(Path::parent);
        let fits = |running| self.built_for.as_deref().is_some_and(|built| series(built) == series(running));
        match (folder, &self.built_for, &self.on_path) {
            (.., Some(running)) if needs_provider && !self.finds_component && !fits(running) => problems.warn(
                format!(
                    "Open MPI {running} lacks the internal headers that the component is built with, so a \
                     plain mpirun will use TCP; it can use the libfabric provider"
                ),
                "seqlane run -- mpirun ARGS...",
            ),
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
        }?;
        match self.windows {
            Some("pt2pt") => writeln!(
                f,
                "  windows    osc/pt2pt, but under MPI_THREAD_MULTIPLE osc/rdma, in which {RDMA_DEFECTS}"
            ),
            Some(name) => writeln!(f, "  windows    osc/{name}"),
            None => Ok(()),
        }
    }
}
