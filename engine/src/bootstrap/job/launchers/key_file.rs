//! A secret of the user's own, for launchers that cannot pass one round. On a cluster, every host
//! finds the same one in the shared home folder.

use std::fs::{DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use crate::config::{KEY, read_text};
use crate::error::{Error, Result};

pub(super) fn read_or_make() -> Result<String> {
    let needed = |cause| Error::setting(KEY, format!("is needed, since {cause}"));
    let home = std::env::home_dir()
        .ok_or_else(|| needed("there is no home folder to keep one in".into()))?;
    let path: PathBuf = home.join(".config/spinwire/key");
    if !path.exists() {
        let secret = crate::sys::token()?;
        make(&path, &secret)
            .map_err(|error| needed(format!("{path:?} cannot be made: {error}")))?;
    }
    let secret = read_text(&path).map_err(needed)?.trim().to_owned();
    if secret.is_empty() { Err(needed(format!("{path:?} is empty"))) } else { Ok(secret) }
}

/// All processes of a first job race to do this. A link is atomic, on NFS too, and the first wins.
fn make(path: &Path, secret: &str) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path.with_file_name(""))?;
    let draft = path.with_extension(format!("{}-{}", crate::sys::host_name(), std::process::id()));
    let mut file =
        File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    let linked = writeln!(file, "{secret}")
        .and_then(|()| file.sync_all())
        .and_then(|()| std::fs::hard_link(&draft, path));
    std::fs::remove_file(&draft)?;
    linked.or_else(
        |error| if error.kind() == io::ErrorKind::AlreadyExists { Ok(()) } else { Err(error) },
    )
}
