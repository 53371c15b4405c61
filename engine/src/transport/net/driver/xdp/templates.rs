//! The header template of each path, from the kernel's routes and neighbours.
//!
//! A thread of its own asks for those. Until it has an answer, datagrams go through the kernel, and
//! that is what makes the kernel look for the neighbour. One goes through it every two seconds
//! after, so that the entry is kept up and a change is followed.

use std::io;
use std::net::SocketAddrV4;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use super::packet::Template;
use crate::sys::netlink::{self, Link};
use crate::sys::thread::spawn_quiet;
use crate::time::{MICROSECOND, MILLISECOND, Nanos, Time};
use crate::transport::net::driver::Path;

const FIRST_RETRY: Nanos = 500 * MICROSECOND;
const REFRESH: Nanos = 2000 * MILLISECOND;
/// Questions that may be open. Further ones are asked again later.
const DEPTH: usize = 256;

struct Entry {
    to: SocketAddrV4,
    template: Option<Template>,
    ask_at: Time,
    pause: Nanos,
}

pub(super) struct Templates {
    by_path: Vec<Option<Entry>>,
    questions: SyncSender<(Path, SocketAddrV4)>,
    answers: Receiver<(Path, SocketAddrV4, Option<Template>)>,
}

impl Templates {
    /// Without an address in `own`, the route chooses one. The thread ends once this is dropped.
    pub fn new(
        link: Link,
        own: SocketAddrV4,
        traffic_class: u8,
        cpus: Arc<[u32]>,
    ) -> io::Result<Templates> {
        let ((questions, asked), (answer, answers)) = (sync_channel(DEPTH), sync_channel(DEPTH));
        let resolve = move |to: SocketAddrV4| {
            let (from, hop) = netlink::route(link.index, *to.ip()).ok()?;
            let from = if own.ip().is_unspecified() { from } else { *own.ip() };
            let next = netlink::neighbour(link.index, hop).ok()?;
            Some(Template::new(
                (link.mac, SocketAddrV4::new(from, own.port())),
                (next, to),
                traffic_class,
            ))
        };
        spawn_quiet("spinwire-routes", cpus, move || {
            let _ = asked.iter().try_for_each(|(path, to)| answer.send((path, to, resolve(to))));
        })?;
        Ok(Templates { by_path: Vec::new(), questions, answers })
    }

    /// `None` if this datagram is to go through the kernel.
    #[inline]
    pub fn template(&mut self, path: Path, to: SocketAddrV4, now: Time) -> Option<&Template> {
        let at = path.0 as usize;
        let is_known =
            |entry: &Entry| entry.to == to && entry.template.is_some() && now < entry.ask_at;
        if !self.by_path.get(at).and_then(Option::as_ref).is_some_and(is_known)
            && self.ask(path, to, now)
        {
            return None;
        }
        self.by_path[at].as_ref()?.template.as_ref()
    }

    /// Returns whether it was time to.
    #[cold]
    fn ask(&mut self, path: Path, to: SocketAddrV4, now: Time) -> bool {
        self.take_answers(now);
        let at = path.0 as usize;
        self.by_path.resize_with(self.by_path.len().max(at + 1), || None);
        self.by_path[at].take_if(|entry| entry.to != to);
        let entry = self.by_path[at].get_or_insert(Entry {
            to,
            template: None,
            ask_at: now,
            pause: FIRST_RETRY,
        });
        let is_due = now >= entry.ask_at;
        if is_due {
            (entry.ask_at, entry.pause) = (now + entry.pause, REFRESH.min(2 * entry.pause));
            let _ = self.questions.try_send((path, to));
        }
        is_due
    }

    pub fn take_answers(&mut self, now: Time) {
        for (path, to, template) in self.answers.try_iter() {
            if let Some(entry) =
                self.by_path[path.0 as usize].as_mut().filter(|entry| entry.to == to)
            {
                if template.is_some() {
                    (entry.ask_at, entry.pause) = (now + REFRESH, REFRESH);
                } else if entry.template.is_some() {
                    (entry.ask_at, entry.pause) = (now, FIRST_RETRY);
                }
                entry.template = template;
            }
        }
    }
}
