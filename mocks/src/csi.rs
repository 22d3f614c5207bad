//! A client of a CSI driver, which acts as the sidecars and the kubelet.

#![allow(missing_docs, reason = "each method is the CSI call of its name")]

#[allow(clippy::all, reason = "generated")]
pub mod proto {
    tonic::include_proto!("csi.v1");
}

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;

use crate::cloud::Machine;
use crate::process::{Process, eventually};
use crate::storage::MockStorage;
use tempfile::TempDir;
use tonic::transport::{Channel, Endpoint};

use self::proto::controller_client::ControllerClient;
use self::proto::node_client::NodeClient;
use self::proto::volume_capability::AccessType;
use self::proto::*;

pub const GIB: i64 = 1 << 30;

pub type Values = BTreeMap<String, String>;

/// A running driver.
pub struct Driver {
    pub process: Process,
    pub channel: Channel,
    folder: TempDir,
}

impl Driver {
    /// Starts the driver as if on `machine`. With `None`, no metadata service answers.
    pub async fn start(
        binary: impl AsRef<std::ffi::OsStr>,
        cloud: &impl MockStorage,
        machine: Option<&Machine>,
        extend: impl FnOnce(&mut Command),
    ) -> Self {
        let folder = TempDir::new().unwrap();
        let config = folder.path().join("cloud.conf");
        std::fs::write(&config, cloud.cloud_config()).unwrap();
        let mut command = Command::new(binary);
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap());
        command
            .args(["csi", "--v=9", "--cloud-provider", cloud.provider(), "--cloud-config"])
            .arg(config);
        match machine {
            Some(machine) => {
                command.envs(cloud.run_on(machine)).env("CSI_NODE_NAME", &machine.node_name)
            }
            None => command.envs(cloud.env()).arg("--mode=controller"),
        };
        extend(&mut command);
        Self::spawn_in(folder, command).await
    }

    /// Starts the driver from a command line that lacks only `--endpoint`.
    pub async fn spawn(command: Command) -> Self {
        Self::spawn_in(TempDir::new().unwrap(), command).await
    }

    async fn spawn_in(folder: TempDir, mut command: Command) -> Self {
        let endpoint = format!("unix://{}", folder.path().join("csi.sock").display());
        let process = Process::spawn(command.arg(format!("--endpoint={endpoint}")));
        let endpoint = Endpoint::try_from(endpoint).unwrap();
        let channel =
            eventually("the driver listens", async || endpoint.connect().await.ok()).await;
        Self { process, channel, folder }
    }

    pub fn controller(&self) -> ControllerClient<Channel> {
        ControllerClient::new(self.channel.clone())
    }

    pub fn node(&self) -> NodeClient<Channel> {
        NodeClient::new(self.channel.clone())
    }

    /// A path such as the kubelet would pass, with a space in it.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join("kubelet dir").join(name)
    }

    pub async fn create(&self, request: CreateVolumeRequest) -> Volume {
        self.controller().create_volume(request).await.unwrap().into_inner().volume.unwrap()
    }

    pub async fn attach(&self, volume: &Volume, node: String) -> tonic::Result<Values> {
        let request = AttachRequest {
            volume_id: volume.volume_id.clone(),
            node_id: node,
            volume_capability: Some(raw()),
            volume_context: volume.volume_context.clone(),
        };
        Ok(self.controller().controller_publish_volume(request).await?.into_inner().publish_context)
    }

    pub async fn detach(&self, volume: &Volume, node_id: String) {
        let request = DetachRequest { volume_id: volume.volume_id.clone(), node_id };
        self.controller().controller_unpublish_volume(request).await.unwrap();
    }

    pub async fn delete(&self, volume: &Volume) -> tonic::Result<()> {
        self.controller()
            .delete_volume(DeleteRequest { id: volume.volume_id.clone(), secrets: Values::new() })
            .await
            .map(drop)
    }

    pub async fn stage(
        &self,
        volume: &Volume,
        slot: &Values,
        usage: &VolumeCapability,
    ) -> tonic::Result<()> {
        let request = StageRequest {
            volume_id: volume.volume_id.clone(),
            publish_context: slot.clone(),
            staging_target_path: self.staging(volume),
            volume_capability: Some(usage.clone()),
            volume_context: volume.volume_context.clone(),
            secrets: Values::new(),
        };
        self.node().node_stage_volume(request).await.map(drop)
    }

    pub fn staging(&self, volume: &Volume) -> String {
        self.path(&volume.volume_id.replace(['/', '#'], "-"))
            .join("globalmount")
            .display()
            .to_string()
    }

    pub async fn publish(
        &self,
        volume: &Volume,
        slot: &Values,
        usage: &VolumeCapability,
        pod: &str,
        readonly: bool,
    ) -> tonic::Result<PathBuf> {
        let request = PublishRequest {
            volume_id: volume.volume_id.clone(),
            publish_context: slot.clone(),
            staging_target_path: self.staging(volume),
            target_path: self.path(pod).display().to_string(),
            volume_capability: Some(usage.clone()),
            volume_context: volume.volume_context.clone(),
            readonly,
            secrets: Values::new(),
        };
        self.node().node_publish_volume(request).await.map(|_| self.path(pod))
    }

    pub fn at(&self, volume: &Volume, pod: &str) -> PathRequest {
        PathRequest {
            volume_id: volume.volume_id.clone(),
            path: self.path(pod).display().to_string(),
        }
    }

    /// Unpublishes the volume from the Pods and unstages it, each twice.
    pub async fn unmount(&self, volume: &Volume, pods: &[&str]) {
        for pod in pods.iter().chain(pods) {
            self.node().node_unpublish_volume(self.at(volume, pod)).await.unwrap();
            assert!(!self.path(pod).exists());
        }
        for _ in 0..2 {
            let request =
                PathRequest { volume_id: volume.volume_id.clone(), path: self.staging(volume) };
            self.node().node_unstage_volume(request).await.unwrap();
        }
    }
}

impl Drop for Driver {
    /// A failed test must not leave mounts behind.
    fn drop(&mut self) {
        let table = std::fs::read_to_string("/proc/self/mounts").unwrap_or_default();
        let points = table
            .lines()
            .rev()
            .filter_map(|line| Some(line.split(' ').nth(1)?.replace("\\040", " ")));
        for point in points.filter(|point| point.starts_with(self.folder.path().to_str().unwrap()))
        {
            let _ = Command::new("umount").arg("--lazy").arg(point).status();
        }
    }
}

pub fn usage(access_type: AccessType, mode: Mode) -> VolumeCapability {
    VolumeCapability {
        access_type: Some(access_type),
        access_mode: Some(AccessMode { mode: mode.into() }),
    }
}

pub fn filesystem(fs_type: &str, mode: Mode) -> VolumeCapability {
    usage(
        AccessType::Mount(MountVolume { fs_type: fs_type.into(), ..MountVolume::default() }),
        mode,
    )
}

pub fn raw() -> VolumeCapability {
    usage(AccessType::Block(Empty {}), Mode::SingleNodeWriter)
}

pub fn gib(gib: i64) -> Option<CapacityRange> {
    Some(CapacityRange { required_bytes: gib * GIB, limit_bytes: 0 })
}

/// A request for one GiB in the machine's zone.
pub fn claim(name: &str, machine: &Machine) -> CreateVolumeRequest {
    let zone = Topology {
        segments: [("topology.kubernetes.io/zone".into(), machine.zone.clone())].into(),
    };
    CreateVolumeRequest {
        name: name.into(),
        capacity_range: gib(1),
        volume_capabilities: vec![filesystem("", Mode::SingleNodeWriter)],
        accessibility_requirements: Some(TopologyRequirement {
            requisite: vec![zone],
            preferred: Vec::new(),
        }),
        ..CreateVolumeRequest::default()
    }
}

pub fn code<T: std::fmt::Debug>(result: tonic::Result<T>) -> tonic::Code {
    result.unwrap_err().code()
}
