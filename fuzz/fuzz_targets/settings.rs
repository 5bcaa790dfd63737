//! Any text as the value of every setting. A value that is refused changes nothing, and its error names the setting.
//! The same bytes as a settings file, which gives valid settings or an error with one of its lines.
#![no_main]

use std::path::Path;

use seqlane::engine::Settings;
use seqlane::system::{Choices, FileError};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    match Choices::parse(Path::new("settings.toml"), bytes) {
        Ok(choices) => drop(choices.settings().unwrap()),
        Err(FileError::Line(place, why)) => {
            assert!((1..=bytes.split(|&byte| byte == b'\n').count()).contains(&place.line) && !why.is_empty())
        }
        Err(error) => panic!("{error}"),
    }
    let Ok(value) = str::from_utf8(bytes) else { return };
    let mut settings = Settings::default();
    for name in Settings::names() {
        let before = settings.clone();
        if let Err(error) = settings.set(name, value) {
            assert!(error.to_string().contains(name) && settings == before);
        }
    }
    let mut again = settings.clone();
    again.set("if_include", &settings.if_include.to_string()).unwrap();
    assert_eq!(again, settings);
});
