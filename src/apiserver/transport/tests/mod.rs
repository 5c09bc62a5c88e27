mod certificates;
mod tokens;

use std::{fs, net::SocketAddr, path::Path};

use http::Uri;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    time::Instant,
};
use tower::ServiceExt;

use super::*;

async fn listen() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

fn load(text: &str) -> anyhow::Result<kube::Config> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    crate::apiserver::kubeconfig::load(&[file.path().into()], None)
}

/// Credentials are loaded only for TLS, which the servers of these tests do not speak.
fn without_tls(mut config: kube::Config) -> kube::Config {
    let url = config.cluster_url.to_string().replace("https:", "http:");
    config.cluster_url = url.parse().unwrap();
    config
}

fn config_for(cluster: &str) -> kube::Config {
    let text = format!(
        "current-context: c\ncontexts: [{{name: c, context: {{cluster: c, user: u}}}}]\n\
         users: [{{name: u, user: {{token: sesame}}}}]\n\
         clusters: [{{name: c, cluster: {{insecure-skip-tls-verify: true, {cluster}}}}}]"
    );
    without_tls(load(&text).unwrap())
}

/// Paths are relative to the folder.
fn config_in(folder: &Path, cluster: Value, user: Value) -> kube::Config {
    let config = json!({
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        "clusters": [{"name": "c", "cluster": cluster}],
        "users": [{"name": "u", "user": user}],
    });
    fs::write(folder.join("config"), config.to_string()).unwrap();
    crate::apiserver::kubeconfig::load(&[folder.join("config")], None).unwrap()
}

async fn let_files_age() {
    tokio::time::pause();
    tokio::time::advance(credentials::FRESH_FOR).await;
    tokio::time::resume();
}

/// The reply's body as far as it came, or the error with its causes.
async fn fetch(transport: &Transport, path: &str) -> Result<String, String> {
    let request = Request::get(path).body(Bytes::new()).unwrap();
    let reply = transport.clone().oneshot(request).await;
    let mut reply = reply.map_err(|error| crate::model::text::with_causes(error.as_ref()))?;
    let mut body = Vec::new();
    while let Some(Ok(frame)) = reply.frame().await {
        body.extend(frame.into_data().unwrap());
    }
    Ok(String::from_utf8(body).unwrap())
}

async fn get(transport: &Transport) -> Result<u16, BoxError> {
    let request = Request::get("/api?limit=1").body(Bytes::new()).unwrap();
    let response = transport.clone().oneshot(request).await?;
    Ok(response.status().as_u16())
}

/// Reads one request's head and answers it.
async fn answer(stream: &mut TcpStream, status: &str) -> String {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        head.push(stream.read_u8().await.unwrap().into());
    }
    let reply = format!("HTTP/1.1 {status}\r\ncontent-length: 0\r\n\r\n");
    stream.write_all(reply.as_bytes()).await.unwrap();
    head
}

#[tokio::test]
async fn a_request_gets_the_base_path_and_credentials_and_a_429_is_not_retried() {
    let (listener, address) = listen().await;
    let config = config_for(&format!("server: 'https://{address}/base'"));
    let transport = connect(&config, None).unwrap();
    let (status, head) = tokio::join!(get(&transport), async {
        answer(&mut listener.accept().await.unwrap().0, "429 Slow").await
    });
    assert_eq!(status.unwrap(), 429);
    for expected in ["GET /base/api?limit=1 ", "Bearer sesame", AGENT] {
        assert!(head.contains(expected), "{head}");
    }
}

#[tokio::test]
async fn a_server_without_tls_is_sent_no_credential() {
    let (listener, address) = listen().await;
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("token"), "sesame").unwrap();
    for mut user in [
        json!({"token": "sesame"}),
        json!({"tokenFile": "token"}),
        json!({"username": "a", "password": "sesame"}),
        json!({"auth-provider": {"name": "oidc", "config": {"id-token": "sesame"}}}),
        json!({"exec": {"command": "echo", "args": ["status: {token: sesame}"]}}),
    ] {
        user["as"] = "someone".into();
        let cluster = json!({"server": format!("http://{address}")});
        let transport = connect(&config_in(folder.path(), cluster, user), None).unwrap();
        let (status, head) = tokio::join!(get(&transport), async {
            answer(&mut listener.accept().await.unwrap().0, "200 OK").await
        });
        assert_eq!(status.unwrap(), 200);
        assert!(!head.contains("authorization"), "{head}");
        assert!(head.contains("impersonate-user: someone"), "{head}");
    }
}

#[tokio::test]
async fn after_the_deadline_neither_a_pooled_nor_a_new_connection_sends() {
    let (listener, address) = listen().await;
    let fence = Fence::closed();
    let config = config_for(&format!("server: 'https://{address}'"));
    let transport = connect(&config, Some(fence.clone())).unwrap();
    let (status, mut pooled) = tokio::join!(get(&transport), async {
        let (mut stream, _) = listener.accept().await.unwrap();
        answer(&mut stream, "200 OK").await;
        stream
    });
    assert_eq!(status.unwrap(), 200);

    fence.hold_until(Instant::now());
    assert!(get(&transport).await.is_err());
    assert!(get(&transport).await.is_err());
    drop(transport);
    let (mut fresh, _) = listener.accept().await.unwrap();
    assert_eq!(pooled.read(&mut [0]).await.unwrap(), 0);
    assert_eq!(fresh.read(&mut [0]).await.unwrap(), 0);
}

#[tokio::test]
async fn a_higher_epoch_drops_the_pool_and_no_other_does() {
    let (listener, address) = listen().await;
    let config = config_for(&format!("server: 'https://{address}'"));
    let transport = connect(&config, None).unwrap();
    let mut open: Option<TcpStream> = None;
    for (epoch, dials) in [(0, true), (0, false), (2, true), (2, false), (1, false)] {
        let request = Request::get("/api").extension(Epoch(epoch));
        let reply = transport
            .clone()
            .oneshot(request.body(Bytes::new()).unwrap());
        let (reply, ()) = tokio::join!(reply, async {
            if dials && let Some(mut old) = open.replace(listener.accept().await.unwrap().0) {
                assert_eq!(old.read(&mut [0]).await.unwrap(), 0);
            }
            answer(open.as_mut().unwrap(), "200 OK").await;
        });
        assert_eq!(reply.unwrap().status(), 200);
    }
}

#[tokio::test]
async fn a_proxy_url_is_tunnelled_through_with_its_password() {
    let (proxy, address) = listen().await;
    let (_server, server) = listen().await;
    let cluster = format!("server: 'https://{server}', proxy-url: 'http://a:b@{address}'");
    let transport = connect(&config_for(&cluster), None).unwrap();
    let (status, head) = tokio::join!(get(&transport), async {
        let (mut stream, _) = proxy.accept().await.unwrap();
        let head = answer(&mut stream, "200 OK").await;
        answer(&mut stream, "202 Accepted").await;
        head
    });
    assert_eq!(status.unwrap(), 202);
    assert!(head.starts_with(&format!("CONNECT {server} ")), "{head}");
    assert!(
        head.contains("Basic YTpi") && !head.contains("sesame"),
        "{head}"
    );
}

#[test]
fn the_environments_proxy_follows_gos_rules() {
    for (server, no_proxy, proxied) in [
        ("https://10.0.0.1", "", true),
        ("https://10.0.0.1", ",", true),
        ("https://10.0.0.1", "a.test, 10.0.0.0/8", false),
        ("https://10.0.0.1", "*", false),
        ("https://10.0.0.1", "10.0.0.1:443", false),
        ("https://10.0.0.1", "10.0.0.1:6443", true),
        ("https://[fd00::1]:6443", "fd00::/8", false),
        ("https://api.a.test", "*.a.test", false),
        ("https://api.aa.test", "a.test", true),
        ("https://127.0.0.1:6443", "", false),
        ("https://localhost", "", false),
        ("http://10.0.0.1", "", false),
    ] {
        let variable = |name: &str| match name {
            "https_proxy" => Some("proxy.test:3128".into()),
            "NO_PROXY" => Some(no_proxy.into()),
            _ => None,
        };
        let proxy = dial::proxy_from_environment(&Uri::from_static(server), variable).unwrap();
        assert_eq!(proxy.is_some(), proxied, "{server} with {no_proxy}");
    }
}
