//! The service's side of a meeting: one thread that sends each client on to one of the cores.

use std::collections::VecDeque;
use std::fmt;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::io::Errno;

use super::{CurrentAddress, Introduction, KeyShare, MAX_WORKER_ADDRESS, Shard, Welcome, parse};
use crate::bootstrap::job::Credentials;
use crate::bootstrap::job::listening::Listening;
use crate::bootstrap::job::session::{MAX_OPENING, Nonce, Session, opening, read_opening};
use crate::bootstrap::job::socket::{Stream, wait};
use crate::config::{Config, Ports, RootAddress};
use crate::error::{During, Error, Result};
use crate::names::Name;
use crate::sys::alarm::EventFd;
use crate::transport::{Contact, Role, WorkerAddress, fresh_name};

/// All that pending clients can hold before they have shown the key: so many places, for so long.
const MAX_PENDING: usize = 256;
const AUTH_TIMEOUT: Duration = Duration::from_secs(5);

/// A core that takes clients, for as long as it keeps this.
pub(crate) struct Acceptor {
    pub address: CurrentAddress,
    pub queue: Sender<Contact>,
    /// Each of its clients has a clone.
    pub clients: Arc<()>,
    pub shard: Option<Shard>,
}

struct Shared {
    acceptors: Mutex<Vec<Weak<Acceptor>>>,
    /// Whether a core serves or has served, and with shards whether all of them have.
    is_open: AtomicBool,
    eventfd: EventFd,
    is_closed: AtomicBool,
}

impl Shared {
    fn acceptors(&self) -> MutexGuard<'_, Vec<Weak<Acceptor>>> {
        self.acceptors.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// An address at which clients find a service. Each core that [serves](crate::Core::serve) it gets
/// a share of them: a new client goes to the one that has the fewest.
///
/// Dropping it frees the address. Clients that have connected stay.
pub struct Listener {
    address: String,
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    process: u32,
}

impl Listener {
    /// Listens at `HOST:PORT`, where port 0 takes a free one, from `SPINWIRE_PORTS` if that is set.
    /// Clients need the same `key`, which may be empty only on a loopback address, and then admits
    /// only this user. They are kept waiting until a core serves.
    pub fn bind(address: &str, key: &str) -> Result<Listener> {
        Listener::bind_within(address, key, || Ok(Config::settings_from_env()?.ports))
    }

    /// Like [`Listener::bind`], with the [`ports`](Config::ports) of `config` for port 0.
    pub fn bind_with(address: &str, key: &str, config: &Config) -> Result<Listener> {
        Listener::bind_within(address, key, || Ok(config.parse()?.steering.ports))
    }

    fn bind_within(
        address: &str,
        key: &str,
        ports: impl FnOnce() -> Result<Ports>,
    ) -> Result<Listener> {
        let (mut place, secret) = parse(address, key, 0)?;
        let needs_port = matches!(place, RootAddress::Tcp { port: 0, .. });
        let ports = if needs_port { ports()? } else { Ports::default() };
        let listening = Listening::at(&place, &ports).during(format_args!("listen at {place}"))?;
        if let RootAddress::Tcp { port, .. } = &mut place {
            *port = listening.port;
        }
        let eventfd = EventFd::new().during("listen")?;
        let shared = Arc::new(Shared {
            acceptors: Mutex::default(),
            is_open: AtomicBool::new(false),
            eventfd,
            is_closed: AtomicBool::new(false),
        });
        let acceptor_thread =
            AcceptorThread { listening, secret, shared: shared.clone(), pending: VecDeque::new() };
        let cpus = crate::sys::cpu::allowed().during("find the CPUs")?;
        let thread = crate::sys::thread::spawn_quiet("spinwire-accept", cpus.into(), move || {
            acceptor_thread.run()
        });
        let thread = Some(thread.during("start a thread for callers")?);
        Ok(Listener { address: place.to_string(), shared, thread, process: std::process::id() })
    }

    /// The address that it listens at, with the real port.
    pub fn address(&self) -> &str {
        &self.address
    }

    pub(crate) fn add(&self, acceptor: &Arc<Acceptor>) -> Result<()> {
        let mut acceptors = self.shared.acceptors();
        acceptors.retain(|known| known.strong_count() > 0);
        let fits = |other: Option<Shard>| match (acceptor.shard, other) {
            (Some(own), Some(other)) => own.count == other.count && own.index != other.index,
            (own, other) => own == other,
        };
        if acceptor.shard.is_some_and(|shard| shard.index >= shard.count) {
            return Err(Error::invalid("a shard's index must be below its count"));
        } else if !acceptors.iter().filter_map(Weak::upgrade).all(|other| fits(other.shard)) {
            let reason =
                "a listener's cores must serve different shards of one count, or else none";
            return Err(Error::invalid(reason));
        }
        acceptors.push(Arc::downgrade(acceptor));
        let is_whole = acceptor.shard.is_none_or(|shard| acceptors.len() == shard.count as usize);
        self.shared.is_open.fetch_or(is_whole, SeqCst);
        self.shared.eventfd.ring();
        Ok(())
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // A forked child has no such thread.
        if self.process != std::process::id() {
            return std::mem::forget(self.thread.take());
        }
        self.shared.is_closed.store(true, SeqCst);
        self.shared.eventfd.ring();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener").field("address", &self.address).finish_non_exhaustive()
    }
}

/// What a pending client is to send next.
enum Expect {
    Opening(Nonce),
    Proof(Session),
    WorkerAddress(Session, Assignment),
}

/// The core that a client was sent to.
struct Assignment {
    acceptor: Weak<Acceptor>,
    /// As the client was told it.
    address: Box<WorkerAddress>,
    token: Arc<()>,
    share: Box<KeyShare>,
}

struct PendingClient {
    stream: Stream,
    expect: Option<Expect>,
    deadline: Instant,
}

struct AcceptorThread {
    listening: Listening,
    secret: Credentials,
    shared: Arc<Shared>,
    /// Oldest first.
    pending: VecDeque<PendingClient>,
}

impl AcceptorThread {
    fn run(mut self) {
        while !self.shared.is_closed.load(SeqCst) {
            let is_open = self.shared.is_open.load(SeqCst);
            let deadline = self
                .pending
                .front()
                .map_or_else(|| Instant::now() + 1000 * AUTH_TIMEOUT, |first| first.deadline);
            let streams = self.pending.iter().map(|client| &client.stream.socket);
            let listeners = self.listening.sockets.iter().filter(|_| is_open);
            let own = [&self.shared.eventfd.0].into_iter().chain(listeners);
            let mut ready =
                wait(streams.chain(own), PollFlags::IN, deadline).unwrap_or_default().into_iter();
            self.shared.eventfd.silence();
            let (secret, shared, now) = (&self.secret, &self.shared, Instant::now());
            self.pending.retain_mut(|client| {
                let goes_on =
                    ready.next() != Some(true) || client.on_readable(secret, shared).is_ok();
                goes_on && client.expect.is_some() && now < client.deadline
            });
            if is_open {
                self.accept();
            }
        }
    }

    /// A few at a time, so that those who are let in are read before they are pushed out.
    fn accept(&mut self) {
        for _ in 0..MAX_PENDING / 8 {
            let deadline = Instant::now() + AUTH_TIMEOUT;
            let send_opening = |mut stream: Stream| {
                let nonce = crate::sys::random().map_err(io::Error::other)?;
                stream.send(&opening(&nonce), Instant::now())?;
                Ok(PendingClient { stream, expect: Some(Expect::Opening(nonce)), deadline })
            };
            match self.listening.accept().and_then(send_opening) {
                Ok(client) => self.pending.push_back(client),
                Err(error)
                    if matches!(
                        Errno::from_io_error(&error),
                        Some(Errno::MFILE | Errno::NFILE)
                    ) =>
                {
                    tracing::warn!("keeping a client waiting: {error}; raise `ulimit -n`");
                    return std::thread::sleep(Duration::from_millis(100));
                }
                Err(_) => return,
            }
            if self.pending.len() > MAX_PENDING {
                let is_unauthenticated = |client: &PendingClient| {
                    !matches!(client.expect, Some(Expect::WorkerAddress(..)))
                };
                self.pending.remove(self.pending.iter().position(is_unauthenticated).unwrap_or(0));
            }
        }
    }
}

impl PendingClient {
    /// Answers what has come. The answers are so short that they never wait for room.
    fn on_readable(&mut self, secret: &Credentials, shared: &Shared) -> io::Result<()> {
        let most = |expect: &Expect| {
            if matches!(expect, Expect::WorkerAddress(..)) {
                MAX_WORKER_ADDRESS
            } else {
                MAX_OPENING
            }
        };
        while let Some(message) = self
            .expect
            .as_ref()
            .map(|expect| self.stream.try_receive(most(expect)))
            .transpose()?
            .flatten()
        {
            let (answer, next) = match self.expect.take() {
                Some(Expect::Opening(own)) => {
                    let theirs = read_opening(&message).map_err(io::Error::other)?;
                    let session = Session::new(&secret.key, &own, &theirs);
                    self.expect = Some(Expect::Proof(session));
                    continue;
                }
                Some(Expect::Proof(..)) if secret.check_user(&self.stream).is_err() => {
                    (Vec::new(), None)
                }
                Some(Expect::Proof(session)) => assign_core(&message, session, shared)?,
                Some(Expect::WorkerAddress(session, assignment)) => {
                    let answer = enqueue_client(&message, (session, secret), assignment);
                    (answer.ok_or(io::ErrorKind::InvalidData)?, None)
                }
                None => break,
            };
            self.expect = next;
            self.stream.send(&answer, Instant::now())?;
        }
        Ok(())
    }
}

/// Welcomes one who has the key to the shard that it asks for, or else to the core with the fewest
/// clients.
fn assign_core(
    message: &[u8],
    mut session: Session,
    shared: &Shared,
) -> io::Result<(Vec<u8>, Option<Expect>)> {
    let Some(number) = session.open::<Option<u64>>(message) else { return Ok((Vec::new(), None)) };
    let acceptor = shared
        .acceptors()
        .iter()
        .filter_map(Weak::upgrade)
        .filter(|acceptor| acceptor.shard.zip(number).is_none_or(|(shard, it)| shard.owns(it)))
        .min_by_key(|acceptor| Arc::strong_count(&acceptor.clients));
    let Some(acceptor) = acceptor else {
        return Ok((session.seal(&Err::<Welcome, _>("it is draining or has closed")), None));
    };
    let ((share, public_key), shard) = (KeyShare::new()?, acceptor.shard.unwrap_or(Shard::WHOLE));
    let welcome = Welcome { address: acceptor.address.get(), shard, public_key };
    let answer = session.seal(&Ok::<_, &str>(&welcome));
    let assignment = Assignment {
        address: welcome.address.into(),
        token: acceptor.clients.clone(),
        acceptor: Arc::downgrade(&acceptor),
        share: share.into(),
    };
    Ok((answer, Some(Expect::WorkerAddress(session, assignment))))
}

/// Tells the core of its client, and only then the client of its name.
fn enqueue_client(
    message: &[u8],
    (mut session, secret): (Session, &Credentials),
    Assignment { acceptor, address, token, share }: Assignment,
) -> Option<Vec<u8>> {
    let Introduction { address: peer_address, name: alias, public_key } = session.open(message)?;
    let (acceptor, key) = (acceptor.upgrade()?, share.agree(&public_key, secret).ok()?);
    let (name, fabric) = (fresh_name(), address.choose(&peer_address)?);
    let title = format!("a client on {}", peer_address.host.escape_debug()).into();
    acceptor
        .queue
        .send(Contact {
            name,
            alias: Name(alias),
            address: peer_address.into(),
            key: key.into(),
            fabric: Some(fabric),
            role: Role::External { title, token: Some(token) },
        })
        .ok()?;
    Some(session.seal(&name.0))
}
