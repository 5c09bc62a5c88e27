//! Running a command in a guest, through the shell that `files/init` offers.

use anyhow::{Context, Result, ensure};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::Node;
use crate::lab::LIMIT;

const SUCCESS: &str = "the script succeeded\n";

impl Node {
    /// What the script printed. It stops at the first command that fails.
    pub async fn run(self, script: &str) -> Result<String> {
        let talk = async {
            let mut shell = TcpStream::connect((self.address(), 23)).await?;
            let wrapped = format!("exec 2>&1\nset -e\n{script}\necho {SUCCESS}exit\n");
            shell.write_all(wrapped.as_bytes()).await?;
            let mut output = Vec::new();
            shell.read_to_end(&mut output).await?;
            anyhow::Ok(String::from_utf8_lossy(&output).into_owned())
        };
        let output = tokio::time::timeout(LIMIT, talk).await;
        let output = output.with_context(|| format!("{self} does not finish {script:?}"))??;
        ensure!(
            output.ends_with(SUCCESS),
            "on {self}, {script:?} failed: {output}"
        );
        Ok(output.trim_end_matches(SUCCESS).to_owned())
    }
}
