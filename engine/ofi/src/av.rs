//! Address vectors. Both kinds number their addresses from 0.

use std::collections::{BTreeSet, HashMap};
use std::ffi::{c_char, c_int, c_void};

use spinwire::{Rank, lowlevel};

use crate::abi::*;
use crate::domain::{Domain, Object};
use crate::error::{Outcome, boundary, counting, logged, require, unsupported};
use crate::info::ADDRESS;
use crate::local::{copy_out, copy_text, slice};

table!(OBJECT = { close: close, bind: unsupported, control: unsupported, ops_open: unsupported });
table!(VECTOR = {
    insert: insert,
    insertsvc: unsupported,
    insertsym: unsupported,
    remove: remove,
    lookup: lookup,
    straddr: straddr,
});

type Av = Object<fid_av>;

#[derive(Default)]
pub struct AddressVector {
    entries: Vec<Option<(Rank, [u8; ADDRESS])>>,
    /// The lowest is used next.
    vacant: BTreeSet<usize>,
    numbers: HashMap<Rank, u64>,
}

impl AddressVector {
    #[inline(always)]
    fn entry(&self, number: u64) -> Outcome<&(Rank, [u8; ADDRESS])> {
        self.entries.get(number as usize).and_then(Option::as_ref).ok_or(libc::EINVAL)
    }

    #[inline(always)]
    pub fn rank(&self, number: u64) -> Outcome<Rank> {
        self.entry(number).map(|entry| entry.0)
    }

    pub fn number(&self, rank: Rank) -> Option<u64> {
        self.numbers.get(&rank).copied()
    }

    fn add(&mut self, rank: Rank, address: [u8; ADDRESS]) -> u64 {
        let at = self.vacant.pop_first().unwrap_or(self.entries.len());
        self.entries.resize(self.entries.len().max(at + 1), None);
        self.entries[at] = Some((rank, address));
        self.numbers.entry(rank).or_insert(at as u64);
        at as u64
    }
}

pub extern "C" fn open(
    domain: &Domain,
    attributes: &mut fi_av_attr,
    made: &mut *mut Av,
    context: *mut c_void,
) -> isize {
    boundary(|| {
        // It is neither shared nor asynchronous. The other flags are hints.
        require(
            attributes.name.is_null() && attributes.flags & (FI_COMPLETION | FI_READ) == 0,
            libc::ENOSYS,
        )?;
        if attributes.r#type == 0 {
            attributes.r#type = FI_AV_TABLE;
        }
        let index = domain.with(|state| state.vectors.insert(AddressVector::default()));
        let fid = fid { fclass: FI_CLASS_AV, context, ops: OBJECT.slot() };
        *made = Object::new(fid_av { fid, ops: VECTOR.slot() }, domain, index);
        Ok(())
    })
}

unsafe extern "C" fn close(av: *mut Av) -> isize {
    // SAFETY: the program closes it once.
    unsafe {
        Object::close(av, |state, index| {
            require(state.endpoint.vector != Some(index), libc::EBUSY)
                .map(|()| drop(state.vectors.remove(index)))
        })
    }
}

unsafe extern "C" fn insert(
    av: &Av,
    addresses: *const [u8; ADDRESS],
    count: usize,
    numbers: *mut u64,
    flags: u64,
    errors: *mut c_int,
) -> isize {
    counting(|| {
        require(flags & !(FI_MORE | FI_SYNC_ERR) == 0, FI_EBADFLAGS)?;
        let mut inserted = 0;
        // SAFETY: the program gives `count` addresses.
        for (at, address) in unsafe { slice(addresses, count) }.iter().enumerate() {
            let number = av.domain().with(|state| {
                let rank = lowlevel::add_peer(&mut state.core, address).map_err(logged)?;
                Ok(state.vectors[av.index].add(rank, *address))
            });
            inserted += usize::from(number.is_ok());
            // SAFETY: each of those that it gives has `count` places.
            unsafe {
                (!numbers.is_null())
                    .then(|| numbers.add(at).write(number.unwrap_or(FI_ADDR_NOTAVAIL)));
                (flags & FI_SYNC_ERR != 0).then(|| errors.add(at).write(number.err().unwrap_or(0)));
            }
        }
        Ok(inserted)
    })
}

unsafe extern "C" fn remove(av: &Av, numbers: *const u64, count: usize, flags: u64) -> isize {
    boundary(|| {
        require(flags == 0, FI_EBADFLAGS)?;
        av.domain().with(|state| {
            let vector = &mut state.vectors[av.index];
            // SAFETY: the program gives `count` of them.
            for &number in unsafe { slice(numbers, count) } {
                let rank = vector.rank(number)?;
                if vector.number(rank) == Some(number) {
                    vector.numbers.remove(&rank);
                }
                vector.entries[number as usize] = None;
                vector.vacant.insert(number as usize);
            }
            Ok(())
        })
    })
}

unsafe extern "C" fn lookup(av: &Av, number: u64, address: *mut u8, len: &mut usize) -> isize {
    boundary(|| {
        let (_, bytes) =
            av.domain().with(|state| state.vectors[av.index].entry(number).copied())?;
        // SAFETY: the program has room for `len` bytes.
        unsafe { copy_out(&bytes, address, len) };
        Ok(())
    })
}

/// The text may be logged, so it has only a hash of the address's secret.
unsafe extern "C" fn straddr(
    _: &Av,
    address: &[u8; ADDRESS],
    text: *mut c_char,
    len: &mut usize,
) -> *const c_char {
    use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
    let name = format!(
        "spinwire://{:08x}",
        BuildHasherDefault::<DefaultHasher>::new().hash_one(address) as u32
    );
    // SAFETY: the program has room for `len` bytes.
    unsafe { copy_text(name.as_bytes(), text, std::mem::replace(len, name.len() + 1)) };
    text
}
