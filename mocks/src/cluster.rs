//! A real etcd and kube-apiserver, with no kubelet and no other controller.

use std::fs;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::Command;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use reqwest::{Certificate, Method, StatusCode};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::process::{Process, free_port, until};
use crate::programs;

/// Who talks to the API server. The token of each is its name in lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum User {
    /// A member of `system:masters`.
    Admin,
    /// The service account `kube-system/cloud-controller-manager`.
    Controller,
    /// The user `visitor`, who may do nothing until a test grants it.
    Visitor,
}

impl User {
    /// Its bearer token.
    pub fn token(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

const TOKENS: &str = "admin,admin,1,system:masters
controller,system:serviceaccount:kube-system:cloud-controller-manager,2,system:serviceaccounts
visitor,visitor,3
";

/// The control plane of one test. It ends when dropped.
pub struct TestCluster {
    api_server: Option<Process>,
    etcd: Process,
    etcd_url: String,
    port: u16,
    /// The address at which kubelets reach it. Without one it listens on loopback only.
    advertised: Option<Ipv4Addr>,
    http: reqwest::Client,
    authority: CertifiedIssuer<'static, KeyPair>,
    folder: TempDir,
}

impl TestCluster {
    /// Starts etcd and kube-apiserver, and waits until the API server is ready.
    pub async fn start() -> Self {
        Self::start_at(None).await
    }

    /// A control plane for real kubelets, which reach it at `address`. It listens on every
    /// interface, so the caller must be in a network namespace of its own.
    pub async fn start_for_kubelets(address: Ipv4Addr) -> Self {
        Self::start_at(Some(address)).await
    }

    async fn start_at(advertised: Option<Ipv4Addr>) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let [etcd_url, peer_url] = [(); 2].map(|()| format!("http://127.0.0.1:{}", free_port()));
        let etcd = Process::spawn(
            Command::new(programs::cluster().join("etcd"))
                .arg("--data-dir")
                .arg(folder.path().join("etcd"))
                .args(["--listen-client-urls", &etcd_url, "--advertise-client-urls", &etcd_url])
                .args(["--listen-peer-urls", &peer_url, "--unsafe-no-fsync"]),
        );
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, "test cluster authority");
        let authority = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let http = reqwest::Client::builder()
            .no_proxy()
            .tls_certs_only([Certificate::from_der(authority.der()).unwrap()])
            .build()
            .unwrap();
        let port = free_port();
        let mut cluster =
            Self { api_server: None, etcd, etcd_url, port, advertised, http, authority, folder };
        let (certificate, key) = cluster.issue("kube-apiserver", "servers");
        let accounts = KeyPair::generate().unwrap();
        cluster.write("ca.crt", &cluster.authority.pem());
        cluster.write("server.crt", &certificate);
        cluster.write("server.key", &key);
        cluster.write("accounts.key", &accounts.serialize_pem());
        cluster.write("accounts.pub", &accounts.public_key_pem());
        cluster.write("tokens.csv", TOKENS);
        cluster.start_api_server().await;
        cluster
    }

    /// Kills the API server. Its data stays.
    pub fn stop_api_server(&mut self) {
        self.api_server = None;
    }

    /// Starts the API server, on the same port as before, and waits until it is ready.
    pub async fn start_api_server(&mut self) {
        let reach = match self.advertised {
            None => [
                "--bind-address=127.0.0.1",
                "--advertise-address=127.0.0.1",
                "--endpoint-reconciler-type=none",
                "--authorization-mode=RBAC",
            ],
            Some(address) => [
                "--bind-address=0.0.0.0",
                &format!("--advertise-address={address}"),
                "--enable-admission-plugins=NodeRestriction",
                "--authorization-mode=Node,RBAC",
            ],
        };
        let mut server = Process::spawn(
            Command::new(programs::cluster().join("kube-apiserver"))
                .current_dir(self.folder.path())
                .arg(format!("--etcd-servers={}", self.etcd_url))
                // For `kubectl logs`: there is no DNS for the Nodes' names.
                .arg("--kubelet-preferred-address-types=InternalIP")
                .arg(format!("--secure-port={}", self.port))
                .args(reach)
                .args([
                    "--tls-cert-file=server.crt",
                    "--tls-private-key-file=server.key",
                    "--client-ca-file=ca.crt",
                    "--token-auth-file=tokens.csv",
                    "--service-account-key-file=accounts.pub",
                    "--service-account-signing-key-file=accounts.key",
                    "--service-account-issuer=https://kubernetes.default.svc",
                    "--service-cluster-ip-range=10.96.0.0/16,fd00:96::/108",
                    "--allow-privileged",
                    // No kube-proxy runs beside the API server, so it must call a webhook at an
                    // endpoint IP.
                    "--enable-aggregator-routing",
                    "--enable-priority-and-fairness=false",
                ]),
        );
        until("the API server is ready", async || {
            assert!(self.etcd.is_running(), "etcd ended:\n{}", self.etcd.log());
            assert!(server.is_running(), "kube-apiserver ended:\n{}", server.log());
            let ready = self.request(Method::GET, "/readyz").send().await;
            ready.is_ok_and(|answer| answer.status().is_success())
                && self.get("/api/v1/namespaces/default/services/kubernetes").await.is_some()
        })
        .await;
        self.api_server = Some(server);
    }

    /// The API server's address.
    pub fn url(&self) -> String {
        format!("https://127.0.0.1:{}", self.port)
    }

    /// The API server's port.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// The cluster's certificate authority, in PEM.
    pub fn authority(&self) -> String {
        self.authority.pem()
    }

    /// A certificate and its key, in PEM, that are good for a client, and for a server at any
    /// of the API server's addresses.
    pub fn issue(&self, user: &str, group: &str) -> (String, String) {
        let mut names = vec!["127.0.0.1".into(), "localhost".into(), "10.96.0.1".into()];
        names.extend(self.advertised.map(|address| address.to_string()));
        let mut params = CertificateParams::new(names).unwrap();
        params.distinguished_name.push(DnType::CommonName, user);
        params.distinguished_name.push(DnType::OrganizationName, group);
        let key = KeyPair::generate().unwrap();
        (params.signed_by(&key, &self.authority).unwrap().pem(), key.serialize_pem())
    }

    /// A scratch folder that lives as long as the cluster.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Writes a file into the scratch folder.
    pub fn write(&self, name: &str, text: &str) -> PathBuf {
        let path = self.folder().join(name);
        fs::write(&path, text).unwrap();
        path
    }

    /// A kubeconfig file for `user`.
    pub fn kubeconfig(&self, user: User) -> PathBuf {
        let name = format!("{}.kubeconfig", user.token());
        let path = self.folder().join(&name);
        if path.exists() {
            return path;
        }
        let authority = self.folder().join("ca.crt");
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "test",
            "clusters": [{"name": "test", "cluster": {"server": self.url(), "certificate-authority": authority}}],
            "users": [{"name": "test", "user": {"token": user.token()}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        });
        self.write(&name, &config.to_string())
    }

    /// A request as [`User::Admin`].
    pub fn request(&self, method: Method, path: &str) -> reqwest::RequestBuilder {
        self.http.request(method, self.url() + path).bearer_auth(User::Admin.token())
    }

    /// The object at `path`, if there is one.
    pub async fn get(&self, path: &str) -> Option<Value> {
        let answer = self.request(Method::GET, path).send().await.unwrap();
        if answer.status() == StatusCode::NOT_FOUND { None } else { Some(body(answer).await) }
    }

    /// The objects of the collection at `path`.
    pub async fn list(&self, path: &str) -> Vec<Value> {
        let mut list = self.get(path).await.unwrap();
        serde_json::from_value(list["items"].take()).unwrap()
    }

    /// Adds `object` to the collection at `path`.
    pub async fn create(&self, path: &str, object: &Value) -> Value {
        body(self.request(Method::POST, path).json(object).send().await.unwrap()).await
    }

    /// Applies a JSON merge patch.
    pub async fn patch(&self, path: &str, patch: &Value) -> Value {
        let request = self.request(Method::PATCH, path).body(patch.to_string());
        let request = request.header("content-type", "application/merge-patch+json");
        body(request.send().await.unwrap()).await
    }

    /// Asks for the object at `path` to be deleted. Finalizers may keep it for a while.
    pub async fn delete(&self, path: &str) {
        body(self.request(Method::DELETE, path).send().await.unwrap()).await;
    }
}

async fn body(answer: reqwest::Response) -> Value {
    let (status, url) = (answer.status(), answer.url().clone());
    let text = answer.text().await.unwrap();
    assert!(status.is_success(), "{url}: {status}: {text}");
    serde_json::from_str(&text).unwrap()
}
