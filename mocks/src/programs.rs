//! Finds the real programs that tests run, and fetches each once into a cache.

use std::env::consts::{ARCH, OS};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use sha2::{Digest, Sha512};

use crate::process::run;

const CLUSTER_PACKAGES: &[&str] = &["kubernetes-server=1.34.3", "kubernetes-client=1.34.3", "etcd"];
const MOTO: &str = "moto[server]==5.2.7";
pub(crate) const AZ_VERSION: &str = "2.91.0";
const ENVTEST: &str = "envtest-v1.34.1";
const ENVTEST_RELEASES: &str =
    "https://github.com/kubernetes-sigs/controller-tools/releases/download";

/// The folder that holds `etcd`, `kube-apiserver` and `kubectl`.
pub fn cluster() -> PathBuf {
    if let Some(folder) = std::env::var_os("KUBEBUILDER_ASSETS").filter(|f| !f.is_empty()) {
        return folder.into();
    }
    cached("kubernetes-1.34", |folder| match conda() {
        Some(_) => conda_create(folder, CLUSTER_PACKAGES),
        None => download_envtest(folder),
    })
}

/// Like [`cluster`], with the kubelet, kube-proxy, the scheduler and the controller manager too.
pub fn whole_cluster() -> PathBuf {
    let folder = cluster();
    let cure = "install micromamba or conda, unset KUBEBUILDER_ASSETS, and remove that folder";
    assert!(folder.join("kubelet").exists(), "{} has no kubelet: {cure}", folder.display());
    folder
}

/// kube-controller-manager 1.25.3, which still has Go's AWS and Azure providers built in.
pub fn go_controller() -> PathBuf {
    cached("kubernetes-1.25.3", |folder| conda_create(folder, &["kubernetes-server=1.25.3"]))
        .join("kube-controller-manager")
}

/// Helm.
pub fn helm() -> PathBuf {
    cached("helm-4.2", |folder| conda_create(folder, &["kubernetes-helm=4.2.0"])).join("helm")
}

/// `moto_server`, an independent fake of AWS.
pub fn moto() -> PathBuf {
    cached("moto", |folder| pip_install(folder, MOTO)).join("moto_server")
}

/// The AWS CLI, version 2.
pub fn aws() -> PathBuf {
    cached("aws-2", |folder| conda_create(folder, &["awscli=2"])).join("aws")
}

/// The Azure CLI.
pub fn az() -> PathBuf {
    let package = format!("azure-cli=={AZ_VERSION}");
    cached(&format!("az-{AZ_VERSION}"), |folder| pip_install(folder, &package)).join("az")
}

/// The cache folder, which is kept between test runs.
pub fn cache() -> PathBuf {
    let home = || std::env::home_dir().expect("a home folder").join(".cache");
    let cache = std::env::var_os("XDG_CACHE_HOME").map_or_else(home, PathBuf::from);
    let cache = cache.join("cloud-controller");
    fs::create_dir_all(&cache).expect("the cache folder can be made");
    cache
}

/// The `bin` folder of a cache entry, which `install` fills if no earlier run has.
fn cached(name: &str, install: impl FnOnce(&Path)) -> PathBuf {
    let cache = cache();
    let lock = File::create(cache.join(format!("{name}.lock"))).unwrap();
    lock.lock().unwrap();
    let folder = cache.join(name);
    let complete = folder.join(".complete");
    if !complete.exists() {
        eprintln!("Fetching {name} into {} (once)", folder.display());
        if folder.exists() {
            fs::remove_dir_all(&folder).unwrap();
        }
        install(&folder);
        File::create(complete).unwrap();
    }
    folder.join("bin")
}

/// Compiling all modules ahead would take minutes, and few are used.
fn pip_install(folder: &Path, package: &str) {
    run(Command::new("python3").args(["-m", "venv"]).arg(folder));
    run(Command::new(folder.join("bin/pip")).args(["install", "--quiet", "--no-compile", package]));
}

fn conda() -> Option<&'static str> {
    let works = |program: &&str| Command::new(program).arg("--version").output().is_ok();
    ["micromamba", "mamba", "conda"].into_iter().find(works)
}

fn conda_create(folder: &Path, packages: &[&str]) {
    let conda = conda().unwrap_or_else(|| panic!("{packages:?} needs micromamba or conda"));
    let options = ["create", "--yes", "--quiet", "--override-channels", "-c", "conda-forge", "-p"];
    run(Command::new(conda).args(options).arg(folder).args(packages));
}

fn download_envtest(folder: &Path) {
    let (platform, sha512) = match (OS, ARCH) {
        ("linux", "x86_64") => (
            "linux-amd64",
            "c5e7c237ae18a8c65d0df1214b864ecd19aa9ff4f1383dbd477c202546d778c0f74efe15750ec38f57d8de26ba17cd62f404446cdd3c975399a5d4589de35cdd",
        ),
        ("linux", "aarch64") => (
            "linux-arm64",
            "bf13d2456183e66d084e28e1c9eed6a408fb77a06d8d1fd0461a7d9bc0c90b63d29ea67870b28f80d1f992acb026007d6f43987753c859c81d6a78bc1ca2c903",
        ),
        ("macos", "x86_64") => (
            "darwin-amd64",
            "d9e0464dc1708c36ab41147b5e364c8b8e201eafc14c299dcbe58ebeaa82c651b8e834647167a951ded8c6d08c616aadbae1673a54743f9c8fa15a278c78c0c0",
        ),
        ("macos", "aarch64") => (
            "darwin-arm64",
            "43d7c10b74100d20044df7c73be03e26f8243a9cb7c1d3035e581ee7bb0c7ffcaf759b9e182186b5bb2f47d1608835414ca443181a02d9ecb6c9cf04b43e3809",
        ),
        _ => panic!("no envtest archive is pinned for {OS} on {ARCH}: set KUBEBUILDER_ASSETS"),
    };
    unpack(&format!("{ENVTEST_RELEASES}/{ENVTEST}/{ENVTEST}-{platform}.tar.gz"), sha512, folder);
}

/// Downloads an envtest archive and, if it has the checksum, puts its programs in `folder/bin`.
fn unpack(url: &str, sha512: &str, folder: &Path) {
    let (archive, bin) = (folder.join("envtest.tar.gz"), folder.join("bin"));
    fs::create_dir_all(&bin).unwrap();
    run(Command::new("curl").args(["--fail", "--location", "--output"]).arg(&archive).arg(url));
    let found = hex::encode(Sha512::digest(fs::read(&archive).unwrap()));
    assert_eq!(found, sha512, "{url} does not have the pinned checksum");
    run(Command::new("tar")
        .arg("-xzf")
        .arg(&archive)
        .args(["--strip-components=2", "-C"])
        .arg(bin));
    fs::remove_file(archive).unwrap();
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An archive laid out like envtest's, as a URL and a checksum.
    fn archive(folder: &Path) -> (String, String) {
        fs::create_dir_all(folder.join("controller-tools/envtest")).unwrap();
        fs::write(folder.join("controller-tools/envtest/etcd"), "program").unwrap();
        run(Command::new("tar").current_dir(folder).args(["-czf", "a.tgz", "controller-tools"]));
        let path = folder.join("a.tgz");
        let sha512 = hex::encode(Sha512::digest(fs::read(&path).unwrap()));
        (format!("file://{}", path.display()), sha512)
    }

    #[test]
    fn an_archive_with_the_pinned_checksum_is_unpacked() {
        let scratch = tempfile::tempdir().unwrap();
        let (url, sha512) = archive(scratch.path());
        unpack(&url, &sha512, &scratch.path().join("out"));
        assert_eq!(fs::read_to_string(scratch.path().join("out/bin/etcd")).unwrap(), "program");
    }

    #[test]
    #[should_panic(expected = "does not have the pinned checksum")]
    fn an_archive_with_another_checksum_is_refused() {
        let scratch = tempfile::tempdir().unwrap();
        unpack(&archive(scratch.path()).0, "00", &scratch.path().join("out"));
    }
}
