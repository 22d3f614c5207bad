//! A second load balancer controller, such as aws-load-balancer-controller, which some clusters run
//! beside the cloud controller.

use crate::Service;

/// A controller that a Service selects by its class or by an annotation, and that a provider can
/// replace. Make one with `default`, then set its fields.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct OtherController {
    /// Its name, for messages.
    pub name: &'static str,
    /// The `loadBalancerClass` that selects it.
    pub class: &'static str,
    /// The annotation that selects it for a Service without a class, and the values that do.
    pub annotation: (&'static str, &'static [&'static str]),
    /// Whether the provider serves its Services. Otherwise they wait for it.
    pub is_replaced: bool,
    /// How the user makes this provider serve them, worded to follow "or".
    pub switch: &'static str,
    /// The finalizer that its Services get in place of the usual one.
    pub finalizer: &'static str,
    /// The objects that it keeps for each Service that it works on.
    pub bindings: Option<Bindings>,
    /// The prefix of its Pod readiness gates.
    pub readiness_gate_prefix: Option<&'static str>,
}

/// A custom resource in a Service's namespace, such as a TargetGroupBinding. Nothing is written for
/// a Service that has one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Bindings {
    /// Its `apiVersion`.
    pub api_version: &'static str,
    /// Its plural in API paths.
    pub plural: &'static str,
    /// The label that holds the Service's name.
    pub service_label: &'static str,
}

impl Bindings {
    /// Describes the resource.
    pub const fn new(
        api_version: &'static str,
        plural: &'static str,
        service_label: &'static str,
    ) -> Self {
        Self { api_version, plural, service_label }
    }
}

impl OtherController {
    /// Whether the Service is written for this controller.
    pub fn is_selected_by(&self, service: &Service) -> bool {
        let (name, values) = self.annotation;
        match &service.class {
            Some(class) => class == self.class,
            None => service.annotations.get(name).is_some_and(|it| values.contains(&it.as_str())),
        }
    }
}
