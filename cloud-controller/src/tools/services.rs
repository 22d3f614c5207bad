//! Gathers what `doctor` needs to know about Services, from the cluster and from the cloud.

use std::sync::Arc;

use cloud_api::Severity::{Problem, Unchecked, Warning};
use cloud_api::{Finding, State, Want};
use futures::future::join_all;
use k8s_openapi::api::core::v1::Service;
use kube::api::ListParams;
use kube::{Api, ResourceExt};

use super::path::{CONTROLLER, Evidence};
use super::{Reader, lease};
use crate::kubernetes::{ServiceView, explain};

/// `doctor service`: a finding for each step, up to the first that is broken.
pub(super) async fn one(reader: &Reader<'_>, namespace: &str, name: &str) -> Vec<Finding> {
    let is_it = |view: &Arc<ServiceView>| {
        view.is_ours && view.service.namespace == namespace && view.service.name == name
    };
    let views: Vec<_> = reader.services.list().into_iter().filter(is_it).collect();
    if let Some((_, findings)) = walk(reader, &views).await.pop() {
        return findings;
    }
    let problem = |message: String, remedy| Finding::new(Problem, CONTROLLER, message, remedy);
    // Go's roles may list Services, and may not get one.
    let named = ListParams::default().fields(&format!("metadata.name={name}"));
    let listed = Api::<Service>::namespaced(reader.client.clone(), namespace).list(&named).await;
    vec![match listed.map(|mut list| list.items.pop()) {
        Err(error) => Finding::failure(CONTROLLER, &explain(error)),
        Ok(None) => problem(
            format!("there is no Service {namespace}/{name}"),
            "check the name with kubectl get services --all-namespaces",
        ),
        Ok(Some(service)) => of_class(&service).unwrap_or_else(|| {
            let kind = service.spec.and_then(|spec| spec.type_).unwrap_or_default();
            problem(format!("its type is {kind}"), "set its type to LoadBalancer")
        }),
    }]
}

/// For plain `doctor`: each Service's problem and warnings.
pub(super) async fn all(reader: &Reader<'_>) -> Vec<Finding> {
    if reader.balancers().is_none() {
        return Vec::new();
    }
    let views = reader.selected_services();
    let mut paths = walk(reader, &views).await;
    let is_walked = |name: &String| views.iter().any(|view| view.service.to_string() == *name);
    let balanced = ListParams::default().fields("spec.type=LoadBalancer");
    let mut findings = Vec::new();
    let api = match reader.only_namespace {
        Some(namespace) => Api::<Service>::namespaced(reader.client.clone(), namespace),
        None => Api::all(reader.client.clone()),
    };
    match api.list(&balanced).await {
        Ok(services) => paths.extend(services.iter().filter_map(|service| {
            let name = format!("{}/{}", service.namespace()?, service.name_any());
            Some((name, vec![of_class(service)?])).filter(|(name, _)| !is_walked(name))
        })),
        Err(error) => findings.push(Finding::failure("Services", &explain(error))),
    }
    let is_broken = |path: &[Finding]| path.iter().any(|step| step.severity == Problem);
    let healthy = paths.iter().filter(|(_, path)| !is_broken(path)).count();
    if healthy > 0 {
        let message = format!("{healthy} of {} show no broken step", paths.len());
        findings.push(Finding::ok("Services", message));
    }
    for (name, path) in paths {
        for step in path.into_iter().filter(|step| step.severity >= Warning) {
            let message = match step.subject.as_str() {
                CONTROLLER => step.message,
                subject => format!("{subject}: {}", step.message),
            };
            findings.push(Finding::new(
                step.severity,
                format!("Service {name}"),
                message,
                step.remedy,
            ));
        }
    }
    findings
}

/// The finding on a Service that has a `loadBalancerClass`.
fn of_class(service: &Service) -> Option<Finding> {
    let class = service.spec.as_ref()?.load_balancer_class.as_ref()?;
    let status = service.status.as_ref().and_then(|status| status.load_balancer.as_ref());
    let has_address = status.and_then(|it| it.ingress.as_ref()).is_some_and(|all| !all.is_empty());
    let remedy = "install that controller, or recreate the Service without loadBalancerClass";
    Some(elsewhere(&format!("the controller of the class {class}"), has_address, remedy))
}

fn elsewhere(controller: &str, has_address: bool, remedy: &str) -> Finding {
    if has_address {
        return Finding::new(Unchecked, CONTROLLER, format!("{controller} serves it"), "");
    }
    Finding::new(
        Problem,
        CONTROLLER,
        format!("it has no address, and waits for {controller}"),
        remedy,
    )
}

/// The findings on each Service's path, by its name.
async fn walk(reader: &Reader<'_>, views: &[Arc<ServiceView>]) -> Vec<(String, Vec<Finding>)> {
    if views.is_empty() {
        return Vec::new();
    }
    let (lease, reports) = tokio::join!(lease::check(reader), reader.dry_run(views));
    let cluster = reader.cluster();
    let nodes = reader.node_states();
    let balancers = reader.provider.load_balancers();
    let checks = reader.provider.backend_health();
    let path = async |view: &ServiceView| {
        let service = &*view.service;
        let report = reports.get(&service.uid);
        if report.is_some_and(|report| report.state == Ok(State::Elsewhere)) {
            let remedy = "install that controller, or remove the annotation that selects it";
            let controller = "another controller, which its type annotation selects";
            return vec![elsewhere(controller, !service.ingress.is_empty(), remedy)];
        }
        let Some(balancers) = &balancers else {
            let message = "this cloud provider has no load balancers";
            return vec![Finding::new(Problem, CONTROLLER, message, "use another type of Service")];
        };
        let is_served = service.want == Want::Present && !service.ingress.is_empty();
        let checks = match checks.as_ref().filter(|_| is_served) {
            Some(checks) => Some(checks.health_checks(service, &cluster).await),
            None => None,
        };
        let evidence = Evidence {
            view,
            lease: lease.as_ref(),
            report,
            checks,
            endpoints: reader.endpoints.get(&service.uid),
            nodes: &nodes,
            kept: cluster.last_serving.get(&service.uid).cloned().unwrap_or_default(),
            balancers: &**balancers,
        };
        evidence.walk()
    };
    let paths = join_all(views.iter().map(|view| path(view))).await;
    views.iter().map(|view| view.service.to_string()).zip(paths).collect()
}
