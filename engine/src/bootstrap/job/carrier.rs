//! Joining through an allgather of the program's own.
//!
//! A round is two allgathers: a header from each process, and then its value, padded to the
//! longest.
//!
//! ```text
//!   header = | "spinwire", version, nonce | process | processes | length | proof of the key | zeroes |
//! ```
//!
//! Every process sees every header and value, so all of them fail in the same round, and none is
//! left waiting in the next.

use std::io;

use super::session::{MAX_REQUEST, Nonce, opening, read_opening};
use crate::config::{KEY, MAX_RANKS};
use crate::error::{Error, Result};
use crate::wire::encode;
use crate::wire::key::Key;

/// The same in every version, so that a mismatch can be told.
const HEADER: usize = 96;

type Allgather<'a> = &'a mut dyn FnMut(&[u8], &mut [u8]) -> io::Result<()>;
/// A process's index, the number of processes, the length of its value, and its proof.
type Fields = (u32, u32, u32, [u8; 16]);

pub(crate) struct Carrier<'a> {
    pub(super) process: u32,
    pub(super) processes: u32,
    allgather: Allgather<'a>,
}

impl<'a> Carrier<'a> {
    pub fn new(process: u32, processes: u32, allgather: Allgather<'a>) -> Result<Carrier<'a>> {
        let reason = "an exchange has from 1 to 16,777,216 processes, which are numbered from 0";
        // A wrong index alone shows in the headers, where the others see it too.
        let is_valid = (1..=MAX_RANKS).contains(&processes);
        is_valid.then_some(Carrier { process, processes, allgather }).ok_or(Error::invalid(reason))
    }

    /// Process 0's nonce and everyone's value, unless someone has a reason in place of one.
    pub(super) fn round(
        &mut self,
        secret: &Key,
        nonce: &Nonce,
        own: Result<Vec<u8>, String>,
    ) -> Result<(Nonce, Vec<Vec<u8>>), String> {
        let mut value = encode(&own);
        let fields: Fields =
            (self.process, self.processes, value.len() as u32, proof(secret, nonce));
        let mut header = opening(nonce);
        let opening_len = header.len();
        header.extend(encode(&fields));
        header.resize(HEADER, 0);

        let (mut nonces, mut longest, mut has_one_key) = (Vec::new(), 1, true);
        for (index, header) in (0..).zip(self.gather(&header)?.chunks(HEADER)) {
            let (opening, rest) = header.split_at(opening_len);
            let nonce = read_opening(opening).map_err(|why| format!("process {index}: {why}"))?;
            let (process, processes, len, theirs): Fields =
                postcard::from_bytes(rest).map_err(|_| malformed(index))?;
            if (process, processes) != (index, self.processes) {
                return Err(format!(
                    "the exchange has process {process} of {processes} in place {index} of {}",
                    self.processes
                ));
            } else if len as usize > MAX_REQUEST {
                return Err(malformed(index));
            }
            has_one_key &= theirs == proof(secret, &nonce);
            longest = longest.max(len as usize);
            nonces.push(nonce);
        }

        value.resize(longest, 0);
        let read = |(index, bytes)| {
            let value: Result<_, String> =
                postcard::from_bytes(bytes).map_err(|_| malformed(index))?;
            value.map_err(|why| format!("process {index}: {why}"))
        };
        let all = self.gather(&value)?;
        let values = (0..).zip(all.chunks(longest)).map(read).collect::<Result<_, _>>()?;
        has_one_key.then_some((nonces[0], values)).ok_or(format!("the processes differ in {KEY}"))
    }

    fn gather(&mut self, own: &[u8]) -> Result<Vec<u8>, String> {
        let len = own.len() * self.processes as usize;
        let mut all = <u8 as zerocopy::FromZeros>::new_vec_zeroed(len)
            .map_err(|_| format!("there is no memory for {len} bytes"))?;
        (self.allgather)(own, &mut all).map_err(|error| format!("the exchange failed: {error}"))?;
        Ok(all)
    }
}

fn proof(secret: &Key, nonce: &Nonce) -> [u8; 16] {
    let digest = secret.derive(b"carrier").digest(nonce);
    std::array::from_fn(|at| digest[at])
}

fn malformed(process: u32) -> String {
    format!("the exchange has garbled what process {process} gave it")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_what_the_programs_allgather_returns() {
        crate::tests::fuzz::fuzz(&[[0; HEADER + 16]], 0.1, |noise| {
            let mut noise = noise.iter();
            let mut allgather = |own: &[u8], all: &mut [u8]| {
                all.copy_from_slice(own);
                all.iter_mut().zip(&mut noise).for_each(|(byte, noise)| *byte ^= noise);
                Ok(())
            };
            let mut carrier = Carrier::new(0, 1, &mut allgather).unwrap();
            carrier.round(&Key::new(b"fuzz"), &[1; 16], Ok(vec![2; 9])).is_ok()
        });
    }
}
