//! Trading edge rows with the two neighbours, in buffers that are used again and again.

use spinwire::{Buffer, Core, Rank, Request, Result, Tag};

use crate::slab::Slab;

const EDGE: Tag = Tag(0);

pub struct Halo<'a> {
    slab: &'a Slab,
    spare: Vec<Buffer>,
    /// Each with the row that it fills, if it is a receive.
    requests: Vec<(Request, Option<usize>)>,
}

impl<'a> Halo<'a> {
    pub fn new(slab: &'a Slab) -> Result<Self> {
        let spare = (0..4).map(|_| Buffer::zeroed(slab.side * size_of::<f64>()));
        Ok(Halo { slab, spare: spare.collect::<Result<_>>()?, requests: Vec::with_capacity(4) })
    }

    pub fn start(&mut self, core: &mut Core, vector: &[f64]) {
        let (last, [above, below]) = (self.slab.rows.len(), self.slab.neighbours);
        above.into_iter().for_each(|rank| self.trade(core, rank, &vector[self.slab.row(1)], 0));
        below
            .into_iter()
            .for_each(|rank| self.trade(core, rank, &vector[self.slab.row(last)], last + 1));
    }

    fn trade(&mut self, core: &mut Core, rank: Rank, edge: &[f64], into: usize) {
        let [mut outgoing, incoming] = [(); 2].map(|()| self.spare.pop().unwrap_or_default());
        for (bytes, value) in outgoing.as_chunks_mut().0.iter_mut().zip(edge) {
            *bytes = value.to_ne_bytes();
        }
        self.requests.push((core.irecv(rank, EDGE, incoming), Some(into)));
        self.requests.push((core.isend(rank, EDGE, outgoing), None));
    }

    pub fn finish(&mut self, core: &mut Core, vector: &mut [f64]) -> Result<()> {
        for (request, into) in self.requests.drain(..) {
            let (_, buffer) = core.wait(request).into_result()?;
            if let Some(row) = into {
                for (value, bytes) in
                    vector[self.slab.row(row)].iter_mut().zip(buffer.as_chunks().0)
                {
                    *value = f64::from_ne_bytes(*bytes);
                }
            }
            self.spare.push(buffer);
        }
        Ok(())
    }
}
