//! Tests deliveries that were signed with third-party tools.

use std::fs;
use std::process::Command;

use serde_json::json;

use crate::support::{Parcel, Ran, Site, orders, tool};

/// Asserts that deliveries signed with `program` are accepted. The `keygen` commands must leave the
/// public key in `new.pub`, and each of `signings` signs the file `m.sha256`.
fn accepts(program: &str, keygen: &[&str], signings: &[&str]) {
    if tool(program).is_none() {
        return;
    }
    let site = Site::new();
    let run = |arguments: &str| {
        Ran::of(
            Command::new(program)
                .args(arguments.split(' '))
                .current_dir(site.root()),
        )
        .exits(0);
    };
    for arguments in keygen {
        run(arguments);
    }
    site.disable_quiet_time();
    for (signing, sequence) in signings.iter().zip(1..) {
        let parcel = Parcel::new(sequence, orders(sequence..=sequence));
        site.write("m.sha256", parcel.manifest());
        run(signing);
        let name = site
            .files("")
            .into_iter()
            .find(|name| name.starts_with("m.sha256."))
            .unwrap();
        let signature = fs::read(site.path(&name)).unwrap();
        fs::remove_file(site.path(&name)).unwrap();
        let send = |manifest: String, signature: &[u8]| {
            site.write("inbox/m.sha256", manifest);
            site.write(&format!("inbox/{name}"), signature);
            site.write(&format!("inbox/{}", parcel.files[0].0), &parcel.files[0].1);
        };
        if sequence == 1 {
            send(parcel.manifest(), &signature);
            site.must_quarantine("signature", "matches no known key");
            site.write("keys/operator.pub", site.read("new.pub"));
        }
        send(parcel.manifest().replace("INTERNAL", "PUBLIC"), &signature);
        site.must_quarantine("signature", "matches no known key");
        if let Some(text) = str::from_utf8(&signature)
            .ok()
            .filter(|text| text.contains("timestamp"))
        {
            send(
                parcel.manifest(),
                text.replace("timestamp", "Timestamp").as_bytes(),
            );
            site.must_quarantine("signature", "matches no known key");
        }
        send(parcel.manifest(), &signature);
        site.run("verify inbox --signer new.pub").exits(0);
        let judged = site.json("ingest");
        assert_eq!(
            json!([judged[0]["state"], judged[0]["by"], site.files("inbox")]),
            json!(["pending", "operator", []])
        );
    }
}

#[test]
fn minisign_in_both_its_kinds() {
    accepts(
        "minisign",
        &["-G -W -p new.pub -s new.key"],
        &["-S -s new.key -m m.sha256", "-S -l -s new.key -m m.sha256"],
    );
}

#[test]
fn signify() {
    accepts(
        "signify-openbsd",
        &["-G -n -p new.pub -s new.sec"],
        &["-S -s new.sec -m m.sha256"],
    );
}

#[test]
fn openssl() {
    let keygen = [
        "genpkey -algorithm ed25519 -out new.key",
        "pkey -in new.key -pubout -out new.pub",
    ];
    accepts(
        "openssl",
        &keygen,
        &["pkeyutl -sign -rawin -inkey new.key -in m.sha256 -out m.sha256.sig"],
    );
}

#[test]
fn a_bare_sha256sums_needs_a_signer_of_one_feed_and_a_default_label() {
    let site = Site::new();
    let send = |ids| {
        let parcel = Parcel {
            headers: String::new(),
            ..Parcel::new(1, orders(ids))
        };
        site.write("inbox/orders-1.csv", &parcel.files[0].1);
        site.write("inbox/SHA256SUMS", parcel.manifest());
        site.write(
            "inbox/SHA256SUMS.sig",
            site.sign("operator", &parcel.manifest()),
        );
    };
    send(1..=4);
    site.must_quarantine("label", "no line `# Label: LEVEL`");
    site.edit(
        "icelock.toml",
        "approvals = 1",
        "default_label = \"internal\"",
    );
    for (ids, state) in [(1..=4, "pending"), (5..=8, "pending"), (1..=4, "duplicate")] {
        send(ids);
        let judged = &site.json("ingest")[0];
        assert_eq!(
            json!([
                judged["state"],
                judged["feed"],
                judged["sequence"],
                judged["label"]
            ]),
            json!([state, "orders", null, "INTERNAL"])
        );
    }
    site.edit("icelock.toml", "[\"outsider\"]", "[\"operator\"]");
    send(9..=9);
    site.must_quarantine("checksum", "no line `# Feed: NAME`");
}

#[test]
fn a_manifest_of_weak_digests_is_refused_by_name() {
    let site = Site::new();
    for (digits, name) in [(32, "MD5"), (40, "SHA-1")] {
        let manifest = format!("{}  a.csv\n", "0".repeat(digits));
        site.write("inbox/SHA256SUMS.sig", site.sign("operator", &manifest));
        site.write("inbox/SHA256SUMS", manifest);
        site.must_quarantine("checksum", &format!("this digest is {name}"));
    }
}
