//! The client's side of a meeting.

use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;

use super::{MAX_WORKER_ADDRESS, link_key, parse};
use crate::bootstrap::job::Credentials;
use crate::bootstrap::job::session::{MAX_OPENING, Session, opening, read_opening};
use crate::bootstrap::job::socket::Stream;
use crate::config::RootAddress;
use crate::error::{Error, Result};
use crate::names::Name;
use crate::transport::{Contact, Role, WorkerAddress, fresh_name};

/// Meets the service at `address`. `own_address` is given the worker address of the service's
/// chosen core, so that it can open the fabrics that are needed.
pub(crate) fn introduce(
    address: &str,
    key: &str,
    deadline: Instant,
    own_address: impl FnOnce(&WorkerAddress) -> WorkerAddress,
) -> Result<Contact> {
    let (place, secret) = parse(address, key, 1)?;
    meet(&place, &secret, deadline, own_address).map_err(|error| {
        let reason = match error.kind() {
            ErrorKind::ConnectionRefused => "nothing listens there".into(),
            ErrorKind::TimedOut => "there was no answer in time".into(),
            ErrorKind::PermissionDenied if key.is_empty() && error.raw_os_error().is_none() => {
                "it needs a key, and none was given; see SPINWIRE_KEY".into()
            }
            _ => error.to_string(),
        };
        Error::Connect { address: place.to_string().into(), reason: reason.into() }
    })
}

fn meet(
    place: &RootAddress,
    secret: &Credentials,
    deadline: Instant,
    own_address: impl FnOnce(&WorkerAddress) -> WorkerAddress,
) -> io::Result<Contact> {
    let connect_timeout = deadline.saturating_duration_since(Instant::now());
    let mut stream = place.connect(connect_timeout.max(Duration::from_millis(1)))?;
    let nonce = crate::sys::random().map_err(io::Error::other)?;
    stream.send(&opening(&nonce), deadline)?;
    let theirs = read_opening(&stream.receive(MAX_OPENING, deadline)?).map_err(io::Error::other)?;
    secret.check_user(&stream).map_err(io::Error::other)?;
    let mut session = Session::new(&secret.key, &theirs, &nonce);

    stream.send(&session.seal(&()), deadline)?;
    let peer_address: Result<WorkerAddress, String> =
        receive_sealed(&mut stream, &mut session, deadline)?;
    let peer_address =
        peer_address.map_err(|reason| io::Error::other(reason.escape_debug().to_string()))?;
    let (own, name) = (own_address(&peer_address), fresh_name());
    let fabric =
        own.choose(&peer_address).ok_or_else(|| io::Error::other(own.why_none(&peer_address)))?;
    stream.send(&session.seal(&(own, name.0)), deadline)?;
    let alias = Name(receive_sealed(&mut stream, &mut session, deadline)?);
    let (key, title) =
        (link_key(secret, &theirs, &nonce), format!("the service at {place}").into());
    let (address, key, role) =
        (peer_address.into(), key.into(), Role::External { title, token: None });
    Ok(Contact { name, alias, address, key, fabric: Some(fabric), role })
}

fn receive_sealed<T: DeserializeOwned>(
    stream: &mut Stream,
    session: &mut Session,
    deadline: Instant,
) -> io::Result<T> {
    let answer = session.open(&stream.receive(MAX_WORKER_ADDRESS, deadline)?);
    answer.ok_or_else(|| {
        io::Error::new(ErrorKind::PermissionDenied, "it has another key, or is no service")
    })
}
