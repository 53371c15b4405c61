//! Meeting through a launcher that can carry a short text from process 0 to the others.
//!
//! The text is `SECRET,STACK,PORT,ADDRESS...`: a fresh secret, a hash of process 0's network
//! namespace, and where it listens. It has no spaces and no `=`.

use std::net::SocketAddr;
use std::sync::{Mutex, PoisonError};

use crate::bootstrap::job::listening::Listening;
use crate::bootstrap::job::member::Roots;
use crate::bootstrap::job::{Credentials, Meeting, RootEndpoint};
use crate::config::RootAddress;
use crate::config::{Config, Selection};
use crate::error::{During, Result};
use crate::sys::interfaces::{interfaces, likeliest, loopback};
use crate::wire::key::Key;

/// Where process 0 can post a text. Dropping it ends the talk with the launcher.
pub(in crate::bootstrap::job) trait KeyValueStore {
    /// This process's index, and the number of processes.
    fn place(&self) -> (u32, u32);
    /// The longest text that it takes.
    fn room(&self) -> usize;
    /// Posts process 0's text, or in any other process waits for it.
    fn share(&mut self, text: Option<&str>) -> Result<String, String>;
}

/// A launcher talks to a process only once, so a later join goes by what the first one learnt.
static LEARNT: Mutex<Option<((u32, u32), String)>> = Mutex::new(None);

pub(super) fn meet_through_kvs<B: KeyValueStore + 'static>(
    config: &Config,
    open: impl FnOnce() -> Result<B, String>,
) -> Result<Meeting> {
    const ACTION: &str = "join the job through its launcher";
    let listen =
        |port| Listening::everywhere(port, &config.ports).during("listen for the job's processes");
    let mut learnt = LEARNT.lock().unwrap_or_else(PoisonError::into_inner);
    let (mut listener, mut kept) = (None, None::<Box<dyn KeyValueStore>>);
    let ((process, processes), text) = match learnt.clone() {
        Some(learnt) => learnt,
        None => {
            let mut kvs = open().during(ACTION)?;
            let mut own = None;
            if kvs.place().0 == 0 {
                let port = listener.insert(listen(0)?).port;
                own = Some(write(port, kvs.room(), &config.parse()?.devices)?);
            }
            let found = (kvs.place(), kvs.share(own.as_deref()).during(ACTION)?);
            kept = Some(Box::new(kvs));
            learnt.insert(found).clone()
        }
    };
    let (secret, port, addresses) = read(&text).ok_or("its answer is malformed").during(ACTION)?;
    let root_endpoint = match listener {
        Some(listener) => RootEndpoint::Host(listener),
        None if process == 0 => RootEndpoint::Host(listen(port)?),
        None => RootEndpoint::External(Roots::of_process_0(
            addresses.into_iter().map(RootAddress::from).collect(),
        )),
    };
    // With a key of the user's as well, what crossed the launcher's network is not enough.
    let secret = Credentials::new(&Key::new(config.key.0.as_bytes()).digest(secret.as_bytes()));
    Ok(Meeting { process, processes, root_endpoint, secret, _kvs: kept })
}

fn stack_hash() -> String {
    let [a, b, c, d, e, f, g, h, ..] =
        Key::new(b"stack").digest(crate::sys::network_stack().as_bytes());
    format!("{:x}", u64::from_le_bytes([a, b, c, d, e, f, g, h]))
}

fn write(port: u16, room: usize, devices: &Selection) -> Result<String> {
    let mut text = format!("{},{},{port}", crate::sys::token()?, stack_hash());
    let mut outward: Vec<_> =
        interfaces().into_iter().filter(|interface| interface.is_outward()).collect();
    outward.sort_by_key(|interface| !devices.allows(&[&interface.name]));
    for interface in outward {
        let address = format!(",{}", interface.address);
        if text.len() + address.len() <= room {
            text += &address;
        }
    }
    (text.len() <= room)
        .then_some(text)
        .ok_or("it takes only very short values")
        .during("post to the launcher")
}

/// The secret, the port, and the addresses in the order to try them.
fn read(text: &str) -> Option<(&str, u16, Vec<SocketAddr>)> {
    let mut fields = text.split(',');
    let (secret, stack, port) = (fields.next()?, fields.next()?, fields.next()?.parse().ok()?);
    let ips = fields.map(|ip| ip.parse().ok()).collect::<Option<Vec<_>>>()?;
    let addresses = match stack == stack_hash() {
        true => vec![(loopback(&interfaces()), port).into()],
        false => likeliest(&interfaces(), &ips, port),
    };
    Some((secret, port, addresses))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_root_info() {
        crate::tests::fuzz::fuzz_text(&["secret,1f,7000,10.0.0.1,fd00::1"], 0.1, |text| {
            read(text).is_some()
        });
    }
}
