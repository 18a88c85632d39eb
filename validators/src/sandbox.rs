//! Confines the worker, so that it may only read the files that it was given, compute, and write to
//! its pipes.

use std::collections::BTreeMap;
use std::path::Path;

use landlock::{
    ABI, Access, AccessFs, PathBeneath, PathFd, Ruleset, RulesetAttr, RulesetCreatedAttr,
    RulesetStatus,
};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

type Failure = Box<dyn std::error::Error>;

/// The system calls that can reach nothing outside the process but descriptors that it already has.
const HARMLESS_CALLS: &[libc::c_long] = &[
    libc::SYS_read,
    libc::SYS_readv,
    libc::SYS_pread64,
    libc::SYS_write,
    libc::SYS_writev,
    libc::SYS_lseek,
    libc::SYS_close,
    libc::SYS_fstat,
    libc::SYS_newfstatat,
    libc::SYS_statx,
    libc::SYS_brk,
    libc::SYS_mmap,
    libc::SYS_mremap,
    libc::SYS_munmap,
    libc::SYS_mprotect,
    libc::SYS_madvise,
    libc::SYS_membarrier,
    libc::SYS_futex,
    libc::SYS_set_robust_list,
    libc::SYS_rseq,
    libc::SYS_sched_yield,
    libc::SYS_sched_getaffinity,
    libc::SYS_rt_sigaction,
    libc::SYS_rt_sigprocmask,
    libc::SYS_rt_sigreturn,
    libc::SYS_sigaltstack,
    libc::SYS_restart_syscall,
    libc::SYS_clock_gettime,
    libc::SYS_clock_nanosleep,
    libc::SYS_nanosleep,
    libc::SYS_getrandom,
    libc::SYS_getpid,
    libc::SYS_gettid,
    libc::SYS_exit,
    libc::SYS_exit_group,
];

/// Confines the calling thread and those that it starts. It applies whatever the kernel offers,
/// and the error says what is missing.
pub fn confine<'a>(readable: impl IntoIterator<Item = &'a Path>) -> Result<(), String> {
    let files =
        restrict_files(readable).map_err(|cause| format!("Landlock is not available ({cause})"));
    let calls = restrict_calls().map_err(|cause| format!("seccomp is not available ({cause})"));
    files.and(calls)
}

/// Uses Landlock to deny all access to files, except for reading these.
fn restrict_files<'a>(readable: impl IntoIterator<Item = &'a Path>) -> Result<(), Failure> {
    // The first ABI suffices: what later ones add (truncation, sockets, signals) the call filter
    // denies.
    let mut ruleset = Ruleset::default()
        .handle_access(AccessFs::from_all(ABI::V1))?
        .create()?;
    // A file that cannot be opened here gets no rule, and is reported when it is read.
    for file in readable
        .into_iter()
        .filter_map(|path| PathFd::new(path).ok())
    {
        ruleset = ruleset.add_rule(PathBeneath::new(file, AccessFs::ReadFile))?;
    }

    match ruleset.restrict_self()?.ruleset {
        RulesetStatus::FullyEnforced => Ok(()),
        _ => Err(
            "it needs Linux 5.13 or later, with landlock among the enabled security modules".into(),
        ),
    }
}

/// Uses seccomp to deny all system calls but the harmless ones, and harmless uses of four others.
fn restrict_calls() -> Result<(), Failure> {
    const ALL_BITS: libc::c_int = -1;
    let for_reading = argument_rule(
        2,
        libc::O_ACCMODE | libc::O_CREAT | libc::O_TRUNC,
        libc::O_RDONLY,
    )?;
    let new_thread = argument_rule(0, libc::CLONE_THREAD, libc::CLONE_THREAD)?;
    let duplicate_descriptor = argument_rule(1, ALL_BITS, libc::F_DUPFD_CLOEXEC)?;
    let get_descriptor_flags = argument_rule(1, ALL_BITS, libc::F_GETFD)?;
    let this_process = argument_rule(0, ALL_BITS, std::process::id().cast_signed())?;

    let mut allowed: BTreeMap<i64, Vec<SeccompRule>> = HARMLESS_CALLS
        .iter()
        .map(|call| (*call, Vec::new()))
        .collect();
    allowed.extend([
        (libc::SYS_openat, vec![for_reading]),
        (libc::SYS_clone, vec![new_thread]),
        (
            libc::SYS_fcntl,
            vec![duplicate_descriptor, get_descriptor_flags],
        ),
        (libc::SYS_tgkill, vec![this_process]),
    ]);

    // "No such call" makes libraries fall back: from clone3, whose flags a filter cannot see, to
    // clone.
    let denied = SeccompAction::Errno(libc::ENOSYS.cast_unsigned());
    let filter = SeccompFilter::new(
        allowed,
        denied,
        SeccompAction::Allow,
        std::env::consts::ARCH.try_into()?,
    )?;
    seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?;
    Ok(())
}

/// Returns a rule that allows a call if its argument at `index`, masked with `mask`, equals
/// `value`.
fn argument_rule(index: u8, mask: libc::c_int, value: libc::c_int) -> Result<SeccompRule, Failure> {
    let mask = u64::from(mask.cast_unsigned());
    let value = u64::from(value.cast_unsigned());
    let condition = SeccompCondition::new(
        index,
        SeccompCmpArgLen::Dword,
        SeccompCmpOp::MaskedEq(mask),
        value,
    )?;
    Ok(SeccompRule::new(vec![condition])?)
}

#[cfg(test)]
mod tests {
    use std::fs;

    #[test]
    fn a_confined_thread_reads_its_files_and_reaches_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let given = folder.path().join("given");
        let secret = folder.path().join("site.key");
        fs::write(&given, "data").unwrap();
        fs::write(&secret, "key").unwrap();
        let in_confinement = || {
            super::confine([given.as_path()]).unwrap();
            assert_eq!(fs::read_to_string(&given).unwrap(), "data");
            assert!(fs::read(&secret).is_err());
            assert!(fs::read_dir(folder.path()).is_err());
            assert!(fs::write(&given, "changed").is_err());
            assert!(fs::write(folder.path().join("new"), "").is_err());
            assert!(fs::remove_file(&given).is_err());
            assert!(std::net::UdpSocket::bind("127.0.0.1:0").is_err());
            assert!(std::os::unix::net::UnixDatagram::unbound().is_err());
            assert!(std::process::Command::new("/bin/true").status().is_err());
            assert_eq!(std::thread::spawn(|| 1).join().unwrap(), 1);
        };
        std::thread::scope(|scope| scope.spawn(in_confinement).join().unwrap());
    }
}
