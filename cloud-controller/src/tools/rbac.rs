//! Whether the controller's service account may do what the controller does.

use cloud_api::{Finding, Severity};
use k8s_openapi::api::authorization::v1::{
    ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec,
};
use kube::Api;

use super::Reader;
use crate::cli::Controller;
use crate::kubernetes::explain;

/// The resource, with its subresource after a slash, and the verbs.
fn needs(reader: &Reader) -> Vec<(&'static str, &'static [&'static str])> {
    let Reader { flags, options, .. } = reader;
    let services = flags.wants(Controller::Service);
    let own_writes = !flags.use_service_account_credentials;
    let writes_nodes = [Controller::Node, Controller::Lifecycle]
        .into_iter()
        .any(|controller| flags.wants(controller));
    let by_namespace = reader.balancers().is_some_and(|it| it.needs_namespace_labels());
    let replaces = services && reader.other_controller().is_some_and(|other| other.is_replaced);
    let rows: [(bool, &str, &[&str]); 13] = [
        (true, "nodes", &["list", "watch"]),
        (services, "services", &["list", "watch"]),
        (services, "endpointslices", &["list", "watch"]),
        (replaces, "pods", &["list", "watch"]),
        (replaces, "pods/status", &["patch"]),
        (services && by_namespace, "namespaces", &["list", "watch"]),
        (flags.election.leader_elect, "leases", &["get", "create", "update"]),
        (!own_writes, "serviceaccounts/token", &["create"]),
        (own_writes, "events", &["create", "patch"]),
        (own_writes && services, "services/status", &["patch"]),
        (own_writes && (writes_nodes || options.tagging.is_some()), "nodes", &["get", "patch"]),
        (own_writes && flags.wants(Controller::Lifecycle), "nodes", &["delete"]),
        (
            services || (own_writes && (flags.wants(Controller::Node) || options.routes.is_some())),
            "nodes/status",
            &["patch"],
        ),
    ];
    rows.into_iter().filter(|row| row.0).map(|(_, resource, verbs)| (resource, verbs)).collect()
}

pub(super) async fn check(reader: &Reader<'_>, account: Option<&str>) -> Vec<Finding> {
    let Some((namespace, name)) = account.and_then(|account| account.split_once('/')) else {
        let remedy =
            "pass --service-account=NAMESPACE/NAME, with the serviceAccountName of its Pod";
        return vec![Finding::new(
            Severity::Unchecked,
            "RBAC",
            "the controller's account is not known",
            remedy,
        )];
    };
    let api = Api::all(reader.reviews.clone());
    let election = &reader.flags.election;
    let mut findings = Vec::new();
    for (path, verb) in needs(reader)
        .into_iter()
        .flat_map(|(path, verbs)| verbs.iter().map(move |verb| (path, *verb)))
    {
        let (resource, subresource) = path.split_once('/').unwrap_or((path, ""));
        let (group, place, object) = match resource {
            "leases" => (
                "coordination.k8s.io",
                &*election.lease_namespace,
                if verb == "create" { "" } else { &election.lease_name },
            ),
            "serviceaccounts" => ("", "kube-system", Controller::Service.account()),
            "endpointslices" => ("discovery.k8s.io", "", ""),
            _ => ("", "", ""),
        };
        let attributes = ResourceAttributes {
            group: Some(group.into()),
            namespace: Some(place.into()),
            name: Some(object.into()),
            resource: Some(resource.into()),
            subresource: Some(subresource.into()),
            verb: Some(verb.into()),
            ..Default::default()
        };
        let spec = SubjectAccessReviewSpec {
            user: Some(format!("system:serviceaccount:{namespace}:{name}")),
            groups: Some(
                [
                    "system:authenticated".into(),
                    "system:serviceaccounts".into(),
                    format!("system:serviceaccounts:{namespace}"),
                ]
                .into(),
            ),
            resource_attributes: Some(attributes),
            ..Default::default()
        };
        match api
            .create(&Default::default(), &SubjectAccessReview { spec, ..Default::default() })
            .await
        {
            Ok(review) if review.status.as_ref().is_some_and(|status| status.allowed) => {}
            Ok(_) if path == "endpointslices" => findings.push(Finding::new(
                Severity::Warning,
                "RBAC",
                format!(
                    "{name} may not {verb} {path}, so drains cannot tell which Nodes have Pods"
                ),
                "add that to its role",
            )),
            Ok(_) => findings.push(Finding::new(
                Severity::Problem,
                "RBAC",
                format!("{name} may not {verb} {path}"),
                "add that to its role",
            )),
            Err(error) => {
                let remedy = "run this as a user who may create subjectaccessreviews";
                return vec![Finding::new(Severity::Unchecked, "RBAC", explain(error), remedy)];
            }
        }
    }
    if findings.is_empty() {
        vec![Finding::ok("RBAC", format!("{name} may do all that these flags need"))]
    } else {
        findings
    }
}
