//! How the processes of a job find each other.

mod carrier;
mod credentials;
mod exchange;
mod launchers;
pub(crate) mod listening;
mod member;
mod root;
pub(crate) mod session;
pub(crate) mod socket;

use std::time::Duration;

pub(crate) use carrier::Carrier;
pub(crate) use credentials::Credentials;
pub use exchange::Exchange;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::config::{Config, Ports, RootAddress};
use crate::error::{During, Error, Result};
use crate::memory::room_for;
use crate::wire::encode;
use crate::wire::key::Key;
use listening::Listening;
use member::{Member, Roots};
use root::Root;
use session::{JoinRequest, JoinResult, Nonce, unpack};

/// A round's data is in memory so many times over, with what is made of it for the job.
const COPIES: usize = 8;

/// A process's place in its job, and where it meets the others.
struct Meeting {
    process: u32,
    processes: u32,
    root_endpoint: RootEndpoint,
    secret: Credentials,
    /// The talk with a launcher, which must last until the others have had process 0's address.
    _kvs: Option<Box<dyn launchers::KeyValueStore>>,
}

/// The root is the process at which the others meet. It is process 0, except under plain `srun`.
enum RootEndpoint {
    Host(Listening),
    External(Roots),
}

impl RootEndpoint {
    /// Listens at the first of `addresses` that it can.
    fn host(addresses: &[RootAddress]) -> Result<RootEndpoint> {
        let listen =
            |at| Listening::at(at, &Ports::default()).during(format_args!("listen at {at}"));
        let mut attempts = addresses.iter().map(listen);
        let first = attempts.next().unwrap_or(Err(Error::setup("the job's root has no address")));
        first.or_else(|error| attempts.find_map(Result::ok).ok_or(error)).map(RootEndpoint::Host)
    }

    /// With process 0 as the root.
    fn at(addresses: Vec<RootAddress>, process: u32) -> Result<RootEndpoint> {
        match process {
            0 => RootEndpoint::host(&addresses),
            _ => Ok(RootEndpoint::External(Roots::of_process_0(addresses))),
        }
    }
}

impl Meeting {
    fn by_hand(config: &Config, process: u32, processes: u32) -> Result<Meeting> {
        let (root_endpoint, secret) = (
            RootEndpoint::at(vec![config.root_by_hand()?], process)?,
            Credentials::new(config.key.0.as_bytes()),
        );
        Ok(Meeting { process, processes, root_endpoint, secret, _kvs: None })
    }
}

enum Role<'a> {
    Alone,
    Carried(Carrier<'a>),
    Root(Root),
    Calling(Roots),
    Member(Member),
}

/// Rounds in which each process gives one value and gets everyone's.
pub(crate) struct Rounds<'a> {
    process: u32,
    processes: u32,
    role: Role<'a>,
    secret: Credentials,
    job_id: Nonce,
    timeout: Duration,
    _kvs: Option<Box<dyn launchers::KeyValueStore>>,
}

impl<'a> Rounds<'a> {
    pub fn over(carrier: Carrier<'a>, config: &Config) -> Result<Rounds<'a>> {
        config.nesting.mark();
        Ok(Rounds {
            process: carrier.process,
            processes: carrier.processes,
            role: Role::Carried(carrier),
            secret: Credentials::new(config.key.0.as_bytes()),
            job_id: crate::sys::random()?,
            timeout: config.join_timeout,
            _kvs: None,
        })
    }

    /// Takes the place of the first round. The program's allgather has no time-out, so the others
    /// must be told.
    pub fn withdraw(&mut self, error: &Error) {
        if let Role::Carried(carrier) = &mut self.role {
            let _ = carrier.round(&self.secret.key, &self.job_id, Err(error.to_string()));
        }
    }

    pub fn open(config: &Config) -> Result<Rounds<'a>> {
        config.check_not_inherited()?;
        config.check_place()?;
        config.nesting.mark();
        let (job_id, timeout) = (crate::sys::random()?, config.join_timeout);
        let Meeting { process, processes, root_endpoint, secret, _kvs } =
            match (config.rank.zip(config.size), &config.launcher) {
                (Some((process, processes @ 2..)), _) => {
                    Meeting::by_hand(config, process, processes)?
                }
                (None, Some(launcher)) => launcher.meet(config)?,
                _ => {
                    let (role, secret) = (Role::Alone, Credentials::new(&job_id));
                    return Ok(Rounds {
                        process: 0,
                        processes: 1,
                        role,
                        secret,
                        job_id,
                        timeout,
                        _kvs: None,
                    });
                }
            };
        let role = match root_endpoint {
            RootEndpoint::Host(listener) => {
                let mut root = Root::new(listener, (process, processes), secret.clone(), job_id);
                root.is_by_hand = config.rank.is_some();
                Role::Root(root)
            }
            RootEndpoint::External(roots) => Role::Calling(roots),
        };
        Ok(Rounds { process, processes, role, secret, job_id, timeout, _kvs })
    }

    /// This process's index.
    pub fn process(&self) -> usize {
        self.process as usize
    }

    /// Every process's value, in order.
    pub fn round<T: Serialize + DeserializeOwned>(&mut self, own: &T) -> Result<Vec<T>> {
        self.round_to("join the job", own, true)
    }

    /// Unless it `spreads`, only process 0 gets the values.
    fn round_to<T: Serialize + DeserializeOwned>(
        &mut self,
        action: &str,
        own: &T,
        spreads: bool,
    ) -> Result<Vec<T>> {
        let request = JoinRequest {
            process: self.process,
            processes: self.processes,
            contribution: encode(own),
        };
        let unpacked = |join_result: JoinResult| {
            let (job_id, packed) = join_result?;
            let count = if spreads || self.process == 0 { self.processes as usize } else { 0 };
            let values = unpack(&packed).filter(|values| values.len() == count);
            Ok((job_id, values.ok_or("the root's answer is malformed")?))
        };
        let all = self.processes as usize
            * if spreads || self.process == 0 { request.contribution.len() } else { 0 };
        let room = room_for(COPIES.saturating_mul(all)).map_err(|error| error.to_string());
        let outcome: Result<_, String> = match &mut self.role {
            // The others are told, since they wait in the program's allgather.
            Role::Carried(carrier) => {
                carrier.round(&self.secret.key, &self.job_id, room.map(|()| request.contribution))
            }
            _ if room.is_err() => room.map(|()| Default::default()),
            Role::Alone => Ok((self.job_id, vec![request.contribution])),

            Role::Root(root) => root
                .round(request.contribution, self.timeout, spreads)
                .map(|all| (self.job_id, all)),
            Role::Member(member) => unpacked(member.round(&request, self.timeout)),
            Role::Calling(roots) => {
                let (member, join_result) =
                    Member::join(roots, &self.secret, &request, self.timeout).during(action)?;
                self.role = Role::Member(member);
                unpacked(join_result)
            }
        };
        let (job_id, values) = outcome.during(action)?;
        self.job_id = job_id;
        values.iter().map(|value| postcard::from_bytes(value).during(action)).collect()
    }

    /// A key for this run of the job alone. It is common to all after the first round.
    pub fn job_key(&self) -> Key {
        self.secret.key.derive(&[&b"job"[..], &self.job_id].concat())
    }
}

#[cfg(test)]
mod tests {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

    use super::*;

    #[test]
    fn process_0_gets_what_is_gathered_when_another_is_the_root() {
        let address = RootAddress::Local(format!("spinwire-test-root-{}", std::process::id()));
        let (secret, timeout) = (Credentials::new(b"key"), Duration::from_secs(60));
        let start = |process| {
            let role = match process {
                1 => {
                    let listener = Listening::at(&address, &Ports::default()).unwrap();
                    Role::Root(Root::new(listener, (1, 3), secret.clone(), [1; 16]))
                }
                _ => Role::Calling(Roots::of_process_0(vec![address.clone()])),
            };
            let (secret, job_id) = (secret.clone(), [1; 16]);
            let mut rounds =
                Rounds { process, processes: 3, role, secret, job_id, timeout, _kvs: None };
            [true, false].map(|spreads| rounds.round_to("test", &process, spreads).unwrap())
        };
        let heard = std::thread::scope(|scope| {
            [0, 1, 2]
                .map(|process| scope.spawn(move || start(process)))
                .map(|it| it.join().unwrap())
        });
        let all = || vec![0, 1, 2];
        assert_eq!(heard, [[all(), all()], [all(), vec![]], [all(), vec![]]]);
    }

    /// Threads stand in for the processes, so this one also holds the members' sockets.
    #[test]
    fn two_thousand_processes_each_get_everyones_value() {
        const PROCESSES: u32 = 2000;
        let maximum = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
        let root = format!("@spinwire-test-{}", std::process::id());
        let start = |process| {
            let config = Config::default().rank(process).size(PROCESSES).root(&root);
            let take_part = move || {
                let values =
                    Rounds::open(&config)?.round(&(process, format!("host{}", process / 64)))?;
                Ok::<_, Error>(values.iter().map(|value| value.0).eq(0..PROCESSES))
            };
            std::thread::Builder::new().stack_size(256 << 10).spawn(take_part).unwrap()
        };
        let threads: Vec<_> = (0..PROCESSES).map(start).collect();
        threads.into_iter().for_each(|thread| assert_eq!(thread.join().unwrap(), Ok(true)));
    }
}
