//! Links test builds at a fixed address. Otherwise each start relocates a million pointers, which is a fifth of the
//! tests' time. Release builds keep their address randomised.

use std::env::var;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if var("PROFILE").is_ok_and(|name| name == "debug") && var("TARGET").is_ok_and(|name| name.ends_with("-linux-gnu"))
    {
        println!("cargo::rustc-link-arg-bins=-no-pie");
    }
}
