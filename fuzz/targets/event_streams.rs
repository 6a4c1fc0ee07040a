#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| argotether::fuzz::event_streams(input));
