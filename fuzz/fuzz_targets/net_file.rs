//! Any text as a net file of the simulator's, and as a fault script for one of the example nets.
#![no_main]

use std::path::Path;
use std::sync::LazyLock;

use seqlane_sim::{NetFile, Script};

static EXAMPLE: LazyLock<NetFile> = LazyLock::new(|| {
    NetFile::parse(include_str!("../../sim/nets/two-rails.net"), Path::new("example")).unwrap()
});

libfuzzer_sys::fuzz_target!(|text: &str| {
    // An include would open whatever file the fuzzer names.
    if text.to_lowercase().contains("include") {
        return;
    }
    let path = Path::new("fuzzed");
    let as_net = NetFile::parse(text, path).map(|file| assert!(file.net.hosts() > 0));
    let as_script = Script::default().append(text, path, &EXAMPLE.net);
    for error in [as_net, as_script].into_iter().filter_map(Result::err) {
        assert!(error.to_string().starts_with("fuzzed:"), "an error must say where it is");
    }
});
