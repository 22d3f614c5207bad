//! The part that runs on the host: it prepares, starts each VPC, and cleans up after it.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{ExitCode, Stdio};

use cloud_mocks::programs;
use futures::future::select_all;
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::boot::KUBELET_SYSCTLS;
use crate::plan::{Cluster, Plan, USAGE};
use crate::shell::{command, exec, say};
use crate::{cgroups, image, needs};

/// The name of a run's folder, by which its loop devices are found.
const RUN: &str = "cluster-test-run";

/// The folder of the image, the logs and the present run.
pub fn home() -> PathBuf {
    programs::cache().join("cluster-test")
}

pub fn main(args: &[&str]) -> ExitCode {
    let outcome = Plan::parse(args).map_err(|why| format!("{why}\n{USAGE}")).and_then(|plan| {
        needs::satisfy(&plan.product).map_err(|why| format!("cannot run here: {why}"))?;
        run_all(&plan)
    });
    match outcome {
        Ok(()) => {
            say("cluster-test passed");
            ExitCode::SUCCESS
        }
        Err(why) => {
            eprintln!("cluster-test: {why}");
            ExitCode::FAILURE
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn run_all(plan: &Plan) -> Result<(), String> {
    fs::create_dir_all(home()).unwrap();
    let lock = File::create(home().join("lock")).unwrap();
    lock.try_lock().map_err(|_| "another cluster-test is running")?;
    // A previous run that was killed could not clean up after itself.
    clean_up();
    image::prepare(&plan.product);
    let sysctls = machine_sysctls();
    let mut signals = [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()]
        .map(|kind| signal(kind).unwrap());
    let mut failed = Vec::new();
    for cluster in plan.clusters() {
        let passed = run_vpc(plan, cluster, &mut signals).await;
        clean_up();
        assert_eq!(machine_sysctls(), sysctls, "the machine's sysctls have changed");
        if !passed? {
            failed.push(cluster.name());
        }
    }
    if failed.is_empty() {
        return Ok(());
    }
    let logs = home().join("logs");
    Err(format!("FAILED on {}. The logs are in {}", failed.join(", "), logs.display()))
}

fn machine_sysctls() -> Vec<String> {
    let read = |(name, _): &(&str, &str)| fs::read_to_string(Path::new("/proc/sys").join(name));
    KUBELET_SYSCTLS.iter().flat_map(read).collect()
}

/// Whether the cluster's checks passed. An error aborts the whole test.
async fn run_vpc(plan: &Plan, cluster: Cluster, signals: &mut [Signal]) -> Result<bool, String> {
    let folder = home().join(RUN);
    let logs = home().join("logs").join(cluster.name());
    let _ = fs::remove_dir_all(&logs);
    fs::create_dir_all(&logs).unwrap();
    fs::create_dir_all(folder.join("tmp")).unwrap();
    std::os::unix::fs::symlink(&logs, folder.join("logs")).unwrap();
    // A copy, so that a build during the run does not replace what Nodes and Pods execute.
    fs::copy(std::env::current_exe().unwrap(), folder.join("cluster-test")).unwrap();
    cgroups::create_root().map_err(|why| format!("cannot run here: it needs cgroups: {why}"))?;

    let mut vpc = command("unshare --net --mount --pid --fork --kill-child --mount-proc");
    vpc.arg(folder.join("cluster-test")).arg("as-vpc").arg(&folder).args(plan.args_for(cluster));
    // Proxies and cloud credentials in the caller's environment must not reach the cluster.
    let kept = ["PATH", "HOME", "XDG_CACHE_HOME", "KUBEBUILDER_ASSETS"];
    vpc.env_clear().envs(kept.iter().filter_map(|name| Some((name, std::env::var_os(name)?))));
    vpc.env("TMPDIR", folder.join("tmp")).stdin(Stdio::piped()).process_group(0);
    let mut vpc = tokio::process::Command::from(vpc).spawn().unwrap();
    fs::write(folder.join("vpc.pid"), vpc.id().unwrap().to_string()).unwrap();
    // The VPC ends when this pipe closes, and so also if this process is killed.
    let lifeline = vpc.stdin.take();
    tokio::select! {
        status = vpc.wait() => return Ok(status.unwrap().success()),
        _ = select_all(signals.iter_mut().map(|signal| Box::pin(signal.recv()))) => {}
    }
    drop(lifeline);
    vpc.wait().await.unwrap();
    Err("interrupted".into())
}

/// Removes what outlives a VPC's namespaces.
fn clean_up() {
    for line in exec("losetup --list --noheadings --raw --output NAME,BACK-FILE").lines() {
        if let Some((device, file)) = line.split_once(' ')
            && file.contains(&format!("/{RUN}/"))
        {
            // This fails only if the device has just been freed.
            let _ = command("losetup --detach").arg(device).output();
        }
    }
    cgroups::remove_root();
    if home().join(RUN).exists() {
        fs::remove_dir_all(home().join(RUN)).unwrap();
    }
}
