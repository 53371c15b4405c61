//! A group, and all that is started in it.

use std::sync::Arc;

use pyo3::prelude::*;
use spinwire::lowlevel::{self, Type};
use spinwire::{Member, Rank, Tag, Tags};

use crate::collectives::{self, Counts, Description};
use crate::error::{OrRaise, invalid};
use crate::memory::Memory;
use crate::requests::Status;
use crate::sharing::{Dropped, Shared, State};

type Any<'py> = Bound<'py, PyAny>;

#[pyclass(frozen)]
pub struct Group {
    shared: Arc<Shared>,
    key: usize,
    #[pyo3(get)]
    index: usize,
    #[pyo3(get)]
    members: Vec<u32>,
}

impl Group {
    pub fn new(
        shared: &Arc<Shared>,
        groups: &mut slab::Slab<spinwire::Group>,
        group: spinwire::Group,
    ) -> Group {
        let (index, members) = (group.index(), group.members().iter().map(|rank| rank.0).collect());
        Group { shared: shared.clone(), key: groups.insert(group), index, members }
    }

    fn member(&self, py: Python<'_>, index: i64) -> PyResult<usize> {
        usize::try_from(index).ok().filter(|&it| it < self.members.len()).ok_or_else(|| {
            invalid(
                py,
                format!(
                    "there is no member {index}: the group's are 0 to {}",
                    self.members.len() - 1
                ),
            )
        })
    }

    fn wanted(
        &self,
        py: Python<'_>,
        source: Option<i64>,
        tag: Option<u64>,
    ) -> PyResult<(Member, Tags)> {
        let source = source.map(|it| self.member(py, it)).transpose()?;
        Ok((
            source.map_or(Member::Any, Member::Index),
            tag.map_or(Tags::Any, |tag| Tag(tag).into()),
        ))
    }
}

#[pymethods]
impl Group {
    fn send<'py>(&self, blocks: bool, data: &Any<'py>, to: i64, tag: u64) -> PyResult<Any<'py>> {
        let (to, memory) =
            ((self.member(data.py(), to)?.into(), Tag(tag)), Memory::of(data, false)?);
        self.shared.run(data.py(), blocks, |State { core, groups, requests, .. }| {
            requests.send(core, &groups[self.key], to, memory)
        })
    }

    fn recv<'py>(
        &self,
        blocks: bool,
        out: &Any<'py>,
        source: Option<i64>,
        tag: Option<u64>,
    ) -> PyResult<Any<'py>> {
        let (from, memory) = (self.wanted(out.py(), source, tag)?, Memory::of(out, true)?);
        self.shared.run(out.py(), blocks, |State { core, groups, requests, .. }| {
            requests.receive(core, &groups[self.key], from, memory)
        })
    }

    fn probe(
        &self,
        py: Python<'_>,
        waits: bool,
        source: Option<i64>,
        tag: Option<u64>,
    ) -> PyResult<Option<Status>> {
        let wanted = self.wanted(py, source, tag)?;
        self.shared.retry(py, |core, groups| {
            lowlevel::probe_as(core, &groups[self.key], wanted, Type::of::<u8>(), waits)
                .map(|it| it.map(Status::from))
        })
    }

    #[pyo3(signature = (blocks, kind, input, output, op = None, root = 0, counts = None))]
    #[allow(clippy::too_many_arguments, reason = "a tuple would cost each call")]
    fn collective<'py>(
        &self,
        blocks: bool,
        kind: usize,
        input: &Any<'py>,
        output: &Any<'py>,
        op: Option<&str>,
        root: i64,
        counts: Counts,
    ) -> PyResult<Any<'py>> {
        let keeps = kind == collectives::BROADCAST && root == self.index as i64;
        let (py, (buffers, is_in_place)) =
            (input.py(), collectives::buffers(input, output, keeps)?);
        let root = Rank(self.members[self.member(py, root)?]);
        let description =
            Description::new(py, (self.key, kind, op), (root, counts), (&buffers, is_in_place))?;
        self.shared.run(py, blocks, |State { core, groups, requests, .. }| {
            requests.collective(core, &groups[self.key], description, buffers)
        })
    }

    /// A group of these ranks of the job, each of which makes it with the same label before any uses it.
    fn labelled(&self, py: Python<'_>, members: Vec<u32>, label: u64) -> PyResult<Group> {
        let members = Vec::from_iter(members.into_iter().map(Rank));
        let made = self.shared.enter(py, |State { core, groups, .. }| {
            lowlevel::labelled_group(core, &members, label)
                .map(|it| Group::new(&self.shared, groups, it))
        });
        made?.or_raise(py)
    }

    fn revoke(&self, py: Python<'_>) -> PyResult<()> {
        self.shared
            .enter(py, |State { core, groups, .. }| groups[self.key].revoke(core))?
            .or_raise(py)
    }

    fn shrink(&self, py: Python<'_>) -> PyResult<Group> {
        self.shared.retry(py, |core, groups| {
            groups[self.key].shrink(core).map(|it| Group::new(&self.shared, groups, it))
        })
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.shared.release(Dropped::Group(self.key));
    }
}
