//! The version, the settings and the counters.

use std::ffi::{c_char, c_int};

use super::handles::Handle;
use super::status::{Fault, OK, guard};
use super::{output, text};
use crate::engine::{Error, Settings};
use crate::protocol::Counters;
use crate::system::Choices;

type Text = *const c_char;

/// # Safety
/// Each place is null or writable. Each text ends in a NUL.
unsafe fn fill(outputs: &[(*mut Text, &'static str)]) -> c_int {
    for (place, text) in outputs.iter().filter(|(place, _)| !place.is_null()) {
        // SAFETY: the caller's promise.
        unsafe { place.write(text.as_ptr().cast()) };
    }
    OK
}

#[unsafe(no_mangle)]
pub extern "C" fn seqlane_version() -> Text {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqlane_describe_setting(
    index: usize,
    name: *mut Text,
    default_value: *mut Text,
    help: *mut Text,
) -> c_int {
    guard(|| {
        let setting =
            Settings::DESCRIPTIONS.get(index).ok_or(Fault::Argument("there is no setting at that index"))?;
        // SAFETY: the header's contract for the outputs.
        Ok(unsafe { fill(&[(name, setting.name), (default_value, setting.default), (help, setting.help)]) })
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqlane_given_setting(name: Text, value: *mut c_char, size: usize) -> c_int {
    guard(|| {
        // SAFETY: `name` is null or a C string.
        let name = unsafe { text(name, "name") }?.trim();
        let name = Settings::names().find(|known| known.eq_ignore_ascii_case(name));
        let name = name.ok_or(Fault::Argument("there is no setting of that name"))?;
        let choices = Choices::of_host().map_err(Error::from)?;
        let given = choices.value(name).unwrap_or_default();
        if let Some(room) = size.checked_sub(1) {
            let (value, len) = (output(value, "value")?.cast::<u8>(), given.len().min(room));
            // SAFETY: the caller's `size` bytes, of which this fills no more.
            unsafe {
                value.as_ptr().copy_from_nonoverlapping(given.as_ptr(), len);
                value.add(len).write(0);
            }
        }
        Ok(given.len().try_into().unwrap_or(c_int::MAX))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqlane_describe_counter(index: usize, name: *mut Text, help: *mut Text) -> c_int {
    guard(|| {
        let counter =
            Counters::DESCRIPTIONS.get(index).ok_or(Fault::Argument("there is no counter at that index"))?;
        // SAFETY: the header's contract for the outputs.
        Ok(unsafe { fill(&[(name, counter.0), (help, counter.1)]) })
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqlane_counter(context: Handle, name: Text, value: *mut u64) -> c_int {
    context.enter(|context| {
        // SAFETY: `name` is null or a C string.
        let (name, value) = (unsafe { text(name, "name") }?, output(value, "value")?);
        let counter =
            context.engine.counters()?.named().find(|(known, _)| known.eq_ignore_ascii_case(name.trim()));
        let (_, count) = counter.ok_or(Fault::Argument("there is no counter of that name"))?;
        // SAFETY: not null, so the caller's place for the result.
        unsafe { value.write(count) };
        Ok(OK)
    })
}
