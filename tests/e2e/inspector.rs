//! Tests that whatever happens to the inspector costs one delivery at most.

use rustix::process::{Signal, kill_process};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::support::{ENDLESS_RULE, Parcel, Site, orders};

#[test]
fn a_crashed_inspector_quarantines_its_delivery_and_the_service_goes_on() {
    let site = Site::new();
    site.publish(&Parcel::new(1, orders(1..=4)));
    let before = (site.refs(), site.data_files());
    site.write("rules/endless.yar", ENDLESS_RULE);
    site.put("inbox", &Parcel::new(2, orders(5..=8)));
    let service = site.start("serve");
    let worker = service.busy_worker();
    let status =
        std::fs::read_to_string(format!("/proc/{}/status", worker.as_raw_nonzero())).unwrap();
    assert!(
        status.contains("Seccomp:\t2") && status.contains("NoNewPrivs:\t1"),
        "{status}"
    );
    assert_eq!(
        std::fs::read_dir(format!("/proc/{}/fd", worker.as_raw_nonzero()))
            .unwrap()
            .filter(|fd| {
                std::fs::read_link(fd.as_ref().unwrap().path())
                    .is_ok_and(|target| target.to_string_lossy().contains(".db"))
            })
            .count(),
        0
    );
    kill_process(worker, Signal::ABORT).unwrap();

    service.wait_for("I-2 (orders, sequence 2) is quarantined");
    site.run("show I-2")
        .exits(0)
        .prints("orders-2.csv  the inspector crashed")
        .prints("nothing counts as checked");
    assert_eq!((site.refs(), site.data_files()), before);
    assert!(site.keeps(orders(5..=8).as_bytes()));

    std::fs::remove_file(site.path("rules/endless.yar")).unwrap();
    service.wait_for("is now in force");
    site.put("inbox", &Parcel::new(2, orders(5..=8)));
    service.wait_for("I-3 (orders, sequence 2) is pending");
}

#[test]
fn a_scan_that_runs_out_of_time_is_no_pass() {
    let site = Site::new();
    site.edit(
        "icelock.toml",
        "[inspection]",
        "[inspection]\ntimeout = \"1s\"",
    );
    site.write("rules/endless.yar", ENDLESS_RULE);
    site.put("inbox", &Parcel::new(1, orders(1..=4)));
    site.must_quarantine("scan", "did not finish");
}

#[test]
fn a_file_that_needs_more_memory_than_allowed_is_refused() {
    let site = Site::new();
    site.edit(
        "icelock.toml",
        "[inspection]",
        "[inspection]\nmemory = \"64MiB\"",
    );
    site.put(
        "inbox",
        &Parcel::new(
            1,
            orders(1..=1).replace("Z,", &format!("Z,{}", "x".repeat(40 << 20))),
        ),
    );
    site.must_quarantine("limit", "memory limit of 64.0 MiB");
    site.stage(&Parcel::new(1, orders(1..=4)));
}

#[test]
fn a_kernel_without_landlock_is_an_error_until_the_risk_is_accepted() {
    let site = Site::new();
    site.put("inbox", &Parcel::new(1, orders(1..=4)));
    // To this thread's children, the kernel looks as if it had no Landlock.
    let missing = SeccompAction::Errno(libc::ENOSYS.cast_unsigned());
    let filter = SeccompFilter::new(
        [(libc::SYS_landlock_create_ruleset, vec![])].into(),
        SeccompAction::Allow,
        missing,
        std::env::consts::ARCH.try_into().unwrap(),
    );
    let without_landlock = || {
        seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
        site.run("ingest")
            .exits(2)
            .says("Landlock is not available")
            .says("allow_unsandboxed = true");
        assert_eq!(site.state("I-1"), "checking");
        site.edit(
            "icelock.toml",
            "[inspection]",
            "[inspection]\nallow_unsandboxed = true",
        );
        assert_eq!(site.json("ingest")[0]["inspection"]["sandboxed"], false);
    };
    std::thread::scope(|scope| scope.spawn(without_landlock).join().unwrap());
    site.run("show I-1").prints("WITHOUT the sandbox");
    let id = site.stage(&Parcel::new(2, orders(5..=8)));
    assert_eq!(
        site.json(&format!("show {id}"))["inspection"]["sandboxed"],
        true
    );
}
