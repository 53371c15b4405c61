//! The number of tasks under PALS, which is in a file and in no variable.

use std::io::Read;

pub(super) const FILE: &str = "PALS_APINFO";

/// The file starts with a C struct. These versions of it have `int npes` at the same offset.
const VERSIONS: std::ops::RangeInclusive<u32> = 1..=5;
const TASKS_AT: usize = 80;

pub(super) fn tasks(path: &str) -> Option<u32> {
    crate::sys::stdio::reserve();
    // Opening a pipe would wait.
    std::fs::metadata(path).ok().filter(|it| it.is_file())?;
    let mut header = [0; TASKS_AT + size_of::<u32>()];
    std::fs::File::open(path).ok()?.read_exact(&mut header).ok()?;
    let [version, tasks] = [header.first_chunk()?, header.last_chunk()?];
    VERSIONS.contains(&u32::from_ne_bytes(*version)).then_some(u32::from_ne_bytes(*tasks))
}
