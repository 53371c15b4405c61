//! A hash index over numbered entries that keeps equal keys in the order they came.
//!
//! Each bucket is a doubly linked list, so adding and removing cost a few stores. The index holds
//! no keys: its user checks the entries that [`Chains::candidates`] yields.

use super::{Reserve, Reserved};

const NONE: u32 = u32::MAX;

#[derive(Clone, Copy, Default)]
struct Link {
    previous: u32,
    next: u32,
    hash: u32,
}

#[derive(Clone, Copy)]
struct Bucket {
    first: u32,
    last: u32,
}

const EMPTY: Bucket = Bucket { first: NONE, last: NONE };

pub(crate) struct Chains {
    links: Vec<Link>,
    /// A power of two of them, and no fewer than there are entries.
    buckets: Vec<Bucket>,
    len: usize,
}

impl Default for Chains {
    fn default() -> Chains {
        Chains { links: Vec::new(), buckets: vec![EMPTY; 256], len: 0 }
    }
}

impl Reserve for Chains {
    fn reserve_total(&mut self, total: usize) -> Reserved {
        self.links.reserve_total(total)?;
        self.buckets.reserve_total(total.next_power_of_two())
    }
}

impl Chains {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    fn bucket(&mut self, hash: u32) -> &mut Bucket {
        let mask = self.buckets.len() - 1;
        &mut self.buckets[hash as usize & mask]
    }

    /// Adds an entry that is not in the index, after all others.
    #[inline]
    pub fn push(&mut self, entry: usize, hash: u32) {
        if entry >= self.links.len() {
            self.links.resize(entry + 1, Link::default());
        }
        if self.len == self.buckets.len() {
            self.double();
        }
        self.len += 1;
        self.link(entry as u32, hash);
    }

    #[inline]
    fn link(&mut self, entry: u32, hash: u32) {
        let previous = std::mem::replace(&mut self.bucket(hash).last, entry);
        self.links[entry as usize] = Link { previous, next: NONE, hash };
        match self.links.get_mut(previous as usize) {
            Some(link) => link.next = entry,
            None => self.bucket(hash).first = entry,
        }
    }

    /// Splits each bucket in two, keeping the order within it.
    #[cold]
    fn double(&mut self) {
        let before = self.buckets.len();
        self.buckets.resize(2 * before, EMPTY);
        for bucket in 0..before {
            let mut entry = std::mem::replace(&mut self.buckets[bucket], EMPTY).first;
            while let Some(&Link { next, hash, .. }) = self.links.get(entry as usize) {
                self.link(entry, hash);
                entry = next;
            }
        }
    }

    /// Takes out an entry that is in the index.
    #[inline]
    pub fn remove(&mut self, entry: usize) {
        let Link { previous, next, hash } = self.links[entry];
        match self.links.get_mut(previous as usize) {
            Some(link) => link.next = next,
            None => self.bucket(hash).first = next,
        }
        match self.links.get_mut(next as usize) {
            Some(link) => link.previous = previous,
            None => self.bucket(hash).last = previous,
        }
        self.len -= 1;
    }

    /// The entries with this hash, oldest first.
    #[inline]
    pub fn candidates(&self, hash: u32) -> impl Iterator<Item = usize> {
        let mut at = self.buckets[hash as usize & (self.buckets.len() - 1)].first;
        std::iter::from_fn(move || {
            loop {
                let link = self.links.get(at as usize)?;
                let entry = std::mem::replace(&mut at, link.next);
                if link.hash == hash {
                    return Some(entry as usize);
                }
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_keys_stay_in_order_through_growth_and_removal() {
        for seed in 0..20 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut chains, mut model) = (Chains::default(), Vec::new());
            for entry in 0..600 {
                let hash = random.u32(..40) * 7;
                chains.push(entry, hash);
                model.push((entry, hash));
                if random.u8(..3) == 0 {
                    chains.remove(model.remove(random.usize(..model.len())).0);
                }
                let expected = model.iter().filter(|known| known.1 == hash).map(|known| known.0);
                assert!(chains.candidates(hash).eq(expected), "seed {seed}");
            }
        }
    }
}
