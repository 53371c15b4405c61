//! Taking times, and noting what else happened meanwhile.

pub mod clock;
pub mod largest;
pub mod pulse;
pub mod recorder;
pub mod system;
pub mod tail;
pub mod timeline;
pub mod timing;
pub mod trace;
