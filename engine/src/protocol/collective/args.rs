//! What a rank asks of a collective, and the part of that which all ranks must agree on.
//!
//! ```text
//!           0      32     40       48   56       64
//!   shape = | root | kind | scalar | op | varies |
//! ```

use super::grid::Grid;
use crate::memory::MAX_AXES;
use crate::reduction::{Form, Method, Op, type_name};
use crate::wire::collective::CollectiveArgs;

const NO_OP: u8 = 0xff;
const CUSTOM_OP: u8 = 0xfe;

/// Its place in this list is its number on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Barrier,
    Broadcast,
    Reduce,
    Allreduce,
    Gather,
    Scatter,
    Allgather,
    Alltoall,
    ReduceScatter,
    Scan,
    ExclusiveScan,
    /// An allgather of colours and keys.
    Split,
    /// A barrier, with the list of members in its signature.
    Subgroup,
    /// A barrier that ends a group whose last collective has not been checked against everyone's.
    /// Its root is whoever let go of the group first.
    Close,
    Halo,
    /// An alltoall with the neighbours in a grid.
    Neighbours,
    /// A barrier.
    Dup,
    /// A barrier, with the grid in its signature.
    Cartesian,
    /// A barrier, with the bytes in an element in its signature.
    Window,
    /// The barriers of a window. No other may pass for the second, which lets members have slices.
    Fence,
    WithLocal,
}

const KINDS: [(Kind, &str); 21] = [
    (Kind::Barrier, "barrier"),
    (Kind::Broadcast, "broadcast"),
    (Kind::Reduce, "reduce"),
    (Kind::Allreduce, "allreduce"),
    (Kind::Gather, "gather"),
    (Kind::Scatter, "scatter"),
    (Kind::Allgather, "allgather"),
    (Kind::Alltoall, "alltoall"),
    (Kind::ReduceScatter, "reduce_scatter"),
    (Kind::Scan, "scan"),
    (Kind::ExclusiveScan, "exclusive_scan"),
    (Kind::Split, "split"),
    (Kind::Subgroup, "subgroup"),
    (Kind::Close, "close"),
    (Kind::Halo, "halo"),
    (Kind::Neighbours, "neighbour_alltoall"),
    (Kind::Dup, "dup"),
    (Kind::Cartesian, "cartesian"),
    (Kind::Window, "window"),
    (Kind::Fence, "fence"),
    (Kind::WithLocal, "with_local"),
];

/// A collective, without its buffers.
#[derive(Clone, Copy)]
pub(crate) struct Order<'a> {
    pub kind: Kind,
    /// Its rank in the job.
    pub root: u32,
    pub form: Form,
    pub method: Method<'a>,
    pub irregular: Option<Irregular<'a>>,
}

/// What a plan depends on that is more than a few numbers.
#[derive(Clone, Copy, Default)]
pub(crate) struct Irregular<'a> {
    /// The elements for each rank. For an alltoall, those sent and then those received.
    pub counts: Option<[&'a [usize]; 2]>,
    /// The element at which each block starts, in the input and in the output.
    pub displacements: [Option<&'a [usize]>; 2],
    pub grid: Option<&'a Grid>,
    pub halo: Option<&'a HaloShape>,
}

/// A member's array, with its ghost layers. Axes that it does not have come last, with an extent of 1.
#[derive(Clone, Copy)]
pub(crate) struct HaloShape {
    pub shape: [usize; MAX_AXES],
    pub widths: [usize; MAX_AXES],
    pub has_corners: bool,
}

/// The bytes in a collective's buffers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Lengths {
    /// `None` if the collective is in place.
    pub input: Option<usize>,
    pub output: usize,
}

impl Lengths {
    pub const NONE: Lengths = Lengths { input: None, output: 0 };
}

impl<'a> Order<'a> {
    #[inline]
    pub fn new(kind: Kind, form: Form) -> Self {
        Order { kind, root: 0, form, method: Method::None, irregular: None }
    }

    #[inline(always)]
    pub(super) fn counts(&self) -> Option<[&'a [usize]; 2]> {
        self.irregular.as_ref()?.counts
    }

    #[inline(always)]
    pub(super) fn displacements(&self) -> [Option<&'a [usize]>; 2] {
        self.irregular.as_ref().map_or([None; 2], |irregular| irregular.displacements)
    }

    /// The name of its method.
    pub(super) fn name(&self) -> String {
        format!("{}{}", KINDS[self.kind as usize].1, if self.counts().is_some() { "v" } else { "" })
    }

    #[inline(always)]
    pub(super) fn shape(&self) -> u64 {
        let op = match self.method {
            Method::None => NO_OP,
            Method::Builtin(op, _) => op as u8,
            Method::Custom(..) => CUSTOM_OP,
        };
        let varies = self.counts().is_some() || !matches!(self.displacements(), [None, None]);
        let high = [self.kind as u8, self.form.scalar, op, varies.into()];
        u64::from(self.root) | u64::from(u32::from_le_bytes(high)) << 32
    }
}

/// The last step of SplitMix64, over two words.
#[inline]
pub(super) fn mix(a: u64, b: u64) -> u64 {
    let x = a.rotate_left(23).wrapping_add(b).wrapping_add(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}

/// Stands for a list in a signature, in the place of the root.
pub(crate) fn fingerprint(list: impl Iterator<Item = u64>) -> u32 {
    list.fold(0, mix) as u32
}

impl CollectiveArgs {
    /// The kind, scalar, operation and whether counts vary.
    fn parts(self) -> [u8; 4] {
        ((self.shape >> 32) as u32).to_le_bytes()
    }

    fn kind(self) -> Option<(Kind, &'static str)> {
        KINDS.get(usize::from(self.parts()[0])).copied()
    }

    /// Who ended the group, if that is what this collective does.
    #[inline]
    pub(super) fn closer(self) -> Option<u32> {
        (self.parts()[0] == Kind::Close as u8).then_some(self.shape as u32)
    }

    #[inline]
    pub(super) fn agrees_with(self, other: CollectiveArgs) -> bool {
        self == other || (self.closer().is_some() && other.closer().is_some())
    }

    /// Whether a rank that finishes this collective knows that every other has made the same.
    pub(super) fn checks_everyone(self) -> bool {
        use Kind::*;
        match self.kind() {
            Some((
                Broadcast | Reduce | Gather | Scatter | Scan | ExclusiveScan | Halo | Neighbours,
                _,
            )) => false,
            Some((Alltoall, _)) => self.parts()[3] == 0,
            _ => true,
        }
    }

    pub(super) fn hash(self) -> u32 {
        mix(mix(self.count, self.shape), u64::from(self.width) << 16 | u64::from(self.name)) as u32
    }

    /// The collective, much as a program would write it.
    pub(crate) fn describe(self) -> String {
        use Kind::*;
        let ([_, scalar, op, varies], root, count) = (self.parts(), self.shape as u32, self.count);
        let Some((kind, name)) = self.kind() else { return "an unknown collective".into() };
        let element = type_name(Form { scalar, width: self.width as usize });
        let mut arguments = vec![match (kind, varies != 0) {
            (Barrier | Split | Close | Dup | Fence | WithLocal, _) => return name.into(),
            (Window, _) => return format!("a window with elements of {root} bytes"),
            (Cartesian, _) => return format!("{name}(a grid with checksum {root:08x})"),
            (Halo, _) => {
                let corners = if count % 2 == 1 { "_with_corners" } else { "" };
                return format!(
                    "{name}{corners}({element}, widths with checksum {:03x})",
                    count / 2
                );
            }
            (Neighbours, false) => format!("{count} {element} a neighbour"),
            (Subgroup, _) => return format!("{name}(a list with checksum {root:08x})"),
            (Gather | Scatter | Alltoall | Neighbours, true) => element,
            (_, true) => format!("{count} {element} in all, counts with checksum {root:08x}"),
            (Gather | Scatter | Allgather | Alltoall | ReduceScatter, _) => {
                format!("{count} {element} a rank")
            }
            _ => format!("{count} {element}"),
        }];
        arguments.extend(Op::ALL.get(usize::from(op)).map(|op| format!("{op:?}")));
        arguments.extend(
            (op == CUSTOM_OP)
                .then(|| format!("a custom operation whose name has checksum {:04x}", self.name)),
        );
        if matches!(kind, Broadcast | Reduce | Gather | Scatter) {
            arguments.push(format!("root {root}"));
        }
        format!("{name}{}({})", if varies != 0 { "v" } else { "" }, arguments.join(", "))
    }
}
