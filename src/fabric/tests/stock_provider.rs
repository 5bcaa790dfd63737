//! Loading libfabric.so.

use super::*;

#[test]
fn an_unknown_provider_is_named_in_the_error() {
    for name in ["nonesuch", "", "^udp"] {
        let error = open_provider(name).err().unwrap().to_string();
        assert!(error.contains(&format!("no provider \"{name}\"")), "{error}");
    }
}

#[test]
fn libfabric_is_loaded_only_for_another_provider_and_takes_no_signal() {
    in_namespace(|| {
        let handlers = || {
            let status = std::fs::read_to_string("/proc/self/status").unwrap();
            let caught =
                status.lines().find_map(|line| line.strip_prefix("SigCgt:")).unwrap().trim().to_owned();
            // SAFETY: all zeroes is a valid `sigaction`, and a null new action changes nothing.
            let on_fault = unsafe {
                let mut action: libc::sigaction = std::mem::zeroed();
                libc::sigaction(libc::SIGSEGV, std::ptr::null(), &mut action);
                action.sa_sigaction
            };
            // The C library keeps the real-time signals for its threads.
            (u64::from_str_radix(&caught, 16).unwrap() & 0x7fff_ffff, on_fault)
        };
        let before = handlers();
        Pair::on(&open_provider("seqlane").unwrap(), LOOPBACK);
        assert!(libfabric_sys::Core::loaded().is_none());
        Pair::on(&open_provider("UDP").unwrap(), LOOPBACK);
        assert!(libfabric_sys::Core::loaded().is_some());
        assert_eq!(handlers(), before);
    });
}
