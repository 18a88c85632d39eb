//! Chooses how the binary is linked.

use std::env::var;
use std::path::Path;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");

    let target = var("TARGET").unwrap_or_default();
    let is_debug = var("PROFILE").is_ok_and(|name| name == "debug");
    if is_debug && target.ends_with("-linux-gnu") {
        // At a fixed address, a start need not relocate a million pointers, which is a fifth of the
        // tests' time. Release builds keep their address randomised.
        println!("cargo::rustc-link-arg-bins=-no-pie");
    }
    if !is_debug && links_with_lld(&target) {
        // Generic code gives many functions with the same instructions, of which one is enough.
        println!("cargo::rustc-link-arg-bins=-Wl,--icf=all");
    }
}

/// Returns whether rustc uses the LLD that comes with it. Toolchains from rustup do so for one
/// target, and those of distributions may have none.
fn links_with_lld(target: &str) -> bool {
    let has_own_linker = var("RUSTC_LINKER").is_ok()
        || var("CARGO_ENCODED_RUSTFLAGS").is_ok_and(|flags| flags.contains("link"));
    if target != "x86_64-unknown-linux-gnu" || has_own_linker {
        return false;
    }
    let rustc = var("RUSTC").unwrap_or_default();
    let Ok(printed) = Command::new(rustc).arg("--print=target-libdir").output() else {
        return false;
    };
    let libraries = String::from_utf8_lossy(&printed.stdout);
    Path::new(libraries.trim())
        .join("../bin/gcc-ld/ld.lld")
        .exists()
}
