//! A driver whose answers are too big, or say too much.

use anyhow::Result;
use mock_driver::Status;
use serde_json::json;
use testbed::User;
use testbed::objects::{ATTACHMENTS, EVENTS, merged};
use testbed::until;

use crate::world::{Http, World};

#[tokio::test]
async fn a_huge_or_non_ascii_error_is_cut_to_fit_the_status() -> Result<()> {
    let w = World::new().await?;
    w.driver.script(async |call, _| match call.volume.as_str() {
        "vol-huge" => Err(Status::internal(format!("begin {}", "x".repeat(300_000)))),
        "vol-wide" => Err(Status::internal(format!("begin {}", "磁盘é🙂".repeat(500)))),
        "vol-lines" => Err(Status::internal(
            "begin\nE0101 forged \u{0}\u{1b}[31m \"quoted\"",
        )),
        _ => Ok(()),
    });
    let sidecar = w.start(&[])?;
    w.node("n1").await?;
    for (name, start) in [
        ("huge", "begin xxx"),
        ("wide", "begin 磁盘é🙂"),
        ("lines", "begin"),
    ] {
        w.attach(name, "n1").await?;
        let message = w.error(name, "attachError").await?;
        assert!(
            message.starts_with(&format!("rpc error: code = Internal desc = {start}")),
            "{message}"
        );
        assert!(
            message.len() <= 1024 && !message.contains('\u{fffd}'),
            "{message}"
        );
    }
    w.attach("healthy", "n1").await?;
    w.attached("healthy").await?;
    let log = sidecar.log();
    assert!(
        !log.contains("\nE0101 forged") && !log.contains('\u{1b}'),
        "the driver wrote to our log"
    );
    Ok(())
}

#[tokio::test]
async fn an_oversized_publish_context_is_an_error_and_the_disk_can_still_leave() -> Result<()> {
    let w = World::new().await?;
    w.driver.configure(|settings| {
        for (volume, size) in [("vol-over", 300 << 10), ("vol-large", 200 << 10)] {
            settings
                .publish_contexts
                .insert(volume.into(), [("blob".into(), "x".repeat(size))].into());
        }
    });
    w.start(&[])?;
    w.node("n1").await?;
    w.attach("over", "n1").await?;
    let message = w.error("over", "attachError").await?;
    assert!(message.contains("publish context"), "{message}");
    assert_eq!(w.status("over").await?["attached"], false);

    w.attach("large", "n1").await?;
    w.attached("large").await?;
    assert_eq!(
        w.status("large").await?["attachmentMetadata"]["blob"]
            .as_str()
            .unwrap()
            .len(),
        200 << 10
    );
    for name in ["over", "large"] {
        w.detach(name).await?;
        w.gone(name).await?;
    }
    assert!(w.disks().is_empty());
    Ok(())
}

#[tokio::test]
async fn secrets_and_mount_options_show_nowhere_even_when_the_driver_repeats_them() -> Result<()> {
    let w = World::new().await?;
    w.driver.refuse(Status::unauthenticated(
        "key hunter2-hunter2 fails with password=swordfish",
    ));
    let http = Http::new()?;
    let sidecar = w
        .sidecar()
        .kubeconfig(w.cluster.kubeconfig(User::WithEvents));
    let sidecar = w.spawn(sidecar.args(["-v=10", &http.flag()]))?;
    w.node("n1").await?;
    let secret = w.secret("key", &[("password", "hunter2-hunter2")]).await?;
    w.attach_with(
        "a",
        "n1",
        merged(
            secret,
            json!({"spec": {"mountOptions": ["password=swordfish"]}}),
        ),
    )
    .await?;
    assert!(w.error("a", "attachError").await?.contains("fails with"));
    let events = format!("{EVENTS}?fieldSelector=involvedObject.name={}", w.name("a"));
    until("there is an Event", async || {
        Ok(!w.api.list(&events).await?.is_empty())
    })
    .await?;
    let failed = w.get(ATTACHMENTS, "a").await?;
    w.driver.clear_script();
    w.attached("a").await?;

    for (place, text) in [
        ("log", sidecar.log()),
        ("attachment", failed.to_string()),
        ("Events", json!(w.api.list(&events).await?).to_string()),
        ("metrics", http.get("/metrics").await?.1),
    ] {
        // The second is the Secret as the API server sends it.
        for secret in ["hunter2", "aHVudGVyMi1odW50ZXIy", "swordfish"] {
            assert!(!text.contains(secret), "{secret} is in the {place}");
        }
    }
    Ok(())
}
