//! Tests BagIt bags, both as folders and as archives, and manifests that use SHA-512.

use std::fs;
use std::process::Command;

use serde_json::json;

use crate::support::{Parcel, Ran, Site, eicar, orders, tool};

/// Runs a shell command in the site's folder, so that coreutils, tar and zip are used as a sender
/// uses them.
fn shell(site: &Site, line: &str) {
    Ran::of(
        Command::new("sh")
            .args(["-ec", line])
            .current_dir(site.root()),
    )
    .exits(0);
}

/// Makes the folder `bag`, signed by the operator.
fn bag(site: &Site, algorithm: &str, sequence: u32, rows: &str) {
    let _ = fs::remove_dir_all(site.path("bag"));
    site.write("bag/data/deep/rows.csv", rows);
    site.write(
        "bag/bagit.txt",
        "BagIt-Version: 1.0\nTag-File-Character-Encoding: UTF-8\n",
    );
    site.write(
        "bag/bag-info.txt",
        format!("Contact-Name: A\n  B\nFeed: orders\nSequence: {sequence}\nLabel: INTERNAL\n"),
    );
    shell(
        site,
        &format!(
            "cd bag; {algorithm}sum data/deep/* > manifest-{algorithm}.txt; {algorithm}sum \
             bag*.txt manifest-* > tagmanifest-{algorithm}.txt"
        ),
    );
    let name = format!("bag/tagmanifest-{algorithm}.txt");
    site.write(
        &format!("{name}.sig"),
        site.sign("operator", &site.read(&name)),
    );
}

#[test]
fn a_bag_is_taken_as_a_folder_or_an_archive_from_the_inbox_or_media() {
    if tool("zip").is_none() {
        return;
    }
    let site = Site::new();
    let ways = [
        ("sha256", "cp -r bag inbox/", "ingest"),
        ("sha512", "cp -r bag/* inbox/", "ingest"),
        ("sha256", "tar cf inbox/bag.tar bag", "ingest"),
        ("sha512", "tar czf inbox/bag.tar.gz -C bag .", "ingest"),
        ("sha256", "zip -qr inbox/bag.zip bag", "ingest"),
        ("sha256", "true", "ingest bag"),
        (
            "sha256",
            "mkdir -p a/b; cp -r bag a/b; tar cf inbox/deep.tar a",
            "ingest",
        ),
        ("sha512", "zip -qr disk.zip bag", "ingest disk.zip"),
    ];
    for ((algorithm, send, ingest), sequence) in ways.into_iter().zip(1..) {
        bag(&site, algorithm, sequence, &orders(sequence..=sequence));
        shell(&site, send);
        let place = ingest.strip_prefix("ingest ").unwrap_or("inbox");
        site.run(&format!("verify {place} --signer keys/operator.pub"))
            .exits(0);
        let judged = site.json(ingest);
        assert_eq!(judged.as_array().unwrap().len(), 1, "{send}");
        let request = &judged[0];
        assert_eq!(
            json!([
                request["state"],
                request["sequence"],
                request["rows"],
                request["findings"]
            ]),
            json!(["pending", sequence, 1, []]),
            "{send}"
        );
        assert!(
            site.files("inbox").is_empty()
                && !site.path("inbox/bag").exists()
                && site.files("state/scratch").is_empty(),
            "{send}"
        );
    }
    assert!(site.keeps(&fs::read(site.path("disk.zip")).unwrap()));
    site.run("audit verify").exits(0);
}

#[test]
fn a_bag_is_judged_once_whatever_the_order_of_its_files() {
    let site = Site::new();
    bag(&site, "sha256", 1, &orders(1..=4));
    shell(
        &site,
        "cd bag; sha512sum bag*.txt manifest-* > tagmanifest-sha512.txt",
    );
    let mut names = site.files("bag");
    let mut judged = Vec::new();
    names.sort_by_key(|name| (!name.starts_with("tagmanifest"), name.starts_with("data")));
    for name in names {
        assert!(judged.is_empty(), "judged before {name}");
        site.write(
            &format!("inbox/b/{name}"),
            site.read(&format!("bag/{name}")),
        );
        judged = site.json("ingest").as_array().unwrap().clone();
    }
    assert_eq!(
        json!([judged[0]["id"], judged[0]["state"], site.files("inbox")]),
        json!(["I-1", "pending", []])
    );
}

#[test]
fn an_archive_that_is_cut_short_or_not_yet_filled_is_still_arriving() {
    let site = Site::new();
    bag(&site, "sha256", 1, &orders(1..=90));
    shell(
        &site,
        "tar cf whole.tar bag/tag* bag/bag* bag/manifest* bag/data",
    );
    let whole = fs::read(site.path("whole.tar")).unwrap();
    let cut = whole
        .windows(6)
        .position(|window| window == b"45.50,")
        .unwrap();
    for partial in [
        whole[..cut].to_vec(),
        [&whole[..cut], &vec![0; whole.len() - cut]].concat(),
    ] {
        site.write("inbox/bag.tar", partial);
        assert_eq!(site.json("ingest"), json!([]));
    }
    site.write("inbox/bag.tar", &whole);
    assert_eq!(site.json("ingest")[0]["state"], "pending");
}

#[test]
fn a_bag_that_is_not_what_was_signed_is_refused() {
    let site = Site::new();
    site.edit(
        "icelock.toml",
        "approvals = 1",
        "default_label = \"PUBLIC\"",
    );
    site.disable_quiet_time();
    for (algorithm, spoil, check, message) in [
        (
            "sha256",
            "echo 9 >> data/deep/rows.csv",
            "checksum",
            "does not match the manifest",
        ),
        (
            "sha512",
            "echo 9 >> data/deep/rows.csv",
            "checksum",
            "another SHA-512",
        ),
        (
            "sha256",
            "sed -i s/INTERNAL/PUBLIC/ bag-info.txt",
            "checksum",
            "bag-info.txt is missing, or does not match",
        ),
        (
            "sha256",
            "echo x > data/more.csv",
            "checksum",
            "its manifest does not list it",
        ),
        (
            "sha256",
            "sed -i /bag-info/d tagmanifest-sha256.txt; rm *.sig; ssh-keygen -qY sign -n file -f \
             ../operator tagmanifest-sha256.txt",
            "checksum",
            "its manifest does not list it",
        ),
        ("sha256", "rm *.sig", "signature", "no signature"),
        ("md5", "true", "checksum", "MD5"),
        ("sha1", "true", "checksum", "SHA-1"),
    ] {
        for send in ["cp -r bag inbox/", "tar cf inbox/bag.tar bag"] {
            bag(&site, algorithm, 1, &orders(1..=4));
            shell(&site, &format!("(cd bag; {spoil}); {send}"));
            let request = site.must_quarantine(check, message);
            site.run(&format!("recheck {}", request["id"].as_str().unwrap()))
                .exits(1);
        }
    }
    bag(&site, "sha256", 1, &orders(1..=4));
    shell(
        &site,
        "ln -s ../../state/site.key bag/data/key; tar cf inbox/bag.tar bag",
    );
    site.must_quarantine("format", "is a link");
    site.run("audit verify").exits(0);
}

#[test]
fn a_quarantined_bag_is_checked_again_from_the_vault() {
    let site = Site::new();
    bag(
        &site,
        "sha512",
        1,
        &orders(1..=1).replace("Z,", &format!("Z,{}", eicar())),
    );
    shell(&site, "tar czf inbox/bag.tgz bag");
    site.must_quarantine("scan", "eicar_test_file");
    site.write("rules/starter.yar", "rule never { condition: false }");
    assert_eq!(site.json("recheck I-1")[0]["state"], "pending");
}

#[test]
fn the_same_list_in_several_algorithms_loads_once() {
    let site = Site::new();
    site.edit(
        "icelock.toml",
        "approvals = 1",
        "default_label = \"internal\"",
    );
    site.disable_quiet_time();
    let sign = |name: &str| {
        site.write(
            &format!("inbox/{name}.sig"),
            site.sign("operator", &site.read(&format!("inbox/{name}"))),
        )
    };
    site.write("inbox/a.csv", orders(1..=4));
    shell(
        &site,
        "cd inbox; sha256sum a.csv > SHA256SUMS; sha512sum --tag a.csv > SHA512SUMS; md5sum a.csv \
         > MD5SUMS",
    );
    sign("SHA512SUMS");
    sign("MD5SUMS");
    site.run("ingest").exits(0);
    site.run("ingest").exits(0);
    assert_eq!(
        json!([
            site.json("list").as_array().unwrap().len(),
            site.state("I-1"),
            site.files("inbox")
        ]),
        json!([1, "pending", []])
    );

    // A file that came long before its manifest is found again by its SHA-512.
    let parcel = Parcel::new(2, orders(5..=8));
    site.write("inbox/b.csv", &parcel.files[0].1);
    shell(&site, "cd inbox; sha512sum b.csv > ../b.sha512");
    site.run("ingest").says("moved to");
    site.write("inbox/b.sha512", site.read("b.sha512"));
    sign("b.sha512");
    assert_eq!(site.json("ingest")[0]["state"], "pending");

    site.write("inbox/c.csv", orders(9..=9));
    shell(&site, "cd inbox; md5sum c.csv > c.md5");
    sign("c.md5");
    site.must_quarantine("checksum", "this digest is MD5");
}

#[test]
fn a_bag_that_takes_longer_than_the_quiet_time_is_whole_at_last() {
    let site = Site::new();
    site.disable_quiet_time();
    bag(&site, "sha512", 1, &orders(1..=4));
    shell(
        &site,
        "cd bag; sha256sum bag*.txt manifest-* > tagmanifest-sha256.txt",
    );
    for (files, judged) in [
        ("bag*.txt data manifest*", 0),
        ("tagmanifest-sha512*", 1),
        ("tagmanifest-sha256*", 0),
    ] {
        shell(
            &site,
            &format!("mkdir -p inbox/b; cd bag; cp -r {files} ../inbox/b"),
        );
        assert_eq!(site.json("ingest").as_array().unwrap().len(), judged);
    }
    assert_eq!(site.state("I-1"), "pending");
}

#[test]
fn files_without_a_number_load_once_under_any_list_and_none_is_taken_for_a_tag_file() {
    let site = Site::new();
    site.edit(
        "icelock.toml",
        "approvals = 1",
        "default_label = \"internal\"",
    );
    site.write("disk/manifest-shanghai.txt", orders(1..=4));
    shell(
        &site,
        "cd disk; sha256sum m*.txt > SHA256SUMS; sha512sum m*.txt > a.sha512",
    );
    for name in ["disk/SHA256SUMS", "disk/a.sha512"] {
        site.write(
            &format!("{name}.sig"),
            site.sign("operator", &site.read(name)),
        );
    }
    site.edit(
        "contracts/orders.yaml",
        "mustBeLessOrEqualTo: 100",
        "mustBeLessOrEqualTo: 1",
    );
    site.run("ingest disk").exits(1);
    site.edit(
        "contracts/orders.yaml",
        "mustBeLessOrEqualTo: 1",
        "mustBeLessOrEqualTo: 100",
    );
    let judged = site.json("recheck --feed orders");
    assert_eq!(
        json!([judged[0]["rows"], judged[1]["state"]]),
        json!([4, "duplicate"])
    );
}
