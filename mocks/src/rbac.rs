//! The RBAC rules that the manifests of the Go controllers grant, and no more.

use serde_json::{Value, json};

use crate::cluster::TestCluster;
use crate::process::until;

const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1";
const ACCOUNT: &str = "cloud-controller-manager";

/// Whose manifests the rules come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Manifest {
    /// The Helm chart of cloud-provider-aws.
    AwsChart,
    /// The Helm chart of cloud-provider-azure.
    AzureChart,
    /// kOps.
    Kops,
}

fn rule(group: &str, resources: &[&str], verbs: &[&str]) -> Value {
    json!({"apiGroups": [group], "resources": resources, "verbs": verbs})
}

fn rules(manifest: Manifest) -> Vec<Value> {
    let mut rules = vec![
        rule("", &["events"], &["create", "patch", "update"]),
        rule("", &["nodes"], &["*"]),
        rule("", &["nodes/status"], &["patch"]),
        rule("", &["services", "services/status"], &["list", "watch", "patch", "update"]),
        rule("coordination.k8s.io", &["leases"], &["get", "create", "update"]),
        rule("", &["serviceaccounts"], &["create"]),
    ];
    let mut tokens = rule("", &["serviceaccounts/token"], &["create"]);
    match manifest {
        Manifest::AwsChart => rules.extend([
            tokens,
            rule("coordination.k8s.io", &["leases"], &["list", "watch"]),
            rule("authentication.k8s.io", &["tokenreviews"], &["create"]),
            rule("authorization.k8s.io", &["subjectaccessreviews"], &["create"]),
        ]),
        Manifest::AzureChart => rules.extend([
            rule("", &["serviceaccounts"], &["get"]),
            rule("", &["secrets"], &["get", "list", "watch"]),
            rule("discovery.k8s.io", &["endpointslices"], &["get", "list", "watch"]),
        ]),
        Manifest::Kops => {
            tokens["resourceNames"] =
                json!(["node-controller", "service-controller", "route-controller"]);
            rules.extend([tokens, rule("", &["serviceaccounts"], &["get"])]);
        }
    }
    rules
}

fn controller() -> Value {
    json!({"kind": "ServiceAccount", "name": ACCOUNT, "namespace": "kube-system"})
}

/// Adds the one rule that our chart has and the Go manifests for AWS lack. Its binding is called
/// `test:slices`.
pub async fn allow_endpoint_slices(cluster: &TestCluster) {
    let rule = rule("discovery.k8s.io", &["endpointslices"], &["list", "watch"]);
    grant(cluster, "slices", &controller(), &[rule]).await;
}

/// The same for the rules that our chart adds for the Services of aws-load-balancer-controller.
pub async fn allow_external_services(cluster: &TestCluster) {
    allow_endpoint_slices(cluster).await;
    let rules = [
        rule("", &["pods"], &["list", "watch"]),
        rule("", &["pods/status"], &["patch"]),
        rule("elbv2.k8s.aws", &["targetgroupbindings"], &["list"]),
    ];
    grant(cluster, "external", &controller(), &rules).await;
}

/// Gives [`crate::cluster::User::Controller`] the rules of `manifest`.
pub async fn install(cluster: &TestCluster, manifest: Manifest) {
    let subject = controller();
    let reader = binding("Role", "extension-apiserver-authentication-reader", &subject);
    cluster.create(&format!("{RBAC}/namespaces/kube-system/rolebindings"), &reader).await;
    grant(cluster, "system:cloud-controller-manager", &subject, &rules(manifest)).await;

    // The authorizer reads roles from a cache.
    let review = json!({"spec": {
        "user": format!("system:serviceaccount:kube-system:{ACCOUNT}"),
        "resourceAttributes": {"verb": "list", "resource": "nodes"},
    }});
    until("the rules take effect", async || {
        let path = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
        cluster.create(path, &review).await["status"]["allowed"] == true
    })
    .await;
}

/// Makes a ClusterRole of `rules` and binds it to `subject`.
pub async fn grant(cluster: &TestCluster, name: &str, subject: &Value, rules: &[Value]) {
    let role = json!({"metadata": {"name": name}, "rules": rules});
    cluster.create(&format!("{RBAC}/clusterroles"), &role).await;
    let binding = binding("ClusterRole", name, subject);
    cluster.create(&format!("{RBAC}/clusterrolebindings"), &binding).await;
}

fn binding(kind: &str, role: &str, subject: &Value) -> Value {
    json!({
        "metadata": {"name": format!("test:{role}")},
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": kind, "name": role},
        "subjects": [subject],
    })
}
