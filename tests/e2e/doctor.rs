//! Tests that `icelock doctor` passes a sound site, and that each fault is named with its remedy.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use serde_json::Value;

use crate::support::{Parcel, Site, orders};

#[track_caller]
fn check(site: &Site, status: i32, name: &str) -> Value {
    let found = site.run("doctor --json").exits(status).json();
    found["checks"]
        .as_array()
        .unwrap()
        .iter()
        .find(|check| check["name"] == name)
        .unwrap()
        .clone()
}

#[test]
fn a_sound_site_passes_and_its_boundary_is_printed() {
    let site = Site::new();
    site.publish(&Parcel::new(1, orders(1..=4)));
    site.edit(
        "icelock.toml",
        "[inbox]",
        "[monitoring]\nsyslog = \"unix:log.socket\"\nnotify = [\"true\"]\n[inbox]",
    );
    let stored = [site.files("state/vault"), site.files("state/warehouse")];
    for name in [
        "site key",
        "sandbox",
        "clock",
        "vault",
        "warehouse",
        "catalog",
        "configuration",
    ] {
        assert_eq!(check(&site, 0, name)["outcome"], "passed", "{name}");
    }
    assert_eq!(
        [site.files("state/vault"), site.files("state/warehouse")],
        stored
    );
    site.run("doctor")
        .prints("/inbox")
        .prints("/outbox/partner")
        .prints("127.0.0.1:8470")
        .prints("/log.socket")
        .prints("runs");
}

#[test]
fn each_fault_is_named_with_its_remedy() {
    let site = Site::new();
    let fails = |name: &str, detail: &str, hint: &str| {
        let found = check(&site, 1, name);
        assert!(
            found["outcome"] == "failed"
                && found["detail"].to_string().contains(detail)
                && found["hint"].to_string().contains(hint),
            "{found}"
        );
    };
    fs::set_permissions(site.path("state/site.key"), Permissions::from_mode(0o644)).unwrap();
    fails("site key", "644", "chmod 600");
    fs::remove_dir(site.path("outbox/partner")).unwrap();
    fails("folders", "outbox/partner", "icelock init");
    site.edit("rules/starter.yar", "condition:", "conditio:");
    fails("configuration", "rules/starter.yar", "");
    site.edit(
        "icelock.toml",
        "[inspection]",
        "[inspection]\nmemory = \"1KiB\"",
    );
    fails("sandbox", "memory", "[inspection]");
    site.remove("state/vault/FORMAT");
    fails("vault", "there is no vault", "restore");
    site.sql(
        "ledger",
        "UPDATE entries SET body = replace(body, '\"time\":\"20', '\"time\":\"21')",
    );
    fails("clock", "behind the ledger", "set this machine's clock");
    site.sql("ledger", "DELETE FROM head");
    fails("database", "no signed head", "backup");
    site.edit("icelock.toml", "name =", "nane =");
    fails("configuration", "icelock.toml:", "name");
}

#[test]
fn storage_settings_that_are_unsafe_or_unclear_are_refused_with_their_line() {
    let site = Site::embedded();
    let sound = site.read("icelock.toml");
    for (settings, message) in [
        (
            "database = \"postgres://me:hunter2@localhost/x\"",
            "has a password in it",
        ),
        (
            "database = \"postgres://localhost/x?password=hunter2\"",
            "has a password in it",
        ),
        (
            "database = \"state/other.db\"",
            "not the URL of a PostgreSQL",
        ),
        ("vault = \"s3://a/b\"", "needs the section [storage.s3]"),
        ("s3.endpoint = \"http://s3.invalid\"", "without TLS"),
        (
            "s3.endpoint = \"https://me:hunter2@s3.invalid\"",
            "not the address of a web server",
        ),
        (
            "s3.endpoint = \"https://s3.invalid\"\nvault = \"s3://a/b/c\"\nwarehouse = \
             \"s3://a/b\"",
            "overlap",
        ),
        (
            "s3 = { endpoint = \"https://s3.invalid\", part_size = \"1MiB\" }",
            "between 5 MiB",
        ),
        (
            "s3 = { endpoint = \"https://s3.invalid\", secret_key = \"hunter2\" }",
            "unknown key `secret_key`",
        ),
        (
            "trino = { url = \"https://trino.invalid\", catalog = \"lake\" }",
            "cannot read tables under state/",
        ),
    ] {
        site.write("icelock.toml", format!("{sound}\n[storage]\n{settings}\n"));
        site.run("list")
            .exits(2)
            .says("icelock.toml:")
            .says(message)
            .hides("hunter2");
    }
    site.write(
        "icelock.toml",
        format!("{sound}\n[storage]\ndatabase = \"postgres://db.invalid/x\"\n"),
    );
    for line in ["init", "list"] {
        site.run(line)
            .exits(2)
            .says("still in state/ledger.db")
            .says("icelock move");
    }
}
