//! The driver behind the socket.

use std::io::ErrorKind;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::time::Duration;

use tokio::net::UnixStream;

use super::report::{Check, Level, Outcome};
use crate::cli::inspect::text::Step;
use crate::driver::{self, Driver};

const TIMEOUT: Duration = Duration::from_secs(10);
const SHARE_IT: &str = "Mount one volume in the driver's container and the attacher's, and give both the same socket in it.";
const READ_THE_LOG: &str = "Read the log of the driver's container.";

pub(super) async fn check(
    socket: Option<&Path>,
    expected: Option<&str>,
) -> (Outcome, Option<Driver>) {
    let check = Check::Socket;
    let Some(socket) = socket else {
        return (
            check.is(
                Level::Skip,
                "inside the attacher's pod, pass its --csi-address",
            ),
            None,
        );
    };
    let fail =
        |problem: String, fix: &str| (check.is(Level::Fail, problem).fix(Step::say(fix)), None);
    let shown = socket.display();
    let driver = match driver::identify(socket, TIMEOUT).await {
        Ok(driver) => driver,
        Err(error) => {
            return match UnixStream::connect(socket)
                .await
                .map_err(|error| error.kind())
            {
                Err(ErrorKind::NotFound) => fail(format!("{shown} does not exist"), SHARE_IT),
                Err(_)
                    if socket
                        .metadata()
                        .is_ok_and(|file| !file.file_type().is_socket()) =>
                {
                    fail(format!("{shown} is not a socket"), SHARE_IT)
                }
                Err(ErrorKind::ConnectionRefused) => fail(
                    format!("{shown} has no listener: the driver has stopped"),
                    READ_THE_LOG,
                ),
                Err(ErrorKind::PermissionDenied) => fail(
                    error.to_string(),
                    "Set one runAsUser in the pod's securityContext.",
                ),
                Err(_) => fail(error.to_string(), SHARE_IT),
                Ok(_) => fail(error.to_string(), READ_THE_LOG),
            };
        }
    };
    let name = &driver.name;
    if let Some(expected) = expected.filter(|expected| *expected != &**name) {
        return fail(
            format!("the driver at {shown} is {name}, not {expected}"),
            "Correct --driver or --csi-address.",
        );
    }
    let work = match (
        driver.capabilities.publish,
        driver.capabilities.list_published,
    ) {
        (false, _) => "has no PUBLISH_UNPUBLISH_VOLUME, so attachments are only marked attached",
        (true, false) => "attaches disks; it does not list their nodes, so drift goes unseen",
        (true, true) => "attaches disks and lists their nodes, so drift is repaired",
    };
    (
        check.is(Level::Ok, format!("{name} is ready and {work}")),
        Some(driver),
    )
}
