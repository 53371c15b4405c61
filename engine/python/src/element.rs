//! What an array holds, and how that is reduced.

use spinwire::lowlevel::Type;
use spinwire::{Op, bf16, f16};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Signed,
    Unsigned,
    Float,
    BrainFloat,
    Complex,
    Bool,
    /// It can only be moved.
    Opaque,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Element {
    pub family: Family,
    pub width: usize,
}

impl Element {
    pub const BYTE: Element = Element { family: Family::Unsigned, width: 1 };

    /// From a format of Python's `struct` module. `None` if it holds Python objects.
    pub fn of_format(format: &[u8], width: usize) -> Option<Element> {
        let own_order = if cfg!(target_endian = "little") { b'<' } else { b'>' };
        let code = match format {
            [order, code @ ..] if [b'@', b'=', own_order].contains(order) => code,
            code => code,
        };
        let family = match code {
            [b'b' | b'h' | b'i' | b'l' | b'q' | b'n'] => Family::Signed,
            [b'B' | b'H' | b'I' | b'L' | b'Q' | b'N' | b'c'] => Family::Unsigned,
            [b'e' | b'f' | b'd'] => Family::Float,
            [b'Z', b'f' | b'd'] | [b'F' | b'D'] => Family::Complex,
            [b'?'] => Family::Bool,
            // The names of fields stand between colons.
            _ if code.split(|&it| it == b':').step_by(2).any(|it| it.contains(&b'O')) => {
                return None;
            }
            _ => Family::Opaque,
        };
        Some(Element { family, width: width.max(1) })
    }

    fn number(self) -> Option<Type> {
        Some(match (self.family, self.width) {
            (Family::Signed, 1) => Type::of::<i8>(),
            (Family::Signed, 2) => Type::of::<i16>(),
            (Family::Signed, 4) => Type::of::<i32>(),
            (Family::Signed, 8) => Type::of::<i64>(),
            (Family::Unsigned | Family::Bool, 1) => Type::of::<u8>(),
            (Family::Unsigned, 2) => Type::of::<u16>(),
            (Family::Unsigned, 4) => Type::of::<u32>(),
            (Family::Unsigned, 8) => Type::of::<u64>(),
            (Family::Float, 2) => Type::of::<f16>(),
            (Family::Float, 4) => Type::of::<f32>(),
            (Family::Float, 8) => Type::of::<f64>(),
            (Family::BrainFloat, 2) => Type::of::<bf16>(),
            (Family::Complex, 4) => Type::of::<[f16; 2]>(),
            (Family::Complex, 8) => Type::of::<[f32; 2]>(),
            (Family::Complex, 16) => Type::of::<[f64; 2]>(),
            _ => return None,
        })
    }

    pub fn to_type(self) -> Type {
        self.number().unwrap_or(Type::opaque(self.width))
    }

    /// The engine's operation for a name, or why there is none.
    pub fn operation(self, name: &str) -> Result<Op, String> {
        let op = match name {
            "sum" => Op::Sum,
            "prod" => Op::Product,
            "min" => Op::Min,
            "max" => Op::Max,
            "and" => Op::BitAnd,
            "or" => Op::BitOr,
            "xor" => Op::BitXor,
            _ => return Err(format!("op is {name:?}; give sum, prod, min, max, and, or or xor")),
        };
        match (self.family, op) {
            _ if self.number().is_none() => {
                Err("only numbers and booleans in this machine's byte order can be reduced".into())
            }
            (Family::Bool, Op::Sum) => Ok(Op::BitOr),
            (Family::Complex, op) if op != Op::Sum => {
                Err(format!("complex numbers have no {name}"))
            }
            (Family::Float | Family::BrainFloat, Op::BitAnd | Op::BitOr | Op::BitXor) => {
                Err(format!("floats have no bitwise {name}"))
            }
            _ => Ok(op),
        }
    }
}
