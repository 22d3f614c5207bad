//! Builds our image from its Containerfile, and a containerd store with it that each Node clones.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use cloud_mocks::process::run;
use sha2::{Digest, Sha256};

use crate::endpoints;
use crate::host::home;
use crate::shell::{command, daemon, say, write};

pub const REPOSITORY: &str = "localhost/cloud-controller";
/// Our image with an entry point that only waits. It is the Pods' sandbox, stands in for the CSI
/// sidecars, and carries the workload.
pub const IDLE: &str = "localhost/idle:test";
const BASE: &str = "docker.io/library/debian:bookworm-slim";
const CONTAINERFILE: &str = include_str!("../../../../deploy/Containerfile");

/// The product, as it is in the image.
pub fn product() -> PathBuf {
    home().join("image/build/out/bin/cloud-controller")
}

/// Builds whatever the cache lacks for this product binary.
pub fn prepare(binary: &Path) {
    let folder = home().join("image");
    let test_layers = test_layers();
    let mut digest = Sha256::new();
    digest.update(fs::read(binary).unwrap());
    digest.update(CONTAINERFILE);
    digest.update(&test_layers);
    digest.update(run(&mut command("containerd --version")));
    let digest = hex::encode(digest.finalize());
    if fs::read_to_string(folder.join("digest")).is_ok_and(|built| built == digest) {
        return;
    }
    let _ = fs::remove_dir_all(&folder);
    fs::create_dir_all(product().parent().unwrap()).unwrap();
    prepare_base();

    say("Building the image");
    run(command("strip -o").arg(product()).arg(binary));
    write(folder.join("Containerfile"), without_rust_stage());
    write(folder.join("Containerfile.test"), test_layers);
    let build = |file: &str, options: &str| {
        let common = "build --layers --pull-never --isolation=chroot --ulimit=nproc=4096:4096";
        let mut build = buildah(&format!("{common} --build-context=build=build {options}"));
        run(build.args(["--file", file, "."]).current_dir(&folder));
    };
    build("Containerfile", &format!("--tag={REPOSITORY}:built"));
    build("Containerfile.test", &format!("--target=test --tag={REPOSITORY}:test"));
    build("Containerfile.test", &format!("--tag={IDLE}"));
    for (image, file) in [(&*format!("{REPOSITORY}:test"), "product.tar"), (IDLE, "idle.tar")] {
        run(buildah(&format!("push {image} docker-archive:{file}:{image}")).current_dir(&folder));
    }
    run(&mut buildah("rmi --prune"));
    let mut importer = command("unshare --net --mount --pid --fork --kill-child --mount-proc");
    run(importer.arg(std::env::current_exe().unwrap()).arg("as-importer").arg(&folder));
    write(folder.join("digest"), digest);
}

/// buildah with a store of its own, and in a mount namespace because it leaves mounts behind.
fn buildah(args: &str) -> Command {
    let mut buildah = command("unshare --mount buildah --storage-driver=overlay");
    buildah.arg("--root").arg(home().join("buildah/root"));
    buildah.arg("--runroot").arg(home().join("buildah/run"));
    buildah.args(args.split_whitespace());
    buildah
}

/// A minimal Debian takes the base image's name, so that no registry is needed.
fn prepare_base() {
    if buildah(&format!("inspect --type=image {BASE}")).output().unwrap().status.success() {
        return;
    }
    say("Bootstrapping Debian (once)");
    let archive = home().join("image/base.tar");
    run(command("unshare --mount mmdebstrap --mode=root --variant=minbase bookworm").arg(&archive));
    let container = run(&mut buildah("from scratch"));
    run(buildah(&format!("add {container}")).arg(&archive).arg("/"));
    let path = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
    run(&mut buildah(&format!("config --env={path} {container}")));
    run(&mut buildah(&format!("commit --rm {container} {BASE}")));
    fs::remove_file(archive).unwrap();
}

/// The Containerfile without its Rust stage. The build context `build` replaces that stage, and
/// holds the binary under test.
fn without_rust_stage() -> &'static str {
    &CONTAINERFILE[CONTAINERFILE.find("FROM debian:").expect("a stage on Debian")..]
}

/// Every container gets the fake's addresses, so that none asks a real metadata service.
fn test_layers() -> String {
    let env = endpoints::env().map(|(name, value)| format!("{name}={value}")).join(" ");
    format!(
        "FROM {REPOSITORY}:built AS test\nENV {env}\nRUN cloud-controller --version\n\
         FROM test\nENTRYPOINT [\"sh\", \"-c\", \"trap exit TERM; sleep infinity & wait\"]\n"
    )
}

/// Fills the containerd store. Runs as the init of its own namespaces, so its exit stops
/// containerd.
pub fn import(folder: &Path) {
    std::env::set_current_dir(folder).unwrap();
    run(&mut command("mount -t tmpfs tmpfs /run"));
    let disabled = r#"["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]"#;
    write(folder.join("containerd.toml"), format!("version = 2\ndisabled_plugins = {disabled}\n"));
    let mut containerd = command("containerd --config=containerd.toml --root");
    daemon(containerd.arg(folder.join("store")), &folder.join("containerd.log"));
    for _ in 0..300 {
        if Path::new("/run/containerd/containerd.sock").exists() {
            break;
        }
        std::thread::sleep(Duration::from_millis(100));
    }
    for archive in ["product.tar", "idle.tar"] {
        run(command("ctr --namespace=k8s.io images import").arg(archive));
        fs::remove_file(archive).unwrap();
    }
}

/// Gives a Node the store. Layers never change and are linked; the databases are copied.
pub fn clone_store(to: &Path) {
    let store = home().join("image/store");
    run(command("cp --archive --link").arg(&store).arg(to));
    for database in [
        "io.containerd.metadata.v1.bolt/meta.db",
        "io.containerd.snapshotter.v1.overlayfs/metadata.db",
    ] {
        fs::remove_file(to.join(database)).unwrap();
        fs::copy(store.join(database), to.join(database)).unwrap();
    }
}
