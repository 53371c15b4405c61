//! The client's side of a meeting. It has two steps, between which the core opens the fabrics that
//! the service needs. Each blocks, and may run on any thread.

use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;

use super::{CurrentAddress, Introduction, KeyShare, MAX_WORKER_ADDRESS, Shard, Welcome, parse};
use crate::bootstrap::job::Credentials;
use crate::bootstrap::job::session::{MAX_OPENING, Session, opening, read_opening};
use crate::bootstrap::job::socket::Stream;
use crate::config::RootAddress;
use crate::error::Error;
use crate::names::Name;
use crate::transport::{Contact, Role, WorkerAddress, fresh_name};

/// Why there is no connection.
#[derive(Clone)]
pub(crate) struct Unmet {
    pub error: Error,
    /// Trying again may help, which it does not with a wrong key or setting.
    pub may_pass: bool,
}

impl From<Error> for Unmet {
    fn from(error: Error) -> Unmet {
        Unmet { error, may_pass: false }
    }
}

pub(crate) struct Meeting {
    place: RootAddress,
    secret: Credentials,
    stream: Stream,
    session: Session,
    deadline: Instant,
    welcome: Welcome,
}

impl Meeting {
    /// Asks the service at `address` for a core: the shard that owns `number`, if there is one.
    pub fn begin(
        address: &str,
        key: &str,
        number: Option<u64>,
        deadline: Instant,
    ) -> Result<Meeting, Unmet> {
        let (place, secret) = parse(address, key, 1)?;
        match ask(&place, &secret, number, deadline) {
            Ok((stream, session, welcome)) => {
                Ok(Meeting { place, secret, stream, session, deadline, welcome })
            }
            Err(error) => Err(unmet(&place, key.is_empty(), &error)),
        }
    }

    /// That of the service's core.
    pub fn address(&self) -> &WorkerAddress {
        &self.welcome.address
    }

    pub fn finish(mut self, own: &CurrentAddress) -> Result<(Contact, Shard), Unmet> {
        let contact = self.introduce(own.get());
        contact
            .map(|it| (it, self.welcome.shard))
            .map_err(|error| unmet(&self.place, false, &error))
    }

    fn introduce(&mut self, own: WorkerAddress) -> io::Result<Contact> {
        let Meeting { place, secret, stream, session, deadline, welcome } = self;
        let apart = || io::Error::new(ErrorKind::Unsupported, own.why_none(&welcome.address));
        let fabric = Some(own.choose(&welcome.address).ok_or_else(apart)?);
        let (name, (share, public_key)) = (fresh_name(), KeyShare::new()?);
        let key = share.agree(&welcome.public_key, secret)?.into();
        stream.send(
            &session.seal(&Introduction { address: own, name: name.0, public_key }),
            *deadline,
        )?;
        let alias = Name(receive_sealed(stream, session, *deadline)?);
        let role = Role::External { title: format!("the service at {place}").into(), token: None };
        Ok(Contact { name, alias, address: welcome.address.clone().into(), key, fabric, role })
    }
}

fn unmet(place: &RootAddress, is_keyless: bool, error: &io::Error) -> Unmet {
    let reason = match error.kind() {
        ErrorKind::ConnectionRefused => "nothing listens there".into(),
        ErrorKind::TimedOut => "there was no answer in time".into(),
        ErrorKind::PermissionDenied if is_keyless && error.raw_os_error().is_none() => {
            "it needs a key, and none was given; see SPINWIRE_KEY".into()
        }
        _ => error.to_string(),
    };
    let error_of_ours = Error::Connect { address: place.to_string().into(), reason: reason.into() };
    let may_pass = !matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::Unsupported);
    Unmet { error: error_of_ours, may_pass }
}

fn ask(
    place: &RootAddress,
    secret: &Credentials,
    number: Option<u64>,
    deadline: Instant,
) -> io::Result<(Stream, Session, Welcome)> {
    let unsupported = |reason: String| io::Error::new(ErrorKind::Unsupported, reason);
    let connect_timeout = deadline.saturating_duration_since(Instant::now());
    let mut stream = place.connect(connect_timeout.max(Duration::from_millis(1)))?;
    let nonce = crate::sys::random().map_err(io::Error::other)?;
    stream.send(&opening(&nonce), deadline)?;
    let theirs = read_opening(&stream.receive(MAX_OPENING, deadline)?).map_err(unsupported)?;
    secret.check_user(&stream).map_err(|error| unsupported(error.to_string()))?;
    let mut session = Session::new(&secret.key, &theirs, &nonce);

    stream.send(&session.seal(&number), deadline)?;
    let welcome: Result<Welcome, String> = receive_sealed(&mut stream, &mut session, deadline)?;
    let welcome = welcome.map_err(|reason| io::Error::other(reason.escape_debug().to_string()))?;
    Ok((stream, session, welcome))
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
