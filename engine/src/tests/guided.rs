//! Hands a parser to libFuzzer, which `scripts/fuzz` links in.

use std::cell::Cell;
use std::ffi::{CString, c_char, c_int};
use std::ptr::NonNull;

type Parser<'a> = dyn FnMut(&[u8]) -> bool + 'a;
type Callback = extern "C" fn(*const u8, usize) -> c_int;

unsafe extern "C" {
    fn LLVMFuzzerRunDriver(
        count: *mut c_int,
        words: *mut *const *const c_char,
        run: Callback,
    ) -> c_int;
}

thread_local! {
    static PARSER: Cell<Option<NonNull<Parser<'static>>>> = const { Cell::new(None) };
    static CALLS: Cell<u32> = const { Cell::new(0) };
}

/// A panic cannot leave this, and so aborts, which libFuzzer reports with the input.
extern "C" fn run_one(start: *const u8, len: usize) -> c_int {
    // SAFETY: libFuzzer gives so many bytes, and the parser outlives its driver.
    unsafe { PARSER.get().unwrap().as_mut()(std::slice::from_raw_parts(start, len)) };
    0
}

/// Ends the process if this is the test's parser with the number in `FUZZ_PARSER`.
pub(super) fn run(samples: &[impl AsRef<[u8]>], parser: &mut Parser<'_>) {
    let [wanted, corpus, options] =
        ["FUZZ_PARSER", "FUZZ_CORPUS", "FUZZ_OPTIONS"].map(|it| std::env::var(it).unwrap());
    if CALLS.replace(CALLS.get() + 1).to_string() != wanted {
        return;
    }
    std::fs::create_dir_all(&corpus).unwrap();
    for (number, sample) in samples.iter().enumerate() {
        std::fs::write(format!("{corpus}/sample-{number}"), sample).unwrap();
    }
    let findings = format!("-artifact_prefix={corpus}-");
    let words = ["fuzz", &corpus, &findings].into_iter().chain(options.split(' '));
    let words = Vec::from_iter(words.map(|word| CString::new(word).unwrap()));
    let pointers = Vec::from_iter(words.iter().map(|word| word.as_ptr()));
    // SAFETY: the parser and the words stay until the driver has ended, and the process then ends too.
    unsafe {
        PARSER.set(Some(std::mem::transmute::<NonNull<Parser<'_>>, _>(parser.into())));
        std::process::exit(LLVMFuzzerRunDriver(
            &mut (words.len() as c_int),
            &mut pointers.as_ptr(),
            run_one,
        ));
    }
}
