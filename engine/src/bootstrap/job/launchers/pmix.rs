//! PMIx, through the library that the host has, loaded when it is first needed.
//!
//! Its functions have no time-out that every version honours, so they run on a thread that can be
//! left behind. There is no fence: the others fetch process 0's text directly, so a process that
//! never comes holds up nobody here, and the exchange can name it.

use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr::{null, null_mut};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

use super::root_info::KeyValueStore;

const KEY: &CStr = c"spinwire.root";
// From the PMIx standard.
const JOB_SIZE: &CStr = c"pmix.job.size";
const EVERY_RANK: u32 = u32::MAX - 1;
const GLOBAL: u8 = 3;
const STRING: u16 = 3;
const UINT32: u16 = 14;
const FINALIZING: Duration = Duration::from_secs(5);

/// `pmix_proc_t`
#[derive(Clone, Copy)]
#[repr(C)]
struct Process {
    namespace: [c_char; 256],
    rank: u32,
}

/// `pmix_value_t`, with the two members of its union that are needed.
#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
union Data {
    string: *mut c_char,
    uint32: u32,
    _whole: [usize; 3],
}

/// The library's functions, after `PMIx_Init`.
struct Client {
    own: Process,
    get: unsafe extern "C" fn(
        *const Process,
        *const c_char,
        *const c_void,
        usize,
        *mut *mut Value,
    ) -> i32,
    put: unsafe extern "C" fn(u8, *const c_char, *mut Value) -> i32,
    commit: unsafe extern "C" fn() -> i32,
    finalize: unsafe extern "C" fn(*const c_void, usize) -> i32,
}

fn checked(call: &str, status: i32) -> Result<(), String> {
    if status == 0 { Ok(()) } else { Err(format!("PMIx_{call} failed with status {status}")) }
}

impl Client {
    fn start() -> Result<Client, String> {
        let missing = |error: libloading::Error| {
            let cause =
                std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
            format!(
                "cannot load PMIx: {cause}; install it (libpmix2), or add the folder of the launcher's own to LD_LIBRARY_PATH"
            )
        };
        // SAFETY: this is the PMIx library, and the types are the ones that its standard fixes. It
        // is never unloaded, so the functions stay valid. Its plug-ins need its symbols global.
        unsafe {
            let library =
                Library::open(Some("libpmix.so.2"), RTLD_NOW | RTLD_GLOBAL).map_err(missing)?;
            let library = Box::leak(Box::new(library));
            let init: unsafe extern "C" fn(*mut Process, *mut c_void, usize) -> i32 =
                *library.get(b"PMIx_Init").map_err(missing)?;
            let (get, put) = (
                *library.get(b"PMIx_Get").map_err(missing)?,
                *library.get(b"PMIx_Put").map_err(missing)?,
            );
            let commit = *library.get(b"PMIx_Commit").map_err(missing)?;
            let finalize = *library.get(b"PMIx_Finalize").map_err(missing)?;
            let mut own = Process { namespace: [0; 256], rank: 0 };
            checked("Init", init(&mut own, null_mut(), 0))?;
            Ok(Client { own, get, put, commit, finalize })
        }
    }

    /// The few bytes that the library allocates for a value are leaked, since how to free them
    /// differs between its versions.
    fn get(&self, rank: u32, key: &CStr, kind: u16) -> Result<&Data, String> {
        let mut value = null_mut();
        // SAFETY: the arguments are live, and on success `value` is null or the library's own.
        let value = unsafe {
            checked(
                "Get",
                (self.get)(&Process { rank, ..self.own }, key.as_ptr(), null(), 0, &mut value),
            )?;
            value.as_ref()
        };
        value
            .filter(|value| value.kind == kind)
            .map(|value| &value.data)
            .ok_or_else(|| format!("PMIx's {key:?} has the wrong type"))
    }

    fn size(&self) -> Result<u32, String> {
        // SAFETY: the value's type says that this is the member in use.
        self.get(EVERY_RANK, JOB_SIZE, UINT32).map(|data| unsafe { data.uint32 })
    }

    fn post(&self, text: String) -> Result<String, String> {
        let copy = CString::new(text.as_str()).map_err(|error| error.to_string())?;
        let mut value = Value { kind: STRING, data: Data { _whole: [0; 3] } };
        value.data.string = copy.as_ptr().cast_mut();
        // SAFETY: the key and the value are live, and the library copies them.
        unsafe {
            checked("Put", (self.put)(GLOBAL, KEY.as_ptr(), &mut value))
                .and_then(|()| checked("Commit", (self.commit)()))
        }?;
        Ok(text)
    }

    /// Some versions wait for a value that is not there yet, and others fail.
    fn fetch(&self, deadline: Instant) -> Result<String, String> {
        loop {
            // SAFETY: the value's type says that this is the member in use.
            match self.get(0, KEY, STRING).map(|data| unsafe { data.string }) {
                Ok(text) if !text.is_null() => {
                    // SAFETY: it is a C string of the library's, which is never freed.
                    return Ok(unsafe { CStr::from_ptr(text) }.to_string_lossy().into());
                }
                Err(_) if Instant::now() < deadline => {
                    std::thread::sleep(Duration::from_millis(20))
                }
                _ => return Err("process 0 did not arrive in time".into()),
            }
        }
    }
}

impl Drop for Client {
    /// A launcher takes an exit without this for a crash.
    fn drop(&mut self) {
        // SAFETY: the library was initialised, and is given no options.
        unsafe { (self.finalize)(null(), 0) };
    }
}

pub(super) struct Pmix {
    place: (u32, u32),
    /// The thread finalises when this is dropped.
    texts: Option<Sender<Option<String>>>,
    answers: Receiver<Result<String, String>>,
    timeout: Duration,
}

impl Pmix {
    pub fn open(timeout: Duration) -> Result<Pmix, String> {
        let ((tell_place, place), (texts, asked), (answer, answers)) =
            (channel(), channel::<Option<String>>(), channel());
        let serve = move || {
            let started = Client::start().and_then(|client| Ok((client.size()?, client)));
            let _ = tell_place.send(
                started
                    .as_ref()
                    .map(|(size, client)| (client.own.rank, *size))
                    .map_err(String::clone),
            );
            let Ok((_, client)) = started else { return };
            for text in asked {
                let _ = answer.send(text.map_or_else(
                    || client.fetch(Instant::now() + timeout),
                    |text| client.post(text),
                ));
            }
            drop(client);
        };
        let cpus = crate::sys::cpu::allowed().map_err(|error| error.to_string())?;
        crate::sys::thread::spawn_quiet("spinwire-pmix", cpus.into(), serve)
            .map_err(|error| error.to_string())?;
        let place = place
            .recv_timeout(timeout)
            .map_err(|_| format!("PMIx did not answer within {timeout:?}"))??;
        Ok(Pmix { place, texts: Some(texts), answers, timeout })
    }
}

impl KeyValueStore for Pmix {
    fn place(&self) -> (u32, u32) {
        self.place
    }

    fn room(&self) -> usize {
        1024
    }

    fn share(&mut self, text: Option<&str>) -> Result<String, String> {
        let _ = self.texts.as_ref().map(|texts| texts.send(text.map(Into::into)));
        let late = |_| format!("process 0 did not arrive within {:?}", self.timeout);
        self.answers.recv_timeout(self.timeout).map_err(late)?
    }
}

impl Drop for Pmix {
    /// Waits for the thread to finalise, which it shows by hanging up.
    fn drop(&mut self) {
        self.texts = None;
        while self.answers.recv_timeout(FINALIZING).is_ok() {}
    }
}
