//! Tests people who have several keys, the validity of keys, and ssh-agent.

use std::process::Command;

use crate::support::{Parcel, Ran, Running, Site, icelock, orders, tool, wait_until};

/// Gives `person` these keys. `stranger` is a key pair that no one holds at first.
fn hold(site: &Site, person: &str, keys: &str) {
    let settings = site.read("icelock.toml");
    let line = settings
        .lines()
        .find(|line| line.starts_with(&format!("{person} =")))
        .unwrap();
    let rest = &line[line.find("roles").unwrap()..];
    site.edit(
        "icelock.toml",
        line,
        &format!("{person} = {{ keys = [{keys}], {rest}"),
    );
}

#[test]
fn a_key_signs_only_while_it_is_valid() {
    let site = Site::new();
    site.disable_quiet_time();
    for (terms, message) in [
        ("until = 2020-01-31", "expired at 2020-02-01 00:00:00Z"),
        (
            "from = '2999-01-01T12:00:00Z'",
            "is not valid before 2999-01-01 12:00:00Z",
        ),
        ("revoked = true", "was revoked"),
    ] {
        hold(
            &site,
            "operator",
            &format!("{{ file = 'keys/operator.pub', {terms} }}, {{ file = 'keys/stranger.pub' }}"),
        );
        site.put("inbox", &Parcel::new(1, orders(1..=4)));
        site.must_quarantine("signature", message);
    }
    let id = site.stage(&Parcel::new(1, orders(1..=4)).signed_by("stranger"));
    assert_eq!(site.json(&format!("show {id}"))["by"], "operator");
    hold(
        &site,
        "senior",
        "{ file = 'keys/senior.pub', until = 2020-01-01 }",
    );
    site.run(&format!("approve {id} --key senior --reason x"))
        .exits(1)
        .says("this key of senior expired");

    hold(
        &site,
        "operator",
        "{ file = 'keys/stranger.pub', revoked = true }",
    );
    site.run(&format!("approve {id} --key reviewer --reason x"))
        .exits(1)
        .says("was revoked, so it cannot be approved");
    site.run(&format!("reject {id} --key reviewer --reason x"))
        .exits(0);
}

#[test]
fn a_person_with_two_keys_counts_once_and_the_audit_outlives_both() {
    let site = Site::new();
    site.edit("icelock.toml", "approvals = 1", "approvals = 2");
    let keys = |terms: &str| {
        format!("{{ file = 'keys/senior.pub', {terms} }}, {{ file = 'keys/stranger.pub' }}")
    };
    hold(&site, "senior", &keys("from = 2020-01-01"));
    let id = site.stage(&Parcel::new(1, orders(1..=4)));
    let approve = |key: &str| site.run(&format!("approve {id} --key {key} --reason fine"));
    approve("senior").exits(0);
    approve("stranger").exits(1).says("one person counts once");

    // What a revoked key approved, and was not carried out yet, no longer counts.
    hold(&site, "senior", &keys("revoked = true"));
    approve("reviewer").exits(0).prints("is pending");
    approve("stranger").exits(0).prints("is published");
    hold(
        &site,
        "senior",
        "{ file = 'keys/stranger.pub', revoked = true }",
    );
    site.run("audit verify")
        .exits(0)
        .prints("3 signed decisions");
}

#[test]
fn a_key_in_ssh_agent_signs_and_its_public_half_alone_does_not() {
    let Some(mut agent) = tool("ssh-agent") else {
        return;
    };
    let site = Site::new();
    let socket = site.path("agent.sock");
    let _agent = Running::start(agent.arg("-D").arg("-a").arg(&socket));
    wait_until("the agent's socket", || socket.exists());
    let with_agent = |command: &mut Command| {
        Ran::of(
            command
                .env("SSH_AUTH_SOCK", &socket)
                .current_dir(site.root()),
        )
    };
    let run = |line: &str| with_agent(&mut icelock(site.root(), line));
    run("list --key keys/senior.pub")
        .exits(2)
        .says("does not sign with the key")
        .says("ssh-add");
    Ran::of(icelock(site.root(), "list --key keys/senior.pub").env_remove("SSH_AUTH_SOCK"))
        .exits(2)
        .says("no ssh-agent");

    with_agent(Command::new("ssh-add").args(["operator", "senior"])).exits(0);
    with_agent(Command::new("ssh-keygen").args(["-p", "-N", "a passphrase", "-f", "senior"]))
        .exits(0);
    site.write("rows.csv", orders(1..=4));
    run(
        "pack --feed orders --sequence next --label INTERNAL --key keys/operator.pub --out \
         inbox rows.csv",
    )
    .exits(0);
    site.run("ingest").exits(0);
    run("approve I-1 --key senior --reason fine")
        .exits(0)
        .prints("is published");
    site.run("audit verify").exits(0);
}
