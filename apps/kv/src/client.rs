//! The client.

use std::io::{BufRead, Write};
use std::time::Duration;

use spinwire::rpc::{self, Invocation};
use spinwire::{Buffer, Config};

use crate::Error;
use crate::protocol::{Method, NO_SUCH_KEY, request, shard_number};

pub struct Client(rpc::Client);

impl Client {
    pub fn new(config: Config, address: &str, timeout: Duration) -> Result<Client, Error> {
        let key = config.secret().to_owned();
        // A person would rather hear at once that nothing listens.
        Ok(Client(
            rpc::Client::new(config, address, &key)?.timeout(timeout).retry_time(Duration::ZERO),
        ))
    }

    /// `None` if there is no such key.
    pub fn call(&self, method: Method, request: Vec<u8>) -> Result<Option<Buffer>, Error> {
        let number = shard_number(&request);
        match self
            .0
            .invoke(Invocation::new(method.procedure(), request).shard_by(number))
            .wait()
            .into_result()
        {
            Err(spinwire::Error::Call { failure: NO_SUCH_KEY, .. }) => Ok(None),
            other => Ok(Some(other?)),
        }
    }

    /// Takes a command from each line of the input, and prints a line for each.
    pub fn shell(&self) -> Result<(), Error> {
        for line in std::io::stdin().lock().split(b'\n') {
            let line = line?;
            let (command, rest) =
                first_word(line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line));
            let (key, value) = first_word(rest);
            let method = match (&command.to_ascii_lowercase()[..], key, value) {
                (b"", ..) => continue,
                (b"put", [_, ..], [_, ..]) => Some(Method::Put),
                (b"get", [_, ..], []) => Some(Method::Get),
                (b"delete", [_, ..], []) => Some(Method::Delete),
                _ => None,
            };
            let answer = match (method, request(key)) {
                (None, _) => "error: type `put KEY VALUE`, `get KEY` or `delete KEY`".into(),
                (_, Err(problem)) => format!("error: {problem}"),
                (Some(method), Ok(head)) => match self.call(method, [&head, value].concat())? {
                    Some(value) if method == Method::Get => {
                        format!("{:?}", String::from_utf8_lossy(&value))
                    }
                    Some(_) => "ok".into(),
                    None => "no such key".into(),
                },
            };
            writeln!(std::io::stdout(), "{answer}")?;
        }
        Ok(())
    }
}

fn first_word(text: &[u8]) -> (&[u8], &[u8]) {
    let text = text.trim_ascii();
    let (word, rest) =
        text.split_at(text.iter().position(u8::is_ascii_whitespace).unwrap_or(text.len()));
    (word, rest.trim_ascii())
}
