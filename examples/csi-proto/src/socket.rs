//! The Unix socket on which a driver listens.

use std::io::{self, ErrorKind};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use futures::Stream;
use tokio::net::{UnixListener, UnixStream};
use tonic::codegen::http::Uri;
use tonic::transport::{Channel, Endpoint};

/// The path in an endpoint, which is either bare or follows `unix://`.
pub fn path(endpoint: &str) -> &Path {
    Path::new(endpoint.strip_prefix("unix://").unwrap_or(endpoint))
}

/// Listens on `path`, and yields connections for tonic's `serve_with_incoming`.
///
/// A socket left by a dead driver is replaced. A live one, or any other file, is an error.
pub fn bind(path: &Path) -> io::Result<impl Stream<Item = io::Result<UnixStream>> + use<>> {
    let named = |error: io::Error| {
        let text = format!("cannot listen on {}: {error}", path.display());
        io::Error::new(error.kind(), text)
    };
    if is_abandoned_socket(path) {
        std::fs::remove_file(path).map_err(named)?;
    }
    let listener = UnixListener::bind(path).map_err(named)?;
    Ok(futures::stream::poll_fn(move |context| {
        listener
            .poll_accept(context)
            .map(|accepted| Some(accepted.map(|(stream, _)| stream)))
    }))
}

fn is_abandoned_socket(path: &Path) -> bool {
    std::fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket())
        && std::os::unix::net::UnixStream::connect(path)
            .is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
}

/// Connects to the driver at `path`, for the generated clients.
pub async fn connect(path: &Path) -> Result<Channel, tonic::transport::Error> {
    Endpoint::from_shared(format!("unix://{}", path.display()))?
        .origin(Uri::from_static("http://localhost"))
        .connect()
        .await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_an_abandoned_socket_is_replaced() {
        let dir = tempfile::tempdir().unwrap();
        let socket = dir.path().join("csi.sock");
        let first = bind(&socket).unwrap();
        assert!(bind(&socket).is_err());
        drop(first);
        assert!(bind(&socket).is_ok());

        let file = dir.path().join("data");
        std::fs::write(&file, "precious").unwrap();
        assert!(bind(&file).is_err());
        assert_eq!(std::fs::read_to_string(&file).unwrap(), "precious");
    }
}
