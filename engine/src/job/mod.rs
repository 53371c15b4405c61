//! How the processes of a job find each other, and share out their host's CPUs.

mod member;
pub(crate) mod placement;
mod root;
mod session;
mod socket;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::config::{Config, KEY};
use crate::error::{During, Error, Result};
use crate::sys::random;
use crate::wire::encode;
use crate::wire::key::Key;
use member::Member;
use root::Root;
use session::{Claim, Nonce};
use socket::RootAddress;

enum Role {
    Alone,
    Root(Root),
    Member(Member),
}

/// Rounds in which each process gives one value and gets everyone's.
pub(crate) struct Exchange<'a> {
    config: &'a Config,
    role: Role,
    secret: Key,
    job_id: Nonce,
}

impl<'a> Exchange<'a> {
    pub fn open(config: &'a Config) -> Result<Self> {
        let (secret, nonce) = (Key::new(&config.key.0), random()?);
        let role = if config.processes == 1 {
            Role::Alone
        } else {
            let root = RootAddress::parse(&config.root)?;
            if config.key.0.is_empty() && !root.is_loopback() {
                let problem = "is needed unless the root is a loopback address: \
                               give every process the same secret text";
                return Err(Error::setting(KEY, problem));
            }
            if config.process == 0 {
                let listener = root.listen().during(format_args!("listen at {:?}", config.root))?;
                Role::Root(Root::new(listener, config.processes, secret.clone(), nonce))
            } else {
                let member = Member::call(&root, &secret, nonce, config.join_timeout);
                Role::Member(member.during(format_args!("join the job at {:?}", config.root))?)
            }
        };
        Ok(Exchange { config, role, secret, job_id: nonce })
    }

    /// Every process's value, in order.
    pub fn round<T: Serialize + DeserializeOwned>(&mut self, own: &T) -> Result<Vec<T>> {
        let Config { process, processes, join_timeout, ref root, .. } = *self.config;
        let contribution = encode(own);
        let verdict = match &mut self.role {
            Role::Alone => Ok((self.job_id, vec![contribution])),
            Role::Root(root) => root.round(contribution, join_timeout),
            Role::Member(member) => {
                member.round(&Claim { process, processes, contribution }, join_timeout)
            }
        };
        let action = format!("join the job at {root:?}");
        let (job_id, values) = verdict.during(&action)?;
        if values.len() != processes as usize {
            return Err("the root's answer is malformed").during(&action);
        }
        self.job_id = job_id;
        values.iter().map(|value| postcard::from_bytes(value).during(&action)).collect()
    }

    /// A key for this run of the job alone. It is common to all after the first round.
    pub fn job_key(&self) -> Key {
        self.secret.derive(&[&b"job"[..], &self.job_id].concat())
    }
}
