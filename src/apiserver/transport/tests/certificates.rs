//! TLS against OpenSSL's server, with certificates that OpenSSL made.

use std::process::Command;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use testbed::{Process, Scratch, free_port, programs::OPENSSL, until};

use super::*;
use crate::apiserver::kubeconfig;

/// `ec NAME CURVE` makes a key. `ca NAME ...` signs it by itself, and `sign NAME CA ...` by a CA.
const PRELUDE: &str = r#"
o() { "$OPENSSL" "$@"; }
ec() { o ecparam -genkey -name $2 -out $1.key; }
ca() { n=$1; shift; o req -x509 -key $n.key -subj /CN=$n -out $n.crt -addext basicConstraints=critical,CA:TRUE "$@"; }
sign() { n=$1 c=$2; shift 2; o req -new -key $n.key -subj /CN=$n | o x509 -req -CA $c.crt -CAkey $c.key -set_serial 1 -out $n.crt "$@"; }
HERE=subjectAltName=IP:127.0.0.1,DNS:api.test
echo $HERE > here
ec ca prime256v1; ca ca
ec server prime256v1; sign server ca -extfile here
"#;

struct Pki(Scratch);

struct TlsServer {
    _process: Process,
    port: u16,
}

impl Pki {
    fn new(script: &str) -> Self {
        let pki = Self(Scratch::new().unwrap());
        let mut shell = Command::new("sh");
        shell.args(["-ec", &format!("{PRELUDE}{script}")]);
        let shell = shell.env("OPENSSL", OPENSSL.find().unwrap());
        let output = shell.current_dir(pki.0.path()).output().unwrap();
        assert!(output.status.success(), "{}", output.stderr.escape_ascii());
        pki
    }

    /// Its one page shows the client's certificate.
    async fn serve(&self, name: &str, flags: &str) -> TlsServer {
        let port = free_port().unwrap();
        let line = format!(
            "s_server -www -accept 127.0.0.1:{port} -cert {name}.crt -key {name}.key {flags}"
        );
        let mut command = Command::new(OPENSSL.find().unwrap());
        command
            .args(line.split_whitespace())
            .current_dir(self.0.path());
        let process = Process::spawn(&mut command, &self.0.join("log")).unwrap();
        let listens = async || Ok(TcpStream::connect(("127.0.0.1", port)).await.is_ok());
        until("OpenSSL listens", listens).await.unwrap();
        TlsServer {
            _process: process,
            port,
        }
    }

    fn connect(&self, server: &TlsServer, mut cluster: Value, user: Value) -> Transport {
        cluster["server"] = format!("https://127.0.0.1:{}", server.port).into();
        connect(&config_in(self.0.path(), cluster, user), None).unwrap()
    }

    fn read(&self, file: &str) -> String {
        fs::read_to_string(self.0.join(file)).unwrap()
    }

    fn write(&self, file: &str, text: &str) {
        fs::write(self.0.join(file), text).unwrap();
    }
}

const MUTUAL: &str = "-Verify 1 -CAfile ca.crt -verify_return_error";
const TWO_CLIENTS: &str = "for n in old new; do ec $n prime256v1; sign $n ca; done";

fn trusting(ca: &str) -> Value {
    json!({"certificate-authority": format!("{ca}.crt")})
}

fn presenting(name: &str) -> Value {
    json!({"client-certificate": format!("{name}.crt"), "client-key": format!("{name}.key")})
}

async fn assert_presents(transport: &Transport, name: &str) {
    let page = fetch(transport, "/").await.unwrap().replace(' ', "");
    assert!(
        page.contains(&format!("Subject:CN={name}\n")),
        "{name}: {page}"
    );
}

#[tokio::test]
async fn every_kind_of_client_certificate_is_presented() {
    // With no extensions, OpenSSL writes version 1 only before its release 3.2.
    let pki = Pki::new(
        "ec p384 secp384r1; ec p521 secp521r1; o pkey -in p521.key -out pkcs8.key
         o genrsa -out rsa.key 2048; o genpkey -algorithm ed25519 -out ed.key
         for n in p384 p521 pkcs8 rsa ed; do sign $n ca -extfile here; done
         ec v1 prime256v1; sign v1 ca
         o req -x509v1 -key v1.key -subj /CN=v1 -CA ca.crt -CAkey ca.key -config /dev/null -out v1.crt || true
         o x509 -in v1.crt -text | grep 'Version: 1'",
    );
    let server = pki.serve("server", MUTUAL).await;
    for name in ["p384", "p521", "pkcs8", "rsa", "ed", "v1"] {
        assert_presents(
            &pki.connect(&server, trusting("ca"), presenting(name)),
            name,
        )
        .await;
    }
}

#[tokio::test]
async fn a_server_is_trusted_by_its_own_ca_and_not_by_a_namesake() {
    for (curve, hash) in [
        ("secp521r1", "sha256"),
        ("secp521r1", "sha384"),
        ("secp521r1", "sha512"),
        ("secp384r1", "sha512"),
        ("prime256v1", "sha512"),
    ] {
        let pki = Pki::new(&format!(
            "ec ca {curve}; ca ca; mv ca.crt namesake.crt
             ec ca {curve}; ca ca; ec server {curve}; sign server ca -extfile here -{hash}"
        ));
        let server = pki.serve("server", "").await;
        let reach = async |ca| fetch(&pki.connect(&server, trusting(ca), json!({})), "/").await;
        reach("ca").await.unwrap();
        let error = reach("namesake").await.unwrap_err();
        assert!(error.contains("BadSignature"), "{curve} {hash}: {error}");
    }
}

#[tokio::test]
async fn a_certificate_that_is_itself_trusted_still_needs_its_name_dates_and_purpose() {
    let pki = Pki::new(
        "for n in own twin client expired; do ec $n prime256v1; done
         ca own -addext $HERE; ca twin -addext $HERE -subj /CN=own
         ca client -addext $HERE -addext extendedKeyUsage=clientAuth
         sign expired ca -extfile here -days 0; sleep 1.1",
    );
    for (served, trusted, name, refusal) in [
        ("own", "own", "127.0.0.1", None),
        ("own", "own", "api.test", None),
        ("server", "server", "127.0.0.1", None),
        ("own", "own", "other.test", Some("not valid for name")),
        ("server", "ca", "other.test", Some("not valid for name")),
        ("twin", "own", "127.0.0.1", Some("invalid peer certificate")),
        ("client", "client", "127.0.0.1", Some("InvalidPurpose")),
        ("expired", "expired", "127.0.0.1", Some("Expired")),
    ] {
        let server = pki.serve(served, "").await;
        let data = BASE64_STANDARD.encode(pki.read(&format!("{trusted}.crt")));
        let cluster = json!({"certificate-authority-data": data, "tls-server-name": name});
        let outcome = fetch(&pki.connect(&server, cluster, json!({})), "/").await;
        match (outcome, refusal) {
            (Ok(_), None) => {}
            (Err(error), Some(cause)) if error.contains(cause) => {}
            (outcome, _) => panic!("{served} as {name}, trusting {trusted}: {outcome:?}"),
        }
    }
}

#[tokio::test]
async fn a_trusted_certificate_signs_for_others_only_as_a_ca_that_is_in_date() {
    let pki = Pki::new(
        r#"root() {
             r=$1 days=$2; printf "$3" > $r.ext; ec $r prime256v1; ec by-$r prime256v1
             o req -new -key $r.key -subj /CN=$r | o x509 -req -signkey $r.key -days $days -extfile $r.ext -out $r.crt
             sign by-$r $r -extfile here
           }
           CA=basicConstraints=CA:TRUE
           root signer 1 "$CA\nkeyUsage=keyCertSign"; root expired 0 $CA
           root unsigning 1 "$CA\nkeyUsage=digitalSignature"; root clients 1 "$CA\nextendedKeyUsage=clientAuth"
           root pinned 1 "basicConstraints=CA:FALSE\n$HERE"; root silent 1 $HERE
           ec v1 prime256v1; ec by-v1 prime256v1
           o req -x509v1 -key v1.key -subj /CN=v1 -config /dev/null -out v1.crt ||
             o req -x509 -key v1.key -subj /CN=v1 -config /dev/null -out v1.crt
           o x509 -in v1.crt -text | grep 'Version: 1'; sign by-v1 v1 -extfile here; sleep 1.1"#,
    );
    for (served, trusted, is_accepted) in [
        ("by-signer", "signer", true),
        ("by-v1", "v1", true),
        ("pinned", "pinned", true),
        ("by-pinned", "pinned", false),
        ("by-silent", "silent", false),
        ("by-unsigning", "unsigning", false),
        ("by-clients", "clients", false),
        ("by-expired", "expired", false),
    ] {
        let server = pki.serve(served, "").await;
        match fetch(&pki.connect(&server, trusting(trusted), json!({})), "/").await {
            Ok(_) if is_accepted => {}
            Err(error) if !is_accepted && error.contains("UnknownIssuer") => {}
            outcome => panic!("{served}, trusting {trusted}: {outcome:?}"),
        }
    }
}

#[tokio::test]
async fn a_roots_limit_on_the_length_of_a_chain_counts() {
    let pki = Pki::new(
        "echo basicConstraints=CA:TRUE > middle.ext
         for n in 0 1; do
           echo basicConstraints=CA:TRUE,pathlen:$n > ext; r=root$n m=middle$n d=direct$n i=indirect$n
           for key in $r $m $d $i; do ec $key prime256v1; done
           o req -new -key $r.key -subj /CN=$r | o x509 -req -signkey $r.key -extfile ext -out $r.crt
           sign $m $r -extfile middle.ext; sign $d $r -extfile here; sign $i $m -extfile here
         done",
    );
    for (served, limit, is_accepted) in [
        ("direct", 0, true),
        ("indirect", 0, false),
        ("indirect", 1, true),
    ] {
        let chain = format!("-cert_chain middle{limit}.crt");
        let server = pki.serve(&format!("{served}{limit}"), &chain).await;
        let transport = pki.connect(&server, trusting(&format!("root{limit}")), json!({}));
        let outcome = fetch(&transport, "/").await;
        assert_eq!(
            outcome.is_ok(),
            is_accepted,
            "{served} {limit}: {outcome:?}"
        );
    }
}

#[test]
fn skipping_verification_beside_a_ca_is_refused() {
    let pki = Pki::new("");
    let inline = json!({"certificate-authority-data": BASE64_STANDARD.encode(pki.read("ca.crt"))});
    for mut cluster in [trusting("ca"), inline] {
        cluster["server"] = "https://127.0.0.1:1".into();
        cluster["insecure-skip-tls-verify"] = true.into();
        let error = connect(&config_in(pki.0.path(), cluster, json!({})), None).unwrap_err();
        assert!(
            format!("{error:#}").contains("cannot be combined"),
            "{error:#}"
        );
    }
}

#[tokio::test]
async fn an_unknown_server_is_accepted_only_when_the_kubeconfig_says_so() {
    let pki = Pki::new("ec other prime256v1; ca other");
    for version in ["-tls1_2", "-tls1_3"] {
        let server = pki.serve("server", version).await;
        let reach = async |cluster| fetch(&pki.connect(&server, cluster, json!({})), "/").await;
        reach(trusting("ca")).await.unwrap();
        reach(json!({"insecure-skip-tls-verify": true}))
            .await
            .unwrap();
        assert!(
            reach(trusting("other"))
                .await
                .unwrap_err()
                .contains("UnknownIssuer")
        );
    }
}

#[tokio::test]
async fn a_pods_ca_file_is_followed_and_outlives_its_own_damage() {
    let pki = Pki::new("ec other prime256v1; ca other; echo sesame > token");
    let server = pki.serve("server", "").await;
    let (right, other) = (pki.read("ca.crt"), pki.read("other.crt"));
    pki.write("ca.crt", &other);
    let config = kubeconfig::of_account(pki.0.path(), "127.0.0.1", &server.port.to_string());
    let transport = connect(&config.unwrap(), None).unwrap();
    let untidy = format!(
        "{}\n\u{feff}{}",
        other.replace("MII", "!"),
        right.replace('\n', "\r\n")
    );
    for (text, is_trusted) in [
        (&*other, false),
        (&untidy, true),
        ("", true),
        (&other, false),
    ] {
        pki.write("ca.crt", text);
        let_files_age().await;
        assert_eq!(fetch(&transport, "/").await.is_ok(), is_trusted, "{text}");
    }
}

#[tokio::test]
async fn a_client_certificate_is_replaced_once_its_key_has_followed() {
    let pki = Pki::new(TWO_CLIENTS);
    let server = pki.serve("server", MUTUAL).await;
    let transport = pki.connect(&server, trusting("ca"), presenting("old"));
    for (extension, name) in [("crt", "old"), ("key", "new")] {
        pki.write(
            &format!("old.{extension}"),
            &pki.read(&format!("new.{extension}")),
        );
        let_files_age().await;
        assert_presents(&transport, name).await;
    }
}

#[tokio::test]
async fn a_plugins_certificate_is_presented_and_renewed() {
    let pki = Pki::new(TWO_CLIENTS);
    let server = pki.serve("server", MUTUAL).await;
    let plugin = json!({"exec": {"command": "cat", "args": [pki.0.join("answer")]}});
    let transport = pki.connect(&server, trusting("ca"), plugin);
    for name in ["old", "new"] {
        let status = json!({
            "clientCertificateData": pki.read(&format!("{name}.crt")),
            "clientKeyData": pki.read(&format!("{name}.key")),
            "expirationTimestamp": "2000-01-01T00:00:00Z",
        });
        pki.write("answer", &json!({"status": status}).to_string());
        assert_presents(&transport, name).await;
    }
}
