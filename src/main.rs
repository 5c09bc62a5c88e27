fn main() -> std::process::ExitCode {
    csi_attacher::cli()
}
