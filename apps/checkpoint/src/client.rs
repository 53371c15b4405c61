//! The client. Each of its calls may be made twice, so it rides out a lost connection.

use std::fs::Permissions;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use serde::de::DeserializeOwned;
use spinwire::Buffer;
use spinwire::rpc::{Client, Failure, Invocation, Method, Shard};

use crate::Error;
use crate::protocol::{FULL, LENGTH, NO_SUCH_NAME, RESTORE, SAVE};

pub struct Checkpoints(pub Client);

impl Checkpoints {
    /// Saves a file under its own name, without its folder.
    pub async fn save(&self, file: &Path) -> Result<(), Error> {
        let bytes = tokio::fs::read(file).await?;
        self.call(SAVE, file, |call| call.readable(bytes)).await.map(drop)
    }

    /// Replaces a file by the checkpoint of its name. A failure leaves it as it was.
    pub async fn restore(&self, file: &Path) -> Result<(), Error> {
        let room = Buffer::zeroed(self.call(LENGTH, file, |call| call).await?.0)?;
        let (len, mut bytes) = self.call(RESTORE, file, |call| call.writable(room)).await?;
        bytes.truncate(len);
        let file = std::path::absolute(file)?;
        Ok(tokio::task::spawn_blocking(move || replace(&file, &bytes)).await??)
    }

    /// Returns the reply, and the bulk.
    async fn call<R: DeserializeOwned>(
        &self,
        method: Method<String, R>,
        file: &Path,
        with_bulk: impl FnOnce(Invocation) -> Invocation,
    ) -> Result<(R, Buffer), Error> {
        let name = file
            .file_name()
            .and_then(|name| name.to_str())
            .ok_or("it needs a file name in UTF-8")?;
        let call =
            method.invocation(&name.into())?.shard_by(Shard::hash(name.as_bytes())).idempotent();
        let answer = self.0.invoke(with_bulk(call)).await;
        match answer.result {
            Err(spinwire::Error::Call { failure: NO_SUCH_NAME, .. }) => {
                Err("there is no checkpoint of that name".into())
            }
            Err(spinwire::Error::Call { failure: FULL, .. }) => {
                Err("the server is full; see its --capacity".into())
            }
            Err(spinwire::Error::Call { failure: Failure::OutOfBounds, .. }) => {
                Err("a longer checkpoint has replaced it meanwhile".into())
            }
            result => Ok((result.and_then(|()| method.decode(&answer.buffer))?, answer.bulk)),
        }
    }
}

fn replace(file: &Path, bytes: &[u8]) -> std::io::Result<()> {
    let directory = file.parent().unwrap_or(file);
    let mut new = tempfile::Builder::new()
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(directory)?;
    if let Ok(old) = file.metadata() {
        new.as_file().set_permissions(old.permissions())?;
    }
    new.write_all(bytes)?;
    new.as_file().sync_all()?;
    Ok(new.persist(file).map(drop)?)
}
