//! MPICH and Intel MPI, which take the libfabric provider that they are told to.

use anyhow::Result;
use seqlane::engine::Settings;
use seqlane::rdm::ABORT_BY_SIGNAL;

use super::{Baseline, Passed, Recipe, TCP_INTERFACE, Variables};
use crate::job::intel;
use crate::job::mpi::{Family, Mpi};

/// Where its packages keep it, from its `bin`.
const INTEL_TCP_PROVIDERS: [&str; 2] = ["../lib/libtcp-fi.so", "../lib/libfabric/libtcp-fi.so"];

pub struct Mpich<'a> {
    pub recipe: &'a Recipe<'a>,
    pub likeliest: Option<&'a Mpi>,
}

impl Mpich<'_> {
    pub fn use_seqlane(&self, settings: &Passed, variables: &mut Variables) -> Result<()> {
        variables.use_our_provider(self.recipe.line, settings)?;
        self.name_provider("seqlane", variables);
        if self.recipe.is_unguarded() {
            if self.is_on_libfabric() {
                variables.set(ABORT_BY_SIGNAL.0, ABORT_BY_SIGNAL.1);
            }
            if self.may_be(Family::IntelMpi) && self.recipe.line.given(intel::WRAPPER).is_none() {
                variables.for_launcher.extend(intel::wrapper().map(|it| (intel::WRAPPER.into(), it)));
            }
        }
        if self.recipe.is_strict {
            // These libraries of collectives have networks of their own.
            variables.set("MPIR_CVAR_ENABLE_HCOLL", "0");
            if self.may_be(Family::IntelMpi) {
                variables.set("I_MPI_COLL_EXTERNAL", "0");
            }
        }
        Ok(())
    }

    pub fn use_baseline(&self, baseline: Baseline, report_to: &str, variables: &mut Variables) -> Result<()> {
        variables.set(Settings::variable("report_to"), report_to);
        if baseline == Baseline::Default {
            return Ok(());
        }
        self.name_provider("tcp", variables);
        variables.pass_on(TCP_INTERFACE, self.recipe.line);
        // Intel's tcp provider is a plug-in too, which only an activated environment names.
        let intel = self.likeliest.filter(|mpi| mpi.family == Family::IntelMpi);
        let plugin = INTEL_TCP_PROVIDERS.iter().find_map(|place| intel?.tool(place)?.canonicalize().ok());
        plugin.map_or(Ok(()), |plugin| variables.add_provider(&plugin, self.recipe.line))
    }

    fn may_be(&self, family: Family) -> bool {
        self.recipe.target.among(&[family]).is_some()
    }

    /// Whether the job is taken for one of an MPICH that has libfabric.
    fn is_on_libfabric(&self) -> bool {
        let has_libfabric = |mpi: Option<&Mpi>| mpi.is_none_or(|mpi| mpi.way().is_ok());
        self.recipe
            .target
            .among(&[Family::Mpich])
            .is_some_and(|it| self.recipe.is_strict || has_libfabric(it))
    }

    fn name_provider(&self, provider: &str, variables: &mut Variables) {
        variables.set("FI_PROVIDER", provider);
        // An MPICH that has both takes UCX unless it is told this, and one that has only UCX fails if it is.
        if self.is_on_libfabric() {
            variables.set("MPIR_CVAR_CH4_NETMOD", "ofi");
        }
        if self.may_be(Family::IntelMpi) {
            let shuns_memory = self.recipe.line.given("I_MPI_FABRICS").as_deref() == Some("ofi");
            variables.set("I_MPI_FABRICS", if shuns_memory { "ofi" } else { "shm:ofi" });
            variables.set("I_MPI_OFI_PROVIDER", provider);
        }
    }
}
