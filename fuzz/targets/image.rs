#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| icelock_fuzz::image(input));
