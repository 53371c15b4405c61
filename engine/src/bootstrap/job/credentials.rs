//! What the two ends of a connection must have in common: the key, or without one, the user.

use std::io::{self, ErrorKind};

use super::socket::Stream;
use crate::config::KEY;
use crate::sys::peer_user::is_same_user;
use crate::wire::key::Key;

#[derive(Clone)]
pub(crate) struct Credentials {
    pub key: Key,
    /// Anyone can work out the key, since it comes from no secret.
    is_keyless: bool,
}

impl Credentials {
    pub fn new(secret: &[u8]) -> Credentials {
        Credentials { key: Key::new(secret), is_keyless: secret.is_empty() }
    }

    /// The same, with a key for one purpose.
    pub fn derive(&self, purpose: &[u8]) -> Credentials {
        Credentials { key: self.key.derive(purpose), ..*self }
    }

    /// Without a key, fails unless the other end is this user's: with `PermissionDenied`, or with
    /// `NotConnected` if it has gone.
    ///
    /// Both ends check. The caller does so on hearing the listener's opening, and the listener on
    /// hearing the caller's first sealed message, so that a caller can tell why it has no access.
    pub fn check_user(&self, stream: &Stream) -> io::Result<()> {
        if !self.is_keyless {
            return Ok(());
        }
        let problem = match is_same_user(&stream.socket) {
            Ok(true) => return Ok(()),
            Ok(false) => "it belongs to another user".into(),
            Err(error) if error.kind() == ErrorKind::NotConnected => return Err(error),
            Err(error) => format!("its user is unknown ({error})"),
        };
        let reason = format!("{problem}, so both ends need a key; see {KEY}");
        Err(io::Error::new(ErrorKind::PermissionDenied, reason))
    }
}
