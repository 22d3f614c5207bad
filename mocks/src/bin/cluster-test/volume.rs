//! A volume that moves with its Pod. The test acts as the provisioner and attacher sidecars, on the
//! socket of the chart's controller Pod. The real kubelets make the node calls.

use cloud_mocks::csi::proto::controller_client::ControllerClient;
use cloud_mocks::csi::proto::{AttachRequest, DeleteRequest, DetachRequest, Mode, Volume};
use cloud_mocks::csi::{claim, filesystem};
use serde_json::{Value, json};
use tonic::transport::{Channel, Endpoint};

use crate::chart::{self, RELEASE, Variant};
use crate::client;
use crate::node::Node;
use crate::rig::{Fake, Rig, condition, items, text};
use crate::shell::{require, say, wait};
use crate::vpc::GATEWAY;
use crate::workload::{self, PODS, Pod};

const ATTACHMENTS: &str = "/apis/storage.k8s.io/v1/volumeattachments";
const NAME: &str = "notes";
const FINALIZER: &str = "external-attacher/test";
const SYSTEM_PODS: &str = "/api/v1/namespaces/kube-system/pods";

pub async fn moves_with_its_pod(rig: &Rig) {
    chart::install(rig, Variant::WithDisks);
    let mut sidecars = Sidecars::provision(rig).await;
    let note = format!("{:032x}", fastrand::u128(..));
    let [first, second] = &rig.nodes[..] else { panic!("the cluster has two Nodes") };

    let pod = sidecars.start_pod(first).await;
    client::get(GATEWAY, pod.address, "/read").await.expect_err("a new volume is empty");
    client::get(GATEWAY, pod.address, &format!("/write?{note}")).await.unwrap();
    sidecars.unmount().await;
    sidecars.detach(first).await;

    let pod = sidecars.start_pod(second).await;
    assert_eq!(client::get(GATEWAY, pod.address, "/read").await, Ok(note));
    // As when the Node is shut down in a hurry: the plugin is told to stop before the Pod is.
    rig.kubectl(&format!("cordon {}", second.name()));
    let plugin = node_plugin(rig, second).await;
    rig.cluster.delete(&plugin).await;
    sidecars.unmount().await;
    assert!(rig.get(&plugin).await.is_ok(), "the node plugin stopped before the unmount");
    sidecars.detach(second).await;
    rig.kubectl(&format!("uncordon {}", second.name()));

    sidecars.delete_volume().await;
    chart::install(rig, Variant::Usual);
    say(format!(
        "ok: a Pod wrote to a volume on {}, and read it on {}",
        first.name(),
        second.name()
    ));
}

struct Sidecars<'a> {
    rig: &'a Rig,
    driver: &'static str,
    controller: ControllerClient<Channel>,
    volume: Volume,
}

impl<'a> Sidecars<'a> {
    async fn provision(rig: &'a Rig) -> Self {
        let driver = match rig.fake {
            Fake::Aws(_) => "ebs.csi.aws.com",
            Fake::Azure(_) => "disk.csi.azure.com",
        };
        let mut controller = connect(rig).await;
        let request = claim("pvc-notes", &rig.nodes[0].machine);
        let volume = controller.create_volume(request).await.unwrap().into_inner().volume.unwrap();
        let source = json!({
            "driver": driver, "volumeHandle": volume.volume_id, "fsType": "ext4",
            "volumeAttributes": volume.volume_context,
        });
        let spec = json!({
            "capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"], "csi": source,
            "claimRef": {"namespace": "default", "name": NAME},
        });
        let object = |spec| json!({"metadata": {"name": NAME}, "spec": spec});
        rig.cluster.create("/api/v1/persistentvolumes", &object(spec)).await;
        let spec = json!({
            "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}},
            "volumeName": NAME,
        });
        rig.cluster
            .create("/api/v1/namespaces/default/persistentvolumeclaims", &object(spec))
            .await;
        Self { rig, driver, controller, volume }
    }

    /// The id under which the node plugin has registered with its kubelet.
    async fn node_id(&self, node: &Node) -> String {
        wait(&format!("the driver is registered on {}", node.name()), async || {
            let path = format!("/apis/storage.k8s.io/v1/csinodes/{}", node.name());
            let csi_node = self.rig.get(&path).await?;
            let driver =
                items(&csi_node["spec"]["drivers"]).iter().find(|d| d["name"] == self.driver);
            Ok(text(&driver.ok_or("it is not")?["nodeID"]).into())
        })
        .await
    }

    async fn start_pod(&mut self, node: &Node) -> Pod {
        let rig = self.rig;
        let node_id = self.node_id(node).await;
        assert_eq!(node_id, rig.cloud.node_id(&node.machine));
        let mut spec = workload::pod_spec();
        spec["nodeSelector"] = json!({"kubernetes.io/hostname": node.name()});
        spec["securityContext"] = json!({"fsGroup": 65532});
        let push = |list: &mut Value, item| list.as_array_mut().unwrap().push(item);
        push(
            &mut spec["volumes"],
            json!({"name": NAME, "persistentVolumeClaim": {"claimName": NAME}}),
        );
        push(
            &mut spec["containers"][0]["volumeMounts"],
            json!({"name": NAME, "mountPath": "/data"}),
        );
        rig.cluster.create(PODS, &json!({"metadata": {"name": NAME}, "spec": spec})).await;

        let attachment = wait("Kubernetes asks for the volume", async || {
            let mut all = rig.cluster.list(ATTACHMENTS).await.into_iter();
            all.find(|a| a["spec"]["nodeName"] == node.name()).ok_or("no VolumeAttachment".into())
        })
        .await;
        let request = AttachRequest {
            volume_id: self.volume.volume_id.clone(),
            node_id,
            volume_capability: Some(filesystem("ext4", Mode::SingleNodeWriter)),
            volume_context: self.volume.volume_context.clone(),
        };
        let attached = self.controller.controller_publish_volume(request).await.unwrap();
        node.show_disks(&rig.devices.attached(&node.machine));
        let status =
            json!({"attached": true, "attachmentMetadata": attached.into_inner().publish_context});
        let path = attachment_path(&attachment);
        rig.cluster.patch(&path, &json!({"metadata": {"finalizers": [FINALIZER]}})).await;
        rig.cluster.patch(&format!("{path}/status"), &json!({"status": status})).await;

        wait("the Pod with the volume is ready", async || {
            let pod = rig.get(&format!("{PODS}/{NAME}")).await?;
            Pod::if_ready(&pod).ok_or_else(|| pod["status"].to_string())
        })
        .await
    }

    /// Kubernetes deletes the VolumeAttachment once the kubelet has unmounted the volume.
    async fn unmount(&self) {
        let rig = self.rig;
        rig.kubectl(&format!("delete pod {NAME} --timeout=180s"));
        wait("Kubernetes asks for the detach", async || {
            let attachment = rig.cluster.list(ATTACHMENTS).await.remove(0);
            require(attachment["metadata"]["deletionTimestamp"].is_string(), attachment)
        })
        .await;
    }

    async fn detach(&mut self, node: &Node) {
        let rig = self.rig;
        let node_id = self.node_id(node).await;
        let request = DetachRequest { volume_id: self.volume.volume_id.clone(), node_id };
        self.controller.controller_unpublish_volume(request).await.unwrap();
        node.show_disks(&[]);
        assert!(rig.cloud.disks().iter().all(|disk| disk.attached.is_empty()), "still attached");
        let path = attachment_path(&rig.cluster.list(ATTACHMENTS).await[0]);
        rig.cluster.patch(&path, &json!({"metadata": {"finalizers": null}})).await;
    }

    async fn delete_volume(mut self) {
        self.rig.kubectl(&format!("delete pvc/{NAME} pv/{NAME} --timeout=180s"));
        let request = DeleteRequest { id: self.volume.volume_id, ..DeleteRequest::default() };
        self.controller.delete_volume(request).await.unwrap();
    }
}

fn attachment_path(attachment: &Value) -> String {
    format!("{ATTACHMENTS}/{}", text(&attachment["metadata"]["name"]))
}

/// The path of the node plugin's Pod.
async fn node_plugin(rig: &Rig, node: &Node) -> String {
    let query = format!(
        "labelSelector=app.kubernetes.io/component=disk-node&fieldSelector=spec.nodeName={}",
        node.name()
    );
    let pods = rig.cluster.list(&format!("{SYSTEM_PODS}?{query}")).await;
    format!("{SYSTEM_PODS}/{}", text(&pods[0]["metadata"]["name"]))
}

async fn connect(rig: &Rig) -> ControllerClient<Channel> {
    let selector = format!("app.kubernetes.io/instance={RELEASE},app.kubernetes.io/component=disk");
    let pods = format!("{SYSTEM_PODS}?labelSelector={selector}");
    let pod = wait("a CSI controller is ready", async || {
        let mut pods = rig.cluster.list(&pods).await.into_iter();
        pods.find(|pod| condition(pod, "Ready")["status"] == "True").ok_or("none is".into())
    })
    .await;
    let node = rig.nodes.iter().find(|node| pod["spec"]["nodeName"] == node.name()).unwrap();
    let volumes = format!("var/lib/kubelet/pods/{}/volumes", text(&pod["metadata"]["uid"]));
    let socket = node.folder.join(volumes).join("kubernetes.io~empty-dir/socket/csi.sock");
    // That path is too long for a socket address.
    let link = rig.folder.join("csi.sock");
    std::os::unix::fs::symlink(socket, &link).unwrap();
    let endpoint = Endpoint::try_from(format!("unix://{}", link.display())).unwrap();
    let connect = async || endpoint.connect().await.map_err(|error| error.to_string());
    ControllerClient::new(wait("the CSI controller listens", connect).await)
}
