//! Moving a link to another path, and back: what a network does with the choices of its [`Paths`].

use std::io;
use std::net::SocketAddr;

use arrayvec::ArrayVec;

use super::Net;
use super::connection::{Connection, Phase, stage_handshake};
use super::driver::{Driver, Path};
use super::paths::{Candidate, Cause, MOST_PATHS, Move, Paths};
use crate::config::Encrypt;
use crate::counters::Counter;
use crate::names::{FabricKind, Peer};
use crate::transport::address::{SpareAddress, TransportAddress};
use crate::transport::table::PeerTable;
use crate::wire::datagram::MIN_DATAGRAM;
use crate::wire::handshake::{Handshake, PathMessage, Rail, Rails};

impl Net {
    /// Adds a driver for links to move to. Its datagrams are no longer than this network's.
    pub fn add_spare(&mut self, driver: Box<dyn Driver>) -> io::Result<()> {
        self.spares.add(driver)
    }

    pub fn address(&self) -> TransportAddress {
        TransportAddress {
            spares: self.spares.drivers().map(SpareAddress::of).collect(),
            ..TransportAddress::of(&*self.driver)
        }
    }

    /// The paths to `peer`, of which `first` is that between the networks' own drivers. `None` if there
    /// is no other.
    pub(super) fn open_paths(
        &mut self,
        peer: Peer,
        first: Result<Path, String>,
        table: &PeerTable,
    ) -> Option<Box<Paths>> {
        let theirs = table.address(peer).on(self.properties.kind).as_ref().ok()?;
        if self.properties.kind != FabricKind::Verbs
            || (self.spares.is_empty() && theirs.spares.is_empty())
        {
            return None;
        }
        // A service that would be encrypted on UDP must not come to use it in the clear.
        let allows_udp = table.member(peer).is_some()
            || self.encrypt != Encrypt::Auto
            || self
                .connections
                .get(peer)
                .and_then(Connection::link)
                .is_some_and(|it| it.is_sealed());
        let ends = [(self.properties.kind, &theirs.reach, &theirs.bytes, usize::MAX)].into_iter();
        let spares = theirs
            .spares
            .iter()
            .map(|it| (it.kind(), &it.reach, &it.bytes, it.max_datagram.into()));
        let ends = Vec::from_iter(Rail::ALL.into_iter().zip(ends.chain(spares)));
        let mut pairs =
            Vec::from_iter(Rail::ALL[..=self.spares.drivers().count()].iter().flat_map(|&own| {
                ends.iter().map(move |&(theirs, end)| (Rails { own, theirs }, end))
            }));
        // Both ends must rank them alike, or they would keep following each other.
        let is_lower = table.is_lower_end(peer);
        pairs.sort_by_key(|&(Rails { own, theirs }, (kind, ..))| {
            (
                kind == FabricKind::Udp,
                own.max(theirs),
                own.min(theirs),
                if is_lower { own } else { theirs },
            )
        });
        let (mut all, mut first) = (ArrayVec::<_, MOST_PATHS>::new(), Some(first));
        for (rails, (kind, reach, address, longest)) in pairs {
            let driver = self.spares.driver(rails.own, &mut *self.driver);
            let own = driver.properties();
            let longest = longest.min(own.max_datagram).max(MIN_DATAGRAM);
            let sizes = [own.safe_datagram.min(longest), longest];
            if let Some(first) = first.take() {
                all.push(Candidate::new(rails, first, sizes, false));
            } else if own.kind == kind
                && (allows_udp || kind != FabricKind::Udp)
                && !all.is_full()
                && (reach.is_empty() || driver.reach().iter().any(|place| reach.contains(place)))
                && let Ok(path) = driver.open_path(address)
            {
                all.push(Candidate::new(
                    rails,
                    Ok(path),
                    sizes,
                    kind == FabricKind::Udp && all.len() > 1,
                ));
            }
        }
        (all.len() > 1).then(|| Box::new(Paths::new(all)))
    }

    /// The paths of a connection, which are opened when they are first needed.
    fn paths(&mut self, peer: Peer, table: &PeerTable) -> Option<&mut Paths> {
        let connection = self.connections.touch(peer)?;
        if !std::mem::replace(&mut connection.has_sought_paths, true) {
            let first = connection.path;
            let paths = self.open_paths(peer, Ok(first), table);
            self.connections.get(peer)?.paths = paths;
        }
        self.connections.get(peer)?.paths.as_deref_mut()
    }

    /// Starts to look for a path to `peer` that answers.
    #[cold]
    pub(super) fn search(&mut self, peer: Peer, for_silence: bool, table: &PeerTable) {
        let now = self.now;
        if self.paths(peer, table).is_some_and(|paths| paths.search(now, for_silence))
            && let Some(paths) = self.connections.get(peer).and_then(|it| it.paths.as_ref())
        {
            for Candidate { rails, path, .. } in &paths.all {
                path.iter()
                    .for_each(|&path| self.spares.driver(rails.own, &mut *self.driver).doubt(path));
            }
        }
    }

    /// Takes in that a port of this core's may have gone down or come up.
    #[cold]
    pub(super) fn check_rails(&mut self, table: &PeerTable) {
        let mut drivers = [&*self.driver].into_iter().chain(self.spares.drivers());
        let down = Rail::ALL.map(|_| drivers.next().is_some_and(Driver::is_down));
        drop(drivers);
        if std::mem::replace(&mut self.down, down) == down {
            return;
        }
        let now = self.now;
        for peer in (0..self.connections.all.len()).map(Peer) {
            let Some(connection) = self.connections.get(peer) else { continue };
            if down[connection.rail().index()] {
                self.search(peer, false, table);
            } else if let Some(paths) = &mut connection.paths {
                paths.hurry(now);
                self.connections.touch(peer);
            }
        }
    }

    /// [`Connection::transmit`] for one that has [`Paths`].
    #[cold]
    pub(super) fn transmit_on_paths(
        connection: &mut Connection,
        mut way: super::connection::Way<'_>,
        spares: &mut super::spares::Spares,
    ) -> bool {
        let (is_silent, terms) = (connection.is_silent(), connection.terms(&way));
        let is_over = matches!(connection.phase, Phase::Closed(_));
        let Some(paths) = &mut connection.paths else { return true };
        if is_over {
            paths.stop();
        }
        let (peer, table) = (way.peer, way.table);
        paths.transmit(way.now, is_silent, |rails, path, message| {
            let is_hello = matches!(message, PathMessage::Probe(_));
            let handshake = Handshake { is_hello, on_path: Some((rails, message)), ..terms };
            let sealed = table.seal_handshake(peer, |from, to| Handshake { from, to, ..handshake });
            spares.send_on(Some(rails.own), way.driver, |driver| {
                stage_handshake(driver, path, &sealed)
            });
        });
        let (rail, path) = (paths.current().rails.own, paths.current().path.as_ref().ok().copied());
        let is_sent = connection.transmit_handshake(&mut way);
        let Some(link) = connection.link() else { return is_sent };
        let send = |driver: &mut dyn Driver| {
            link.transmit(
                way.now,
                (driver, path.unwrap_or(Path::NONE)),
                way.retry_limit,
                way.counters,
            )
        };
        // With no path its timers must run all the same.
        spares.send_on(path.map(|_| rail), way.driver, send) && is_sent
    }

    /// Takes what a handshake says about its path.
    #[cold]
    pub(super) fn on_path_message(
        &mut self,
        peer: Peer,
        (rails, message): (Rails, PathMessage),
        origin: Option<SocketAddr>,
        table: &PeerTable,
    ) -> Option<()> {
        let (now, down, is_silent) = (self.now, self.down, self.connections.get(peer)?.is_silent());
        let paths = self.paths(peer, table)?;
        let at = paths.find(rails)?;
        let path = paths.all[at].path.clone().ok()?;
        let moved = paths.on_message((at, message), (now, is_silent), |rail| down[rail.index()]);
        if let Some(origin) = origin {
            let (driver, is_probe) = (
                self.spares.driver(rails.own, &mut *self.driver),
                matches!(message, PathMessage::Probe(_)),
            );
            if is_probe {
                driver.doubt(path);
            }
            driver.on_received(path, origin, !is_probe);
        }
        self.on_move(peer, moved?, table)
    }

    fn on_move(&mut self, peer: Peer, Move { from, cause }: Move, table: &PeerTable) -> Option<()> {
        let connection = self.connections.all[peer].as_deref_mut()?;
        let paths = connection.paths.as_ref()?;
        let [old, new] = [&paths.all[from], paths.current()];
        let [was, is] = [old, new].map(|it| Net::describe(&mut self.spares, &mut *self.driver, it));
        self.spares.count_move(old.rails.own, new.rails.own);
        // The driver has warned of that.
        let was_down = self.down[old.rails.own.index()];
        if old.rails.own == Rail::FIRST && cause != Cause::BetterPath {
            // A card that has stopped would keep the blocks that the link needs.
            self.driver.doubt_sends();
        }
        let is_back = paths.find(new.rails) < Some(from);
        let (own, title, sizes) = (table.job.own, table.title(peer), new.sizes);
        match (is_back, cause) {
            (true, _) => {
                tracing::info!("rank {own}: the link to {title} is back on a better path ({is})")
            }
            // A dead port takes all of its links with it, and is worth one line.
            (false, Cause::Failure)
                if !was_down && !std::mem::replace(&mut self.has_warned, true) =>
            {
                tracing::warn!(
                    "rank {own}: the path to {title} does not answer ({was}), so the link moves to a spare ({is})"
                )
            }
            (false, _) => tracing::info!("rank {own}: the link to {title} moves to a spare ({is})"),
        }
        self.counters.bump(if is_back { Counter::Failbacks } else { Counter::Failovers });
        connection.is_on_spare = !paths.is_on_first();
        self.moved = self.moved + usize::from(connection.is_on_spare) - usize::from(from > 0);
        self.has_warned &= self.moved > 0;
        connection.link()?.on_new_path(sizes, cause == Cause::Failure || !is_back);
        Some(())
    }

    fn describe(
        spares: &mut super::spares::Spares,
        own: &mut dyn Driver,
        candidate: &Candidate,
    ) -> String {
        match &candidate.path {
            Ok(path) => spares.driver(candidate.rails.own, own).describe(*path),
            Err(reason) => reason.clone(),
        }
    }

    /// Both ends of the path that a peer has stopped answering on.
    pub(super) fn describe_silence(&mut self, peer: Peer) -> String {
        let Some(connection) = self.connections.get(peer) else { return String::new() };
        let Some(paths) = &connection.paths else { return self.driver.describe(connection.path) };
        Net::describe(&mut self.spares, &mut *self.driver, paths.current())
            + "; no other path answers either"
    }

    pub(super) fn close_paths(&mut self, connection: &Connection) {
        let Some(paths) = &connection.paths else { return self.driver.close_path(connection.path) };
        self.spares.count_move(connection.rail(), Rail::FIRST);
        self.moved -= usize::from(!paths.is_on_first());
        for Candidate { rails, path, .. } in &paths.all {
            let driver = self.spares.driver(rails.own, &mut *self.driver);
            path.iter().for_each(|&path| driver.close_path(path));
        }
    }
}
