//! What differs for external Services: those that are written for aws-load-balancer-controller.
//!
//! They get network load balancers from the same planner as all others, under that controller's
//! names, tags and defaults. So either controller can take over from the other.

mod cidr_rules;
mod groups;
mod names;
mod node_rules;
mod settings;
mod stacks;

use cloud_api::{Annotations, Bindings, Cluster, OtherController, Service, Want};

pub(super) use self::groups::{attachable, check_creation, release, release_backend_group};
pub(super) use self::names::{balancer_name, name_in_hostname, stack_of, tags, target_group_name};
pub(super) use self::node_rules::{allow_on_nodes, nodes_of_pods};
pub(super) use self::settings::{
    External, attributes, complete_target_attributes, disabled_protection, shares_its_targets,
};
pub(super) use self::stacks::{Neighbours, StackTagCache};
use super::annotations::{TARGET_TYPE, TYPE};
use crate::config::Config;

pub(super) const READINESS_GATE: &str = "target-health.elbv2.k8s.aws/";

pub(super) fn controller(is_replaced: bool) -> OtherController {
    let mut controller = OtherController::default();
    controller.name = "aws-load-balancer-controller";
    controller.class = "service.k8s.aws/nlb";
    controller.annotation = (TYPE.name, &["external", "nlb-ip"]);
    controller.is_replaced = is_replaced;
    controller.switch = "set ServeExternalLoadBalancers = true under [Global] in the cloud config";
    controller.finalizer = "service.k8s.aws/resources";
    controller.bindings = Some(Bindings::new(
        "elbv2.k8s.aws/v1beta1",
        "targetgroupbindings",
        "service.k8s.aws/stack-name",
    ));
    controller.readiness_gate_prefix = is_replaced.then_some(READINESS_GATE);
    controller
}

pub(super) fn is_selected(service: &Service) -> bool {
    controller(false).is_selected_by(service)
}

/// Whether the Service is left to that controller.
pub(super) fn is_elsewhere(service: &Service, config: &Config) -> bool {
    !config.serves_external && is_selected(service)
}

pub(super) fn has_ip_targets(service: &Service) -> bool {
    let annotations = Annotations::new(&service.annotations);
    is_selected(service)
        && (annotations.raw(&TYPE) == Some("nlb-ip")
            || annotations.text(&TARGET_TYPE) == Some("ip"))
}

/// The stack tag of the Service's resources. It holds no UID, so the resources of a deleted Service
/// pass to a new one with the same name.
pub(super) fn stack(config: &Config, cluster: &Cluster, service: &Service) -> Option<String> {
    let is_successor = |other: &Service| {
        (&other.namespace, &other.name) == (&service.namespace, &service.name)
            && other.uid != service.uid
            && other.want == Want::Present
            && is_selected(other)
    };
    let has_passed_on = || cluster.services.values().any(|other| is_successor(other));
    (config.serves_external && !has_passed_on()).then(|| service.to_string())
}
