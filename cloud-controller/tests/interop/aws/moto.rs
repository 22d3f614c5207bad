//! The real binary on moto, an independent fake of AWS.

use std::process::Command;

use cloud_mocks::cloud::CLUSTER;
use cloud_mocks::cluster::TestCluster;
use cloud_mocks::process::{Process, eventually, free_port, until};
use cloud_mocks::programs;
use cloud_mocks::rbac::{self, Manifest};
use cloud_mocks::world::{
    UNINITIALIZED, address, controller_command, create_service, delete_service, has_taint,
};
use serde_json::json;

use super::{CROSS_ZONE, NLB, annotated};

/// An API's signing name and version.
type Api = (&'static str, &'static str);
const EC2: Api = ("ec2", "2016-11-15");
const ELB: Api = ("elasticloadbalancing", "2012-06-01");
const ELBV2: Api = ("elasticloadbalancing", "2015-12-01");

struct Moto {
    url: String,
    http: reqwest::Client,
    _server: Process,
}

/// The text of each element `name`, sorted.
fn all(xml: &str, name: &str) -> Vec<String> {
    let open = format!("<{name}>");
    let texts = xml.split(&open).skip(1).map(|rest| rest.split('<').next().unwrap().to_owned());
    let mut texts: Vec<_> = texts.collect();
    texts.sort();
    texts
}

impl Moto {
    async fn start() -> Self {
        let port = free_port();
        let server = Process::spawn(
            Command::new(programs::moto())
                .env_clear()
                .env("AWS_EC2_METADATA_DISABLED", "true")
                .env("MOTO_EC2_LOAD_DEFAULT_AMIS", "false")
                .args(["--host", "127.0.0.1", "--port", &port.to_string()]),
        );
        server.logged("Running on").await;
        let http = reqwest::Client::builder().no_proxy().build().unwrap();
        Self { url: format!("http://127.0.0.1:{port}"), http, _server: server }
    }

    /// `query` is the action and its parameters. moto infers the service from the signature.
    async fn call(&self, (service, version): Api, query: &str) -> String {
        let signature = format!(
            "AWS4-HMAC-SHA256 Credential=made-up/20260101/us-east-1/{service}/aws4_request, \
             SignedHeaders=host, Signature=0"
        );
        let request = self.http.post(&self.url).header("authorization", signature);
        let request = request.header("content-type", "application/x-www-form-urlencoded");
        let answer =
            request.body(format!("Version={version}&Action={query}")).send().await.unwrap();
        let (status, xml) = (answer.status(), answer.text().await.unwrap());
        assert!(status.is_success(), "{query}: {xml}");
        xml
    }

    async fn read(&self, api: Api, query: &str, element: &str) -> Vec<String> {
        all(&self.call(api, query).await, element)
    }

    /// Makes a resource with the cluster's tag, and returns its ID.
    async fn make(&self, query: &str, element: &str) -> String {
        let id = self.read(EC2, query, element).await.remove(0);
        let tag = format!("Tag.1.Key=kubernetes.io/cluster/{CLUSTER}&Tag.1.Value=owned");
        self.call(EC2, &format!("CreateTags&ResourceId.1={id}&{tag}")).await;
        id
    }

    /// Creates a VPC with one public subnet, and returns their IDs.
    async fn network(&self) -> (String, String) {
        let vpc = self.make("CreateVpc&CidrBlock=10.0.0.0/16", "vpcId").await;
        let place = format!("VpcId={vpc}&CidrBlock=10.0.0.0/20&AvailabilityZone=us-east-1a");
        let subnet = self.make(&format!("CreateSubnet&{place}"), "subnetId").await;
        let gateway = self.make("CreateInternetGateway", "internetGatewayId").await;
        let table = self.make(&format!("CreateRouteTable&VpcId={vpc}"), "routeTableId").await;
        for query in [
            format!("AttachInternetGateway&InternetGatewayId={gateway}&VpcId={vpc}"),
            format!("AssociateRouteTable&RouteTableId={table}&SubnetId={subnet}"),
            format!(
                "CreateRoute&RouteTableId={table}&DestinationCidrBlock=0.0.0.0/0&GatewayId={gateway}"
            ),
        ] {
            self.call(EC2, &query).await;
        }
        (vpc, subnet)
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a peer: make interop"]
async fn a_node_is_initialised_and_both_kinds_are_made_changed_and_deleted() {
    let (moto, cluster) = tokio::join!(Moto::start(), TestCluster::start());
    rbac::install(&cluster, Manifest::AwsChart).await;
    let (vpc, subnet) = moto.network().await;
    let group = format!("CreateSecurityGroup&VpcId={vpc}&GroupName=nodes&GroupDescription=nodes");
    let group = moto.make(&group, "groupId").await;
    let run = format!(
        "RunInstances&ImageId=ami-12345678&InstanceType=m5.large&MinCount=1&MaxCount=1\
         &SubnetId={subnet}&SecurityGroupId.1={group}&PrivateIpAddress=10.0.0.10"
    );
    let instance = moto.make(&run, "instanceId").await;
    let config = format!("[Global]\nRegion=us-east-1\nVPC={vpc}\nKubernetesClusterID={CLUSTER}\n");
    let mut command = controller_command(crate::BINARY.as_ref(), &cluster, "aws");
    command
        .arg(format!("--cloud-config={}", cluster.write("cloud.conf", &config).display()))
        .env("AWS_ENDPOINT_URL", &moto.url)
        .envs([("AWS_ACCESS_KEY_ID", "made-up"), ("AWS_SECRET_ACCESS_KEY", "made-up")]);
    let _controller = Process::spawn(&mut command);

    let name = "ip-10-0-0-10.ec2.internal";
    let taints = json!([{"key": UNINITIALIZED, "value": "true", "effect": "NoSchedule"}]);
    let status = json!({"conditions": [{"type": "Ready", "status": "True"}]});
    let node = json!({"metadata": {"name": name}, "spec": {"taints": taints}, "status": status});
    cluster.create("/api/v1/nodes", &node).await;
    let node = eventually("the Node is initialised", async || {
        let node = cluster.get(&format!("/api/v1/nodes/{name}")).await?;
        (!has_taint(&node, UNINITIALIZED) && node["status"]["addresses"].is_array()).then_some(node)
    })
    .await;
    assert_eq!(node["spec"]["providerID"], format!("aws:///us-east-1a/{instance}"));
    assert_eq!(node["status"]["addresses"][0]["address"], "10.0.0.10");
    assert_eq!(node["metadata"]["labels"]["node.kubernetes.io/instance-type"], "m5.large");

    let node_group = format!("DescribeSecurityGroups&GroupId.1={group}");
    let groups = format!("DescribeSecurityGroups&Filter.1.Name=vpc-id&Filter.1.Value.1={vpc}");
    let before = moto.call(EC2, &groups).await;
    for (api, kind) in [(ELB, &[][..]), (ELBV2, &[NLB])] {
        let web = create_service(&cluster, "web", annotated(kind, json!({}))).await;
        let hostname = address(&cluster, &web).await;
        let described = moto.call(api, "DescribeLoadBalancers").await;
        assert_eq!(all(&described, "DNSName"), [hostname]);
        // The API server retries a patch that conflicts with a status write, and then finds the
        // node port taken by its own first attempt.
        until("both conditions are written", async || {
            let service = cluster.get(&web.path()).await.unwrap();
            service["status"]["conditions"].as_array().is_some_and(|all| all.len() == 2)
        })
        .await;

        let spec = json!({
            "ports": [{"name": "alt", "port": 8080, "nodePort": 30080}],
            "externalTrafficPolicy": "Local", "healthCheckNodePort": 32000,
            "loadBalancerSourceRanges": ["203.0.113.0/24"],
        });
        cluster.patch(&web.path(), &annotated(&[CROSS_ZONE], spec)).await;
        if api == ELB {
            let ports = async || moto.read(ELB, "DescribeLoadBalancers", "LoadBalancerPort").await;
            until("the listener has moved", async || ports().await == ["8080"]).await;
            let described = moto.call(ELB, "DescribeLoadBalancers").await;
            assert_eq!(all(&described, "Target"), ["HTTP:32000/healthz"]);
            assert_eq!(all(&described, "InstanceId"), [instance.as_str()]);
            assert_eq!(moto.read(EC2, &node_group, "groupId").await.len(), 2);
        } else {
            let ports = async || moto.read(ELBV2, "DescribeTargetGroups", "Port").await;
            until("the target group is replaced", async || ports().await == ["30080"]).await;
            let arn = all(&described, "LoadBalancerArn").remove(0);
            let listeners =
                moto.call(ELBV2, &format!("DescribeListeners&LoadBalancerArn={arn}")).await;
            assert_eq!(all(&listeners, "Port"), ["8080"]);
            let arn = all(&listeners, "TargetGroupArn").remove(0);
            let health = format!("DescribeTargetHealth&TargetGroupArn={arn}");
            assert_eq!(moto.read(ELBV2, &health, "Id").await, [instance.as_str()]);
            assert_eq!(moto.read(EC2, &node_group, "fromPort").await, ["3", "30080", "32000"]);
        }
        assert!(moto.call(EC2, &groups).await.contains("203.0.113.0/24"));

        delete_service(&cluster, &web).await;
        assert_eq!(moto.read(api, "DescribeLoadBalancers", "DNSName").await, [""; 0]);
        assert_eq!(moto.read(ELBV2, "DescribeTargetGroups", "Port").await, [""; 0]);
        for element in ["groupId", "cidrIp"] {
            assert_eq!(moto.read(EC2, &groups, element).await, all(&before, element));
        }
    }
}
