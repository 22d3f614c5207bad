//! The EBS driver as a replacement for the Go driver: its flags, environment, metrics and volumes.

use std::sync::{Arc, Mutex};

use cloud_api::{
    Attachment, DriverOptions, ErrorKind, Metric, Metrics, Parameters, Source, Values, Volume,
};
use cloud_conformance::disks::{connect, request, values};
use cloud_mocks::cloud::MockCloud;
use cloud_mocks::storage::{MockStorage, device_tree};
use cloud_mocks::tap::{Fault, Refusal};

use crate::ebs::{of_class, rig};

/// The Go driver's client tokens for the name `abc`: the SHA-256 of `abc`, and then of `abc-2`.
const TOKENS: [&str; 2] = [
    "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad",
    "077ea90920a53976eb17ecb19d40ccb9b74fa97aed968ef9f080a55a82b75435",
];

fn flags(given: &[(&str, &str)]) -> DriverOptions {
    let mut options = DriverOptions::default();
    options.options = Parameters::lenient(&values(given), &[]);
    options
}

fn on_node(mut options: DriverOptions, instance_type: &str) -> DriverOptions {
    options.node.provider_id = Some("aws:///us-east-1b/i-0abc".into());
    options.node.labels = [
        ("topology.kubernetes.io/zone", "us-east-1b"),
        ("node.kubernetes.io/instance-type", instance_type),
        ("ebs.csi.aws.com/enis-count", "3"),
        ("ebs.csi.aws.com/non-csi-ebs-volumes-count", "4"),
    ]
    .into();
    options
}

#[tokio::test]
async fn without_a_config_the_region_comes_from_the_environment_metadata_or_the_node() {
    let mut rig = rig().await;
    let (machine, plain) = (rig.cloud.launch(), rig.setup.env.clone());
    rig.setup.config = None;
    let variables =
        vec![("AWS_REGION".into(), "us-east-1".into()), ("AWS_EC2_ENDPOINT".into(), String::new())];
    for (n, (env, mut options)) in [
        (variables, flags(&[])),
        (rig.cloud.run_on(&machine), flags(&[])),
        (Vec::new(), on_node(flags(&[]), "m5.large")),
    ]
    .into_iter()
    .enumerate()
    {
        rig.setup.env = plain.clone().into_iter().chain(env).collect();
        options.extra_tags =
            values(&[("KubernetesCluster", "a.k8s.local"), ("team", r#"{{ "A" | toLower }}"#)]);
        let disks = rig.driver("disk").disks(&rig.setup, &options).await.unwrap();
        let name = format!("pvc-{n}");

        let id = disks.create(&request(&name, 1, &machine)).await.unwrap().id;

        let tags = [
            ("CSIVolumeName", &*name),
            ("KubernetesCluster", "a.k8s.local"),
            ("ebs.csi.aws.com/cluster", "true"),
            ("team", "a"),
        ];
        assert_eq!(rig.cloud.volume(&id).1, values(&tags));
        assert_eq!(rig.cloud.take_signers(), ["made-up-key us-east-1 ec2"]);
    }
}

#[tokio::test]
async fn a_node_knows_its_attach_limit_from_the_sources_that_it_is_given() {
    let mut rig = rig().await;
    rig.setup.env.extend(rig.cloud.run_on(&rig.cloud.launch()));
    for (sources, instance_type, limit) in [
        ("imds,kubernetes", "g7e.48xlarge", 25),
        ("kubernetes,imds", "g7e.48xlarge", 127),
        ("kubernetes", "p5e.48xlarge", 63),
        ("kubernetes", "c7i.metal-48xl", 78),
        ("kubernetes", "m5.metal", 30),
        ("kubernetes", "u7i-6tb.112xlarge", 127),
        ("metadata-labeler", "m5.large", 20),
    ] {
        let options = on_node(flags(&[("metadata-sources", sources)]), instance_type);
        let host = rig.driver("disk").host(&rig.setup, &options).await.unwrap();
        assert_eq!(
            host.describe().await.unwrap().max_volumes,
            Some(limit),
            "{sources} {instance_type}"
        );
    }
    let unknown = rig.driver("disk").host(&rig.setup, &flags(&[("metadata-sources", "dns")])).await;
    assert!(unknown.err().unwrap().to_string().contains("metadata-sources"));
}

#[derive(Default)]
struct Recorded(Mutex<Vec<(&'static str, String)>>);

impl Metrics for Recorded {
    fn record(&self, metric: &Metric, labels: &[&str], _: f64) {
        assert_eq!(metric.labels.len(), labels.len());
        self.0.lock().unwrap().push((metric.name, labels.join(" ")));
    }
}

#[tokio::test]
async fn calls_are_counted_under_the_go_drivers_names_and_carry_the_user_agent() {
    let mut rig = rig().await;
    let (recorded, agents) = (Arc::new(Recorded::default()), Arc::new(Mutex::new(Vec::new())));
    rig.setup.metrics = recorded.clone();
    let heard = agents.clone();
    rig.cloud.tap().overhear(move |request| {
        heard
            .lock()
            .unwrap()
            .push(request.headers()["x-amz-user-agent"].to_str().unwrap().to_owned());
    });
    for (deprecated, sets) in [("false", 1), ("true", 2)] {
        let options = flags(&[("deprecated-metrics", deprecated), ("user-agent-extra", "helm")]);
        let disks = rig.driver("disk").disks(&rig.setup, &options).await.unwrap();
        rig.cloud.tap().fail("DescribeSnapshots", 1, Fault::Refuse(Refusal::Throttled));
        rig.cloud.tap().fail("DescribeSnapshots", 1, Fault::Refuse(Refusal::Internal));

        disks.snapshots(None).await.unwrap();

        let all = std::mem::take(&mut *recorded.0.lock().unwrap());
        let current: Vec<_> =
            all.iter().step_by(sets).map(|(name, labels)| (*name, &**labels)).collect();
        let expected = [
            ("aws_ebs_csi_api_request_throttles_total", "DescribeSnapshots"),
            ("aws_ebs_csi_api_request_errors_total", "DescribeSnapshots InternalError"),
            ("aws_ebs_csi_api_request_duration_seconds", "DescribeSnapshots"),
        ];
        assert_eq!((current, all.len()), (expected.to_vec(), 3 * sets));
        let declared = rig.driver("disk").info().metrics;
        assert!(all.iter().all(|(name, _)| declared.iter().any(|metric| metric.name == *name)));
    }
    assert!(agents.lock().unwrap().iter().all(|agent| agent.contains("app/helm")));
}

#[tokio::test]
async fn a_flag_turns_a_bad_tag_into_a_warning() {
    let rig = rig().await;
    let options = flags(&[("warn-on-invalid-tag", "true")]);
    let disks = rig.driver("disk").disks(&rig.setup, &options).await.unwrap();
    let class = [
        ("tagSpecification_1", "CSIVolumeName=other"),
        ("tagSpecification_2", "a={{ .Colour }}"),
        ("tagSpecification_3", "b=1"),
    ];

    let id = disks.create(&of_class("pvc-1", 1, &class)).await.unwrap().id;

    let (_, tags) = rig.cloud.volume(&id);
    assert_eq!((&*tags["CSIVolumeName"], tags.get("a"), &*tags["b"]), ("pvc-1", None, "1"));
}

#[tokio::test]
async fn a_volume_that_the_go_driver_was_creating_is_taken_over_under_either_of_its_tokens() {
    for token in TOKENS {
        let rig = rig().await;
        let machine = rig.cloud.launch();
        let id = rig.cloud.create_volume(&[
            ("ClientToken", token),
            ("AvailabilityZone", &machine.zone),
            ("VolumeType", "gp3"),
            ("Size", "4"),
            ("Encrypted", "false"),
            ("TagSpecification.1.Tag.1.Key", "CSIVolumeName"),
            ("TagSpecification.1.Tag.1.Value", "abc"),
            ("TagSpecification.1.Tag.2.Key", "ebs.csi.aws.com/cluster"),
            ("TagSpecification.1.Tag.2.Value", "true"),
        ]);
        let disks = connect(&rig).await;

        let disk = disks.create(&request("abc", 4, &machine)).await.unwrap();

        assert_eq!((&disk.id, rig.cloud.disks().len()), (&id, 1));
        assert_eq!(disk.places, [values(&[("topology.kubernetes.io/zone", &machine.zone)])]);
        disks.snapshot("snapshot-1", &id, &Values::new()).await.unwrap();
        disks.delete(&id).await.unwrap();
        tokio::time::resume();
    }
}

#[tokio::test]
async fn an_attachment_and_a_context_of_the_go_driver_lead_to_the_device() {
    let rig = rig().await;
    let (machine, disks) = (rig.cloud.launch(), connect(&rig).await);
    rig.cloud.equip(&machine, |hardware| hardware.instance_type = "m4.large");
    let (id, node) = (
        disks.create(&request("pvc-1", 1, &machine)).await.unwrap().id,
        rig.cloud.node_id(&machine),
    );
    rig.cloud.attach_volume(&id, &machine, "/dev/xvdba");
    rig.cloud.tap().forget();
    let mut volume = Volume::new(&id);
    volume.context = values(&[
        ("inodesize", "512"),
        ("ext4bigalloc", "true"),
        ("ext4clustersize", "16384"),
        ("partition", "0"),
    ]);

    volume.attachment = connect(&rig).await.attach(&Attachment::new(&id, &node)).await.unwrap();

    assert_eq!(
        (&*volume.attachment["devicePath"], rig.cloud.tap().writes()),
        ("/dev/xvdba", vec![])
    );
    let (root, mut options) =
        (device_tree(&*rig.cloud, &machine), flags(&[("legacy-xfs", "true")]));
    options.root = root.path().into();
    let host = rig.driver("disk").host(&rig.setup, &options).await.unwrap();
    let Ok(Some(Source::Device(device))) = host.locate(&volume).await else { unreachable!() };
    assert_eq!(std::fs::read_to_string(device.path).unwrap(), id);
    assert_eq!(device.ext_arguments.join(" "), "-O bigalloc -I 512 -C 16384");
    assert_eq!(
        device.xfs_arguments.join(" "),
        "-i size=512 -m bigtime=0,inobtcount=0,reflink=0 -i nrext64=0"
    );

    volume.id = "local-ebs://dev/xvdba".into();
    let refusals = [
        host.locate(&volume).await.unwrap_err(),
        disks.attach(&Attachment::new(&volume.id, &node)).await.unwrap_err(),
    ];
    assert!(
        refusals
            .iter()
            .all(|e| e.kind() == ErrorKind::Invalid && e.to_string().contains("node-local"))
    );
}
