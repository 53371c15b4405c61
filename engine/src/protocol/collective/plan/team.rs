//! The members of a group that run one algorithm together, numbered from 0 in the group's order.

use super::Member;
use crate::names::Rank;
use crate::protocol::collective::layout::Layout;

#[derive(Clone, Copy)]
enum Pick {
    /// Every member from this one on.
    From(usize),
    Host(usize),
    /// The member at `place` on each host, but on one host that at another place.
    Across {
        place: usize,
        but: (usize, usize),
    },
}

#[derive(Clone, Copy)]
pub(super) struct Team<'a> {
    pub size: usize,
    pub me: usize,
    layout: &'a Layout,
    pick: Pick,
}

impl Team<'_> {
    pub fn rank(&self, number: usize) -> Rank {
        let member = match self.pick {
            Pick::From(first) => first + number,
            Pick::Host(host) => self.layout.member(host, number),
            Pick::Across { but: (host, place), .. } if host == number => {
                self.layout.member(host, place)
            }
            Pick::Across { place, .. } => self.layout.member(number, place),
        };
        self.layout.ranks[member]
    }

    /// The member so many places on, round the end.
    pub fn after(&self, places: usize) -> usize {
        (self.me + places) % self.size
    }

    /// `places` is at most the size.
    pub fn before(&self, places: usize) -> usize {
        self.after(self.size - places)
    }

    /// The powers of two below the size.
    pub fn distances(&self) -> impl DoubleEndedIterator<Item = usize> + use<> {
        (0..self.size.next_power_of_two().trailing_zeros()).map(|bit| 1 << bit)
    }
}

impl<'a> Member<'a> {
    pub(super) fn everyone(self) -> Team<'a> {
        self.everyone_from(0)
    }

    /// This member is not before `first`.
    pub(super) fn everyone_from(self, first: usize) -> Team<'a> {
        let Member { layout, me, .. } = self;
        Team { size: layout.size() - first, me: me - first, layout, pick: Pick::From(first) }
    }

    pub(super) fn host(self) -> Team<'a> {
        let (layout, (host, me)) = (self.layout, self.layout.seat(self.me));
        Team {
            size: layout.start(host + 1) - layout.start(host),
            me,
            layout,
            pick: Pick::Host(host),
        }
    }

    /// The place of the member that speaks for this host: `root` on its own, and else the first.
    pub(super) fn leader(self, root: usize) -> usize {
        let (host, place) = self.layout.seat(root);
        if host == self.layout.seat(self.me).0 { place } else { 0 }
    }

    /// One member of each host, if this member is one of them.
    pub(super) fn leaders(self, root: usize) -> Option<Team<'a>> {
        let pick = Pick::Across { place: 0, but: self.layout.seat(root) };
        (self.host().me == self.leader(root)).then(|| self.across(pick))
    }

    /// Those with this member's place, on hosts that have equally many.
    pub(super) fn counterparts(self) -> Team<'a> {
        let seat = self.layout.seat(self.me);
        self.across(Pick::Across { place: seat.1, but: seat })
    }

    fn across(self, pick: Pick) -> Team<'a> {
        let layout = self.layout;
        Team { size: layout.hosts(), me: layout.seat(self.me).0, layout, pick }
    }
}
