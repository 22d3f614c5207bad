//! The scenarios about volumes. Both contenders get the Go driver's own command line.
//!
//! No package has the Go drivers, so they run only if `GO_DRIVERS` names a folder with
//! `azurediskplugin` and `azurefileplugin`.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use cloud_mocks::aws::MockAws;
use cloud_mocks::azure::MockAzure;
use cloud_mocks::cloud::{Machine, MockCloud};
use cloud_mocks::cluster::User;
use cloud_mocks::csi::proto::{CreateVolumeRequest, GrowRequest, Mode, Volume};
use cloud_mocks::csi::{Driver, claim, filesystem, gib};
use cloud_mocks::devices::Devices;
use cloud_mocks::harsh::Harshness;
use cloud_mocks::storage::MockStorage;
use futures::future::join_all;
use serde_json::json;
use tokio::time::sleep;

use crate::arena::Contender::{Go, Ours};
use crate::arena::{Arena, BenchCloud, Contender, many, our_binary};
use crate::figures::{Figures, Stopwatch, mib};

const DISK: &str = "azurediskplugin";
const FILE: &str = "azurefileplugin";

fn go_drivers() -> Option<PathBuf> {
    let folder = std::env::var_os("GO_DRIVERS").map(PathBuf::from);
    if folder.is_none() {
        println!("\nGo's driver is left out: GO_DRIVERS is not set.");
    }
    folder
}

async fn start(arena: &Arena<MockAzure>, contender: Contender, program: &str) -> Driver {
    let (cloud, cluster) = (&arena.world.cloud, &arena.world.cluster);
    let mut command = match contender {
        Ours => Command::new(our_binary()),
        Go => Command::new(go_drivers().unwrap().join(program)),
    };
    let config = cloud.config_with_environment_file(match contender {
        Ours => json!({"vmType": "standard"}),
        // With any other tenant, Go asks the public login host about it.
        Go => json!({"vmType": "standard", "tenantId": "adfs"}),
    });
    command.arg0(program).env_clear().envs(cloud.env());
    command.env("AZURE_CREDENTIAL_FILE", cluster.write("azure.json", &config));
    command.arg("--kubeconfig").arg(cluster.kubeconfig(User::Admin));
    Driver::spawn(command).await
}

/// Repeats a failed call as a sidecar does.
async fn retried<T>(call: impl AsyncFn() -> tonic::Result<T>) -> T {
    let mut wait = Duration::from_secs(1);
    loop {
        match call().await {
            Ok(answer) => return answer,
            Err(status) => assert!(wait.as_secs() < 500, "the call keeps failing: {status}"),
        }
        sleep(wait).await;
        wait *= 2;
    }
}

async fn create(driver: &Driver, request: CreateVolumeRequest) -> Volume {
    let call = async || driver.controller().create_volume(request.clone()).await;
    retried(call).await.into_inner().volume.unwrap()
}

async fn disks(driver: &Driver, stem: &str, count: usize, machine: &Machine) -> Vec<Volume> {
    join_all((0..count).map(|n| create(driver, claim(&format!("pvc-{stem}-{n}"), machine)))).await
}

fn share(name: &str, machine: &Machine) -> CreateVolumeRequest {
    let volume_capabilities = vec![filesystem("", Mode::MultiNodeMultiWriter)];
    CreateVolumeRequest { volume_capabilities, ..claim(name, machine) }
}

async fn measure(contender: Contender, title: &str, run: impl AsyncFn() -> Figures) {
    if contender == Ours || go_drivers().is_some() {
        let (figures, row) = (run().await, contender.row(title));
        figures.record(row);
        row.record("Throttled", figures.count(|call| call.status == 429));
    }
}

pub async fn attach_to_one_machine(contender: Contender) {
    measure(contender, "Azure: 24 disks to one VM at once", async || {
        let arena = Arena::<MockAzure>::new(contender).await;
        let machine = arena.world.cloud.launch_large();
        arena.world.register_initialised(&machine).await;
        let driver = start(&arena, contender, DISK).await;
        let volumes = disks(&driver, "data", 24, &machine).await;
        arena.slow_down();
        let stopwatch = Stopwatch::start(arena.world.cloud.tap(), Some(&driver.process));
        join_all(volumes.iter().map(async |volume| {
            retried(async || driver.attach(volume, machine.node_name.clone()).await).await
        }))
        .await;
        stopwatch.stop(&driver.process)
    })
    .await;
}

pub async fn claim_shares(contender: Contender) {
    measure(contender, "Azure: 100 claims of file shares, 32 at a time", async || {
        let arena = Arena::<MockAzure>::new(contender).await;
        let (machine, driver) = (arena.world.cloud.launch(), start(&arena, contender, FILE).await);
        arena.slow_down();
        let stopwatch = Stopwatch::start(arena.world.cloud.tap(), Some(&driver.process));
        many(0..100, async |n| create(&driver, share(&format!("pvc-{n}"), &machine)).await).await;
        stopwatch.stop(&driver.process)
    })
    .await;
}

/// Each driver takes over the other's volumes, uses them and deletes them.
pub async fn hand_over() {
    for (first, second) in go_drivers().iter().flat_map(|_| [(Go, Ours), (Ours, Go)]) {
        let arena = Arena::<MockAzure>::new(first).await;
        let (cloud, machine) = (&arena.world.cloud, arena.world.cloud.launch());
        arena.world.register_initialised(&machine).await;
        let node = || machine.node_name.clone();
        let grow = async |driver: &Driver, volume: &Volume| {
            let volume_id = volume.volume_id.clone();
            let request = GrowRequest { volume_id, capacity_range: gib(200), ..Default::default() };
            driver.controller().controller_expand_volume(request).await.unwrap();
        };

        let maker = start(&arena, first, DISK).await;
        let disk = maker.create(claim("pvc-disk", &machine)).await;
        let lun = maker.attach(&disk, node()).await.unwrap();
        drop(maker);
        let heir = start(&arena, second, DISK).await;
        cloud.tap().forget();
        assert_eq!(heir.attach(&disk, node()).await.unwrap()["LUN"], lun["LUN"]);
        let writes = cloud.tap().writes().len();
        grow(&heir, &disk).await;
        heir.detach(&disk, node()).await;
        heir.delete(&disk).await.unwrap();
        assert_eq!(cloud.disks(), []);

        let files = start(&arena, first, FILE).await.create(share("pvc-files", &machine)).await;
        let heir = start(&arena, second, FILE).await;
        grow(&heir, &files).await;
        assert_eq!(cloud.shares()[0]["properties"]["shareQuota"], 200);
        heir.delete(&files).await.unwrap();
        assert!(cloud.shares().is_empty());
        println!(
            "\n{first:?} to {second:?}: done, with {writes} writes to take over the attachment."
        );
    }
}

pub async fn create_and_attach_on_aws() {
    let cloud = MockAws::open().await;
    // Zones take turns, so every third machine is in the first one's.
    let machines: Vec<_> = (0..45).map(|_| cloud.launch()).step_by(3).collect();
    let driver =
        Driver::start(our_binary(), &cloud, None, |command| _ = command.arg("--v=0")).await;
    let old = disks(&driver, "old", 300, &machines[0]).await;
    cloud.slow_down(Ours);
    // Until the driver's buckets have refilled.
    sleep(Duration::from_secs(25)).await;
    let stopwatch = Stopwatch::start(cloud.tap(), Some(&driver.process));
    let attach = old.iter().zip(machines.iter().cycle()).map(async |(volume, machine)| {
        retried(async || driver.attach(volume, cloud.node_id(machine)).await).await
    });
    tokio::join!(join_all(attach), disks(&driver, "new", 300, &machines[0]));
    stopwatch.stop(&driver.process).record(Ours.row("AWS: 300 EBS creates beside 300 attaches"));
}

/// Needs root, for loop devices.
pub async fn node_plugin<C: BenchCloud + MockStorage>() {
    let cloud = Arc::new(C::open().await);
    let (devices, machine) = (Devices::follow(&cloud), cloud.launch_large());
    let quiet = |command: &mut Command| _ = command.arg("--v=0");
    let controller = Driver::start(our_binary(), &*cloud, None, quiet).await;
    let node = Driver::start(our_binary(), &*cloud, Some(&machine), |command| {
        command.args(["--mode=node", "--v=0", "--http-endpoint=127.0.0.1:0", "--device-root"]);
        command.arg(devices.root(&machine));
    })
    .await;
    let usage = filesystem("ext4", Mode::SingleNodeWriter);
    let volumes = disks(&controller, "data", 20, &machine).await;
    let attach = volumes.iter().map(|volume| controller.attach(volume, cloud.node_id(&machine)));
    for (n, (volume, slot)) in volumes.iter().zip(join_all(attach).await).enumerate() {
        let slot = slot.unwrap();
        retried(async || node.stage(volume, &slot, &usage).await).await;
        node.publish(volume, &slot, &usage, &format!("pod-{n}"), false).await.unwrap();
    }
    // Until the threads that waited for the disks have ended.
    sleep(Duration::from_secs(12)).await;
    let stopwatch = Stopwatch::start(cloud.tap(), Some(&node.process));
    sleep(Harshness::REAL_TIME.read_lag * 5).await;
    let title = format!("{}: the node plugin, idle with 20 volumes", C::NAME);
    let row = Ours.row(&title);
    stopwatch.stop(&node.process).record(row);
    row.record("Resident MiB", mib(&node.process, "VmRSS:"));
    row.record("MiB that are not mapped files", mib(&node.process, "RssAnon:"));
}
