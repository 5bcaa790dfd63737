//! Any text as the value of every setting. A value that is refused changes nothing, and its error names the setting.
#![no_main]

use seqlane::engine::Settings;

libfuzzer_sys::fuzz_target!(|value: &str| {
    let mut settings = Settings::default();
    for name in Settings::DESCRIPTIONS.iter().map(|setting| setting.name.trim_end_matches('\0')) {
        let before = settings.clone();
        if let Err(error) = settings.set(name, value) {
            assert!(error.to_string().contains(name) && settings == before);
        }
    }
    let mut again = settings.clone();
    again.set("if_include", &settings.if_include.to_string()).unwrap();
    assert_eq!(again, settings);
});
