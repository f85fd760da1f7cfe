//! libFuzzer's entry for a program that has a `main` of its own.

#![allow(unsafe_code)]

use libfuzzer_sys as _;
use std::cell::Cell;
use std::ffi::{CString, c_char, c_int, c_void};
use std::{ptr, slice};

type Body<'a> = &'a mut dyn FnMut(&[u8]);

unsafe extern "C" {
    fn LLVMFuzzerRunDriver(
        count: *mut c_int,
        arguments: *mut *const *const c_char,
        run: extern "C" fn(*const u8, usize) -> c_int,
    ) -> c_int;
}

thread_local! {
    /// Points to a [`Body`].
    static BODY: Cell<*mut c_void> = const { Cell::new(ptr::null_mut()) };
}

/// A panic aborts here, which libFuzzer takes for a crash.
extern "C" fn run_one(input: *const u8, size: usize) -> c_int {
    // SAFETY: libFuzzer calls this on the thread of `run_libfuzzer`, which waits, and with `size` bytes that it owns.
    unsafe { (*BODY.get().cast::<Body<'_>>())(slice::from_raw_parts(input, size)) };
    0
}

/// It ends the process.
pub fn run_libfuzzer<'a>(arguments: impl Iterator<Item = &'a str>, mut body: Body<'_>) {
    let strings = Vec::from_iter(arguments.map(|argument| CString::new(argument).expect("it has no NUL")));
    let pointers = Vec::from_iter(strings.iter().map(|string| string.as_ptr()).chain([ptr::null()]));
    BODY.set((&raw mut body).cast());
    // SAFETY: these are the arguments of a C `main`, and they outlive the call.
    unsafe { LLVMFuzzerRunDriver(&mut (strings.len() as c_int), &mut pointers.as_ptr(), run_one) };
}
