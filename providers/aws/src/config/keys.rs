//! The keys of the cloud config.

use cloud_api::Setting;

/// Declares each setting as a constant, and `$table` as the list of them all.
macro_rules! settings {
    ($table:ident, $prefix:literal:
     $($id:ident = $name:literal, $values:expr, $default:expr, $meaning:literal;)+) => {
        $(pub(crate) const $id: Setting =
            Setting::new(concat!($prefix, $name), $values, $default, $meaning);)+
        pub(crate) const $table: &[Setting] = &[$($id),+];
    };
}
pub(crate) use settings;

pub(super) const TOPOLOGY_TYPES: &str = r"^(hpc|trn|p)[0-9]+[a-z]*(-[a-z0-9]+)?(\.[0-9a-z]*)$";

settings! { KEYS, "":
    ZONE = "Global.Zone", "a zone such as us-east-1a", "",
        "Sets the region, and overrides `Region`.";
    REGION = "Global.Region", "a region such as us-east-1", "from instance metadata",
        "The cluster's region. `AWS_REGION` is not read.";
    VPC = "Global.VPC", "a VPC ID", "that of the controller's instance",
        "The cluster's VPC. With a region and a cluster ID, instance metadata is not needed.";
    SUBNET = "Global.SubnetID", "a subnet ID", "that of the controller's instance",
        "The subnet for load balancers when discovery has no candidate.";
    CLUSTER_ID = "Global.KubernetesClusterID", "text", "from the tags of the controller's instance",
        "The `<id>` of the tag `kubernetes.io/cluster/<id>`.";
    CLUSTER_TAG = "Global.KubernetesClusterTag", "text", "",
        "The cluster ID. New resources also get the legacy tag `KubernetesCluster`.";
    ROUTE_TABLE = "Global.RouteTableID", "a route table ID", "every table with the cluster tag",
        "The table for pod routes.";
    ROLE = "Global.RoleARN", "a role ARN such as arn:aws:iam::123456789012:role/name", "",
        "A role to assume with the default credentials.";
    SOURCE_ARN = "Global.SourceARN", "an ARN", "",
        "Sent as `x-amz-source-arn` when the role is assumed.";
    NO_NODE_RULES = "Global.DisableSecurityGroupIngress", "true or false", "false",
        "Never edit the security groups of nodes.";
    ELB_GROUP = "Global.ElbSecurityGroup", "a security group ID", "one for each load balancer",
        "One security group for all classic load balancers. It is never edited or deleted.";
    FAMILIES = "Global.NodeIPFamilies", "ipv4 or ipv6", "ipv4",
        "The families of Node addresses, in order. Repeat the key for each.";
    PROBE_MODE = "Global.ClusterServiceLoadBalancerHealthProbeMode", "ServiceNodePort or Shared",
        "ServiceNodePort",
        "With `Shared`, the health check of Services with the `Cluster` traffic policy targets kube-proxy.";
    PROBE_PORT = "Global.ClusterServiceSharedLoadBalancerHealthProbePort", "a port number", "10256",
        "The port of the shared health check.";
    PROBE_PATH = "Global.ClusterServiceSharedLoadBalancerHealthProbePath", "a path", "/healthz",
        "The path of the shared health check.";
    TOPOLOGY = "Global.SupportedTopologyInstanceTypePattern", "a regular expression",
        TOPOLOGY_TYPES,
        "Instance types whose Nodes are not initialised while their topology cannot be read.";
    NLB_GROUPS = "Global.NLBSecurityGroupMode", "Managed or empty", "",
        "`Managed` gives each new network load balancer a security group.";
    EXTERNAL = "Global.ServeExternalLoadBalancers", "true or false", "false",
        "Also serve the Services of aws-load-balancer-controller: the types `external` and \
         `nlb-ip`, and the class `service.k8s.aws/nlb`.";
    SERVICE = "ServiceOverride.Service",
        "EC2, Elastic Load Balancing, Elastic Load Balancing v2, ec2imds, ec2 or elasticloadbalancing",
        "", "The API whose endpoint a section `[ServiceOverride \"name\"]` replaces. Required.";
    OVERRIDE_REGION = "ServiceOverride.Region", "a region", "",
        "The override applies if this is the cluster's region; for `ec2imds`, always. Required.";
    URL = "ServiceOverride.URL", "an http or https URL", "", "The endpoint. Required.";
    SIGNING_REGION = "ServiceOverride.SigningRegion", "a region", "",
        "The region in request signatures. Required.";
    SIGNING_NAME = "ServiceOverride.SigningName", "text", "the API's own",
        "The service name in request signatures.";
    SIGNING_METHOD = "ServiceOverride.SigningMethod", "text", "",
        "Has no effect: requests are signed with Signature Version 4.";
}
