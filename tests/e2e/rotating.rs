//! Tests rotating the site's key.

use std::fs;

use rustix::process::Signal;

use crate::support::{Parcel, Ran, Site, orders, tool};

const ROTATE: &str = "rotate-key --reason yearly";

#[test]
fn the_whole_history_verifies_under_a_new_site_key() {
    let site = Site::new();
    site.publish(&Parcel::new(1, orders(1..=4)));
    site.release(site.ask("orders")["id"].as_str().unwrap());
    let spill = site.stage(&Parcel::new(2, orders(5..=8)));
    site.run(&format!("purge {spill} --key auditor --reason spill"))
        .exits(0);
    site.carry_out("C-1");
    site.stage(&Parcel::new(3, orders(9..=12)));
    site.ask("revenue");
    site.run("approve E-2 --key senior --reason fine").exits(0);
    let checkpoint = site.run("audit checkpoint").out;
    site.write("note", &checkpoint);

    let service = site.start("serve");
    service.wait_for("Watching");
    site.put("inbox", &Parcel::new(4, orders(13..=16)));
    service.wait_for("is pending");
    site.run(ROTATE).exits(1).says("stop `serve`");
    service.stop(Signal::TERM).exits(0);
    site.run(ROTATE).exits(0).says("keys/site.1.pub");
    site.run(ROTATE).exits(0).says("keys/site.2.pub");

    site.run("audit verify --checkpoint note").exits(0);
    assert_eq!(
        site.run("audit checkpoint").out.lines().next(),
        checkpoint.lines().next()
    );
    site.run("approve I-3 --key senior --reason fine")
        .exits(0)
        .prints("is published");
    site.run("approve E-2 --key reviewer --reason fine")
        .exits(0)
        .prints("is released");
    for (release, key, status) in [
        (1, "site.1", 0),
        (1, "site", 1),
        (2, "site", 0),
        (2, "site.1", 1),
    ] {
        site.run(&format!(
            "verify outbox/partner/partner-00000{release}.sha256 --signer keys/{key}.pub"
        ))
        .exits(status);
    }
    for id in ["I-1", "E-1", "E-2"] {
        site.run(&format!(
            "audit evidence {id} --out evidence/{id} --key auditor"
        ))
        .exits(0);
        site.run(&format!("verify evidence/{id} --signer keys/site.pub"))
            .exits(0);
    }
    site.run("backup copy").exits(0);
    site.run("restore copy drill --key auditor").exits(0);
    assert_eq!(
        site.read("drill/keys/site.1.pub"),
        site.read("keys/site.1.pub")
    );

    let Some(mut ssh_keygen) = tool("ssh-keygen") else {
        return;
    };
    site.write("allowed", format!("site {}", site.read("keys/site.2.pub")));
    ssh_keygen
        .args("-Y verify -f allowed -I site -n file -s keys/site.pub.sig".split(' '))
        .current_dir(site.root());
    Ran::of(ssh_keygen.stdin(fs::File::open(site.path("keys/site.pub")).unwrap())).exits(0);
}

#[test]
fn an_interrupted_rotation_is_finished_and_the_old_key_vouches_for_nothing_new() {
    let site = Site::new();
    site.stage(&Parcel::new(1, orders(1..=4)));
    let [old_key, old_public, old_ledger] =
        ["state/site.key", "keys/site.pub", "state/ledger.db"].map(|name| site.bytes(name));
    let old_seal = site.sql("ledger", "SELECT seal FROM requests").remove(0);
    let interrupt = || {
        fs::rename(
            site.path("state/site.key"),
            site.path("state/site.key.next"),
        )
        .unwrap();
        site.write("state/site.key", &old_key);
        site.write("keys/site.pub", &old_public);
        site.run("list").exits(2).says("rotate-key");
    };
    site.run(ROTATE).exits(0);
    interrupt();
    site.write("state/ledger.db", old_ledger);
    let rotated = site.json(ROTATE);
    interrupt();
    assert_eq!(site.json(ROTATE), rotated);
    assert_eq!(
        site.json("audit search --event key_rotated")
            .as_array()
            .unwrap()
            .len(),
        1
    );
    site.run("audit verify").exits(0);

    site.sql(
        "ledger",
        &format!("UPDATE requests SET seal = '{old_seal}'"),
    );
    site.run("approve I-1 --key senior --reason fine")
        .exits(1)
        .says("was edited");
}

#[test]
fn releases_from_before_a_rotation_are_reconciled_after_a_restore() {
    let site = Site::new();
    site.publish(&Parcel::new(1, orders(1..=12)));
    site.figures("orders");
    site.release("E-1");
    site.run(ROTATE).exits(0);
    site.run("backup copy").exits(0);
    site.run("restore copy new --key auditor").exits(0);

    let reconciled = site.json("reconcile outbox/partner --site new");

    assert_eq!(
        reconciled,
        serde_json::json!({ "recalled": [], "gaps": [], "exports_go_on": true })
    );
}
