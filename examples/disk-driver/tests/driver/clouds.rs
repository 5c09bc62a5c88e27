//! Starting the driver on a fake cloud.

use anyhow::Result;
use fake_clouds::compute::{Compute, REGION, TOKEN};
use fake_clouds::ec2::Ec2;

use crate::rig::Launch;

pub trait Cloud {
    /// It runs only the controller, unless `args` names a node.
    fn driver(&self, args: &[&str]) -> Result<Launch>;
}

impl Cloud for Ec2 {
    fn driver(&self, args: &[&str]) -> Result<Launch> {
        ebs_driver(self.url(), self.region(), args)
    }
}

impl Cloud for Compute {
    /// The token file keeps it off the credential chain.
    fn driver(&self, args: &[&str]) -> Result<Launch> {
        let launch = Launch::new(&[
            "--backend=gce",
            "--project=p",
            "--cloud-endpoint",
            self.url(),
            &format!("--zone={REGION}-a"),
        ])?;
        let (token, root) = (launch.dir.join("token"), launch.dir.join("root"));
        std::fs::write(&token, TOKEN)?;
        std::fs::create_dir_all(root.join("sys/block"))?;
        let has_node = args.iter().any(|arg| arg.starts_with("--node-"));
        let mode = if has_node {
            "--mode=all"
        } else {
            "--mode=controller"
        };
        Ok(launch
            .with(&[
                mode,
                "--access-token-file",
                &token.to_string_lossy(),
                "--host-root",
                &root.to_string_lossy(),
            ])
            .with(args))
    }
}

pub fn ebs_driver(url: &str, region: &str, args: &[&str]) -> Result<Launch> {
    let mut launch = Launch::new(&[
        "--backend=ebs",
        "--cloud-endpoint",
        url,
        &format!("--zone={region}a"),
    ])?
    .with(args);
    if args.iter().any(|arg| arg.starts_with("--node-")) {
        let root = launch.dir.join("root");
        std::fs::create_dir_all(root.join("sys/block"))?;
        launch = launch.with(&["--host-root", &root.to_string_lossy()]);
    } else {
        launch = launch.with(&["--mode=controller"]);
    }
    let env = [
        ("AWS_EC2_METADATA_DISABLED", "true"),
        // In case a library ever ignores the line above.
        ("AWS_EC2_METADATA_SERVICE_ENDPOINT", url),
        ("AWS_REGION", region),
        ("AWS_ACCESS_KEY_ID", "dummy"),
        ("AWS_SECRET_ACCESS_KEY", "dummy"),
    ];
    launch
        .env
        .extend(env.map(|(name, value)| (name.into(), value.into())));
    Ok(launch)
}
