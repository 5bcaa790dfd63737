//! What a launcher of parallel jobs has told this process.

fn number(variables: &[&str]) -> Option<u32> {
    variables.iter().find_map(|name| std::env::var(name).ok()?.parse().ok())
}

pub fn rank() -> Option<u32> {
    number(&["PMIX_RANK", "PMI_RANK"])
}

/// The number of ranks. Slurm's comes last, as it also describes the helpers of an mpirun.
pub fn size() -> Option<u32> {
    number(&["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"])
}
