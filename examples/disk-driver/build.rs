//! Compiles the kubelet's registration service, without `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto/registration.proto");
    tonic_prost_build::configure()
        .build_transport(false)
        .compile_fds(protox::compile(["registration.proto"], ["proto"])?)?;
    Ok(())
}
