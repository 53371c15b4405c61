//! What a core is waiting for, as plain numbers and as words.

use std::fmt;
use std::time::Duration;

use zerocopy::IntoBytes;

use crate::names::{Name, Rank};
use crate::protocol::rpc::Procedure;
use crate::wire::collective::CollectiveArgs;

/// Its place in this list is its number in the page.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Need {
    #[default]
    Nothing,
    Message,
    Match,
    Transfer,
    Room,
    Collective,
    Reply,
    Acknowledgement,
    Access,
}

const NEEDS: [Need; 9] = {
    use Need::*;
    [Nothing, Message, Match, Transfer, Room, Collective, Reply, Acknowledgement, Access]
};

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Wait {
    pub need: Need,
    /// `None` for any.
    pub peer: Option<Name>,
    /// A message's tag, unless that is any, or a collective's number.
    pub number: Option<u64>,
    pub call: CollectiveArgs,
}

impl Wait {
    pub(super) fn encode(self) -> [u64; 7] {
        let Wait { need, peer, number, call: CollectiveArgs { count, shape, width, name } } = self;
        let peer = peer.map_or(u64::MAX, |name| name.0.into());
        let rest = u64::from(width) << 16 | u64::from(name);
        [need as u64, peer, number.is_some().into(), number.unwrap_or(0), count, shape, rest]
    }

    /// `None` for nothing, and for a need of a later release.
    pub(super) fn decode(words: [u64; 7]) -> Option<Wait> {
        let [need, peer, has_number, number, count, shape, rest] = words;
        Some(Wait {
            need: *NEEDS.get(usize::try_from(need).ok()?).filter(|&&it| it != Need::Nothing)?,
            peer: peer.try_into().ok().map(Name),
            number: (has_number != 0).then_some(number),
            call: CollectiveArgs { count, shape, width: (rest >> 16) as u16, name: rest as u16 },
        })
    }

    pub(super) fn rank(&self) -> Option<Rank> {
        self.peer?.rank()
    }
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let peer = match (self.peer, self.rank()) {
            (_, Some(rank)) => format!("rank {rank}"),
            (Some(_), None) => "a service or client".into(),
            (None, _) => "any rank".into(),
        };
        let tag = self.number.map(|tag| format!(" with tag {tag}")).unwrap_or_default();
        match self.need {
            Need::Nothing => f.write_str("nothing"),
            Need::Message => write!(f, "a message{tag} from {peer}"),
            Need::Match => write!(f, "{peer} to receive a message{tag}"),
            Need::Transfer => write!(f, "the rest of a message{tag} to or from {peer}"),
            Need::Room => write!(f, "room to send to {peer}"),
            Need::Collective => {
                let (number, call) =
                    (self.number.unwrap_or(0).saturating_add(1), self.call.describe());
                write!(f, "{peer} in collective {number}, {call}")
            }
            Need::Reply => write!(f, "a reply from {peer}"),
            Need::Acknowledgement => write!(f, "{peer} to acknowledge what was sent"),
            Need::Access => write!(f, "{peer} in a one-sided operation"),
        }
    }
}

/// A call of a core's that has not been answered.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OpenCall {
    /// Whom it is to, such as "the service at node1:7000" or "rank 3".
    pub peer: String,
    /// What is called.
    pub procedure: Procedure,
    /// It has been open for at least so long. It may be older by an eighth of the peer time-out.
    pub age: Duration,
}

impl OpenCall {
    /// After the procedure and the age, the peer has what is left. It is cut to fit.
    pub(super) const WORDS: usize = 18;

    pub(super) fn encode(call: Option<&OpenCall>) -> [u64; OpenCall::WORDS] {
        let mut words = [0; OpenCall::WORDS];
        if let Some(OpenCall { peer, procedure, age }) = call {
            (words[0], words[1]) = (procedure.0, crate::time::nanos(*age));
            words[2..]
                .as_mut_bytes()
                .iter_mut()
                .zip(peer.bytes())
                .for_each(|(to, byte)| *to = byte);
        }
        words
    }

    pub(super) fn decode([procedure, age, text @ ..]: &[u64; OpenCall::WORDS]) -> Option<OpenCall> {
        let text =
            text.as_bytes().split(|&byte| byte == 0).next().filter(|text| !text.is_empty())?;
        let peer = String::from_utf8_lossy(text).replace(char::is_control, "?");
        Some(OpenCall { peer, procedure: Procedure(*procedure), age: Duration::from_nanos(*age) })
    }
}

impl fmt::Display for OpenCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a reply from {}, to {:?}", self.peer, self.procedure)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_what_a_watched_core_says() {
        use zerocopy::{FromBytes, IntoBytes};
        let collective = Wait { need: Need::Collective, number: Some(1), ..Wait::default() };
        let samples = [Wait { need: Need::Message, ..collective }, collective]
            .map(|wait| wait.encode().as_bytes().to_vec());
        crate::tests::fuzz::fuzz(&samples, 1.0, |bytes| {
            let words = <[u64; 7]>::read_from_bytes(bytes).ok();
            words.and_then(Wait::decode).map(|wait| wait.to_string()).is_some()
        });
    }
}
