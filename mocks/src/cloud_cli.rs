//! The real `aws` and `az` programs, set up to reach a fake cloud and nothing else.

use std::net::Ipv4Addr;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;
use tokio::net::TcpListener;
use tokio::task::JoinHandle;

use crate::aws::MockAws;
use crate::azure::{CLIENT, MockAzure, SECRET, TENANT};
use crate::cloud::MockCloud;
use crate::programs;

/// A user's shell that has one cloud's CLI, signed in to the fake, and a home folder of its own.
pub struct Shell {
    env: Vec<(String, String)>,
    home: TempDir,
    /// The proxy for every host but loopback. It closes each connection.
    proxy: JoinHandle<()>,
}

/// How a script ended.
#[derive(Debug)]
pub struct Ran {
    /// Its exit status.
    pub status: i32,
    /// Its standard error.
    pub log: String,
}

impl Shell {
    /// A shell with `aws`.
    pub async fn aws(cloud: &MockAws) -> Self {
        Self::new(&programs::aws(), cloud.env()).await
    }

    /// A shell with `az`, after `az login`.
    pub async fn az(cloud: &MockAzure) -> Self {
        let mut env = cloud.env();
        let authority = env.iter().find(|(name, _)| name == "SSL_CERT_FILE").unwrap().1.clone();
        env.push(("REQUESTS_CA_BUNDLE".into(), authority));
        let shell = Self::new(&programs::az(), env).await;
        let url = cloud.url();
        let clouds = format!(
            "[FakeCloud]\nendpoint_resource_manager = {url}/\nendpoint_active_directory = {url}\n\
             endpoint_active_directory_resource_id = {url}\nendpoint_management = {url}\n"
        );
        let config = "[cloud]\nname = FakeCloud\n[core]\ncollect_telemetry = false\n\
             instance_discovery = false\nsurvey_message = false\nerror_recommendation = off\n\
             [auto-upgrade]\nenable = false\n[extension]\nuse_dynamic_install = no\n";
        // Without a known version, `az` looks for a newer one.
        let versions = serde_json::json!({"versions": {"core": {"local": programs::AZ_VERSION}}});
        let folder = shell.home.path().join(".azure");
        std::fs::create_dir(&folder).unwrap();
        std::fs::write(folder.join("clouds.config"), clouds).unwrap();
        std::fs::write(folder.join("config"), config).unwrap();
        std::fs::write(folder.join("versionCheck.json"), versions.to_string()).unwrap();
        let login = format!("az login --service-principal -u {CLIENT} -p {SECRET} -t {TENANT}");
        let ran = shell.run(&login).await;
        assert_eq!(ran.status, 0, "{}", ran.log);
        shell
    }

    async fn new(program: &Path, mut env: Vec<(String, String)>) -> Self {
        let home = TempDir::new().unwrap();
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let proxy = tokio::spawn(async move { while listener.accept().await.is_ok() {} });
        let path = format!("{}:/usr/bin:/bin", program.parent().unwrap().display());
        let more = [
            ("PATH", path),
            ("HOME", home.path().display().to_string()),
            ("http_proxy", url.clone()),
            ("https_proxy", url),
            ("no_proxy", "127.0.0.1".into()),
        ];
        env.extend(more.map(|(name, value)| (name.to_owned(), value)));
        Self { env, home, proxy }
    }

    /// Its environment, for another program that the same user runs.
    pub fn env(&self) -> Vec<(String, String)> {
        self.env.clone()
    }

    /// Runs a script with `sh`.
    pub async fn run(&self, script: &str) -> Ran {
        let file = self.home.path().join("script.sh");
        std::fs::write(&file, script).unwrap();
        let mut sh = Command::new("/bin/sh");
        sh.arg(file).current_dir(self.home.path()).env_clear().envs(self.env());
        let output = tokio::task::spawn_blocking(move || sh.output()).await.unwrap().unwrap();
        let log = String::from_utf8_lossy(&output.stderr).into_owned();
        Ran { status: output.status.code().unwrap(), log }
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        self.proxy.abort();
    }
}
