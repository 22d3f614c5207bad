//! The fault search, on backend pools of NICs, of IP addresses and of VMSS instances.

use cloud_api::{Affinity, Impact, IpFamily, Service};
use cloud_conformance::search::scenarios::{
    deletion, deletion_in_mid_create, edit, edit_while_blind, put_while_blind, web,
};
use cloud_conformance::search::{Scenario, Target, World, histories, replay};
use cloud_conformance::{sabotage, search};
use cloud_mocks::azure::{Kind, MockAzure, Role};
use cloud_mocks::cloud::MockCloud;
use serde_json::json;

use crate::{DENY, INTERNAL, LINK, NO_FLOATING_IP, annotated, plain, rig, rig_with};

const MINE: (&str, &str) = ("azure-pip-name", "mine");

pub fn moves(old: &Service, new: &Service) -> Impact {
    let place = |service: &Service| {
        let get = |name| service.annotations.get(&format!("service.beta.kubernetes.io/{name}"));
        [INTERNAL.0, MINE.0].map(|name| get(name).cloned())
    };
    let stays = place(old) == place(new) && old.ip_families.len() <= new.ip_families.len();
    if stays { Impact::None } else { Impact::ChangesAddress }
}

fn interfaces() -> Target<MockAzure> {
    Target {
        rig: || Box::pin(rig()),
        launch: MockAzure::launch,
        add_annotations: |_| {},
        impact: moves,
    }
}

fn addresses() -> Target<MockAzure> {
    let rig =
        || Box::pin(rig_with(json!({ "loadBalancerBackendPoolConfigurationType": "nodeIP" }))) as _;
    Target { rig, ..interfaces() }
}

fn scale_sets() -> Target<MockAzure> {
    Target { launch: |cloud| cloud.launch_as(Kind::Uniform), ..interfaces() }
}

/// An internal Service that only one range may reach.
fn guarded(more: &[(&str, &str)]) -> Service {
    let mut guarded = annotated("web", &[80], &[&[INTERNAL, DENY], more].concat());
    guarded.source_ranges = vec!["10.9.0.0/16".into()];
    guarded
}

fn dual_stack() -> Service {
    let mut web = plain("web");
    web.ip_families.push(IpFamily::V6);
    web
}

pub fn flavour(service: &mut Service, bits: u8) {
    let internal = bits & 1 == 1;
    let guarded = internal && !service.source_ranges.is_empty();
    let settings = [(internal, INTERNAL), (guarded, DENY), (bits & 2 == 2, NO_FLOATING_IP)];
    let chosen =
        Vec::from_iter(settings.into_iter().filter_map(|(on, setting)| on.then_some(setting)));
    service.annotations = annotated("", &[], &chosen).annotations;
    service.affinity = if bits & 8 == 0 { Affinity::None } else { Affinity::ClientIp };
}

#[test]
fn random_histories_on_interfaces_break_no_invariant() {
    histories(interfaces(), flavour, 24);
}

#[test]
fn random_histories_on_addresses_break_no_invariant() {
    histories(addresses(), flavour, 24);
}

#[test]
fn random_histories_on_scale_sets_under_gos_role_break_no_invariant() {
    async fn under_gos_role() -> crate::Rig {
        let rig = rig().await;
        // Go does not tag machines.
        let role = Role::go_with_scale_sets().with("Microsoft.Resources/tags/write");
        rig.cloud.state().role = Some(role);
        rig
    }
    histories(Target { rig: || Box::pin(under_gos_role()), ..scale_sets() }, flavour, 16);
}

mod harness {
    super::sabotage!(super::interfaces);
}

mod interfaces {
    use super::*;

    search!(scenarios on interfaces:
        creating creating_the_first_two_at_once changing_ports_and_sources changing_sources
        changing_the_node_port changing_the_traffic_policy undoing_a_half_made_change
        replacing_every_node deleting deleting_the_last deleting_in_mid_create
        syncing_from_an_empty_node_cache adding_and_deleting_routes tagging_instances
        untagging_instances looking_up_instances_that_have_just_started
    );
}

mod scale_sets {
    use super::*;

    #[test]
    fn gaining_an_instance_while_a_restriction_is_lifted() {
        let open = annotated("web", &[80], &[INTERNAL, NO_FLOATING_IP]);
        let lifting = edit(scale_sets(), guarded(&[NO_FLOATING_IP]), open).alone();
        lifting.meanwhile(World::add_node).search();
    }

    #[test]
    fn gaining_an_instance_while_a_restriction_is_lifted_and_floating_ip_turned_on() {
        let open = annotated("web", &[80], &[INTERNAL]);
        let lifting = edit(scale_sets(), guarded(&[NO_FLOATING_IP]), open).alone();
        lifting.meanwhile(World::add_node).search();
    }

    #[test]
    fn a_service_that_comes_while_the_pool_is_being_emptied_loses_no_backend() {
        replay(scale_sets(), flavour, &[704_121, 704_581]);
    }

    #[test]
    fn a_new_instance_is_shut_only_on_the_port_that_goes() {
        replay(scale_sets(), flavour, &[714_475]);
    }

    search!(scenarios on scale_sets:
        replacing_every_node deleting_the_last deleting_in_mid_create tagging_instances
        looking_up_instances_that_have_just_started
    );
}

mod addresses {
    use super::*;

    search!(scenarios on addresses:
        creating_the_first_two_at_once replacing_every_node deleting_the_last
        syncing_from_an_empty_node_cache
    );

    #[test]
    fn changing_session_affinity() {
        let mut sticky = plain("web");
        sticky.affinity = Affinity::ClientIp;
        edit(addresses(), plain("web"), sticky).search();
    }

    #[test]
    fn moving_from_public_to_internal() {
        edit(addresses(), plain("web"), guarded(&[])).search();
    }

    #[test]
    fn moving_while_no_node_is_listed() {
        for new in [guarded(&[]), annotated("web", &[80], &[NO_FLOATING_IP])] {
            edit_while_blind(addresses(), plain("web"), new).search();
        }
    }

    #[test]
    fn turning_internal_in_mid_create() {
        let scenario = Scenario::on(addresses()).when(|w| w.put(plain("web")));
        scenario.meanwhile(|w| w.put(annotated("web", &[80], &[INTERNAL]))).search();
    }

    #[test]
    fn coming_back_in_mid_delete() {
        let scenario = Scenario::on(addresses()).given(|w| w.put(plain("web")));
        let leaving = scenario.when(|w| w.delete("web"));
        leaving.meanwhile(|w| w.put(annotated("web", &[443], &[]))).search();
    }

    #[test]
    fn moving_from_internal_to_public() {
        edit(addresses(), guarded(&[]), web(&[80], &["10.9.0.0/16"])).search();
    }

    #[test]
    fn deleting_an_internal_service_in_mid_create() {
        deletion_in_mid_create(addresses(), guarded(&[])).search();
    }

    #[test]
    fn turning_floating_ip_off() {
        edit(addresses(), plain("web"), annotated("web", &[80], &[NO_FLOATING_IP])).search();
    }

    #[test]
    fn replacing_every_node_without_floating_ip() {
        let given = Scenario::on(addresses()).alone().given(|w| w.put(guarded(&[NO_FLOATING_IP])));
        given.when(World::replace_nodes).search();
    }

    #[test]
    fn restricting_one_of_two_services_without_floating_ip() {
        let open = |name| annotated(name, &[80], &[INTERNAL, NO_FLOATING_IP]);
        let given = Scenario::on(addresses()).given(move |w| w.put(open("api")));
        given
            .given(move |w| w.put(open("web")))
            .when(|w| w.put(guarded(&[NO_FLOATING_IP])))
            .search();
    }

    #[test]
    fn lifting_a_restriction_and_adding_a_port_without_floating_ip() {
        let open = annotated("web", &[80, 443], &[INTERNAL, NO_FLOATING_IP]);
        edit(addresses(), guarded(&[NO_FLOATING_IP]), open).search();
    }

    #[test]
    fn creating_a_restricted_service_without_floating_ip_as_the_nodes_are_replaced_or_unlisted() {
        let given =
            || Scenario::on(addresses()).given(|w| w.put(annotated("api", &[80], &[INTERNAL])));
        let replaced = given().when(|w| {
            w.replace_nodes();
            w.put(guarded(&[NO_FLOATING_IP]));
        });
        replaced.search();
        put_while_blind(given(), guarded(&[NO_FLOATING_IP])).search();
    }

    #[test]
    fn losing_a_node_in_mid_create_without_floating_ip() {
        let direct = |name| annotated(name, &[80], &[NO_FLOATING_IP]);
        let given = Scenario::on(addresses()).given(move |w| w.put(direct("api")));
        let scenario = given.when(move |w| w.put(direct("web")));
        scenario.meanwhile(|w| w.end_node(&w.machines()[0])).search();
    }

    #[test]
    fn turning_floating_ip_off_beside_a_service_on_the_other_load_balancer() {
        let given = Scenario::on(addresses()).given(|w| w.put(plain("web")));
        let both = given.when(|w| {
            w.put(annotated("web", &[80], &[NO_FLOATING_IP]));
            w.put(annotated("api", &[80], &[INTERNAL]));
        });
        both.search();
    }

    #[test]
    fn a_node_joining_with_another_service_while_one_has_no_floating_ip() {
        let given = Scenario::on(addresses()).given(|w| w.put(guarded(&[NO_FLOATING_IP])));
        let both = |world: &mut World<MockAzure>| {
            world.add_node();
            world.put(annotated("api", &[80], &[INTERNAL]));
        };
        given.when(both).search();
    }

    #[test]
    fn deleting_a_restricted_service_without_floating_ip() {
        deletion(addresses(), guarded(&[NO_FLOATING_IP])).search();
    }

    #[test]
    fn moving_to_a_users_ip() {
        let scenario = edit(addresses(), plain("web"), annotated("web", &[80], &[MINE]));
        scenario.beside(|cloud| drop(cloud.public_ip(MINE.1, json!({})))).search();
    }

    #[test]
    fn deleting_from_a_users_ip() {
        let scenario = deletion(addresses(), annotated("web", &[80], &[MINE]));
        scenario.beside(|cloud| drop(cloud.public_ip(MINE.1, json!({})))).search();
    }

    fn join_web(world: &mut World<MockAzure>) {
        let mut api = annotated("api", &[443], &[]);
        api.load_balancer_ip = Some(world.rig.balancer(&plain("web")).address);
        world.put(api);
    }

    fn shared() -> Scenario<MockAzure> {
        Scenario::on(addresses()).given(|w| w.put(plain("web")))
    }

    #[test]
    fn joining_a_shared_ip() {
        shared().when(join_web).search();
    }

    #[test]
    fn deleting_the_first_service_of_a_shared_ip() {
        shared().given(join_web).when(|w| w.delete("web")).search();
    }

    #[test]
    fn deleting_both_services_of_a_shared_ip() {
        let both =
            shared().given(join_web).when(|w| ["web", "api"].iter().for_each(|s| w.delete(s)));
        both.leaving_nothing().search();
    }

    #[test]
    fn adding_a_private_link() {
        edit(addresses(), guarded(&[]), guarded(&[LINK])).alone().search();
    }

    #[test]
    fn deleting_a_private_link_in_mid_create() {
        let scenario = deletion_in_mid_create(addresses(), guarded(&[LINK])).alone();
        let open_subnet = |cloud: &MockAzure| {
            cloud.edit("virtualNetworks/vnet", |network| {
                let subnet = &mut network["properties"]["subnets"][0]["properties"];
                subnet["privateLinkServiceNetworkPolicies"] = "Disabled".into();
            });
        };
        scenario.beside(open_subnet).search();
    }
}

mod dual_stack {
    use super::*;

    #[test]
    fn gaining_a_family() {
        edit(interfaces(), plain("web"), dual_stack()).alone().search();
    }

    #[test]
    fn losing_a_family() {
        edit(interfaces(), dual_stack(), plain("web")).alone().search();
    }

    #[test]
    fn deleting_in_mid_create() {
        deletion_in_mid_create(addresses(), dual_stack()).alone().search();
    }
}
