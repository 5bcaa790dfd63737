//! The Open MPI on PATH under a plain `mpirun`: whether it finds the component, and what serves its windows.

use std::fmt::{self, Display, Formatter};
use std::path::{Path, PathBuf};
use std::process::Command;

use serde::Serialize;

use super::{Mpis, Problems, quoted};
use crate::installed;
use crate::job::Way;

const RDMA_DEFECTS: &str =
    "a strided accumulate is very slow, and an access across two attached regions aborts";

#[derive(Serialize)]
pub struct OpenMpi {
    /// The one installed with this program.
    component: Option<PathBuf>,
    /// The version of the `ompi_info` on PATH.
    on_path: Option<String>,
    finds_component: bool,
    /// Under 4.1, the component that takes a window across hosts, short of `MPI_THREAD_MULTIPLE`.
    windows: Option<&'static str>,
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
    pub fn inspect(mpis: &Mpis, problems: &mut Problems) -> OpenMpi {
        let listing = Command::new("ompi_info").args(["--parsable", "--all"]).output();
        let listing =
            listing.map_or(String::new(), |output| String::from_utf8_lossy(&output.stdout).into_owned());
        let field = |name: &str| listing.lines().find_map(|line| line.strip_prefix(name));
        let on_path = field("ompi:version:full:");
        let found = OpenMpi {
            component: installed::component(),
            on_path: on_path.map(String::from),
            finds_component: field("mca:btl:seqlane:").is_some(),
            windows: on_path.filter(|version| series(version) == ["4", "1"]).and_then(|_| windows(field)),
        };
        found.judge(mpis, problems);
        if found.windows == Some("rdma") {
            problems.warn(
                format!("windows across hosts use osc/rdma, in which {RDMA_DEFECTS}"),
                "export OMPI_MCA_osc=^ucx OMPI_MCA_btl_seqlane_one_sided=auto  # for osc/pt2pt",
            );
        }
        found
    }

    fn judge(&self, mpis: &Mpis, problems: &mut Problems) {
        let Some(version) = self.on_path.as_ref().filter(|_| !self.finds_component) else { return };
        match (mpis.way_into_open_mpi(version), self.component.as_deref().and_then(Path::parent)) {
            (Some(Way::Component), Some(folder)) => {
                let path = quoted(&format!("SYSTEM_DEFAULT:{}", folder.display()));
                let mend = format!("export OMPI_MCA_mca_base_component_path={path}  # or use `seqlane run`");
                problems.warn("a plain mpirun does not find the Open MPI component, and will use TCP", mend);
            }
            (Some(_), _) => problems.warn(
                format!("Open MPI {version} does not load the component, so a plain mpirun will use TCP"),
                "seqlane run -- mpirun ARGS...",
            ),
            // The list of MPIs has said why.
            (None, _) => {}
        }
    }
}

impl Display for OpenMpi {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Some(version) = &self.on_path else { return Ok(()) };
        writeln!(f, "Open MPI {version}, under a plain mpirun")?;
        let component = self.component.as_ref().map_or("none".into(), |path| path.display().to_string());
        writeln!(
            f,
            "  component  {}",
            if self.finds_component { "found".into() } else { format!("not found; ours is {component}") }
        )?;
        match self.windows {
            Some("pt2pt") => writeln!(
                f,
                "  windows    osc/pt2pt, but under MPI_THREAD_MULTIPLE osc/rdma, in which {RDMA_DEFECTS}"
            ),
            Some(name) => writeln!(f, "  windows    osc/{name}"),
            None => Ok(()),
        }?;
        writeln!(f)
    }
}
