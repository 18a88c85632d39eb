//! Links test builds at a fixed address. Otherwise each start relocates a million pointers, which
//! is a fifth of the tests' time. Release builds keep their address randomised.

use std::env::var;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");

    let is_debug = var("PROFILE").is_ok_and(|name| name == "debug");
    let is_linux_gnu = var("TARGET").is_ok_and(|name| name.ends_with("-linux-gnu"));
    if is_debug && is_linux_gnu {
        println!("cargo::rustc-link-arg-bins=-no-pie");
    }
}
