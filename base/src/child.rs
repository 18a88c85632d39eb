//! What a child process that reads delivered data does to itself first.

use rustix::process::{self, Resource, Rlimit};

/// Limits the whole process's memory. It also leaves no core dump, which would hold delivered data,
/// and does not outlive its parent.
pub fn limit_resources(memory: u64) -> std::io::Result<()> {
    let at_most = |resource, wanted: u64| {
        let limit = Some(
            process::getrlimit(resource)
                .maximum
                .map_or(wanted, |hard| hard.min(wanted)),
        );
        process::setrlimit(
            resource,
            Rlimit {
                current: limit,
                maximum: limit,
            },
        )
    };

    process::set_parent_process_death_signal(Some(process::Signal::KILL))?;
    at_most(Resource::Core, 0)?;
    // Unlike the address-space limit, this leaves out mapped files and the scanner's unused
    // reservations.
    at_most(Resource::Data, memory)?;
    Ok(())
}
